//! Launches are ordered like copies, and keep their code loaded.

use usm::{AnyBuffer, Buffer, Grid, Kernel, Kind, Queue, SharedBuffer};

use crate::check::{Checked, case, same};
use crate::rig::{Rig, alloc, holding, kind_pairs, on_threads, queues};
use crate::stall::Stall;

tests! {
    kernels_read_and_write_every_kind [Kernels],
    a_launch_is_ordered_with_other_queues_and_the_cpu [Kernels],
    each_waiting_launch_keeps_its_own_arguments [Kernels],
    threads_share_a_kernel [Kernels],
    code_may_be_dropped_while_its_launch_waits [Kernels],
}

pub(super) const LEN: usize = 256;

/// A kernel that sets `to` to `from` plus `amount`. It has run once, since a driver may wait for
/// other work before the first launch.
pub(super) fn adder(rig: &Rig, queue: &Queue) -> Checked<Kernel> {
    let kernel = match rig.device.backend() {
        "native" => rig.device.native_kernel("add", |call| {
            // SAFETY: `add` passes one buffer for reading and another for writing.
            let (from, to) = unsafe { (&*call.slice::<u32>(0), &mut *call.slice::<u32>(1)) };
            for i in 0..call.grid().items()[0] {
                to[i] = from[i] + call.value::<u32>(2);
            }
        })?,
        _ => super::kernels::module(rig)?.kernel("add")?,
    };
    add(queue, &kernel, &all(queue, 0)?, &mut all(queue, 0)?, 0)?;
    queue.finish()?;
    Ok(kernel)
}

pub(super) fn add<A, B>(
    queue: &Queue,
    adder: &Kernel,
    from: &Buffer<u32, A>,
    to: &mut Buffer<u32, B>,
    amount: u32,
) -> Checked {
    check_eq!([from.len(), to.len()], [LEN; 2]);
    // SAFETY: both buffers have a value for each work-item.
    Ok(unsafe { queue.launch(adder, Grid::covering(LEN, 64), (from, to, amount)) }?)
}

pub(super) fn all(queue: &Queue, value: u32) -> Checked<AnyBuffer<u32>> {
    let buffer = holding(queue, Kind::Device, &[value; LEN])?;
    queue.finish()?;
    Ok(buffer)
}

fn kernels_read_and_write_every_kind(rig: &Rig) -> Checked {
    let queue = rig.device.queue()?;
    let (adder, values) = (adder(rig, &queue)?, Vec::from_iter(0..LEN as u32 + 5));
    for (from, to) in kind_pairs() {
        let (x, mut y) = (
            holding(&queue, from, &values[..LEN])?,
            alloc(&queue, to, LEN)?,
        );
        add(&queue, &adder, &x, &mut y, 5)?;
        case(format!("{from} to {to}"), || {
            same(&queue.to_vec(&y)?, &values[5..])
        })?;
    }
    Ok(())
}

fn a_launch_is_ordered_with_other_queues_and_the_cpu(rig: &Rig) -> Checked {
    let [a, b, c] = &queues(&rig.device)?;
    let (adder, ones) = (adder(rig, a)?, all(a, 1)?);
    let (mut x, mut unrelated) = (all(a, 0)?, all(c, 0)?);
    let mut y: SharedBuffer<u32> = b.alloc_zeroed(LEN)?;
    y.host_mut()?.fill(9);

    let stall = Stall::long(a)?;
    add(a, &adder, &ones, &mut x, 1)?;
    add(c, &adder, &ones, &mut unrelated, 1)?;
    stall.lets_pass(&c.mark())?;
    add(b, &adder, &x, &mut y, 1)?;
    stall.holds_back(&y.ready())?;
    drop(stall);
    same(y.host()?, &[3; LEN])?;

    let stall = Stall::long(a)?;
    add(a, &adder, &x, &mut y, 2)?;
    b.fill(&mut x, 0)?;
    stall.holds_back(&b.mark())?;
    drop(stall);
    same(y.host()?, &[4; LEN])
}

fn each_waiting_launch_keeps_its_own_arguments(rig: &Rig) -> Checked {
    const LAUNCHES: u32 = 200;
    let queue = rig.device.queue()?;
    let adder = adder(rig, &queue)?;
    let (mut x, mut y) = (all(&queue, 0)?, all(&queue, 0)?);
    let stall = Stall::long(&queue)?;
    for amount in 0..LAUNCHES {
        add(&queue, &adder, &x, &mut y, amount)?;
        std::mem::swap(&mut x, &mut y);
    }
    stall.was_not_awaited()?;
    drop(stall);
    same(&queue.to_vec(&x)?, &[(0..LAUNCHES).sum(); LEN])
}

fn threads_share_a_kernel(rig: &Rig) -> Checked {
    let queues = queues::<4>(&rig.device)?;
    let adder = adder(rig, &queues[0])?;
    on_threads(4, |thread| {
        let (queue, amount) = (&queues[thread as usize], thread as u32 + 1);
        let (mut x, mut y) = (all(queue, 0)?, all(queue, 0)?);
        for _ in 0..200 {
            add(queue, &adder, &x, &mut y, amount)?;
            std::mem::swap(&mut x, &mut y);
        }
        same(&queue.to_vec(&x)?, &[200 * amount; LEN])
    })
}

fn code_may_be_dropped_while_its_launch_waits(rig: &Rig) -> Checked {
    let queue = rig.device.queue()?;
    let adder = adder(rig, &queue)?;
    let (x, mut y) = (all(&queue, 1)?, all(&queue, 0)?);
    let stall = Stall::long(&queue)?;
    let second = Stall::brief(&queue)?;
    add(&queue, &adder, &x, &mut y, 1)?;
    drop(adder);
    stall.was_not_awaited()?;
    drop(stall);
    rig.device.trim()?;
    second.was_awaited()?;
    same(&queue.to_vec(&y)?, &[2; LEN])
}
