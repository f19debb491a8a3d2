//! The memory that a guest touches on waking, which is read ahead of it.
//!
//! A template's is recorded in a trial start. A sandbox's is what it had touched when it was saved.
//!
//! A trace is a blob of ranges, each a start and an end as little-endian `u64`. The functions that touch files block.

use std::{
    io::{self, Write},
    num::NonZero,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
};

use aenv_overlaybd::LayerWriter;
use aenv_store::{Pin, Pins};
use rustix::fs::{Advice, fadvise};
use uuid::Uuid;

use crate::blobs::Pinned;

/// The kernel shortens a longer request to read ahead.
const PIECE: u64 = 128 << 10;
/// A layer above the template's is fetched whole up to this size, since a guest is likely to touch again what it changed.
const SMALL_LAYER: u64 = 4 << 20;

/// The most that is read ahead of a sandbox.
const LARGEST_WORKING_SET: u64 = 32 << 20;
/// Copying this much costs the block server about as much as one more request would.
const BRIDGED_GAP: u64 = 32 << 10;

pub struct Recorded {
    pub trace: Pin,
    /// A layer that repeats the traced pages side by side, so that a few requests to the store bring them all.
    pub pages: Pin,
}

/// Records `ranges` of the memory file at `path`.
pub fn record(pins: &Pins, ranges: &[Range<u64>], path: &Path) -> io::Result<Recorded> {
    let trace = pins.reserve();
    pins.blobs().create(trace.id(), |mut file| file.write_all(&encode(ranges)))?;

    let memory = fs_err::File::open(path)?.into_file();
    let pages = pins.reserve();
    pins.blobs().create(pages.id(), |file| {
        let mut writer = LayerWriter::create(file, pages.id(), memory.metadata()?.len())?;
        let mut buffer = vec![0; PIECE as usize];
        for (offset, length) in ranges.iter().cloned().flat_map(pieces) {
            let piece = &mut buffer[..length as usize];
            memory.read_exact_at(piece, offset)?;
            writer.write_sparse(offset, piece)?;
        }
        writer.finish()
    })?;
    Ok(Recorded { trace, pages })
}

/// The trace of a guest that has touched `ranges`, which must not overlap.
///
/// If those are too much, the shortest are chosen. The kernel's and the agent's pages are scattered, and are needed first,
/// while the bulk of programs' data lies in long runs that the kernel's own read-ahead serves well.
pub fn of_working_set(mut ranges: Vec<Range<u64>>) -> Vec<u8> {
    ranges.sort_by_key(|range| range.end - range.start);
    let mut spare = LARGEST_WORKING_SET;
    let mut take = |bytes| spare.checked_sub(bytes).map(|left| spare = left).is_some();
    ranges.retain(|range| take(range.end - range.start));
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, run| {
        let gap = next.start - run.end;
        let is_bridged = gap <= BRIDGED_GAP && take(gap);
        if is_bridged {
            run.end = next.end;
        }
        is_bridged
    });
    encode(&ranges)
}

fn encode(ranges: &[Range<u64>]) -> Vec<u8> {
    ranges.iter().flat_map(|range| [range.start, range.end]).flat_map(u64::to_le_bytes).collect()
}

/// Has the kernel read a trace's pages of the memory file at `path`. Those that it has cached already cost nothing.
pub(super) fn prefetch(trace: &[u8], path: &Path) -> io::Result<()> {
    let memory = std::fs::File::open(path)?;
    let (numbers, _) = trace.as_chunks::<8>();
    let (ranges, _) = numbers.as_chunks::<2>();
    for [start, end] in ranges {
        for (offset, length) in pieces(u64::from_le_bytes(*start)..u64::from_le_bytes(*end)) {
            fadvise(&memory, offset, NonZero::new(length), Advice::WillNeed)?;
        }
    }
    Ok(())
}

/// The blobs of a snapshot that its guest reads all or most of as it wakes.
pub(super) fn blobs(snapshot: &Pinned) -> Vec<Uuid> {
    let Some(memory) = &snapshot.manifest.memory else { return Vec::new() };
    let (template, own) = memory.layers.split_at(memory.template_layers.min(memory.layers.len()));
    let small = own.iter().filter(|layer| snapshot.size(layer) <= Some(SMALL_LAYER));
    let blobs = [&memory.devices].into_iter().chain(&memory.wake_trace).chain(template.last()).chain(small);
    blobs.map(|blob| blob.id).collect()
}

/// The offset and length of each piece of a range.
fn pieces(range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
    range.clone().step_by(PIECE as usize).map(move |offset| (offset, PIECE.min(range.end - offset)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_that_lie_close_together_are_read_as_one() {
        const KIB: u64 = 1 << 10;
        let touched = vec![0..4 * KIB, 36 * KIB..40 * KIB, 44 * KIB..48 * KIB, 84 * KIB..88 * KIB];
        assert_eq!(of_working_set(touched), encode(&[0..48 * KIB, 84 * KIB..88 * KIB]));
    }

    #[test]
    fn a_large_working_set_keeps_its_short_runs_in_order() {
        const MIB: u64 = 1 << 20;
        let touched =
            vec![0..8192, MIB..21 * MIB, 30 * MIB..50 * MIB + 4096, 60 * MIB..60 * MIB + 4096, 64 * MIB..900 * MIB];
        assert_eq!(of_working_set(touched), encode(&[0..8192, MIB..21 * MIB, 60 * MIB..60 * MIB + 4096]));
    }
}
