//! Making blobs readable, wherever they are.
//!
//! The invariant is that the block server knows the location of every blob that is pinned, located and not local.
//! [`Blobs::locate`] tells it, and only [`Blobs::unlocate`] makes it forget. They exclude each other, and the second
//! acts only on a blob that has no pin, so a location is never forgotten after the latest pin has relied on it.
//!
//! In a cluster, locating also records a *hold* in the catalog, which keeps other nodes from forgetting the blob.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_api::{team::Team, template::RegistryCredentials};
use aenv_catalog::{Among, Build, Catalog, Released, Snapshot};
use aenv_store::{Doomed, LocalBlobs, Location, Pin, Pins};
use futures::{FutureExt, future::join_all};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, RwLock},
    task::{JoinHandle, spawn_blocking},
};
use uuid::Uuid;

use super::{
    logins::Logins,
    peers::{Copier, Peers},
    pinned::{Pinned, pin},
    server::BlobServer,
};
use crate::{
    background::Background,
    error::{Error, ErrorKind, Result},
};

/// How long a start waits for blobs that another node is uploading.
const UPLOAD_WITHIN: Duration = Duration::from_secs(120);

pub struct Blobs {
    catalog: Catalog,
    pins: Pins,
    server: Arc<dyn BlobServer>,
    logins: Logins,
    copier: Arc<Copier>,
    background: Background,
    locating: RwLock<()>,
    held: Mutex<HashSet<Uuid>>,
    /// In a cluster, where the blobs are that this process has located, in case the database forgets.
    located: Mutex<BTreeMap<Uuid, Location>>,
    catalog_changed: Notify,
}

impl Blobs {
    pub async fn open(
        catalog: Catalog,
        pins: Pins,
        server: Arc<dyn BlobServer>,
        logins: Logins,
        background: Background,
    ) -> Result<Self> {
        let held = Mutex::new(catalog.held().await?.into_iter().collect());
        let locating = RwLock::default();
        Ok(Self {
            copier: Arc::new(Copier::new(catalog.clone(), pins.blobs().clone(), background.clone())),
            catalog,
            pins,
            server,
            logins,
            background,
            locating,
            held,
            located: Mutex::default(),
            catalog_changed: Notify::new(),
        })
    }

    pub fn set_peers(&self, peers: Box<dyn Peers>) {
        self.copier.set_peers(peers);
    }

    pub fn pins(&self) -> &Pins {
        &self.pins
    }

    pub fn local(&self) -> &LocalBlobs {
        self.pins.blobs()
    }

    pub fn is_local(&self, blob: Uuid) -> bool {
        self.local().path(blob).exists()
    }

    /// Keeps the login for a repository whose layers are read in place.
    pub fn remember_login(&self, team: &Team, repository: &str, login: RegistryCredentials) -> Result<()> {
        Ok(self.logins.remember(team, repository, login)?)
    }

    /// That of the team whose image the layer is, also when another starts its published template.
    async fn login_for(&self, blob: Uuid, location: &Location) -> Result<Option<RegistryCredentials>> {
        match location {
            Location::Registry { repository, .. } if !self.logins.is_empty() => {
                Ok(self.logins.find(&self.catalog.team_of_layer(blob).await?, repository))
            }
            _ => Ok(None),
        }
    }

    /// Finds a template or a snapshot by its name or ID.
    pub async fn find_build(&self, team: &Team, name: &str) -> Result<(Build, Arc<Pinned>)> {
        let mut damaged = None;
        loop {
            let build = self.catalog.of(team).build_named(name).await?.ok_or_else(|| Error::no_template(name))?;
            match self.open_snapshot(build.snapshot.clone()).await {
                Ok(snapshot) => return Ok((build, snapshot)),
                Err(error) if !error.is_damage() => return Err(error),
                Err(error) if damaged == Some(build.snapshot.id) => {
                    return Err(error.context(format!("'{name}' is damaged; delete it and make it again")));
                }
                // Its blobs are also missing if it was replaced or deleted just now, so the name is looked up again.
                Err(_) => damaged = Some(build.snapshot.id),
            }
        }
    }

