//! The untyped memory of one buffer.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use usm_core::{Address, MapAccess};

use super::arena::Arena;
use super::block::Block;
use crate::device::DeviceState;
use crate::order::{Line, Mode, Stamps, Uses, capture};
use crate::sync::fork;
use crate::{Kind, Result};

/// Sole possession of a block, which goes back to its arena on drop.
pub(crate) struct Memory {
    pub(super) block: &'static Block,
    pub(super) arena: &'static Arena,
}

impl Memory {
    #[inline]
    pub(crate) fn ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.block.address() as usize)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.block.len() as usize
    }

    #[inline]
    pub(crate) fn kind(&self) -> Kind {
        self.arena.pool.flavour.kind
    }

    #[inline]
    pub(crate) fn device(&self) -> &'static DeviceState {
        self.arena.pool.device
    }

    pub(crate) fn pool(&self) -> &'static super::Pool {
        self.arena.pool
    }

    #[inline]
    pub(crate) fn address(&self) -> Address {
        Address {
            ptr: self.ptr(),
            kind: self.kind(),
            owner: self.device().ordinal,
        }
    }

    #[inline]
    pub(crate) fn uses(&self) -> &Uses {
        &self.block.uses
    }

    /// Whether it is a whole driver allocation that the CPU must map.
    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        self.arena.pool.is_mapped && self.len() > 0
    }

    /// The unfinished work that conflicts with the CPU's use in `mode`.
    #[inline]
    pub(crate) fn conflicts(&self, mode: Mode) -> Stamps {
        let mut stamps = Stamps::default();
        self.uses().add_conflicts(mode, None, &mut stamps);
        stamps
    }

    /// Waits until the CPU may use it in `mode`, for as long as the borrow behind that mode lasts.
    #[inline]
    pub(crate) fn prepare_for_cpu(&self, mode: Mode) -> Result<()> {
        capture::refuse("touch a buffer from the CPU")?;
        self.conflicts(mode).wait()?;
        let access = if mode == Mode::Read {
            MapAccess::Read
        } else {
            MapAccess::Write
        };
        if self.is_mapped() {
            self.remap(|_| Some(access))
        } else {
            Ok(())
        }
    }

    /// Whether work on `line` needs no preparation, and has no other line's to wait for.
    #[inline]
    pub(crate) fn is_only_used_on(&self, line: &Line) -> bool {
        let pool = self.arena.pool;
        self.uses().started_on(line)
            && !self.uses().has_list()
            && !pool.is_mapped
            && std::ptr::eq(pool.device, line.device)
    }

    /// Checks that `device` can reach it, and takes it from the CPU as far as `mode` needs.
    #[inline]
    pub(crate) fn prepare_for(&self, device: &'static DeviceState, mode: Mode) -> Result<()> {
        if !std::ptr::eq(device, self.device()) {
            device.reach(self.device(), self.kind())?;
        }
        if self.is_mapped() {
            self.remap(|mapped| {
                mapped.filter(|&access| access == MapAccess::Read && mode == Mode::Read)
            })?;
        }
        Ok(())
    }

    fn remap(&self, access: impl FnOnce(Option<MapAccess>) -> Option<MapAccess>) -> Result<()> {
        let Some(slab) = self.arena.slab_holding(self.block.address()) else {
            return Ok(());
        };
        // SAFETY: the CPU's conflicts were waited for. A mapping for writing lasts only as long as
        // an exclusive borrow, and one for reading is ended only for a write, which needs one.
        unsafe { slab.remap(access) }
    }

    pub(crate) fn label(&self) -> Option<Arc<str>> {
        fork::check().ok()?;
        self.arena.lock().label(self.block).cloned()
    }

    pub(crate) fn set_label(&self, label: Arc<str>) {
        if fork::check().is_ok() {
            self.arena.lock().set_label(self.block, label);
        }
    }

    /// Two parts that are ordered separately. `at` is at most the length, and it is not mapped.
    pub(crate) fn split(self, at: usize) -> [Self; 2] {
        let Self { block, arena } = *ManuallyDrop::new(self);
        arena
            .lock()
            .split(block, at as u64)
            .map(|block| Self { block, arena })
    }
}

impl Drop for Memory {
    #[inline]
    fn drop(&mut self) {
        self.arena.free(self.block);
    }
}
