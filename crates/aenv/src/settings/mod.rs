//! A server's settings. Each is a flag, an `AENV_*` variable and a key of `config.toml`, in that precedence.

mod cluster;
mod extension;
mod host;
mod registries;

use std::{io, net::SocketAddr, path::PathBuf, time::Duration};

use aenv_block::Transport;
use aenv_net::Endpoint;
use aenv_node::{Limits, Tuning};
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use serde::Deserialize;

use self::{
    cluster::{ClusterArgs, ClusterSettings},
    extension::ExtensionArgs,
    host::HostArgs,
    registries::{RegistryArgs, RegistrySettings},
};
use crate::logging::{LogFilter, LogFormat};

/// The settings as given, before defaults apply.
#[derive(Args, Default, Deserialize)]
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
    /// At least 32 random characters that secrets are encrypted with, the same on every node [default: a single server generates secrets/secrets-key]
    #[arg(long, env = "AENV_SECRETS_KEY", hide_env_values = true, value_name = "KEY")]
    secrets_key: Option<String>,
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
    #[command(flatten)]
    #[serde(skip)]
    registries: RegistryArgs,
    /// How the log on standard error is written [default: text]
    #[arg(long, env = "AENV_LOG_FORMAT")]
    log_format: Option<LogFormat>,
    /// What is logged: error, warn, info, debug or trace, and any MODULE=LEVEL, as in warn,aenv_node=debug [default: info]
    #[arg(long, env = "AENV_LOG_LEVEL", value_name = "FILTER")]
    log_level: Option<String>,
    /// Where to send OpenTelemetry traces, over HTTP, such as http://collector:4318/v1/traces
    #[arg(long, env = "AENV_OTLP_ENDPOINT", value_name = "URL")]
    otlp_endpoint: Option<String>,
    /// The key of a new sandbox's metadata that, if present, names an image to start from
    #[arg(long, env = "AENV_IMAGE_METADATA_KEY", value_name = "KEY")]
    image_metadata_key: Option<String>,
    /// Whether a sandbox runs its image's ENTRYPOINT and CMD when its request does not say [default: false]
    #[arg(long, env = "AENV_RUN_ENTRYPOINT", value_name = "true|false", hide_possible_values = true)]
    run_entrypoint: Option<bool>,
    /// What becomes of a sandbox at its deadline when its request has no `autoPause` [default: delete]
    #[arg(long, env = "AENV_ON_TIMEOUT")]
    on_timeout: Option<OnTimeout>,
    #[command(flatten)]
    #[serde(skip)]
    extension: ExtensionArgs,
    /// Where snapshots are kept: a directory, or s3://BUCKET/PREFIX [default: store/ in the home]
    #[arg(long, env = "AENV_STORE", value_name = "LOCATION")]
    store: Option<String>,
    #[command(flatten)]
    #[serde(skip)]
    cluster: ClusterArgs,
    #[command(flatten)]
    #[serde(skip)]
    host: HostArgs,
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
    /// The fewest machines kept ready of each kind that is in use; 0 turns the pools off [default: 2]
    #[arg(long, env = "AENV_POOL_SIZE", value_name = "COUNT")]
    pool_size: Option<usize>,
    /// The most machines kept ready of one kind, after a burst of starts [default: 64]
    #[arg(long, env = "AENV_POOL_LIMIT", value_name = "COUNT")]
    pool_limit: Option<usize>,
    /// How many starts earn a template or an image saved memory of its own; with 0 it gets that at once [default: 64]
    #[arg(long, env = "AENV_WARM_AFTER", value_name = "COUNT")]
    warm_after: Option<u32>,
    /// Host memory that the node may use in all, such as 64GiB [default: the host's, or its cgroup's]
    #[arg(long, env = "AENV_MEMORY_LIMIT", value_name = "SIZE")]
    memory_limit: Option<String>,
    /// Whether idle and growing sandboxes are made to give memory back [default: true]
    #[arg(long, env = "AENV_RECLAIM", value_name = "true|false", hide_possible_values = true)]
    reclaim: Option<bool>,
    /// The use of one CPU below which a sandbox is idle [default: 10]
    #[arg(long, env = "AENV_IDLE_CPU", value_name = "PERCENT")]
    idle_cpu: Option<std::num::NonZeroU8>,
    /// How long a sandbox is idle before it is shrunk, while memory is plentiful [default: 60]
    #[arg(long, env = "AENV_IDLE_AFTER", value_name = "SECONDS")]
    idle_after: Option<u32>,
    /// How long a start waits for room before it is refused with 429 [default: 30]
    #[arg(long, env = "AENV_QUEUE_TIMEOUT", value_name = "SECONDS")]
    queue_timeout: Option<u32>,
    /// How long a sandbox's agent may be silent before it counts as unresponsive [default: 120]
    #[arg(long, env = "AENV_AGENT_TIMEOUT", value_name = "SECONDS")]
    agent_timeout: Option<std::num::NonZeroU32>,
    /// The most that each disk of a sandbox moves in a second [default: 2GiB]
    #[arg(long, env = "AENV_DISK_RATE", value_name = "SIZE")]
    disk_rate: Option<String>,
    /// The most that a sandbox sends outside in a second, and receives from there [default: 512MiB]
    #[arg(long, env = "AENV_NETWORK_RATE", value_name = "SIZE")]
    network_rate: Option<String>,
    /// How long an ended sandbox's cause and record are kept, and one that failed can be restored [default: 1]
    #[arg(long, env = "AENV_ENDED_RETENTION", value_name = "DAYS")]
    ended_retention: Option<std::num::NonZeroU16>,
    /// How long a snapshot without a name is kept after it was taken or last started [default: for good]
    #[arg(long, env = "AENV_SNAPSHOT_RETENTION", value_name = "DAYS")]
    snapshot_retention: Option<std::num::NonZeroU16>,
    /// How long usage and the audit log are kept [default: 90]
    #[arg(long, env = "AENV_HISTORY_RETENTION", value_name = "DAYS")]
    history_retention: Option<std::num::NonZeroU16>,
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

