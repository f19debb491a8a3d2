//! API keys, of which only digests are kept.

use aenv_api::{
    key::Key,
    team::{Role, Team},
};
use sqlx::{Row, any::AnyRow};

use crate::{
    Catalog, Result,
    query::{parsed, time},
};

/// Begins the stored digest of a key that has fewer rights than all keys once had. A gateway of the first release may
/// still be running, and then knows no such key.
const RESTRICTED: &str = "restricted ";

/// A key that works.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct KnownKey {
    pub key: Key,
    pub digest: String,
    pub team: Team,
    pub role: Role,
}

impl KnownKey {
    fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self {
            key: Key { id: row.try_get("id")?, name: row.try_get("name")?, created_at: time(row, "created_at")? },
            digest: row.try_get::<String, _>("digest")?.trim_start_matches(RESTRICTED).to_owned(),
            team: parsed(row, "team")?,
            // A role of a later release gets the fewest rights.
            role: parsed(row, "role").unwrap_or(Role::ReadOnly),
        })
    }
}

impl Catalog {
    /// The keys that work, oldest first, each with its digest.
    pub async fn keys(&self) -> Result<Vec<(Key, String)>> {
        Ok(self.known_keys().await?.into_iter().map(|known| (known.key, known.digest)).collect())
    }

    /// Like [`Self::keys`], with their rights.
    pub async fn known_keys(&self) -> Result<Vec<KnownKey>> {
        let mut query = sql!("SELECT * FROM api_keys WHERE is_revoked = 0");
        self.confine(&mut query, "AND team = ?");
        query.push("ORDER BY created_at, id", []);
        self.all(query, KnownKey::read).await
    }

    /// Adds an administrator's key, or replaces the one of its ID. The same key again changes nothing, so it stays revoked
    /// if it was.
    pub async fn put_key(&self, key: &Key, digest: &str) -> Result<()> {
        let insert = "INSERT INTO api_keys (id, name, digest, created_at, is_revoked) VALUES ($1, $2, $3, $4, 0)
            ON CONFLICT (id) DO UPDATE SET digest = $3, created_at = $4, is_revoked = 0 WHERE api_keys.digest <> $3";
        self.change(|| sql!(insert, &key.id, &key.name, digest, key.created_at)).await.map(drop)
    }

    /// Adds a key of this handle's team. False if there is no such team.
    pub async fn add_key(&self, key: &Key, digest: &str, role: Role) -> Result<bool> {
        let insert = "INSERT INTO api_keys SELECT $1, $2, $3, $4, 0, name, $6 FROM teams WHERE name = $5";
        let team = self.team();
        let mark = if team.is_default() && role == Role::Admin { "" } else { RESTRICTED };
        let digest = format!("{mark}{digest}");
        self.change(|| sql!(insert, &key.id, &key.name, &digest, key.created_at, &team, role.as_str())).await
    }

    /// Says whether it was revoked, which the last administrator's key never is.
    pub async fn revoke_key(&self, id: &str) -> Result<bool> {
        let update = "UPDATE api_keys SET is_revoked = 1
            WHERE id = $1 AND EXISTS (SELECT 1 FROM api_keys WHERE id <> $1 AND is_revoked = 0 AND role = 'admin')";
        self.change(|| sql!(update, id)).await
    }
}
