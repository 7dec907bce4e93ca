//! The handle of an exported buffer, and its way through a socket.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use usm_alloc::MAX_SIZE;

use crate::{Error, Result};

/// A description is this, the length as 8 little-endian bytes, and the device padded with zeros.
const MAGIC: &[u8; 8] = b"usm-ipc1";
pub(super) const DEVICE_BYTES: usize = 64;

/// A handle to an [exported](crate::Buffer::export) buffer: a file descriptor, which keeps the
/// memory alive, and a description of a few bytes.
#[derive(Debug)]
pub struct Export {
    file: OwnedFd,
    len: usize,
    device: String,
}

impl Export {
    /// The length of a [description](Self::description).
    pub const DESCRIPTION_BYTES: usize = 16 + DEVICE_BYTES;

    pub(super) fn new(file: OwnedFd, len: usize, device: String) -> Self {
        Self { file, len, device }
    }

    /// The buffer's length in bytes.
    pub fn len_bytes(&self) -> usize {
        self.len
    }

    /// The buffer's backend, and after a space its device's [UUID](crate::DeviceInfo::uuid) if any.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// What must travel with the descriptor, for those who pass that on themselves.
    pub fn description(&self) -> [u8; Self::DESCRIPTION_BYTES] {
        let len = (self.len as u64).to_le_bytes();
        let mut bytes = MAGIC.iter().chain(&len).chain(self.device.as_bytes());
        std::array::from_fn(|_| bytes.next().copied().unwrap_or(0))
    }

    /// The handle with this descriptor and description. Importing it checks that they belong together.
    pub fn from_parts(file: OwnedFd, description: &[u8]) -> Result<Self> {
        let bad = |why| Error::InvalidArgument(format!("this describes no exported buffer: {why}"));
        let (len, device) = (description.strip_prefix(MAGIC))
            .ok_or_else(|| bad("it is something else, or from another version of usm"))?
            .split_first_chunk()
            .filter(|(_, device)| device.len() == DEVICE_BYTES)
            .ok_or_else(|| bad("it is too short or too long"))?;
        let len = (usize::try_from(u64::from_le_bytes(*len)).ok())
            .filter(|&len| (1..=MAX_SIZE).contains(&(len as u64)))
            .ok_or_else(|| bad("no buffer has its length"))?;
        let device = (str::from_utf8(device).ok())
            .map(|device| device.trim_end_matches('\0'))
            .filter(|device| !device.is_empty() && !device.contains(char::is_control))
            .ok_or_else(|| bad("it names no device"))?;
        Ok(Self::new(file, len, device.into()))
    }

    /// Sends the handle to the process at the other end. It can be received after this one has ended.
    pub fn send(&self, socket: &UnixStream) -> io::Result<()> {
        let (description, files) = (self.description(), [self.as_fd()]);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let mut rest = &description[..];
        while !rest.is_empty() {
            let send = || {
                sendmsg(
                    socket,
                    &[IoSlice::new(rest)],
                    &mut control,
                    SendFlags::NOSIGNAL,
                )
            };
            rest = &rest[retry_on_intr(send)?..];
            control.clear();
        }
        Ok(())
    }

    /// Waits for a handle that was [sent](Self::send). Anything else is
    /// [`InvalidData`](io::ErrorKind::InvalidData).
    pub fn receive(mut socket: &UnixStream) -> io::Result<Self> {
        let mut description = [0; Self::DESCRIPTION_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            let into = &mut [IoSliceMut::new(&mut description)];
            recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let export = match (received.bytes, file) {
            (0, _) => return Err(io::ErrorKind::UnexpectedEof.into()),
            (_, None) => Err(Error::InvalidArgument(
                "no file descriptor came: it was not sent, or too many files are open".into(),
            )),
            (bytes, Some(file)) => {
                socket.read_exact(&mut description[bytes..])?;
                Self::from_parts(file, &description)
            }
        };
        export.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }
}

impl AsFd for Export {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn file() -> OwnedFd {
        UnixStream::pair().unwrap().0.into()
    }

    #[test]
    fn only_a_sound_description_is_taken() {
        let good = Export::new(file(), 1000, "cuda GPU-1".into()).description();
        let export = Export::from_parts(file(), &good).unwrap();
        assert_eq!((export.len_bytes(), export.device()), (1000, "cuda GPU-1"));
        let with =
            |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
        let changed = [
            with(7, b"2"),
            with(8, &[0; 8]),
            with(8, &[0xFF; 8]),
            with(8, &(MAX_SIZE + 1).to_le_bytes()),
            with(16, &[0; 10]),
            with(16, &[0xFF]),
            with(17, b"\n"),
            with(79, b"x"),
            [&good[..], &[0]].concat(),
        ];
        let cut = (0..good.len()).map(|len| good[..len].to_vec());
        for bad in cut.chain(changed) {
            let refused = Export::from_parts(file(), &bad);
            assert!(matches!(refused, Err(Error::InvalidArgument(_))), "{bad:?}");
        }
    }

    #[test]
    fn a_socket_carries_handles_and_nothing_else() {
        let (mut here, there) = UnixStream::pair().unwrap();
        let exports = [1, 2].map(|len| Export::new(file(), len, "native".into()));
        exports.iter().for_each(|it| it.send(&here).unwrap());
        here.write_all(&exports[0].description()).unwrap();
        drop(here);
        let next = || (Export::receive(&there).map(|it| it.len)).map_err(|error| error.kind());
        let (invalid, ended) = (io::ErrorKind::InvalidData, io::ErrorKind::UnexpectedEof);
        let expected = [Ok(1), Ok(2), Err(invalid), Err(ended)];
        assert_eq!([(); 4].map(|()| next()), expected);
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded::config())]

        #[test]
        fn a_damaged_description_is_refused_or_read_exactly(
            damage in proptest::collection::vec((0..32_usize, proptest::num::u8::ANY), 1..4),
        ) {
            let mut bytes = Export::new(file(), 1000, "cuda GPU-1".into()).description();
            damage.iter().for_each(|&(at, byte)| bytes[at] = byte);
            if let Ok(export) = Export::from_parts(file(), &bytes) {
                assert_eq!(export.description(), bytes);
                assert!((1..=MAX_SIZE).contains(&(export.len as u64)));
                assert!(!export.device.contains(char::is_control));
            }
        }
    }
}
