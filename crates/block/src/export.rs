//! One served file or device. No request waits for the network on the thread that brought it, and no read for a disk.

use std::{
    cell::Cell,
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, OnceLock},
    time::{Duration, Instant},
};

use aenv_overlaybd::{Disk, Layer, SECTOR, Stack, page_cache};
use aenv_store::{Headroom, without_waiting};
use parking_lot::{Mutex, RwLock};
use uuid::Uuid;

use crate::{
    Error, ErrorKind, ExportId, Kind,
    blobs::Sources,
    counters::{count_read, count_written},
    owners::{Owners, Requester},
    pool::{Job, Pool, Pools},
    read_ahead::ReadAhead,
    windows::Windows,
};

/// Unsynced bytes at which syncing starts in the background.
const SYNC_FROM: u64 = 2 << 20;
/// Unsynced bytes at which a disk's writes wait for that, which bounds the syncing left for a snapshot.
const WAIT_FROM: u64 = 16 << 20;

pub struct Export {
    pub id: ExportId,
    pub kind: Kind,
    pub size: u64,
    pub sealing: Mutex<()>,
    pub owners: Owners,
    /// Whether the kernel is to cache only the pages of this memory that are touched.
    pub refuses_read_ahead: bool,
    pub read_ahead: ReadAhead,
    /// The disks that it shows, if it is a frame.
    pub windows: OnceLock<Windows>,
    /// The writable layer's files, less their extensions.
    writable: PathBuf,
    headroom: Headroom,
    pools: Arc<Pools>,
    /// Never held while waiting for the network.
    contents: RwLock<Contents>,
    /// Held while the layers are opened. It keeps the last attempt's failure for those who waited for that attempt.
    opening: Mutex<Option<Incident>>,
    /// When a failure was last logged.
    logged: Mutex<Option<Instant>>,
    /// Why a write failed that a device's page cache had acknowledged already.
    lost_write: Mutex<Option<String>>,
    /// The writes that wait for the syncing thread, while there is one.
    syncing: Mutex<Option<Vec<Job>>>,
}

#[derive(Clone)]
enum Contents {
    Blank,
    Unopened(Arc<Sources>),
    Layers(Arc<Stack>),
    Writable(Arc<Disk>),
    /// This worker could not open what the last one served.
    Lost(Error),
    /// Its writable layer has been removed.
    Closed,
}

struct Incident {
    time: Instant,
    cause: Error,
}

impl Export {
    /// Touches no file. Without `sources`, the export is blank.
    pub fn new(
        id: ExportId,
        kind: Kind,
        size: u64,
        directory: &Path,
        pools: Arc<Pools>,
        sources: Option<Sources>,
    ) -> Self {
        Self {
            id,
            kind,
            size,
            sealing: Mutex::default(),
            owners: Owners::default(),
            refuses_read_ahead: false,
            read_ahead: ReadAhead::default(),
            windows: OnceLock::new(),
            writable: directory.join(id.to_string()),
            headroom: Headroom::of(directory),
            pools,
            contents: RwLock::new(sources.map_or(Contents::Blank, |sources| Contents::Unopened(Arc::new(sources)))),
            opening: Mutex::default(),
            logged: Mutex::default(),
            lost_write: Mutex::default(),
            syncing: Mutex::default(),
        }
    }

    pub fn is_blank(&self) -> bool {
        matches!(*self.contents.read(), Contents::Blank)
    }

    pub fn is_lost(&self) -> bool {
        matches!(*self.contents.read(), Contents::Lost(_))
    }

    /// Fails all requests from now on.
    pub fn lose(&self, cause: Error) {
        self.owners.doom(&cause);
        *self.contents.write() = Contents::Lost(cause);
    }

    /// Puts `sources` under whatever has been written. Call [`prepare`](Self::prepare) next.
    pub fn attach(&self, sources: Sources) -> io::Result<()> {
        let mut contents = self.contents.write();
        if matches!(*contents, Contents::Blank | Contents::Unopened(_)) {
            *contents = Contents::Unopened(Arc::new(sources));
            return Ok(());
        }
        drop(contents);
        let layers = sources.open()?;
        self.install(&mut self.contents.write(), layers)
    }

