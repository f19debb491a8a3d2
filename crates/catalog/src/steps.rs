//! The disks that build steps made, by what went into them.

use jiff::Timestamp;
use uuid::Uuid;

use crate::{
    Catalog, Released, Result, Snapshot,
    query::{first, parsed, time},
};

impl Catalog {
    /// The snapshot that was made from `input`, which now counts as used.
    pub async fn cached_step(&self, input: &str) -> Result<Option<Uuid>> {
        // Every start from an image asks, so the time is kept only to the hour.
        let (now, found) = (Timestamp::now(), sql!("SELECT * FROM cached_steps WHERE input = $1", input));
        let found = self.one(found, |row| Ok((parsed(row, "snapshot_id")?, time(row, "used_at")?)));
        match found.await? {
            Some((_, used_at)) if now.duration_since(used_at).as_hours() > 0 => {
                let update = "UPDATE cached_steps SET used_at = $2 WHERE input = $1 RETURNING snapshot_id";
                Ok(transact!(self, |change| change.one(sql!(update, input, now), first).await?)?.0)
            }
            found => Ok(found.map(|(snapshot, _)| snapshot)),
        }
    }

    /// Keeps `snapshot` in place of any that was made from the same `input`.
    pub async fn put_cached_step(&self, input: &str, snapshot: &Snapshot) -> Result<Released> {
        let ((), released) = transact!(self, |change| {
            let now = Timestamp::now();
            change
                .delete_builds("snapshot_id = (SELECT snapshot_id FROM cached_steps WHERE input = $1)", input.into())
                .await?;
            change.put_build(snapshot, None, None, now).await?;
            let insert =
                "INSERT INTO cached_steps VALUES ($1, $2, $3) ON CONFLICT (input) DO UPDATE SET snapshot_id = $2";
            change.run(sql!(insert, input, snapshot.id, now)).await?;
        })?;
        Ok(released)
    }

    /// Lets go of the steps that were last used before `before`.
    pub async fn expire_steps(&self, before: Timestamp) -> Result<Released> {
        let unused = "snapshot_id IN (SELECT snapshot_id FROM cached_steps WHERE used_at < $1 LIMIT 1000)";
        Ok(transact!(self, |change| change.delete_builds(unused, before.into()).await?)?.1)
    }
}
