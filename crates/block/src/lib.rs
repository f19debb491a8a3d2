//! The block server, which serves disks and memory images as files of one FUSE mount, and root disks as ublk devices
//! where the kernel has them.
//!
//! ```text
//! node ── Client ── control socket ──┐
//!                                    worker (Exports) ── Blobs ── local/, or the cache ── store, registries
//! hypervisors ── /dev/fuse, ublk ────┘   ▲ restarted by
//!                                      keeper, which holds the socket and /dev/fuse
//! ```
//!
//! Both processes outlive the node's. Every export is recorded, so a new worker takes over where a dead one stopped.
//! No guest is told of a failure; `owners.rs` says what happens instead.

mod blobs;
mod client;
mod counters;
mod error;
mod export;
mod exports;
mod fuse;
mod keeper;
mod liveness;
mod mount_guard;
mod owners;
mod pool;
mod protocol;
mod read_ahead;
mod records;
mod rewrite;
mod storage;
mod ublk;
mod windows;
mod worker;

use std::{
    io,
    path::{Path, PathBuf},
};

pub use client::Client;
pub use counters::Counters;
pub use error::{Error, ErrorKind};
pub use keeper::run as run_keeper;
pub use protocol::{ExportId, Kind, Storage, Transport};
pub use storage::is_passed_on;
pub use ublk::is_loaded as is_ublk_loaded;
pub use worker::run as run_worker;

/// The exit code of a worker that wants to be replaced.
const REPLACE_ME: i32 = 75;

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

    fn locations(&self) -> PathBuf {
        self.run.join("locations")
    }

    fn storage(&self) -> PathBuf {
        self.run.join("storage")
    }

    fn writable(&self) -> PathBuf {
        self.local.join("writable")
    }

    fn log(&self) -> PathBuf {
        self.run.join("log")
    }
}

/// Replaces a file that the next worker reads. It may hold credentials.
fn write_record(path: &Path, value: &impl serde::Serialize) -> io::Result<()> {
    aenv_store::replace_file(path, serde_json::to_vec(value)?, aenv_store::Outlast::Process)
}

/// Why ublk is not used on this host's kernel, even if its module is loaded.
pub fn ublk_objection() -> Option<&'static str> {
    ublk::objection(kernel_version())
}

/// What this host's kernel lacks that the block server would rely on, and the remedy.
pub fn kernel_problem() -> Option<&'static str> {
    let problem = "on a kernel older than 6.9, a crash of the block server's worker ends every running sandbox; boot a \
                   later one, which on Ubuntu 24.04 is in the package linux-generic-hwe-24.04";
    (kernel_version() < [6, 9, 0]).then_some(problem)
}

fn kernel_version() -> [u32; 3] {
    let uname = rustix::system::uname();
    let mut numbers = uname.release().to_bytes().split(|byte| !byte.is_ascii_digit());
    [(); 3].map(|()| numbers.next().and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()).unwrap_or(0))
}
