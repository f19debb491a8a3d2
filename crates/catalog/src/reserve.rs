//! Disk space that is set aside for a SQLite catalog, whatever else fills its disk.
//!
//! The reserve is a directory of small files. A transaction that finds the disk full removes one and runs again, so
//! another writer has only a moment to take the space, and can take only that piece. Pieces are put back once the disk
//! has room again.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use rustix::fs::{FallocateFlags, fallocate};
use tokio::task::spawn_blocking;

use crate::{Catalog, Error};

const PIECE: u64 = 1 << 20;
const PIECES: u64 = 32;
/// The pieces that only [`Need::Vital`] may use.
const VITAL_PIECES: u64 = 16;
/// What refilling leaves free. It is less than guests leave, so the reserve is refilled before they write again.
const LEFT_FREE: u64 = 8 << 20;

/// How much of the reserve a transaction may use.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    /// What can be written later, and uses none of it.
    Optional,
    Ordinary,
    /// Opening the catalog, and the deletions by which its user frees the disk.
    Vital,
}

pub(crate) struct Reserve {
    directory: PathBuf,
    needs_refill: AtomicBool,
}

impl Reserve {
    pub fn beside(catalog: &Path) -> Self {
        let mut directory = catalog.as_os_str().to_owned();
        directory.push("-reserve");
        Self { directory: directory.into(), needs_refill: AtomicBool::new(true) }
    }

    fn piece(&self, number: u64) -> PathBuf {
        self.directory.join(number.to_string())
    }

    /// Frees one piece, and says whether there was one.
    pub fn spend(&self, need: Need) -> bool {
        let first = match need {
            Need::Optional => return false,
            Need::Ordinary => VITAL_PIECES,
            Need::Vital => 0,
        };
        let is_spent = (first..PIECES).rev().any(|number| fs::remove_file(self.piece(number)).is_ok());
        self.needs_refill.store(true, Relaxed);
        // Some filesystems reuse the space only once the removal is durable.
        let _ = File::open(&self.directory).and_then(|directory| directory.sync_all());
        is_spent
    }

    /// Whether `error` is for want of space, or of an inode for one of SQLite's files.
    pub fn can_cure(&self, error: &Error) -> bool {
        let lacks_inodes =
            || rustix::fs::statvfs(&self.directory).is_ok_and(|disk| disk.f_files > 0 && disk.f_ffree == 0);
        error.is_disk_full() || error.is_transient() && lacks_inodes()
    }

    /// Makes the missing pieces for which there is room.
    fn refill(&self) -> io::Result<()> {
        fs::create_dir_all(&self.directory)?;
        for piece in (0..PIECES).map(|number| self.piece(number)) {
            if !piece.metadata().is_ok_and(|piece| piece.len() == PIECE) {
                self.make(&piece)?;
            }
        }
        Ok(())
    }

    fn make(&self, piece: &Path) -> io::Result<()> {
        let disk = rustix::fs::statvfs(&self.directory)?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < LEFT_FREE + PIECE {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let mut file = File::create(piece)?;
        let allocated = match fallocate(&file, FallocateFlags::empty(), 0, PIECE) {
            // A filesystem that cannot allocate may well compress, so these are not zeros.
            Err(rustix::io::Errno::OPNOTSUPP) => {
                File::open("/dev/urandom").and_then(|noise| io::copy(&mut noise.take(PIECE), &mut file)).map(drop)
            }
            result => result.map_err(io::Error::from),
        };
        allocated.inspect_err(|_| drop(fs::remove_file(piece)))
    }
}

impl Catalog {
    /// Makes room for a transaction that has found the disk full `failures` times. Says whether to run it again.
    pub(crate) async fn make_room(&self, need: Need, failures: u32) -> bool {
        let Some(reserve) = self.0.reserve.clone() else { return false };
        if failures > 1 && !spawn_blocking(move || reserve.spend(need)).await.unwrap_or(false) {
            return false;
        }
        // After a checkpoint, SQLite writes its log again from the start, in space that the log has already. That alone
        // is enough, unless the database has to grow.
        let _ = self.0.writer.script("PRAGMA wal_checkpoint(RESTART)").await;
        true
    }

    pub(crate) async fn refill_reserve(&self) {
        let Some(reserve) = self.0.reserve.clone() else { return };
        if reserve.needs_refill.swap(false, Relaxed) {
            let refill = move || reserve.refill().inspect_err(|_| reserve.needs_refill.store(true, Relaxed));
            let _ = spawn_blocking(refill).await;
        }
    }
}
