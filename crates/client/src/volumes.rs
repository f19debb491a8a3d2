//! Volumes. Each call takes a volume's name or its ID.

use aenv_api::{
    sandbox::SandboxInfo,
    storage::StorageStatus,
    volume::{ARCHIVE, NewVolume, Volume, WithMounts},
};
use reqwest::{Body, Method, header::CONTENT_TYPE};
use serde_json::Value;

use crate::{
    Client, Error, Result,
    endpoint::{decode, send},
};

impl Client {
    /// Like [`Self::get`], with the sandbox's volumes.
    pub async fn get_with_mounts(&self, id: &str) -> Result<WithMounts<SandboxInfo>> {
        decode(send(self.read(&["sandboxes", id])?).await?).await
    }

    /// Converting an image can take any time.
    pub async fn create_volume(&self, request: &NewVolume) -> Result<Volume> {
        self.long(&["volumes"], request).await
    }

    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        decode(send(self.read(&["volumes"])?).await?).await
    }

    pub async fn volume(&self, name: &str) -> Result<Volume> {
        decode(send(self.read(&["volumes", name])?).await?).await
    }

    pub async fn delete_volume(&self, name: &str) -> Result<()> {
        self.delete(&["volumes", name]).await
    }

    /// Saves what a running sandbox has written to it so far.
    pub async fn save_volume(&self, name: &str) -> Result<Volume> {
        decode(self.post(&["volumes", name, "save"], &()).await?).await
    }

    /// Like [`Self::wait_until_stored`].
    pub async fn wait_until_volume_is_stored(&self, name: &str, delayed: impl FnMut(String)) -> Result<StorageStatus> {
        self.wait_for_storage(["volumes", name, "storage"], delayed).await
    }

    /// Gives up the changes that the store lacks.
    pub async fn revert_volume(&self, name: &str) -> Result<Volume> {
        decode(self.post(&["volumes", name, "revert"], &()).await?).await
    }

    /// Merges a plain or gzip tar into a directory of the volume. The files become root's.
    pub async fn put_volume_archive(&self, volume: &Volume, directory: &str, tar: impl Into<Body>) -> Result<()> {
        let token = volume.token.as_ref();
        let token = token.ok_or_else(|| Error::Argument("the volume has no token; use a key that may write".into()))?;
        let path = ["volumecontent", &volume.volume_id, ARCHIVE];
        let request = self.endpoint.without_headers().request(Method::PUT, &path)?.query(&[("path", directory)]);
        let response = request.bearer_auth(token).header(CONTENT_TYPE, "application/x-tar").body(tar).send().await?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        // The `code` of this route's errors is a text, so they would be taken for an agent's.
        let failure: Value = decode(response).await.unwrap_or_default();
        let message =
            failure["message"].as_str().map_or_else(|| format!("the server answered {status}"), str::to_owned);
        Err(Error::Status { status: status.as_u16(), message })
    }
}
