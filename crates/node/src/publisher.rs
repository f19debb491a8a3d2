//! Keeps the store up with the catalog, in the background: one root per snapshot, written after its blobs.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use aenv_catalog::{Entry, Snapshot, Unstored};
use aenv_store::{Location, Root};
use anyhow::Result;
use futures::{FutureExt, StreamExt, TryStreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until},
};
use uuid::Uuid;

use crate::{services::Services, snapshot::Pinned};

pub const ROOTS: &str = "snapshots";
const SNAPSHOTS_AT_ONCE: usize = 8;
const BLOBS_AT_ONCE: usize = 2;
const RETRY: Duration = Duration::from_secs(5);

type Locations = BTreeMap<Uuid, Location>;

/// A root's body.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    Entry(Box<Entry>),
    /// What is left of a deleted snapshot: blobs that this host still needs and that no other root holds yet.
    Held(Locations),
}

#[derive(Default)]
pub struct Publisher {
    changed: Notify,
    /// Why snapshots could not be stored. It changes after every attempt.
    pub failures: watch::Sender<HashMap<Uuid, String>>,
    /// The roots that are only [`Body::Held`], so that looking at them again needs no request.
    held: Mutex<HashMap<Uuid, Locations>>,
}

impl Publisher {
    /// Says that the catalog may have changed.
    pub fn wake(&self) {
        self.changed.notify_one();
    }
}

pub async fn run(services: Arc<Services>) {
    let publisher = &services.publisher;
    let (mut waiting, mut active, mut attempts) = (Vec::new(), HashSet::new(), FuturesUnordered::new());
    // What failed is left out until this time, so that it neither spins nor holds up the rest.
    let mut retry_at = None;
    // Those that were listed again during their attempt, which may have looked too early.
    let mut overtaken = HashMap::new();
    publisher.wake();
    loop {
        while active.len() < SNAPSHOTS_AT_ONCE
            && let Some(unstored @ Unstored { snapshot, .. }) = waiting.pop()
        {
            let resting = retry_at.is_some() && publisher.failures.borrow().contains_key(&snapshot);
            if active.contains(&snapshot) {
                overtaken.insert(snapshot, unstored);
            } else if !resting && active.insert(snapshot) {
                let shared = services.clone();
                let attempt = async move { shared.closing.run_until_cancelled(update(&shared, unstored)).await };
                attempts.push(services.jobs.spawn(attempt).map(move |result| (snapshot, result.ok().flatten())));
            }
        }
        tokio::select! {
            biased;
            () = services.closing.cancelled() => return,
            Some((snapshot, result)) = attempts.next() => {
                active.remove(&snapshot);
                publisher.failures.send_modify(|failures| match result {
                    Some(Err(error)) => {
                        retry_at.get_or_insert(Instant::now() + RETRY);
                        if failures.insert(snapshot, format!("{error:#}")).is_none() {
                            tracing::warn!("cannot store snapshot {snapshot}, and will keep trying: {error:#}");
                        }
                    }
                    _ => drop(failures.remove(&snapshot)),
                });
                waiting.extend(overtaken.remove(&snapshot));
                // It may have changed meanwhile, or now hold what another root was kept for.
                if !publisher.held.lock().contains_key(&snapshot) {
                    publisher.wake();
                }
            }
            () = publisher.changed.notified(), if waiting.is_empty() => {
                match services.jobs.track_future(services.catalog.unstored()).await {
                    Ok(unstored) => waiting = unstored,
                    Err(_) => retry_at = Some(Instant::now() + RETRY),
                }
            }
            () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {
                retry_at = None;
                publisher.wake();
            }
        }
    }
}

async fn update(services: &Services, unstored: Unstored) -> Result<()> {
    services.catalog.require_lease().await?;
    let epoch = services.tenure.epoch();
    let result = write(services, unstored).await;
    // Another node may have taken this root over meanwhile, and written a newer one before ours arrived.
    if !services.catalog.has_lease() || services.tenure.epoch() != epoch {
        while services.catalog.mark_unstored(unstored.snapshot).await.is_err() {
            tokio::time::sleep(RETRY).await;
        }
    }
    result
}

