//! Saving a sandbox: as a pause, which stops its guest, or as a snapshot, which leaves it as it is.
//!
//! A guest is stopped only after the catalog has recorded its pause. After any failure it runs on, if it can.

use std::{sync::Arc, time::Duration};

use aenv_catalog::{Build, Sandbox as Record, Snapshot, State};
use jiff::Timestamp;

use super::{
    ender::Ender, lifecycle::Phase, log, records::Records, starter::Starter, state::Sandbox, volume_saver::VolumeSaver,
};
use crate::{
    blobs::{Blobs, Pinned},
    error::{Error, ErrorKind, Result},
    hooks::extension_params,
    machine::Pool,
    phases::Phases,
    run::{Contents, Flushed, Runner, Then},
    template::Templates,
    volume::note_unflushed,
};

/// How long a pause waits for a busy agent to end its streams.
const ENDING_STREAMS: Duration = Duration::from_secs(3);
const SYNCED_FILES: &str = "to get the files that it has synced, pause it with its memory if it runs, and then boot its \
                            disk: `aenv resume --disk-only`, or `memory: false`";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Suspension {
    Pause(Contents),
    /// It is to start on another node, with the deadline that it has.
    Departure,
}

pub struct Saver {
    records: Records,
    ender: Arc<Ender>,
    starter: Arc<Starter>,
    blobs: Arc<Blobs>,
    runner: Arc<Runner>,
    pool: Arc<Pool>,
    templates: Arc<Templates>,
}

impl Saver {
    pub fn new(
        records: Records,
        ender: Arc<Ender>,
        starter: Arc<Starter>,
        blobs: Arc<Blobs>,
        runner: Arc<Runner>,
        pool: Arc<Pool>,
        templates: Arc<Templates>,
    ) -> Self {
        Self { records, ender, starter, blobs, runner, pool, templates }
    }

    pub(super) async fn suspend(
        &self,
        sandbox: &mut Sandbox,
        volumes: &mut VolumeSaver,
        suspension: Suspension,
        phases: &Phases,
    ) -> Result<()> {
        sandbox.run()?.check_capture()?;
        // A guest is not frozen for a pause that could not be recorded.
        self.records.check().await?;
        sandbox.close_entrance();
        sandbox.recorder().read_last().await;
        phases.mark("record");
        let snapshot = match self.capture_and_commit(sandbox, volumes, suspension, phases).await {
            Ok(snapshot) => snapshot,
            Err(error) => return Err(advise(self.ender.carry_on(sandbox, "pause", error).await)),
        };
        phases.mark("catalog");
        tracing::info!("paused");
        if suspension == Suspension::Pause(Contents::Everything) {
            self.pool.reserve(Arc::new(snapshot));
        }
        Ok(())
    }

