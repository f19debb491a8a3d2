//! Saving memory on QEMU, from outside: the host's page tables show which pages of its private mapping were written.
//!
//! That set only grows, from the restore on. So a run keeps a hash of each page as it last saved it, and leaves out those
//! that are the same, which costs no reads of older layers.

use std::{collections::HashMap, io, os::fd::AsRawFd};

use aenv_api::control::PageRecords;
use aenv_overlaybd::LayerWriter;
use aenv_store::LocalBlobs;
use aenv_vm::{DirtyPages, PAGE_SIZE, Pages};
use futures::future::BoxFuture;
use twox_hash::XxHash3_128;
use uuid::Uuid;

use super::saver::{MemoryLayers, MemorySaver, Saved, Then, start_writing_back};
use crate::{
    error::{Context, Result},
    machine::Machine,
    phases::Phases,
};

pub struct PageScan {
    local: LocalBlobs,
    size: u64,
    saved: SavedPages,
    records: Option<PageRecords>,
}

impl PageScan {
    pub fn new(local: LocalBlobs, size: u64) -> Self {
        Self { local, size, saved: SavedPages::default(), records: None }
    }
}

impl MemorySaver for PageScan {
    fn save<'a>(
        &'a mut self,
        machine: &'a mut Machine,
        layers: MemoryLayers,
        then: Then,
        seal_disks: BoxFuture<'a, ()>,
        _: &'a Phases,
    ) -> BoxFuture<'a, Saved> {
        Box::pin(async move {
            // A failure leaves the hashes empty, which only makes the next layer larger.
            let mut saved = std::mem::take(&mut self.saved);
            let mapped = machine.vm().memory();
            let local = self.local.clone();
            let size = self.size;
            let records = self.records;
            let layer = layers.frozen.id();
            let copy = tokio::task::spawn_blocking(move || {
                let pages = without_free(mapped.written()?, records, size);
                saved.save(&pages, &local, layer, size, then).map(|()| saved)
            });
            // QEMU finished its disks' requests when it was paused, and it writes no pages itself.
            let (devices, (), copied) = tokio::join!(machine.save(DirtyPages::Sink), seal_disks, copy);
            let copied = copied.map_err(io::Error::from).flatten().context("cannot save the guest's memory");
            let frozen = copied.map(|saved| {
                self.saved = saved;
                Some(layers.frozen)
            });
            Saved { devices, frozen, deferred: None }
        })
    }

    fn set_page_records(&mut self, records: Option<PageRecords>) {
        self.records = records;
    }

    fn restart(&mut self) {
        self.saved = SavedPages::default();
    }

    fn close_layers(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

pub fn without_free(pages: Pages, records: Option<PageRecords>, size: u64) -> Pages {
    match records {
        Some(records) => pages.in_use(&records, size),
        None => pages,
    }
}

/// Makes a layer of all of `written`.
pub fn save_all(written: &Pages, blobs: &LocalBlobs, layer: Uuid, size: u64) -> io::Result<()> {
    SavedPages::default().save(written, blobs, layer, size, Then::Stop)
}

/// A 128-bit hash of each page as it was last saved, by its offset.
#[derive(Default)]
struct SavedPages(HashMap<u64, [u64; 2]>);

impl SavedPages {
    fn save(&mut self, written: &Pages, blobs: &LocalBlobs, layer: Uuid, size: u64, then: Then) -> io::Result<()> {
        // Hashing is wasted on the only capture of a guest that then stops.
        let compare = then == Then::Continue || !self.0.is_empty();
        blobs.create(layer, |file| {
            let descriptor = file.as_raw_fd();
            let mut writer = LayerWriter::create(file, layer, size)?;
            written.read(|ranges, mut bytes| {
                for range in ranges {
                    let pages = bytes.split_off(..(range.end - range.start) as usize).unwrap_or_default();
                    let mut unwritten = 0;
                    for start in (0..pages.len()).step_by(PAGE_SIZE as usize).filter(|_| compare) {
                        let end = start + PAGE_SIZE as usize;
                        if !self.has_changed(range.start + start as u64, &pages[start..end]) {
                            writer.write_sparse(range.start + unwritten as u64, &pages[unwritten..start])?;
                            unwritten = end;
                        }
                    }
                    writer.write_sparse(range.start + unwritten as u64, &pages[unwritten..])?;
                }
                start_writing_back(descriptor);
                Ok(())
            })?;
            writer.finish().map(drop)
        })
    }

    fn has_changed(&mut self, offset: u64, page: &[u8]) -> bool {
        let hash = XxHash3_128::oneshot(page);
        let hash = [(hash >> 64) as u64, hash as u64];
        self.0.insert(offset, hash) != Some(hash)
    }
}
