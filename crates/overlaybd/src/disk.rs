//! A stack under one writable layer.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, io, mem};

use parking_lot::{Mutex, RwLock};
use uuid::Uuid;

use crate::error::invalid_input;
use crate::extent::{Content, Extent, ExtentMap, next_run};
use crate::lsmt::MAX_SIZE;
use crate::writable::Writable;
use crate::{Error, Layer, MAX_LAYERS, SECTOR, Stack, page_cache};

/// A disk that can be written and sealed while it is in use. Reads run in parallel, and writes take turns.
pub struct Disk {
    /// Read without a lock, so that waiting for a remote layer holds up no other request.
    lower: Stack,
    data_path: PathBuf,
    journal_path: PathBuf,
    unsynced: AtomicU64,
    // Locks are taken in the order of these fields.
    /// Held while syncing. The kernel reports lost data only once, so the failure is kept.
    sync_failure: Mutex<Option<io::Error>>,
    /// Absent if the files could not be made after a seal, in which case the next write tries again.
    writable: Mutex<Option<Writable>>,
    upper: RwLock<Upper>,
}

/// All that has been written since the disk was opened.
struct Upper {
    /// The writable layer's index.
    written: ExtentMap,
    /// The merged index of the layers sealed here, kept apart so that sealing never rebuilds the lower stack's.
    sealed: ExtentMap,
    /// The files of the layers sealed here, and then the writable layer's.
    files: Vec<Arc<File>>,
}

impl Disk {
    /// Makes a disk of `size` bytes over `lower` (bottom first), replacing any files at `data` and `journal`.
    pub fn create(lower: Vec<Arc<Layer>>, size: u64, data: &Path, journal: &Path) -> Result<Self, Error> {
        let lower = lower_stack(lower, size)?;
        Ok(Self::new(lower, Writable::create(data, journal, size)?, ExtentMap::default(), data, journal))
    }

    /// Reopens a disk whose process ended at any point, with every write that had returned. This does not hold after
    /// a crash of the host, since the journal is never synced.
    ///
    /// `lower` must include the layers that the disk sealed. An interrupted [`seal`](Self::seal) took effect exactly
    /// if its `sealed` file exists.
    pub fn recover(lower: Vec<Arc<Layer>>, size: u64, data: &Path, journal: &Path) -> Result<Self, Error> {
        let lower = lower_stack(lower, size)?;
        let (writable, written) = Writable::recover(data, journal, size)?;
        Ok(Self::new(lower, writable, written, data, journal))
    }

    fn new(lower: Stack, writable: Writable, written: ExtentMap, data: &Path, journal: &Path) -> Self {
        Self {
            lower,
            data_path: data.to_owned(),
            journal_path: journal.to_owned(),
            unsynced: AtomicU64::new(written.iter().filter(|e| !e.zeroed).map(|e| u64::from(e.length)).sum()),
            sync_failure: Mutex::new(None),
            upper: RwLock::new(Upper { written, sealed: ExtentMap::default(), files: vec![writable.data.clone()] }),
            writable: Mutex::new(Some(writable)),
        }
    }

    /// The size of the disk.
    pub fn size(&self) -> u64 {
        self.lower.size()
    }

    /// Fills `buf` from `offset`, at any alignment. Bytes past the end are zeros.
    pub fn read_at(&self, mut buf: &mut [u8], mut offset: u64) -> io::Result<()> {
        offset = offset.min(self.size());
        while !buf.is_empty() {
            let upper = self.upper.read();
            let (length, content) = upper.next_run(offset..offset + buf.len() as u64);
            let (run, rest) = buf.split_at_mut(length);
            match content {
                Content::Data { layer, position } => {
                    // No position is ever given to other sectors, so writes need not wait while this one does.
                    let file = upper.files[layer].clone();
                    drop(upper);
                    page_cache::read_exact_at(&file, run, position)?;
                }
                Content::Zeros => run.fill(0),
                Content::Uncovered => {
                    drop(upper);
                    self.lower.read_at(run, offset)?;
                }
            }
            (buf, offset) = (rest, offset + length as u64);
        }
        Ok(())
    }

