//! Holding a queue back, to test ordering.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::Queue;
use crate::order::{Turn, capture};
use crate::sync::fork;
use crate::{Error, Result};

/// Holds a queue back until it is dropped or its time is up: see [`Queue::stall`].
#[derive(Debug)]
#[must_use = "the stall ends when this is dropped"]
pub struct Stall {
    end: Option<mpsc::Sender<()>>,
    has_expired: Arc<AtomicBool>,
}

impl Stall {
    /// Whether it still holds the queue, which shows that nothing so far has waited it out.
    pub fn is_holding(&self) -> bool {
        !self.has_expired.load(Ordering::Acquire)
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        if fork::check().is_err() {
            std::mem::forget(self.end.take());
        }
    }
}

impl Queue {
    /// Holds back the work enqueued after this call, as a long kernel would, until the result is
    /// dropped or `at_most` has passed. It makes a race that would seldom show happen every time.
    pub fn stall(&self, at_most: Duration) -> Result<Stall> {
        capture::refuse("stall a queue")?;
        let turn = Turn::begin(self.line, &[])?;
        let gate = turn.queue().stall()?;
        turn.end(false)?;
        let (end, ended) = mpsc::channel();
        let has_expired = Arc::new(AtomicBool::new(false));
        let stall = Stall {
            end: Some(end),
            has_expired: has_expired.clone(),
        };
        let keep_gate = move || {
            _ = ended.recv_timeout(at_most);
            has_expired.store(true, Ordering::Release);
            drop(gate);
        };
        match std::thread::Builder::new()
            .name("usm-stall".into())
            .spawn(keep_gate)
        {
            Ok(_detached) => Ok(stall),
            Err(error) => Err(Error::Unavailable(format!(
                "cannot start a thread to end the stall: {error}"
            ))),
        }
    }
}
