//! Making, changing and dropping buffers, and the CPU's use of them.

use std::sync::Arc;

use usm::{AnyBuffer, Buffer, Grain, Kind, Options, Queue, UsmKind, kind};

use crate::check::same;
use crate::model::shadow::{length, part};
use crate::model::worker::{Miss, Step, Worker, only_if};
use crate::model::world::Item;
use crate::rig::MIB;

actions! {
    alloc: 150,
    alloc_typed: 30,
    scatter: 4,
    discard: 60,
    verify: 20,
    split: 10,
    cast_and_label: 5,
    look_up: 10,
    host: 40,
    host_mut: 30,
}

impl Worker<'_> {
    fn request(&mut self) -> (Kind, usize) {
        // Large device buffers of all sizes are what scatters free pages.
        if self.world.program.largest > MIB && self.rng.bool() {
            return (Kind::Device, self.rng.usize(..=self.world.program.largest));
        }
        let kind = self.one_of(&Kind::ALL);
        let most = self.world.program.largest(kind);
        match self.rng.bool() {
            true => (kind, self.rng.usize(..=most)),
            false => (kind, length(&mut self.rng, most)),
        }
    }

    /// Options, and the alignment that they give.
    fn options(&mut self, kind: Kind) -> (Options, usize) {
        let (options, alignment) = (Options::new(), 1 << self.rng.u32(8..21));
        match self.rng.u16(..256) {
            ..16 => (options.alignment(alignment), alignment),
            16..24 => (options.label("model"), 256),
            24 => (options.dedicated(), 256),
            25 => (
                options.grain(self.one_of(&[Grain::Fine, Grain::Coarse])),
                256,
            ),
            26 if kind == Kind::Shared => (options.oversubscribe(), 256),
            _ => (options, 256),
        }
    }
}

/// Replaces a buffer that may be busy, and starts to write the new one, often on another queue.
fn alloc(w: &mut Worker) -> Step {
    let (_, mut slot) = w.slot(|_| true)?;
    *slot = None;
    let (site, (kind, len)) = (w.site(), w.request());
    let (options, alignment) = w.options(kind);
    let buffer = w.lane_of(site).queue.alloc_any::<u8>(kind, len, options)?;
    same(
        &[buffer.len(), buffer.as_ptr().addr() % alignment],
        &[len, 0],
    )?;
    let item = slot.insert(Item::new(buffer, site));
    let (lane, value) = (w.lane(&[item])?, w.rng.u8(..));
    let range = match w.rng.bool() {
        true => 0..len,
        false => part(&mut w.rng, 0..len),
    };
    item.write(range.start, &vec![value; range.len()], |span| {
        lane.queue.fill(span, value)
    })
}

fn alloc_typed(w: &mut Worker) -> Step {
    fn make<K: UsmKind>(queue: &Queue, way: u8, bytes: &[u8]) -> usm::Result<AnyBuffer<u8>> {
        let buffer: Buffer<u8, K> = match way {
            0 => queue.alloc_from(bytes)?,
            1 => queue.alloc_zeroed(bytes.len())?,
            2 => queue.alloc_aligned(bytes.len(), 4096)?,
            _ => queue.alloc(bytes.len())?,
        };
        Ok(buffer.into())
    }
    let (_, mut slot) = w.slot(|_| true)?;
    let (site, (kind, len), way) = (w.site(), w.request(), w.rng.u8(..4));
    let (lane, bytes) = (w.lane_of(site), w.bytes(len));
    let buffer = match kind {
        Kind::Host => make::<kind::Host>(&lane.queue, way, bytes),
        Kind::Device => make::<kind::Device>(&lane.queue, way, bytes),
        Kind::Shared => make::<kind::Shared>(&lane.queue, way, bytes),
    }?;
    let item = slot.insert(Item::new(buffer, site));
    match way {
        0 => item.shadow.set(0, bytes),
        1 => item.shadow.set(0, &vec![0; len]),
        _ => {}
    }
    Ok(())
}

/// Takes pages up to the limit and drops every other one while it is busy, so that a larger buffer
/// must be stitched from them.
fn scatter(w: &mut Worker) -> Step {
    const PAGE: usize = 2 * MIB;
    let (program, (_, mut slot)) = (w.world.program, w.slot(|_| true)?);
    only_if(program.largest > PAGE)?;
    let (lane, mut pages) = (w.lane_of(0), Vec::new());
    let alloc = |len, options| lane.queue.alloc_any::<u8>(Kind::Device, len, options);
    while pages.len() * PAGE < program.limit(Kind::Device) {
        match alloc(PAGE, Options::new().alignment(PAGE)) {
            Err(usm::Error::OutOfMemory(_)) => break,
            page => pages.push(page?),
        }
    }
    for page in &mut pages {
        lane.queue.fill(page.span_mut(..256)?, 0)?;
        lane.queue.fill(page.span_mut(PAGE - 256..)?, 0)?;
    }
    let _kept = Vec::from_iter(pages.into_iter().step_by(2));
    let (len, value) = (
        w.rng.usize(PAGE + 1..=program.largest.min(2 * PAGE)),
        w.rng.u8(..),
    );
    let item = slot.insert(Item::new(alloc(len, Options::new())?, 0));
    let lane = w.world.sites[0].lanes[w.rng.usize(..program.lanes)]
        .lock()
        .clone();
    item.write(0, &vec![value; len], |span| lane.queue.fill(span, value))
}

