//! Who is calling, and whether they may.
//!
//! A request's API key is checked once, by the first process that it reaches. That gives a [`Caller`], which a gateway
//! tells the node in the [`PeerHeader`]. The node checks it against the route's [`Permission`] again.

mod caller;
mod keys;
mod peer;

pub use self::{
    caller::{Caller, Permission},
    keys::{Keys, no_team},
    peer::{ARRIVE_PATH, BLOB_PATH, Credentials, KnownSandbox, PEER_HEADER, PeerHeader, RUNNING_PATH, Verdict, guard},
};
