//! The contract between a capture and an engine's way of saving memory.
//!
//! Whatever fails, no change to the memory may be lost: each changed page is in a layer that the saver has returned, or
//! is saved again by the next capture. Only a page that the guest holds free may be left out, since the guest changes it
//! again before it has any use for its content.

use std::os::fd::RawFd;

use aenv_api::control::PageRecords;
use aenv_store::Pin;
use futures::future::BoxFuture;

use crate::{error::Result, machine::Machine, phases::Phases};

/// What becomes of the guest once it is captured.
#[derive(Clone, Copy, PartialEq)]
pub enum Then {
    Continue,
    /// It stays frozen, for the caller to drop or to thaw.
    Stop,
}

/// The names of the layers that one capture may add to the memory.
pub struct MemoryLayers {
    /// For what is saved while the guest is frozen.
    pub frozen: Pin,
    /// For what is saved afterwards. It lies above the other.
    pub deferred: Pin,
}

/// The parts fail separately, since a layer that was made must join the chain whatever else went wrong.
pub struct Saved {
    pub devices: Result<Vec<u8>>,
    pub frozen: Result<Option<Pin>>,
    /// Makes the deferred layer. The guest may go on before this runs.
    pub deferred: Option<BoxFuture<'static, Result<Pin>>>,
}

pub trait MemorySaver: Send + Sync {
    /// Saves a paused guest's devices, and the pages that changed since its last save. It runs `seal_disks` as soon as
    /// the hypervisor has no more to write to them, or else fails.
    fn save<'a>(
        &'a mut self,
        machine: &'a mut Machine,
        layers: MemoryLayers,
        then: Then,
        seal_disks: BoxFuture<'a, ()>,
        phases: &'a Phases,
    ) -> BoxFuture<'a, Saved>;

    /// Says how to tell which pages the guest holds free. Without this, all count as in use.
    fn set_page_records(&mut self, records: Option<PageRecords>);

    /// Says that a new hypervisor has taken over, to which all of the memory is unchanged.
    fn restart(&mut self);

    /// Lets go of the layers that it has made, since a merged one has taken their place.
    fn close_layers(&self) -> BoxFuture<'_, Result<()>>;
}

/// Lets the disk work on a layer while the copying into it goes on.
pub fn start_writing_back(descriptor: RawFd) {
    // SAFETY: the call touches no memory, and changes nothing in the file that the descriptor names.
    unsafe { libc::sync_file_range(descriptor, 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