    /// Writes `buf` at `offset`, at any alignment. After a failure each byte of the range is either old or new.
    pub fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<()> {
        let range = self.check(offset..offset.saturating_add(buf.len() as u64))?;
        let part = |range: &Range<u64>| &buf[(range.start - offset) as usize..(range.end - offset) as usize];
        let [head, sectors, tail] = split_at_sectors(range);
        let mut writable = self.writable.lock();
        let writable = self.ready(&mut writable)?;
        self.patch_sector(writable, part(&head), head.start)?;
        self.write_sectors(writable, part(&sectors), sectors.start)?;
        self.patch_sector(writable, part(&tail), tail.start)
    }

    /// Makes `range` read as zeros, at any alignment, and frees what the writable layer held there.
    pub fn discard(&self, range: Range<u64>) -> io::Result<()> {
        let [head, sectors, tail] = split_at_sectors(self.check(range)?);
        let mut writable = self.writable.lock();
        let writable = self.ready(&mut writable)?;
        for part in [head, tail] {
            self.patch_sector(writable, &[0; SECTOR as usize][..(part.end - part.start) as usize], part.start)?;
        }
        for zeros in Extent::covering(sectors, None) {
            let upper = self.upper.read();
            let old: Vec<_> = upper.written.after(zeros.start).map_while(|old| old.clip(zeros.range())).collect();
            drop(upper);
            self.map(writable, zeros)?;
            old.iter().filter(|old| !old.zeroed).for_each(|old| writable.release(old));
        }
        Ok(())
    }

    /// Bytes written to the writable layer that no [`sync`](Self::sync) has covered.
    pub fn unsynced_bytes(&self) -> u64 {
        self.unsynced.load(Ordering::Relaxed)
    }

    /// Flushes the writable layer's data to storage while reads and writes go on. Once this has failed, it and
    /// [`seal`](Self::seal) always fail, because the data may be lost.
    pub fn sync(&self) -> io::Result<()> {
        let mut failure = self.sync_failure.lock();
        repeat(&failure)?;
        let covered = self.unsynced_bytes();
        let data = self.writable.lock().as_ref().map(|writable| writable.data.clone());
        *failure = data.and_then(|data| data.sync_data().err());
        repeat(&failure)?;
        self.unsynced.fetch_sub(covered, Ordering::Relaxed);
        Ok(())
    }

    /// Turns the writable layer into the sealed layer `id` at the path `sealed`, which must be on the same filesystem,
    /// and goes on with an empty one above it. Returns false, and makes no file, if nothing was written.
    ///
    /// No data is copied or synced, but a [`sync`](Self::sync) that is under way is waited for, as it may yet fail.
    /// After a failure the disk is as it was.
    pub fn seal(&self, id: Uuid, sealed: &Path) -> io::Result<bool> {
        let failure = self.sync_failure.lock();
        repeat(&failure)?;
        let mut slot = self.writable.lock();
        let upper = self.upper.read();
        let Some(writable) = slot.as_mut().filter(|_| !upper.written.is_empty()) else { return Ok(false) };
        if self.lower.layers().len() + upper.files.len() > MAX_LAYERS {
            return Err(Error::TooManyLayers.into());
        }
        writable.seal(&upper.written, id, self.size(), &self.data_path, sealed)?;
        drop(upper);
        self.upper.write().seal();
        self.unsynced.store(0, Ordering::Relaxed);
        *slot = None;
        // The seal stands whether or not this works. If it does not, the next write tries again and reports why.
        let _ = self.ready(&mut slot);
        Ok(true)
    }

    fn check(&self, range: Range<u64>) -> io::Result<Range<u64>> {
        if range.start > range.end || range.end > self.size() {
            return Err(invalid_input(format!("bytes {range:?} are outside a disk of {} bytes", self.size())));
        }
        Ok(range)
    }

