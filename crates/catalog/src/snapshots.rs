//! Snapshots, and the blobs that they keep alive.

use aenv_api::team::Team;
use aenv_store::Manifest;
use sqlx::{Row, any::AnyRow};
use uuid::Uuid;

use crate::{
    Catalog, Result,
    change::Change,
    query::{parsed, to_json},
};

#[derive(Debug, Clone, PartialEq)]
pub struct Snapshot {
    pub id: Uuid,
    pub manifest: Manifest,
}

impl Snapshot {
    pub(crate) fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self { id: parsed(row, "snapshot_id")?, manifest: Manifest::parse(&row.try_get::<String, _>("manifest")?)? })
    }
}

impl Change<'_> {
    /// Adds the snapshot unless it is there. The caller has its blobs pinned and synced.
    pub(crate) async fn put_snapshot(&mut self, Snapshot { id, manifest }: &Snapshot, team: &Team) -> Result<()> {
        let insert = "INSERT INTO snapshots VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        if !self.run(sql!(insert, *id, &to_json(manifest)?, team)).await? {
            return Ok(());
        }
        self.require_team(team).await?;
        let mut insert = sql!("INSERT INTO snapshot_blobs VALUES", *id);
        for (index, blob) in manifest.blobs().enumerate() {
            insert.push(if index == 0 { "($1, ?)" } else { ", ($1, ?)" }, [blob.into()]);
        }
        insert.push("ON CONFLICT DO NOTHING", []);
        self.run(insert).await?;
        self.touch(*id).await
    }
}

impl Catalog {
    pub async fn snapshot(&self, id: Uuid) -> Result<Option<Snapshot>> {
        self.one(sql!("SELECT id AS snapshot_id, manifest FROM snapshots WHERE id = $1", id), Snapshot::read).await
    }

    /// Whether any snapshot needs the blob.
    pub async fn refers_to(&self, blob: Uuid) -> Result<bool> {
        self.finds(sql!("SELECT 1 FROM snapshot_blobs WHERE blob_id = $1 LIMIT 1", blob)).await
    }
}
