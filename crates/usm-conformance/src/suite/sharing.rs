//! An exported buffer is exactly that buffer, and lasts while anyone has it. The importer here is
//! the same process.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use usm::{AnyBuffer, Device, DeviceBuffer, Error, Export, Kind, Options, Queue};

use crate::check::{Checked, Stop, refused, same};
use crate::proxy::Quirks;
use crate::rig::{KIB, MIB, Rig, filled, is_all, out_of_memory};
use crate::stall::Stall;

tests! {
    both_sides_see_the_same_bytes [Bytes],
    the_memory_outlives_the_exported_buffer [Bytes],
    the_page_holds_nothing_else [Bytes],
    exportable_buffers_count_towards_the_limit,
    what_cannot_be_shared_is_refused,
}

fn with(queue: &Queue, kind: Kind, len: usize, options: Options) -> usm::Result<AnyBuffer<u8>> {
    queue.alloc_any(kind, len, options.exportable())
}

/// An exportable buffer, or a skipped test.
fn exportable(queue: &Queue, len: usize) -> Checked<AnyBuffer<u8>> {
    match with(queue, Kind::Device, len, Options::new()) {
        Err(Error::Unsupported(reason)) => Err(Stop::Skipped(reason)),
        buffer => Ok(buffer?),
    }
}

fn export<K>(buffer: &usm::Buffer<u8, K>) -> usm::Result<Export> {
    // SAFETY: every test here waits for one side's work before the other's starts.
    unsafe { buffer.export() }
}

fn import<T: usm::Pod>(device: &Device, export: &Export) -> usm::Result<DeviceBuffer<T>> {
    // SAFETY: as in `export`.
    unsafe { device.import(export) }
}

/// The same handle, with these bytes of its description changed.
fn altered(export: &Export, at: usize, bytes: &[u8]) -> Checked<Export> {
    let mut description = export.description();
    description[at..][..bytes.len()].copy_from_slice(bytes);
    let file = export.as_fd().try_clone_to_owned().map_err(Stop::failed)?;
    Ok(Export::from_parts(file, &description)?)
}

fn both_sides_see_the_same_bytes(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let queue = device.queue()?;
    for len in [1, 2 * MIB + 1] {
        let mut ours = exportable(&queue, len)?;
        let stall = Stall::brief(&queue)?;
        queue.fill(&mut ours, 1)?;
        let export = export(&ours)?;
        stall.was_awaited()?;
        let mut theirs = import(&device, &export)?;
        same(&queue.to_vec(&theirs)?, &vec![1_u8; len])?;
        queue.fill(&mut theirs, 2)?;
        queue.finish()?;
        is_all(&queue, &ours, 2)?;
    }
    Ok(())
}

fn the_memory_outlives_the_exported_buffer(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let queue = device.queue()?;
    let mut ours = exportable(&queue, KIB)?;
    queue.fill(&mut ours, 1)?;
    let export = export(&ours)?;
    drop(ours);
    device.trim()?;
    check_eq!(device.held(Kind::Device), 0);
    let mut next = exportable(&queue, KIB)?;
    queue.fill(&mut next, 2)?;
    let theirs = import(&device, &export)?;
    drop(export);
    is_all(&queue, &theirs, 1)
}

fn the_page_holds_nothing_else(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let queue = device.queue()?;
    let mut earlier = exportable(&queue, 2 * MIB)?;
    queue.fill(&mut earlier, 1)?;
    drop((earlier, filled(&queue, Kind::Device, 2 * MIB, 1)?));
    device.trim()?;
    let ours = exportable(&queue, KIB)?;
    let mut later = exportable(&queue, KIB)?;
    queue.fill(&mut later, 1)?;
    let _neighbour = filled(&queue, Kind::Device, KIB, 1)?;
    let whole = altered(&export(&ours)?, 8, &(2_u64 << 20).to_le_bytes())?;
    same(
        &queue.to_vec(&import::<u8>(&device, &whole)?)?,
        &vec![0; 2 * MIB],
    )
}

fn exportable_buffers_count_towards_the_limit(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let queue = device.queue()?;
    device.set_limit(Kind::Device, 4 << 20)?;
    drop(filled(&queue, Kind::Device, 4 * MIB, 1)?);
    let first = exportable(&queue, KIB)?;
    let options = Options::new().alignment(16 * MIB).label("shared");
    let second = with(&queue, Kind::Device, MIB, options)?;
    check_eq!(second.as_ptr().addr() % (16 * MIB), 0);
    let (stats, usage) = (device.stats(Kind::Device), device.report().usage);
    check_eq!(
        (stats.live_bytes, stats.reserved_bytes),
        ((MIB + KIB) as u64, 4 << 20)
    );
    check_eq!(usage[0].label.as_deref(), Some("shared"));
    out_of_memory(with(&queue, Kind::Device, 1, Options::new()))?;
    out_of_memory(with(
        &queue,
        Kind::Device,
        isize::MAX as usize,
        Options::new(),
    ))?;
    drop(first);
    exportable(&queue, 1).map(drop)
}

fn what_cannot_be_shared_is_refused(rig: &Rig) -> Checked {
    let (device, queue) = (&rig.device, rig.device.queue()?);
    let ours = exportable(&queue, 6)?;
    let good = export(&ours)?;
    refused(
        with(&queue, Kind::Host, 1, Options::new()),
        "only device memory",
    )?;
    refused(
        with(&queue, Kind::Device, 1, Options::new().dedicated()),
        "only device memory",
    )?;
    let cause = "only a whole buffer";
    refused(export(&filled(&queue, Kind::Device, 6, 0)?), cause)?;
    refused(export(&exportable(&queue, 0)?), cause)?;
    refused(export(&import(device, &good)?), cause)?;
    refused(export(&ours.split_at(3)?.0), cause)?;

    refused(import::<u32>(device, &good), "not a whole number")?;
    refused(
        import::<u8>(device, &altered(&good, 16, b"?")?),
        "was exported from",
    )?;
    let longer = altered(&good, 8, &(4_u64 << 20).to_le_bytes())?;
    check!(import::<u8>(device, &longer).is_err());
    let socket = UnixStream::pair().map_err(Stop::failed)?.0;
    let no_memory = Export::from_parts(socket.into(), &good.description())?;
    check!(import::<u8>(device, &no_memory).is_err());
    Ok(())
}
