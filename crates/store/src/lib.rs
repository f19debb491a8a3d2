//! Blobs, on this host and off it, and the snapshot manifests that refer to them.
//!
//! A blob is an immutable file named by a UUID: a sealed layer, or a machine's device state. A [`Manifest`] lists the
//! blobs of one snapshot. A [`Remote`] uploads a blob to the [`Store`], which gives it a [`Location`], and reads it
//! back by range through the [`Cache`]. It stays in the store for as long as a [`Root`] refers to it.

mod cache;
mod error;
mod headroom;
mod local;
mod location;
pub mod manifest;
mod pins;
mod remote;
mod replace;
mod store;

pub use cache::{Cache, CacheStatus};
pub use error::{Error, is_shortage};
pub use headroom::Headroom;
pub use local::LocalBlobs;
pub use location::Location;
pub use manifest::Manifest;
pub use pins::{Doomed, Pin, Pins};
pub use remote::{Remote, RemoteBlob, without_waiting};
pub use replace::{Outlast, replace_file};
pub use store::{CollectOptions, CollectReport, Root, Store};
