//! The memory that a guest touches on waking, recorded once and then read ahead of it.

use std::{
    io::{self, Write},
    num::NonZero,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use aenv_api::control;
use aenv_block::ExportId;
use aenv_overlaybd::LayerWriter;
use aenv_store::{Pin, Pins, manifest::BlobRef};
use rustix::fs::{Advice, fadvise};
use tokio::task::spawn_blocking;

use crate::{
    Phases, Result, agent,
    blobs::sync,
    capture::Then,
    run::{BUILD_PATIENCE, Run, Supply},
    services::Services,
    snapshot::{Pinned, reference},
};

/// The kernel shortens a longer request to read ahead.
const PIECE: u64 = 128 << 10;
/// A layer above the template's is fetched whole up to this size. A guest is likely to touch again what it changed.
const SMALL_LAYER: u64 = 4 << 20;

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
    let mut run = {
        let ticket = services.admission.admit(BUILD_PATIENCE).await?;
        let _turn = services.turns.take("trace".to_owned()).await;
        let _exact = services.block.without_read_ahead();
        let run =
            Run::start_under(services, Arc::new(booted), Supply::Fresh, &Default::default(), &Phases::start()).await?;
        ticket.spend();
        run
    };
    // Twice, since no two starts touch quite the same pages.
    for _ in 0..2 {
        run.greet(None).await?;
        rehearse(&run).await;
    }
    // A running guest would go on freeing pages, which drops them from the cache of the file that is read below.
    run.machine.vm.pause().await?;
    let (pins, memory, file) =
        (services.pins.clone(), run.machine.vm.memory(), services.block.path(run.machine.parts.memory));
    let [trace, pages] = spawn_blocking(move || store(&pins, &memory.touched()?.ranges, &file)).await??;
    sync(services.pins.blobs(), [trace.id(), pages.id()]).await?;
    if let Some(memory) = &mut manifest.memory {
        memory.layers.push(reference(&pages));
        (memory.wake_trace, memory.template_layers) = (Some(reference(&trace)), memory.layers.len());
    }
    Ok(Pinned::create(&services.pins, manifest)?)
}

async fn rehearse(run: &Run) {
    if let Err(error) = run.while_alive(agent::rehearse(&run.link)).await {
        // The image's user may not exist, say, and commands can still name another.
        tracing::warn!("a trial command failed: {error:#}");
    }
}

/// Returns the trace, and a layer that repeats its pages side by side, so that a few requests to the store bring them all.
fn store(pins: &Pins, ranges: &[Range<u64>], memory: &Path) -> io::Result<[Pin; 2]> {
    let bytes: Vec<u8> = ranges.iter().flat_map(|range| [range.start, range.end]).flat_map(u64::to_le_bytes).collect();
    let (trace, pages, memory) = (pins.reserve(), pins.reserve(), fs_err::File::open(memory)?.into_file());
    pins.blobs().create(trace.id(), |mut file| file.write_all(&bytes))?;
    pins.blobs().create(pages.id(), |file| {
        let (mut writer, mut buffer) =
            (LayerWriter::create(file, pages.id(), memory.metadata()?.len())?, vec![0; PIECE as usize]);
        for (offset, length) in ranges.iter().cloned().flat_map(pieces) {
            memory.read_exact_at(&mut buffer[..length as usize], offset)?;
            writer.write_sparse(offset, &buffer[..length as usize])?;
        }
        writer.finish()
    })?;
    Ok([trace, pages])
}

fn pieces(range: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
    range.clone().step_by(PIECE as usize).map(move |offset| (offset, PIECE.min(range.end - offset)))
}

/// Starts fetching, all at once, those of the blobs that waking needs which are not on this host.
pub async fn fetch(services: &Services, snapshot: &Pinned) -> anyhow::Result<()> {
    let Some(memory) = &snapshot.manifest.memory else { return Ok(()) };
    let (template, own) = memory.layers.split_at(memory.template_layers.min(memory.layers.len()));
    let own = own.iter().filter(|layer| snapshot.size(layer) <= Some(SMALL_LAYER));
    let blobs = [&memory.devices].into_iter().chain(&memory.wake_trace).chain(template.last()).chain(own);
    let is_remote = |blob: &&BlobRef| !services.pins.blobs().path(blob.id).exists();
    let remote: Vec<_> = blobs.filter(is_remote).map(|blob| blob.id).collect();
    if remote.is_empty() { Ok(()) } else { services.block.fetch(remote).await }
}

/// Starts bringing a snapshot's trace into the page cache of its memory file. What is there already costs nothing.
pub fn prefetch(services: &Arc<Services>, snapshot: &Pinned, memory: ExportId) {
    let Some(trace) = snapshot.manifest.memory.as_ref().and_then(|memory| memory.wake_trace) else { return };
    let (shared, memory) = (services.clone(), services.block.path(memory));
    // If this fails, the guest reads the pages itself.
    services.jobs.spawn(async move {
        let trace = shared.read_blob(trace.id).await?;
        let advise = move || {
            let memory = std::fs::File::open(memory)?;
            let ranges =
                trace.as_chunks().0.as_chunks().0.iter().map(|pair: &[[u8; 8]; 2]| pair.map(u64::from_le_bytes));
            for (offset, length) in ranges.flat_map(|[start, end]| pieces(start..end)) {
                fadvise(&memory, offset, NonZero::new(length), Advice::WillNeed)?;
            }
            anyhow::Ok(())
        };
        spawn_blocking(advise).await?
    });
}
