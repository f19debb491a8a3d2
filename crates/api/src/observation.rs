//! What the server tells of a sandbox: its use of resources, its log, and why it ended.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An entry of `GET /sandboxes/{id}/metrics`. Sizes are in bytes.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Metric {
    #[schemars(with = "crate::Time")]
    pub timestamp: Timestamp,
    pub timestamp_unix: i64,
    pub cpu_count: u32,
    /// Of all its CPUs together.
    pub cpu_used_pct: f64,
    pub mem_used: u64,
    pub mem_total: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

/// An entry of `GET /v2/sandboxes/{id}/logs`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct LogEntry {
    #[schemars(with = "crate::Time")]
    pub timestamp: Timestamp,
    pub level: Level,
    pub message: String,
    /// `source` is `lifecycle`, `command`, `network`, `memory`, `usage`, `console`, `stdout` or `stderr`. An entry about
    /// a service also has its name, as `service`.
    pub fields: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

/// An entry of `GET /sandboxes-ended`, which is paged like the sandbox list, the latest first.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EndedSandbox {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    pub template: String,
    #[schemars(with = "crate::Time")]
    pub started_at: Timestamp,
    #[schemars(with = "crate::Time")]
    pub end_at: Timestamp,
    pub metadata: BTreeMap<String, String>,
    /// One of [`Ending`]'s.
    pub code: String,
    pub cause: String,
    pub can_be_restored: bool,
}

/// Why a sandbox ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Timeout,
    Deleted,
    /// It stayed paused for longer than its retention.
    Expired,
    OutOfMemory,
    GuestPanic,
    /// The guest rebooted or powered off.
    GuestShutdown,
    HypervisorEnded,
    /// Its node was lost, or came back without it.
    NodeLost,
    StartFailed,
    /// It could not go on after an operation failed.
    Failed,
}

impl Ending {
    const CODES: [(Self, &str); 10] = [
        (Self::Timeout, "sandbox_timeout"),
        (Self::Deleted, "sandbox_deleted"),
        (Self::Expired, "sandbox_expired"),
        (Self::OutOfMemory, "sandbox_out_of_memory"),
        (Self::GuestPanic, "sandbox_guest_panic"),
        (Self::GuestShutdown, "sandbox_guest_shutdown"),
        (Self::HypervisorEnded, "sandbox_hypervisor_ended"),
        (Self::NodeLost, "sandbox_node_lost"),
        (Self::StartFailed, "sandbox_start_failed"),
        (Self::Failed, "sandbox_failed"),
    ];

    /// The `error_code` of replies about the sandbox. Clients match on these, so they never change.
    pub fn code(self) -> &'static str {
        Self::CODES.iter().find(|(ending, _)| *ending == self).map_or("", |(_, code)| code)
    }

    pub fn from_code(code: &str) -> Option<Self> {
        Self::CODES.iter().find(|(_, known)| *known == code).map(|(ending, _)| *ending)
    }

    /// Whether a client or a limit that it chose ended the sandbox.
    pub fn is_intended(self) -> bool {
        matches!(self, Self::Timeout | Self::Deleted | Self::Expired)
    }
}
