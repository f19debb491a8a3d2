//! Copying blobs from the node that has yet to store them.
//!
//! That is quicker than its upload, and works while the store does not. A copy is a whole, ordinary local blob, so a guest
//! never depends on another node, and the collector removes it once the store has the blob.

use std::{
    io::{self, Write},
    sync::{Arc, OnceLock},
    time::Duration,
};

use aenv_catalog::{Catalog, Report};
use aenv_store::{Headroom, LocalBlobs, Pin};
use axum::body::{Body, HttpBody};
use futures::{StreamExt, TryStreamExt, future::BoxFuture};
use tokio::{runtime::Handle, task::spawn_blocking, time::timeout};
use uuid::Uuid;

use crate::{
    background::Background,
    error::{Context, Error, Result},
    keyed_locks::KeyedLocks,
};

const COPIES_AT_ONCE: usize = 4;
/// How long the other node may be silent.
const PATIENCE: Duration = Duration::from_secs(10);

/// The other nodes of a cluster.
pub trait Peers: Send + Sync {
    /// The bytes of a blob that is on a node's own disk, with their exact number.
    fn read_blob<'a>(&'a self, node: &'a Report, blob: Uuid) -> BoxFuture<'a, io::Result<Body>>;
}

pub struct Copier {
    catalog: Catalog,
    local: LocalBlobs,
    background: Background,
    peers: OnceLock<Box<dyn Peers>>,
    /// By blob, since the children of a fork all ask for the same ones.
    copying: KeyedLocks,
}

impl Copier {
    pub fn new(catalog: Catalog, local: LocalBlobs, background: Background) -> Self {
        Self { catalog, local, background, peers: OnceLock::new(), copying: KeyedLocks::default() }
    }

    /// Only the first call counts.
    pub fn set_peers(&self, peers: Box<dyn Peers>) {
        let _ = self.peers.set(peers);
    }

    /// Copies from `node` those of the blobs that are neither here nor in the store.
    pub async fn copy_missing(self: Arc<Self>, node: String, mut blobs: Vec<Pin>) -> Result<()> {
        let stored = self.catalog.locations(&blobs.iter().map(Pin::id).collect::<Vec<_>>()).await?;
        blobs.retain(|blob| !stored.contains_key(&blob.id()));
        let member = self.catalog.members().await?.into_iter().find(|member| member.id == node);
        let report = member.ok_or_else(|| Error::unavailable("it has left the cluster"))?.report;
        let copies = futures::stream::iter(blobs).map(Ok);
        copies.try_for_each_concurrent(COPIES_AT_ONCE, |blob| self.clone().copy(&report, blob)).await
    }

    async fn copy(self: Arc<Self>, node: &Report, blob: Pin) -> Result<()> {
        let turn = self.copying.take(blob.id().to_string()).await;
        let Some(peers) = self.peers.get().filter(|_| blob.size().is_none()) else { return Ok(()) };
        let reply = timeout(PATIENCE, peers.read_blob(node, blob.id())).await.map_err(io::Error::from).flatten();
        let body = reply.context("it does not send a blob")?;
        let write = move || {
            let _turn = turn;
            self.write(&blob, body)
        };
        spawn_blocking(write).await?.context("cannot copy a blob")
    }

    fn write(&self, blob: &Pin, body: Body) -> io::Result<()> {
        let size = body.size_hint().exact().ok_or_else(|| io::Error::other("its length is unknown"))?;
        let path = self.local.path(blob.id());
        Headroom::of(path.parent().unwrap_or(&path)).claim(size)?;
        let mut pieces = body.into_data_stream();
        self.local.create(blob.id(), |mut file| {
            while let Some(piece) = Handle::current().block_on(timeout(PATIENCE, pieces.next()))? {
                // A pin has a size once its blob has been found in the store.
                if self.background.is_closing() || blob.size().is_some() {
                    return Err(io::Error::other("it is no longer needed"));
                }
                file.write_all(&piece.map_err(io::Error::other)?)?;
            }
            // A local file is preferred to the store's, so it must never have its name without its contents.
            file.sync_data()
        })
    }
}
