//! Queues: rings of packets, their doorbells, and the work of the packet whose turn it is.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::memory::Access;
use crate::pages::{Pages, Store};
use crate::settings::Gpu;
use crate::work::{Engine, Progress, Step};
use crate::{Result, abi, aql, sdma};

/// The doorbells that the runtime maps for each GPU. A queue's id is the index of its doorbell.
const DOORBELLS: u32 = 1024;
/// What a doorbell holds until it is rung.
const SILENT: u64 = u64::MAX;

/// A ring of packets. AQL counts its positions in packets, and SDMA in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Ring {
    base: u64,
    size: u64,
}

impl Ring {
    /// The address of a byte, counted from the first ever written.
    pub(crate) fn at(self, byte: u64) -> u64 {
        self.base + byte % self.size
    }
}

/// What a packet does, and the position of the next.
pub(crate) struct Packet {
    pub(crate) steps: Vec<Step>,
    pub(crate) next: u64,
}

pub(crate) struct Queue {
    pub(crate) gpu: Gpu,
    id: u32,
    args: abi::CreateQueue,
    doorbell: &'static AtomicU64,
    suspended: bool,
    read: u64,
    /// The write position when the doorbell last rang.
    announced: u64,
    steps: VecDeque<Step>,
}

impl Queue {
    /// Does a bounded amount of work, and never waits.
    pub(crate) fn step(&mut self, engine: &Engine) -> Progress {
        if self.suspended {
            return Progress::Blocked;
        }
        let Some(mut step) = self.steps.pop_front() else {
            return self.fetch(engine);
        };
        let progress = engine.run(&mut step, &mut self.steps);
        if progress != Progress::Done {
            self.steps.push_front(step);
        } else if engine.settings.trace {
            eprintln!("kfd-sim: GPU {} queue {}: {step:x?}", self.gpu.0, self.id);
        }
        progress
    }

    fn fetch(&mut self, engine: &Engine) -> Progress {
        let (memory, args) = (engine.memory, &self.args);
        if self.doorbell.swap(SILENT, SeqCst) != SILENT {
            let written: &AtomicU64 = memory.atomic(args.write_pointer, Access::Read);
            self.announced = written.load(SeqCst);
        }
        if self.read >= self.announced {
            return Progress::Blocked;
        }
        let ring = Ring {
            base: args.ring,
            size: args.ring_size.into(),
        };
        let packet = match args.queue_type {
            abi::QUEUE_AQL => aql::decode(memory, ring, self.read),
            _ => Some(sdma::decode(memory, ring, self.read)),
        };
        let Some(Packet { steps, next }) = packet else {
            return Progress::Blocked;
        };
        // As on hardware, the read position says that a packet was fetched, not that it is done.
        memory
            .atomic::<AtomicU64>(args.read_pointer, Access::Write)
            .store(next, SeqCst);
        (self.read, self.steps) = (next, steps.into());
        Progress::Some
    }
}

pub(crate) struct Queues {
    store: &'static Store,
    queues: BTreeMap<u32, Queue>,
    /// By GPU. They are never freed.
    doorbells: BTreeMap<usize, Pages>,
}

impl Queues {
    pub(crate) fn new(store: &'static Store) -> Self {
        Self {
            store,
            queues: BTreeMap::new(),
            doorbells: BTreeMap::new(),
        }
    }

    pub(crate) fn create(&mut self, gpu: Gpu, args: &mut abi::CreateQueue) -> Result {
        let known = [abi::QUEUE_AQL, abi::QUEUE_SDMA, abi::QUEUE_SDMA_XGMI];
        if !known.contains(&args.queue_type) || !args.ring_size.is_power_of_two() {
            return Err(libc::EINVAL);
        }
        let id = (0..DOORBELLS)
            .find(|id| !self.queues.contains_key(id))
            .ok_or(libc::ENOMEM)?;
        let pages = match self.doorbells.entry(gpu.0) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.store.allocate(8 * u64::from(DOORBELLS))?),
        };
        let place = 8 * u64::from(id);
        (args.queue_id, args.doorbell_offset) = (id, pages.offset + place);
        // SAFETY: the word is aligned, and lies in pages that stay mapped for good.
        let doorbell = unsafe { AtomicU64::from_ptr((pages.address + place) as *mut u64) };
        doorbell.store(SILENT, SeqCst);
        let queue = Queue {
            gpu,
            id,
            args: *args,
            doorbell,
            suspended: args.percentage == 0,
            read: 0,
            announced: 0,
            steps: VecDeque::new(),
        };
        self.queues.insert(id, queue);
        Ok(())
    }

    pub(crate) fn suspend(&mut self, id: u32, suspended: bool) -> Result {
        self.queues.get_mut(&id).ok_or(libc::EINVAL)?.suspended = suspended;
        Ok(())
    }

    /// Work that has not run is lost.
    pub(crate) fn destroy(&mut self, id: u32) -> Result {
        self.queues.remove(&id).map(drop).ok_or(libc::EINVAL)
    }

    pub(crate) fn count(&self) -> usize {
        self.queues.len()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.queues.values_mut()
    }
}
