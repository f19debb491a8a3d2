//! What of the catalog is in the store, and the records from which it can be rebuilt.

use std::collections::BTreeMap;

use aenv_store::Location;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Row};
use uuid::Uuid;

use crate::{
    Catalog, Reference, Result, Sandbox, Snapshot,
    query::{damaged, parsed},
};

/// All that the catalog knows of one snapshot. This is a stored format: fields are only ever added, with defaults.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// As the catalog has it, so that its own version is checked.
    pub manifest: String,
    pub locations: BTreeMap<Uuid, Location>,
    /// The blobs that were converted from images, by their inputs.
    pub conversions: BTreeMap<String, Uuid>,
    pub build: Option<StoredBuild>,
    /// The sandboxes that are paused as this snapshot.
    pub paused: Vec<Sandbox>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredBuild {
    /// Its template's ID and name.
    pub template: Option<(String, String)>,
    pub tags: Vec<String>,
    pub sandbox_id: Option<String>,
    pub created_at: Timestamp,
}

/// A snapshot whose root is behind, and how many changes it had when it was listed.
#[derive(Clone, Copy)]
pub struct Unstored {
    pub snapshot: Uuid,
    changes: i64,
}

impl Catalog {
    pub async fn unstored(&self) -> Result<Vec<Unstored>> {
        let rows = sqlx::query("SELECT * FROM unstored").fetch_all(&self.readers).await?;
        rows.iter()
            .map(|row| Ok(Unstored { snapshot: parsed(row, "snapshot_id")?, changes: row.try_get("changes")? }))
            .collect()
    }

    /// Notes that the root is up to date, unless the snapshot has changed again.
    pub async fn mark_stored(&self, Unstored { snapshot, changes }: Unstored) -> Result<()> {
        let query = sqlx::query("DELETE FROM unstored WHERE snapshot_id = $1 AND changes = $2");
        query.bind(snapshot.to_string()).bind(changes).execute(&self.writer).await?;
        Ok(())
    }

    /// Asks for a snapshot's root to be written again or, if there is no such snapshot, removed.
    pub async fn mark_unstored(&self, snapshot: Uuid) -> Result<()> {
        sqlx::query("INSERT INTO changed VALUES ($1)").bind(snapshot.to_string()).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn is_stored(&self, snapshot: Uuid) -> Result<bool> {
        let query = sqlx::query("SELECT 1 FROM unstored WHERE snapshot_id = $1").bind(snapshot.to_string());
        Ok(query.fetch_optional(&self.readers).await?.is_none())
    }

    /// How many snapshots would be lost with this host.
    pub async fn unstored_count(&self) -> Result<u64> {
        let query = sqlx::query("SELECT COUNT(*) FROM unstored JOIN snapshots ON id = snapshot_id");
        Ok(query.fetch_one(&self.readers).await?.try_get::<i64, _>(0)?.unsigned_abs())
    }

    /// The locations of those of the blobs that have one.
    pub async fn locations(&self, blobs: &[Uuid]) -> Result<BTreeMap<Uuid, Location>> {
        // Written out, since it holds nothing but UUIDs.
        let list: String = blobs.iter().map(|blob| format!(", '{blob}'")).collect();
        let query = sqlx::raw_sql(AssertSqlSafe(format!("SELECT * FROM locations WHERE blob_id IN (''{list})")));
        let location = |row| serde_json::from_str(&Row::try_get::<String, _>(row, "location")?).map_err(damaged);
        query.fetch_all(&self.readers).await?.iter().map(|row| Ok((parsed(row, "blob_id")?, location(row)?))).collect()
    }

    pub async fn put_locations(&self, locations: &BTreeMap<Uuid, Location>) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        insert_locations(&mut transaction, locations).await?;
        Ok(transaction.commit().await?)
    }

