//! Volumes. The contents of each are a snapshot that holds only a disk, and every save replaces that snapshot.
//!
//! New contents are on one node until it has uploaded them. So a volume also keeps its *fallback*, the latest contents
//! that the store has, and the loss of that node costs only the changes since. Saves may come faster than uploads, so
//! it also keeps one *candidate*, a save that has been replaced already and is to be the next fallback.

use std::collections::HashMap;

use aenv_api::{team::Team, volume::Mode};
use aenv_store::{Manifest, manifest::Disk};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{Row, any::AnyRow};
use uuid::Uuid;

use crate::{
    Catalog, Cursor, Page, Released, Result, Snapshot,
    change::Change,
    query::{Query, convert, damaged, first, parsed, time},
    reserve::Need,
    volume_mounts::{LIVE_MOUNTS, Writer},
};

const SELECT: &str = "SELECT v.*, manifest FROM volumes v JOIN snapshots ON snapshots.id = v.snapshot_id";

/// A volume apart from its contents. This is a stored format: fields are only ever added, with defaults.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct VolumeRecord {
    pub id: String,
    pub team: Team,
    pub name: String,
    pub token: String,
    pub mode: Mode,
    pub created_at: Timestamp,
    pub saved_at: Timestamp,
    /// The mount through which a sandbox wrote its contents, if one did.
    pub saved_by: Option<String>,
}

#[derive(Clone)]
pub struct Volume {
    pub record: VolumeRecord,
    pub snapshot: Snapshot,
    earlier: Earlier,
}

/// The snapshots that a volume keeps while the store lacks its present contents, and when each was saved.
#[derive(Clone, Copy, Default)]
struct Earlier {
    fallback: Option<(Uuid, Timestamp)>,
    candidate: Option<(Uuid, Timestamp)>,
}

impl Earlier {
    fn all(self) -> impl Iterator<Item = (Uuid, Timestamp)> {
        self.fallback.into_iter().chain(self.candidate)
    }
}

/// Finds the volume that has a snapshot, as its present contents or as earlier ones.
fn having(snapshot: Uuid) -> Query {
    let parts = ["v.snapshot_id", "fallback_id", "candidate_id"].map(|column| format!("{SELECT} WHERE {column} = $1"));
    sql!(parts.join(" UNION ALL "), snapshot)
}

/// Who has a volume, and where its contents are.
#[derive(Default)]
pub struct VolumeUse {
    pub writer: Option<String>,
    pub readers: u64,
    pub is_unstored: bool,
}

/// On whose behalf a volume is saved.
#[derive(Clone, Copy)]
pub enum Author<'a> {
    /// It must be the volume's writer, and run on this node.
    Sandbox { id: &'a str, mount_id: &'a str },
    /// A guest that belongs to no sandbox. The volume must have no writer, and still be the snapshot `base`.
    Outsider { base: Uuid },
}

/// Why a volume was left as it was.
#[derive(Debug, PartialEq)]
pub enum VolumeObstacle {
    Missing,
    /// By this sandbox, among others perhaps.
    MountedBy(String),
    /// Its author no longer has its latest contents, or the right to write them.
    Overtaken,
    /// The store has the present contents, or never had any.
    NoFallback,
}

type Changed<T> = Result<(Result<T, VolumeObstacle>, Released)>;

impl Volume {
    fn read(row: &AnyRow) -> Result<Self> {
        let record = VolumeRecord {
            id: row.try_get("id")?,
            team: parsed(row, "team")?,
            name: row.try_get("name")?,
            token: row.try_get("token")?,
            mode: serde_json::from_value(row.try_get::<String, _>("mode")?.into()).map_err(damaged)?,
            created_at: time(row, "created_at")?,
            saved_at: time(row, "saved_at")?,
            saved_by: row.try_get("saved_by")?,
        };
        let saved = |kind: &str| match row.try_get::<Option<String>, _>(format!("{kind}_id").as_str())? {
            Some(id) => Result::<_>::Ok(Some((id.parse().map_err(damaged)?, time(row, &format!("{kind}_saved_at"))?))),
            None => Ok(None),
        };
        let earlier = Earlier { fallback: saved("fallback")?, candidate: saved("candidate")? };
        Ok(Self { record, snapshot: Snapshot::read(row)?, earlier })
    }

