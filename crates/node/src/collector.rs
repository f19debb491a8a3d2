//! Removes the blobs that nothing needs, and the records of sandboxes that ended long ago.

use std::time::Duration;

use aenv_catalog::Catalog;
use aenv_store::Pins;
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use uuid::Uuid;

/// How long the cause of a sandbox's end can be asked for.
const REMEMBER_ENDED: Duration = Duration::from_secs(24 * 3600);

pub struct Collector {
    finishing: CancellationToken,
    finished: CancellationToken,
}

impl Collector {
    pub fn start(
        catalog: Catalog,
        pins: Pins,
        mut candidates: mpsc::UnboundedReceiver<Uuid>,
        jobs: TaskTracker,
    ) -> Self {
        let collector = Self { finishing: CancellationToken::new(), finished: CancellationToken::new() };
        let (finishing, finished) = (collector.finishing.clone(), collector.finished.clone().drop_guard());
        tokio::spawn(async move {
            let _finished = finished;
            let mut hourly = tokio::time::interval(Duration::from_secs(3600));
            loop {
                let result = tokio::select! {
                    biased;
                    Some(blob) = candidates.recv() => jobs.track_future(collect(&catalog, &pins, blob)).await,
                    () = finishing.cancelled() => return,
                    _ = hourly.tick() => catalog.forget_ended(Timestamp::now() - REMEMBER_ENDED).await.map_err(Into::into),
                };
                if let Err(error) = result {
                    tracing::warn!("cannot remove unused data: {error:#}");
                }
            }
        });
        collector
    }

    /// Works through the candidates so far, and stops.
    pub async fn finish(&self) {
        self.finishing.cancel();
        self.finished.cancelled().await;
    }
}

async fn collect(catalog: &Catalog, pins: &Pins, blob: Uuid) -> anyhow::Result<()> {
    let Some(doomed) = pins.doom(blob) else { return Ok(()) };
    let path = pins.blobs().path(blob);
    if path.exists() && !catalog.refers_to(blob).await? {
        tokio::task::spawn_blocking(|| doomed.remove()).await??;
        if !path.exists() {
            catalog.forget_blob(blob).await?;
        }
    }
    Ok(())
}
