//! What users and operators can ask about the store and the cache.

use std::time::Duration;

use aenv_api::storage::{Collect, Imported, StorageStatus};
use aenv_store::{CacheStatus, CollectReport};
use uuid::Uuid;

use super::parts::Node;
use crate::{
    blobs::{collect_store, import},
    error::Result,
};

impl Node {
    /// Says where a snapshot is, once it is stored or `wait` has passed.
    pub async fn storage(&self, snapshot: Uuid, wait: Duration) -> Result<StorageStatus> {
        self.0.storage.publisher.status(snapshot, wait).await
    }

    pub async fn cache_status(&self) -> Result<CacheStatus> {
        Ok(self.0.base.host.block.cache_status().await?)
    }

    /// Removes from the store what nothing refers to.
    pub async fn collect(&self, request: Collect) -> Result<CollectReport> {
        tokio::spawn(collect_store(self.catalog().of_all(), self.0.storage.store.clone(), request)).await?
    }

    /// Adds what the store holds to the catalog. No blob is read.
    pub async fn import(&self) -> Result<Imported> {
        import(&self.catalog().of_all(), &self.0.storage.store, &self.0.storage.blobs).await
    }
}