    /// Opens the layers: at once if that needs no network, else in the background.
    pub fn prepare(self: &Arc<Self>) -> io::Result<()> {
        if !matches!(&*self.contents.read(), Contents::Unopened(sources) if sources.need_network()) {
            return self.wait_until_open();
        }
        // After a failure, the first request tries again and reports why.
        self.defer(|export| drop(export.wait_until_open()));
        Ok(())
    }

    pub fn wait_until_open(&self) -> io::Result<()> {
        let arrived = Instant::now();
        let mut failure = self.opening.lock();
        loop {
            let Contents::Unopened(sources) = self.contents.read().clone() else { return Ok(()) };
            if let Some(incident) = failure.as_ref().filter(|incident| incident.time >= arrived) {
                return Err(incident.cause.clone().into());
            }
            let opened = sources.open().and_then(|layers| {
                let mut contents = self.contents.write();
                match &*contents {
                    Contents::Unopened(current) if Arc::ptr_eq(current, &sources) => {
                        self.install(&mut contents, layers)
                    }
                    _ => Ok(()),
                }
            });
            opened
                .inspect_err(|error| *failure = Some(Incident { time: Instant::now(), cause: Error::of_io(error) }))?;
        }
    }

    fn install(&self, contents: &mut Contents, layers: Vec<Arc<Layer>>) -> io::Result<()> {
        if matches!(contents, Contents::Closed) {
            return Err(closed());
        }
        *contents = match self.kind {
            Kind::ReadOnlyDisk | Kind::Memory => Contents::Layers(Arc::new(Stack::new(layers)?)),
            Kind::Disk | Kind::Sink => {
                if let Contents::Writable(disk) = &*contents {
                    // The new value would not know of a failure that the old one is yet to report.
                    self.sync(disk);
                }
                let [data, journal, _] = self.writable_files();
                Contents::Writable(Arc::new(Disk::recover(layers, self.size, &data, &journal)?))
            }
        };
        Ok(())
    }

    /// Removes the writable layer. Requests that are still under way then fail, and bring none of its files back.
    pub fn close(&self) {
        if !matches!(self.kind, Kind::Disk | Kind::Sink) {
            return;
        }
        // Kept until the lock is free, as dropping a large disk is slow.
        let _disk = std::mem::replace(&mut *self.contents.write(), Contents::Closed);
        // Only the first lost write makes the marker.
        self.lost_write.lock().get_or_insert_with(|| closed().to_string());
        for file in self.writable_files() {
            let _ = std::fs::remove_file(file);
        }
    }

    /// The data, the journal, and a file that exists once a write has been lost.
    fn writable_files(&self) -> [PathBuf; 3] {
        ["data", "journal", "lost"].map(|extension| self.writable.with_extension(extension))
    }

