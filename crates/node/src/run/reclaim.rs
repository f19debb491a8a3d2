//! Making a run take less of its host's memory: a balloon, parking, and shrinking.
//!
//! A shrink is a capture that is not put in the catalog, and then a new hypervisor on the same disks and network slot.
//! The run's record names that snapshot before the old process is killed, so the guest outlives a crash in between.

use std::sync::Arc;

use rustix::fs::{Advice, fadvise};

use super::{
    capture::Contents,
    guest::{Frozen, Run},
    memory::Then,
    record::Activity,
};
use crate::{blobs::Pinned, error::Result, phases::Phases};

impl Run {
    pub async fn set_balloon(&mut self, mib: u32) -> Result<()> {
        if self.withheld.balloon_mib() != mib {
            self.machine.set_balloon(self.origin.shape(), mib).await?;
            self.withheld.note_balloon(mib);
        }
        Ok(())
    }

    /// Stops the guest's CPUs. Traffic for it waits in the host's sockets.
    pub async fn park(&mut self) -> Result<()> {
        self.machine.pause().await?;
        self.withheld.note_parked();
        Ok(())
    }

    /// Starts the guest's CPUs, if it is parked.
    pub async fn unpark(&mut self) -> Result<()> {
        if self.withheld.is_parked() { self.resume_cpus().await } else { Ok(()) }
    }

    /// The first half of a shrink. It leaves the guest frozen, and able to go on as it was.
    pub async fn save_for_shrink(&mut self) -> Result<Arc<Pinned>> {
        self.prepare_capture(Contents::Everything).await?;
        // Traffic and health checks take the whole shrink for a time of parking, which a thaw ends.
        self.withheld.note_parked();
        self.frozen = Frozen::Cpus;
        Ok(Arc::new(self.capture_unsynced(Contents::Everything, Then::Stop, &Phases::start()).await?))
    }

    /// Goes on from `snapshot` in a new hypervisor, which has all of the guest's memory as clean pages of a file. The
    /// host's sockets into the guest stay. After a failure there may be no guest.
    pub async fn reload(&mut self, snapshot: Arc<Pinned>) -> Result<()> {
        self.origin = snapshot.clone();
        self.write_record(Activity::Reloading)?;
        self.factory.machines.reload(&mut self.machine, &snapshot).await?;
        self.layers.restart();
        self.write_record(Activity::None)?;
        self.prefetch_at_next_request();
        self.thaw().await
    }

    /// Until a client comes back, the guest's working set would only take up the memory that the shrink has freed.
    fn prefetch_at_next_request(&self) {
        let machines = self.factory.machines.clone();
        let memory = self.machine.exports().memory;
        // The link may outlast the run, and must not keep its blobs.
        let origin = Arc::downgrade(&self.origin);
        self.link.at_next_stream(move || {
            if let Some(snapshot) = origin.upgrade() {
                machines.prefetch(&snapshot, memory);
            }
        });
    }

    /// Leaves the memory file's pages as the only cached copy of what a shrink saved.
    pub async fn settle_after_shrink(&mut self) -> Result<()> {
        let written = self.layers.unsynced_memory();
        self.sync().await?;
        self.start_merges();
        tokio::task::spawn_blocking(move || {
            for file in written.iter().flat_map(std::fs::File::open) {
                let _ = fadvise(file, 0, None, Advice::DontNeed);
            }
        });
        Ok(())
    }
}
