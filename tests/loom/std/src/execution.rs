//! One run of a model: its stock of loom objects, its thread-locals and its weakening.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::rc::Rc;
use std::sync::PoisonError;
use std::sync::atomic::{AtomicU64, Ordering};

use loom::thread::{JoinHandle, ThreadId};

/// How many atomics and mutexes a model may use.
const STOCK: usize = 48;

/// A deliberate fault: in files whose path ends so, operations of this name lose their ordering.
pub type Weakening = (&'static str, &'static str);

#[derive(Default)]
pub(crate) struct Object {
    pub(crate) atomic: loom::sync::atomic::AtomicU64,
    pub(crate) mutex: loom::sync::Mutex<()>,
}

struct Value {
    thread: ThreadId,
    key: usize,
    has_destructor: bool,
    /// Dropped only when its thread ends, which a failed execution's never does.
    value: ManuallyDrop<Rc<dyn Any>>,
}

/// The number of objects given out in all executions, plus one.
static GIVEN: AtomicU64 = AtomicU64::new(1);

std::thread_local! {
    /// This execution's objects, and the number of the first.
    static OBJECTS: RefCell<(u64, Vec<Rc<Object>>)> = RefCell::default();
    static VALUES: RefCell<Vec<Value>> = RefCell::default();
    static WEAKENING: Cell<Option<Weakening>> = const { Cell::new(None) };
}

/// The number of an object. One from an earlier execution, as a static has, counts as none.
#[derive(Default)]
pub(crate) struct Ticket(AtomicU64);

impl Ticket {
    pub(crate) const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub(crate) fn object(&self) -> Rc<Object> {
        OBJECTS.with_borrow(|(first, objects)| {
            if self.0.load(Ordering::Relaxed) < *first {
                (self.0).store(GIVEN.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
            }
            objects[(self.0.load(Ordering::Relaxed) - first) as usize].clone()
        })
    }
}

/// The ordering that the caller's operation gets.
#[track_caller]
pub(crate) fn weakened(operation: &str, ordering: Ordering) -> Ordering {
    let caller = Location::caller().file();
    match WEAKENING.get() {
        Some((file, name)) if name == operation && caller.ends_with(file) => Ordering::Relaxed,
        _ => ordering,
    }
}

/// Runs a model in every interleaving with up to so many preemptions, and panics if one fails.
pub fn check(model: fn(), preemptions: usize, weakening: Option<Weakening>) {
    // The statics of the code under test belong to one model at a time.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    WEAKENING.set(weakening);
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 10_000;
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(move || {
        let objects = std::iter::repeat_with(Rc::default).take(STOCK);
        OBJECTS.set((GIVEN.load(Ordering::Relaxed), objects.collect()));
        VALUES.with_borrow_mut(|values| values.clear());
        model();
        end_thread();
    });
}

/// Starts a thread that drops its thread-locals when it ends.
pub fn spawn<T: 'static>(body: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    loom::thread::spawn(|| {
        let result = body();
        end_thread();
        result
    })
}

fn end_thread() {
    let thread = loom::thread::current().id();
    let is_due = |value: &mut Value| value.thread == thread && value.has_destructor;
    for due in VALUES.with_borrow_mut(|values| Vec::from_iter(values.extract_if(.., is_due))) {
        drop(ManuallyDrop::into_inner(due.value));
    }
}

/// A thread-local, by what makes its value.
pub struct Local<T>(pub fn() -> T);

impl<T: 'static> Local<T> {
    fn value(&'static self) -> Rc<T> {
        let (thread, key) = (loom::thread::current().id(), &raw const *self as usize);
        let known = VALUES.with_borrow(|values| {
            let found = (values.iter()).find(|it| (it.thread, it.key) == (thread, key))?;
            Rc::clone(&found.value).downcast().ok()
        });
        known.unwrap_or_else(|| {
            let value = Rc::new(self.0());
            let new = Value {
                thread,
                key,
                has_destructor: std::mem::needs_drop::<T>(),
                value: ManuallyDrop::new(value.clone()),
            };
            VALUES.with_borrow_mut(|values| values.push(new));
            value
        })
    }

    /// Lends the value.
    pub fn try_with<R>(
        &'static self,
        visit: impl FnOnce(&T) -> R,
    ) -> Result<R, std::convert::Infallible> {
        Ok(visit(&self.value()))
    }
}

impl<T: Copy + 'static> Local<Cell<T>> {
    /// The value.
    pub fn get(&'static self) -> T {
        self.value().get()
    }

    /// Changes the value.
    pub fn set(&'static self, value: T) {
        self.value().set(value);
    }
}
