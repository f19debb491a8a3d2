//! Saving a guest as a template, with a trace of the memory that it touches on waking.

use std::sync::Arc;

use aenv_api::control;

use super::workshop::Workshop;
use crate::{
    blobs::{Pinned, reference},
    error::Result,
    machine::agent,
    phases::Phases,
    run::{Contents, Run, Then},
};

/// Ends a run that has no token, and returns it as a template's snapshot.
pub async fn finish_template(workshop: &Workshop, mut run: Run) -> Result<Pinned> {
    rehearse(&run).await;
    // So that the disk can also boot without the memory.
    run.tell(control::SYNC_PATH).await?;
    let booted = run.capture(Contents::Everything, Then::Stop, &Phases::start()).await?;
    drop(run);

    // A trial start shows that the snapshot works, and what a start touches.
    let mut manifest = booted.manifest.clone();
    let mut run = workshop.start_traced(Arc::new(booted)).await?;
    // Twice, since no two starts touch quite the same pages.
    for _ in 0..2 {
        run.greet(None).await?;
        rehearse(&run).await;
    }
    let recorded = run.record_wake_trace().await?;
    workshop.blobs().sync([recorded.trace.id(), recorded.pages.id()]).await?;
    if let Some(memory) = &mut manifest.memory {
        memory.layers.push(reference(&recorded.pages));
        memory.template_layers = memory.layers.len();
        memory.wake_trace = Some(reference(&recorded.trace));
    }
    Pinned::create(workshop.blobs().pins(), manifest)
}

async fn rehearse(run: &Run) {
    if let Err(error) = run.while_alive(agent::rehearse(run.link())).await {
        // The image's user may not exist, say, and commands can still name another.
        tracing::warn!("a trial command failed: {error}");
    }
}
