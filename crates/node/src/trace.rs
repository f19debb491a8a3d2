//! The memory that a guest touches on waking, recorded once and then read ahead of it.

use std::{io::Write, num::NonZero, ops::Range, sync::Arc};

use aenv_api::control;
use aenv_block::ExportId;
use aenv_store::{Pin, Pins};
use rustix::fs::{Advice, fadvise};

use crate::{
    Phases, Result, agent,
    capture::Then,
    run::{Run, Supply},
    services::{Services, sync},
    snapshot::{Pinned, reference},
};

/// Ends a run that has no token, and returns it as a template's snapshot, with a trace.
pub async fn finish_template(mut run: Run) -> Result<Pinned> {
    let services = &run.services.clone();
    rehearse(&run).await;
    // So that the disk can also boot without the memory.
    run.tell(control::SYNC_PATH).await?;
    let booted = run.capture(true, Then::Stop, &Phases::start()).await?;
    drop(run);

    // A trial start shows that the snapshot works, and what a start touches.
    let mut manifest = booted.manifest.clone();
    let mut run = Run::start(services, Arc::new(booted), Supply::Fresh, &Phases::start()).await?;
    run.greet(None).await?;
    rehearse(&run).await;
    let memory = run.machine.vm.memory();
    let touched = tokio::task::spawn_blocking(move || memory.touched()).await??;
    let wake_trace = store(&services.pins, &touched.ranges)?;
    sync(services.pins.blobs(), [wake_trace.id()]).await?;
    manifest.memory.iter_mut().for_each(|memory| memory.wake_trace = Some(reference(&wake_trace)));
    Ok(Pinned::create(&services.pins, manifest)?)
}

async fn rehearse(run: &Run) {
    if let Err(error) = run.while_alive(agent::rehearse(&run.link)).await {
        // The image's user may not exist, say, and commands can still name another.
        tracing::info!("a trial command failed: {error:#}");
    }
}

fn store(pins: &Pins, ranges: &[Range<u64>]) -> std::io::Result<Pin> {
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