    /// When the contents were saved that [`Catalog::revert_volume`] would go back to.
    pub fn fallback_saved_at(&self) -> Option<Timestamp> {
        self.earlier.fallback.map(|(_, time)| time)
    }
}

impl Catalog {
    /// One of this team's, by its ID or else its name.
    pub async fn volume(&self, name: &str) -> Result<Option<Volume>> {
        let select = format!("{SELECT} WHERE v.id = $2 AND v.team = $1 UNION {SELECT} WHERE v.team = $1 AND name = $2");
        let found = self.all(sql!(select, &self.team(), name), Volume::read).await?;
        Ok(found.into_iter().max_by_key(|volume| volume.record.id == name))
    }

    /// Of any team.
    pub async fn volume_with_id(&self, id: &str) -> Result<Option<Volume>> {
        self.one(sql!(format!("{SELECT} WHERE v.id = $1"), id), Volume::read).await
    }

    /// This team's, by name.
    pub async fn volumes(&self, after: Option<Cursor>, limit: u32) -> Result<Page<Volume>> {
        let after = after.map(|Cursor(_, name)| name).unwrap_or_default();
        let select = format!("{SELECT} WHERE v.team = $1 AND name > $2 ORDER BY name LIMIT $3");
        let volumes = self.all(sql!(select, &self.team(), &after, i64::from(limit) + 1), Volume::read).await?;
        Ok(Page::new(volumes, limit, |volume| Cursor(0, volume.record.name.clone())))
    }

    /// The use of all this team's volumes or of `only` one, by ID. Those that are idle and stored are left out.
    pub async fn volume_uses(&self, only: Option<&str>) -> Result<HashMap<String, VolumeUse>> {
        let team = self.team();
        let (column, value) = only.map_or(("v.team", team.as_str()), |id| ("v.id", id));
        let mounts = format!(
            "SELECT v.id, MAX(CASE WHEN is_writer = 1 THEN s.id END), COUNT(CASE WHEN is_writer = 0 THEN 1 END)
             FROM {LIVE_MOUNTS} JOIN volumes v ON v.id = m.volume_id WHERE {column} = $1 GROUP BY v.id"
        );
        let read = |row: &AnyRow| {
            let readers = convert(row.try_get(2)?)?;
            Ok((first(row)?, VolumeUse { writer: row.try_get(1)?, readers, is_unstored: false }))
        };
        let mut uses: HashMap<String, VolumeUse> = self.all(sql!(mounts, value), read).await?.into_iter().collect();
        let unstored =
            format!("SELECT v.id FROM volumes v JOIN unstored u ON u.snapshot_id = v.snapshot_id WHERE {column} = $1");
        for id in self.all(sql!(unstored, value), first).await? {
            uses.entry(id).or_default().is_unstored = true;
        }
        Ok(uses)
    }

    /// Adds a volume, unless its team has one of that name. The caller has the snapshot's blobs pinned and synced.
    pub async fn create_volume(&self, record: &VolumeRecord, snapshot: &Snapshot) -> Result<bool> {
        let (is_created, _) = transact!(self, |change| {
            let is_free = !change.has_volume_named(&record.team, &record.name).await?;
            if is_free {
                change.put_snapshot(snapshot, &record.team).await?;
                change.insert_volume(record, snapshot.id).await?;
            }
            is_free
        })?;
        Ok(is_created)
    }

    /// Makes `disk` a volume's contents, and returns their snapshot's ID. The caller has its blobs pinned and synced.
    pub async fn save_volume(&self, id: &str, disk: &Disk, author: Author<'_>) -> Changed<Uuid> {
        transact!(self, |change| change.save_volume(id, disk, author).await?)
    }

    /// Gives up the contents that the store lacks, for the latest that it has.
    pub async fn revert_volume(&self, id: &str) -> Changed<()> {
        transact!(self, |change| change.revert_volume(id).await?)
    }

