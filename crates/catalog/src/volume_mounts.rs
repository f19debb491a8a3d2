//! Which sandboxes have which volumes.
//!
//! A sandbox's record lists its mounts, and the transaction that writes the record keeps the table `volume_mounts` in
//! step. So a sandbox becomes a volume's writer exactly when it is recorded as running, and stops being that when it ends,
//! however it does.

use aenv_api::volume::VolumeMount;
use serde::{Deserialize, Serialize};
use sqlx::{Row, any::AnyRow};
use uuid::Uuid;

use crate::{Catalog, Error, Result, Sandbox, State, change::Change, query::Query};

const EXTRA: &str = "volumes";
/// Joins the rows of `volume_mounts` that count to their sandboxes.
pub(crate) const LIVE_MOUNTS: &str = "volume_mounts m JOIN sandboxes s ON s.id = m.sandbox_id AND s.state <> 'ended'";

/// One volume in one sandbox. This is a stored format: fields are only ever added, with defaults.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    /// The snapshots of the sandbox name the mount by this.
    pub id: String,
    pub name: String,
    pub paths: Vec<String>,
    pub read_only: bool,
    /// Absent if the sandbox has a copy of its own.
    pub source: Option<MountSource>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MountSource {
    pub volume_id: String,
    /// The volume's snapshot when it was mounted.
    pub snapshot: Uuid,
}

impl Mount {
    /// The volume that its changes are saved to, if any.
    pub fn writes(&self) -> Option<&MountSource> {
        self.source.as_ref().filter(|_| !self.read_only)
    }

    /// The entries of `volumeMounts` that stand for it.
    pub fn describe(&self) -> impl Iterator<Item = VolumeMount> {
        self.paths.iter().map(|path| {
            let mut entry = VolumeMount::new(self.name.clone(), path.clone());
            entry.read_only = self.read_only;
            entry.private_copy = self.source.is_none();
            entry
        })
    }
}

/// The sandbox that writes a volume.
pub struct Writer {
    pub sandbox_id: String,
    pub mount_id: String,
    pub is_paused: bool,
}

impl Writer {
    pub(crate) fn query(volume_id: &str) -> Query {
        let select = format!("SELECT m.*, s.state FROM {LIVE_MOUNTS} WHERE m.volume_id = $1 AND m.is_writer = 1");
        sql!(select, volume_id)
    }

    pub(crate) fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self {
            sandbox_id: row.try_get("sandbox_id")?,
            mount_id: row.try_get("mount_id")?,
            is_paused: row.try_get::<String, _>("state")? == "paused",
        })
    }
}

impl Sandbox {
    pub fn mounts(&self) -> Result<Vec<Mount>> {
        Ok(self.extra(EXTRA)?.unwrap_or_default())
    }

    pub fn set_mounts(&mut self, mounts: &[Mount]) {
        self.set_extra(EXTRA, Some(&mounts).filter(|mounts| !mounts.is_empty()));
    }
}

/// Finds a row if a mount may write its volume: no other sandbox does, and none has since the mount last saw it.
fn may_write(sandbox_id: &str, mount_id: &str, source: &MountSource) -> Query {
    let select = format!(
        "SELECT 1 FROM volumes WHERE id = $1 AND (snapshot_id = $2 OR saved_by = $3) AND NOT EXISTS
         (SELECT 1 FROM {LIVE_MOUNTS} WHERE m.volume_id = $1 AND m.is_writer = 1 AND m.sandbox_id <> $4)"
    );
    sql!(select, &source.volume_id, source.snapshot, mount_id, sandbox_id)
}

impl Catalog {
    pub async fn volume_writer(&self, volume_id: &str) -> Result<Option<Writer>> {
        self.one(Writer::query(volume_id), Writer::read).await
    }

    /// Whether a sandbox can go on from a snapshot with this mount, and lose no other's changes by saving it.
    pub async fn may_write_through(&self, sandbox_id: &str, mount: &Mount) -> Result<bool> {
        let Some(source) = mount.writes() else { return Ok(false) };
        self.finds(may_write(sandbox_id, &mount.id, source)).await
    }
}

impl Change<'_> {
    /// Follows every write of a sandbox's row. It fails for one that starts with a volume which it may not write.
    pub(crate) async fn track_mounts(&mut self, sandbox: &Sandbox, previous: Option<&Sandbox>) -> Result<()> {
        let is_running = |sandbox: &Sandbox| matches!(sandbox.state, State::Running { .. });
        let mounts = sandbox.mounts()?;
        let earlier = previous.map(Sandbox::mounts).transpose()?.unwrap_or_default();
        let runs_on = is_running(sandbox) && previous.is_some_and(is_running);
        if mounts == earlier && (mounts.is_empty() || runs_on) {
            return Ok(());
        }
        self.run(sql!("DELETE FROM volume_mounts WHERE sandbox_id = $1", &sandbox.id)).await?;
        if matches!(sandbox.state, State::Ended { .. }) {
            return Ok(());
        }
        for mount in &mounts {
            let Some(source) = &mount.source else { continue };
            if !mount.read_only && !self.finds(may_write(&sandbox.id, &mount.id, source)).await? {
                if is_running(sandbox) {
                    return Err(Error::volume_taken(&mount.name));
                }
                // A paused sandbox from a checkpoint gives way, and one from the store may come before its volume.
                if self.finds(sql!("SELECT 1 FROM volumes WHERE id = $1", &source.volume_id)).await? {
                    continue;
                }
            }
            let insert = "INSERT INTO volume_mounts VALUES ($1, $2, $3, $4)";
            self.run(sql!(insert, &sandbox.id, &source.volume_id, &mount.id, !mount.read_only)).await?;
        }
        Ok(())
    }
}
