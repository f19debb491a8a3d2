//! Several disks shown as parts of one file, so that a guest needs one device for all of them.
//!
//! The file is a blank, read-only export, the *frame*. Each disk is an export of its own, which is sealed and given new
//! layers like any other. Whatever lies between the disks reads as zeros, and cannot be written.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use crate::ExportId;

#[derive(Clone, Serialize, Deserialize)]
pub struct Windows {
    /// The distance from the start of one disk to that of the next.
    pub stride: NonZeroU64,
    pub disks: Vec<ExportId>,
}

impl Windows {
    /// The disk in whose window an offset of the frame lies, and the offset from that disk's start.
    pub fn find(&self, offset: u64) -> Option<(ExportId, u64)> {
        let disk = self.disks.get(usize::try_from(offset / self.stride).ok()?)?;
        Some((*disk, offset % self.stride))
    }
}
