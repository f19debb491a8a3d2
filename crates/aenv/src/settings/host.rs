//! The settings for what the server does to its host, and shows of it to guests.

use std::path::Path;

use aenv_net::{Cidr, Endpoint, NamedEndpoint};
use aenv_node::{DiskReserve, HostTuning};
use aenv_vm::CpuTemplate;
use anyhow::{Context, Result};
use clap::Args;
use serde::Deserialize;

use super::parse_size;

#[derive(Args, Default, Deserialize)]
pub struct HostArgs {
    /// Whether the server opens the host's firewall to sandboxes and raises the kernel's limits, or only warns [default: true]
    #[arg(long, env = "AENV_PREPARE_HOST", value_name = "true|false", hide_possible_values = true)]
    prepare_host: Option<bool>,
    /// Addresses and CIDR blocks that are closed to every sandbox, as the private ones are
    #[arg(long, env = "AENV_DENY_RANGES", value_delimiter = ',', value_name = "CIDR,...")]
    deny_ranges: Option<Vec<Cidr>>,
    /// Like allow_endpoints, but open only to builds, as a package mirror should be
    #[arg(long, env = "AENV_BUILD_ENDPOINTS", value_delimiter = ',', value_name = "HOST[:PORT],...")]
    build_endpoints: Option<Vec<Endpoint>>,
    /// Like allow_endpoints, but open only to the sandboxes that ask for their names
    #[arg(long, env = "AENV_NAMED_ENDPOINTS", value_delimiter = ',', value_name = "NAME=HOST[:PORT],...")]
    named_endpoints: Option<Vec<NamedEndpoint>>,
    /// Where sandboxes' links get their addresses: a /19 or more of 10.174.0.0/16, 172.29.0.0/16, 198.19.0.0/16 or 100.110.0.0/16 [default: the first that is not routed]
    #[arg(long, env = "AENV_SANDBOX_RANGE", value_name = "CIDR")]
    sandbox_range: Option<Cidr>,
    /// The most connections that a sandbox has open to the outside; 0 is no limit [default: 16384]
    #[arg(long, env = "AENV_CONNECTION_LIMIT", value_name = "COUNT")]
    connection_limit: Option<u32>,
    /// The free disk below which starts wait, such as 50GiB or 20% [default: 5%, up to 2GiB]
    #[arg(long, env = "AENV_DISK_RESERVE", value_name = "SIZE|PERCENT%")]
    disk_reserve: Option<String>,
    /// The CPU that Firecracker shows guests: portable, host, x86-64-v3, or a file in its JSON format [default: portable]
    #[arg(long, env = "AENV_CPU_TEMPLATE", value_name = "NAME|FILE")]
    cpu_template: Option<String>,
    /// Whether Firecracker reaches disks through io_uring, so that a slow read does not hold up a guest's network [default: false]
    #[arg(long, env = "AENV_ASYNC_DISKS", value_name = "true|false", hide_possible_values = true)]
    async_disks: Option<bool>,
}

impl HostArgs {
    /// Fills what flags and variables left open from `file`, then from the defaults.
    pub fn resolve(self, file: Self, home: &Path, tuning: &mut HostTuning) -> Result<()> {
        let prepares = self.prepare_host.or(file.prepare_host).unwrap_or(true);
        tuning.changes_kernel_settings = prepares;
        let network = &mut tuning.network;
        network.opens_firewalls = prepares;
        network.denied = self.deny_ranges.or(file.deny_ranges).unwrap_or_default();
        network.build_endpoints = self.build_endpoints.or(file.build_endpoints).unwrap_or_default();
        network.named_endpoints = self.named_endpoints.or(file.named_endpoints).unwrap_or_default();
        network.link_range = self.sandbox_range.or(file.sandbox_range);
        network.connection_limit = self.connection_limit.or(file.connection_limit).unwrap_or(network.connection_limit);

        tuning.async_disks = self.async_disks.or(file.async_disks).unwrap_or(false);
        let reserve = self.disk_reserve.or(file.disk_reserve);
        tuning.disk_reserve =
            reserve.as_deref().map(disk_reserve).transpose().context("disk_reserve needs correcting")?;
        let template = match (self.cpu_template, file.cpu_template) {
            (Some(given), _) => cpu_template(&given, Path::new("")),
            (None, Some(configured)) => cpu_template(&configured, home),
            (None, None) => Ok(None),
        };
        tuning.cpu_template = template.context("cpu_template must be portable, host, x86-64-v3 or a file")?;
        Ok(())
    }
}

fn disk_reserve(text: &str) -> Result<DiskReserve> {
    let Some(number) = text.trim().strip_suffix('%') else { return Ok(DiskReserve::Bytes(parse_size(text)?)) };
    let percent = number.trim().parse().ok().filter(|percent| *percent < 100);
    percent.map(DiskReserve::Percent).with_context(|| format!("{text:?} is not a whole percentage below 100"))
}

/// None stands for the default. A file's path may be relative to `directory`.
fn cpu_template(name: &str, directory: &Path) -> Result<Option<CpuTemplate>> {
    Ok(match name {
        "portable" => None,
        "host" => Some(CpuTemplate::default()),
        "x86-64-v3" => Some(CpuTemplate::x86_64_v3()),
        path => Some(CpuTemplate::read(&directory.join(path))?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserve_is_a_size_or_a_share() {
        let reserves = ["50GiB", "20%", " 5 % ", "0"].map(|text| disk_reserve(text).unwrap().of(1000 << 30));
        assert_eq!(reserves, [50 << 30, 200 << 30, 50 << 30, 0]);
        assert!(["", "%", "100%", "-1%", "1.5%", "much"].iter().all(|text| disk_reserve(text).is_err()));
    }
}
