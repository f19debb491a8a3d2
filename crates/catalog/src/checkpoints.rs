//! Checkpoints. One is begun, gains a member for each sandbox from that sandbox's node, and is then sealed. Clients see
//! only those that are sealed, so a crash on the way leaves nothing but rows that expire.

use std::{collections::BTreeMap, time::Duration};

use aenv_api::{observation::Ending, team::Team};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{Row, any::AnyRow};
use uuid::Uuid;

use crate::{
    Catalog, Cursor, Page, Released, Result, Sandbox, Snapshot, State,
    change::Change,
    query::{convert, first, from_json, parsed, time, to_json},
    reserve::Need,
    teams::{qualified, unqualified},
};

const SEAL_WITHIN: Duration = Duration::from_secs(3600);
/// An import that could not read one member's root can be repeated for this long before the others are given up.
const IMPORT_WITHIN: Duration = Duration::from_secs(7 * 24 * 3600);
/// How many members one transaction deletes.
const BATCH: i64 = 200;

/// The roots of its members hold this too, so fields are only ever added, with defaults.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Checkpoint {
    pub id: String,
    pub name: String,
    pub metadata: BTreeMap<String, String>,
    pub idempotency_key: Option<String>,
    pub created_at: Timestamp,
    pub sandbox_count: u32,
}

/// One sandbox of a checkpoint.
#[derive(Clone)]
#[non_exhaustive]
pub struct CheckpointMember {
    /// As it was when it was saved.
    pub sandbox: Sandbox,
    pub snapshot: Uuid,
    pub saved_at: Timestamp,
}

#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub enum Sealing {
    Sealed,
    NameTaken,
    /// It was given up, or does not have the members that it should.
    Incomplete,
}

/// What the root of a member's snapshot says of its checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredMember {
    checkpoint: Checkpoint,
    sandbox: Sandbox,
    saved_at: Timestamp,
}

const SELECT_MEMBERS: &str =
    "SELECT m.*, b.created_at FROM checkpoint_members m JOIN builds b ON b.snapshot_id = m.snapshot_id";
const COUNT_MEMBERS: &str = "SELECT COUNT(*) FROM checkpoint_members WHERE checkpoint_id = $1";
const WHOLE_BY_NAME: &str = "SELECT * FROM checkpoints WHERE name = $1 AND expires_at IS NULL";

impl Checkpoint {
    fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            name: unqualified(row.try_get("name")?),
            metadata: from_json(row, "metadata")?,
            idempotency_key: row.try_get("idempotency_key")?,
            created_at: time(row, "created_at")?,
            sandbox_count: convert(row.try_get("sandbox_count")?)?,
        })
    }
}

impl CheckpointMember {
    fn read(row: &AnyRow) -> Result<Self> {
        let (sandbox, snapshot) = (from_json(row, "sandbox")?, parsed(row, "snapshot_id")?);
        Ok(Self { sandbox, snapshot, saved_at: time(row, "created_at")? })
    }
}

impl Catalog {
    /// Returns its ID.
    pub async fn begin_checkpoint(
        &self,
        name: &str,
        metadata: &BTreeMap<String, String>,
        idempotency_key: Option<&str>,
    ) -> Result<String> {
        let checkpoint = Checkpoint {
            id: aenv_api::id::short(),
            name: name.to_owned(),
            metadata: metadata.clone(),
            idempotency_key: idempotency_key.map(str::to_owned),
            created_at: Timestamp::now(),
            sandbox_count: 0,
        };
        let ((), _) = transact!(self, |change| change.put_checkpoint(&checkpoint, &self.team(), SEAL_WITHIN).await?)?;
        Ok(checkpoint.id)
    }

    /// Adds a sandbox to a checkpoint that is under way, and writes its record if it runs. Returns nothing, and changes
    /// nothing, if the checkpoint is not under way or has that sandbox already.
    pub async fn add_to_checkpoint(
        &self,
        id: &str,
        snapshot: &Snapshot,
        sandbox: &Sandbox,
    ) -> Result<Option<Released>> {
        let is_open = "SELECT 1 FROM checkpoints WHERE id = $1 AND expires_at > $2";
        let has_it = "SELECT 1 FROM checkpoint_members WHERE checkpoint_id = $1 AND sandbox_id = $2";
        let (is_added, released) = transact!(self, |change| {
            let now = Timestamp::now();
            let is_wanted =
                change.finds(sql!(is_open, id, now)).await? && !change.finds(sql!(has_it, id, &sandbox.id)).await?;
            if is_wanted {
                change.put_member(id, snapshot, sandbox, now).await?;
                if matches!(sandbox.state, State::Running { .. }) {
                    change.put_sandbox(sandbox).await?;
                }
            }
            is_wanted
        })?;
        Ok(is_added.then_some(released))
    }

    /// Makes a checkpoint whole, if it has `count` members.
    pub async fn seal_checkpoint(&self, id: &str, count: u32) -> Result<Sealing> {
        Ok(transact!(self, |change| change.seal(id, count).await?)?.0)
    }

