//! Logins for registries.

use std::{collections::BTreeMap, io, path::PathBuf};

use aenv_api::{team::Team, template::RegistryCredentials};
use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

const LOGINS_VERSION: u64 = 1;

/// The logins that clients gave for repositories whose layers are read in place. They stay on this host, out of the store.
///
/// Each team has its own, under its [key](Team::cache_key) for the repository.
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

    pub fn remember(&self, team: &Team, repository: &str, login: RegistryCredentials) -> io::Result<()> {
        let mut logins = self.by_repository.lock();
        logins.insert(team.cache_key(repository), login);
        let file = serde_json::json!({"version": LOGINS_VERSION, "logins": *logins});
        aenv_store::replace_file(&self.path, file.to_string(), aenv_store::Outlast::Host)
    }

    pub fn is_empty(&self) -> bool {
        self.by_repository.lock().is_empty()
    }

    pub fn find(&self, team: &Team, repository: &str) -> Option<RegistryCredentials> {
        self.by_repository.lock().get(&team.cache_key(repository)).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_team_gets_only_its_own_login_for_a_repository() {
        let home = tempfile::tempdir().unwrap();
        let open = || Logins::open(home.path().join("logins")).unwrap();
        let teams = ["default", "a", "b"].map(|name| name.parse::<Team>().unwrap());
        for team in &teams[..2] {
            let login = serde_json::from_value(serde_json::json!({"username": team, "password": ""})).unwrap();
            open().remember(team, "a.test/x", login).unwrap();
        }
        let users = teams.map(|team| open().find(&team, "a.test/x").map(|login| login.username).unwrap_or_default());
        assert_eq!(users, ["default", "a", ""]);
    }

    #[test]
    fn the_first_format_of_logins_opens_and_a_newer_one_is_refused() {
        let logins =
            Logins::parse(br#"{"version":1,"logins":{"a.test/x":{"username":"me","password":"pw"}}}"#).unwrap();
        assert_eq!(serde_json::json!(logins["a.test/x"])["password"], "pw");
        assert!(Logins::parse(br#"{"version":2}"#).err().unwrap().to_string().contains("newer"));
    }
}
