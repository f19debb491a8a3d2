//! What can be made again, and is kept while it is used: the snapshots that build steps and images gave, by what went into
//! them, and what registries have said about images.

use std::time::Duration;

use jiff::Timestamp;
use uuid::Uuid;

use crate::{
    Catalog, Released, Result, Snapshot,
    query::{first, parsed, time},
};

/// Begins the inputs of steps that were made from an image alone, and the names of facts about images.
const OF_IMAGE: &str = "image ";
/// A fact about an image begins with the second at which it was last used, in this many digits.
const TIME_DIGITS: usize = 12;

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
            change.put_build(snapshot, &self.team(), None, None, now).await?;
            let insert =
                "INSERT INTO cached_steps VALUES ($1, $2, $3) ON CONFLICT (input) DO UPDATE SET snapshot_id = $2";
            change.run(sql!(insert, input, snapshot.id, now)).await?;
        })?;
        Ok(released)
    }

    /// Lets go of up to a thousand of the steps that were last used before `before`.
    pub async fn expire_steps(&self, before: Timestamp) -> Result<Released> {
        self.expire_steps_where("input IS NOT NULL", before).await
    }

    /// Like [`Self::expire_steps`], for those whose input begins with `image `.
    pub async fn expire_image_steps(&self, before: Timestamp) -> Result<Released> {
        self.expire_steps_where(&format!("input LIKE '{OF_IMAGE}%'"), before).await
    }

    /// Like [`Self::expire_steps`], for all others.
    pub async fn expire_build_steps(&self, before: Timestamp) -> Result<Released> {
        self.expire_steps_where(&format!("input NOT LIKE '{OF_IMAGE}%'"), before).await
    }

    async fn expire_steps_where(&self, condition: &str, before: Timestamp) -> Result<Released> {
        let unused = format!(
            "snapshot_id IN (SELECT snapshot_id FROM cached_steps WHERE used_at < $1 AND {condition} LIMIT 1000)"
        );
        Ok(transact!(self, |change| change.delete_builds(&unused, before.into()).await?)?.1)
    }

    /// What was noted about an image under `key`, which now counts as used.
    pub async fn image_fact(&self, key: &str) -> Result<Option<String>> {
        let name = format!("{OF_IMAGE}{key}");
        let stored = self.one(sql!("SELECT value FROM facts WHERE name = $1", &name), first::<String>).await?;
        let Some((used_at, value)) = stored.as_ref().and_then(|stored| stored.split_at_checked(TIME_DIGITS)) else {
            return Ok(None);
        };
        let now = Timestamp::now();
        if *used_at < *stamp(now - Duration::from_secs(3600)) {
            let update = "UPDATE facts SET value = $3 WHERE name = $1 AND value = $2";
            // If this fails, the fact only expires sooner.
            let _ = self.change(|| sql!(update, &name, stored.as_ref(), &(stamp(now) + value))).await;
        }
        Ok(Some(value.to_owned()))
    }

    /// Without a value, removes the fact.
    pub async fn set_image_fact(&self, key: &str, value: Option<&str>) -> Result<()> {
        let name = format!("{OF_IMAGE}{key}");
        let insert = "INSERT INTO facts VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2";
        let statement = || match value {
            Some(value) => sql!(insert, &name, &(stamp(Timestamp::now()) + value)),
            None => sql!("DELETE FROM facts WHERE name = $1", &name),
        };
        self.change(statement).await.map(drop)
    }

    /// Removes up to a thousand of the facts about images that were last used before `before`. Says whether there were any.
    pub async fn expire_image_facts(&self, before: Timestamp) -> Result<bool> {
        // The scan is outside the transaction, where it would conflict with every change to a fact.
        let is_unused = format!("substr(value, 1, {TIME_DIGITS}) < $1");
        let select = format!("SELECT name FROM facts WHERE name LIKE '{OF_IMAGE}%' AND {is_unused} LIMIT 1000");
        let names = self.all(sql!(select, &stamp(before)), first::<String>).await?;
        if names.is_empty() {
            return Ok(false);
        }
        let delete = format!("DELETE FROM facts WHERE {is_unused} AND name IN");
        self.change(|| sql!(&delete, &stamp(before)).list(names.iter().map(Into::into))).await
    }
}

fn stamp(time: Timestamp) -> String {
    format!("{:0TIME_DIGITS$}", time.as_second().max(0))
}
