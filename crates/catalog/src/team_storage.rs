//! What each team takes of the store. Adding that up reads all of the team's snapshots, so it is measured from time to time.

use std::collections::{HashMap, HashSet};

use aenv_api::team::Team;
use aenv_store::Location;
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};
use uuid::Uuid;

use crate::{
    Catalog, Result,
    change::Change,
    query::{Query, convert, first, from_json, parsed},
    reserve::Need,
    sandboxes::metadata_value,
    teams::TEAM_OF_SANDBOX,
};

const AT_ONCE: i64 = 500;
const LATEST: &str = "SELECT bytes FROM storage_samples WHERE team = $1 ORDER BY measured_at DESC LIMIT 1";

/// The blobs that have been counted, and their size. A blob that is only in a registry takes none of the store.
#[derive(Default)]
struct Sum {
    counted: HashSet<Uuid>,
    bytes: u64,
}

impl Sum {
    fn add(&mut self, blob: Uuid, location: &Location) {
        if let Location::Stored { size, .. } = location
            && self.counted.insert(blob)
        {
            self.bytes += size;
        }
    }
}

fn read_blob(row: &AnyRow) -> Result<(String, Uuid, Location)> {
    Ok((first(row)?, parsed(row, "blob_id")?, from_json(row, "location")?))
}

fn blobs_of(snapshots: &[&str]) -> Query {
    sql!("SELECT b.snapshot_id, l.* FROM snapshot_blobs b JOIN locations l ON l.blob_id = b.blob_id WHERE b.snapshot_id IN")
        .texts(snapshots)
}

impl Catalog {
    /// What this handle's team took when it was last measured.
    pub async fn measured_storage(&self) -> Result<u64> {
        Ok(self.one(sql!(LATEST, &self.team()), |row| convert(row.try_get(0)?)).await?.unwrap_or_default())
    }

    /// Measures what this handle's team takes, and notes it. Cached build steps do not count, since users cannot delete them.
    pub async fn measure_storage(&self) -> Result<u64> {
        // A template that was published and deleted may live on under another team's sandbox, and is then not counted.
        let page = &format!(
            "SELECT id FROM snapshots s WHERE team = $1 AND id > $2 AND (
               EXISTS (SELECT 1 FROM builds WHERE snapshot_id = s.id) AND NOT EXISTS (SELECT 1 FROM cached_steps c
                 WHERE c.snapshot_id = s.id AND NOT EXISTS (SELECT 1 FROM started_images i WHERE i.input = c.input))
               OR EXISTS (SELECT 1 FROM volumes WHERE snapshot_id = s.id)
               OR NOT EXISTS (SELECT 1 FROM builds WHERE snapshot_id = s.id)
                 AND EXISTS (SELECT 1 FROM sandboxes WHERE snapshot_id = s.id AND {TEAM_OF_SANDBOX} = $1)
             ) ORDER BY id LIMIT $3"
        );
        let team = self.team();
        let mut sum = Sum::default();
        let mut last = String::new();
        loop {
            let mut snapshots: Vec<String> = self.all(sql!(page, &team, &last, AT_ONCE), first).await?;
            let ids = Vec::from_iter(snapshots.iter().map(String::as_str));
            for (_, blob, location) in self.all(blobs_of(&ids), read_blob).await? {
                sum.add(blob, &location);
            }
            let Some(next) = snapshots.pop() else { break };
            last = next;
        }
        if self.measured_storage().await? != sum.bytes {
            let ((), _) = transact!(self, Need::Optional, |change| change.note_storage(&team, sum.bytes).await?)?;
        }
        Ok(sum.bytes)
    }

    /// What paused sandboxes add to their templates and images, by their team and their value of a key of the metadata.
    pub(crate) async fn paused_storage(&self, key: &str) -> Result<HashMap<(Team, Option<String>), u64>> {
        let mut sums = HashMap::<_, Sum>::new();
        let mut last = String::new();
        loop {
            let mut page = sql!(
                format!("SELECT *, {TEAM_OF_SANDBOX} AS team FROM sandboxes WHERE state || '' = 'paused' AND id > $1"),
                &last
            );
            self.confine_sandboxes(&mut page);
            page.push("ORDER BY id LIMIT ?", [AT_ONCE.into()]);
            let read = |row: &AnyRow| {
                let text = |column| row.try_get::<String, _>(column);
                Ok((text("id")?, text("snapshot_id")?, parsed::<Team>(row, "team")?, text("metadata")?))
            };
            let sandboxes = self.all(page, read).await?;
            let Some((next, ..)) = sandboxes.last() else { break };
            last.clone_from(next);

            let mut own = blobs_of(&Vec::from_iter(sandboxes.iter().map(|(_, snapshot, ..)| snapshot.as_str())));
            own.push(
                "AND NOT EXISTS (SELECT 1 FROM snapshot_blobs o JOIN builds t ON t.snapshot_id = o.snapshot_id
                 WHERE o.blob_id = b.blob_id AND t.sandbox_id IS NULL
                 AND NOT EXISTS (SELECT 1 FROM checkpoint_members m WHERE m.snapshot_id = o.snapshot_id))",
                [],
            );
            let mut blobs = HashMap::<String, Vec<_>>::new();
            for (snapshot, blob, location) in self.all(own, read_blob).await? {
                blobs.entry(snapshot).or_default().push((blob, location));
            }
            for (_, snapshot, team, metadata) in sandboxes {
                let sum = sums.entry((team, metadata_value(&metadata, key))).or_default();
                for (blob, location) in blobs.get(&snapshot).into_iter().flatten() {
                    sum.add(*blob, location);
                }
            }
        }
        Ok(sums.into_iter().map(|(group, sum)| (group, sum.bytes)).collect())
    }
}

impl Change<'_> {
    pub(crate) async fn note_storage(&mut self, team: &Team, bytes: u64) -> Result<()> {
        let insert = "INSERT INTO storage_samples VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        self.run(sql!(insert, team, Timestamp::now(), bytes.cast_signed())).await.map(drop)
    }
}
