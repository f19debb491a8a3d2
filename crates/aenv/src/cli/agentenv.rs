//! `AENV_DEFAULTS=agentenv`, which gives a script written for AgentENV the defaults that it expects.

use std::env;

use anyhow::{Result, bail};

/// Whose defaults apply where the two command lines differ. A flag always wins over them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Defaults {
    Aenv,
    AgentEnv,
}

impl Defaults {
    pub fn chosen() -> Result<Self> {
        match env::var_os("AENV_DEFAULTS").unwrap_or_default().to_string_lossy().trim().to_lowercase().as_str() {
            "" | "aenv" => Ok(Self::Aenv),
            "agentenv" => Ok(Self::AgentEnv),
            other => bail!("AENV_DEFAULTS is {other:?}; set it to agentenv or aenv, or unset it"),
        }
    }
}
