//! A catalog of very many templates, against one of a thousand.
//!
//! The templates are rows that copy a real one's manifest. Requests go through the real server.

use std::time::Instant;

use aenv_node::Home;
use anyhow::Result;
use sqlx::{AnyConnection, Connection};

use super::{
    report::{Report, Spread, milliseconds},
    testbed::{TEMPLATE, Testbed},
};

const FEW: u32 = 1000;
const REQUESTS: u32 = 500;

/// Each takes the numbers from `$1` up to `$2`, and copies the template that was pulled first.
const COPIES: [&str; 5] = [
    "INSERT INTO snapshots SELECT id, (SELECT manifest FROM snapshots ORDER BY rowid LIMIT 1) FROM copies",
    "INSERT INTO snapshot_blobs SELECT id, (SELECT MIN(blob_id) FROM snapshot_blobs) FROM copies",
    "INSERT INTO templates (id, name, created_at) SELECT template, printf('task-%08d', n), n FROM copies",
    "INSERT INTO builds (snapshot_id, template_id, created_at) SELECT id, template, n FROM copies",
    "INSERT INTO tags SELECT template, 'default', id FROM copies",
];

pub async fn catalog(bed: &Testbed, many: u32) -> Result<Report> {
    bed.serve(&[("AENV_POOL_SIZE", "0")]).await?;
    bed.pull(TEMPLATE, &bed.image, 512).await?;
    bed.settle().await?;
    let [few_lookup, few_list, few_start, few_heap] = measure(bed, 0, FEW).await?;
    let [lookup, list, start, heap] = measure(bed, FEW, many.max(FEW + 1)).await?;
    let mut report = Report::new("catalog", format!("{many} templates in SQLite"));
    report.compare("lookup by name", "ms", lookup, ("1,000", few_lookup), 2.0);
    report.compare("first page of the list", "ms", list, ("1,000", few_list), 2.0);
    // Unchanged, as far as such short runs can tell.
    report.compare("server start-up", "ms", start, ("1,000", few_start), 1.25);
    report.compare("server heap", "MiB", heap, ("1,000", few_heap), 1.25);
    Ok(report)
}

async fn measure(bed: &Testbed, from: u32, count: u32) -> Result<[Spread; 4]> {
    bed.stop().await?;
    eprintln!("Filling the catalog to {count} templates");
    fill(bed, from, count).await?;
    let [mut lookups, mut lists, mut starts, mut heaps]: [Vec<f64>; 4] = Default::default();
    for round in 0..bed.samples.min(5) as u64 {
        bed.stop().await?;
        let started = Instant::now();
        bed.serve(&[("AENV_POOL_SIZE", "0")]).await?;
        starts.push(milliseconds(started.elapsed()));
        for request in 0..u64::from(REQUESTS) {
            let scattered = (round * u64::from(REQUESTS) + request) * 2_654_435_761 % u64::from(count);
            lookups.push(bed.time_get(&format!("/templates/aliases/task-{scattered:08}")).await?);
            if request % 10 == 0 {
                lists.push(bed.time_get("/v2/templates").await?);
            }
        }
        heaps.push(bed.server_heap()?);
    }
    Ok([lookups, lists, starts, heaps].map(Spread::of))
}

async fn fill(bed: &Testbed, from: u32, to: u32) -> Result<()> {
    sqlx::any::install_default_drivers();
    let mut database = AnyConnection::connect(&aenv_catalog::url(&Home::catalog_file(bed.home()))).await?;
    sqlx::raw_sql("PRAGMA journal_mode = OFF; PRAGMA foreign_keys = OFF; PRAGMA cache_size = -200000")
        .execute(&mut database)
        .await?;
    for copy in COPIES {
        let statement = format!(
            "WITH RECURSIVE numbers(n) AS (SELECT $1 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < $2),
             copies AS (SELECT n, printf('%08x-0000-4000-8000-000000000000', n) AS id, printf('t%019d', n) AS template FROM numbers)
             {copy}"
        );
        sqlx::query(sqlx::AssertSqlSafe(statement))
            .bind(i64::from(from))
            .bind(i64::from(to))
            .execute(&mut database)
            .await?;
    }
    // They count as stored.
    sqlx::raw_sql("DELETE FROM unstored; PRAGMA journal_mode = WAL").execute(&mut database).await?;
    Ok(database.close().await?)
}
