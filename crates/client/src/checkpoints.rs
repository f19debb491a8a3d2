//! Checkpoints. Saving or restoring one can take any time.

use aenv_api::checkpoint::{Checkpoint, NewCheckpoint, RestoreCheckpoint, RestoredSandbox};

use crate::{
    Client, Result,
    api::PageQuery,
    endpoint::{decode, send},
};

impl Client {
    pub async fn create_checkpoint(&self, request: &NewCheckpoint) -> Result<Checkpoint> {
        self.long(&["checkpoints"], request).await
    }

    /// Each sandbox succeeds or fails by itself.
    pub async fn restore_checkpoint(&self, name: &str, request: &RestoreCheckpoint) -> Result<Vec<RestoredSandbox>> {
        self.long(&["checkpoints", name, "restore"], request).await
    }

    pub async fn checkpoint(&self, name: &str) -> Result<Checkpoint> {
        decode(send(self.read(&["checkpoints", name])?).await?).await
    }

    /// The newest first.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.pages(&["checkpoints"], PageQuery::default(), |query| &mut query.next_token).await
    }

    pub async fn delete_checkpoint(&self, name: &str) -> Result<()> {
        self.delete(&["checkpoints", name]).await
    }
}
