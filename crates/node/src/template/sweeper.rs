//! Clearing away what has expired: builds and their steps, images, snapshots, pulls and unfinished checkpoints.

use std::{sync::Arc, time::Duration};

use aenv_catalog::{Catalog, Released};
use jiff::Timestamp;

use super::{build::Builds, templates::Templates};
use crate::{background::Background, error::Result};

/// How long cached steps, uploads and builds without a tag are kept once nothing uses them.
const RETENTION: Duration = Duration::from_secs(24 * 3600);
/// How long a client has between announcing a build and starting it.
const START_WITHIN: Duration = Duration::from_secs(2 * 3600);
/// How long a list's pull goes on, and its outcome is kept, after a client last sent it.
const PULL_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
const INTERVAL: Duration = Duration::from_secs(600);

pub struct Sweeper {
    pub catalog: Catalog,
    pub builds: Arc<Builds>,
    pub templates: Arc<Templates>,
    pub background: Background,
    /// How long what was made from an image alone is kept once nothing uses it.
    pub image_retention: Duration,
    /// Likewise for snapshots without a name, unless they are kept for good.
    pub snapshot_retention: Option<Duration>,
}

impl Sweeper {
    pub async fn run(self: Arc<Self>) {
        loop {
            if let Err(error) = self.background.track(self.sweep()).await {
                tracing::warn!("cannot remove what has expired: {error}");
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn sweep(&self) -> Result<()> {
        let Self { catalog, builds, .. } = self;
        let ago = |time: Duration| Timestamp::now().checked_sub(time).unwrap_or(Timestamp::UNIX_EPOCH);
        builds.uploads().expire(RETENTION).await?;
        if catalog.is_shared() && !catalog.is_my_turn("builds", INTERVAL).await? {
            return Ok(());
        }
        catalog.fail_waiting_jobs(ago(START_WITHIN), "its client never started it; build it again").await?;
        self.release_all(|| catalog.expire_jobs(ago(RETENTION))).await?;
        self.release_all(|| catalog.expire_build_steps(ago(RETENTION))).await?;
        self.release_all(|| catalog.expire_image_steps(ago(self.image_retention))).await?;
        // Times of use are kept only to the hour, and a template is of no use in an outage without its image's facts.
        let unused_since = ago(self.image_retention + RETENTION);
        while !self.background.is_closing() && catalog.expire_image_facts(unused_since).await? {}
        if let Some(retention) = self.snapshot_retention {
            self.release_all(|| catalog.expire_unnamed_snapshots(ago(retention))).await?;
        }
        catalog.expire_pulls(ago(PULL_RETENTION)).await?;
        for checkpoint in catalog.abandoned_checkpoints().await? {
            self.templates.release(catalog.delete_checkpoint(&checkpoint).await?);
        }
        builds.uploads().expire_shared().await
    }

    /// The catalog lets go of one batch at a time, so that no transaction is long.
    async fn release_all<F>(&self, expire_batch: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = aenv_catalog::Result<Released>>,
    {
        loop {
            let released = expire_batch().await?;
            let is_done = released.builds.is_empty() || self.background.is_closing();
            self.templates.release(released);
            if is_done {
                return Ok(());
            }
        }
    }
}
