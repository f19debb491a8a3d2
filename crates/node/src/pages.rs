//! Copying a guest's changed pages into a layer.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsRawFd, RawFd},
};

use aenv_overlaybd::LayerWriter;
use aenv_store::LocalBlobs;
use aenv_vm::{MappedMemory, PAGE_SIZE, Staged};
use twox_hash::XxHash3_128;
use uuid::Uuid;

use crate::capture::Then;

pub fn copy_staged(staged: &Staged, blobs: &LocalBlobs, layer: Uuid, size: u64) -> io::Result<()> {
    blobs.create(layer, |file| {
        let (descriptor, mut writer) = (file.as_raw_fd(), LayerWriter::create(file, layer, size)?);
        staged.read(size, |ranges, mut bytes| {
            for range in ranges {
                writer.write_sparse(
                    range.start,
                    bytes.split_off(..(range.end - range.start) as usize).unwrap_or_default(),
                )?;
            }
            start_writing_back(descriptor);
            Ok(())
        })?;
        writer.finish().map(drop)
    })
}

/// Lets the disk work while the copying goes on.
fn start_writing_back(descriptor: RawFd) {
    // SAFETY: the call touches no memory, and changes nothing in the file that the descriptor names.
    unsafe { libc::sync_file_range(descriptor, 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// For an engine that does not track changes. The host's kernel knows only which pages were written since the restore,
/// so this holds a 128-bit hash of each page as the run last saved it.
#[derive(Default)]
pub struct SavedPages(HashMap<u64, [u64; 2]>);

impl SavedPages {
    pub fn save(
        &mut self,
        memory: MappedMemory,
        blobs: &LocalBlobs,
        layer: Uuid,
        size: u64,
        then: Then,
    ) -> io::Result<()> {
        let written = memory.written()?;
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
