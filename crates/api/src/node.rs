//! What a node tells of itself.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a node reports to its cluster.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInfo {
    pub id: String,
    /// Its host's, unless it was given one.
    pub name: String,
    /// Where gateways reach it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    pub status: NodeStatus,
    pub version: String,
    /// `firecracker`, `qemu` or `emulated`.
    pub hypervisor: String,
    pub running_sandboxes: usize,
    pub running_builds: usize,
    /// Snapshots that the store is yet to have from it.
    pub unstored_snapshots: usize,
    /// Machines that wait in the pools.
    pub pooled_machines: usize,
    /// Refills, merges and clean-ups under way.
    pub background_jobs: usize,
    /// The memory that it may use.
    pub limit_bytes: u64,
    /// The part of that which new sandboxes could take now.
    pub available_bytes: u64,
    /// The sum of the running sandboxes' sizes.
    pub configured_bytes: u64,
}

/// An entry of `GET /nodes`: a node's report, and the fields that E2B's and AgentENV's clients expect. Those that only the
/// node knows are zero or empty while it does not answer.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeDetail {
    #[serde(flatten)]
    pub info: NodeInfo,
    /// Stands for the catalog, so all nodes of a cluster have the same.
    #[serde(rename = "clusterID")]
    pub cluster_id: String,
    /// Changes whenever its server starts.
    #[serde(rename = "serviceInstanceID")]
    pub service_instance_id: String,
    /// Empty, since a build does not record it.
    pub commit: String,
    pub machine_info: MachineInfo,
    /// The same as `runningSandboxes`.
    pub sandbox_count: u64,
    /// Creates that are under way.
    pub sandbox_starting_count: u64,
    /// The paused sandboxes that it still holds.
    pub sandbox_paused_count: u64,
    /// Since its server started.
    pub create_successes: u64,
    pub create_fails: u64,
    pub metrics: NodeMetrics,
    /// The builds that it has made or started lately. Only `GET /nodes/{id}` has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached_builds: Option<Vec<uuid::Uuid>>,
}

impl From<NodeInfo> for NodeDetail {
    fn from(info: NodeInfo) -> Self {
        Self { sandbox_count: info.running_sandboxes as u64, info, ..Self::default() }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct MachineInfo {
    pub cpu_family: String,
    pub cpu_model: String,
    pub cpu_model_name: String,
    pub cpu_architecture: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeMetrics {
    /// The sum of the running sandboxes' CPUs.
    #[serde(rename = "allocatedCPU")]
    pub allocated_cpu: u64,
    pub allocated_memory_bytes: u64,
    #[serde(rename = "pausedAllocatedCPU")]
    pub paused_allocated_cpu: u64,
    pub paused_allocated_memory_bytes: u64,
    /// The host's.
    pub cpu_count: u32,
    /// Of all the host's CPUs together, since the node was last asked.
    pub cpu_percent: u32,
    /// What cannot be evicted.
    pub memory_used_bytes: u64,
    /// The memory that the node may use.
    pub memory_total_bytes: u64,
    /// The one that holds the home.
    pub disks: Vec<DiskMetrics>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct DiskMetrics {
    pub mount_point: String,
    pub device: String,
    pub filesystem_type: String,
    pub used_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeStatus {
    #[default]
    Ready,
    /// It takes no new work, and is handing over what it has.
    Draining,
    /// It has nothing left that would be lost with it.
    Drained,
    /// Its lease has expired.
    Lost,
    /// A status of a newer release.
    #[serde(other)]
    Unknown,
}

/// The reply to `GET /usage`: what the nodes and their running sandboxes take of the hosts.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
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
    /// `ample`, `tight`, `short` or `critical`. In a cluster, that of the node with the most room.
    pub pressure: String,
    pub queued_starts: usize,
    pub disk_free_bytes: u64,
    /// The one with the most private memory first.
    pub sandboxes: Vec<SandboxUsage>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    Busy,
    Idle,
    /// Its CPUs are stopped until the node has room for it.
    Parked,
}
