//! The reply to `GET /nodes`.

use serde::{Deserialize, Serialize};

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
