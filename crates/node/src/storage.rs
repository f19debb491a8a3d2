//! What users and operators can ask about the store and the cache.

use std::{sync::Arc, time::Duration};

use aenv_api::storage::{Collect, Imported, Storage, StorageStatus};
use aenv_catalog::Snapshot;
use aenv_store::{CacheStatus, CollectOptions, CollectReport, Manifest, Root};
use anyhow::Context;
use futures::StreamExt;
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use crate::{
    Node, Result,
    publisher::{Body, ROOTS},
    services::Services,
    snapshot::Pinned,
};

/// Far longer than a blob usually waits for its first root.
const GRACE: Duration = Duration::from_secs(3600);
const COLLECT_EVERY: Duration = Duration::from_secs(6 * 3600);

impl Services {
    pub async fn storage(&self, snapshot: Uuid, wait: Duration) -> Result<StorageStatus> {
        let (mut failures, deadline) = (self.publisher.failures.subscribe(), Instant::now() + wait);
        while !self.catalog.is_stored(snapshot).await? {
            if Instant::now() >= deadline || self.closing.is_cancelled() {
                return Ok(StorageStatus { storage: Storage::Local, error: failures.borrow().get(&snapshot).cloned() });
            }
            // It may be another node that stores it.
            let _ = timeout_at(deadline.min(Instant::now() + Duration::from_millis(250)), failures.changed()).await;
        }
        Ok(StorageStatus { storage: Storage::Stored, error: None })
    }
}

impl Node {
    /// Says where a snapshot is, once it is stored or `wait` has passed.
    pub async fn storage(&self, snapshot: Uuid, wait: Duration) -> Result<StorageStatus> {
        self.services.storage(snapshot, wait).await
    }

    pub async fn cache_status(&self) -> Result<CacheStatus> {
        Ok(self.services.block.cache_status().await?)
    }

    /// Removes from the store what nothing refers to.
    pub async fn collect(&self, request: Collect) -> Result<CollectReport> {
        let (store, grace) = (self.services.store.clone(), request.grace.map_or(GRACE, Duration::from_secs));
        Ok(tokio::spawn(async move { store.collect(CollectOptions { dry_run: request.dry_run, grace }).await })
            .await??)
    }

    /// Adds what the store holds to the catalog. No blob is read.
    pub async fn import(&self) -> Result<Imported> {
        let services = &self.services;
        services.store.check().await?;
        let (mut roots, mut imported) = (services.store.list_roots(ROOTS), Imported::default());
        while let Some(root) = roots.next().await {
            let result = match root {
                Ok((name, root)) => import(services, &name, root, &mut imported).await.context(name),
                Err(error) => Err(error.into()),
            };
            imported.errors.extend(result.err().map(|error| format!("{error:#}")));
        }
        services.publisher.wake();
        Ok(imported)
    }
}

async fn import(services: &Services, name: &str, root: Root, imported: &mut Imported) -> anyhow::Result<()> {
    let id = name.rsplit('/').next().unwrap_or(name).parse()?;
    let Body::Entry(entry) = serde_json::from_value(root.body)? else {
        return Ok(services.catalog.mark_unstored(id).await?);
    };
    let snapshot = Pinned::new(&services.pins, Snapshot { id, manifest: Manifest::parse(&entry.manifest)? })?;
    if services.catalog.import(&snapshot, &entry).await? {
        imported.paused_sandboxes += entry.paused.len() as u64;
        match &entry.build {
            Some(build) if build.sandbox_id.is_some() => imported.snapshots += 1,
            Some(build) if build.template.is_some() => imported.templates += 1,
            _ => {}
        }
    }
    Ok(())
}

pub async fn collect_periodically(services: Arc<Services>) {
    let collect = async {
        loop {
            tokio::time::sleep(COLLECT_EVERY).await;
            if !services.catalog.is_my_turn("collection", COLLECT_EVERY).await.unwrap_or(false) {
                continue;
            }
            match services.store.collect(CollectOptions { dry_run: false, grace: GRACE }).await {
                Ok(report) => tracing::info!("removed {} unused bytes from the store", report.removed_bytes),
                Err(error) => tracing::warn!("cannot remove unused data from the store: {error}"),
            }
        }
    };
    services.closing.run_until_cancelled(collect).await;
}
