//! The settings for reaching registries.

use std::{
    num::NonZeroU16,
    path::{Path, PathBuf},
    time::Duration,
};

use aenv_node::RegistryTuning;
use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Deserialize;

#[derive(Args, Default, Deserialize)]
pub struct RegistryArgs {
    /// The only registries, or paths in them, that clients may name, such as docker.io/library [default: all]
    #[arg(long, env = "AENV_ALLOW_REGISTRIES", value_delimiter = ',', value_name = "HOST[/PATH],...")]
    pub(super) allow_registries: Option<Vec<String>>,
    /// Where an image's name without a registry is sought, in this order [default: docker.io]
    #[arg(long, env = "AENV_SEARCH_REGISTRIES", value_delimiter = ',', value_name = "HOST[/PATH],...")]
    search_registries: Option<Vec<String>>,
    /// Registries, or paths in them, whose images are read in place through their overlaybd referrers [default: none]
    #[arg(long, env = "AENV_OVERLAYBD_REFERRERS", value_delimiter = ',', value_name = "HOST[/PATH],...")]
    overlaybd_referrers: Option<Vec<String>>,
    /// A registry that is asked before Docker Hub
    #[arg(long, env = "AENV_REGISTRY_MIRROR", value_name = "HOST[:PORT][/PATH]")]
    registry_mirror: Option<String>,
    /// Registries that are asked before others, in this order, such as ghcr.io=cache.example/ghcr
    #[arg(long, env = "AENV_REGISTRY_MIRRORS", value_delimiter = ',', value_name = "REGISTRY=HOST[:PORT][/PATH],...")]
    registry_mirrors: Option<Vec<String>>,
    /// Registries and mirrors that speak plain HTTP [default: those on loopback]
    #[arg(long, env = "AENV_INSECURE_REGISTRIES", value_delimiter = ',', value_name = "HOST[:PORT],...")]
    insecure_registries: Option<Vec<String>>,
    /// CA certificates to trust beside those in /etc/docker/certs.d: *.crt for all registries, HOST[:PORT]/*.crt for one
    #[arg(long, env = "AENV_REGISTRY_CERTS", value_name = "DIR")]
    registry_certs: Option<PathBuf>,
    /// How long a start relies on what a registry last said of a tag; 0 asks each time [default: 60]
    #[arg(long, env = "AENV_TAG_CHECK_INTERVAL", value_name = "SECONDS")]
    tag_check_interval: Option<u32>,
    /// How long an image that was started by name, or built on, is kept after its last use [default: 21]
    #[arg(long, env = "AENV_IMAGE_RETENTION", value_name = "DAYS")]
    image_retention: Option<NonZeroU16>,
    /// How long a start waits for its image before it answers that the conversion goes on [default: to the end]
    #[arg(long, env = "AENV_IMAGE_WAIT", value_name = "SECONDS")]
    image_wait: Option<NonZeroU16>,
    /// The most images of lists that are pulled from one registry at once, by all nodes together [default: 8]
    #[arg(long, env = "AENV_PULL_CONCURRENCY", value_name = "COUNT")]
    pull_concurrency: Option<NonZeroU16>,
}

#[derive(Clone)]
pub struct RegistrySettings {
    pub allowed: Vec<String>,
    /// Is asked before Docker Hub.
    pub mirror: Option<String>,
}

impl RegistryArgs {
    /// Fills what flags and variables left open from `file`, then from the defaults.
    pub fn resolve(self, file: Self, home: &Path, tuning: &mut RegistryTuning) -> Result<RegistrySettings> {
        let mirror = self.registry_mirror.or(file.registry_mirror);
        ensure!(
            mirror.iter().all(|mirror| format!("docker.io={mirror}").parse::<aenv_image::Mirror>().is_ok()),
            "registry_mirror must be a host with no scheme, such as mirror.example:5000; if it speaks plain HTTP, add \
             it to insecure_registries"
        );
        for mirror in entries(self.registry_mirrors.or(file.registry_mirrors)) {
            tuning.mirrors.push(mirror.parse().context("registry_mirrors needs correcting")?);
        }
        for prefix in entries(self.search_registries.or(file.search_registries)) {
            tuning.search.push(prefix.parse().context("search_registries needs correcting")?);
        }
        for prefix in entries(self.overlaybd_referrers.or(file.overlaybd_referrers)) {
            tuning.overlaybd_referrers.push(prefix.parse().context("overlaybd_referrers needs correcting")?);
        }
        for host in entries(self.insecure_registries.or(file.insecure_registries)) {
            ensure!(
                aenv_image::is_registry(&host),
                "insecure_registries has {host:?}; write a host as it stands in an image's name, such as cache.example:5000"
            );
            tuning.insecure.push(host);
        }

        // The block server reads the directory too, and has another working directory.
        let certificates = match self.registry_certs {
            Some(given) => Some(std::path::absolute(given).context("registry_certs must name a directory")?),
            None => file.registry_certs.map(|written| home.join(written)),
        };
        if let Some(directory) = &certificates {
            let advice = "give the directory that holds the .crt files";
            ensure!(
                directory.is_dir(),
                "registry_certs names {}, which is no directory; {advice}",
                directory.display()
            );
        }
        tuning.certificates = certificates;

        if let Some(seconds) = self.tag_check_interval.or(file.tag_check_interval) {
            tuning.tag_check_interval = Duration::from_secs(seconds.into());
        }
        if let Some(days) = self.image_retention.or(file.image_retention) {
            tuning.image_retention = Duration::from_secs(u64::from(days.get()) * 24 * 3600);
        }
        if let Some(count) = self.pull_concurrency.or(file.pull_concurrency) {
            tuning.pull_concurrency = count.get().into();
        }
        tuning.image_wait =
            self.image_wait.or(file.image_wait).map(|seconds| Duration::from_secs(seconds.get().into()));
        Ok(RegistrySettings { allowed: self.allow_registries.or(file.allow_registries).unwrap_or_default(), mirror })
    }
}

/// A variable that is set but empty gives one empty entry.
fn entries(list: Option<Vec<String>>) -> impl Iterator<Item = String> {
    list.into_iter().flatten().map(|entry| entry.trim().to_owned()).filter(|entry| !entry.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(file: &str) -> Result<RegistryTuning> {
        let mut tuning = RegistryTuning::default();
        RegistryArgs::default().resolve(toml::from_str(file)?, Path::new("/"), &mut tuning).map(|_| tuning)
    }

    #[test]
    fn entries_are_trimmed_and_wrong_ones_are_named() {
        let tuning = resolve("insecure_registries = [' a.test:5000 ', '']\nimage_retention = 2").unwrap();
        assert_eq!(tuning.insecure, ["a.test:5000"]);
        assert_eq!(tuning.image_retention, Duration::from_secs(172_800));
        for (key, value) in [
            ("insecure_registries", "['http://a.test']"),
            ("insecure_registries", "['10.0.0.0/8']"),
            ("registry_mirrors", "['a.test']"),
            ("search_registries", "['docker.io', 'team']"),
            ("overlaybd_referrers", "['https://a.test/']"),
            ("registry_mirror", "'http://a.test'"),
            ("registry_certs", "'no/such/directory'"),
            ("image_retention", "0"),
        ] {
            let error = resolve(&format!("{key} = {value}")).unwrap_err().to_string();
            assert!(error.contains(key), "{error}");
        }
    }
}
