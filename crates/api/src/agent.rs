//! E2B's in-guest protocol: Connect RPC with the JSON codec, and a few plain HTTP routes.
//!
//! Messages follow proto3's JSON mapping. Fields marked as extensions are ours; E2B's SDKs ignore them.

pub mod connect;
pub mod filesystem;
pub mod process;

use serde::{Deserialize, Serialize};

/// Answers 204 and needs no token.
pub const HEALTH_PATH: &str = "/health";
/// `GET` downloads and `POST` uploads the file named by the query's `path`, as its `username`.
pub const FILES_PATH: &str = "/files";
/// Answers the default environment as a string map.
pub const ENVS_PATH: &str = "/envs";
/// Answers [`Metrics`].
pub const METRICS_PATH: &str = "/metrics";

/// What the guest is using. Sizes are in bytes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    /// Unix seconds.
    pub ts: u64,
    pub cpu_count: u32,
    /// Since the previous request.
    pub cpu_used_pct: f64,
    pub mem_total: u64,
    pub mem_used: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

/// A message without fields.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Empty {}
