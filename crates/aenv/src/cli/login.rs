//! The stored URL and key of a server.

use std::{
    env,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

const FILE: &str = "credentials.toml";
/// AgentENV's command line keeps its login in the same directory.
const AGENTENV_FILE: &str = "credentials";

/// What `aenv auth` stores.
#[derive(Serialize, Deserialize)]
pub struct Login {
    pub url: String,
    pub api_key: String,
}

impl Login {
    fn directory() -> Option<PathBuf> {
        let configured = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        Some(configured.or_else(|| Some(env::home_dir()?.join(".config")))?.join("aenv"))
    }

    pub fn load() -> Result<Option<Self>> {
        Self::read(FILE, "is damaged; run `aenv auth` again")
    }

    pub fn load_from_agentenv() -> Result<Option<Self>> {
        Self::read(AGENTENV_FILE, "is not a login that aenv can read; run `aenv auth`")
    }

    fn read(name: &str, complaint: &str) -> Result<Option<Self>> {
        let Some(path) = Self::directory().map(|directory| directory.join(name)) else { return Ok(None) };
        match fs_err::read_to_string(&path) {
            // The parser's own error would quote the key.
            Ok(text) => toml::from_str(&text).map(Some).map_err(|_| anyhow!("{} {complaint}", path.display())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub fn store(&self) -> Result<PathBuf> {
        let directory = Self::directory().context("there is no place for the key; set HOME or XDG_CONFIG_HOME")?;
        fs_err::create_dir_all(&directory)?;
        // A temporary file has mode 0600 from its first moment.
        let mut file = tempfile::NamedTempFile::new_in(&directory)?;
        file.write_all(toml::to_string(self)?.as_bytes())?;
        let path = directory.join(FILE);
        file.persist(&path)?;
        Ok(path)
    }
}
