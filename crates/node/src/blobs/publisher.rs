//! Keeps the store up with the catalog, in the background.
//!
//! Each snapshot has one root in the store, and the store's collection keeps exactly the blobs that roots name. So a
//! root is written only after its blobs, and a deleted snapshot's root stays, cut down, for as long as it is the only one
//! that names a blob which is still in use.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use aenv_api::storage::{Storage, StorageStatus};
use aenv_catalog::{Catalog, FullEntry, Snapshot, Unstored};
use aenv_store::{Location, Root, Store};
use futures::{FutureExt, StreamExt, TryStreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout_at},
};
use uuid::Uuid;

use super::{locator::Blobs, pinned::Pinned};
use crate::{
    background::Background,
    cluster_lease::ClusterLease,
    error::{Error, Result},
    keyed_locks::KeyedLocks,
};

pub const ROOTS: &str = "snapshots";
const SNAPSHOTS_AT_ONCE: usize = 8;
const BLOBS_AT_ONCE: usize = 2;
const RETRY: Duration = Duration::from_secs(5);

type Locations = BTreeMap<Uuid, Location>;

/// A root's body.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    Entry(Box<FullEntry>),
    /// What is left of a deleted snapshot: blobs that this host still needs and that no other root holds yet.
    Held(Locations),
}

impl Body {
    pub fn of(root: Root) -> Result<Self> {
        serde_json::from_value(root.body).map_err(|error| Error::damaged(format!("its root is damaged: {error}")))
    }
}

pub struct Publisher {
    catalog: Catalog,
    store: Store,
    blobs: Arc<Blobs>,
    lease: ClusterLease,
    background: Background,
    /// Why snapshots could not be stored. It changes after every attempt.
    failures: watch::Sender<HashMap<Uuid, String>>,
    /// The roots that are only [`Body::Held`], so that looking at them again needs no request.
    held: Mutex<HashMap<Uuid, Locations>>,
    /// By blob, since several snapshots may list one.
    uploading: KeyedLocks,
}

impl Publisher {
    pub fn new(catalog: Catalog, store: Store, blobs: Arc<Blobs>, lease: ClusterLease, background: Background) -> Self {
        Self {
            catalog,
            store,
            blobs,
            lease,
            background,
            failures: watch::Sender::default(),
            held: Mutex::default(),
            uploading: KeyedLocks::default(),
        }
    }

    /// Fails if nothing could be stored now.
    pub async fn check_store(&self) -> Result<()> {
        Ok(self.store.check().await?)
    }

    /// Says where a snapshot is, once it is stored or `wait` has passed.
    pub async fn status(&self, snapshot: Uuid, wait: Duration) -> Result<StorageStatus> {
        let mut failures = self.failures.subscribe();
        let deadline = Instant::now() + wait;
        while !self.catalog.is_stored(snapshot).await? {
            if Instant::now() >= deadline || self.background.is_closing() {
                return Ok(StorageStatus { storage: Storage::Local, error: failures.borrow().get(&snapshot).cloned() });
            }
            // Another node may be the one that stores it, and only the catalog shows that.
            let next_look = deadline.min(Instant::now() + Duration::from_millis(250));
            let _ = timeout_at(next_look, failures.changed()).await;
        }
        Ok(StorageStatus { storage: Storage::Stored, error: None })
    }

    pub async fn run(self: Arc<Self>) {
        let mut waiting: Vec<Unstored> = Vec::new();
        let mut active = HashSet::new();
        let mut attempts = FuturesUnordered::new();
        // What failed is left out until this time, so that it neither spins nor holds up the rest.
        let mut retry_at = None;
        // Those that were listed again during their attempt, which may have looked at the catalog too early.
        let mut overtaken = HashMap::new();
        self.blobs.note_catalog_change();
        loop {
            while active.len() < SNAPSHOTS_AT_ONCE
                && let Some(unstored) = waiting.pop()
            {
                let snapshot = unstored.snapshot;
                let is_resting = retry_at.is_some() && self.failures.borrow().contains_key(&snapshot);
                if active.contains(&snapshot) {
                    overtaken.insert(snapshot, unstored);
                } else if !is_resting {
                    active.insert(snapshot);
                    let publisher = self.clone();
                    let attempt = self.background.spawn_until_closing(async move { publisher.update(unstored).await });
                    attempts.push(attempt.map(move |result| (snapshot, result)));
                }
            }
            tokio::select! {
                biased;
                Some((snapshot, result)) = attempts.next() => {
                    active.remove(&snapshot);
                    let failure = result.map_or_else(|panic| Some(panic.into()), |ended| ended?.err());
                    if failure.is_some() {
                        retry_at.get_or_insert(Instant::now() + RETRY);
                    }
                    self.note_attempt(snapshot, failure);
                    waiting.extend(overtaken.remove(&snapshot));
                }
                () = self.blobs.catalog_changed(), if waiting.is_empty() => {
                    match self.background.track(self.catalog.unstored()).await {
                        Ok(unstored) => waiting = unstored,
                        Err(_) => retry_at = Some(Instant::now() + RETRY),
                    }
                }
                () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {
                    retry_at = None;
                    self.blobs.note_catalog_change();
                }
            }
        }
    }

