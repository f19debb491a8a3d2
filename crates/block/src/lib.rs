//! The block server, which serves disks and memory images as files of one FUSE mount.
//!
//! ```text
//! node ── Client ── control socket ──┐
//!                                    worker (Exports, FUSE threads) ── layers in local/
//! hypervisors ── /dev/fuse ──────────┘   ▲ restarted by
//!                                      keeper, which holds the socket and /dev/fuse
//! ```
//!
//! Both processes outlive the node's. Every export is recorded, so a new worker takes over where a dead one stopped.

mod client;
mod export;
mod exports;
mod fuse;
mod keeper;
mod protocol;
mod worker;

use std::path::PathBuf;

pub use client::Client;
pub use keeper::run as run_keeper;
pub use protocol::{ExportId, Kind};
pub use worker::run as run_worker;

/// Where a block server keeps its things.
#[derive(Debug, Clone)]
pub struct Paths {
    /// A directory that does not survive a reboot, for the mount, the socket and the records of exports.
    pub run: PathBuf,
    /// The home's `local/`, for sealed and writable layers.
    pub local: PathBuf,
}

impl Paths {
    fn mount(&self) -> PathBuf {
        self.run.join("files")
    }

    fn records(&self) -> PathBuf {
        self.run.join("exports")
    }

    fn writable(&self) -> PathBuf {
        self.local.join("writable")
    }

    fn log(&self) -> PathBuf {
        self.run.join("log")
    }
}
