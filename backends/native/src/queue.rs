//! Queues whose work a thread runs in order.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use usm_core::{Address, Error, Fence, Gate, Graph, Handle, Kernel, Launch, Queue, Result};

use crate::kernel::Closure;
use crate::memory::os_error;

/// The longest fill pattern, which a job holds inline.
pub(crate) const MAX_PATTERN: usize = 16;
/// How long a worker with nothing to do lives on.
const LINGER: Duration = Duration::from_secs(1);
/// How long a thread polls before it sleeps: about what waking it would cost.
const POLL: Duration = Duration::from_micros(20);

/// Work that can run any number of times.
enum Step {
    Copy {
        src: Address,
        dst: Address,
        bytes: usize,
    },
    Fill {
        dst: Address,
        pattern: [u8; MAX_PATTERN],
        bytes: usize,
    },
    Launch(Box<dyn Fn() + Send + Sync>),
}

impl Step {
    fn run(&self) {
        match *self {
            // SAFETY: the caller of `Queue::copy` or `replay` vouched for both ranges.
            Step::Copy { src, dst, bytes } => unsafe {
                dst.ptr.copy_from_nonoverlapping(src.ptr, bytes)
            },
            Step::Fill {
                dst,
                pattern,
                bytes,
            } => {
                // SAFETY: the caller of `Queue::fill` or `replay` vouched for the range.
                let dst = unsafe { std::slice::from_raw_parts_mut(dst.ptr, bytes) };
                if pattern == [pattern[0]; MAX_PATTERN] {
                    dst.fill(pattern[0]);
                } else {
                    let (whole, rest) = dst.as_chunks_mut();
                    whole.fill(pattern);
                    rest.copy_from_slice(&pattern[..rest.len()]);
                }
            }
            Step::Launch(ref call) => call(),
        }
    }
}

struct Steps(Arc<[Step]>);

impl Graph for Steps {}

enum Job {
    Step(Step),
    Wait(Arc<dyn Fence>),
    Call(Box<dyn FnOnce() + Send>),
}

impl Job {
    /// Does the job, and tells whether it succeeded.
    fn run(self) -> bool {
        match self {
            Job::Step(step) => catch_unwind(AssertUnwindSafe(|| step.run())).is_ok(),
            Job::Wait(fence) => fence.wait().is_ok(),
            Job::Call(call) => catch_unwind(AssertUnwindSafe(call)).is_ok(),
        }
    }
}

#[derive(Default)]
struct Inbox {
    jobs: VecDeque<Job>,
    has_worker: bool,
}

/// What a queue, its worker and its fences share. Jobs are numbered from 1.
#[derive(Default)]
struct Stream {
    inbox: Mutex<Inbox>,
    /// Signalled under `inbox` when a job arrives.
    arrived: Condvar,
    /// Signalled under `inbox` when the job that `awaited` names has ended.
    advanced: Condvar,
    /// Written under `inbox`.
    submitted: AtomicU64,
    ended: AtomicU64,
    /// The first job that a sleeping thread waits for, or 0. Written under `inbox`.
    awaited: AtomicU64,
    /// Job `ended + 1` failed, and nothing runs any more.
    failed: AtomicBool,
}

/// Polls for a moment, and tells whether `ready` came true.
fn poll(ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() > POLL {
            return false;
        }
        std::hint::spin_loop();
    }
    true
}

impl Stream {
    fn submit(self: &Arc<Self>, job: Job) -> Result<()> {
        let mut inbox = self.inbox.lock();
        self.health()?;
        if !inbox.has_worker {
            let stream = self.clone();
            std::thread::Builder::new()
                .name("usm-native".into())
                .spawn(move || stream.work())
                .map_err(|error| os_error("thread spawn", &error))?;
            inbox.has_worker = true;
        }
        inbox.jobs.push_back(job);
        self.submitted.store(
            self.submitted.load(Ordering::Relaxed) + 1,
            Ordering::Relaxed,
        );
        drop(inbox);
        self.arrived.notify_one();
        Ok(())
    }

    fn work(&self) {
        let mut batch = VecDeque::new();
        while self.take_jobs(&mut batch) {
            for job in batch.drain(..) {
                if !job.run() {
                    let _inbox = self.inbox.lock();
                    self.failed.store(true, Ordering::Release);
                    self.advanced.notify_all();
                    return;
                }
                // A sleeper stores `awaited` and then loads `ended`, so one side sees the other.
                let ended = self.ended.fetch_add(1, Ordering::SeqCst) + 1;
                if (1..=ended).contains(&self.awaited.load(Ordering::SeqCst)) {
                    let _inbox = self.inbox.lock();
                    self.awaited.store(0, Ordering::SeqCst);
                    self.advanced.notify_all();
                }
            }
        }
    }

    /// Waits for jobs and moves them to `batch`. False if none came and the worker should end.
    fn take_jobs(&self, batch: &mut VecDeque<Job>) -> bool {
        poll(|| self.submitted.load(Ordering::Relaxed) > self.ended.load(Ordering::Relaxed));
        let mut inbox = self.inbox.lock();
        if inbox.jobs.is_empty() {
            self.arrived.wait_for(&mut inbox, LINGER);
        }
        std::mem::swap(&mut inbox.jobs, batch);
        inbox.has_worker = !batch.is_empty();
        inbox.has_worker
    }