async fn write(services: &Services, unstored: Unstored) -> Result<()> {
    let name = format!("{ROOTS}/{}", unstored.snapshot);
    match services.catalog.snapshot(unstored.snapshot).await? {
        Some(snapshot) => {
            services.publisher.held.lock().remove(&snapshot.id);
            // Letting go of it has the local copies removed, which the catalog must first allow.
            let _pinned = publish(services, &name, snapshot).await?;
            Ok(services.catalog.mark_stored(unstored).await?)
        }
        None if withdraw(services, &name, unstored.snapshot).await? => {
            Ok(services.catalog.mark_stored(unstored).await?)
        }
        None => Ok(()),
    }
}

async fn publish(services: &Services, name: &str, snapshot: Snapshot) -> Result<Pinned> {
    let snapshot = Pinned::new(&services.pins, snapshot)?;
    let blobs: Vec<_> = snapshot.manifest.blobs().collect();
    let known = services.catalog.locations(&blobs).await?;
    let uploads = futures::stream::iter(blobs.into_iter().filter(|blob| !known.contains_key(blob)).map(Ok));
    uploads.try_for_each_concurrent(BLOBS_AT_ONCE, |blob| upload(services, blob, None)).await?;

    let entry = services.catalog.entry(&snapshot).await?;
    let locations = entry.locations.clone();
    let result = put(services, name, &locations, Body::Entry(Box::new(entry))).await;
    // Collection takes a blob that waits too long for its first root. Its local file is still here then.
    if let Err(error) = &result
        && let Some(aenv_store::Error::Missing { digest, .. }) = error.downcast_ref()
    {
        for (blob, location) in locations.iter().filter(|(_, location)| location.digest() == digest) {
            if services.pins.blobs().path(*blob).exists() {
                upload(services, *blob, Some(location)).await?;
            }
        }
    }
    result.map(|()| snapshot)
}

/// Uploads a blob, unless another snapshot's attempt has given it a location other than the `lost` one.
async fn upload(services: &Services, blob: Uuid, lost: Option<&Location>) -> Result<()> {
    let _turn = services.turns.take(blob.to_string()).await;
    if services.catalog.locations(&[blob]).await?.get(&blob) == lost {
        let location = services.block.upload(blob).await?;
        services.catalog.put_locations(&[(blob, location)].into()).await?;
    }
    Ok(())
}

/// Removes a deleted snapshot's root, or as much of it as can go. Returns whether all of it did.
async fn withdraw(services: &Services, name: &str, snapshot: Uuid) -> Result<bool> {
    let remembered = services.publisher.held.lock().get(&snapshot).cloned();
    let before = match &remembered {
        Some(held) => held.clone(),
        None => match services.store.get_root(name).await?.map(|root| serde_json::from_value(root.body)).transpose()? {
            Some(Body::Entry(entry)) => entry.locations,
            Some(Body::Held(held)) => held,
            None => return Ok(true),
        },
    };
    let mut held = Locations::new();
    for (blob, location) in before {
        if services.catalog.needs_holding(blob).await? {
            held.insert(blob, location);
        }
    }
    if held.is_empty() {
        services.catalog.require_lease().await?;
        services.store.delete_root(name).await?;
        services.publisher.held.lock().remove(&snapshot);
        return Ok(true);
    }
    if remembered.as_ref() != Some(&held) {
        put(services, name, &held, Body::Held(held.clone())).await?;
        // A crash may have kept the collector from hearing of them.
        held.keys().for_each(|blob| services.pins.suspect(*blob));
        services.publisher.held.lock().insert(snapshot, held);
    }
    Ok(false)
}

async fn put(services: &Services, name: &str, locations: &Locations, body: Body) -> Result<()> {
    let root = Root { blobs: locations.values().cloned().collect(), body: serde_json::to_value(body)? };
    services.catalog.require_lease().await?;
    Ok(services.store.put_root(name, &root).await?)
}
