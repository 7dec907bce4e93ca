//! Every object of the driver, behind one lock, and how a broken rule is reported.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use level_zero_sys::{ze_context_desc_t, ze_result_t};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::SUCCESS;
use crate::event::{Event, Pool};
use crate::kernel::{Kernel, Module};
use crate::list::List;
use crate::machine::Driver;
use crate::memory::Allocation;

/// Reports a broken rule, and aborts.
pub(crate) fn fault(what: std::fmt::Arguments<'_>) -> ! {
    _ = writeln!(std::io::stderr(), "ze-driver: {what}");
    std::process::abort()
}

/// Aborts with the message unless the rule holds.
macro_rules! require {
    ($rule:expr, $($message:tt)*) => {
        if !$rule {
            $crate::state::fault(format_args!($($message)*));
        }
    };
}
pub(crate) use require;

/// Aborts unless a structure says that it is of the given type.
macro_rules! require_stype {
    ($structure:expr, $stype:ident) => {
        $crate::state::require!(
            $structure.stype == level_zero_sys::ze_structure_type_t::$stype,
            "stype is not {}",
            stringify!($stype)
        )
    };
}
pub(crate) use require_stype;

/// A handle: a number that is never given out twice, so a stale one is recognised. 0 is null.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct Id(pub(crate) usize);

/// The live objects of one type.
pub(crate) struct Objects<T>(BTreeMap<Id, T>);

impl<T> Default for Objects<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Objects<T> {
    pub(crate) fn add(&mut self, object: T) -> Id {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let id = Id(NEXT.fetch_add(8, Relaxed));
        self.0.insert(id, object);
        id
    }

    pub(crate) fn get(&mut self, id: Id) -> &mut T {
        self.0.get_mut(&id).unwrap_or_else(|| Self::stale())
    }

    pub(crate) fn remove(&mut self, id: Id) -> T {
        self.0.remove(&id).unwrap_or_else(|| Self::stale())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }

    fn stale() -> ! {
        let name = std::any::type_name::<T>();
        fault(format_args!("the handle is of no live {name}"))
    }
}

pub(crate) struct Context {
    pub(crate) driver: &'static Driver,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) contexts: Objects<Context>,
    pub(crate) lists: Objects<List>,
    pub(crate) pools: Objects<Pool>,
    pub(crate) events: Objects<Event>,
    pub(crate) modules: Objects<Module>,
    pub(crate) logs: Objects<()>,
    pub(crate) kernels: Objects<Kernel>,
    /// By their first address.
    pub(crate) allocations: BTreeMap<usize, Allocation>,
}

/// Notified whenever an event is signalled, or a command may have become ready.
pub(crate) static SIGNALLED: Condvar = Condvar::new();

pub(crate) fn lock() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock()
}

pub(crate) extern "C" fn create_context(
    driver: Id,
    desc: &ze_context_desc_t,
    out: &mut Id,
) -> ze_result_t {
    require_stype!(desc, ZE_STRUCTURE_TYPE_CONTEXT_DESC);
    let driver = Driver::get(driver);
    *out = lock().contexts.add(Context { driver });
    SUCCESS
}

pub(crate) extern "C" fn destroy_context(context: Id) -> ze_result_t {
    let state = &mut *lock();
    state.contexts.remove(context);
    let lists = state
        .lists
        .iter()
        .filter(|it| it.context == context)
        .count();
    let pools = state
        .pools
        .iter()
        .filter(|it| it.context == context)
        .count();
    let allocations = state
        .allocations
        .values()
        .filter(|it| it.context == context)
        .count();
    require!(
        lists + pools + allocations == 0,
        "a context is destroyed with {lists} lists, {pools} event pools and {allocations} allocations"
    );
    SUCCESS
}
