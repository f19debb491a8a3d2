//! Far more creates at once than a node has room for, and a catalog of very many paused sandboxes.

use std::time::{Duration, Instant};

use aenv_api::sandbox::NewSandbox;
use aenv_node::Home;
use anyhow::Result;
use futures::future::join_all;
use sqlx::{AnyConnection, Connection};

use super::{
    report::{Report, Spread},
    testbed::{TEMPLATE, Testbed},
};

const CREATES: usize = 200;
const ROOM: u64 = 50;
const PAUSED: [u32; 2] = [100, 10_000];

pub async fn burst(bed: &Testbed) -> Result<Report> {
    let mut report = bed.report("burst");
    let limit = make_room(bed).await?;
    let request = NewSandbox { template_id: Some(TEMPLATE.to_owned()), timeout: Some(3600), ..Default::default() };
    let (started, before) = (Instant::now(), footprint(bed)?);
    let results = join_all((0..CREATES).map(async |_| match bed.client.create(&request).await {
        Err(error) if error.status() == Some(429) => Ok(None),
        sandbox => bed.shell(&sandbox?, "true").await.map(|()| Some(started.elapsed().as_secs_f64())),
    }))
    .await;
    let (working, failed): (Vec<_>, Vec<_>) = (
        results.iter().flatten().flatten().copied().collect(),
        results.iter().filter_map(|it| it.as_ref().err()).collect(),
    );
    failed.iter().for_each(|error| eprintln!("A create failed: {error:#}"));
    bed.delete_all().await?;
    report.at_least("working sandboxes", "", working.len() as f64, 45.0);
    report.at_most("failures other than 429", "", failed.len() as f64, 0.0);
    report.at_most("processes, machines and links left", "", footprint(bed)?.abs_diff(before) as f64, 0.0);
    report.figure("refused with 429", (CREATES - working.len() - failed.len()) as f64, "");
    report.figure(format!("memory limit with room for {ROOM}"), (limit >> 20) as f64, "MiB");
    report.figure("last first result", Spread::of(working).p99, "s");

    let (sandbox, _) = bed.start(TEMPLATE).await?;
    bed.pause(&sandbox).await?;
    let [few_list, few_heap] = with_paused(bed, &sandbox.sandbox_id, 1..PAUSED[0]).await?;
    let [list, heap] = with_paused(bed, &sandbox.sandbox_id, PAUSED[0]..PAUSED[1]).await?;
    // Flat, as far as such short runs can tell.
    report.compare("first page of 10,000 paused", "ms", list, ("100", few_list), 1.25);
    report.compare("server heap with 10,000 paused", "MiB", heap, ("100", few_heap), 1.25);
    Ok(report)
}

/// Leaves a server whose limit is its own memory, its reserve, and what `ROOM` sandboxes were seen to take.
async fn make_room(bed: &Testbed) -> Result<u64> {
    const SAMPLE: u64 = 4;
    let serve = async |limit: u64| {
        bed.stop().await?;
        bed.serve(&[("AENV_POOL_SIZE", "0"), ("AENV_MEMORY_LIMIT", &limit.to_string())]).await?;
        anyhow::Ok(bed.client.usage().await?)
    };
    bed.prepare().await?;
    let empty = serve(2 << 30).await?;
    for _ in 0..SAMPLE {
        bed.start(TEMPLATE).await?;
    }
    tokio::time::sleep(Duration::from_secs(3)).await;
    let each = (empty.room_bytes - bed.client.usage().await?.room_bytes) / SAMPLE;
    bed.delete_all().await?;
    // The reserve depends on the limit.
    let (mut usage, mut limit) = (empty, 0);
    for _ in 0..4 {
        limit = usage.limit_bytes - usage.room_bytes + usage.reserve_bytes + ROOM * each;
        usage = serve(limit).await?;
    }
    Ok(limit)
}

fn footprint(bed: &Testbed) -> Result<usize> {
    let count = |directory| anyhow::Ok(fs_err::read_dir(bed.home().join(directory))?.count());
    let links = fs_err::read_to_string("/proc/self/net/dev")?.lines().count();
    let hypervisors = aenv_vm::Process::find_rooted_in(&bed.home().join("run/machines"))?.len();
    Ok(links + hypervisors + count("run/machines")? + count("run/block/exports")? + count("local/writable")?)
}

/// Adds copies of a paused sandbox's row, and measures the list and the heap of a server started on them.
async fn with_paused(bed: &Testbed, original: &str, numbers: std::ops::Range<u32>) -> Result<[Spread; 2]> {
    bed.settle().await?;
    bed.stop().await?;
    sqlx::any::install_default_drivers();
    let mut database = AnyConnection::connect(&aenv_catalog::url(&Home::catalog_file(bed.home()))).await?;
    let copy = "CREATE TEMPORARY TABLE copies AS
        WITH RECURSIVE numbers(n) AS (SELECT $1 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < $2)
        SELECT sandboxes.* FROM sandboxes, numbers WHERE id = $3";
    let copy = sqlx::query(copy).bind(i64::from(numbers.start)).bind(i64::from(numbers.end)).bind(original);
    copy.execute(&mut database).await?;
    let add = "UPDATE copies SET id = lower(hex(randomblob(10))); INSERT INTO sandboxes SELECT * FROM copies;
        DELETE FROM unstored";
    sqlx::raw_sql(add).execute(&mut database).await?;
    database.close().await?;

    bed.serve(&[("AENV_POOL_SIZE", "0")]).await?;
    let mut lists = Vec::new();
    for _ in 0..200 {
        lists.push(bed.time_get("/v2/sandboxes").await?);
    }
    Ok([Spread::of(lists), Spread::of([bed.server_heap()?])])
}
