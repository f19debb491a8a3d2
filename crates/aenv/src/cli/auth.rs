//! Which server the commands talk to, and with what key.

use std::{
    env,
    io::{self, IsTerminal, Write},
    path::PathBuf,
};

use aenv_api::team::Team;
use aenv_client::Client;
use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};

use super::terminal;
use crate::output::note;

const DEFAULT_URL: &str = "http://127.0.0.1:8000";

#[derive(Args)]
pub struct Server {
    /// The server's URL [default: the one from `aenv auth`, else http://127.0.0.1:8000]
    #[arg(long, env = "AENV_URL", help_heading = "Server")]
    url: Option<String>,
    /// Its API key [default: the one from `aenv auth`, else $AENV_HOME/secrets/api-key]
    #[arg(long, env = "AENV_API_KEY", hide_env_values = true, value_name = "KEY", help_heading = "Server")]
    api_key: Option<String>,
    /// The team to act in, which only an administrator's key can choose [default: the key's own]
    #[arg(long, env = "AENV_TEAM", value_name = "NAME", help_heading = "Server")]
    team: Option<String>,
}

impl Server {
    /// What gives another `aenv` the same options.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        [("AENV_URL", &self.url), ("AENV_API_KEY", &self.api_key), ("AENV_TEAM", &self.team)]
            .into_iter()
            .filter_map(|(name, value)| Some((name, given(value)?)))
    }

    pub fn team(&self) -> Result<Option<Team>> {
        given(&self.team).map(str::parse).transpose().map_err(anyhow::Error::msg)
    }

    pub fn client(&self) -> Result<Client> {
        let client = self.client_with_key()?;
        Ok(match self.team()? {
            Some(team) => client.in_team(&team)?,
            None => client,
        })
    }

    fn client_with_key(&self) -> Result<Client> {
        let (url, key) = (given(&self.url), given(&self.api_key));
        if let (Some(url), Some(key)) = (url, key) {
            return Ok(Client::new(url, key)?);
        }
        let stored = Login::load()?;
        let url = url.or(stored.as_ref().map(|login| login.url.as_str())).unwrap_or(DEFAULT_URL);
        // A stored key goes only to the server that it was stored for.
        let stored_key = stored.as_ref().filter(|login| same_url(&login.url, url)).map(|login| login.api_key.as_str());
        Ok(match key.or(stored_key) {
            Some(key) => Client::new(url, key)?,
            None => Client::new(url, &local_key(url)?)?,
        })
    }
}

/// An empty variable counts as unset.
fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().map(str::trim).filter(|value| !value.is_empty())
}

fn same_url(first: &str, second: &str) -> bool {
    first.trim_end_matches('/') == second.trim_end_matches('/')
}

/// The key of a server on this machine.
fn local_key(url: &str) -> Result<String> {
    let advice = format!("no API key for {url}; run `aenv auth`, or set AENV_API_KEY");
    ensure!(aenv_client::is_loopback(url), advice);
    let home = env::var_os("AENV_HOME").map_or_else(|| PathBuf::from("/var/lib/aenv"), PathBuf::from);
    let key = fs_err::read_to_string(home.join("secrets/api-key"));
    Ok(key.map_err(|error| anyhow::anyhow!("{advice} ({error})"))?.trim().into())
}

/// What `aenv auth` stores.
#[derive(Serialize, Deserialize)]
struct Login {
    url: String,
    api_key: String,
}

impl Login {
    const FILE: &str = "credentials.toml";

    fn directory() -> Option<PathBuf> {
        let configured = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        Some(configured.or_else(|| Some(env::home_dir()?.join(".config")))?.join("aenv"))
    }

    fn load() -> Result<Option<Self>> {
        let Some(path) = Self::directory().map(|directory| directory.join(Self::FILE)) else { return Ok(None) };
        match fs_err::read_to_string(&path) {
            // The parser's own error would quote the key.
            Ok(text) => toml::from_str(&text)
                .map(Some)
                .map_err(|_| anyhow::anyhow!("{} is damaged; run `aenv auth` again", path.display())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    fn store(&self) -> Result<PathBuf> {
        let directory = Self::directory().context("there is no place for the key; set HOME or XDG_CONFIG_HOME")?;
        fs_err::create_dir_all(&directory)?;
        // A temporary file has mode 0600 from its first moment.
        let mut file = tempfile::NamedTempFile::new_in(&directory)?;
        file.write_all(toml::to_string(self)?.as_bytes())?;
        let path = directory.join(Self::FILE);
        file.persist(&path)?;
        Ok(path)
    }
}

#[derive(Args)]
pub struct Auth {
    /// The server's URL [default: asked for on a terminal, else http://127.0.0.1:8000]
    #[arg(long, env = "AENV_URL")]
    url: Option<String>,
    /// Its API key [default: asked for on a terminal, else a line of standard input]
    #[arg(long, env = "AENV_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
}

impl Auth {
    pub async fn run(mut self) -> Result<()> {
        let interactive = io::stdin().is_terminal();
        if interactive && given(&self.url).is_none() {
            self.url = Some(terminal::ask(&format!("Server URL [{DEFAULT_URL}]: "))?);
        }
        let url = given(&self.url).unwrap_or(DEFAULT_URL).to_owned();
        let api_key = match given(&self.api_key) {
            Some(key) => key.into(),
            None if interactive => terminal::ask_secret("API key: ")?,
            None => terminal::read_line()?,
        };
        ensure!(!api_key.is_empty(), "no API key was given; the server keeps it in $AENV_HOME/secrets/api-key");
        Client::new(&url, &api_key)?.nodes().await?;
        let login = Login { url, api_key };
        let path = login.store()?;
        note(&format!("Stored the key for {} in {}", login.url, path.display()));
        Ok(())
    }
}
