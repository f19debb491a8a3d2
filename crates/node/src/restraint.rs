//! Making a run take less of its host: a balloon, parking, and shrinking.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Instant,
};

use anyhow::Result;
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};

use crate::{Phases, capture::Then, run::Run, snapshot::Pinned};

/// What is being withheld from a guest. Only its own task changes this.
#[derive(Default)]
pub struct Restraint {
    parked_at: Mutex<Option<Instant>>,
    balloon_mib: AtomicU32,
}

impl Restraint {
    pub fn is_parked(&self) -> bool {
        self.parked_at.lock().is_some()
    }

    pub fn balloon_mib(&self) -> u32 {
        self.balloon_mib.load(Relaxed)
    }
}

impl Run {
    pub async fn set_balloon(&mut self, mib: u32) -> Result<()> {
        if self.restraint.balloon_mib() != mib {
            self.machine.vm.set_balloon(self.origin.shape(), mib).await?;
            self.restraint.balloon_mib.store(mib, Relaxed);
        }
        Ok(())
    }

    /// Stops the guest's CPUs. Traffic for it waits in the host's sockets.
    pub async fn park(&mut self) -> Result<()> {
        self.machine.vm.pause().await?;
        self.restraint.parked_at.lock().get_or_insert_with(Instant::now);
        Ok(())
    }

    /// Starts the guest's CPUs, if it is parked.
    pub async fn unpark(&mut self) -> Result<()> {
        if self.restraint.is_parked() { self.go_on().await } else { Ok(()) }
    }

    /// Starts the guest's CPUs, whatever stopped them.
    pub async fn go_on(&mut self) -> Result<()> {
        self.machine.vm.resume().await?;
        let parked_at = self.restraint.parked_at.lock().take();
        parked_at.into_iter().for_each(|time| self.catch_up(time.elapsed()));
        Ok(())
    }

    /// The first half of a shrink, which leaves the guest parked, and after which it could still go on as it was.
    pub async fn save_for_shrink(&mut self) -> Result<Arc<Pinned>> {
        // Whatever has to be waited for is waited for while the guest runs.
        self.prepare_capture(true).await?;
        self.restraint.parked_at.lock().get_or_insert_with(Instant::now);
        Ok(Arc::new(self.capture_unsynced(true, Then::Stop, &Phases::start()).await?))
    }

    /// Goes on from `snapshot` in a new hypervisor, which has all of the guest's memory as clean pages of a file. The
    /// disks, the network namespace and the host's sockets stay. After a failure there may be no guest.
    pub async fn reload(&mut self, snapshot: Arc<Pinned>) -> Result<()> {
        (self.origin, self.is_reloading) = (snapshot.clone(), true);
        self.write_record(&[])?;
        self.machine.reload(&self.services, &snapshot).await?;
        (self.saved_pages, self.is_reloading) = (Default::default(), false);
        self.write_record(&[])?;
        self.go_on().await
    }

    /// Leaves the memory file's pages as the only cached copy of what a shrink saved.
    pub async fn settle_after_shrink(&mut self) -> Result<()> {
        let newest = self.chains.last().map(|memory| memory.ids()).unwrap_or_default();
        let written: Vec<_> = self.unsynced.iter().map(|layer| layer.id()).filter(|id| newest.contains(id)).collect();
        self.sync().await?;
        self.tidy();
        let paths: Vec<_> = written.into_iter().map(|layer| self.services.pins.blobs().path(layer)).collect();
        tokio::task::spawn_blocking(move || {
            for file in paths.iter().flat_map(std::fs::File::open) {
                let _ = fadvise(file, 0, None, Advice::DontNeed);
            }
        });
        Ok(())
    }
}
