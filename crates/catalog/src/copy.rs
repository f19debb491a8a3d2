//! Moving a single server's catalog into a cluster's database.

use aenv_api::team::Quota;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use sqlx::{Column, Row, ValueRef, any::AnyRow};

use crate::{
    Catalog, Error, Result,
    open::LOCAL,
    pool::Pool,
    query::{Value, to_json},
    teams::bar_first_release,
};

/// Each comes after those that it refers to.
const TABLES: &[&str] = &[
    "teams",
    "snapshots",
    "snapshot_blobs",
    "conversions",
    "locations",
    "unstored",
    "templates",
    "builds",
    "tags",
    "jobs",
    "job_logs",
    "cached_steps",
    "sandboxes",
    "api_keys",
    "activity",
    "checkpoints",
    "checkpoint_members",
    "labels",
    "starts",
    "started_images",
    "pulls",
    "pull_images",
    "pull_registries",
    "sandbox_teams",
    "spans",
    "storage_samples",
    "audit",
    "secrets",
    "volumes",
    "volume_mounts",
    "pushed_images",
];
/// Times the most columns, this is within what PostgreSQL takes as parameters.
const BATCH: usize = 1000;

impl Catalog {
    /// Copies all of a SQLite catalog into this empty one, or nothing. What was its server's becomes `node`'s.
    /// Returns the number of rows.
    pub async fn copy_from(&self, source: &Self, node: &str) -> Result<usize> {
        let (mut change, mut count) = (self.begin().await?, 0);
        // A single server's catalog is closed to the first release, and what it holds may need that.
        let needs_teams = "SELECT 1 FROM teams WHERE name <> 'default' OR quota <> $1
            UNION ALL SELECT 1 FROM api_keys WHERE role <> 'admin'
            UNION ALL SELECT 1 FROM secrets
            UNION ALL SELECT 1 FROM volumes LIMIT 1";
        if source.finds(sql!(needs_teams, &to_json(&Quota::default())?)).await? {
            change.run(bar_first_release()).await?;
        }
        // What the migration made, and a gateway that was started early, may be there, and gives way.
        change.run(sql!("DELETE FROM teams WHERE name = 'default'")).await?;
        change.run(sql!("DELETE FROM api_keys WHERE id = 'server'")).await?;
        for &table in TABLES {
            let may_have_rows = matches!(table, "api_keys" | "audit");
            if !may_have_rows && change.finds(sql!(format!("SELECT 1 FROM {table} LIMIT 1"))).await? {
                return Err(Error::NotEmpty);
            }
            let mut batches = source.stream(table).await?.try_chunks(BATCH);
            while let Some(rows) = batches.try_next().await.map_err(|error| error.1)? {
                let mut insert = sql!(format!("INSERT INTO {table} VALUES"));
                for (index, row) in rows.iter().enumerate() {
                    insert.push(if index == 0 { "" } else { "," }, []);
                    insert = insert.list(values(row, node)?);
                }
                change.run(insert).await?;
                count += rows.len();
            }
        }
        change.commit().await.map(|_| count)
    }

    async fn stream(&self, table: &str) -> Result<BoxStream<'_, sqlx::Result<AnyRow>>> {
        let query = sql!(format!("SELECT * FROM {table}"));
        Ok(match &self.0.readers {
            Pool::Sqlite(pool) => query.for_sqlite().fetch(pool),
            Pool::Postgres(pool) => futures::stream::iter(pool.rows(&query).await?).map(Ok).boxed(),
        })
    }
}

fn values(row: &AnyRow, node: &str) -> Result<Vec<Value>> {
    let value = |(index, name): (usize, &str)| {
        Ok(match row.try_get::<String, _>(index) {
            // The only number that can be absent. PostgreSQL wants to know a null's type.
            _ if row.try_get_raw(index)?.is_null() && name == "expires_at" => Value::Number(None),
            _ if row.try_get_raw(index)?.is_null() => Value::Text(None),
            Ok(text) if name == "node" && text == LOCAL => node.into(),
            Ok(text) => (&text).into(),
            Err(_) => row.try_get::<i64, _>(index)?.into(),
        })
    };
    row.columns().iter().map(Column::name).enumerate().map(value).collect()
}
