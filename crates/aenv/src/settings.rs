//! A server's settings. Each is a flag, an `AENV_*` variable and a key of `config.toml`, in that precedence.

use std::{io, net::SocketAddr, path::PathBuf};

use aenv_block::Transport;
use aenv_net::Endpoint;
use anyhow::{Context, Result, bail, ensure};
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
    /// Wildcard domain that leads here, with any port; sandboxes' ports are at PORT-ID.DOMAIN [default: the client's E2B_DOMAIN]
    #[arg(long, env = "AENV_DOMAIN", value_name = "DOMAIN")]
    domain: Option<String>,
    /// Serve HTTPS instead of HTTP, with this PEM certificate chain
    #[arg(long, env = "AENV_TLS_CERTIFICATE", value_name = "FILE")]
    tls_certificate: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, env = "AENV_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Addresses, CIDR blocks or names that every sandbox may reach, even private ones and with no internet
    #[arg(long, env = "AENV_ALLOW_ENDPOINTS", value_delimiter = ',', value_name = "HOST[:PORT],...")]
    allow_endpoints: Option<Vec<Endpoint>>,
    /// The key of a new sandbox's metadata that, if present, names an image to start from
    #[arg(long, env = "AENV_IMAGE_METADATA_KEY", value_name = "KEY")]
    image_metadata_key: Option<String>,
    /// Where snapshots are kept: a directory, or s3://BUCKET/PREFIX [default: store/ in the home]
    #[arg(long, env = "AENV_STORE", value_name = "LOCATION")]
    store: Option<String>,
    /// Bound on cache/ in the home, such as 20GiB [default: a quarter of the free disk]
    #[arg(long, env = "AENV_CACHE_SIZE", value_name = "SIZE")]
    cache_size: Option<String>,
    /// How guests' disks are served [default: auto, which is ublk where it works]
    #[arg(long, env = "AENV_DISK_TRANSPORT", value_parser = ["auto", "ublk", "fuse"])]
    disk_transport: Option<String>,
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
    /// Template builds that run at once [default: half the CPUs, and at least 2]
    #[arg(long, env = "AENV_BUILD_CONCURRENCY", value_name = "COUNT")]
    build_concurrency: Option<std::num::NonZeroU16>,
    /// How long a template build may run [default: 3600]
    #[arg(long, env = "AENV_BUILD_TIMEOUT", value_name = "SECONDS")]
    build_timeout: Option<std::num::NonZeroU32>,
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
    pub domain: Option<String>,
    /// The certificate and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub allow_endpoints: Vec<Endpoint>,
    pub image_metadata_key: Option<String>,
    /// A URL, or an absolute path.
    pub store: String,
    pub cache_size: Option<u64>,
    pub disk_transport: Transport,
    pub hypervisor: HypervisorChoice,
    pub firecracker: Option<PathBuf>,
    pub kernel: Option<PathBuf>,
    pub pool_size: usize,
    pub build_limits: aenv_node::BuildLimits,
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
                bail!("{error}; run this command as root, for example with sudo")
            }
            Err(error) => return Err(error.into()),
        };
        let path_setting = |given: Option<PathBuf>, configured: Option<PathBuf>| match given {
            Some(path) => std::path::absolute(path).map(Some),
            None => Ok(configured.map(|path| home.join(path))),
        };
        let certificate = path_setting(self.tls_certificate, file.tls_certificate)?;
        let tls = match (certificate, path_setting(self.tls_key, file.tls_key)?) {
            (Some(_), None) | (None, Some(_)) => bail!("tls_certificate and tls_key go together; set both or neither"),
            (certificate, key) => certificate.zip(key),
        };
        let domain = self.domain.or(file.domain);
        if let Some(domain) = &domain {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-:".contains(&byte);
            let is_valid = domain.bytes().all(is_plain) && domain.starts_with(char::is_alphanumeric);
            ensure!(is_valid, "domain is {domain:?}; give a name with no scheme or wildcard, such as example.com:8000");
        }
        let store = match (self.store, file.store) {
            (Some(url), _) | (None, Some(url)) if url.contains("://") => url,
            (given, configured) => {
                let directory = path_setting(given.map(PathBuf::from), configured.map(PathBuf::from))?;
                directory.unwrap_or(home.join("store")).to_str().context("the store's path must be UTF-8")?.to_owned()
            }
        };
        let transport = self.disk_transport.or(file.disk_transport).map(toml::Value::String);
        let disk_transport =
            transport.map(Transport::deserialize).transpose().context("disk_transport needs correcting")?;
        Ok(Settings {
            store,
            cache_size: self.cache_size.or(file.cache_size).as_deref().map(parse_size).transpose()?,
            disk_transport: disk_transport.unwrap_or_default(),
            image_metadata_key: self.image_metadata_key.or(file.image_metadata_key),
            domain,
            tls,
            allow_endpoints: self.allow_endpoints.or(file.allow_endpoints).unwrap_or_default(),
            listen: self.listen.or(file.listen).unwrap_or(SocketAddr::from(([127, 0, 0, 1], 8000))),
            api_key: self.api_key.or(file.api_key),
            hypervisor: self.hypervisor.or(file.hypervisor).unwrap_or_default(),
            firecracker: path_setting(self.firecracker, file.firecracker)?,
            kernel: path_setting(self.kernel, file.kernel)?,
            pool_size: self.pool_size.or(file.pool_size).unwrap_or(2),
            build_limits: aenv_node::BuildLimits::new(
                self.build_concurrency.or(file.build_concurrency),
                self.build_timeout.or(file.build_timeout),
            ),
            home,
        })
    }
}

/// Bytes, or a whole number with a unit.
fn parse_size(text: &str) -> Result<u64> {
    let (number, unit) = text.trim().split_at(text.trim().bytes().take_while(u8::is_ascii_digit).count());
    let unit = unit.trim().to_ascii_uppercase();
    let power =
        ["K", "M", "G", "T"].iter().zip(1..).find_map(|(prefix, power)| Some((unit.strip_prefix(prefix)?, power)));
    let scale = match power {
        None if matches!(unit.as_str(), "" | "B") => Some(1),
        Some(("" | "I" | "IB", power)) => Some(1024_u64.pow(power)),
        Some(("B", power)) => Some(1000_u64.pow(power)),
        _ => None,
    };
    let size = scale.and_then(|scale| number.parse::<u64>().ok()?.checked_mul(scale));
    size.with_context(|| format!("{text:?} is not a size; write a whole number with a unit, such as 512MiB or 20GiB"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        let sizes = ["4096", "20GiB", "20 gib", "2Gi", "512M", "1GB"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [4096, 20 << 30, 20 << 30, 2 << 30, 512 << 20, 1_000_000_000]);
        assert!(["", "GiB", "1.5GiB", "-1", "3 pages", "99999999999TiB"].iter().all(|text| parse_size(text).is_err()));
    }
}
