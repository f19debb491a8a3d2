//! The memory that a guest touches on waking, recorded once and then read ahead of it.

use std::{io::Write, num::NonZero, ops::Range, sync::Arc};

use aenv_block::ExportId;
use aenv_store::{Pin, Pins};
use rustix::fs::{Advice, fadvise};

use crate::{services::Services, snapshot::Pinned};

pub fn store(pins: &Pins, ranges: &[Range<u64>]) -> std::io::Result<Pin> {
    let bytes: Vec<u8> = ranges.iter().flat_map(|range| [range.start, range.end]).flat_map(u64::to_le_bytes).collect();
    let pin = pins.reserve();
    pins.blobs().create(pin.id(), |mut file| file.write_all(&bytes))?;
    Ok(pin)
}

/// Starts bringing a snapshot's trace into the page cache of its memory file. What is there already costs nothing.
pub fn prefetch(services: &Arc<Services>, snapshot: &Pinned, memory: ExportId) {
    let Some(trace) = snapshot.manifest.memory.as_ref().and_then(|memory| memory.wake_trace) else { return };
    let (trace, memory) = (services.pins.blobs().path(trace.id), services.block.path(memory));
    // If this fails, the guest reads the pages itself.
    services.jobs.spawn_blocking(move || -> std::io::Result<()> {
        // The kernel shortens a longer request.
        const PIECE: u64 = 128 << 10;
        let (trace, memory) = (std::fs::read(trace)?, std::fs::File::open(memory)?);
        for [start, end] in
            trace.as_chunks().0.as_chunks().0.iter().map(|pair: &[[u8; 8]; 2]| pair.map(u64::from_le_bytes))
        {
            for offset in (start..end).step_by(PIECE as usize) {
                fadvise(&memory, offset, NonZero::new(PIECE.min(end - offset)), Advice::WillNeed)?;
            }
        }
        Ok(())
    });
}