    /// Calls `done` with the bytes: at once if they are in this host's memory, else from another thread.
    pub fn read(self: &Arc<Self>, length: usize, offset: u64, done: impl FnOnce(io::Result<&[u8]>) + Send + 'static) {
        count_read(length);
        with_buffer(length, |buffer| match self.read_cached(buffer, offset) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let export = self.clone();
                self.pools.local.run(self.id, move || export.read_from_disk(length, offset, done));
            }
            result => done(self.log(result).map(|()| &*buffer)),
        });
    }

    fn read_cached(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        // Replacing a disk's layers syncs it under this lock.
        let contents = self.contents.try_read().ok_or(io::ErrorKind::WouldBlock)?.clone();
        page_cache::only(|| without_waiting(|| self.read_from(contents, buffer, offset)))
    }

    fn read_from_disk(
        self: &Arc<Self>,
        length: usize,
        offset: u64,
        done: impl FnOnce(io::Result<&[u8]>) + Send + 'static,
    ) {
        with_buffer(length, |buffer| match without_waiting(|| self.read_at(buffer, offset)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.defer(move |export| {
                let mut buffer = vec![0; length];
                let result = export.wait_until_open().and_then(|()| export.read_at(&mut buffer, offset));
                done(export.log(result).map(|()| &buffer[..]));
            }),
            result => done(self.log(result).map(|()| &*buffer)),
        });
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let contents = self.contents.read().clone();
        self.read_from(contents, buffer, offset)
    }

    fn read_from(&self, contents: Contents, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match contents {
            Contents::Layers(stack) => stack.read_at(buffer, offset),
            Contents::Writable(disk) => disk.read_at(buffer, offset),
            Contents::Unopened(_) => Err(io::ErrorKind::WouldBlock.into()),
            Contents::Lost(cause) => Err(cause.into()),
            Contents::Closed => Err(closed()),
            // The kernel would cache an answer, and show it to the guest in place of its memory.
            Contents::Blank if self.kind == Kind::Memory => Err(io::Error::other("read of blank memory")),
            // QEMU looks for a partition table when it starts.
            Contents::Blank => {
                buffer.fill(0);
                Ok(())
            }
        }
    }

    /// Calls `answer`, which tells of a failed read, once no guest can hear of it.
    pub fn fail_read(&self, requester: Requester, error: &io::Error, answer: impl FnOnce() + Send + 'static) {
        let cause = Error::of_io(error);
        // A blank machine has no guest yet.
        let requester = if self.is_blank() { Requester::Host } else { requester };
        if requester == Requester::Host && self.kind != Kind::Memory {
            self.owners.doom(&cause);
        }
        self.owners.fail(requester, &cause, Box::new(answer));
    }

    /// Like [`fail_read`](Self::fail_read), for a write or a discard.
    pub fn fail_write(&self, requester: Requester, error: &io::Error, answer: impl FnOnce() + Send + 'static) {
        // Guests write only to disks. A sink's error goes to the node, as that of the save.
        if self.kind != Kind::Disk {
            return answer();
        }
        self.owners.fail(requester, &Error::of_io(error).within("a write failed"), Box::new(answer));
    }

    /// A guest can fail requests as fast as it likes, so this logs one in ten seconds.
    fn log<T>(&self, result: io::Result<T>) -> io::Result<T> {
        result.inspect_err(|error| {
            let mut logged = self.logged.lock();
            if logged.is_none_or(|time| time.elapsed().as_secs() >= 10) {
                *logged = Some(Instant::now());
                tracing::warn!("export {}: {error}", self.id);
            }
        })
    }

    /// Calls `done` once the write may be acknowledged, which is later if too much is unsynced.
    pub fn write(self: &Arc<Self>, data: &[u8], offset: u64, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        match without_waiting(|| self.with_disk(|disk| self.write_to(disk, data, offset))) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock || is_disk_full(&error) => {
                self.write_later(data, offset, done);
            }
            result => {
                count_written(data.len());
                self.acknowledge(result, done);
            }
        }
    }

    /// Like [`write`](Self::write), on another thread.
    pub fn write_later(self: &Arc<Self>, data: &[u8], offset: u64, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        count_written(data.len());
        let data = data.to_vec();
        self.defer_write(move |export| {
            let edges = export.fetch_edges(offset..offset + data.len() as u64);
            let write = || export.with_room(|disk| export.write_to(disk, &data, offset));
            export.acknowledge(edges.and_then(|()| write()), done);
        });
    }

    /// Returns the bytes that are unsynced afterwards.
    fn write_to(&self, disk: &Disk, data: &[u8], offset: u64) -> io::Result<u64> {
        self.headroom.claim(data.len() as u64)?;
        disk.write_at(data, offset)?;
        Ok(disk.unsynced_bytes())
    }

    /// Changing part of a sector reads the rest under the disk's lock, so the waiting for it is done here first.
    fn fetch_edges(&self, range: Range<u64>) -> io::Result<()> {
        let mut edges = [range.start, range.end].into_iter().filter(|edge| edge % SECTOR != 0);
        let mut sector = [0; SECTOR as usize];
        let mut fetch = || edges.try_for_each(|edge| self.read_at(&mut sector, edge / SECTOR * SECTOR));
        self.wait_until_open().and_then(|()| fetch())
    }

    fn acknowledge(self: &Arc<Self>, unsynced: io::Result<u64>, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        let unsynced = match self.log(unsynced) {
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

    /// Says whether it worked. A failure is kept where the next worker finds it too.
    fn sync(&self, disk: &Disk) -> bool {
        disk.sync().inspect_err(|error| self.lose_write(error)).is_ok()
    }

    fn sync_behind(&self) {
        loop {
            let synced = self.with_disk(|disk| Ok(disk.clone())).ok().filter(|disk| self.sync(disk));
            let mut syncing = self.syncing.lock();
            let waiting = syncing.take().unwrap_or_default();
            let again = synced.is_some_and(|disk| disk.unsynced_bytes() >= SYNC_FROM);
            *syncing = again.then(Vec::new);
            drop(syncing);
            waiting.into_iter().for_each(|acknowledge| acknowledge());
            if !again {
                return;
            }
        }
    }

    pub fn discard(self: &Arc<Self>, range: Range<u64>, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        match without_waiting(|| self.with_disk(|disk| disk.discard(self.clip(&range)))) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock || is_disk_full(&error) => {
                self.discard_later(range, done);
            }
            result => done(self.log(result)),
        }
    }

    /// Like [`discard`](Self::discard), on another thread.
    pub fn discard_later(self: &Arc<Self>, range: Range<u64>, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        let range = self.clip(&range);
        self.defer_write(move |export| {
            let edges = export.fetch_edges(range.clone());
            done(export.log(edges.and_then(|()| export.with_room(|disk| disk.discard(range.clone())))));
        });
    }

    fn clip(&self, range: &Range<u64>) -> Range<u64> {
        range.start.min(self.size)..range.end.min(self.size)
    }

    /// Refuses every later seal. The kernel tells of a failed write-back only once, and a hypervisor may be the one
    /// that hears it.
    pub fn lose_write(&self, error: &io::Error) {
        self.lost_write.lock().get_or_insert_with(|| {
            let [.., marker] = self.writable_files();
            let _ = std::fs::write(marker, error.to_string());
            error.to_string()
        });
    }

    pub fn seal(&self, blob: Uuid, path: &Path) -> io::Result<bool> {
        let [.., marker] = self.writable_files();
        if let Some(reason) = self.lost_write.lock().clone().or_else(|| std::fs::read_to_string(marker).ok()) {
            return Err(io::Error::other(format!(
                "the disk lost a write ({reason}); copy its files out and delete it"
            )));
        }
        self.wait_until_open()?;
        self.with_disk(|disk| disk.seal(blob, path))
    }

    fn defer(self: &Arc<Self>, job: impl FnOnce(Arc<Self>) + Send + 'static) {
        let export = self.clone();
        self.pools.remote.run(self.id, move || job(export));
    }

    /// These may wait for room, which must hold up no read.
    fn defer_write(self: &Arc<Self>, job: impl FnOnce(Arc<Self>) + Send + 'static) {
        static WRITERS: LazyLock<Arc<Pool>> = LazyLock::new(Arc::default);
        let export = self.clone();
        WRITERS.run(self.id, move || job(export));
    }

    /// Waits while the host's disk is full. A guest would take the error for damage to its own, and lose the data.
    fn with_room<T>(&self, action: impl Fn(&Arc<Disk>) -> io::Result<T>) -> io::Result<T> {
        loop {
            let waits = self.kind == Kind::Disk && !self.owners.are_abandoned();
            match self.log(self.with_disk(&action)) {
                Err(error) if waits && is_disk_full(&error) => {}
                result => return result,
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    fn with_disk<T>(&self, action: impl FnOnce(&Arc<Disk>) -> io::Result<T>) -> io::Result<T> {
        match &*self.contents.read() {
            Contents::Writable(disk) => action(disk),
            Contents::Unopened(_) if matches!(self.kind, Kind::Disk | Kind::Sink) => {
                Err(io::ErrorKind::WouldBlock.into())
            }
            Contents::Lost(cause) => Err(cause.clone().into()),
            Contents::Closed => Err(closed()),
            _ => Err(io::Error::from_raw_os_error(libc::EROFS)),
        }
    }
}

/// Lends `work` this thread's buffer, which holds whatever was last read into it.
fn with_buffer(length: usize, work: impl FnOnce(&mut [u8])) {
    thread_local!(static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    let mut buffer = BUFFER.take();
    buffer.resize(buffer.len().max(length), 0);
    work(&mut buffer[..length]);
    BUFFER.set(buffer);
}

fn closed() -> io::Error {
    io::Error::other("the export was closed")
}

fn is_disk_full(error: &io::Error) -> bool {
    Error::of_io(error).kind() == ErrorKind::DiskFull
}
