//! Waiting on descriptors other than sockets.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Hands a non-blocking descriptor to the runtime.
pub fn register(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the result owns the descriptor, and nothing here replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}
