//! Snapshots, and the blobs that they keep alive.

use aenv_store::Manifest;
use sqlx::{AnyConnection, Row, any::AnyRow};
use uuid::Uuid;

use crate::{
    Catalog, Result,
    query::{damaged, parsed},
};

#[derive(Debug, Clone, PartialEq)]
pub struct Snapshot {
    pub id: Uuid,
    pub manifest: Manifest,
}

/// What a change let go of.
#[derive(Debug, Default)]
#[must_use]
pub struct Released {
    /// Snapshots that users can no longer start from.
    pub builds: Vec<Uuid>,
    /// Blobs that lost a reference, which may have been their last.
    pub blobs: Vec<Uuid>,
}

impl Snapshot {
    pub(crate) fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self { id: parsed(row, "snapshot_id")?, manifest: Manifest::parse(&row.try_get::<String, _>("manifest")?)? })
    }

    /// Adds the snapshot unless it is there. The caller has its blobs pinned and synced.
    pub(crate) async fn insert(&self, connection: &mut AnyConnection) -> Result<()> {
        let manifest = serde_json::to_string(&self.manifest).map_err(damaged)?;
        let insert = sqlx::query("INSERT INTO snapshots VALUES ($1, $2) ON CONFLICT DO NOTHING");
        if insert.bind(self.id.to_string()).bind(manifest).execute(&mut *connection).await?.rows_affected() == 0 {
            return Ok(());
        }
        let rows: Vec<_> = self.manifest.blobs().map(|blob| format!("('{}', '{blob}')", self.id)).collect();
        // One statement for all, written out because it holds nothing but UUIDs.
        let insert = format!("INSERT INTO snapshot_blobs VALUES {} ON CONFLICT DO NOTHING", rows.join(", "));
        sqlx::raw_sql(sqlx::AssertSqlSafe(insert)).execute(connection).await?;
        Ok(())
    }
}

impl Released {
    /// Removes a snapshot if nothing refers to it any more.
    pub(crate) async fn collect(&mut self, connection: &mut AnyConnection, snapshot: &str) -> Result<()> {
        let blobs = sqlx::query(
            "DELETE FROM snapshot_blobs WHERE snapshot_id = $1
             AND NOT EXISTS (SELECT 1 FROM builds WHERE snapshot_id = $1)
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE snapshot_id = $1) RETURNING blob_id",
        );
        let blobs = blobs.bind(snapshot).fetch_all(&mut *connection).await?;
        if !blobs.is_empty() {
            sqlx::query("DELETE FROM snapshots WHERE id = $1").bind(snapshot).execute(connection).await?;
        }
        for row in &blobs {
            self.blobs.push(parsed(row, "blob_id")?);
        }
        Ok(())
    }
}

impl Catalog {
    pub async fn snapshot(&self, id: Uuid) -> Result<Option<Snapshot>> {
        let query = sqlx::query("SELECT id AS snapshot_id, manifest FROM snapshots WHERE id = $1").bind(id.to_string());
        query.fetch_optional(&self.readers).await?.as_ref().map(Snapshot::read).transpose()
    }

    /// Whether any snapshot needs the blob.
    pub async fn refers_to(&self, blob: Uuid) -> Result<bool> {
        let query = sqlx::query("SELECT 1 FROM snapshot_blobs WHERE blob_id = $1 LIMIT 1").bind(blob.to_string());
        Ok(query.fetch_optional(&self.readers).await?.is_some())
    }

    /// The layer that was made from `input`. Its blob may be gone since.
    pub async fn conversion(&self, input: &str) -> Result<Option<Uuid>> {
        let query = sqlx::query("SELECT blob_id FROM conversions WHERE input = $1").bind(input);
        query.fetch_optional(&self.readers).await?.map(|row| parsed(&row, "blob_id")).transpose()
    }

    pub async fn put_conversion(&self, input: &str, blob: Uuid) -> Result<()> {
        let query =
            sqlx::query("INSERT INTO conversions VALUES ($1, $2) ON CONFLICT (input) DO UPDATE SET blob_id = $2");
        query.bind(input).bind(blob.to_string()).execute(&self.writer).await?;
        Ok(())
    }

    /// Forgets where a blob is and what it was made from.
    pub async fn forget_blob(&self, blob: Uuid) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        for statement in ["DELETE FROM conversions WHERE blob_id = $1", "DELETE FROM locations WHERE blob_id = $1"] {
            sqlx::query(statement).bind(blob.to_string()).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }
}
