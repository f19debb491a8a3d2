//! The ways to run a guest.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// Firecracker on KVM.
    Firecracker,
    /// QEMU on KVM.
    Qemu,
    /// QEMU without KVM.
    Emulated,
}

impl Engine {
    /// Whether the hypervisor itself knows, and writes out, the pages that changed since it last saved.
    pub fn tracks_changes(self) -> bool {
        match self {
            Self::Firecracker => true,
            Self::Qemu | Self::Emulated => false,
        }
    }

    /// Whether the hypervisor opens its memory file only when it loads a snapshot, and not as it starts.
    pub fn opens_memory_at_load(self) -> bool {
        self == Self::Firecracker
    }

    /// About the bytes of private memory that its process has for a guest that was restored and has been idle since.
    pub fn resting_memory(self) -> u64 {
        match self {
            Self::Firecracker => 12 << 20,
            Self::Qemu => 24 << 20,
            // With the code that it has translated.
            Self::Emulated => 40 << 20,
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
            Self::Emulated => "emulated",
        })
    }
}
