//! The control socket's messages, one JSON value per line. A block server outlives upgrades of the node, so changes
//! here only ever add. Every request may be repeated, since a client cannot know how far a dead worker got.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub const VERSION: u32 = 1;

/// An export's inode number, which is also its file name. Never reused.
pub type ExportId = u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Layers under a writable one. Uncached, since the layers' own files are the shared copy.
    Disk,
    /// Layers alone, uncached.
    ReadOnlyDisk,
    /// Layers alone, to be mapped privately. Cached, and shared by all who open the same layers.
    Memory,
    /// A writable layer alone, which records exactly what a hypervisor writes into it.
    Sink,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered with the server's [`VERSION`].
    Version,
    /// Answered with an [`ExportId`]. Without `layers`, the export is blank until it is attached.
    Open {
        owner: String,
        kind: Kind,
        size: u64,
        layers: Option<Vec<Uuid>>,
    },
    /// Gives blank exports their layers, or replaces a disk's layers with others of the same contents.
    Attach {
        exports: Vec<(ExportId, Vec<Uuid>)>,
    },
    /// Turns what was written into the layer `blob`, unsynced. Answered with whether there was anything.
    Seal {
        export: ExportId,
        blob: Uuid,
    },
    /// Closes the exports that have no other owner.
    Release {
        owner: String,
    },
    /// Answered with the owners of all exports.
    Owners,
    Stop,
}

pub type Response = Result<serde_json::Value, Failure>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
}
