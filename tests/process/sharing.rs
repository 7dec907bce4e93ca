//! A buffer passes between processes, over a socket that is each one's standard input.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use libtest_mimic::{Completion, Failed};
use usm::{Device, DeviceBuffer, Error, Export, Options};

crate::tests! {
    a_buffer_outlives_each_process_that_had_it: in_turn,
}

/// Holds how many processes have had the buffer.
const TURN: &str = "USM_TEST_TURN";
const LEN: u32 = 1 << 20 | 1;

/// Runs three children, each after the last has ended. Meanwhile only the socket has the buffer.
fn in_turn(mut child: Command) -> Result<Completion, Failed> {
    let ends = <[_; 2]>::from(UnixStream::pair()?);
    for turn in 0..3 {
        let end = OwnedFd::from(ends[turn % 2].try_clone()?);
        let output = crate::succeeds(child.env(TURN, turn.to_string()).stdin(end))?;
        if !output.stdout.is_empty() {
            return Ok(Completion::ignored_with(String::from_utf8(output.stdout)?));
        }
    }
    Ok(Completion::Completed)
}

fn a_buffer_outlives_each_process_that_had_it() -> usm::Result<()> {
    let turn: u32 = std::env::var(TURN)
        .expect("no turn")
        .parse()
        .expect("no number");
    let socket = std::io::stdin().as_fd().try_clone_to_owned();
    let socket = UnixStream::from(socket.expect("no socket"));
    let device = Device::from_env()?;
    let queue = device.queue()?;
    let (mut buffer, export): (DeviceBuffer<u32>, _) = if turn == 0 {
        let buffer = match queue.alloc_with(LEN as usize, Options::new().exportable()) {
            Err(Error::Unsupported(reason)) => {
                print!("{reason}");
                return Ok(());
            }
            buffer => buffer?,
        };
        // SAFETY: one process runs at a time, and finishes its work.
        let export = unsafe { buffer.export() }?;
        (buffer, export)
    } else {
        let export = Export::receive(&socket).expect("no handle came");
        // SAFETY: as above.
        let buffer = unsafe { device.import(&export) }?;
        assert!(queue.to_vec(&buffer)?.into_iter().eq(turn..turn + LEN));
        (buffer, export)
    };
    queue.upload(&Vec::from_iter(turn + 1..=turn + LEN), &mut buffer)?;
    export.send(&socket).expect("cannot send the handle");
    queue.finish()
}
