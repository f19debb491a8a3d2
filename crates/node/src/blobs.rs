//! Getting at blobs, which are on this host's disk, in the store or a registry, or both.

use std::{collections::BTreeMap, io, path::PathBuf};

use aenv_api::template::RegistryCredentials;
use aenv_store::{LocalBlobs, Location, Pin};
use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use crate::services::Services;

const LOGINS_VERSION: u64 = 1;

impl Services {
    /// Tells the block server where those blobs are that have no local file. Fails if one is nowhere.
    pub async fn locate<'a>(&self, pins: impl IntoIterator<Item = &'a Pin>) -> Result<()> {
        let pending: Vec<_> = pins.into_iter().filter(|pin| pin.size().is_none()).collect();
        if pending.is_empty() {
            return Ok(());
        }
        let (blobs, _turn) = (pending.iter().map(|pin| pin.id()).collect::<Vec<_>>(), self.locating.read().await);
        let locations = match self.catalog.is_shared() {
            true => {
                self.held.lock().extend(&blobs);
                self.catalog.hold(&blobs).await?
            }
            false => self.catalog.locations(&blobs).await?,
        };
        let located = pending.iter().map(|pin| {
            let location = locations.get(&pin.id()).with_context(|| format!("blob {} is missing", pin.id()))?;
            Ok((pin.id(), location.clone(), self.logins.find(location)))
        });
        let located = located.collect::<Result<Vec<_>>>()?;
        self.block.locate(located).await?;
        pending.iter().for_each(|pin| pin.set_located(locations[&pin.id()].size()));
        Ok(())
    }

    /// Pins a blob that may be anywhere.
    pub async fn hold(&self, blob: Uuid) -> Result<Pin> {
        let pin = self.pins.pin(blob)?;
        self.locate([&pin]).await?;
        Ok(pin)
    }

    /// Reads a small blob that is pinned and located.
    pub async fn read_blob(&self, blob: Uuid) -> Result<Vec<u8>> {
        match fs_err::read(self.pins.blobs().path(blob)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.block.read(blob).await,
            result => Ok(result?),
        }
    }
}

/// Makes local blobs durable. Syncing all at once lets the filesystem commit them together.
pub async fn sync(blobs: &LocalBlobs, ids: impl IntoIterator<Item = Uuid>) -> io::Result<()> {
    let syncs = ids.into_iter().map(Some).chain([None]).map(|id| {
        let blobs = blobs.clone();
        async move { spawn_blocking(move || id.map_or_else(|| blobs.sync_names(), |id| blobs.sync(id))).await? }
    });
    // A failure that may have lost data is reported before any other.
    join_all(syncs).await.into_iter().filter_map(io::Result::err).min_by_key(is_passing).map_or(Ok(()), Err)
}

/// Whether a sync failed before it began, so that it can be tried again.
pub fn is_passing(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// The logins for the repositories whose layers are read in place. They stay on this host, out of the store.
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

    fn find(&self, location: &Location) -> Option<RegistryCredentials> {
        let Location::Registry { repository, .. } = location else { return None };
        self.by_repository.lock().get(repository).cloned()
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
