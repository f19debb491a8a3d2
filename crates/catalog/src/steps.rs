//! The disks that build steps made, by what went into them.

use jiff::Timestamp;
use uuid::Uuid;

use crate::{
    Catalog, Released, Result, Snapshot,
    builds::{delete_builds, insert_build},
    query::parsed,
};

impl Catalog {
    /// The snapshot that was made from `input`, which now counts as used.
    pub async fn cached_step(&self, input: &str) -> Result<Option<Uuid>> {
        let update = sqlx::query("UPDATE cached_steps SET used_at = $2 WHERE input = $1 RETURNING snapshot_id");
        let row = update.bind(input).bind(Timestamp::now().as_microsecond()).fetch_optional(&self.writer).await?;
        row.map(|row| parsed(&row, "snapshot_id")).transpose()
    }

    /// Keeps `snapshot` in place of any that was made from the same `input`.
    pub async fn put_cached_step(&self, input: &str, snapshot: &Snapshot) -> Result<Released> {
        let (mut transaction, mut released, now) = (self.writer.begin().await?, Released::default(), Timestamp::now());
        let earlier = "snapshot_id = (SELECT snapshot_id FROM cached_steps WHERE input = $1)";
        delete_builds(&mut transaction, &mut released, earlier, input).await?;
        insert_build(&mut transaction, snapshot, None, None, now).await?;
        let insert = sqlx::query("INSERT INTO cached_steps VALUES ($1, $2, $3)").bind(input);
        insert.bind(snapshot.id.to_string()).bind(now.as_microsecond()).execute(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(released)
    }

    /// Lets go of the steps that were last used before `before`.
    pub async fn expire_steps(&self, before: Timestamp) -> Result<Released> {
        let (mut transaction, mut released) = (self.writer.begin().await?, Released::default());
        let unused = "snapshot_id IN (SELECT snapshot_id FROM cached_steps WHERE used_at < CAST($1 AS BIGINT))";
        delete_builds(&mut transaction, &mut released, unused, &before.as_microsecond().to_string()).await?;
        transaction.commit().await?;
        Ok(released)
    }
}