    fn ready<'a>(&self, slot: &'a mut Option<Writable>) -> io::Result<&'a mut Writable> {
        match slot {
            Some(writable) => Ok(writable),
            None => {
                let writable = Writable::create(&self.data_path, &self.journal_path, self.size())?;
                self.upper.write().files.push(writable.data.clone());
                Ok(slot.insert(writable))
            }
        }
    }

    /// Writes bytes that lie within one sector.
    fn patch_sector(&self, writable: &mut Writable, bytes: &[u8], offset: u64) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let skip = offset % SECTOR;
        let mut sector = [0; SECTOR as usize];
        self.read_at(&mut sector, offset - skip)?;
        sector[skip as usize..][..bytes.len()].copy_from_slice(bytes);
        self.write_sectors(writable, &sector, offset - skip)
    }

    fn write_sectors(&self, writable: &mut Writable, mut buf: &[u8], mut offset: u64) -> io::Result<()> {
        while !buf.is_empty() {
            let wanted = offset..offset + buf.len() as u64;
            let (length, content) = next_run(&mut self.upper.read().written.after(offset).peekable(), wanted);
            let (run, rest) = buf.split_at(length);
            let range = offset..offset + length as u64;
            if let Content::Data { position, .. } = content {
                writable.data.write_all_at(run, position)?;
            } else {
                let position = writable.append(&range, run)?;
                Extent::covering(range.clone(), Some(position)).try_for_each(|extent| self.map(writable, extent))?;
            }
            self.unsynced.fetch_add(length as u64, Ordering::Relaxed);
            (buf, offset) = (rest, range.end);
        }
        Ok(())
    }

    fn map(&self, writable: &mut Writable, extent: Extent) -> io::Result<()> {
        writable.record(&extent)?;
        self.upper.write().written.insert(extent);
        Ok(())
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Disk").field("lower", &self.lower).field("data", &self.data_path).finish()
    }
}

impl Upper {
    /// The first run of `range`, with layers numbered as in `files`.
    fn next_run(&self, range: Range<u64>) -> (usize, Content) {
        let start = range.start;
        match next_run(&mut self.written.after(start).peekable(), range) {
            (length, Content::Uncovered) => {
                next_run(&mut self.sealed.after(start).peekable(), start..start + length as u64)
            }
            (length, Content::Data { position, .. }) => {
                (length, Content::Data { layer: self.files.len() - 1, position })
            }
            zeros => zeros,
        }
    }

    fn seal(&mut self) {
        let layer = (self.files.len() - 1) as u16;
        let written = mem::take(&mut self.written);
        if layer == 0 {
            self.sealed = written;
        } else {
            written.iter().for_each(|extent| self.sealed.insert(Extent { layer, ..*extent }));
        }
    }
}

fn lower_stack(layers: Vec<Arc<Layer>>, size: u64) -> Result<Stack, Error> {
    if size == 0 || size > MAX_SIZE || !size.is_multiple_of(SECTOR) {
        let reason = format!("a disk's size must be a multiple of {SECTOR} from {SECTOR} to {MAX_SIZE}, not {size}");
        return Err(invalid_input(reason).into());
    }
    Stack::with_size(layers, size)
}

/// The bytes before the first whole sector, the whole sectors, and the bytes after them. Any may be empty.
fn split_at_sectors(range: Range<u64>) -> [Range<u64>; 3] {
    let first = range.start.next_multiple_of(SECTOR).min(range.end);
    let last = (range.end / SECTOR * SECTOR).max(first);
    [range.start..first, first..last, last..range.end]
}

/// Reports a kept failure once more.
fn repeat(failure: &Option<io::Error>) -> io::Result<()> {
    match failure {
        Some(error) => Err(error.raw_os_error().map_or_else(|| error.kind().into(), io::Error::from_raw_os_error)),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_sync_keeps_failing_and_prevents_sealing() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        let disk = Disk::create(Vec::new(), 4096, &path("data"), &path("journal")).unwrap();
        disk.write_at(b"at risk", 0).unwrap();
        let swap = |file| mem::replace(&mut disk.writable.lock().as_mut().unwrap().data, file);

        // A character device cannot be synced.
        let data = swap(Arc::new(File::open("/dev/null").unwrap()));
        let code = disk.sync().unwrap_err().raw_os_error().unwrap();
        swap(data);

        assert_eq!(disk.sync().unwrap_err().raw_os_error(), Some(code));
        assert_eq!(disk.seal(Uuid::nil(), &path("sealed")).unwrap_err().raw_os_error(), Some(code));
        assert!(!path("sealed").exists());
    }
}
