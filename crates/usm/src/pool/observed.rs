//! Allocating and freeing while a trace is written or debugging is on. Such a pool's arenas never
//! have an owner, so the fast paths fail by themselves and need no check.

use std::mem::ManuallyDrop;

use usm_alloc::MAX_SIZE;

use super::arena::Arena;
use super::block::Block;
use super::want::Want;
use super::{Memory, Pool};
use crate::insight::debug::{self, GUARD};
use crate::order::capture;
use crate::sync::fork;
use crate::{Error, Result};

impl Pool {
    pub(super) fn is_observed(&self) -> bool {
        self.device.settings.debug || self.device.settings.trace.is_some()
    }

    #[cold]
    pub(super) fn allocate_observed(&'static self, want: Want) -> Result<Memory> {
        let settings = &self.device.settings;
        let guarded = settings.debug && want.len <= MAX_SIZE;
        let result = self.place(if guarded {
            want.with_margins(want.align, GUARD as u64)
        } else {
            want
        });
        if let Some(trace) = settings.trace {
            match &result {
                Ok(memory) => {
                    let address = memory.block.address() + want.align * u64::from(guarded);
                    trace.write("allocate", address, want.len, want.line);
                }
                Err(Error::OutOfMemory(_)) => {
                    trace.write("allocate failure", 0, want.len, want.line)
                }
                Err(_) => {}
            }
        }
        let memory = result?;
        if guarded {
            let state = memory.arena.lock();
            memory.block.advance(want.align);
            drop(state);
            if let Err(error) = capture::aside(|| debug::prepare(&memory)) {
                // Its guards are not set, so it must not be inspected.
                let Memory { block, arena } = *ManuallyDrop::new(memory);
                arena.lock().free(block);
                return Err(error);
            }
        }
        Ok(memory)
    }
}

impl Arena {
    #[cold]
    pub(super) fn free_observed(&'static self, block: &'static Block) {
        let Some(block) = fork::check()
            .ok()
            .and_then(|()| self.lock().last_of_whole(block))
        else {
            return;
        };
        let settings = &self.pool.device.settings;
        let (memory, len) = (
            ManuallyDrop::new(Memory { block, arena: self }),
            block.len(),
        );
        // Logged first, since the address is another thread's to take as soon as it is free.
        if let (Some(trace), Some(stamp), 1..) =
            (settings.trace, block.uses.last_on_own_line(), len)
        {
            trace.write("free", block.address(), len, stamp.line);
        }
        let inspection =
            (settings.debug && len > 0).then(|| capture::aside(|| debug::inspect(&memory)));
        self.lock().free(block);
        match inspection.map(|inspection| self.release().and(inspection)) {
            Some(Ok(Some(damage))) if !std::thread::panicking() => panic!("{damage}"),
            Some(Ok(Some(damage))) => log::error!("{damage}"),
            Some(Err(error)) => log::error!("{error}"),
            Some(Ok(None)) | None => {}
        }
    }
}
