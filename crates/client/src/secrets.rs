//! Secrets. Each `name` may also be an ID.

use aenv_api::secret::{NewSecret, Secret, SecretUpdate};

use crate::{
    Client, Result,
    api::PageQuery,
    endpoint::{decode, send},
};

impl Client {
    pub async fn create_secret(&self, request: &NewSecret) -> Result<Secret> {
        decode(self.post(&["secrets"], request).await?).await
    }

    pub async fn update_secret(&self, name: &str, request: &SecretUpdate) -> Result<Secret> {
        decode(self.post(&["secrets", name], request).await?).await
    }

    pub async fn secret(&self, name: &str) -> Result<Secret> {
        decode(send(self.read(&["secrets", name])?).await?).await
    }

    pub async fn secrets(&self) -> Result<Vec<Secret>> {
        self.pages(&["secrets"], PageQuery::default(), |query| &mut query.next_token).await
    }

    pub async fn delete_secret(&self, name: &str) -> Result<()> {
        self.delete(&["secrets", name]).await
    }
}
