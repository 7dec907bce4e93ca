//! Launches, hints and graphs.

use std::ops::Range;
use std::sync::Arc;

use usm::{Advice, Graph, Kind, Location, Options, kind};

use crate::model::kernel;
use crate::model::shadow::place;
use crate::model::worker::{Miss, Step, Worker, only_if};
use crate::model::world::Item;

actions! {
    launch: 70,
    drop_kernel: 1,
    hint: 10,
    capture: 3,
    replay: 15,
}

/// A launch is no longer than this, since the model does its work byte by byte.
const LONGEST: usize = 2048;

fn launch(w: &mut Worker) -> Step {
    let (src, from, mut dst, _) = w.pair(true)?;
    let (lane, to) = (w.lane(&[&src, &dst])?, dst.shadow.pick(&mut w.rng));
    let (kernel, len) = (w.kernel(lane.site)?, from.len().min(to.len()).min(LONGEST));
    let from = from.start..from.start + len;
    let mut mixed = dst.shadow.get(&to)[..len].to_vec();
    kernel::mix(src.shadow.get(&from), &mut mixed);
    let from = src.buffer.span(from)?;
    dst.write(to.start, &mixed, |to| {
        kernel::launch(&lane.queue, &kernel, from, to)
    })
}

/// Its launches may be waiting. The next one loads it again.
fn drop_kernel(w: &mut Worker) -> Step {
    let kernel = w.world.sites[w.site()].kernel.lock().take();
    only_if(kernel.is_some())
}

fn hint(w: &mut Worker) -> Step {
    let (item, range) = w.source(|item| item.buffer.kind() == Kind::Shared)?;
    let (lane, to) = (
        w.lane(&[&item])?,
        w.one_of(&[Location::Host, Location::Device]),
    );
    let span = item.buffer.span(range)?.of_kind::<kind::Shared>()?;
    let advice = w.one_of(&[Advice::ReadMostly, Advice::Prefer(to), Advice::Reset]);
    Ok(match w.rng.bool() {
        true => lane.queue.prefetch(span, to),
        false => lane.queue.advise(span, advice),
    }?)
}

/// A range of a buffer, which may have been dropped since.
struct Operand {
    slot: usize,
    token: Arc<()>,
    range: Range<usize>,
}

impl Operand {
    fn new(slot: usize, item: &Item, range: Range<usize>) -> Self {
        let token = item.token.clone();
        Self { slot, token, range }
    }

    fn find<'a>(&self, slot: &'a mut Option<Item>) -> Option<&'a mut Item> {
        slot.as_mut()
            .filter(|item| Arc::ptr_eq(&item.token, &self.token))
    }
}

/// A graph that takes `src` to `dst` through two scratch buffers of its own.
pub(in crate::model) struct Captured {
    graph: Graph,
    site: usize,
    src: Operand,
    dst: Operand,
    /// What it mixes the bytes into, unless it only copies them.
    base: Option<u8>,
}

fn capture(w: &mut Worker) -> Step {
    w.graph = None;
    let site = w.site();
    let is_here = |item: Option<&Item>| item.is_some_and(|item| item.site == site);
    let ((first, src), (second, mut dst)) = (w.slot(is_here)?, w.slot(is_here)?);
    let (src, dst) = src.as_ref().zip(dst.as_mut()).ok_or(Miss::Nothing)?;
    let (lane, from) = (w.lane_of(site), src.shadow.pick(&mut w.rng));
    // The owner's work on another thread would land in the graph.
    only_if(lane.owner.is_none())?;
    let len = from.len().min(dst.buffer.len()).min(LONGEST);
    let (from, to) = (
        from.start..from.start + len,
        place(&mut w.rng, len, 0..dst.buffer.len()),
    );
    let (queue, kernel, base) = (&lane.queue, w.kernel(site), w.rng.u8(..));
    let kernel = match kernel {
        Err(Miss::Nothing) => None,
        kernel => Some(kernel?),
    };
    let scratch = || queue.alloc_any::<u8>(Kind::Device, len, Options::new());
    let (graph, ()) = queue.capture(|| {
        let mut staged = scratch()?;
        queue.copy(src.buffer.span(from.clone())?, &mut staged)?;
        if let Some(kernel) = &kernel {
            let mut mixed = scratch()?;
            queue.fill(&mut mixed, base)?;
            kernel::launch(queue, kernel, staged.span(..)?, mixed.span_mut(..)?)?;
            staged = mixed;
        }
        queue.copy(&staged, dst.buffer.span_mut(to.clone())?)
    })?;
    w.graph = Some(Captured {
        graph,
        site,
        src: Operand::new(first, src, from),
        dst: Operand::new(second, dst, to),
        base: kernel.map(|_| base),
    });
    Ok(())
}

fn replay(w: &mut Worker) -> Step {
    let site = w.graph.as_ref().ok_or(Miss::Nothing)?.site;
    let lane = w.lane_of(site);
    let it = w.graph.as_ref().ok_or(Miss::Nothing)?;
    let hold = |operand: &Operand| w.world.slots[operand.slot].try_write().ok_or(Miss::Nothing);
    let (mut src, mut dst) = (hold(&it.src)?, hold(&it.dst)?);
    let (src, mut dst) = (it.src.find(&mut src), it.dst.find(&mut dst));
    if let Some(dst) = &mut dst {
        dst.shadow.forget(it.dst.range.clone());
    }
    // SAFETY: whoever uses the buffers, or a graph of them, holds their slots.
    unsafe { lane.queue.replay(&it.graph) }?;
    if let Some((src, dst)) = src.filter(|src| src.shadow.knows(&it.src.range)).zip(dst) {
        let mut bytes = src.shadow.get(&it.src.range).to_vec();
        if let Some(base) = it.base {
            let from = std::mem::replace(&mut bytes, vec![base; it.src.range.len()]);
            kernel::mix(&from, &mut bytes);
        }
        dst.shadow.set(it.dst.range.start, &bytes);
    }
    Ok(())
}