    /// Deletes a volume that no running or paused sandbox has.
    pub async fn delete_volume(&self, id: &str) -> Changed<()> {
        transact!(self, Need::Vital, |change| change.delete_volume(id).await?)
    }

    /// The volume that has a snapshot, as it was when that was saved.
    pub(crate) async fn stored_volume(&self, snapshot: Uuid) -> Result<Option<VolumeRecord>> {
        let Some(volume) = self.one(having(snapshot), Volume::read).await? else { return Ok(None) };
        Ok(Some(match volume.earlier.all().find(|(id, _)| *id == snapshot) {
            Some((_, saved_at)) => VolumeRecord { saved_at, saved_by: None, ..volume.record },
            None => volume.record,
        }))
    }
}

impl Change<'_> {
    pub(crate) async fn is_volume(&mut self, snapshot: Uuid) -> Result<bool> {
        self.finds(having(snapshot)).await
    }

    /// If a snapshot that the store has just got is a volume's, gives up the contents before it.
    pub(crate) async fn settle_volume(&mut self, stored: Uuid) -> Result<()> {
        let Some(volume) = self.one(having(stored), Volume::read).await? else { return Ok(()) };
        let fallback = match volume.earlier.candidate {
            _ if volume.snapshot.id == stored => None,
            Some(candidate) if candidate.0 == stored => Some(candidate),
            _ => return Ok(()),
        };
        let VolumeRecord { saved_at, saved_by, .. } = &volume.record;
        let earlier = Earlier { fallback, candidate: None };
        self.replace_contents(&volume, volume.snapshot.id, *saved_at, saved_by.as_deref(), earlier).await
    }

    /// Adds a volume from the store, whose snapshot is in the catalog. Of two contents, it keeps the later.
    pub(crate) async fn import_volume(&mut self, record: &VolumeRecord, snapshot: Uuid) -> Result<()> {
        if let Some(present) = self.volume(&record.id).await? {
            if present.record.saved_at < record.saved_at {
                self.replace_contents(
                    &present,
                    snapshot,
                    record.saved_at,
                    record.saved_by.as_deref(),
                    Earlier::default(),
                )
                .await?;
            }
            return Ok(());
        }
        let mut record = record.clone();
        if self.has_volume_named(&record.team, &record.name).await? {
            record.name = format!("{:.100}-{}", record.name, record.id);
        }
        self.insert_volume(&record, snapshot).await
    }

    async fn volume(&mut self, id: &str) -> Result<Option<Volume>> {
        self.one(sql!(format!("{SELECT} WHERE v.id = $1"), id), Volume::read).await
    }

    async fn has_volume_named(&mut self, team: &Team, name: &str) -> Result<bool> {
        self.finds(sql!("SELECT 1 FROM volumes WHERE team = $1 AND name = $2", team, name)).await
    }

    async fn insert_volume(&mut self, record: &VolumeRecord, snapshot: Uuid) -> Result<()> {
        let VolumeRecord { id, team, name, token, mode, created_at, saved_at, saved_by } = record;
        let insert = "INSERT INTO volumes VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, NULL, 0, NULL, 0)";
        let mode = mode.to_string();
        let insert = sql!(insert, id, team, name, token, &mode, *created_at, snapshot, *saved_at, saved_by.as_ref());
        self.run(insert).await.map(drop)
    }

    async fn save_volume(&mut self, id: &str, disk: &Disk, author: Author<'_>) -> Result<Result<Uuid, VolumeObstacle>> {
        let Some(volume) = self.volume(id).await? else { return Ok(Err(VolumeObstacle::Missing)) };
        let writer = self.one(Writer::query(id), Writer::read).await?;
        let saved_by = match (author, writer) {
            (Author::Sandbox { id, mount_id }, Some(writer)) if writer.sandbox_id == id => {
                let runs_here = "SELECT 1 FROM sandboxes WHERE id = $1 AND state = 'running' AND node = $2";
                if !self.finds(sql!(runs_here, id, self.node)).await? {
                    return Ok(Err(VolumeObstacle::Overtaken));
                }
                Some(mount_id)
            }
            (Author::Outsider { base }, None) if base == volume.snapshot.id => None,
            (_, Some(writer)) => return Ok(Err(VolumeObstacle::MountedBy(writer.sandbox_id))),
            (_, None) => return Ok(Err(VolumeObstacle::Overtaken)),
        };
        let present = &volume.snapshot;
        if present.manifest.disk == *disk {
            return Ok(Ok(present.id));
        }
        let is_stored = !self.finds(sql!("SELECT 1 FROM unstored WHERE snapshot_id = $1", present.id)).await?;
        let replaced = Some((present.id, volume.record.saved_at));
        let earlier = match is_stored {
            true => Earlier { fallback: replaced, candidate: None },
            false => Earlier { candidate: volume.earlier.candidate.or(replaced), ..volume.earlier },
        };
        let manifest = Manifest { disk: disk.clone(), ..present.manifest.clone() };
        let snapshot = Snapshot { id: aenv_api::id::uuid(), manifest };
        self.put_snapshot(&snapshot, &volume.record.team).await?;
        // An import orders contents by this time, and nodes' clocks differ.
        let least = volume.record.saved_at + std::time::Duration::from_micros(1);
        self.replace_contents(&volume, snapshot.id, Timestamp::now().max(least), saved_by, earlier).await?;
        Ok(Ok(snapshot.id))
    }

    async fn revert_volume(&mut self, id: &str) -> Result<Result<(), VolumeObstacle>> {
        let Some(volume) = self.volume(id).await? else { return Ok(Err(VolumeObstacle::Missing)) };
        if let Some(writer) = self.one(Writer::query(id), Writer::read).await? {
            return Ok(Err(VolumeObstacle::MountedBy(writer.sandbox_id)));
        }
        let Some((fallback, saved_at)) = volume.earlier.fallback else { return Ok(Err(VolumeObstacle::NoFallback)) };
        self.replace_contents(&volume, fallback, saved_at, None, Earlier::default()).await.map(Ok)
    }

    async fn replace_contents(
        &mut self,
        volume: &Volume,
        snapshot: Uuid,
        saved_at: Timestamp,
        saved_by: Option<&str>,
        earlier: Earlier,
    ) -> Result<()> {
        let update = "UPDATE volumes SET snapshot_id = $2, saved_at = $3, saved_by = $4";
        let mut update = sql!(update, &volume.record.id, snapshot, saved_at, saved_by);
        for (columns, saved) in [
            (", fallback_id = ?, fallback_saved_at = ?", earlier.fallback),
            (", candidate_id = ?, candidate_saved_at = ?", earlier.candidate),
        ] {
            let (id, saved_at) = saved.unzip();
            update.push(columns, [id.into(), saved_at.unwrap_or_default().into()]);
        }
        update.push("WHERE id = $1", []);
        self.run(update).await?;
        self.collect_contents(volume).await
    }

    async fn delete_volume(&mut self, id: &str) -> Result<Result<(), VolumeObstacle>> {
        let Some(volume) = self.volume(id).await? else { return Ok(Err(VolumeObstacle::Missing)) };
        let user = sql!(format!("SELECT s.id FROM {LIVE_MOUNTS} WHERE m.volume_id = $1 LIMIT 1"), id);
        if let Some(sandbox) = self.one(user, first).await? {
            return Ok(Err(VolumeObstacle::MountedBy(sandbox)));
        }
        self.run(sql!("DELETE FROM volume_mounts WHERE volume_id = $1", id)).await?;
        self.run(sql!("DELETE FROM volumes WHERE id = $1", id)).await?;
        self.collect_contents(&volume).await.map(Ok)
    }

    /// Removes those of the snapshots that a volume had which it no longer has.
    async fn collect_contents(&mut self, before: &Volume) -> Result<()> {
        self.collect(before.snapshot.id).await?;
        for (snapshot, _) in before.earlier.all() {
            self.collect(snapshot).await?;
        }
        Ok(())
    }
}
