//! One served file.

use std::{io, ops::Range, path::PathBuf, sync::Arc};

use aenv_overlaybd::{Disk, Layer, Stack};
use parking_lot::{Mutex, RwLock};
use uuid::Uuid;

use crate::Kind;

/// Unsynced bytes at which syncing starts in the background.
const SYNC_FROM: u64 = 2 << 20;
/// Unsynced bytes at which a disk's writes wait for that, which bounds the syncing left for a snapshot.
const WAIT_FROM: u64 = 16 << 20;

pub struct Export {
    pub kind: Kind,
    pub size: u64,
    /// The writable layer's files, less their extensions.
    writable: PathBuf,
    contents: RwLock<Contents>,
    /// The writes that wait for the syncing thread, while there is one.
    syncing: Mutex<Option<Vec<Box<dyn FnOnce() + Send>>>>,
}

enum Contents {
    Blank,
    Layers(Stack),
    Writable(Arc<Disk>),
}

impl Export {
    pub fn blank(kind: Kind, size: u64, writable: PathBuf) -> Self {
        Self { kind, size, writable, contents: RwLock::new(Contents::Blank), syncing: Mutex::default() }
    }

    /// Puts `layers` under whatever has been written, by this process or by a dead one.
    pub fn attach(&self, layers: Vec<Arc<Layer>>) -> io::Result<()> {
        let mut contents = self.contents.write();
        *contents = match self.kind {
            Kind::ReadOnlyDisk | Kind::Memory => Contents::Layers(Stack::new(layers)?),
            Kind::Disk | Kind::Sink => {
                if let Contents::Writable(disk) = &*contents {
                    // The new value would not know of a failure that the old one is yet to report.
                    disk.sync()?;
                }
                let [data, journal] = self.writable_files();
                Contents::Writable(Arc::new(Disk::recover(layers, self.size, &data, &journal)?))
            }
        };
        Ok(())
    }

    pub fn writable_files(&self) -> [PathBuf; 2] {
        ["data", "journal"].map(|extension| self.writable.with_extension(extension))
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match &*self.contents.read() {
            Contents::Layers(stack) => stack.read_at(buffer, offset),
            Contents::Writable(disk) => disk.read_at(buffer, offset),
            // The kernel would cache an answer, and show it to the guest in place of its memory.
            Contents::Blank if self.kind == Kind::Memory => Err(io::Error::other("read of blank memory")),
            // QEMU looks for a partition table when it starts.
            Contents::Blank => {
                buffer.fill(0);
                Ok(())
            }
        }
    }

    /// Calls `done` once the write may be acknowledged, which is later if too much is unsynced.
    pub fn write(self: &Arc<Self>, data: &[u8], offset: u64, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        let unsynced = match self.with_disk(|disk| disk.write_at(data, offset).map(|()| disk.unsynced_bytes())) {
            Ok(unsynced) if unsynced >= SYNC_FROM => unsynced,
            result => return done(result.map(drop)),
        };
        let mut syncing = self.syncing.lock();
        if syncing.is_none() {
            let export = self.clone();
            *syncing = std::thread::Builder::new().spawn(move || export.sync_behind()).ok().map(|_| Vec::new());
        }
        match &mut *syncing {
            // A sink is written while its guest is frozen, so it never waits.
            Some(waiting) if unsynced >= WAIT_FROM && self.kind == Kind::Disk => {
                waiting.push(Box::new(|| done(Ok(()))));
            }
            _ => {
                drop(syncing);
                done(Ok(()));
            }
        }
    }

    fn sync_behind(&self) {
        loop {
            // The disk remembers a failure, and reports it when it is sealed.
            let synced = self.with_disk(|disk| Ok(disk.clone())).and_then(|disk| disk.sync().map(|()| disk));
            let mut syncing = self.syncing.lock();
            let waiting = syncing.take().unwrap_or_default();
            let again = synced.is_ok_and(|disk| disk.unsynced_bytes() >= SYNC_FROM);
            *syncing = again.then(Vec::new);
            drop(syncing);
            waiting.into_iter().for_each(|acknowledge| acknowledge());
            if !again {
                return;
            }
        }
    }

    pub fn discard(&self, range: Range<u64>) -> io::Result<()> {
        match self.kind {
            // QEMU punches holes in the file to free a guest's pages, and keeps the pages if that fails.
            Kind::Memory => Ok(()),
            _ => self.with_disk(|disk| disk.discard(range.start.min(self.size)..range.end.min(self.size))),
        }
    }

    pub fn seal(&self, blob: Uuid, path: &std::path::Path) -> io::Result<bool> {
        self.with_disk(|disk| disk.seal(blob, path))
    }

    fn with_disk<T>(&self, action: impl FnOnce(&Arc<Disk>) -> io::Result<T>) -> io::Result<T> {
        match &*self.contents.read() {
            Contents::Writable(disk) => action(disk),
            _ => Err(io::Error::from_raw_os_error(libc::EROFS)),
        }
    }
}
