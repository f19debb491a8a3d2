//! Saving the volumes that a sandbox writes, before each request after which its guest may be gone.
//!
//! For any other sandbox, nothing here does anything.

use std::{
    fmt::Display,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_catalog::OnTimeout;

use super::{
    lifecycle::Phase,
    log,
    request::{Reclaim, Request},
    state::Sandbox,
};
use crate::{
    blobs::Pinned,
    error::{Error, ErrorKind, Result},
    volume::{Mounter, is_writer},
};

/// Each sandbox's task has a copy of its own.
#[derive(Clone)]
pub struct VolumeSaver {
    mounter: Arc<Mounter>,
    /// How long an end is put off for a save that keeps failing. The sandbox itself may be what fills the host's disk.
    patience: Duration,
    /// When an end was first put off, since the last save that worked.
    put_off_at: Option<Instant>,
}

impl VolumeSaver {
    pub fn new(mounter: Arc<Mounter>, patience: Duration) -> Self {
        Self { mounter, patience, put_off_at: None }
    }

    /// Makes the save that must come before a request. If that ends the sandbox, this returns what its volumes lack, if
    /// anything. After a failure the request must not be carried out.
    pub(super) async fn before(&mut self, sandbox: &mut Sandbox, request: &Request) -> Result<Option<String>> {
        if !sandbox.has_guest() || !is_writer(sandbox.record()) {
            return Ok(None);
        }
        let ends_at_deadline = sandbox.record().on_timeout == OnTimeout::Kill;
        let needs_save = match request {
            Request::Delete => return self.save_last(sandbox).await,
            Request::Deadline if ends_at_deadline => return self.save_last(sandbox).await,
            Request::Lose(_) => return Ok(Some(self.salvage(sandbox).await)),
            Request::Deadline | Request::Pause(..) | Request::Depart | Request::Reclaim(Reclaim::Shrink) => true,
            Request::Capture(_) | Request::Checkpoint(..) | Request::Publish { .. } => true,
            Request::Rollback(target, _) => keeps_a_volume(sandbox, target)?,
            Request::Recall(recall, _) => keeps_a_volume(sandbox, &recall.snapshot)?,
            _ => false,
        };
        // A guest that does not answer must still be able to pause.
        if needs_save && let Some(cause) = self.save(sandbox).await? {
            let mut record = sandbox.draft();
            log::warn(&mut record, &only_synced(cause));
            sandbox.set_record(record);
        }
        Ok(None)
    }

    /// Fails unless the volumes have all that the guest has written.
    pub(super) async fn save_whole(&mut self, sandbox: &mut Sandbox) -> Result<()> {
        if !sandbox.has_guest() || !is_writer(sandbox.record()) {
            return Ok(());
        }
        match self.save(sandbox).await? {
            Some(cause) => {
                Err(Error::unavailable(format!("sandbox {}: {}; try again", sandbox.id(), only_synced(cause))))
            }
            None => Ok(()),
        }
    }

    /// Fails only if a later attempt may lose less.
    async fn save_last(&mut self, sandbox: &mut Sandbox) -> Result<Option<String>> {
        match self.save(sandbox).await {
            Ok(unflushed) => Ok(unflushed.map(only_synced)),
            Err(error) if error.kind == ErrorKind::Unavailable && self.may_put_off() => {
                Err(error.context(format!("sandbox {} goes on, since its volumes cannot be saved now", sandbox.id())))
            }
            Err(error) => Ok(Some(not_saved(error))),
        }
    }

    fn may_put_off(&mut self) -> bool {
        self.put_off_at.get_or_insert_with(Instant::now).elapsed() < self.patience
    }

    /// Keeps what a guest that has ended had synced.
    async fn salvage(&mut self, sandbox: &mut Sandbox) -> String {
        self.save(sandbox).await.map_or_else(not_saved, |_| "its volumes have what it had synced".to_owned())
    }

    /// Returns why the volumes lack what the guest had only cached, if they do.
    async fn save(&mut self, sandbox: &mut Sandbox) -> Result<Option<Error>> {
        if sandbox.phase() == Phase::Adopting {
            return Err(Error::internal("its guest was not reached after the server restarted"));
        }
        let record = sandbox.record().clone();
        let unflushed = Box::pin(self.mounter.save(&record, sandbox.run()?)).await?;
        self.put_off_at = None;
        Ok(unflushed)
    }
}

/// Whether a sandbox that goes back to `target` mounts one of its volumes again, with the contents that it has now.
fn keeps_a_volume(sandbox: &Sandbox, target: &Pinned) -> Result<bool> {
    let saved = target.manifest.volumes();
    let mut written = sandbox.record().mounts()?.into_iter().filter(|mount| mount.writes().is_some());
    Ok(written.any(|mount| saved.iter().all(|volume| volume.mount_id != mount.id)))
}

fn only_synced(cause: impl Display) -> String {
    format!("its volumes have only what its guest had synced ({cause})")
}

fn not_saved(cause: impl Display) -> String {
    format!("its volumes lack the changes since they were last saved ({cause})")
}
