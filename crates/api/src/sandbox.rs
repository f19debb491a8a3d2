//! Requests and replies of the sandbox routes. A null field is an absent one, as E2B's clients need.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;

use crate::{ErrorBody, network::Network};

/// The envd release whose features the agent has. SDKs gate features on it.
pub const ENVD_VERSION: &str = "0.6.4";
/// Seconds that a sandbox lives when its request names no timeout.
pub const DEFAULT_TIMEOUT: u64 = 300;
/// The most children of one fork.
pub const MAX_FORK_COUNT: u32 = 100;

/// `POST /v2/sandboxes`, answered with 201 and a [`Sandbox`].
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    pub template_id: Option<String>,
    pub timeout: Option<u64>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub env_vars: Option<BTreeMap<String, String>>,
    pub auto_pause: Option<bool>,
    pub auto_pause_memory: Option<bool>,
    pub auto_resume: Option<AutoResume>,
    /// `false` is the same as denying `0.0.0.0/0`.
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    pub allow_internet_access: Option<bool>,
    pub network: Option<Network>,
    pub paused_retention_seconds: Option<u64>,
    /// Kept so that a request for a feature we lack can be refused instead of ignored.
    #[serde(flatten)]
    pub other: BTreeMap<String, Value>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AutoResume {
    #[serde(alias = "policy", deserialize_with = "flag_or_policy")]
    pub enabled: bool,
}

/// E2B's SDK 2.14 sends `policy`, as `any` or `off`, in place of `enabled`.
fn flag_or_policy<'a, D: Deserializer<'a>>(deserializer: D) -> Result<bool, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Bool(enabled) => Ok(enabled),
        policy if policy == "any" => Ok(true),
        policy if policy == "off" => Ok(false),
        _ => Err(de::Error::custom("autoResume.enabled must be true or false")),
    }
}

/// `POST /v2/sandboxes/{id}/connect`, answered with a [`Sandbox`]: 200 if it was running, 201 if it was resumed.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Connect {
    /// Only ever extends a running sandbox's deadline.
    pub timeout: Option<u64>,
    /// `false` boots a paused sandbox from its disk.
    pub memory: Option<bool>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    /// Sent by old SDKs to `POST /sandboxes/{id}/resume`.
    pub auto_pause: Option<bool>,
}

/// `POST /sandboxes/{id}/timeout`, answered with 204.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SetTimeout {
    /// Seconds from now.
    pub timeout: u64,
}

/// `POST /sandboxes/{id}/pause`, answered with 204, or 409 if it is paused already.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Pause {
    /// `false` keeps the disk only.
    pub memory: Option<bool>,
    /// `true` answers 503, and leaves the sandbox running, if its agent does not answer.
    pub require_healthy_guest: Option<bool>,
}

/// `POST /sandboxes/{id}/refreshes`, answered with 204. It only ever extends the deadline.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Refresh {
    /// Seconds from now.
    pub duration: Option<u64>,
}

/// `PUT /sandboxes/{id}/paused-retention`, answered with 204.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PausedRetention {
    /// Null keeps the sandbox until it is deleted. It must be given.
    #[serde(deserialize_with = "Option::deserialize")]
    pub paused_retention_seconds: Option<u64>,
}

/// `POST /sandboxes/{id}/fork`, answered with 201 and a [`ForkResult`] per child.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Fork {
    pub count: Option<u32>,
    pub timeout: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ForkResult {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Sandbox>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorBody>,
}

/// `POST /sandboxes/{id}/rollback`, answered with 200 and the [`Sandbox`], now running.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Rollback {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
}

/// What a client needs to reach a sandbox.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "clientID")]
    pub client_id: String,
    pub envd_version: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// Absent from lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    /// Present if the sandbox's ports are private. Absent from lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<String>,
    /// Its ports are at `{port}-{id}.{domain}`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
}

/// An entry of `GET /v2/sandboxes`, and the reply to `GET /sandboxes/{id}`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxInfo {
    #[serde(flatten)]
    pub sandbox: Sandbox,
    pub state: State,
    #[schemars(with = "crate::Time")]
    pub started_at: Timestamp,
    #[schemars(with = "crate::Time")]
    pub end_at: Timestamp,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    pub metadata: BTreeMap<String, String>,
    pub lifecycle: Lifecycle,
    /// Null: a paused sandbox is kept until it is deleted.
    pub paused_retention_seconds: Option<u64>,
    /// When a paused sandbox will be deleted.
    #[schemars(with = "Option<crate::Time>")]
    pub expires_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// Absent from lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// What the pause saved, while it is paused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<PauseMode>,
    /// Where a paused sandbox's data is kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage: Option<crate::storage::Storage>,
    /// The node that runs it, or that paused it and still has it.
    #[serde(default, rename = "nodeID", skip_serializing_if = "Option::is_none")]
    pub node_id: Option<String>,
    /// The sandbox that it was forked from.
    #[serde(default, rename = "parentID", skip_serializing_if = "Option::is_none")]
    pub parent_id: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PauseMode {
    /// The disk and the memory.
    Full,
    Filesystem,
}

/// The SDKs fail on any other state, so a transition shows as the state it started from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Paused,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    pub auto_resume: bool,
    pub on_timeout: OnTimeout,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    Kill,
    Pause,
}

/// The query of `GET /v2/sandboxes`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ListQuery {
    /// Only IDs that start with this.
    pub prefix: Option<String>,
    /// `key=value` pairs joined by `&`, each side percent-encoded twice.
    pub metadata: Option<String>,
    /// States, joined by commas.
    pub state: Option<String>,
    pub template: Option<String>,
    #[schemars(with = "Option<crate::Time>")]
    pub started_after: Option<Timestamp>,
    /// `asc` or `desc` (the default), by start time.
    pub order: Option<String>,
    pub limit: Option<u32>,
    pub next_token: Option<String>,
}
