//! How much of the store each template takes, and each kind of thing.

use std::collections::HashMap;

use aenv_api::{
    dataset::{Size, StoreUse},
    storage::Storage,
};
use aenv_store::Location;
use sqlx::{Row, any::AnyRow};

use crate::{Catalog, Result, query::from_json};

/// Each kind, when the snapshot `s` is of it, and a query that counts them. The last takes what the others leave.
const KINDS: [(&str, &str, &str); 7] = [
    (
        "templates",
        "JOIN builds b ON b.snapshot_id = s.snapshot_id AND b.template_id IS NOT NULL AND b.sandbox_id IS NULL",
        "SELECT COUNT(DISTINCT template_id) FROM builds WHERE sandbox_id IS NULL",
    ),
    (
        "images",
        "JOIN cached_steps c ON c.snapshot_id = s.snapshot_id JOIN started_images i ON i.input = c.input",
        "SELECT COUNT(*) FROM started_images",
    ),
    (
        "snapshots",
        "JOIN builds b ON b.snapshot_id = s.snapshot_id AND b.sandbox_id IS NOT NULL",
        "SELECT COUNT(*) FROM builds WHERE sandbox_id IS NOT NULL",
    ),
    (
        "checkpoints",
        "JOIN checkpoint_members m ON m.snapshot_id = s.snapshot_id",
        "SELECT COUNT(*) FROM checkpoints WHERE expires_at IS NULL",
    ),
    (
        "volumes",
        "JOIN volumes v ON v.snapshot_id = s.snapshot_id OR v.fallback_id = s.snapshot_id",
        "SELECT COUNT(*) FROM volumes",
    ),
    (
        "sandboxes",
        "JOIN sandboxes x ON x.snapshot_id = s.snapshot_id",
        "SELECT COUNT(*) FROM sandboxes WHERE snapshot_id IS NOT NULL",
    ),
    (
        "cache",
        "",
        "SELECT COUNT(*) FROM cached_steps c WHERE NOT EXISTS (SELECT 1 FROM started_images WHERE input = c.input)",
    ),
];
const BLOBS_AT_ONCE: usize = 5000;

impl Catalog {
    /// By the ID of each template.
    pub async fn template_sizes(&self, template_ids: &[&str]) -> Result<HashMap<String, Size>> {
        self.sizes("b.template_id", template_ids).await
    }

    /// By the ID of each snapshot, which must belong to no template.
    pub async fn snapshot_sizes(&self, snapshot_ids: &[&str]) -> Result<HashMap<String, Size>> {
        self.sizes("b.snapshot_id", snapshot_ids).await
    }

    async fn sizes(&self, owner: &str, ids: &[&str]) -> Result<HashMap<String, Size>> {
        // A build's cached steps have all of its layers, and expire by themselves, so they share nothing.
        let mut query = sql!(format!(
            "SELECT mine.owner, l.location, CASE WHEN EXISTS (
               SELECT 1 FROM snapshot_blobs o LEFT JOIN builds b ON b.snapshot_id = o.snapshot_id
               WHERE o.blob_id = mine.blob_id AND COALESCE(b.template_id, o.snapshot_id) <> mine.owner
               AND NOT EXISTS (SELECT 1 FROM cached_steps c WHERE c.snapshot_id = o.snapshot_id
                 AND NOT EXISTS (SELECT 1 FROM started_images i WHERE i.input = c.input))
             ) THEN 'shared' ELSE 'own' END AS share
             FROM (SELECT DISTINCT {owner} AS owner, s.blob_id FROM builds b
               JOIN snapshot_blobs s ON s.snapshot_id = b.snapshot_id WHERE {owner} IN"
        ))
        .texts(ids);
        query.push(") mine LEFT JOIN locations l ON l.blob_id = mine.blob_id", []);
        let read = |row: &AnyRow| {
            let is_stored = row.try_get::<Option<String>, _>("location")?.is_some();
            let location = is_stored.then(|| from_json::<Location>(row, "location")).transpose()?;
            Ok((row.try_get("owner")?, location, row.try_get::<String, _>("share")? == "shared"))
        };
        let mut sizes = HashMap::<String, Size>::new();
        for (owner, location, is_shared) in self.all(query, read).await? {
            let size = sizes.entry(owner).or_default();
            match location {
                None => size.storage = Storage::Local,
                Some(location) if is_shared => size.shared_bytes += location.size(),
                Some(location) => size.own_bytes += location.size(),
            }
        }
        Ok(sizes)
    }

    /// Reads every blob's row, a page at a time.
    pub async fn store_use(&self) -> Result<Vec<StoreUse>> {
        let mut uses = Vec::new();
        let mut cases = String::new();
        for (kind, join, count) in KINDS {
            let mut entry = StoreUse::default();
            entry.kind = kind.to_owned();
            entry.count = self.count(sql!(count)).await? as u64;
            uses.push(entry);
            cases += &format!(
                " WHEN (SELECT 1 FROM snapshot_blobs s {join} WHERE s.blob_id = l.blob_id LIMIT 1) = 1 THEN '{kind}'"
            );
        }
        let page = format!(
            "SELECT l.*, CASE {cases} ELSE '' END AS kind FROM locations l WHERE blob_id > $1 ORDER BY blob_id LIMIT $2"
        );
        let read = |row: &AnyRow| Ok((row.try_get("blob_id")?, from_json(row, "location")?, row.try_get("kind")?));
        let mut last = String::new();
        loop {
            let blobs: Vec<(String, Location, String)> =
                self.all(sql!(&page, &last, BLOBS_AT_ONCE as i64), read).await?;
            let is_last_page = blobs.len() < BLOBS_AT_ONCE;
            for (blob, location, kind) in blobs {
                last = blob;
                let Some(entry) = uses.iter_mut().find(|entry| entry.kind == kind) else { continue };
                match location {
                    Location::Stored { size, .. } => entry.bytes += size,
                    Location::Registry { size, .. } => entry.registry_bytes += size,
                }
            }
            if is_last_page {
                return Ok(uses);
            }
        }
    }
}
