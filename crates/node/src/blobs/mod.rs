//! Blobs, which are on this host's disk, in the store or a registry, or both.
//!
//! [`Blobs`] makes them readable, and a [`Pinned`] snapshot or a [`Chain`] of layers keeps them so. The [`Publisher`]
//! copies them to the store, and the [`Collector`] removes the local ones that are no longer needed.

mod chain;
mod collector;
mod import;
mod locator;
mod logins;
mod modules;
mod peers;
mod pinned;
mod publisher;
mod server;
mod store_collection;
#[cfg(test)]
mod tests;

pub use self::{
    chain::{Chain, Merger},
    collector::Collector,
    import::import,
    locator::{Blobs, can_sync_again},
    logins::Logins,
    modules::{MODULES_SIZE, import_modules},
    peers::Peers,
    pinned::{Pinned, ids, reference},
    publisher::Publisher,
    server::seal,
    store_collection::{collect_store, collect_store_periodically},
};
