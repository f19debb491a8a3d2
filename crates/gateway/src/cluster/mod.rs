//! A cluster's gateway. All that it remembers is a copy: the `view` of the nodes, and the `locations` of sandboxes.
//!
//! A route's `class` says which nodes could answer a request. `routing` chooses one, with `placement` for new work, and
//! `forward` asks until one accepts or `retry` gives up. In the background the gateway also `watch`es the leases.

mod class;
mod connection;
mod forward;
mod locations;
mod peer_blobs;
mod placement;
mod retry;
mod routing;
mod state;
mod survey;
mod view;
mod watch;

pub use self::{
    class::{Class, Goal, Purpose},
    forward::intercept,
    peer_blobs::PeerBlobs,
    state::Cluster,
    view::{Peer, View, status},
};
