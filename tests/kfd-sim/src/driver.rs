//! The driver of one process, and the thread that plays all its GPUs.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use usm_kfd_sim_control::Call;

use crate::events::Events;
use crate::memory::Memory;
use crate::pages::Store;
use crate::queue::Queues;
use crate::settings::Settings;
use crate::topology::Topology;
use crate::work::{Engine, Progress};
use crate::{Result, control, stop, versions};

/// Doorbells and signals are written by plain stores, so they have to be polled. The pause grows
/// between these bounds while nothing happens.
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// Null, or a leaked driver, which a forked child inherits without its thread.
static DRIVER: AtomicPtr<Driver> = AtomicPtr::new(std::ptr::null_mut());

pub(crate) struct Driver {
    process: u32,
    store: &'static Store,
    pub(crate) settings: Settings,
    pub(crate) topology: Topology,
    pub(crate) events: Events,
    pub(crate) state: Mutex<State>,
    /// The GPUs' thread. It does not sleep in `parking_lot`, whose table of sleepers a forked child
    /// would inherit without the thread.
    gpus: OnceLock<Thread>,
}

pub(crate) struct State {
    pub(crate) memory: Memory,
    pub(crate) queues: Queues,
}

impl Driver {
    /// Opens `/dev/kfd`. As in the kernel, what the process holds outlasts its descriptors.
    pub(crate) fn open() -> Result<&'static Self> {
        static STARTING: Mutex<()> = Mutex::new(());
        versions::check();
        let _starting = STARTING.lock();
        let driver = Self::current().unwrap_or_else(Self::start);
        control::admit(Call::Open).map(|()| driver)
    }

    fn start() -> &'static Self {
        control::fail_from_env();
        let settings = Settings::from_env();
        let store = Store::new().unwrap_or_else(|error| stop(format!("no memory file: {error}")));
        let store = Box::leak(Box::new(store));
        let driver: &Self = Box::leak(Box::new(Self {
            process: std::process::id(),
            store,
            topology: Topology::new(&settings),
            events: Events::default(),
            state: Mutex::new(State {
                memory: Memory::new(store, settings.vram),
                queues: Queues::new(store),
            }),
            gpus: OnceLock::new(),
            settings,
        }));
        let thread = std::thread::Builder::new().name("kfd-sim".into());
        if let Err(error) = thread.spawn(|| {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| driver.run()));
            stop("the simulator has a bug");
        }) {
            stop(format!("no thread for the GPUs: {error}"));
        }
        DRIVER.store(std::ptr::from_ref(driver).cast_mut(), Ordering::Release);
        driver
    }

    fn latest() -> Option<&'static Self> {
        // SAFETY: the pointer is null or was leaked.
        unsafe { DRIVER.load(Ordering::Acquire).as_ref() }
    }

    /// The driver, if this very process has opened it.
    pub(crate) fn current() -> Option<&'static Self> {
        Self::latest().filter(|driver| driver.process == std::process::id())
    }

    /// The driver behind `fd`, if that is one of its descriptors. Like the kernel's, it refuses a
    /// descriptor that was inherited through `fork`.
    pub(crate) fn behind(fd: c_int) -> Option<Result<&'static Self>> {
        let ours = Self::latest()?.store.is_behind(fd);
        ours.then(|| Self::current().ok_or(libc::EBADF))
    }

    /// A new descriptor for `/dev/kfd` or a render node.
    pub(crate) fn descriptor(&self) -> Result<c_int> {
        self.store.descriptor()
    }

    /// Makes the GPUs look at their queues now.
    pub(crate) fn wake(&self) {
        self.gpus.get().inspect(|thread| thread.unpark());
    }

    /// Gives each queue a step in turn. No step blocks, so no queue holds another.
    fn run(&self) {
        self.gpus.get_or_init(std::thread::current);
        let mut state = self.state.lock();
        let mut last_busy = Instant::now();
        loop {
            let State { memory, queues } = &mut *state;
            let mut pause = (last_busy.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            for queue in queues.iter_mut() {
                let engine = Engine {
                    memory: memory.seen_by(queue.gpu),
                    events: &self.events,
                    settings: &self.settings,
                };
                match queue.step(&engine) {
                    Progress::Done | Progress::Some => pause = Duration::ZERO,
                    Progress::After(delay) => pause = pause.min(delay),
                    Progress::Blocked => {}
                }
            }
            if pause.is_zero() {
                last_busy = Instant::now();
                MutexGuard::bump(&mut state);
            } else if queues.count() == 0 {
                MutexGuard::unlocked(&mut state, std::thread::park);
            } else {
                MutexGuard::unlocked(&mut state, || std::thread::park_timeout(pause));
            }
        }
    }
}