    /// Like [`Self::find_build`], for a caller that fails without it. The error says what the user may have meant.
    pub async fn require_build(&self, team: &Team, name: &str) -> Result<(Build, Arc<Pinned>)> {
        match self.find_build(team, name).await {
            Err(error) if error.kind == ErrorKind::NotFound => {
                Err(Error::unknown_template(&self.catalog.of(team), name, Among::OwnAndPublished).await)
            }
            found => found,
        }
    }

    /// Finds the snapshot that a sandbox or a cached step names.
    pub async fn find_snapshot(&self, id: Uuid) -> Result<Arc<Pinned>> {
        let found = match self.catalog.snapshot(id).await? {
            Some(snapshot) => self.open_snapshot(snapshot).await,
            None => Err(Error::damaged(format!("the catalog lacks snapshot {id}"))),
        };
        found.map_err(|error| match error.is_damage() {
            true => error.context("its snapshot is damaged, so it can only be deleted"),
            false => error,
        })
    }

    /// Finds the snapshot that was cached for `input`. One that has just been replaced, or is damaged, is no hit.
    pub async fn find_cached(&self, input: &str) -> Result<Option<Arc<Pinned>>> {
        let Some(id) = self.catalog.cached_step(input).await? else { return Ok(None) };
        match self.find_snapshot(id).await {
            // The node that has the only copy may never come back, and this one can make another.
            Err(error) if error.is_damage() || error.code == Some(NOT_STORED) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Finds the layer that was converted from `input`, unless its blob has gone since.
    pub async fn find_conversion(&self, input: &str) -> Result<Option<Pin>> {
        let Some(blob) = self.catalog.conversion(input).await? else { return Ok(None) };
        let Ok(layer) = pin(&self.pins, blob) else { return Ok(None) };
        match self.locate([&layer]).await {
            Ok(()) => Ok(Some(layer)),
            Err(error) if error.is_damage() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Pins a snapshot that the catalog has, and makes its blobs readable.
    pub async fn open_snapshot(&self, snapshot: Snapshot) -> Result<Arc<Pinned>> {
        let snapshot = Pinned::new(&self.pins, snapshot)?;
        self.locate_snapshot(&snapshot).await?;
        Ok(Arc::new(snapshot))
    }

    /// Makes all of a snapshot's blobs readable. Any that another node is still uploading are copied from it, or waited
    /// for if that comes first or the copy fails.
    pub async fn locate_snapshot(&self, snapshot: &Pinned) -> Result<()> {
        let deadline = Instant::now() + UPLOAD_WITHIN;
        let mut pause = Duration::from_millis(20);
        let mut copy = None;
        loop {
            match self.locate(snapshot.pins()).await {
                Err(error) if error.is_damage() && self.catalog.is_shared() => {}
                located => return located,
            }
            let uploader = self.catalog.holder(snapshot.id).await?.filter(|(node, _)| node != self.catalog.node());
            // Nobody is uploading it any more, but somebody may have finished since the look above.
            let Some((node, is_alive)) = uploader else { return self.locate(snapshot.pins()).await };
            if !is_alive {
                return Err(not_stored(
                    snapshot,
                    &format!("is only on node {node}, which is lost; bring that node back"),
                ));
            }
            if Instant::now() > deadline {
                return Err(not_stored(snapshot, &format!("is still on its way from node {node}; try again")));
            }
            let copy = copy.get_or_insert_with(|| self.start_copy(node, snapshot).fuse());
            // Once the copy has ended it is never ready again, and this only sleeps.
            let _ = self.background.unless_closing(tokio::time::timeout(pause, copy)).await?;
            pause = (pause * 2).min(Duration::from_millis(500));
        }
    }

    fn start_copy(&self, node: String, snapshot: &Pinned) -> JoinHandle<Option<()>> {
        let copy = self.copier.clone().copy_missing(node.clone(), snapshot.pins().cloned().collect());
        self.background.spawn_until_closing(async move {
            if let Err(error) = copy.await {
                tracing::info!("waiting for the upload of a snapshot from node {node}: {error}");
            }
        })
    }

    /// Tells the block server where those blobs are that have no local file. A blob that is nowhere is damage.
    pub async fn locate<'a>(&self, pins: impl IntoIterator<Item = &'a Pin>) -> Result<()> {
        let pending: Vec<_> = pins.into_iter().filter(|pin| pin.size().is_none()).collect();
        if pending.is_empty() {
            return Ok(());
        }
        let blobs: Vec<_> = pending.iter().map(|pin| pin.id()).collect();
        let _locating = self.locating.read().await;
        let locations = if self.catalog.is_shared() {
            self.held.lock().extend(&blobs);
            let locations = self.catalog.hold(&blobs).await?;
            self.located.lock().extend(locations.clone());
            locations
        } else {
            self.catalog.locations(&blobs).await?
        };
        let mut placed = Vec::new();
        for blob in blobs {
            let location = locations.get(&blob).ok_or_else(|| Error::damaged(format!("blob {blob} is missing")))?;
            placed.push((blob, location.clone(), self.login_for(blob, location).await?));
        }
        self.server.locate(placed).await?;
        for pin in pending {
            pin.set_located(locations[&pin.id()].size());
        }
        Ok(())
    }

    /// Writes the locations and holds again that a database has lost. Without them, no snapshot of a guest that reads those
    /// blobs from the store could be started.
    pub async fn restore_locations(&self) -> Result<()> {
        const AT_ONCE: usize = 500;
        let _locating = self.locating.read().await;
        let located = Vec::from_iter(self.located.lock().clone());
        for some in located.chunks(AT_ONCE) {
            let blobs: Vec<_> = some.iter().map(|(blob, _)| *blob).collect();
            let known = self.catalog.locations(&blobs).await?;
            let lost = some.iter().filter(|(blob, _)| !known.contains_key(blob)).cloned().collect();
            self.catalog.put_locations(&lost).await?;
            self.catalog.hold(&blobs).await?;
        }
        Ok(())
    }

    /// Makes the block server forget a blob and gives up any hold on it, unless it has been pinned again.
    pub(super) async fn unlocate(&self, blob: Uuid, doomed: &Doomed) -> Result<()> {
        let _unlocating = self.locating.write().await;
        if !doomed.is_unpinned() {
            return Ok(());
        }
        self.server.forget(blob).await?;
        if self.is_held(blob) {
            self.catalog.let_go(blob).await?;
            self.held.lock().remove(&blob);
            self.located.lock().remove(&blob);
        }
        Ok(())
    }

    pub(super) fn is_held(&self, blob: Uuid) -> bool {
        self.held.lock().contains(&blob)
    }

    pub(super) async fn upload(&self, blob: Uuid) -> Result<Location> {
        self.server.upload(blob).await
    }

    /// Makes local blobs durable. Syncing all at once lets the filesystem commit them together.
    pub async fn sync(&self, blobs: impl IntoIterator<Item = Uuid>) -> io::Result<()> {
        let mut syncs = Vec::new();
        for blob in blobs {
            let local = self.local().clone();
            syncs.push(spawn_blocking(move || local.sync(blob)));
        }
        let local = self.local().clone();
        syncs.push(spawn_blocking(move || local.sync_names()));
        let failures =
            join_all(syncs).await.into_iter().filter_map(|sync| sync.map_err(io::Error::from).flatten().err());
        // A failure that may have lost data is reported before any other.
        failures.min_by_key(can_sync_again).map_or(Ok(()), Err)
    }

    /// Must follow every change to the catalog's snapshots: frees what it let go of, and has the rest stored.
    pub fn release(&self, released: Released) {
        self.note_catalog_change();
        for blob in released.blobs {
            self.pins.suspect(blob);
        }
    }

    /// Has the publisher look at the catalog again.
    pub fn note_catalog_change(&self) {
        self.catalog_changed.notify_one();
    }

    pub(super) async fn catalog_changed(&self) {
        self.catalog_changed.notified().await;
    }

    /// Has the collector look at every blob that this node keeps anything for.
    pub fn suspect_all(&self) -> Result<()> {
        let held = self.held.lock().clone();
        for blob in self.local().list()?.into_iter().chain(held) {
            self.pins.suspect(blob);
        }
        Ok(())
    }
}

const NOT_STORED: &str = "snapshot_not_stored";

fn not_stored(snapshot: &Pinned, cause: &str) -> Error {
    Error::unavailable(format!("snapshot {} {cause}", snapshot.id)).with_code(NOT_STORED)
}

/// Whether a sync failed before it began. The kernel reports lost writes only once, so after any other failure a second
/// attempt would succeed and mean nothing.
pub fn can_sync_again(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}
