//! What the `usm` command shares with the benchmarks: reading allocation logs, and replaying them.
//!
//! ```
//! use usm_cli::log::Log;
//! use usm_cli::replay::{Pooled, Replay};
//!
//! let text = "Action,Pointer,Size,Stream\nallocate,0x100,4096,0\nfree,0x100,4096,0\n";
//! let mut log = Log::new(text.as_bytes())?;
//! let mut replay = Replay::new(Pooled::new(usm::Device::select("native")?));
//! while let Some(event) = log.next_event()? {
//!     replay.step(event)?;
//! }
//! replay.finish()?;
//! assert_eq!(log.summary().peak_live_bytes, 4096);
//! # anyhow::Ok(())
//! ```

pub mod log;
pub mod replay;
mod rows;
