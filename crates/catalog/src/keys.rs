//! API keys, of which only digests are kept.

use aenv_api::key::Key;
use sqlx::Row;

use crate::{
    Catalog, Result,
    query::{Query, time},
};

impl Catalog {
    /// The keys that work, oldest first, each with its digest.
    pub async fn keys(&self) -> Result<Vec<(Key, String)>> {
        let mut query = Query::default();
        query.push("SELECT * FROM api_keys WHERE is_revoked = 0 ORDER BY created_at, id", []);
        let read = |row: &sqlx::any::AnyRow| {
            let key = Key { id: row.try_get("id")?, name: row.try_get("name")?, created_at: time(row, "created_at")? };
            Ok((key, row.try_get("digest")?))
        };
        query.fetch(&self.readers, read).await
    }

    /// Adds a key, or replaces the one of its ID. The same key again changes nothing, so it stays revoked if it was.
    pub async fn put_key(&self, key: &Key, digest: &str) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO api_keys VALUES ($1, $2, $3, $4, 0) ON CONFLICT (id)
             DO UPDATE SET digest = $3, created_at = $4, is_revoked = 0 WHERE api_keys.digest <> $3",
        );
        query
            .bind(&key.id)
            .bind(&key.name)
            .bind(digest)
            .bind(key.created_at.as_microsecond())
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        sqlx::query("UPDATE api_keys SET is_revoked = 1 WHERE id = $1").bind(id).execute(&self.writer).await?;
        Ok(())
    }
}
