//! The bounded cache of remote blobs, as they are stored.
//!
//! `data` is an array of slots, each for an aligned 64 KiB of some blob and filled a page at a time. `index` has each
//! slot's [`Record`], and `checksums` a checksum for each page. No file outgrows the number of slots,
//! which is what makes the bound hard.
//!
//! Nothing is synced and no order of writes matters. A checksum covers the key as well as the bytes, and is tested
//! before a process first trusts a page, so whatever a crash leaves is either right or dropped.

mod table;

use std::fs::{File, TryLockError};
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use aenv_overlaybd::page_cache;
use fs_err::os::unix::fs::OpenOptionsExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use table::{Key, Pages, Record, Table};
use twox_hash::XxHash3_128;

use crate::Headroom;

/// The unit in which blobs are fetched, cached and verified.
pub(crate) const PAGE: u64 = 4096;
const PAGES: usize = Pages::BITS as usize;
const SLOT: u64 = PAGE * PAGES as u64;
const RECORD: usize = size_of::<Record>();
/// Allows for a slot's record and checksums, and for the filesystem's map of a sparse file.
const SLOT_OVERHEAD: u64 = 1024;
/// Allows for the directory, and for rounding each file up to whole blocks.
const OVERHEAD: u64 = 64 << 10;
/// How long the cache stops growing after a write fails.
const FULL_PAUSE: Duration = Duration::from_secs(10);

/// Names a blob in the cache.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BlobKey(u128);

impl BlobKey {
    pub fn new(name: &str) -> Self {
        Self(XxHash3_128::oneshot(name.as_bytes()))
    }

    fn slot(self, offset: u64) -> Key {
        XxHash3_128::oneshot(&self.0.wrapping_add((offset / SLOT).into()).to_le_bytes()).to_le_bytes()
    }
}

/// The cache's use, and its counts since it was opened.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CacheStatus {
    /// The most bytes of disk that the directory takes.
    pub bound: u64,
    /// The bytes that it can serve.
    pub used: u64,
    /// Reads that it served alone.
    pub hits: u64,
    /// Reads that waited for a fetch.
    pub misses: u64,
    /// Bytes received from the store and registries, with read-ahead and prefetch.
    pub fetched_bytes: u64,
    /// Ranges asked of them.
    pub requests: u64,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub hits: AtomicU64,
    pub misses: AtomicU64,
    pub fetched_bytes: AtomicU64,
    pub requests: AtomicU64,
}

/// Recently read parts of remote blobs, in a directory that never exceeds its bound.
#[derive(Clone)]
pub struct Cache(Arc<Shared>);

struct Shared {
    data: File,
    /// Also carries the owner's lock.
    index: File,
    checksums: File,
    device: u64,
    headroom: Headroom,
    bound: u64,
    slots: u64,
    table: Mutex<Table>,
    /// Held from reading a slot's record until it is in the index, so that an older record never replaces a newer one.
    saving: Mutex<()>,
    failed_at: Mutex<Option<Instant>>,
    counters: Counters,
}

