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
    run::Then,
    volume::{Mounter, is_writer, unflushed},
};

/// More than the time after which a deadline that was put off is tried again.
const LONGEST_GAP: Duration = Duration::from_secs(60);

/// Each sandbox's task has a copy of its own.
#[derive(Clone)]
pub struct VolumeSaver {
    mounter: Arc<Mounter>,
    /// How long an end is put off for a save that keeps failing. The sandbox itself may be what fills the host's disk.
    patience: Duration,
    /// When an end was first and last put off, since the last save that worked.
    put_off: Option<(Instant, Instant)>,
}

impl VolumeSaver {
    pub fn new(mounter: Arc<Mounter>, patience: Duration) -> Self {
        Self { mounter, patience, put_off: None }
    }

    /// Makes the save that must come before a request, other than a pause. If the request ends the sandbox, this returns
    /// what its volumes lack, if anything. After a failure the request must not be carried out.
    ///
    /// If the request takes the guest away, its volumes stay frozen. [`Self::after_failure`] undoes that.
    pub(super) async fn before(&mut self, sandbox: &mut Sandbox, request: &Request) -> Result<Option<String>> {
        if !is_writer(sandbox.record()) {
            return Ok(None);
        }
        if !sandbox.has_guest() {
            return Ok(unflushed(sandbox.record()));
        }
        let then = match request {
            Request::Delete => return self.save_last(sandbox).await,
            Request::Deadline if sandbox.record().on_timeout == OnTimeout::Kill => {
                return self.save_last(sandbox).await;
            }
            Request::Lose(_) => return Ok(Some(self.salvage(sandbox).await)),
            Request::Capture(_) | Request::Checkpoint(..) | Request::Publish { .. } => Then::Continue,
            Request::Reclaim(Reclaim::Shrink) => Then::Continue,
            Request::Rollback(target, _) if keeps_a_volume(sandbox, target)? => Then::Stop,
            Request::Recall(recall, _) if keeps_a_volume(sandbox, &recall.snapshot)? => Then::Stop,
            _ => return Ok(None),
        };
        if let Some(cause) = self.save(sandbox, then).await? {
            let mut record = sandbox.draft();
            log::warn(&mut record, &only_synced(cause));
            sandbox.set_record(record);
        }
        Ok(None)
    }

    /// Leaves the volumes frozen, and returns what they lack. A guest that does not answer must still be able to pause.
    pub(super) async fn before_pause(&mut self, sandbox: &mut Sandbox) -> Result<Option<String>> {
        if !is_writer(sandbox.record()) {
            return Ok(None);
        }
        Ok(self.save(sandbox, Then::Stop).await?.map(only_synced))
    }

    /// Lets a guest that is still there write its volumes again.
    pub(super) async fn after_failure(&self, sandbox: &mut Sandbox) {
        if let Ok(run) = sandbox.run()
            && run.holds_volumes_frozen()
            && let Err(error) = run.thaw().await
        {
            tracing::warn!("cannot thaw its volumes: {error}");
        }
    }

    /// Fails unless the volumes have all that the guest has written.
    pub(super) async fn save_whole(&mut self, sandbox: &mut Sandbox) -> Result<()> {
        if !sandbox.has_guest() || !is_writer(sandbox.record()) {
            return Ok(());
        }
        match self.save(sandbox, Then::Continue).await? {
            Some(cause) => {
                Err(Error::unavailable(format!("sandbox {}: {}; try again", sandbox.id(), only_synced(cause))))
            }
            None => Ok(()),
        }
    }

    /// Fails only if a later attempt may lose less.
    async fn save_last(&mut self, sandbox: &mut Sandbox) -> Result<Option<String>> {
        match self.save(sandbox, Then::Stop).await {
            Ok(unflushed) => Ok(unflushed.map(only_synced)),
            Err(error) if error.kind == ErrorKind::Unavailable && self.may_put_off() => {
                Err(error.context(format!("sandbox {} goes on, since its volumes cannot be saved now", sandbox.id())))
            }
            Err(error) => Ok(Some(not_saved(error))),
        }
    }

    fn may_put_off(&mut self) -> bool {
        let now = Instant::now();
        // An attempt that was not followed up says nothing about how long the present trouble has lasted.
        let first = self
            .put_off
            .filter(|(_, last)| now - *last < self.patience.max(LONGEST_GAP))
            .map_or(now, |(first, _)| first);
        self.put_off = Some((first, now));
        now - first < self.patience
    }

    /// Keeps what a guest that has ended had synced.
    async fn salvage(&mut self, sandbox: &mut Sandbox) -> String {
        self.save(sandbox, Then::Stop)
            .await
            .map_or_else(not_saved, |_| "its volumes have what it had synced".to_owned())
    }

    /// Returns why the volumes lack what the guest had only cached, if they do.
    async fn save(&mut self, sandbox: &mut Sandbox, then: Then) -> Result<Option<Error>> {
        if sandbox.phase() == Phase::Adopting {
            return Err(Error::unavailable("its guest has not been reached since the server restarted"));
        }
        let record = sandbox.record().clone();
        let unflushed = Box::pin(self.mounter.save(&record, sandbox.run()?, then)).await?;
        self.put_off = None;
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
