//! Messages on Unix sockets: a byte that carries any descriptors, then a length, then JSON.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{UnixListener, UnixStream},
};

const LONGEST_MESSAGE: usize = 16 << 20;
const DESCRIPTOR_SPACE: usize = rustix::cmsg_space!(ScmRights(2));

/// Holds the sockets. They are named through its descriptor, since a socket's own path may have only 107 bytes.
pub struct Directory(File);

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        fs_err::create_dir_all(path)?;
        Ok(Self(fs_err::File::open(path)?.into_file()))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }

    /// Takes the place of any earlier socket.
    pub fn listen(&self, name: &str) -> io::Result<UnixListener> {
        let _ = std::fs::remove_file(self.path(name));
        UnixListener::bind(self.path(name))
    }

    pub async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        UnixStream::connect(self.path(name)).await
    }
}

pub async fn send(stream: &mut UnixStream, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let send_first_byte = || {
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::Error::other("a message has too many descriptors"));
        }
        Ok(sendmsg(&*stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
    };
    stream.async_io(Interest::WRITABLE, send_first_byte).await?;
    stream.write_all(&[&(json.len() as u32).to_be_bytes(), &json[..]].concat()).await
}

pub async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let receive_first_byte = || {
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&*stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                descriptors.extend(received);
            }
        }
        Ok(descriptors)
    };
    let descriptors = stream.async_io(Interest::READABLE, receive_first_byte).await?;
    let length = stream.read_u32().await? as usize;
    if length > LONGEST_MESSAGE {
        return Err(io::Error::other(format!("a message has {length} bytes")));
    }
    let mut json = vec![0; length];
    stream.read_exact(&mut json).await?;
    // The parser's own error might quote a secret.
    let message = serde_json::from_slice(&json).map_err(|_| io::Error::other("a message is not understood"))?;
    Ok((message, descriptors))
}

/// Returns once the other end has closed a connection on which it has no more to say.
pub async fn until_closed(stream: &mut UnixStream) {
    while matches!(stream.read(&mut [0]).await, Ok(1..)) {}
}
