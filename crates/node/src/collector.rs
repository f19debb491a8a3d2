//! Removes local blobs that nothing needs or that the store has, and the records of sandboxes that ended long ago.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use tokio::{sync::mpsc, task::spawn_blocking};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::services::Services;

/// How long the cause of a sandbox's end can be asked for, and one that failed can be restored.
const REMEMBER_ENDED: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub struct Collector {
    finishing: CancellationToken,
    finished: CancellationToken,
}

impl Collector {
    /// Works through the candidates so far, and stops.
    pub async fn finish(&self) {
        self.finishing.cancel();
        self.finished.cancelled().await;
    }
}

/// Only once the layers of adopted runs are pinned.
pub async fn run(services: Arc<Services>, mut candidates: mpsc::UnboundedReceiver<Uuid>) {
    let _finished = services.collector.finished.drop_guard_ref();
    let mut hourly = tokio::time::interval(Duration::from_secs(3600));
    loop {
        let result = tokio::select! {
            biased;
            Some(blob) = candidates.recv() => services.jobs.track_future(collect(&services, blob)).await,
            () = services.collector.finishing.cancelled() => return,
            _ = hourly.tick() => {
                let forgotten = services.catalog.forget_ended(Timestamp::now() - REMEMBER_ENDED).await;
                forgotten.map(|released| services.release(released)).map_err(Into::into)
            }
        };
        if let Err(error) = result {
            tracing::warn!("cannot remove unused data: {error:#}");
        }
    }
}

/// Has every blob looked at that this node keeps anything for.
pub fn suspect_all(services: &Services) -> std::io::Result<()> {
    let held = services.held.lock().clone();
    services.pins.blobs().list()?.into_iter().chain(held).for_each(|blob| services.pins.suspect(blob));
    Ok(())
}

async fn collect(services: &Services, blob: Uuid) -> Result<()> {
    let Some(mut doomed) = services.pins.doom(blob) else { return Ok(()) };
    let catalog = &services.catalog;
    let (is_local, is_remote) =
        (services.pins.blobs().path(blob).exists(), !catalog.locations(&[blob]).await?.is_empty());
    let is_held = || services.held.lock().contains(&blob);
    if is_remote || is_held() {
        // Whoever pins it from now on locates it again, and after this.
        let _turn = services.locating.write().await;
        if doomed.is_unpinned() {
            services.block.forget(vec![blob]).await?;
            if is_held() {
                catalog.let_go(blob).await?;
                services.held.lock().remove(&blob);
            }
        }
    }
    if !is_local && !is_remote {
        return Ok(());
    }
    if !catalog.refers_to(blob).await? {
        if !doomed.condemn() || !catalog.forget_blob(blob).await? {
            return Ok(());
        }
        services.publisher.wake();
    } else if !is_local || !is_remote || catalog.needs_holding(blob).await? {
        return Ok(());
    }
    Ok(spawn_blocking(|| doomed.remove_file()).await??)
}
