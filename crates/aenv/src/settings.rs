//! A server's settings. Each is a flag, an `AENV_*` variable and a key of `config.toml`, in that precedence.

use std::{io, net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use serde::Deserialize;

/// The settings as given, before defaults apply.
#[derive(Args, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SettingsArgs {
    /// Directory that holds all state
    #[arg(long, env = "AENV_HOME", default_value = "/var/lib/aenv", value_name = "DIR")]
    #[serde(skip)]
    home: PathBuf,
    /// Address for the API and sandbox traffic [default: 127.0.0.1:8000]
    #[arg(long, env = "AENV_LISTEN", value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
    /// Key that clients must present [default: generated into secrets/api-key]
    #[arg(long, env = "AENV_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// What runs the guests [default: auto]
    #[arg(long, env = "AENV_HYPERVISOR")]
    hypervisor: Option<HypervisorChoice>,
    /// Firecracker binary [default: the one from `aenv setup`]
    #[arg(long, env = "AENV_FIRECRACKER", value_name = "FILE")]
    firecracker: Option<PathBuf>,
    /// Guest kernel, an uncompressed ELF file [default: the one from `aenv setup`]
    #[arg(long, env = "AENV_KERNEL", value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Machines kept ready for each recently used template; 0 turns the pools off [default: 2]
    #[arg(long, env = "AENV_POOL_SIZE", value_name = "COUNT")]
    pool_size: Option<usize>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HypervisorChoice {
    /// Firecracker where KVM is usable, else emulation
    #[default]
    Auto,
    /// Firecracker on KVM
    Firecracker,
    /// QEMU on KVM
    Qemu,
    /// QEMU without KVM
    Emulated,
}

#[derive(Clone)]
pub struct Settings {
    /// An absolute path.
    pub home: PathBuf,
    pub listen: SocketAddr,
    pub api_key: Option<String>,
    pub hypervisor: HypervisorChoice,
    pub firecracker: Option<PathBuf>,
    pub kernel: Option<PathBuf>,
    pub pool_size: usize,
}

impl SettingsArgs {
    /// Fills what flags and variables left open from the home's `config.toml`, then from the defaults.
    pub fn resolve(self) -> Result<Settings> {
        let home = std::path::absolute(&self.home).context("AENV_HOME must name a directory")?;
        let path = home.join("config.toml");
        let file: Self = match fs_err::read_to_string(&path) {
            Ok(text) => toml::from_str(&text).with_context(|| format!("{} needs correcting", path.display()))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::default(),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                anyhow::bail!("{error}; run this command as root, for example with sudo")
            }
            Err(error) => return Err(error.into()),
        };
        let path_setting = |given: Option<PathBuf>, configured: Option<PathBuf>| match given {
            Some(path) => std::path::absolute(path).map(Some),
            None => Ok(configured.map(|path| home.join(path))),
        };
        Ok(Settings {
            listen: self.listen.or(file.listen).unwrap_or(SocketAddr::from(([127, 0, 0, 1], 8000))),
            api_key: self.api_key.or(file.api_key),
            hypervisor: self.hypervisor.or(file.hypervisor).unwrap_or_default(),
            firecracker: path_setting(self.firecracker, file.firecracker)?,
            kernel: path_setting(self.kernel, file.kernel)?,
            pool_size: self.pool_size.or(file.pool_size).unwrap_or(2),
            home,
        })
    }
}
