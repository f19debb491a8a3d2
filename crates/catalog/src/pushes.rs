//! The images that builds have been published as.

use jiff::Timestamp;
use uuid::Uuid;

use crate::{
    Catalog, Result,
    query::{first, time},
};

impl Catalog {
    /// Does nothing if the build has been deleted.
    pub async fn note_push(&self, build: Uuid, image: &str) -> Result<()> {
        let upsert = "INSERT INTO pushed_images SELECT snapshot_id, $2, $3 FROM builds WHERE snapshot_id = $1
            ON CONFLICT (snapshot_id) DO UPDATE SET image = $2, pushed_at = $3";
        self.change(|| sql!(upsert, build, image, Timestamp::now())).await.map(drop)
    }

    /// The image of a build's latest push, and when that was.
    pub async fn last_push(&self, build: Uuid) -> Result<Option<(String, Timestamp)>> {
        let query = sql!("SELECT image, pushed_at FROM pushed_images WHERE snapshot_id = $1", build);
        self.one(query, |row| Ok((first(row)?, time(row, "pushed_at")?))).await
    }
}
