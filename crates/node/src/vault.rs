//! The key that secrets are encrypted with. It is never in the catalog or the store.

use std::{fmt, io, path::PathBuf, str::FromStr};

use aenv_catalog::Vault;
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;

use crate::error::{Error, Result};

const SHORTEST_KEY: usize = 32;

/// The setting `secrets_key`.
#[derive(Clone)]
pub struct SecretsKey([u8; 32]);

impl FromStr for SecretsKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            key if key.len() >= SHORTEST_KEY => Ok(Self(Sha256::digest(key).into())),
            _ => Err(format!("it needs at least {SHORTEST_KEY} random characters, as `openssl rand -hex 32` gives")),
        }
    }
}

impl fmt::Debug for SecretsKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("SecretsKey")
    }
}

/// Finds the key when it is first needed, so that a server which has no secrets needs none.
pub struct Keyring {
    given: Option<SecretsKey>,
    file: PathBuf,
    is_in_cluster: bool,
    vault: OnceCell<Vault>,
}

impl Keyring {
    pub fn new(given: Option<SecretsKey>, file: PathBuf, is_in_cluster: bool) -> Self {
        Self { given, file, is_in_cluster, vault: OnceCell::new() }
    }

    pub async fn vault(&self) -> Result<Vault> {
        self.vault.get_or_try_init(async || Ok(Vault::new(&self.key()?.0))).await.cloned()
    }

    fn key(&self) -> Result<SecretsKey> {
        if let Some(given) = &self.given {
            return Ok(given.clone());
        }
        let text = match fs_err::read_to_string(&self.file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.generate()?,
            text => text?,
        };
        text.parse().map_err(|cause| Error::internal(format!("{} is damaged: {cause}", self.file.display())))
    }

    fn generate(&self) -> Result<String> {
        if self.is_in_cluster {
            let message = "this cluster has no key for secrets; give every node the same `secrets_key`";
            return Err(Error::invalid(message).with_code("no_secrets_key"));
        }
        let text = aenv_api::id::access_token();
        aenv_store::replace_file(&self.file, &text, aenv_store::Outlast::Host)?;
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[tokio::test]
    async fn a_single_server_makes_a_key_that_a_cluster_can_be_given() {
        let home = tempfile::tempdir().unwrap();
        let file = home.path().join("secrets-key");
        let refusal = Keyring::new(None, file.clone(), true).vault().await.err().unwrap();
        assert_eq!(refusal.code, Some("no_secrets_key"));

        let made = Keyring::new(None, file.clone(), false).vault().await.unwrap();
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
        let given = format!("{}\n", std::fs::read_to_string(&file).unwrap()).parse().ok();
        let in_cluster = Keyring::new(given, home.path().join("absent"), true).vault().await.unwrap();
        assert_eq!(in_cluster.id(), made.id());
    }
}
