//! Fork, against a snapshot followed by as many starts at once.

use aenv_api::{
    sandbox::{ForkResult, Sandbox},
    template::Snapshot,
};
use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::json;

use super::{
    report::Report,
    testbed::{TEMPLATE, Testbed},
    timing::{Timing, profile, totals},
};

const CHILDREN: usize = 16;

pub async fn fork(bed: &Testbed) -> Result<Report> {
    bed.prepare().await?;
    let (mut forks, mut by_hand) = (Vec::new(), Vec::new());
    for _ in 0..bed.samples {
        let parent = prepared(bed).await?;
        let mut timing = Timing::start();
        let path = format!("/sandboxes/{}/fork", parent.sandbox_id);
        let results: Vec<ForkResult> =
            bed.post(&path, json!({"count": CHILDREN, "timeout": 3600}), &mut timing).await?;
        let child = |result: ForkResult| result.sandbox.with_context(|| format!("a child failed: {:?}", result.error));
        let children = results.into_iter().map(child).collect::<Result<Vec<_>>>()?;
        try_join_all(children.iter().map(|child| bed.shell(child, "true"))).await?;
        timing.mark("commands");
        forks.push(timing);
        bed.delete(children.into_iter().chain([parent])).await?;

        let parent = prepared(bed).await?;
        let mut timing = Timing::start();
        let snapshot: Snapshot = bed.act(&parent, "snapshots", &mut timing).await?;
        let started = try_join_all((0..CHILDREN).map(|_| bed.start(&snapshot.snapshot_id))).await?;
        timing.mark("starts and commands");
        by_hand.push(timing);
        bed.client.delete_template(&snapshot.snapshot_id).await?;
        bed.delete(started.into_iter().map(|(sandbox, _)| sandbox).chain([parent])).await?;
    }
    let mut report = bed.report("fork");
    let baseline = ("snapshot and starts", totals(&by_hand));
    report.compare(&format!("fork into {CHILDREN}, until all answer"), "ms", totals(&forks), baseline, 1.1);
    report.figure("rate", CHILDREN as f64 * 1e3 / totals(&forks).p50, "starts/s");
    profile(&mut report, "fork", &forks);
    profile(&mut report, "snapshot and starts", &by_hand);
    Ok(report)
}

async fn prepared(bed: &Testbed) -> Result<Sandbox> {
    let (sandbox, _) = bed.start(TEMPLATE).await?;
    bed.settle().await?;
    Ok(sandbox)
}
