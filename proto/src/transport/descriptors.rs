//! Files for shared memory, and how an open one is handed to another process.
//!
//! A file that is handed over needs no name, so it is gone with its last user however that ends.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// One end of a Unix socket. It never waits, since a file is sent before the order that names it.
pub struct FileChannel(UnixStream);

impl FileChannel {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true).map(|()| Self(socket))
    }

    pub(super) fn send(&self, file: &File) -> io::Result<()> {
        let (mut space, files) = ([MaybeUninit::uninit(); CONTROL_BYTES], [file.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
        Ok(())
    }

    pub(super) fn receive(&self) -> io::Result<File> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&self.0, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        file.map(File::from).ok_or_else(|| io::Error::other("no file came"))
    }
}

/// Writing reserves the space. Running out of it later would be a SIGBUS.
pub(super) fn fill_with_zeros(mut file: File, bytes: u64) -> io::Result<File> {
    io::copy(&mut io::repeat(0).take(bytes), &mut file).map(|_| file)
}