#[derive(Clone, Copy, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum OnTimeout {
    Delete,
    Pause,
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
    pub registries: RegistrySettings,
    pub log_format: LogFormat,
    pub log_filter: LogFilter,
    pub otlp_endpoint: Option<String>,
    pub image_metadata_key: Option<String>,
    /// A URL, or an absolute path.
    pub store: String,
    pub cluster: ClusterSettings,
    pub cache_size: Option<u64>,
    pub disk_transport: Transport,
    pub hypervisor: HypervisorChoice,
    pub firecracker: Option<PathBuf>,
    pub kernel: Option<PathBuf>,
    pub pool_size: usize,
    pub limits: Limits,
    pub tuning: Tuning,
    pub build_limits: aenv_node::BuildLimits,
}

impl SettingsArgs {
    fn parse(text: &str) -> Result<Self> {
        let flags = Self::augment_args(clap::Command::new(""));
        let keys = || flags.get_arguments().map(|flag| flag.get_id().as_str()).filter(|key| *key != "home");
        if let Some(unknown) = text.parse::<toml::Table>()?.keys().find(|given| !keys().any(|key| key == *given)) {
            let plain = unknown.to_lowercase().replace('-', "_");
            let likeness = |key: &str| strsim::jaro_winkler(plain.trim_start_matches("aenv_"), key);
            let nearest = keys().max_by(|one, other| likeness(one).total_cmp(&likeness(other))).unwrap_or_default();
            bail!("{unknown:?} is not a setting; the nearest is `{nearest}`, and `aenv serve --help` lists them all");
        }
        // Each group reads the text itself, since `serde(flatten)` would lose the line of a wrong value.
        Ok(Self {
            registries: toml::from_str(text)?,
            cluster: toml::from_str(text)?,
            host: toml::from_str(text)?,
            extension: toml::from_str(text)?,
            ..toml::from_str(text)?
        })
    }

