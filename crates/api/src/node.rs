//! What a node tells of itself.

use serde::{Deserialize, Serialize};

/// An entry of `GET /nodes`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeInfo {
    pub version: String,
    /// `firecracker`, `qemu` or `emulated`.
    pub hypervisor: String,
    pub running_sandboxes: usize,
    /// Machines that wait in the pools.
    pub pooled_machines: usize,
    /// Refills, merges and clean-ups under way.
    pub background_jobs: usize,
}

/// The reply to `GET /usage`: what the node and its running sandboxes take of the host.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeUsage {
    pub limit_bytes: u64,
    /// What is left of the limit, counting page cache as free.
    pub room_bytes: u64,
    /// The part of the room that is kept for the sandboxes that run already.
    pub reserve_bytes: u64,
    /// The sum of the running sandboxes' sizes.
    pub configured_bytes: u64,
    /// That sum over the limit.
    pub overcommit: f64,
    /// `ample`, `tight`, `short` or `critical`.
    pub pressure: String,
    pub queued_starts: usize,
    pub disk_free_bytes: u64,
    /// The one with the most private memory first.
    pub sandboxes: Vec<SandboxUsage>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxUsage {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    pub template: String,
    pub activity: Activity,
    pub cpu_count: u32,
    /// How many of the host's CPUs it kept busy in the last second.
    pub cpu_load: f64,
    pub configured_bytes: u64,
    /// Its alone, and not evictable. This includes its hypervisor's own.
    pub private_bytes: u64,
    /// Mapped from files, and evictable.
    pub shared_bytes: u64,
    /// The private memory, and its part of each shared page.
    pub proportional_bytes: u64,
    /// What it has been asked to leave unused.
    pub balloon_bytes: u64,
    /// Since it last started or resumed under this server.
    pub shrinks: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    Busy,
    Idle,
    /// Its CPUs are stopped until the node has room for it.
    Parked,
}
