//! The control socket's messages, one JSON value per line. A block server outlives upgrades of the node, so changes
//! here only ever add. Every request may be repeated, since a client cannot know how far a dead worker got.

use std::{collections::BTreeMap, num::NonZeroU64, path::PathBuf};

use aenv_api::template::RegistryCredentials;
use aenv_store::Location;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Error;

pub const VERSION: u32 = 5;
/// The version that added kinds to errors, and the requests from [`Request::OpenWithoutReadAhead`] on.
pub const WITH_KINDS: u32 = 3;
/// The version that added [`Request::Counters`].
pub const WITH_COUNTERS: u32 = 4;
/// The version that added [`Request::OpenWindows`].
pub const WITH_WINDOWS: u32 = 5;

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

/// How guests' root disks are served.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    /// ublk where it works and has a device to spare, else FUSE.
    #[default]
    Auto,
    /// ublk, or an error.
    Ublk,
    Fuse,
}

/// Where blobs that are not in `local/` come from, and how disks are served.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    /// A directory, or `s3://bucket/prefix`.
    pub store: String,
    pub cache: PathBuf,
    pub cache_size: u64,
    /// The `AWS_*` and proxy variables.
    pub environment: BTreeMap<String, String>,
    pub transport: Transport,
}

/// An export's ublk device.
#[derive(Serialize, Deserialize)]
pub struct Device {
    pub path: PathBuf,
    pub blank: bool,
}

#[derive(Serialize, Deserialize)]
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
    /// Answers the owner's failed requests, and fails its writes that wait for room on the host's disk.
    Abandon {
        owner: String,
    },
    /// Like `Release`, for one export.
    Close {
        owner: String,
        export: ExportId,
    },
    /// Answered with the owners of all exports.
    Owners,
    /// Answered with the owners whose hypervisors must be killed.
    FailedDisks,
    Stop,
    Configure(Storage),
    Locate(Vec<(Uuid, Location, Option<RegistryCredentials>)>),
    Forget(Vec<Uuid>),
    /// Answered with a [`Location`].
    Upload(Uuid),
    /// Answered with the blob's bytes, in base64.
    Read(Uuid),
    Fetch(Vec<Uuid>),
    Merge {
        layers: Vec<Uuid>,
        size: u64,
        into: Uuid,
    },
    Flatten {
        layers: Vec<Uuid>,
        size: u64,
        out: PathBuf,
    },
    CacheStatus,
    /// Answered with why a request to one of the owner's exports failed, if one did.
    Failure {
        owner: String,
    },
    /// Opens a [`Kind::Disk`]. Answered with its ID and the path of its ublk device, if it got one.
    OpenDevice {
        owner: String,
        size: u64,
        layers: Option<Vec<Uuid>>,
    },
    /// Answered with a [`Device`] for each of these exports that has one.
    Devices(Vec<ExportId>),
    /// Opens a [`Kind::Memory`] that is not shared, and refuses the kernel's read-ahead. Answered with its ID.
    OpenWithoutReadAhead {
        owner: String,
        size: u64,
        layers: Vec<Uuid>,
    },
    /// Like `Failure`, but answered with an [`Error`].
    Fault {
        owner: String,
    },
    /// Answered with whether any owner that is not abandoned still has files of a mount that has died.
    IsDeadMountInUse,
    /// Answered with [`Counters`](crate::Counters).
    Counters,
    /// Opens a [`Kind::Disk`] of each size and layers, and shows them in the blank export `frame`, one every `stride`
    /// bytes. Answered with their IDs.
    OpenWindows {
        owner: String,
        frame: ExportId,
        stride: NonZeroU64,
        disks: Vec<(u64, Vec<Uuid>)>,
    },
}

impl Request {
    /// Whether the answer takes as long as moving a blob does.
    pub fn is_transfer(&self) -> bool {
        matches!(self, Self::Upload(_) | Self::Read(_) | Self::Merge { .. } | Self::Flatten { .. })
    }

    /// Whether it is carried out even if its client has given up. Any other could undo what that client did next.
    pub fn is_clean_up(&self) -> bool {
        matches!(self, Self::Release { .. } | Self::Abandon { .. } | Self::Close { .. } | Self::Stop)
    }
}

pub type Response = Result<serde_json::Value, Error>;