impl Cache {
    /// Takes `directory` for this process, keeping as much of what is cached there as fits `bound` bytes.
    pub fn open(directory: impl AsRef<Path>, bound: u64) -> io::Result<Self> {
        let directory = directory.as_ref();
        fs_err::create_dir_all(directory)?;
        let open = |name| {
            let mut options = fs_err::OpenOptions::new();
            options.read(true).write(true).create(true).mode(0o600).open(directory.join(name)).map(|it| it.into_file())
        };
        let index = open("index")?;
        index.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => error,
            TryLockError::WouldBlock => io::Error::new(
                io::ErrorKind::ResourceBusy,
                format!("another process uses the cache {}; stop it, or use another home", directory.display()),
            ),
        })?;
        let slots = (bound.saturating_sub(OVERHEAD) / (SLOT + SLOT_OVERHEAD)).min(1 << 27);
        let (data, checksums) = (open("data")?, open("checksums")?);
        // Sized in advance because some filesystems reserve space beyond the end of a growing file.
        data.set_len(slots * SLOT)?;
        checksums.set_len(slots * 4 * PAGES as u64)?;
        let records = slots.min(index.metadata()?.len() / RECORD as u64);
        index.set_len(records * RECORD as u64)?;

        let mut table = Table::new(slots as usize);
        let mut reader = BufReader::with_capacity(1 << 20, &index);
        for _ in 0..records {
            let mut record = [0; RECORD];
            reader.read_exact(&mut record)?;
            table.restore(record);
        }
        let (device, table) = (data.metadata()?.dev(), Mutex::new(table));
        let (saving, failed_at, counters) = Default::default();
        let headroom = Headroom::of(directory);
        Ok(Self(Arc::new(Shared {
            data,
            index,
            checksums,
            device,
            headroom,
            bound,
            slots,
            table,
            saving,
            failed_at,
            counters,
        })))
    }

    /// Reports use and counts.
    pub fn status(&self) -> CacheStatus {
        let Counters { hits, misses, fetched_bytes, requests } = self.counters();
        CacheStatus {
            bound: self.0.bound,
            used: self.0.table.lock().pages * PAGE,
            hits: hits.load(Relaxed),
            misses: misses.load(Relaxed),
            fetched_bytes: fetched_bytes.load(Relaxed),
            requests: requests.load(Relaxed),
        }
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.0.counters
    }

    /// The bytes that it can hold.
    pub(crate) fn capacity(&self) -> u64 {
        self.0.slots * SLOT
    }

    pub(crate) fn shares_filesystem(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|metadata| metadata.dev() == self.0.device)
    }

    /// Fills the start of `buf` from `offset` of a blob, and returns how many bytes it had.
    pub(crate) fn read(&self, blob: BlobKey, buf: &mut [u8], offset: u64) -> usize {
        let mut done = 0;
        for piece in pieces(offset..offset + buf.len() as u64) {
            let length = (piece.end - piece.start) as usize;
            if !self.0.read_slot(blob.slot(piece.start), &mut buf[done..][..length], piece.start % SLOT) {
                break;
            }
            done += length;
        }
        done
    }

    /// Counts a read that was answered from a fetch as a use of what the fetch cached.
    pub(crate) fn note_use(&self, blob: BlobKey, range: Range<u64>) {
        let mut table = self.0.table.lock();
        for piece in pieces(range) {
            if let Some(number) = table.find(&blob.slot(piece.start)) {
                table.note_use(number);
            }
        }
    }

    /// The runs of whole pages that `range` touches and that are not cached.
    pub(crate) fn missing(&self, blob: BlobKey, range: Range<u64>) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for piece in pieces(range) {
            let table = self.0.table.lock();
            let present = table.find(&blob.slot(piece.start)).map_or(0, |number| table.slots[number].present);
            let absent = |page: &u64| present & 1 << (page % PAGES as u64) == 0;
            for page in (piece.start / PAGE..piece.end.div_ceil(PAGE)).filter(absent) {
                match runs.last_mut() {
                    Some(run) if run.end == page * PAGE => run.end += PAGE,
                    _ => runs.push(page * PAGE..(page + 1) * PAGE),
                }
            }
        }
        runs
    }

    /// Keeps `bytes`, which start a page and end one or end the blob, if there is room.
    pub(crate) fn write(&self, blob: BlobKey, bytes: &[u8], offset: u64) {
        for piece in pieces(offset..offset + bytes.len() as u64) {
            let bytes = &bytes[(piece.start - offset) as usize..(piece.end - offset) as usize];
            if let Err(error) = self.0.write_slot(blob.slot(piece.start), bytes, piece.start % SLOT) {
                if self.0.failed_at.lock().replace(Instant::now()).is_none() {
                    tracing::warn!("cannot write to the cache: {error}; free some space, or lower AENV_CACHE_SIZE");
                }
                return;
            }
        }
    }

    /// Drops the pages that `range` touches.
    pub(crate) fn forget(&self, blob: BlobKey, range: Range<u64>) {
        for piece in pieces(range) {
            let mut table = self.0.table.lock();
            if let Some(number) = table.find(&blob.slot(piece.start)) {
                let present = table.slots[number].present;
                table.set_present(number, present & !mask(piece.start % SLOT, piece.end - piece.start));
            }
        }
    }
}

