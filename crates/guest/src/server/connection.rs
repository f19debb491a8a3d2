//! Connections, and what each one's peer is known to have received.
//!
//! A write succeeds long before it arrives, and after a restore it never arrives. So whoever sends something that
//! must not be lost leaves an undo action, which runs if the connection dies and those bytes cannot have arrived.
//! When in doubt it does not run: a guest can be stopped between a delivery and its acknowledgement, and the peer
//! would then get the same bytes twice.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::ioctl::{Getter, Opcode, ioctl};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

/// Asking the kernel what was acknowledged can wait until this many actions have gathered.
const UNDO_BATCH: usize = 32;
/// Asks how many of the bytes written are not acknowledged.
const UNACKNOWLEDGED: Opcode = libc::TIOCOUTQ as Opcode;
/// Asks how many of them have never been sent.
const UNSENT: Opcode = libc::SIOCOUTQNSD as Opcode;

type Undo = Box<dyn FnOnce()>;

/// One TCP connection. Dropping it without [`Connection::close_cleanly`] resets it and runs the undo actions.
pub struct Connection {
    pub from_host: bool,
    stream: RefCell<TcpStream>,
    written: Cell<u64>,
    /// For the bytes that hyper still holds.
    unflushed: RefCell<Option<Undo>>,
    flushed: Notify,
    /// Each with the value that `written` had after its bytes.
    unacknowledged: RefCell<VecDeque<(u64, Undo)>>,
    clean: Cell<bool>,
    /// The peer has closed its end, and with that acknowledged all that it ever read.
    peer_closed: Cell<bool>,
}

impl Connection {
    /// Wraps an accepted stream, and gives the handle through which hyper uses it.
    pub fn new(stream: TcpStream, from_host: bool) -> (Rc<Self>, Socket) {
        let connection = Rc::new(Self {
            from_host,
            stream: RefCell::new(stream),
            written: Cell::new(0),
            unflushed: RefCell::default(),
            flushed: Notify::new(),
            unacknowledged: RefCell::default(),
            clean: Cell::new(false),
            peer_closed: Cell::new(false),
        });
        (connection.clone(), Socket(connection))
    }

    /// Waits until the bytes of the last undo action are in the kernel, which fixes their place in the stream.
    pub async fn flushed(&self) {
        while self.unflushed.borrow().is_some() {
            self.flushed.notified().await;
        }
    }

    /// Leaves an undo action for the bytes about to be given to hyper. Call it after [`Connection::flushed`].
    pub fn if_undelivered(&self, undo: impl FnOnce() + 'static) {
        if self.unacknowledged.borrow().len() >= UNDO_BATCH {
            self.forget_all_but::<UNACKNOWLEDGED>();
        }
        self.unflushed.replace(Some(Box::new(undo)));
    }

    /// Notes that the exchange ended in good order, so the kernel will deliver what is left.
    pub fn close_cleanly(&self) {
        self.clean.set(true);
    }

    fn forget_all_but<const QUESTION: Opcode>(&self) {
        // SAFETY: both requests write one int.
        let waiting = unsafe { ioctl(&*self.stream.borrow(), Getter::<QUESTION, u32>::new()) }.unwrap_or(0);
        let gone = self.written.get().saturating_sub(waiting.into());
        self.unacknowledged.borrow_mut().retain(|&(position, _)| position > gone);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.clean.get() {
            if self.peer_closed.get() {
                self.forget_all_but::<UNACKNOWLEDGED>()
            } else {
                self.forget_all_but::<UNSENT>()
            }
            let actions = self.unacknowledged.take().into_iter().map(|(_, undo)| undo).chain(self.unflushed.take());
            actions.rev().for_each(|undo| undo());
            // Otherwise the kernel would keep retransmitting to a peer that is gone.
            let _ = rustix::net::sockopt::set_socket_linger(&*self.stream.get_mut(), Some(Duration::ZERO));
        }
    }
}

/// A connection's stream, which counts what is written.
pub struct Socket(Rc<Connection>);

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut *self.0.stream.borrow_mut()).poll_read(context, buffer))?;
        self.0.peer_closed.set(room > 0 && buffer.remaining() == room);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let count = ready!(Pin::new(&mut *self.0.stream.borrow_mut()).poll_write_vectored(context, slices))?;
        self.0.written.update(|written| written + count as u64);
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper flushes only once it has written all that it holds.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(undo) = self.0.unflushed.take() {
            self.0.unacknowledged.borrow_mut().push_back((self.0.written.get(), undo));
            self.0.flushed.notify_waiters();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.stream.borrow_mut()).poll_shutdown(context)
    }
}

/// The open connections from the host, each with the task that serves it.
#[derive(Default)]
pub struct Connections(RefCell<Vec<(Weak<Connection>, AbortHandle)>>);

impl Connections {
    /// Registers a connection if it is the host's.
    pub fn add(&self, connection: &Rc<Connection>, task: AbortHandle) {
        let mut open = self.0.borrow_mut();
        open.retain(|(connection, _)| connection.strong_count() > 0);
        if connection.from_host {
            open.push((Rc::downgrade(connection), task));
        }
    }

    /// Resets one, if it is still open.
    pub fn drop_one(&self, connection: &Weak<Connection>) {
        if let Some((_, task)) = self.0.borrow().iter().find(|(open, _)| open.ptr_eq(connection)) {
            task.abort();
        }
    }

    /// Resets all but `keep`. Their commands run on.
    pub fn drop_others_from_host(&self, keep: &Connection) {
        let mut open = self.0.borrow_mut();
        let others = open.extract_if(.., |(connection, _)| !std::ptr::eq(connection.as_ptr(), keep));
        others.for_each(|(_, task)| task.abort());
    }
}
