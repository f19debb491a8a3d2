//! The store, the cache, and images that are started or published directly. These calls can take any time.

use aenv_api::{
    image::{StartedSandbox, WithEntrypoint},
    sandbox::Sandbox,
    storage::{ColdSandbox, Collect, Imported, Push, Pushed, Storage, StorageQuery, StorageStatus},
};
use reqwest::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Client, Result,
    endpoint::{decode, send},
};

/// Seconds after which a wait is renewed, and a failure to store is reported.
const WAIT: u32 = 10;

/// Something that is kept as a snapshot.
#[derive(Clone, Copy)]
pub enum Saved<'a> {
    PausedSandbox(&'a str),
    /// By name or ID. Snapshots are templates here.
    Template(&'a str),
}

impl Client {
    pub async fn create_cold(&self, request: &ColdSandbox) -> Result<Sandbox> {
        self.long(&["sandboxes-cold"], request).await
    }

    /// Like [`Self::create_cold`], for a sandbox that may run its entrypoint.
    pub async fn create_cold_with(&self, request: &WithEntrypoint<ColdSandbox>) -> Result<StartedSandbox> {
        self.long(&["sandboxes-cold"], request).await
    }

    /// Returns once the store has it. Meanwhile `delayed` hears why attempts to store it fail.
    pub async fn wait_until_stored(&self, saved: Saved<'_>, delayed: impl FnMut(String)) -> Result<StorageStatus> {
        let path = match saved {
            Saved::PausedSandbox(id) => ["sandboxes", id, "storage"],
            Saved::Template(name) => ["templates", name, "storage"],
        };
        self.wait_for_storage(path, delayed).await
    }

    pub(crate) async fn wait_for_storage(
        &self,
        path: [&str; 3],
        mut delayed: impl FnMut(String),
    ) -> Result<StorageStatus> {
        loop {
            let status: StorageStatus =
                decode(send(self.read(&path)?.query(&StorageQuery { wait: WAIT })).await?).await?;
            if status.storage == Storage::Stored {
                return Ok(status);
            }
            status.error.into_iter().for_each(&mut delayed);
        }
    }

    pub async fn push(&self, template: &str, request: &Push) -> Result<Pushed> {
        self.long(&["templates", template, "push"], request).await
    }

    pub async fn import_store(&self) -> Result<Imported> {
        self.long(&["store", "import"], &()).await
    }

    /// Returns counts of what was kept and removed, by name.
    pub async fn collect(&self, request: &Collect) -> Result<Value> {
        self.long(&["store", "gc"], request).await
    }

    /// Returns the cache's counters, by name.
    pub async fn cache_status(&self) -> Result<Value> {
        decode(send(self.read(&["cache"])?).await?).await
    }

    pub(crate) async fn long<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T> {
        decode(send(self.endpoint.request(Method::POST, path)?.json(body)).await?).await
    }
}