    /// Whether the catalog counts on finding a blob in the store, although no root that is up to date holds it there.
    pub async fn needs_holding(&self, blob: Uuid) -> Result<bool> {
        let query = sqlx::query(
            "SELECT 1 FROM locations WHERE blob_id = $1 AND NOT EXISTS (SELECT 1 FROM snapshot_blobs b
             WHERE b.blob_id = $1 AND NOT EXISTS (SELECT 1 FROM unstored u WHERE u.snapshot_id = b.snapshot_id))",
        );
        Ok(query.bind(blob.to_string()).fetch_optional(&self.readers).await?.is_some())
    }

    pub async fn entry(&self, snapshot: &Snapshot) -> Result<Entry> {
        let id = snapshot.id.to_string();
        let conversions =
            "SELECT c.* FROM conversions c JOIN snapshot_blobs b ON b.blob_id = c.blob_id WHERE snapshot_id = $1";
        let conversions = sqlx::query(conversions).bind(&id).fetch_all(&self.readers).await?;
        let paused = sqlx::query("SELECT * FROM sandboxes WHERE snapshot_id = $1 AND state = 'paused'").bind(&id);
        let tags = self.tags(snapshot.id).await?;
        Ok(Entry {
            manifest: serde_json::to_string(&snapshot.manifest).map_err(damaged)?,
            locations: self.locations(&snapshot.manifest.blobs().collect::<Vec<_>>()).await?,
            conversions: conversions
                .iter()
                .map(|row| Ok((row.try_get("input")?, parsed(row, "blob_id")?)))
                .collect::<Result<_>>()?,
            build: self.build(Reference::Build(snapshot.id)).await?.map(|build| StoredBuild {
                template: build.template,
                tags,
                sandbox_id: build.sandbox_id,
                created_at: build.created_at,
            }),
            paused: paused.fetch_all(&self.readers).await?.iter().map(Sandbox::read).collect::<Result<_>>()?,
        })
    }

    /// Adds a snapshot from the store, unless it is known or was deleted here. A tag or a sandbox that two entries claim
    /// goes to the newer. Returns whether it was added; the caller then has its blobs pinned.
    pub async fn import(&self, snapshot: &Snapshot, entry: &Entry) -> Result<bool> {
        let id = snapshot.id.to_string();
        let mut transaction = self.writer.begin().await?;
        let known = "SELECT 1 FROM snapshots WHERE id = $1 UNION SELECT 1 FROM unstored WHERE snapshot_id = $1";
        if sqlx::query(known).bind(&id).fetch_optional(&mut *transaction).await?.is_some() {
            return Ok(false);
        }
        snapshot.insert(&mut transaction).await?;
        insert_locations(&mut transaction, &entry.locations).await?;
        for (input, blob) in &entry.conversions {
            let insert = sqlx::query("INSERT INTO conversions VALUES ($1, $2) ON CONFLICT DO NOTHING");
            insert.bind(input).bind(blob.to_string()).execute(&mut *transaction).await?;
        }
        // A cached step has neither, and is not worth keeping without its input.
        if let Some(build) = entry.build.as_ref().filter(|build| build.template.is_some() || build.sandbox_id.is_some())
        {
            let (created_at, mut template_id) = (build.created_at.as_microsecond(), None::<String>);
            if let Some((id, name)) = &build.template {
                let insert = "INSERT INTO templates (id, name, created_at) VALUES ($1, $2, $3)
                    ON CONFLICT (name) DO UPDATE SET name = $2 RETURNING id";
                let row = sqlx::query(insert).bind(id).bind(name).bind(created_at).fetch_one(&mut *transaction).await?;
                template_id = row.try_get(0)?;
            }
            let insert = sqlx::query(
                "INSERT INTO builds (snapshot_id, template_id, sandbox_id, created_at) VALUES ($1, $2, $3, $4)",
            );
            insert
                .bind(&id)
                .bind(&template_id)
                .bind(&build.sandbox_id)
                .bind(created_at)
                .execute(&mut *transaction)
                .await?;
            for tag in &build.tags {
                let insert = "INSERT INTO tags (template_id, tag, snapshot_id) VALUES ($1, $2, $3)
                    ON CONFLICT (template_id, tag) DO UPDATE SET snapshot_id = $3
                    WHERE (SELECT created_at FROM builds WHERE snapshot_id = tags.snapshot_id) < $4";
                sqlx::query(insert)
                    .bind(&template_id)
                    .bind(tag)
                    .bind(&id)
                    .bind(created_at)
                    .execute(&mut *transaction)
                    .await?;
            }
        }
        let mut released = crate::Released::default();
        for sandbox in &entry.paused {
            let later = "SELECT 1 FROM sandboxes WHERE id = $1 AND (state <> 'paused' OR end_at >= $2)";
            let later = sqlx::query(later).bind(&sandbox.id).bind(sandbox.end_at.as_microsecond());
            if later.fetch_optional(&mut *transaction).await?.is_none() {
                sandbox.replace(&mut transaction, &mut released).await?;
            }
        }
        // Its root says all this already. If nothing refers to it, removing it has that root removed too.
        sqlx::query("DELETE FROM unstored WHERE snapshot_id = $1").bind(&id).execute(&mut *transaction).await?;
        released.collect(&mut transaction, &id).await?;
        transaction.commit().await?;
        Ok(true)
    }
}

async fn insert_locations(connection: &mut sqlx::AnyConnection, locations: &BTreeMap<Uuid, Location>) -> Result<()> {
    for (blob, location) in locations {
        let insert =
            sqlx::query("INSERT INTO locations VALUES ($1, $2) ON CONFLICT (blob_id) DO UPDATE SET location = $2");
        insert
            .bind(blob.to_string())
            .bind(serde_json::to_string(location).map_err(damaged)?)
            .execute(&mut *connection)
            .await?;
    }
    Ok(())
}
