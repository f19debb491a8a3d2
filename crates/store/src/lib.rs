//! Blobs and the snapshot manifests that refer to them.
//!
//! A blob is an immutable file named by a UUID: a sealed layer, or a machine's device state. A [`Manifest`] lists the
//! blobs of one snapshot.

mod local;
pub mod manifest;
mod pins;

pub use local::LocalBlobs;
pub use manifest::Manifest;
pub use pins::{Doomed, Pin, Pins};
