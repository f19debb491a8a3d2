//! The settings of the lifecycle hooks.

use std::{num::NonZeroU32, time::Duration};

use aenv_node::CustomExtension;
use anyhow::{Context, Result};
use clap::Args;
use serde::Deserialize;

#[derive(Args, Default, Deserialize)]
pub struct ExtensionArgs {
    /// An HTTP service that is called as each sandbox starts and stops
    #[arg(long, env = "AENV_CUSTOM_EXTENSION_URL", hide_env_values = true, value_name = "URL")]
    custom_extension_url: Option<String>,
    /// How long each call to that service may take [default: 5000]
    #[arg(long, env = "AENV_CUSTOM_EXTENSION_TIMEOUT_MS", value_name = "MILLISECONDS")]
    custom_extension_timeout_ms: Option<NonZeroU32>,
}

impl ExtensionArgs {
    pub fn resolve(self, file: Self) -> Result<Option<CustomExtension>> {
        let milliseconds =
            self.custom_extension_timeout_ms.or(file.custom_extension_timeout_ms).map_or(5000, u32::from);
        let timeout = Duration::from_millis(milliseconds.into());
        let url = self.custom_extension_url.or(file.custom_extension_url).filter(|url| !url.is_empty());
        url.map(|url| CustomExtension::new(&url, timeout)).transpose().context("custom_extension_url needs correcting")
    }
}
