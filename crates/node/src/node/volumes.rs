//! What clients can do with volumes.

use aenv_api::volume::NewVolume;
use aenv_catalog::{Volume, VolumeRecord};
use axum::body::Body;
use http::Response;

use super::parts::Node;
use crate::{
    error::{Error, ErrorKind, Result},
    rollout::require_rollout,
    sandbox::Request,
    volume::{self, VolumeCall, check_request, has_writer, no_volume},
};

impl Node {
    pub async fn create_volume(&self, request: NewVolume) -> Result<Volume> {
        check_request(&request)?;
        self.check_storage().await?;
        require_rollout(self.catalog()).await?;
        let node = self.clone();
        let create = async move { node.0.volumes.create(node.catalog(), request).await };
        self.0.base.background.detach(Box::pin(create)).await
    }

    /// Takes its name or its ID, as the other calls here do.
    pub async fn delete_volume(&self, name: &str) -> Result<()> {
        let volume = self.find_volume(name).await?;
        self.0.spare_guests.dismiss(&volume.id);
        let volumes = self.0.volumes.clone();
        self.0.base.background.spawn(async move { volumes.delete(&volume).await }).await?
    }

    /// Gives up those of a volume's changes that the store lacks, as when the node that has them is lost.
    pub async fn revert_volume(&self, name: &str) -> Result<()> {
        let volume = self.find_volume(name).await?;
        let volumes = self.0.volumes.clone();
        self.0.base.background.spawn(async move { volumes.revert(&volume).await }).await?
    }

    /// Saves what a running sandbox has written to a volume so far. Any other volume is saved already.
    pub async fn save_volume(&self, name: &str) -> Result<()> {
        let volume = self.find_volume(name).await?;
        match self.catalog().volume_writer(&volume.id).await? {
            Some(writer) if !writer.is_paused => self.save_volumes_of(&writer.sandbox_id).await,
            _ => Ok(()),
        }
    }

    /// Returns the reply of a guest, which is not to be trusted. A change is saved by then.
    pub async fn call_volume(&self, volume: VolumeRecord, call: VolumeCall) -> Result<Response<Body>> {
        let node = self.of(&volume.team);
        self.0.base.background.detach(Box::pin(async move { node.pass_to_guest(&volume, call).await })).await
    }

    async fn pass_to_guest(&self, volume: &VolumeRecord, call: VolumeCall) -> Result<Response<Body>> {
        let is_change = call.is_change();
        // A team that is over its quota may still make room.
        if is_change && call.method != http::Method::DELETE {
            self.check_storage().await?;
        }
        let writer = match self.catalog().volume_writer(&volume.id).await? {
            Some(writer) if !writer.is_paused => writer,
            Some(writer) if is_change => {
                let advice = "that sandbox is paused, so resume or delete it first";
                return Err(has_writer(&volume.name, &writer.sandbox_id).advise(advice));
            }
            _ => return self.0.spare_guests.call(volume, call).await,
        };
        let entrance = self.entrance_if_running(&writer.sandbox_id).await.map_err(unless_stopped)?;
        let link = entrance.ok_or_else(writer_stopped)?.link;
        let response = volume::send(&link, &writer.mount_id, call, ()).await?;
        if is_change {
            self.save_volumes_of(&writer.sandbox_id).await?;
            // The guest that was saved may have taken the place of the one that was changed.
            if link.cut().is_cancelled() {
                return Err(writer_stopped());
            }
        }
        Ok(response)
    }

    async fn save_volumes_of(&self, sandbox: &str) -> Result<()> {
        let answer = self.ask(sandbox, Request::SaveVolumes).await.map_err(unless_stopped)?;
        if answer.has_guest { Ok(()) } else { Err(writer_stopped()) }
    }

    async fn find_volume(&self, name: &str) -> Result<VolumeRecord> {
        Ok(self.catalog().volume(name).await?.ok_or_else(|| no_volume(name))?.record)
    }
}

fn writer_stopped() -> Error {
    Error::unavailable("the sandbox that writes the volume stopped meanwhile, so a change may not be saved; try again")
}

/// A sandbox's 404 would be taken to mean that the volume or the path is missing.
fn unless_stopped(error: Error) -> Error {
    if error.kind == ErrorKind::NotFound { writer_stopped() } else { error }
}
