//! Which server the commands talk to, and with what key.

use std::{
    env,
    io::{self, IsTerminal},
    path::PathBuf,
};

use aenv_api::team::Team;
use aenv_client::Client;
use anyhow::{Result, ensure};
use clap::Args;

use super::{login::Login, terminal};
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
    /// For when there is no command line to parse.
    pub fn from_environment() -> Self {
        let read = |name| env::var(name).ok();
        Self { url: read("AENV_URL"), api_key: read("AENV_API_KEY"), team: read("AENV_TEAM") }
    }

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
        let no_key = match key.or(stored_key).map_or_else(|| local_key(url), |key| Ok(key.to_owned())) {
            Ok(key) => return Ok(Client::new(url, &key)?),
            Err(error) => error,
        };
        // AgentENV's login comes last, so that one left from earlier cannot redirect a setup that works without it.
        let fallback = if stored.is_none() { Login::load_from_agentenv()? } else { None };
        let login = fallback.filter(|login| given(&self.url).is_none_or(|url| same_url(&login.url, url)));
        let login = login.ok_or(no_key)?;
        Ok(Client::new(&login.url, &login.api_key)?)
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

#[derive(Args)]
pub struct Auth {
    /// The server's URL [default: asked for on a terminal, else http://127.0.0.1:8000]
    #[arg(long, env = "AENV_URL")]
    url: Option<String>,
    /// Its API key [default: asked for on a terminal, else a line of standard input, after any line with the URL]
    #[arg(long, env = "AENV_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
}

impl Auth {
    pub async fn run(mut self) -> Result<()> {
        let interactive = io::stdin().is_terminal();
        if interactive && given(&self.url).is_none() {
            self.url = Some(terminal::ask(&format!("Server URL [{DEFAULT_URL}]: "))?);
        }
        let api_key = match given(&self.api_key) {
            Some(key) => key.into(),
            None if interactive => terminal::ask_secret("API key: ")?,
            None => self.read_piped_answers()?,
        };
        let url = given(&self.url).unwrap_or(DEFAULT_URL).to_owned();
        ensure!(!api_key.is_empty(), "no API key was given; the server keeps it in $AENV_HOME/secrets/api-key");
        Client::new(&url, &api_key)?.nodes().await?;
        let login = Login { url, api_key };
        let path = login.store()?;
        note(&format!("Stored the key for {} in {}", login.url, path.display()));
        Ok(())
    }

    /// Returns the key. A script may answer both of the terminal's questions, with the URL or an empty line first.
    fn read_piped_answers(&mut self) -> Result<String> {
        let first = terminal::read_line()?;
        if first.contains("://") {
            let agrees = given(&self.url).is_none_or(|url| same_url(url, &first));
            ensure!(agrees, "standard input names another server than --url or AENV_URL does; name only one");
            self.url = Some(first);
        } else if !first.is_empty() {
            return Ok(first);
        }
        terminal::read_line()
    }
}
