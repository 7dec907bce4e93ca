//! Backends from outside, whose devices are the host under other descriptions.

use std::sync::atomic::{AtomicU32, Ordering};

use usm::backend::{self, Allocation, Backend, Found, Request, VirtualMemory};
use usm::{DeviceInfo, DeviceType, Error, Handle, Result};

/// What opening a fake backend does.
#[derive(Clone, Copy)]
pub(crate) enum Driver {
    /// It lists devices of these types, all peers, and one that is unusable.
    Has(&'static [DeviceType]),
    Fails,
    Panics,
}

struct Fake {
    name: &'static str,
    driver: Driver,
    opened: &'static AtomicU32,
}

/// Registers a backend, and returns what tells how often it has been opened.
pub(crate) fn register(name: &'static str, driver: Driver) -> Result<impl Fn() -> u32> {
    let opened = &*Box::leak(Box::default());
    usm::register(Fake {
        name,
        driver,
        opened,
    })?;
    Ok(|| opened.load(Ordering::Relaxed))
}

impl Backend for Fake {
    fn name(&self) -> &'static str {
        self.name
    }

    fn may_have(&self, device_type: DeviceType) -> bool {
        !matches!(self.driver, Driver::Has(types) if !types.contains(&device_type))
    }

    fn open(&self) -> Result<Vec<Found>> {
        self.opened.fetch_add(1, Ordering::Relaxed);
        let types = match self.driver {
            Driver::Has(types) => types,
            Driver::Fails => return Err(Error::Unavailable("its driver is too old".into())),
            Driver::Panics => std::panic::resume_unwind(Box::new(())),
        };
        let mut found = vec![Found::Unusable {
            info: Box::new(DeviceInfo {
                name: "Relic".into(),
                ..DeviceInfo::default()
            }),
            reason: "it has no shared memory".into(),
        }];
        for (ordinal, &device_type) in (0..).zip(types) {
            let Some(Found::Usable(host)) = usm::native::Native.open()?.pop() else {
                unreachable!("native has one usable device");
            };
            let peers = (0..types.len() as u32).filter(|other| *other != ordinal);
            let info = DeviceInfo {
                backend: self.name,
                ordinal,
                name: format!("{} {device_type} {ordinal}", self.name),
                device_type,
                peers: peers.collect(),
                ..host.info().clone()
            };
            found.push(Found::Usable(Box::new(Device { host, info })));
        }
        Ok(found)
    }
}

struct Device {
    host: Box<dyn backend::Device>,
    info: DeviceInfo,
}

// SAFETY: every call goes to a native device, and those all share memory and fences.
unsafe impl backend::Device for Device {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    fn context(&self) -> Result<Handle> {
        self.host.context()
    }

    fn handle(&self) -> Handle {
        self.host.handle()
    }

    fn allocate(&self, request: Request) -> Result<Option<Box<dyn Allocation>>> {
        self.host.allocate(request)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.host.virtual_memory()
    }

    fn queue(&self) -> Result<Box<dyn backend::Queue>> {
        self.host.queue()
    }
}
