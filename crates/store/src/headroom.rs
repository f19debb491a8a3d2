//! The last part of a disk, which is left to the catalog and to the host's own programs.

use std::{
    io,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// What is left free, unless that is more than a sixteenth of the disk.
const KEPT_FREE: u64 = 16 << 20;
/// How much may be written between two looks at the disk.
const LARGEST_ALLOWANCE: u64 = 256 << 10;

/// Makes writers of bulk data find a disk full a little before it is.
#[derive(Debug)]
pub struct Headroom {
    directory: PathBuf,
    allowance: AtomicU64,
}

impl Headroom {
    pub fn of(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), allowance: AtomicU64::new(0) }
    }

    /// Fails with [`io::ErrorKind::StorageFull`] unless `bytes` more may be written.
    pub fn claim(&self, bytes: u64) -> io::Result<()> {
        if self.allowance.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok() {
            return Ok(());
        }
        // Where the size is unknown, only the write itself can tell.
        let Some(disk) = rustix::fs::statvfs(&self.directory).ok().filter(|disk| disk.f_blocks > 0) else {
            return Ok(());
        };
        let kept = KEPT_FREE.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 16);
        let spare = disk.f_bavail.saturating_mul(disk.f_frsize).checked_sub(kept.saturating_add(bytes));
        self.allowance.store(spare.unwrap_or(0).min(LARGEST_ALLOWANCE), Relaxed);
        spare.map(drop).ok_or_else(|| rustix::io::Errno::NOSPC.into())
    }
}
