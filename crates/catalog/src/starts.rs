//! What sandboxes have been started from, how often, and when last. That includes the images that were started by name.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};

use crate::{
    Catalog, Cursor, Page, Released, Result, Snapshot, TemplateFilter,
    query::{Query, convert, first, time},
    reserve::Need,
};

/// What a sandbox was started from.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Started {
    /// The ID of a template, or of a snapshot without a name.
    Source(String),
    /// An image, with the inputs of the cached steps that hold its disk and any memory.
    Image { name: String, input: String, warm_input: String },
}

#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Starts {
    pub count: u64,
    pub last: Timestamp,
}

/// An image has one of these for each size and each digest at which its name was started.
#[non_exhaustive]
pub struct StartedImage {
    pub id: String,
    pub name: String,
    pub snapshot: Snapshot,
    pub created_at: Timestamp,
    pub starts: Starts,
    pub expires_at: Option<Timestamp>,
}

impl Starts {
    fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self { count: convert(row.try_get("total")?)?, last: time(row, "used_at")? })
    }
}

/// Of the time before this fact, in microseconds, nothing is known: starts were not counted, or the counts were not imported.
const SET_COUNTED_SINCE: &str =
    "INSERT INTO facts VALUES ('starts_counted_since', $1) ON CONFLICT (name) DO UPDATE SET value = $1";

/// Notes that earlier starts are unknown, so that nothing passes for unused on that account.
pub(crate) fn count_from_now() -> Query {
    sql!(SET_COUNTED_SINCE, &Timestamp::now().as_microsecond().to_string())
}

impl Catalog {
    /// Whether every start since `time` has been counted.
    pub(crate) async fn knows_starts_since(&self, time: Timestamp) -> Result<bool> {
        let since = self.fact("starts_counted_since").await?.and_then(|since| since.parse().ok());
        Ok(since.is_some_and(|since: i64| since <= time.as_microsecond()))
    }

    /// Adds to the counts of those that still exist. An image is kept for `image_retention` from now.
    pub async fn count_starts(&self, counts: &HashMap<Started, u32>, image_retention: Duration) -> Result<()> {
        let of_source = "INSERT INTO starts SELECT $1, $2, $3
            WHERE EXISTS (SELECT 1 FROM templates WHERE id = $1) OR EXISTS (SELECT 1 FROM builds WHERE snapshot_id = $1)
            ON CONFLICT (source) DO UPDATE SET total = starts.total + $2, used_at = $3";
        let of_image = "INSERT INTO started_images SELECT $1, $2, input, $4, $5, $6, $6, $7 FROM cached_steps
            WHERE input = $3 ON CONFLICT (name, input)
            DO UPDATE SET total = started_images.total + $5, warm_input = $4, used_at = $6, expires_at = $7";
        let now = Timestamp::now();
        let expires_at = now.checked_add(image_retention).ok();
        let counted = transact!(self, |change| {
            for (started, count) in counts {
                let statement = match started {
                    Started::Source(id) => sql!(of_source, id, *count, now),
                    Started::Image { name, input, warm_input } => {
                        sql!(of_image, &aenv_api::id::short(), name, input, warm_input, *count, now, expires_at)
                    }
                };
                change.run(statement).await?;
            }
        });
        counted.map(drop)
    }

    /// By source. Those that were never started are left out.
    pub async fn starts(&self, sources: &[&str]) -> Result<HashMap<String, Starts>> {
        let query = sql!("SELECT * FROM starts WHERE source IN").texts(sources);
        Ok(self.all(query, |row| Ok((row.try_get("source")?, Starts::read(row)?))).await?.into_iter().collect())
    }

    /// In the order of their names. They have no labels, and are never published.
    pub async fn started_images(
        &self,
        filter: &TemplateFilter,
        after: Option<Cursor>,
        limit: u32,
    ) -> Result<Page<StartedImage>> {
        if !filter.labels.is_empty() || filter.is_public {
            return Ok(Page { items: Vec::new(), next: None });
        }
        let (name, id) = after.as_ref().and_then(|cursor| cursor.1.rsplit_once(' ')).unwrap_or_default();
        let mut query = sql!(
            "SELECT i.*, c.snapshot_id, s.manifest FROM started_images i JOIN cached_steps c ON c.input = i.input
             JOIN snapshots s ON s.id = c.snapshot_id WHERE i.name >= $1 AND (i.name, i.id) > ($1, $2)",
            name,
            id
        );
        self.confine(&mut query, "AND s.team || '' = ?");
        if let Some(name) = &filter.name {
            query.push("AND (i.name = ? OR i.id = ?)", [name.into(), name.into()]);
        }
        if let Some(prefix) = &filter.prefix {
            query.push("AND substr(i.name, 1, length(?)) = ?", [prefix.into(), prefix.into()]);
        }
        if let Some(time) = filter.made_before {
            query.push("AND i.created_at < ?", [time.into()]);
        }
        if let Some(time) = filter.unused_since {
            query.push("AND i.used_at < ?", [time.into()]);
        }
        query.push("ORDER BY i.name, i.id LIMIT ?", [(i64::from(limit) + 1).into()]);
        let images = self.all(query, |row| {
            Ok(StartedImage {
                id: row.try_get("id")?,
                name: row.try_get("name")?,
                snapshot: Snapshot::read(row)?,
                created_at: time(row, "created_at")?,
                starts: Starts::read(row)?,
                expires_at: time(row, "expires_at").ok(),
            })
        });
        Ok(Page::new(images.await?, limit, |image| Cursor(0, format!("{} {}", image.name, image.id))))
    }

    /// Forgets an image by its name or ID, and lets go of what no other name leads to. Returns nothing if there is none.
    pub async fn delete_started_image(&self, name: &str) -> Result<Option<Released>> {
        let delete = "DELETE FROM started_images WHERE (name = $1 OR id = $1) AND EXISTS (SELECT 1 FROM cached_steps c
            JOIN snapshots s ON s.id = c.snapshot_id WHERE c.input = started_images.input AND s.team || '' = $2)
            RETURNING input, warm_input";
        let step = "snapshot_id = (SELECT snapshot_id FROM cached_steps WHERE input = $1)";
        let (is_found, released) = transact!(self, Need::Vital, |change| {
            let inputs: Vec<(String, String)> = change
                .all(sql!(delete, name, &self.team()), |row| Ok((first(row)?, row.try_get("warm_input")?)))
                .await?;
            for (input, warm_input) in &inputs {
                if !change.finds(sql!("SELECT 1 FROM started_images WHERE input = $1 LIMIT 1", input)).await? {
                    change.delete_builds(step, input.into()).await?;
                    change.delete_builds(step, warm_input.into()).await?;
                }
            }
            !inputs.is_empty()
        })?;
        Ok(is_found.then_some(released))
    }

    /// Deletes up to a thousand of the snapshots without a name that were neither taken nor started since `before`.
    pub async fn expire_unnamed_snapshots(&self, before: Timestamp) -> Result<Released> {
        if !self.knows_starts_since(before).await? {
            return Ok(Released::default());
        }
        let unused = "snapshot_id IN (SELECT snapshot_id FROM builds b
            WHERE sandbox_id IS NOT NULL AND template_id IS NULL AND created_at < $1
            AND NOT EXISTS (SELECT 1 FROM starts WHERE source = b.snapshot_id AND used_at >= $1) LIMIT 1000)";
        Ok(transact!(self, |change| change.delete_builds(unused, before.into()).await?)?.1)
    }
}
