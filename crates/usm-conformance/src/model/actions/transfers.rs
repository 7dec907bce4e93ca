//! Every way of moving bytes.

use std::ops::Range;

use usm::{AnyKind, Pod, Queue, SpanMut};

use crate::model::shadow::{length, part, place};
use crate::model::worker::{Step, Worker, only_if};

actions! {
    fill: 80,
    copy: 150,
    copy_within: 15,
    copy_pitched: 15,
    copy_batch: 10,
    upload: 70,
    upload_batch: 10,
    download: 60,
    download_batch: 10,
}

fn fill(w: &mut Worker) -> Step {
    fn fill_with<T: Pod>(
        queue: &Queue,
        span: SpanMut<u8, AnyKind>,
        value: &[u8],
    ) -> usm::Result<()> {
        queue.fill(span.cast()?, bytemuck::pod_read_unaligned::<T>(value))
    }
    type Fill = fn(&Queue, SpanMut<u8, AnyKind>, &[u8]) -> usm::Result<()>;
    let (size, call) = w.one_of::<(usize, Fill)>(&[
        (1, fill_with::<u8>),
        (2, fill_with::<[u8; 2]>),
        (3, fill_with::<[u8; 3]>),
        (4, fill_with::<[u8; 4]>),
        (16, fill_with::<[u8; 16]>),
        (96, fill_with::<[u8; 96]>),
    ]);
    let mut item = w.target(|_| true)?;
    let (lane, value) = (w.lane(&[&item])?, w.bytes(size));
    let range = part(&mut w.rng, 0..item.buffer.len());
    let bytes = value.repeat(range.len() / size);
    item.write(range.start, &bytes, |span| call(&lane.queue, span, value))
}

/// On a queue of either device, whichever memory it reaches.
fn copy(w: &mut Worker) -> Step {
    let is_near = !w.one_in(4);
    let (src, from, mut dst, at) = w.pair(is_near)?;
    let lane = match is_near {
        true => w.lane(&[&src, &dst])?,
        false => w.lane(&[])?,
    };
    let span = src.buffer.span(from.clone())?;
    dst.write(at, src.shadow.get(&from), |to| lane.queue.copy(span, to))
}

fn copy_within(w: &mut Worker) -> Step {
    let item = &mut *w.target(|_| true)?;
    let (lane, from) = (w.lane(&[item])?, item.shadow.pick(&mut w.rng));
    // Often close by, so that the ranges overlap.
    let reach = length(&mut w.rng, item.buffer.len());
    let near = from.start.saturating_sub(reach)..item.buffer.len().min(from.end + reach);
    let to = place(&mut w.rng, from.len(), near);
    let bytes = item.shadow.get(&from).to_vec();
    item.shadow.forget(to.clone());
    lane.queue.copy_within(&mut item.buffer, from, to.start)?;
    item.shadow.set(to.start, &bytes);
    Ok(())
}

fn copy_pitched(w: &mut Worker) -> Step {
    let (src, from, mut dst, at) = w.pair(true)?;
    let (lane, rows, planes) = (w.lane(&[&src, &dst])?, w.rng.usize(1..6), w.rng.usize(1..4));
    let widest = from.len() / planes / rows;
    let width = w.rng.usize(..=widest);
    let [src_pitch, dst_pitch] = [(); 2].map(|()| {
        let (gap, tight) = (w.rng.usize(width..=widest), w.rng.bool());
        let row = if tight { width } else { gap };
        [row, w.one_of(&[row * rows, from.len() / planes])]
    });
    let starts = |[row, plane]: [usize; 2]| {
        (0..planes * rows).map(move |i| i / rows * plane + i % rows * row)
    };
    starts(dst_pitch).for_each(|to| dst.shadow.forget(at + to..at + to + width));
    let (read, written) = (src.buffer.span(from.clone())?, dst.buffer.span_mut(at..)?);
    match planes {
        1 => (lane.queue).copy_2d(read, src_pitch[0], written, dst_pitch[0], [width, rows]),
        _ => (lane.queue).copy_3d(read, src_pitch, written, dst_pitch, [width, rows, planes]),
    }?;
    for (row, to) in starts(src_pitch).zip(starts(dst_pitch)) {
        dst.shadow
            .set(at + to, &src.shadow.get(&from)[row..][..width]);
    }
    Ok(())
}

