//! Keeping code, or a graph, loaded until its last launch has ended.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use usm_core::{Graph, Kernel, Module};

use crate::Result;
use crate::device::DeviceState;
use crate::order::{Line, Stamps};
use crate::sync::{Link, fork};

/// One kernel of a module.
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) raw: Box<dyn Kernel>,
}

/// The driver's objects, in the order to drop them.
#[derive(Default)]
struct Code {
    kernels: Mutex<BTreeMap<String, Arc<Entry>>>,
    /// A closure has none.
    module: Option<Box<dyn Module>>,
    graph: Option<Box<dyn Graph>>,
    /// Work that ends no earlier than its launches, known once it is retired.
    launches: Stamps,
}

/// What a module and its kernels share. Dropping it only hands the code to the device's [`Retired`].
pub(crate) struct Loaded {
    pub(crate) device: &'static DeviceState,
    code: Code,
    /// The lines that it has been launched on.
    lines: Mutex<Vec<&'static Line>>,
    /// One of those, so that a launch on the same line as the last takes no lock.
    last_line: Link<Line>,
}

impl Loaded {
    pub(super) fn new(device: &'static DeviceState, module: Option<Box<dyn Module>>) -> Arc<Self> {
        let code = Code {
            module,
            ..Code::default()
        };
        Arc::new(Self::of(device, code))
    }

    pub(crate) fn of_graph(device: &'static DeviceState, graph: Box<dyn Graph>) -> Self {
        let code = Code {
            graph: Some(graph),
            ..Code::default()
        };
        Self::of(device, code)
    }

    fn of(device: &'static DeviceState, code: Code) -> Self {
        device.retired_code.unload_idle();
        Self {
            device,
            code,
            lines: Mutex::default(),
            last_line: Link::none(),
        }
    }

    pub(crate) fn graph(&self) -> Option<&dyn Graph> {
        self.code.graph.as_deref()
    }

    pub(super) fn raw(&self) -> Option<&dyn Module> {
        self.code.module.as_deref()
    }

    /// The kernel called `name`, which `make` makes the first time.
    pub(super) fn entry(
        &self,
        name: &str,
        make: impl FnOnce(Option<&dyn Module>) -> Result<Box<dyn Kernel>>,
    ) -> Result<Arc<Entry>> {
        let mut kernels = self.code.kernels.lock();
        if let Some(entry) = kernels.get(name) {
            return Ok(entry.clone());
        }
        let entry = Arc::new(Entry {
            name: name.into(),
            raw: make(self.raw())?,
        });
        kernels.insert(name.into(), entry.clone());
        Ok(entry)
    }

    /// Called before each launch.
    #[inline]
    pub(crate) fn note(&self, line: &'static Line) {
        if !self.last_line.is(line) {
            let mut lines = self.lines.lock();
            if !lines.contains(&line) {
                lines.push(line);
            }
            self.last_line.set(Some(line));
        }
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let mut code = std::mem::take(&mut self.code);
        if fork::check().is_err() {
            return std::mem::forget(code);
        }
        for line in self.lines.get_mut() {
            code.launches.add(line.last());
        }
        self.device.retired_code.0.lock().push(code);
    }
}

/// A device's code that nobody can launch any more.
#[derive(Default)]
pub(crate) struct Retired(Mutex<Vec<Code>>);

impl Retired {
    /// Unloads all that `has_ended` holds for. That runs users' destructors, so no lock is held.
    fn unload(&self, mut has_ended: impl FnMut(&Stamps) -> bool) {
        let mut all = std::mem::take(&mut *self.0.lock());
        all.retain(|code| !has_ended(&code.launches));
        self.0.lock().append(&mut all);
    }

    fn unload_idle(&self) {
        self.unload(|launches| {
            launches.iter().all(|launch| {
                launch.line.refresh(launch.number);
                launch.is_done()
            })
        });
    }

    /// Waits for its launches, and unloads it.
    pub(crate) fn unload_all(&self) -> Result<()> {
        let mut result = Ok(());
        self.unload(|launches| {
            let ended = launches.wait();
            ended.map_err(|error| result = Err(error)).is_ok()
        });
        result
    }
}