    /// Finds one that is whole.
    pub async fn checkpoint(&self, name: &str) -> Result<Option<Checkpoint>> {
        self.one(sql!(WHOLE_BY_NAME, &self.qualified(name)), Checkpoint::read).await
    }

    /// Those that are whole, the newest first.
    pub async fn checkpoints(&self, after: Option<Cursor>, limit: u32) -> Result<Page<Checkpoint>> {
        let Cursor(time, id) = after.unwrap_or(Cursor(i64::MAX, String::new()));
        let mut query =
            sql!("SELECT * FROM checkpoints WHERE expires_at IS NULL AND (created_at, id) < ($1, $2)", time, &id);
        self.confine(&mut query, "AND team = ?");
        query.push("ORDER BY created_at DESC, id DESC LIMIT ?", [(i64::from(limit) + 1).into()]);
        let found = self.all(query, Checkpoint::read).await?;
        Ok(Page::new(found, limit, |checkpoint| Cursor(checkpoint.created_at.as_microsecond(), checkpoint.id.clone())))
    }

    pub async fn checkpoint_members(&self, id: &str) -> Result<Vec<CheckpointMember>> {
        let query = format!("{SELECT_MEMBERS} WHERE checkpoint_id = $1 ORDER BY m.sandbox_id");
        self.all(sql!(query, id), CheckpointMember::read).await
    }

    pub async fn checkpoint_member(&self, id: &str, sandbox_id: &str) -> Result<Option<CheckpointMember>> {
        let query = format!("{SELECT_MEMBERS} WHERE checkpoint_id = $1 AND m.sandbox_id = $2");
        self.one(sql!(query, id, sandbox_id), CheckpointMember::read).await
    }

    pub async fn is_checkpoint_stored(&self, id: &str) -> Result<bool> {
        let behind = "SELECT 1 FROM checkpoint_members m JOIN unstored u ON u.snapshot_id = m.snapshot_id
            WHERE checkpoint_id = $1 LIMIT 1";
        Ok(!self.finds(sql!(behind, id)).await?)
    }

    /// A node that has gone with data of this checkpoint that it had yet to upload.
    pub async fn lost_holder_of_checkpoint(&self, id: &str) -> Result<Option<String>> {
        let query = "SELECT u.node FROM checkpoint_members m JOIN unstored u ON u.snapshot_id = m.snapshot_id
            JOIN nodes n ON n.id = u.node AND n.state = 'gone' JOIN snapshot_blobs b ON b.snapshot_id = m.snapshot_id
            WHERE checkpoint_id = $1 AND NOT EXISTS (SELECT 1 FROM locations l WHERE l.blob_id = b.blob_id) LIMIT 1";
        self.one(sql!(query, id), first).await
    }

    /// Makes a member that is over for good, or forgotten, into a sandbox that has failed. A node can then claim it.
    pub async fn revive(&self, member: &CheckpointMember) -> Result<()> {
        let id = &member.sandbox.id;
        let keep = "UPDATE sandboxes SET snapshot_id = $2, end_at = $3 WHERE id = $1";
        let revived = transact!(self, |change| {
            match change.one(sql!("SELECT * FROM sandboxes WHERE id = $1", id), Sandbox::read).await? {
                Some(present) if present.state.snapshot().is_some() => {}
                Some(_) => drop(change.run(sql!(keep, id, member.snapshot, Timestamp::now())).await?),
                None => {
                    let cause = "it had ended, and is being restored from a checkpoint".to_owned();
                    let state = State::Ended { ending: Ending::Deleted, cause, last: Some(member.snapshot) };
                    let mut record = Sandbox { state, end_at: Timestamp::now(), ..member.sandbox.clone() };
                    // Another sandbox may have been made under its key since.
                    record.options.idempotency = None;
                    change.put_sandbox(&record).await?;
                }
            }
        });
        revived.map(drop)
    }

    /// Deletes a checkpoint by its ID, whole or not. Clients see none of it after the first of its transactions.
    pub async fn delete_checkpoint(&self, id: &str) -> Result<Released> {
        let hide = "UPDATE checkpoints SET expires_at = 0 WHERE id = $1";
        let some = "DELETE FROM checkpoint_members WHERE snapshot_id IN
            (SELECT snapshot_id FROM checkpoint_members WHERE checkpoint_id = $1 LIMIT $2) RETURNING snapshot_id";
        let mut all = Released::default();
        loop {
            let (is_gone, released) = transact!(self, Need::Vital, |change| {
                change.run(sql!(hide, id)).await?;
                let snapshots: Vec<Uuid> = change.all(sql!(some, id, BATCH), first).await?;
                for snapshot in &snapshots {
                    change.delete_builds("snapshot_id = $1", (*snapshot).into()).await?;
                }
                let is_gone = snapshots.len() < BATCH as usize;
                if is_gone {
                    change.run(sql!("DELETE FROM checkpoints WHERE id = $1", id)).await?;
                }
                is_gone
            })?;
            all.builds.extend(released.builds);
            all.blobs.extend(released.blobs);
            if is_gone {
                return Ok(all);
            }
        }
    }