impl Shared {
    fn read_slot(&self, key: Key, buf: &mut [u8], offset: u64) -> bool {
        let wanted = mask(offset, buf.len() as u64);
        let mut table = self.table.lock();
        let Some(number) = table.find(&key).filter(|number| table.slots[*number].present & wanted == wanted) else {
            return false;
        };
        table.note_use(number);
        table.slots[number].holders += 1;
        let verified = table.slots[number].verified & wanted == wanted;
        drop(table);

        let outcome = if verified {
            page_cache::read_exact_at(&self.data, buf, number as u64 * SLOT + offset).map(|()| true)
        } else {
            self.read_verifying(number, key, buf, offset)
        };
        let is_put_off = outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        let good = outcome.unwrap_or(false);

        let mut table = self.table.lock();
        let slot = &mut table.slots[number];
        slot.holders -= 1;
        let (present, has_turned_hot) = (slot.present, slot.turns_hot());
        if good {
            slot.verified |= wanted & present;
        } else if !is_put_off {
            table.set_present(number, present & !wanted);
        }
        drop(table);
        if has_turned_hot {
            // Without it the slot only starts on probation after a restart.
            let _ = self.save_record(number);
        }
        good
    }

    /// Not inlined, so that other reads do without its buffer.
    #[inline(never)]
    fn read_verifying(&self, number: usize, key: Key, buf: &mut [u8], offset: u64) -> io::Result<bool> {
        let (first, skip) = ((offset / PAGE) as usize, (offset % PAGE) as usize);
        let mut pages = [0; SLOT as usize];
        let pages = &mut pages[..(skip + buf.len()).next_multiple_of(PAGE as usize)];
        page_cache::read_exact_at(&self.data, pages, number as u64 * SLOT + first as u64 * PAGE)?;
        buf.copy_from_slice(&pages[skip..][..buf.len()]);
        let mut stored = [[0; 4]; PAGES];
        page_cache::read_exact_at(&self.checksums, stored.as_flattened_mut(), (number * 4 * PAGES) as u64)?;
        Ok(pages.chunks(PAGE as usize).zip(first..).all(|(bytes, page)| checksum(key, page, bytes) == stored[page]))
    }

    fn write_slot(&self, key: Key, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.headroom.claim(bytes.len() as u64)?;
        let grow = self.failed_at.lock().is_none_or(|time| time.elapsed() > FULL_PAUSE);
        let mut table = self.table.lock();
        let Some(number) = table.find(&key).or_else(|| table.allocate(key, grow)) else { return Ok(()) };
        table.slots[number].holders += 1;
        drop(table);

        let written = self.write_pages(number, key, bytes, offset);

        let mut table = self.table.lock();
        table.slots[number].holders -= 1;
        written?;
        let present = table.slots[number].present | mask(offset, bytes.len() as u64);
        table.set_present(number, present);
        drop(table);
        self.save_record(number)
    }

    fn save_record(&self, number: usize) -> io::Result<()> {
        let _saving = self.saving.lock();
        let record = self.table.lock().slots[number].record();
        self.index.write_all_at(&record, (number * RECORD) as u64)
    }

    fn write_pages(&self, number: usize, key: Key, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut padded = std::borrow::Cow::from(bytes);
        if !bytes.len().is_multiple_of(PAGE as usize) {
            padded.to_mut().resize(bytes.len().next_multiple_of(PAGE as usize), 0);
        }
        self.data.write_all_at(&padded, number as u64 * SLOT + offset)?;
        let first = (offset / PAGE) as usize;
        let sums = padded.chunks(PAGE as usize).zip(first..).flat_map(|(bytes, page)| checksum(key, page, bytes));
        self.checksums.write_all_at(&Vec::from_iter(sums), (number * PAGES + first) as u64 * 4)
    }
}

fn checksum(key: Key, page: usize, bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c_append(crc32c::crc32c_append(page as u32, &key), bytes).to_le_bytes()
}

/// Splits `range` at the boundaries of slots.
fn pieces(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let slots = range.start / SLOT..range.end.div_ceil(SLOT);
    slots.map(move |slot| range.start.max(slot * SLOT)..range.end.min((slot + 1) * SLOT)).filter(|it| !it.is_empty())
}

/// The pages that `length` bytes at `offset` of a slot touch.
fn mask(offset: u64, length: u64) -> Pages {
    ((1u32 << (offset + length).div_ceil(PAGE)) - (1 << (offset / PAGE))) as Pages
}