    /// Fills what flags and variables left open from the home's `config.toml`, then from the defaults.
    pub fn resolve(self) -> Result<Settings> {
        let home = std::path::absolute(&self.home).context("AENV_HOME must name a directory")?;
        let path = home.join("config.toml");
        let file: Self = match fs_err::read_to_string(&path) {
            Ok(text) => Self::parse(&text).with_context(|| format!("{} needs correcting", path.display()))?,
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
        let usual = Limits::default();
        let size = |name: &str, text: Option<String>, least_mib: u64| {
            let size =
                text.as_deref().map(parse_size).transpose().with_context(|| format!("{name} needs correcting"))?;
            let is_sane = size.is_none_or(|size| (least_mib << 20..1 << 48).contains(&size));
            ensure!(is_sane, "{name} must be from {least_mib}MiB to 255TiB; write it with its unit");
            Ok(size)
        };
        let seconds = |given: Option<u32>, usual| given.map_or(usual, |seconds| Duration::from_secs(seconds.into()));
        let limits = Limits {
            memory: size("memory_limit", self.memory_limit.or(file.memory_limit), 256)?,
            reclaim: self.reclaim.or(file.reclaim).unwrap_or(usual.reclaim),
            idle_load: self
                .idle_cpu
                .or(file.idle_cpu)
                .map_or(usual.idle_load, |percent| f64::from(percent.get()) / 100.0),
            idle_after: seconds(self.idle_after.or(file.idle_after), usual.idle_after),
            queue_timeout: seconds(self.queue_timeout.or(file.queue_timeout), usual.queue_timeout),
            disk_rate: size("disk_rate", self.disk_rate.or(file.disk_rate), 1)?.unwrap_or(usual.disk_rate),
            network_rate: size("network_rate", self.network_rate.or(file.network_rate), 1)?
                .unwrap_or(usual.network_rate),
        };
        let mut tuning = Tuning::default();
        tuning.agent_timeout = seconds(self.agent_timeout.or(file.agent_timeout).map(u32::from), tuning.agent_timeout);
        tuning.pool_limit = self.pool_limit.or(file.pool_limit).unwrap_or(tuning.pool_limit);
        tuning.warm_after = self.warm_after.or(file.warm_after).unwrap_or(tuning.warm_after);
        tuning.run_entrypoint = self.run_entrypoint.or(file.run_entrypoint).unwrap_or(tuning.run_entrypoint);
        tuning.pauses_on_timeout = self.on_timeout.or(file.on_timeout) == Some(OnTimeout::Pause);
        tuning.custom_extension = self.extension.resolve(file.extension)?;
        let days = |days: std::num::NonZeroU16| Duration::from_secs(u64::from(days.get()) * 24 * 3600);
        tuning.ended_retention = self.ended_retention.or(file.ended_retention).map_or(tuning.ended_retention, days);
        tuning.snapshot_retention = self.snapshot_retention.or(file.snapshot_retention).map(days);
        tuning.history_retention =
            self.history_retention.or(file.history_retention).map_or(tuning.history_retention, days);
        let secrets_key = self.secrets_key.or(file.secrets_key).map(|key| key.parse()).transpose();
        tuning.secrets_key = secrets_key.map_err(anyhow::Error::msg).context("secrets_key needs correcting")?;
        let cluster = self.cluster.resolve(file.cluster, &mut tuning.cluster)?;
        let registries = self.registries.resolve(file.registries, &home, &mut tuning.registries)?;
        self.host.resolve(file.host, &home, &mut tuning.host)?;
        let otlp_endpoint = self.otlp_endpoint.or(file.otlp_endpoint);
        let is_url = |url: &String| url.starts_with("http://") || url.starts_with("https://");
        ensure!(otlp_endpoint.iter().all(is_url), "otlp_endpoint must be a URL like http://collector:4318/v1/traces");
        let log_filter = self.log_level.or(file.log_level).unwrap_or_default().parse();
        Ok(Settings {
            log_filter: log_filter.context("log_level needs correcting")?,
            registries,
            log_format: self.log_format.or(file.log_format).unwrap_or_default(),
            otlp_endpoint,
            cluster,
            limits,
            tuning,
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
pub fn parse_size(text: &str) -> Result<u64> {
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
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = "pool_size = 3\nallow_registries = [\"a.test\"]\n";
        for text in [clean.to_owned(), format!("\u{feff}{}", clean.replace('\n', " \t\r\n")), clean.replace(' ', "\t ")]
        {
            let file = SettingsArgs::parse(&text).unwrap();
            assert_eq!((file.pool_size, file.registries.allow_registries), (Some(3), Some(vec!["a.test".to_owned()])));
        }
    }

    #[test]
    fn an_unknown_key_is_named_with_the_nearest() {
        for (given, nearest) in [("cache-size", "cache_size"), ("AENV_STORE", "store"), ("memory_limt", "memory_limit")]
        {
            let error = SettingsArgs::parse(&format!("{given} = 1")).err().unwrap().to_string();
            assert!(error.contains(&format!("{given:?} is not a setting; the nearest is `{nearest}`")), "{error}");
        }
    }

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        let sizes = ["4096", "20GiB", "20 gib", "2Gi", "512M", "1GB"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [4096, 20 << 30, 20 << 30, 2 << 30, 512 << 20, 1_000_000_000]);
        assert!(["", "GiB", "1.5GiB", "-1", "3 pages", "99999999999TiB"].iter().all(|text| parse_size(text).is_err()));
    }
}