fn discard(w: &mut Worker) -> Step {
    *w.slot(|item| item.is_some())?.1 = None;
    Ok(())
}

fn verify(w: &mut Worker) -> Step {
    let (item, _) = w.source(|_| true)?;
    item.verify(&w.lane(&[&item])?.queue)
}

/// Puts a buffer through a call that takes it, and that gives it back if it fails.
pub(super) fn by_value<R>(
    w: &mut Worker,
    suits: impl Fn(&Item) -> bool,
    call: impl FnOnce(&mut Worker, Item) -> (Item, Step<R>),
) -> Step<R> {
    let (_, mut slot) = w.slot(|item| item.is_some_and(&suits))?;
    let (item, result) = call(w, slot.take().ok_or(Miss::Nothing)?);
    *slot = Some(item);
    result
}

fn split(w: &mut Worker) -> Step {
    let (_, mut spare) = w.slot(|_| true)?;
    // A replay finds a buffer by its slot, and would not find the halves.
    by_value(
        w,
        |item| Arc::strong_count(&item.token) == 1,
        |w, item| {
            let len = item.buffer.len();
            let at = w.rng.usize(..=len);
            let (first, second) = match item.buffer.split_at(at) {
                Ok(halves) => halves,
                Err(usm::Rejected { error, buffer }) => {
                    return (Item { buffer, ..item }, Err(error.into()));
                }
            };
            let half = |buffer, range| Item {
                shadow: item.shadow.slice(range),
                is_adopted: item.is_adopted,
                ..Item::new(buffer, item.site)
            };
            *spare = Some(half(second, at..len));
            (half(first, 0..at), Ok(()))
        },
    )
}

fn cast_and_label(w: &mut Worker) -> Step {
    let (_, mut slot) = w.slot(|item| item.is_some())?;
    let item = slot.take().ok_or(Miss::Nothing)?;
    let mut buffer = match item.buffer.cast::<u32>() {
        Ok(words) => words.cast()?,
        Err(rejected) => rejected.buffer,
    };
    buffer.set_label("relabelled");
    same(&[buffer.label().as_deref()], &[Some("relabelled")])?;
    *slot = Some(Item { buffer, ..item });
    Ok(())
}

fn look_up(w: &mut Worker) -> Step {
    let (item, range) = w.source(|item| !item.buffer.is_empty())?;
    let (buffer, device) = (&item.buffer, &w.world.sites[item.site].device);
    let ptr = (buffer.as_ptr()).wrapping_add(range.start.min(buffer.len() - 1));
    let found =
        usm::pointer_info(ptr).map(|it| (it.kind, it.device, it.range.contains(&ptr.addr())));
    same(&[found], &[Some((buffer.kind(), device.clone(), true))])?;
    Ok(same(&[usm::pointer_kind(ptr)], &[Some(buffer.kind())])?)
}

fn is_host_accessible(item: &Item) -> bool {
    item.buffer.kind().is_host_accessible()
}

fn host(w: &mut Worker) -> Step {
    let (item, range) = w.source(is_host_accessible)?;
    let span = item.buffer.span(range.clone())?;
    let found = match item.buffer.kind() {
        Kind::Host => span.of_kind::<kind::Host>()?.host(),
        _ => span.of_kind::<kind::Shared>()?.host(),
    }?;
    w.world.is_cpus(item.site, found, false)?;
    item.holds(&range, found)
}

fn host_mut(w: &mut Worker) -> Step {
    let item = &mut *w.target(is_host_accessible)?;
    let range = part(&mut w.rng, 0..item.buffer.len());
    let all = match item.buffer.kind() {
        Kind::Host => item.buffer.as_kind_mut::<kind::Host>()?.into_host_mut(),
        _ => item.buffer.as_kind_mut::<kind::Shared>()?.into_host_mut(),
    }?;
    w.world.is_cpus(item.site, all, true)?;
    let bytes = w.bytes(range.len());
    all[range.clone()].copy_from_slice(bytes);
    item.shadow.set(range.start, bytes);
    Ok(())
}
