//! Event pools and events.

use std::time::{Duration, Instant};

use level_zero_sys::*;

use crate::SUCCESS;
use crate::machine::Device;
use crate::state::{Id, SIGNALLED, State, lock, require, require_stype};

pub(crate) struct Pool {
    pub(crate) context: Id,
    /// Those that may use it. None means all.
    devices: Vec<&'static Device>,
    is_host_visible: bool,
    /// Whether each index has an event.
    taken: Vec<bool>,
}

pub(crate) struct Event {
    pool: Id,
    index: usize,
    /// Its signal makes a device's writes visible to the host.
    has_host_scope: bool,
    pub(crate) is_signalled: bool,
    /// An unfinished command will signal it.
    pub(crate) is_promised: bool,
    /// An in-order list has signalled it, which in Intel's driver no reset undoes.
    pub(crate) is_counted: bool,
    /// Unfinished commands and host threads that wait on it.
    pub(crate) waiters: usize,
}

impl Event {
    fn require_unused(&self, what: &str) {
        require!(
            !self.is_promised,
            "an event is {what} before a command has signalled it"
        );
        require!(self.waiters == 0, "an event is {what} while it is awaited");
    }

    pub(crate) fn require_fresh(&self) {
        require!(
            !self.is_signalled && !self.is_promised,
            "an event is signalled twice with no reset"
        );
    }
}

impl State {
    /// An event that a list on `device` in `context` may use.
    pub(crate) fn event_for(&mut self, id: Id, context: Id, device: &Device) -> &mut Event {
        let event = self.events.get(id);
        let pool = self.pools.get(event.pool);
        require!(pool.context == context, "the event is of another context");
        require!(
            pool.devices.is_empty() || pool.devices.contains(&device),
            "the event's pool is not visible to the device"
        );
        event
    }

    fn event_for_host(&mut self, id: Id) -> &mut Event {
        let event = self.events.get(id);
        let is_visible = self.pools.get(event.pool).is_host_visible;
        require!(is_visible, "the event's pool is not visible to the host");
        event
    }
}

pub(crate) extern "C" fn create_pool(
    context: Id,
    desc: &ze_event_pool_desc_t,
    count: u32,
    devices: *const Id,
    out: &mut Id,
) -> ze_result_t {
    require_stype!(desc, ZE_STRUCTURE_TYPE_EVENT_POOL_DESC);
    // SAFETY: the API's caller gave `count` handles.
    let devices = (0..count as usize).map(|i| Device::of(context, unsafe { *devices.add(i) }));
    let pool = Pool {
        context,
        devices: devices.collect(),
        is_host_visible: desc.flags & ze_event_pool_flag_t::ZE_EVENT_POOL_FLAG_HOST_VISIBLE.0 != 0,
        taken: vec![false; desc.count as usize],
    };
    let state = &mut *lock();
    state.contexts.get(context);
    *out = state.pools.add(pool);
    SUCCESS
}

pub(crate) extern "C" fn destroy_pool(pool: Id) -> ze_result_t {
    let pool = lock().pools.remove(pool);
    require!(
        !pool.taken.contains(&true),
        "a pool is destroyed before its events"
    );
    SUCCESS
}

pub(crate) extern "C" fn create(pool: Id, desc: &ze_event_desc_t, out: &mut Id) -> ze_result_t {
    require_stype!(desc, ZE_STRUCTURE_TYPE_EVENT_DESC);
    let state = &mut *lock();
    let (index, taken) = (desc.index as usize, &mut state.pools.get(pool).taken);
    require!(
        taken.get(index) == Some(&false),
        "the pool has no free index {index}"
    );
    taken[index] = true;
    *out = state.events.add(Event {
        pool,
        index,
        has_host_scope: desc.signal & ze_event_scope_flag_t::ZE_EVENT_SCOPE_FLAG_HOST.0 != 0,
        is_signalled: false,
        is_promised: false,
        is_counted: false,
        waiters: 0,
    });
    SUCCESS
}

pub(crate) extern "C" fn destroy(event: Id) -> ze_result_t {
    let state = &mut *lock();
    let event = state.events.remove(event);
    event.require_unused("destroyed");
    state.pools.get(event.pool).taken[event.index] = false;
    SUCCESS
}

pub(crate) extern "C" fn signal(event: Id) -> ze_result_t {
    let state = &mut *lock();
    let event = state.event_for_host(event);
    event.require_fresh();
    require!(
        !event.is_counted,
        "the host signals an event that an in-order list has signalled"
    );
    event.is_signalled = true;
    SIGNALLED.notify_all();
    SUCCESS
}

pub(crate) extern "C" fn reset(event: Id) -> ze_result_t {
    let state = &mut *lock();
    let event = state.event_for_host(event);
    event.require_unused("reset");
    event.is_signalled = false;
    SUCCESS
}

pub(crate) extern "C" fn query(event: Id) -> ze_result_t {
    synchronize(event, 0)
}

pub(crate) extern "C" fn synchronize(id: Id, nanoseconds: u64) -> ze_result_t {
    let deadline = Instant::now() + Duration::from_nanos(nanoseconds);
    let mut state = lock();
    let event = state.event_for_host(id);
    require!(
        event.has_host_scope,
        "the host awaits an event that lacks the host's scope"
    );
    event.waiters += 1;
    while !state.events.get(id).is_signalled && Instant::now() < deadline {
        SIGNALLED.wait_until(&mut state, deadline);
    }
    let event = state.events.get(id);
    event.waiters -= 1;
    match event.is_signalled {
        true => SUCCESS,
        false => ze_result_t::ZE_RESULT_NOT_READY,
    }
}
