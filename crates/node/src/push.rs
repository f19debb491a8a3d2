//! Publishing a snapshot's root filesystem as an overlaybd image.

use std::{io, sync::Arc};

use aenv_api::storage::Push;
use aenv_image::PushLayer;
use aenv_store::Pin;
use parking_lot::Mutex;

use crate::{Node, Result, services::Services};

impl Node {
    /// Returns the image's name, pinned by digest.
    pub async fn push(&self, name: &str, request: Push) -> Result<String> {
        let services = &self.services;
        services.registries.check(&request.image)?;
        let (build, mut snapshot) = services.find_build(name).await?;
        if build.sandbox_id.is_some() {
            snapshot = snapshot.flushed(services).await?;
        }
        let (manifest, copy) = (&snapshot.manifest, Arc::default());
        let layers =
            manifest.disk.layers.iter().map(|layer| local_file(services.clone(), layer.id, manifest.disk.size, &copy));
        let scratch = services.home.local();
        Ok(aenv_image::push(&request.image, request.credentials, layers.collect(), &manifest.defaults, &scratch)
            .await?)
    }
}

/// A layer that is not on this host is copied here, in place of the previous `copy`.
fn local_file(services: Arc<Services>, layer: uuid::Uuid, size: u64, copy: &Arc<Mutex<Option<Pin>>>) -> PushLayer {
    let copy = copy.clone();
    Box::new(move || {
        Box::pin(async move {
            let blobs = services.pins.blobs();
            if blobs.path(layer).exists() {
                return Ok(blobs.path(layer));
            }
            let id = copy.lock().insert(services.pins.reserve()).id();
            services
                .block
                .merge(vec![layer], size, id)
                .await
                .map_err(|error| io::Error::other(format!("{error:#}")))?;
            Ok(blobs.path(id))
        })
    })
}
