//! `USM_TRACE`: a log of every allocation and free, in RMM's format.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;

use crate::order::Line;
use crate::{Error, Result};

/// The file is not buffered, so a program that crashes leaves all of its log. `None` once a write
/// has failed.
#[derive(Debug)]
pub(crate) struct Trace(Mutex<Option<File>>);

/// The process's one log, which is created at the first path asked for.
pub(crate) fn open(path: &Path) -> Result<&'static Trace> {
    static TRACE: OnceLock<Result<Trace>> = OnceLock::new();
    let trace = TRACE.get_or_init(|| match create(path) {
        Ok(file) => Ok(Trace(Mutex::new(Some(file)))),
        Err(error) => Err(Error::InvalidArgument(format!(
            "USM_TRACE: cannot write {path:?}: {error}"
        ))),
    });
    trace.as_ref().map_err(Error::clone)
}

fn create(path: &Path) -> io::Result<File> {
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)?;
    if file.metadata()?.is_file() {
        // Children and MPI ranks inherit the variable, and must not overwrite each other's logs.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return create(
                &PathBuf::from(path).with_added_extension(std::process::id().to_string()),
            );
        }
        file.set_len(0)?;
    }
    file.write_all(b"Thread,Time,Action,Pointer,Size,Stream\n")?;
    Ok(file)
}

impl Trace {
    /// Writes one row. Address 0 is a request that failed.
    pub(crate) fn write(&self, action: &str, address: u64, len: u64, line: &Line) {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Relaxed));
        let thread = THREAD.with(|thread| *thread);
        let mut file = self.0.lock();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (seconds, micros) = (now.as_secs(), now.subsec_micros());
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let row = format!(
            "{thread},{hour:02}:{minute:02}:{second:02}.{micros:06},{action},{address:#x},{len},{line:p}\n"
        );
        if let Some(Err(error)) = file.as_mut().map(|file| file.write_all(row.as_bytes())) {
            log::error!("USM_TRACE ends here: {error}");
            *file = None;
        }
    }
}