    /// Pauses a sandbox at its deadline. Only the agent can give the disk alone, so if that is silent or stuck, the
    /// memory is saved too. Otherwise the sandbox would run for ever.
    pub(super) async fn pause_at_deadline(
        &self,
        sandbox: &mut Sandbox,
        volumes: &mut VolumeSaver,
        contents: Contents,
    ) -> Result<()> {
        let paused = self.suspend(sandbox, volumes, Suspension::Pause(contents), &Phases::start()).await;
        let is_unavailable = paused.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable);
        if is_unavailable && contents == Contents::Disks && sandbox.phase() == Phase::Running {
            return self.suspend(sandbox, volumes, Suspension::Pause(Contents::Everything), &Phases::start()).await;
        }
        paused
    }

    async fn capture_and_commit(
        &self,
        sandbox: &mut Sandbox,
        volumes: &mut VolumeSaver,
        suspension: Suspension,
        phases: &Phases,
    ) -> Result<Pinned> {
        let mut record = sandbox.draft();
        let (contents, history) = match suspension {
            Suspension::Pause(Contents::Everything) => (Contents::Everything, "it was paused"),
            Suspension::Pause(Contents::Disks) => (Contents::Disks, "it was paused without its memory"),
            Suspension::Departure => (Contents::Everything, "it was paused, to leave a node that was being drained"),
        };
        let run = sandbox.run()?;
        // A greeting makes the agent end its streams and keep their output. Otherwise it would write more to them on
        // waking, and that would reach nobody.
        if contents == Contents::Everything && run.link().has_open_replies() {
            let _ = run.unpark().await;
            let _ = tokio::time::timeout(ENDING_STREAMS, run.greet(Some(&record))).await;
        }
        // This comes after the greeting, which would thaw the volumes.
        if let Some(loss) = volumes.before_pause(sandbox).await? {
            log::warn(&mut record, &loss);
            note_unflushed(&mut record, Some(&loss));
        }
        let snapshot = sandbox.run()?.capture(contents, Then::Stop, phases).await?;

        if suspension != Suspension::Departure {
            record.stop_clock(Timestamp::now());
        }
        record.state = State::Paused { snapshot: snapshot.id };
        record.paused_with_memory = contents == Contents::Everything;
        record.is_moving = suspension == Suspension::Departure;
        record.note(history);
        self.records.commit(sandbox, record, Some(&snapshot)).await?;
        Ok(snapshot)
    }

    /// The sandbox as it is now, which it stays.
    pub(super) async fn snapshot(
        &self,
        sandbox: &mut Sandbox,
        contents: Contents,
        asked_at: Timestamp,
        phases: &Phases,
    ) -> Result<Arc<Pinned>> {
        if sandbox.phase() == Phase::Paused {
            return self.snapshot_paused(sandbox, contents, asked_at).await;
        }
        let run = sandbox.run()?;
        // A guest that waits for the full disk could not be told to carry on.
        run.check_capture()?;
        match run.capture(contents, Then::Continue, phases).await {
            Ok(snapshot) => Ok(Arc::new(snapshot)),
            Err(error) => Err(advise(self.ender.carry_on(sandbox, "snapshot", error).await)),
        }
    }

    async fn snapshot_paused(&self, sandbox: &Sandbox, contents: Contents, asked_at: Timestamp) -> Result<Arc<Pinned>> {
        let mut snapshot = self.starter.find_saved(sandbox).await?;
        if contents == Contents::Everything {
            return Ok(snapshot);
        }
        if self.runner.can_restore_memory(&snapshot) {
            let ticket = self.starter.admit(sandbox, asked_at).await?;
            snapshot = match self.runner.flush(snapshot, sandbox.interrupt(), &ticket).await? {
                Flushed::Whole(whole) => whole,
                Flushed::Impossible(cause) => return Err(cause.advise(SYNCED_FILES)),
            };
        }
        Ok(Arc::new(snapshot.disk_only(snapshot.shape())))
    }

    /// Puts a snapshot in the catalog, for others to start from. A running sandbox can then be restored from it.
    pub(super) async fn publish(
        &self,
        sandbox: &mut Sandbox,
        mut snapshot: Arc<Pinned>,
        name: Option<(String, String)>,
    ) -> Result<Build> {
        let mut record: Record = sandbox.draft();
        match &mut record.state {
            State::Running { origin, .. } => *origin = snapshot.id,
            // Each snapshot of a paused sandbox is named and deleted by itself.
            _ => snapshot = Arc::new(Pinned::create(self.blobs.pins(), snapshot.manifest.clone())?),
        }
        let mut extension = snapshot.manifest.extension();
        let params = extension_params(&record)?;
        if extension.custom_extension_params != params {
            extension.custom_extension_params = params;
            let mut manifest = snapshot.manifest.clone();
            manifest.set_extension(&extension);
            snapshot = Arc::new(Pinned::new(self.blobs.pins(), Snapshot { id: snapshot.id, manifest })?);
        }
        let name = name.as_ref().map(|(name, tag)| (name.as_str(), tag.as_str()));
        let build = self.templates.put(&record.team(), &snapshot, name, Some(&record)).await?;
        sandbox.set_record(record);
        Ok(build)
    }

    /// Makes a snapshot a member of a checkpoint. A running sandbox can then be restored from it.
    pub(super) async fn add_to_checkpoint(
        &self,
        sandbox: &mut Sandbox,
        snapshot: &Pinned,
        checkpoint: &str,
    ) -> Result<()> {
        let mut record = sandbox.draft();
        if let State::Running { origin, .. } = &mut record.state {
            *origin = snapshot.id;
            self.records.add_to_checkpoint(checkpoint, snapshot, &record).await?;
            sandbox.set_record(record);
            return Ok(());
        }
        // A paused member comes back paused, so only its snapshot can tell the next resume that this was a rollback.
        let (mut manifest, mut extension) = (snapshot.manifest.clone(), snapshot.manifest.extension());
        extension.is_rolled_back = true;
        manifest.set_extension(&extension);
        let copy = Pinned::create(self.blobs.pins(), manifest)?;
        record.state = State::Paused { snapshot: copy.id };
        self.records.add_to_checkpoint(checkpoint, &copy, &record).await
    }
}

fn advise(error: Error) -> Error {
    if error.is_unresponsive() { error.advise(SYNCED_FILES) } else { error }
}
