//! What this layer asks of the block server.

use aenv_api::template::RegistryCredentials;
use aenv_block::{Client, ExportId};
use aenv_store::{LocalBlobs, Location, Pin};
use futures::future::BoxFuture;
use uuid::Uuid;

use crate::error::{Context, Result};

pub type Placed = (Uuid, Location, Option<RegistryCredentials>);

/// The block server needs root and FUSE, so tests of the publisher and the collector put something else in its place.
pub trait BlobServer: Send + Sync {
    /// Says where to read blobs that have no local file.
    fn locate(&self, blobs: Vec<Placed>) -> BoxFuture<'_, Result<()>>;
    /// Undoes [`Self::locate`].
    fn forget(&self, blob: Uuid) -> BoxFuture<'_, Result<()>>;
    /// Copies a local blob to the store.
    fn upload(&self, blob: Uuid) -> BoxFuture<'_, Result<Location>>;
}

impl BlobServer for Client {
    fn locate(&self, blobs: Vec<Placed>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { Ok(Client::locate(self, blobs).await?) })
    }

    fn forget(&self, blob: Uuid) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { Ok(Client::forget(self, vec![blob]).await?) })
    }

    fn upload(&self, blob: Uuid) -> BoxFuture<'_, Result<Location>> {
        Box::pin(async move { Ok(Client::upload(self, blob).await?) })
    }
}

/// Turns what was written to an export into `layer`. Returns that, unless nothing was written.
pub async fn seal(block: &Client, local: &LocalBlobs, export: ExportId, layer: Pin) -> Result<Option<Pin>> {
    match block.seal(export, layer.id()).await {
        // The file gets its name last, so if it is there, only the reply was lost.
        Err(_) if local.path(layer.id()).exists() => Ok(Some(layer)),
        sealed => Ok(sealed.context("cannot seal the sandbox's changes")?.then_some(layer)),
    }
}
