//! Where blobs are, what they were made from, and which nodes are reading them.

use std::collections::BTreeMap;

use aenv_store::Location;
use sqlx::any::AnyRow;
use uuid::Uuid;

use crate::{
    Catalog, Result,
    change::Change,
    query::{Query, first, from_json, parsed, to_json},
    reserve::Need,
};

type Locations = BTreeMap<Uuid, Location>;

fn select_locations(blobs: &[Uuid]) -> Query {
    sql!("SELECT * FROM locations WHERE blob_id IN").list(blobs.iter().chain([&Uuid::nil()]).map(|blob| (*blob).into()))
}

fn read_location(row: &AnyRow) -> Result<(Uuid, Location)> {
    Ok((parsed(row, "blob_id")?, from_json(row, "location")?))
}

impl Change<'_> {
    pub(crate) async fn put_locations(&mut self, locations: &Locations) -> Result<()> {
        for (blob, location) in locations {
            let insert = "INSERT INTO locations VALUES ($1, $2) ON CONFLICT (blob_id) DO UPDATE SET location = $2";
            self.run(sql!(insert, *blob, &to_json(location)?)).await?;
        }
        Ok(())
    }
}

impl Catalog {
    /// The locations of those of the blobs that have one.
    pub async fn locations(&self, blobs: &[Uuid]) -> Result<Locations> {
        Ok(self.all(select_locations(blobs), read_location).await?.into_iter().collect())
    }

    pub async fn put_locations(&self, locations: &Locations) -> Result<()> {
        transact!(self, |change| change.put_locations(locations).await?).map(drop)
    }

    /// Like [`Self::locations`], and keeps other nodes from forgetting them until this one [lets go](Self::let_go).
    pub async fn hold(&self, blobs: &[Uuid]) -> Result<Locations> {
        let (locations, _) = transact!(self, |change| {
            let mut insert = sql!("INSERT INTO holds SELECT blob_id, $1 FROM locations WHERE blob_id IN", self.node())
                .list(blobs.iter().map(|blob| (*blob).into()));
            insert.push("ON CONFLICT DO NOTHING", []);
            change.run(insert).await?;
            change.all(select_locations(blobs), read_location).await?
        })?;
        Ok(locations.into_iter().collect())
    }

    pub async fn let_go(&self, blob: Uuid) -> Result<()> {
        self.change(|| sql!("DELETE FROM holds WHERE blob_id = $1 AND node = $2", blob, self.node())).await.map(drop)
    }

    /// The blobs that this node holds.
    pub async fn held(&self) -> Result<Vec<Uuid>> {
        self.all(sql!("SELECT blob_id FROM holds WHERE node = $1", self.node()), first).await
    }

    /// The layer that was made from `input`. Its blob may be gone since.
    pub async fn conversion(&self, input: &str) -> Result<Option<Uuid>> {
        self.one(sql!("SELECT blob_id FROM conversions WHERE input = $1", input), first).await
    }

    pub async fn put_conversion(&self, input: &str, blob: Uuid) -> Result<()> {
        let insert = "INSERT INTO conversions VALUES ($1, $2) ON CONFLICT (input) DO UPDATE SET blob_id = $2";
        self.change(|| sql!(insert, input, blob)).await.map(drop)
    }

    /// Forgets where a blob is and what it was made from, unless a snapshot or a node needs it. Says whether it did.
    pub async fn forget_blob(&self, blob: Uuid) -> Result<bool> {
        let needed =
            "SELECT 1 FROM snapshot_blobs WHERE blob_id = $1 UNION ALL SELECT 1 FROM holds WHERE blob_id = $1 LIMIT 1";
        let (is_forgotten, _) = transact!(self, Need::Vital, |change| {
            let is_unused = !change.finds(sql!(needed, blob)).await?;
            if is_unused {
                change.run(sql!("DELETE FROM conversions WHERE blob_id = $1", blob)).await?;
                change.run(sql!("DELETE FROM locations WHERE blob_id = $1", blob)).await?;
            }
            is_unused
        })?;
        Ok(is_forgotten)
    }

    /// Whether the catalog counts on finding a blob in the store, although no root that is up to date holds it there.
    pub async fn needs_holding(&self, blob: Uuid) -> Result<bool> {
        self.finds(sql!(
            "SELECT 1 FROM locations WHERE blob_id = $1 AND NOT EXISTS (SELECT 1 FROM snapshot_blobs b
             WHERE b.blob_id = $1 AND NOT EXISTS (SELECT 1 FROM unstored u WHERE u.snapshot_id = b.snapshot_id))",
            blob
        ))
        .await
    }
}