    fn health(&self) -> Result<()> {
        if self.failed.load(Ordering::Acquire) {
            let advice =
                "work on this queue, or work that it waited for, panicked: use a new queue";
            return Err(Error::driver(crate::NAME, "enqueue", 0, "a panic", advice));
        }
        Ok(())
    }

    fn has_ended(&self, job: u64) -> Result<bool> {
        // Health is read first: `ended` is final once the stream has failed.
        let health = self.health();
        if self.ended.load(Ordering::SeqCst) >= job {
            Ok(true)
        } else {
            health.map(|()| false)
        }
    }

    fn sleep_until(&self, job: u64, inbox: &mut MutexGuard<'_, Inbox>) -> Result<()> {
        loop {
            if !(1..=job).contains(&self.awaited.load(Ordering::SeqCst)) {
                self.awaited.store(job, Ordering::SeqCst);
            }
            if self.has_ended(job)? {
                return Ok(());
            }
            self.advanced.wait(inbox);
        }
    }
}

#[derive(Default)]
pub(crate) struct NativeQueue {
    stream: Arc<Stream>,
    /// Present during a capture.
    captured: Option<Vec<Step>>,
}

impl NativeQueue {
    /// Another queue on the same stream.
    pub(crate) fn share(&self) -> Self {
        Self {
            stream: self.stream.clone(),
            captured: None,
        }
    }

    fn add(&mut self, step: Step) -> Result<()> {
        match &mut self.captured {
            Some(steps) => steps.push(step),
            None => self.stream.submit(Job::Step(step))?,
        }
        Ok(())
    }

    /// The stream, for what a graph cannot hold.
    fn running(&self) -> Result<&Arc<Stream>> {
        match self.captured {
            Some(_) => Err(Error::Unsupported(
                "native captures only copies, fills and launches: make the closure a kernel".into(),
            )),
            None => Ok(&self.stream),
        }
    }
}

impl Drop for NativeQueue {
    fn drop(&mut self) {
        // A worker that is woken to no job ends.
        self.stream.arrived.notify_one();
    }
}

// SAFETY: one worker at a time runs the jobs, in the order they were submitted.
unsafe impl Queue for NativeQueue {
    fn handle(&mut self) -> Result<Handle> {
        Ok(std::ptr::from_mut(self).cast())
    }

    unsafe fn copy(&mut self, src: Address, dst: Address, bytes: usize) -> Result<()> {
        self.add(Step::Copy { src, dst, bytes })
    }

    unsafe fn fill(&mut self, dst: Address, pattern: &[u8], bytes: usize) -> Result<()> {
        let pattern = std::array::from_fn(|i| pattern[i & (pattern.len() - 1)]);
        self.add(Step::Fill {
            dst,
            pattern,
            bytes,
        })
    }

    unsafe fn launch(&mut self, kernel: &dyn Kernel, launch: Launch<'_>) -> Result<()> {
        let work = kernel.downcast::<Closure>()?.bind(launch);
        self.add(Step::Launch(Box::new(work)))
    }

    fn record(&mut self) -> Result<Arc<dyn Fence>> {
        let job = self.running()?.submitted.load(Ordering::Relaxed);
        Ok(Arc::new(NativeFence {
            stream: self.stream.clone(),
            job,
        }))
    }

    fn wait(&mut self, fence: &Arc<dyn Fence>) -> Result<()> {
        self.running()?.submit(Job::Wait(fence.clone()))
    }

    fn stall(&mut self) -> Result<Gate> {
        let (gate, opened) = mpsc::channel::<()>();
        self.running()?
            .submit(Job::Call(Box::new(move || _ = opened.recv())))?;
        Ok(Box::new(gate))
    }

    fn begin_capture(&mut self) -> Result<()> {
        self.captured = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&mut self) -> Result<Box<dyn Graph>> {
        let steps = self.captured.take().unwrap_or_default();
        Ok(Box::new(Steps(steps.into())))
    }

    unsafe fn replay(&mut self, graph: &dyn Graph) -> Result<()> {
        let steps = graph.downcast::<Steps>()?.0.clone();
        let work = move || steps.iter().for_each(Step::run);
        self.running()?.submit(Job::Call(Box::new(work)))
    }
}

/// Runs `work` in order on a native queue, as a kernel would run on a GPU's.
///
/// If `work` panics, the queue runs nothing more and every wait for it is an error. It runs only
/// once, so a queue that is being captured refuses it.
///
/// # Safety
///
/// `queue` is the handle that a queue of this backend has lent for the duration of the call.
pub unsafe fn enqueue(queue: Handle, work: impl FnOnce() + Send + 'static) -> Result<()> {
    // SAFETY: `NativeQueue::handle` made the pointer from a queue that is still lent.
    let queue = unsafe { &*queue.cast::<NativeQueue>() };
    queue.running()?.submit(Job::Call(Box::new(work)))
}

struct NativeFence {
    stream: Arc<Stream>,
    job: u64,
}

// SAFETY: `ended` is raised after a job's writes and read with acquire ordering.
unsafe impl Fence for NativeFence {
    fn is_done(&self) -> Result<bool> {
        self.stream.has_ended(self.job)
    }

    fn wait(&self) -> Result<()> {
        if poll(|| self.stream.ended.load(Ordering::Acquire) >= self.job) {
            return Ok(());
        }
        self.stream
            .sleep_until(self.job, &mut self.stream.inbox.lock())
    }
}
