//! The settings for a node's host that have a default.

use aenv_vm::CpuTemplate;
use serde::{Deserialize, Serialize};

use crate::capacity::DiskReserve;

/// More may be added, so start from [`HostTuning::default`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct HostTuning {
    /// Whether the kernel's settings are changed where sandboxes need that. Otherwise that is only logged.
    pub changes_kernel_settings: bool,
    pub network: aenv_net::Options,
    /// Without one, guests are shown the host's CPU, less what would strand their snapshots for nothing.
    #[serde(skip)]
    pub cpu_template: Option<CpuTemplate>,
    #[serde(skip)]
    pub disk_reserve: Option<DiskReserve>,
    /// Whether Firecracker reaches disks through io_uring.
    #[serde(skip)]
    pub async_disks: bool,
}

impl Default for HostTuning {
    fn default() -> Self {
        Self {
            changes_kernel_settings: true,
            network: aenv_net::Options::default(),
            cpu_template: None,
            disk_reserve: None,
            async_disks: false,
        }
    }
}
