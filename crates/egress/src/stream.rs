//! Byte streams of any kind.

use std::{
    io::{self, Cursor},
    os::fd::AsFd,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// Chooses whether closing a socket, as the death of this process also does, resets its connection.
pub fn reset_on_close(socket: impl AsFd, resets: bool) -> io::Result<()> {
    Ok(rustix::net::sockopt::set_socket_linger(socket, resets.then_some(Duration::ZERO))?)
}

/// If it is TLS, it may end without `close_notify`, as many servers' do. HTTP's own framing still shows a cut.
pub struct Stream(Box<dyn Duplex>);

impl Stream {
    pub fn new(inner: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Self {
        Self(Box::new(inner))
    }

    /// Puts back what has been read.
    pub fn after(self, seen: Vec<u8>) -> Self {
        let (reader, writer) = tokio::io::split(self);
        Self::new(tokio::io::join(Cursor::new(seen).chain(reader), writer))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.0).poll_read(context, buffer) {
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            other => other,
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