/// Ranges that do not overlap, in any order.
fn pieces(w: &mut Worker, within: Range<usize>) -> Vec<Range<usize>> {
    let count = w.rng.usize(1..12);
    let step = within.len() / count;
    let cells = (0..count).map(|index| within.start + index * step);
    let mut pieces = Vec::from_iter(cells.map(|start| part(&mut w.rng, start..start + step)));
    w.rng.shuffle(&mut pieces);
    pieces
}

fn copy_batch(w: &mut Worker) -> Step {
    let is_near = !w.one_in(4);
    let (src, from, mut dst, at) = w.pair(is_near)?;
    let (lane, sources) = (w.lane(&[&dst])?, pieces(w, from.clone()));
    let shift = |it: &Range<usize>| it.start - from.start + at..it.end - from.start + at;
    sources.iter().for_each(|it| dst.shadow.forget(shift(it)));
    let spans = sources.iter().map(|it| src.buffer.span(it.clone()));
    let spans = spans.collect::<usm::Result<Vec<_>>>()?;
    let parts = dst.buffer.parts(sources.iter().map(shift))?;
    lane.queue.copy_batch(spans.into_iter().zip(parts))?;
    (sources.iter()).for_each(|it| dst.shadow.set(shift(it).start, src.shadow.get(it)));
    Ok(())
}

fn upload(w: &mut Worker) -> Step {
    let mut item = w.target(|_| true)?;
    let (lane, range) = (w.lane(&[&item])?, part(&mut w.rng, 0..item.buffer.len()));
    let bytes = w.bytes(range.len());
    item.write(range.start, bytes, |span| {
        // The call has finished with the slice when it returns.
        let mut lent = bytes.to_vec();
        let uploaded = lane.queue.upload(&lent, span);
        std::hint::black_box(&mut lent).fill(0);
        uploaded
    })
}

fn upload_batch(w: &mut Worker) -> Step {
    let mut item = w.target(|_| true)?;
    let (lane, ranges) = (w.lane(&[&item])?, pieces(w, 0..item.buffer.len()));
    let slices = Vec::from_iter(ranges.iter().map(|range| w.bytes(range.len())));
    (ranges.iter()).for_each(|range| item.shadow.forget(range.clone()));
    let parts = item.buffer.parts(ranges.iter().cloned())?;
    (lane.queue).upload_batch(slices.iter().copied().zip(parts))?;
    (ranges.iter().zip(slices)).for_each(|(range, bytes)| item.shadow.set(range.start, bytes));
    Ok(())
}

fn download(w: &mut Worker) -> Step {
    let (item, range) = w.source(|_| true)?;
    let mut found = vec![0; range.len()];
    (w.lane(&[&item])?.queue).download(item.buffer.span(range.clone())?, &mut found)?;
    item.holds(&range, &found)
}

fn download_batch(w: &mut Worker) -> Step {
    let (item, range) = w.source(|_| true)?;
    only_if(!range.is_empty())?;
    let (lane, ranges) = (w.lane(&[&item])?, pieces(w, range));
    let mut found = Vec::from_iter(ranges.iter().map(|range| vec![0; range.len()]));
    let spans = ranges.iter().map(|range| item.buffer.span(range.clone()));
    let spans = spans.collect::<usm::Result<Vec<_>>>()?;
    (lane.queue).download_batch(
        spans
            .into_iter()
            .zip(found.iter_mut().map(Vec::as_mut_slice)),
    )?;
    (ranges.iter().zip(found)).try_for_each(|(range, found)| item.holds(range, &found))
}
