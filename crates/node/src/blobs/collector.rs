//! Removes local blobs that nothing needs or that the store has, and the records of sandboxes that ended long ago.
//!
//! A local file goes only if the blob has no pin, and either no snapshot lists it or a root in the store keeps it there.
//! So the collector may start only once everything that an earlier server left running has its pins.

use std::{sync::Arc, time::Duration};

use aenv_catalog::Catalog;
use jiff::Timestamp;
use tokio::{
    sync::{Mutex, mpsc},
    task::spawn_blocking,
};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::locator::Blobs;
use crate::{background::Background, error::Result};

pub struct Collector {
    catalog: Catalog,
    blobs: Arc<Blobs>,
    background: Background,
    /// The blobs that may have become garbage. Whoever works through them holds the lock.
    candidates: Mutex<mpsc::UnboundedReceiver<Uuid>>,
    finishing: CancellationToken,
}

impl Collector {
    pub fn new(
        catalog: Catalog,
        blobs: Arc<Blobs>,
        candidates: mpsc::UnboundedReceiver<Uuid>,
        background: Background,
    ) -> Self {
        Self { catalog, blobs, background, candidates: Mutex::new(candidates), finishing: CancellationToken::new() }
    }

    /// Runs until [`Self::finish`].
    pub async fn run(self: Arc<Self>, ended_retention: Duration) {
        let mut candidates = self.candidates.lock().await;
        let mut hourly = tokio::time::interval(Duration::from_secs(3600));
        loop {
            let result = tokio::select! {
                biased;
                Some(blob) = candidates.recv() => self.background.track(self.collect(blob)).await,
                () = self.finishing.cancelled() => return,
                _ = hourly.tick() => self.forget_ended(ended_retention).await,
            };
            warn_of(result);
        }
    }

    /// Stops the loop, and works through any candidates that it has left.
    pub async fn finish(&self) {
        self.finishing.cancel();
        let mut candidates = self.candidates.lock().await;
        while let Ok(blob) = candidates.try_recv() {
            warn_of(self.collect(blob).await);
        }
    }

    async fn forget_ended(&self, retention: Duration) -> Result<()> {
        let before = Timestamp::now().checked_sub(retention).unwrap_or(Timestamp::UNIX_EPOCH);
        self.blobs.release(self.catalog.forget_ended(before).await?);
        Ok(())
    }

    pub(super) async fn collect(&self, blob: Uuid) -> Result<()> {
        let Some(mut doomed) = self.blobs.pins().doom(blob) else { return Ok(()) };
        let is_local = self.blobs.is_local(blob);
        let is_remote = !self.catalog.locations(&[blob]).await?.is_empty();
        if is_remote || self.blobs.is_held(blob) {
            self.blobs.unlocate(blob, &doomed).await?;
        }
        if !is_local && !is_remote {
            return Ok(());
        }
        if self.catalog.refers_to(blob).await? {
            let is_spare_copy = is_local && is_remote && !self.catalog.needs_holding(blob).await?;
            if !is_spare_copy {
                return Ok(());
            }
        } else {
            if !doomed.condemn() || !self.catalog.forget_blob(blob).await? {
                return Ok(());
            }
            // A deleted snapshot's root may have been kept only for this blob.
            self.blobs.note_catalog_change();
        }
        Ok(spawn_blocking(|| doomed.remove_file()).await??)
    }
}

/// The blob is looked at again when the server next starts.
fn warn_of(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("cannot remove unused data: {error}");
    }
}