    /// The IDs of those that were neither sealed nor deleted to the end.
    pub async fn abandoned_checkpoints(&self) -> Result<Vec<String>> {
        self.all(sql!("SELECT id FROM checkpoints WHERE expires_at < $1", Timestamp::now()), first).await
    }

    /// None unless the snapshot is a member of a checkpoint that is whole.
    pub(crate) async fn stored_member(&self, snapshot: Uuid) -> Result<Option<StoredMember>> {
        let query = "SELECT c.*, m.sandbox, b.created_at AS saved_at FROM checkpoint_members m
            JOIN checkpoints c ON c.id = m.checkpoint_id JOIN builds b ON b.snapshot_id = m.snapshot_id
            WHERE m.snapshot_id = $1 AND c.expires_at IS NULL";
        let found = self.one(sql!(query, snapshot), |row| {
            let (checkpoint, sandbox) = (Checkpoint::read(row)?, from_json(row, "sandbox")?);
            Ok(StoredMember { checkpoint, sandbox, saved_at: time(row, "saved_at")? })
        });
        found.await
    }
}

impl Change<'_> {
    async fn put_checkpoint(&mut self, checkpoint: &Checkpoint, team: &Team, patience: Duration) -> Result<()> {
        let Checkpoint { id, name, metadata, idempotency_key, created_at, sandbox_count } = checkpoint;
        let insert = "INSERT INTO checkpoints VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING";
        let (metadata, key, expires_at) = (to_json(metadata)?, idempotency_key.as_ref(), Timestamp::now() + patience);
        self.run(sql!(
            insert,
            id,
            &qualified(team, name),
            &metadata,
            key,
            *created_at,
            *sandbox_count,
            expires_at,
            team
        ))
        .await
        .map(drop)
    }

    async fn put_member(&mut self, id: &str, snapshot: &Snapshot, sandbox: &Sandbox, time: Timestamp) -> Result<()> {
        self.put_build(snapshot, &sandbox.team(), None, None, time).await?;
        let insert = "INSERT INTO checkpoint_members VALUES ($1, $2, $3, $4)";
        self.run(sql!(insert, id, &sandbox.id, snapshot.id, &to_json(sandbox)?)).await.map(drop)
    }

    async fn count_members(&mut self, id: &str) -> Result<u32> {
        Ok(self.one(sql!(COUNT_MEMBERS, id), |row| convert(row.try_get(0)?)).await?.unwrap_or_default())
    }

    async fn seal(&mut self, id: &str, count: u32) -> Result<Sealing> {
        let alive = "SELECT name FROM checkpoints WHERE id = $1 AND (expires_at IS NULL OR expires_at > $2)";
        let Some::<String>(name) = self.one(sql!(alive, id, Timestamp::now()), first).await? else {
            return Ok(Sealing::Incomplete);
        };
        match self.one(sql!(WHOLE_BY_NAME, &name), Checkpoint::read).await? {
            Some(whole) if whole.id == id => return Ok(Sealing::Sealed),
            Some(_) => return Ok(Sealing::NameTaken),
            None if self.count_members(id).await? != count => return Ok(Sealing::Incomplete),
            None => {}
        }
        self.run(sql!("UPDATE checkpoints SET expires_at = NULL, sandbox_count = $2 WHERE id = $1", id, count)).await?;
        // The roots of its members name it only now that it is whole.
        let touch = "INSERT INTO unstored SELECT snapshot_id, $2, $3 FROM checkpoint_members WHERE checkpoint_id = $1
            ON CONFLICT (snapshot_id) DO UPDATE SET changes = $2";
        self.run(sql!(touch, id, i64::from_ne_bytes(aenv_api::id::random()), self.node)).await?;
        Ok(Sealing::Sealed)
    }

    /// The checkpoint becomes whole with its last member. If its name has been taken since, its ID is added to that.
    pub(crate) async fn import_member(&mut self, snapshot: &Snapshot, member: &StoredMember) -> Result<()> {
        let Checkpoint { id, name, sandbox_count, .. } = &member.checkpoint;
        let team = member.sandbox.team();
        let name = &qualified(&team, name);
        self.put_checkpoint(&member.checkpoint, &team, IMPORT_WITHIN).await?;
        self.put_member(id, snapshot, &member.sandbox, member.saved_at).await?;
        if self.count_members(id).await? == *sandbox_count {
            let name = if self.finds(sql!(WHOLE_BY_NAME, name)).await? { &format!("{name}-{id}") } else { name };
            let complete = "UPDATE checkpoints SET expires_at = NULL, name = $2 WHERE id = $1 AND expires_at > 0";
            self.run(sql!(complete, id, name)).await?;
        }
        Ok(())
    }
}
