//! The egress proxy: the process that sets headers in guests' HTTPS requests, and takes their TCP through SOCKS5.
//!
//! ```text
//!  guest ── policy ── listener │ the proxy │ socket ── the host's rules ── destination, or SOCKS server
//!           (the slot's namespace)   │   (the slot's namespace)
//!                                  node: orders, and answers about secrets and routes
//! ```
//!
//! A sandbox is known by the listener that a connection came to, and never by anything that its guest sends. Both sides
//! of a connection are sockets of the sandbox's own namespace, so the kernel judges them as it does a guest's. The
//! proxy keeps no secret's value: it asks the node for each request, and waits if the server is restarting.

mod authority;
mod client;
mod connection;
mod destination;
// Public only for `fuzz/`.
#[doc(hidden)]
pub mod hello;
mod intercept;
mod outbound;
mod protocol;
mod questions;
mod rewrite;
mod sandbox;
mod server;
// Public only for `fuzz/`.
#[doc(hidden)]
pub mod socks;
mod stream;
mod trust;
mod wire;

pub use authority::Authority;
pub use client::{Attachment, Client, Watch};
pub use protocol::{Answer, Question, Route};
pub use server::run;
pub use trust::{Roots, check_socks_tls};