    fn note_attempt(&self, snapshot: Uuid, failure: Option<Error>) {
        self.failures.send_modify(|failures| match failure {
            Some(error) => {
                if failures.insert(snapshot, error.message.clone()).is_none() {
                    tracing::warn!("cannot store snapshot {snapshot}, and will keep trying: {error}");
                }
            }
            None => {
                failures.remove(&snapshot);
            }
        });
        // The snapshot may have changed meanwhile, or its root may now name what another root was kept for. A root
        // that is only kept stays in the catalog's list, so looking again for its sake would never end.
        if !self.held.lock().contains_key(&snapshot) {
            self.blobs.note_catalog_change();
        }
    }

    pub(super) async fn update(&self, unstored: Unstored) -> Result<()> {
        self.catalog.require_lease().await?;
        let epoch = self.lease.epoch();
        let result = self.write(unstored).await;
        // Without the lease, another node may have taken this root over, and written a newer one before ours arrived.
        if !self.catalog.has_lease() || self.lease.epoch() != epoch {
            while self.catalog.mark_unstored(unstored.snapshot).await.is_err() {
                sleep(RETRY).await;
            }
        }
        result
    }

    async fn write(&self, unstored: Unstored) -> Result<()> {
        let name = format!("{ROOTS}/{}", unstored.snapshot);
        match self.catalog.snapshot(unstored.snapshot).await? {
            Some(snapshot) => {
                self.held.lock().remove(&snapshot.id);
                // Dropping the pins sends the collector to the local copies, and it removes them only if the catalog
                // says by then that the snapshot is stored.
                let _pinned = self.publish(&name, snapshot).await?;
                Ok(self.catalog.mark_stored(unstored).await?)
            }
            None if self.withdraw(&name, unstored.snapshot).await? => Ok(self.catalog.mark_stored(unstored).await?),
            None => Ok(()),
        }
    }

    async fn publish(&self, name: &str, snapshot: Snapshot) -> Result<Pinned> {
        let snapshot = Pinned::new(self.blobs.pins(), snapshot)?;
        let blobs: Vec<_> = snapshot.manifest.blobs().collect();
        let known = self.catalog.locations(&blobs).await?;
        let uploads = futures::stream::iter(blobs.into_iter().filter(|blob| !known.contains_key(blob)).map(Ok));
        uploads.try_for_each_concurrent(BLOBS_AT_ONCE, |blob| self.upload(blob, None)).await?;

        let entry = self.catalog.full_entry(&snapshot).await?;
        let locations = entry.entry.locations.clone();
        let root = self.root(&locations, Body::Entry(Box::new(entry))).await?;
        let written = self.store.put_root(name, &root).await;
        // Collection takes a blob that waits too long for its first root. Its local file is still here then, so it is
        // uploaded again for the next attempt.
        if let Err(aenv_store::Error::Missing { digest, .. }) = &written {
            for (blob, location) in &locations {
                if location.digest() == digest && self.blobs.is_local(*blob) {
                    self.upload(*blob, Some(location)).await?;
                }
            }
        }
        written?;
        Ok(snapshot)
    }

    /// Uploads a blob, unless another snapshot's attempt has given it a location other than the `lost` one.
    async fn upload(&self, blob: Uuid, lost: Option<&Location>) -> Result<()> {
        let _uploading = self.uploading.take(blob.to_string()).await;
        if self.catalog.locations(&[blob]).await?.get(&blob) == lost {
            let location = self.blobs.upload(blob).await?;
            self.catalog.put_locations(&[(blob, location)].into()).await?;
        }
        Ok(())
    }

    /// Removes a deleted snapshot's root, or as much of it as can go. Returns whether all of it did.
    async fn withdraw(&self, name: &str, snapshot: Uuid) -> Result<bool> {
        let remembered = self.held.lock().get(&snapshot).cloned();
        let named = match &remembered {
            Some(held) => held.clone(),
            None => match self.store.get_root(name).await?.map(Body::of).transpose()? {
                Some(Body::Entry(full)) => full.entry.locations,
                Some(Body::Held(held)) => held,
                None => return Ok(true),
            },
        };
        let mut held = Locations::new();
        for (blob, location) in named {
            if self.catalog.needs_holding(blob).await? {
                held.insert(blob, location);
            }
        }
        if held.is_empty() {
            self.catalog.require_lease().await?;
            self.store.delete_root(name).await?;
            self.held.lock().remove(&snapshot);
            return Ok(true);
        }
        if remembered.as_ref() != Some(&held) {
            let root = self.root(&held, Body::Held(held.clone())).await?;
            self.store.put_root(name, &root).await?;
            // A crash may have kept the collector from hearing of them, and then the root would stay for ever.
            for blob in held.keys() {
                self.blobs.pins().suspect(*blob);
            }
            self.held.lock().insert(snapshot, held);
        }
        Ok(false)
    }

    /// A root to be written at once. Fails if the node has lost the lease that lets it write one.
    async fn root(&self, locations: &Locations, body: Body) -> Result<Root> {
        self.catalog.require_lease().await?;
        Ok(Root { blobs: locations.values().cloned().collect(), body: serde_json::json!(body) })
    }
}
