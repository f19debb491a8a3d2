//! API keys, of which only digests are kept.

use aenv_api::key::Key;
use sqlx::Row;

use crate::{Catalog, Result, query::time};

impl Catalog {
    /// The keys that work, oldest first, each with its digest.
    pub async fn keys(&self) -> Result<Vec<(Key, String)>> {
        let keys = self.all(sql!("SELECT * FROM api_keys WHERE is_revoked = 0 ORDER BY created_at, id"), |row| {
            let key = Key { id: row.try_get("id")?, name: row.try_get("name")?, created_at: time(row, "created_at")? };
            Ok((key, row.try_get("digest")?))
        });
        keys.await
    }

    /// Adds a key, or replaces the one of its ID. The same key again changes nothing, so it stays revoked if it was.
    pub async fn put_key(&self, key: &Key, digest: &str) -> Result<()> {
        let insert = "INSERT INTO api_keys VALUES ($1, $2, $3, $4, 0) ON CONFLICT (id)
            DO UPDATE SET digest = $3, created_at = $4, is_revoked = 0 WHERE api_keys.digest <> $3";
        self.change(|| sql!(insert, &key.id, &key.name, digest, key.created_at)).await.map(drop)
    }

    /// Says whether it was revoked, which the last key that works never is.
    pub async fn revoke_key(&self, id: &str) -> Result<bool> {
        let update = "UPDATE api_keys SET is_revoked = 1
            WHERE id = $1 AND EXISTS (SELECT 1 FROM api_keys WHERE id <> $1 AND is_revoked = 0)";
        self.change(|| sql!(update, id)).await
    }
}
