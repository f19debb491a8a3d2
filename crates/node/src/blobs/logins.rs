//! Logins for registries.

use std::{collections::BTreeMap, io, path::PathBuf};

use aenv_api::template::RegistryCredentials;
use aenv_store::Location;
use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use uuid::Uuid;

const LOGINS_VERSION: u64 = 1;

/// The logins that clients gave for repositories whose layers are read in place. They stay on this host, out of the store.
///
/// The default team's are kept by repository, and other teams' by the ID of each layer's blob.
pub struct Logins {
    path: PathBuf,
    by_repository: Mutex<BTreeMap<String, RegistryCredentials>>,
}

impl Logins {
    pub fn open(path: PathBuf) -> Result<Self> {
        let by_repository = match fs_err::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => BTreeMap::new(),
            json => Self::parse(&json?).with_context(|| format!("cannot use {}", path.display()))?,
        };
        Ok(Self { path, by_repository: Mutex::new(by_repository) })
    }

    fn parse(json: &[u8]) -> Result<BTreeMap<String, RegistryCredentials>> {
        let mut file: serde_json::Value = serde_json::from_slice(json).context("it is damaged; delete it")?;
        ensure!(file["version"].as_u64() <= Some(LOGINS_VERSION), "a newer aenv wrote it; upgrade aenv");
        let logins = file.get_mut("logins").map(serde_json::Value::take).unwrap_or_default();
        serde_json::from_value(logins).context("it is damaged; delete it")
    }

    pub fn remember(&self, repository: &str, login: RegistryCredentials) -> io::Result<()> {
        let mut logins = self.by_repository.lock();
        logins.insert(repository.to_owned(), login);
        let file = serde_json::json!({"version": LOGINS_VERSION, "logins": *logins});
        aenv_store::replace_file(&self.path, file.to_string(), aenv_store::Outlast::Host)
    }

    pub fn find(&self, blob: Uuid, location: &Location) -> Option<RegistryCredentials> {
        let Location::Registry { repository, .. } = location else { return None };
        let logins = self.by_repository.lock();
        logins.get(&blob.to_string()).or(logins.get(repository)).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_format_of_logins_opens_and_a_newer_one_is_refused() {
        let logins =
            Logins::parse(br#"{"version":1,"logins":{"a.test/x":{"username":"me","password":"pw"}}}"#).unwrap();
        assert_eq!(serde_json::json!(logins["a.test/x"])["password"], "pw");
        assert!(Logins::parse(br#"{"version":2}"#).err().unwrap().to_string().contains("newer"));
    }
}
