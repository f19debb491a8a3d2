//! Publishing a snapshot's root filesystem as an overlaybd image.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use aenv_api::{storage::Push, team::Team};
use aenv_image::{AllowedRegistries, PushLayer};
use aenv_store::Pin;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{
    blobs::Blobs,
    capacity::Admission,
    error::{Error, Result},
    interrupt::Interrupt,
    run::{Flushed, Runner},
};

pub struct Pusher {
    registries: AllowedRegistries,
    client: aenv_registry::Client,
    blobs: Arc<Blobs>,
    block: Arc<aenv_block::Client>,
    runner: Arc<Runner>,
    admission: Arc<Admission>,
    scratch: PathBuf,
}

impl Pusher {
    pub fn new(
        registries: AllowedRegistries,
        client: aenv_registry::Client,
        blobs: Arc<Blobs>,
        block: Arc<aenv_block::Client>,
        runner: Arc<Runner>,
        admission: Arc<Admission>,
        scratch: PathBuf,
    ) -> Self {
        Self { registries, client, blobs, block, runner, admission, scratch }
    }

    /// Returns the build's ID, and the image's name, pinned by digest.
    pub async fn push(&self, team: &Team, name: &str, request: Push) -> Result<(Uuid, String)> {
        self.registries.check(&request.image)?;
        let (build, mut snapshot) = self.blobs.require_build(team, name).await?;
        let extension = snapshot.manifest.extension();
        if extension.is_project() {
            let advice = "build a service with `aenv build`, and push that template";
            return Err(Error::invalid(format!("'{name}' is a Compose project, which is not one image; {advice}")));
        }
        // A template's disk was synced before it was saved, but a sandbox's latest writes may be only in its memory.
        if build.sandbox_id.is_some() && self.runner.can_restore_memory(&snapshot) {
            let ticket = self.admission.admit_for(team, Duration::ZERO).await?;
            snapshot = match self.runner.flush(snapshot, &Interrupt::default(), &ticket).await? {
                Flushed::Whole(whole) => whole,
                Flushed::Impossible(cause) => {
                    return Err(cause.context("the snapshot's guest cannot write out its files"));
                }
            };
        }
        let manifest = &snapshot.manifest;
        let copy = Arc::default();
        let layers =
            manifest.disk.layers.iter().map(|layer| self.local_file(layer.id, manifest.disk.size, &copy)).collect();
        let Push { image, credentials, .. } = request;
        let mut config = extension.image_config.unwrap_or_default();
        config.set_defaults(&manifest.process_defaults());
        let pushed = aenv_image::push_configured(&self.client, &image, credentials, layers, &config, &self.scratch);
        Ok((build.snapshot.id, pushed.await?))
    }

    /// A layer that is not on this host is copied here, in place of the previous `copy`.
    fn local_file(&self, layer: Uuid, size: u64, copy: &Arc<Mutex<Option<Pin>>>) -> PushLayer {
        let blobs = self.blobs.clone();
        let block = self.block.clone();
        let copy = copy.clone();
        Box::new(move || {
            Box::pin(async move {
                if blobs.is_local(layer) {
                    return Ok(blobs.local().path(layer));
                }
                let id = copy.lock().insert(blobs.pins().reserve()).id();
                block.merge(vec![layer], size, id).await.map_err(|error| io::Error::other(Error::from(error)))?;
                Ok(blobs.local().path(id))
            })
        })
    }
}
