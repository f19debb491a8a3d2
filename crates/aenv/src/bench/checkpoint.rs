//! A checkpoint of many sandboxes, against as many snapshots at once.

use std::collections::BTreeMap;

use aenv_api::{
    checkpoint::{NewCheckpoint, RestoreCheckpoint},
    sandbox::{NewSandbox, Sandbox},
    template::NewSnapshot,
};
use anyhow::{Result, ensure};
use clap::Args;
use futures::future::try_join_all;

use super::{
    report::Report,
    testbed::{TEMPLATE, Testbed},
    timing::{Timing, totals},
};

const NAME: &str = "bench";
/// What each sandbox does before it is saved: it changes 4 MiB of memory, and writes as much to its disk.
const WORK: &str = "head -c 4M /dev/urandom | tee /dev/shm/work >/var/tmp/work";

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// How many sandboxes are saved
    #[arg(long, default_value_t = 24, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    sandboxes: u16,
}

pub async fn checkpoint(bed: &Testbed, Options { sandboxes: count }: Options) -> Result<Report> {
    bed.prepare().await?;
    let metadata = BTreeMap::from([("run".to_owned(), NAME.to_owned())]);
    let request = NewSandbox {
        template_id: Some(TEMPLATE.to_owned()),
        timeout: Some(24 * 3600),
        metadata: Some(metadata.clone()),
        ..NewSandbox::default()
    };
    let mut sandboxes = Vec::new();
    for _ in 0..count {
        sandboxes.push(bed.client.create(&request).await?);
    }

    let request = NewCheckpoint::new(NAME.to_owned(), metadata);
    let (mut checkpoints, mut snapshots) = (Vec::new(), Vec::new());
    // A guest's first capture saves more than its later ones, so that one is not counted.
    snapshot_all(bed, &sandboxes).await?;
    for round in 0..bed.slow_samples() {
        // Each goes first in turn, since every capture lengthens the chains of layers.
        for is_checkpoint in [round % 2 == 0, round % 2 == 1] {
            if !is_checkpoint {
                snapshots.push(snapshot_all(bed, &sandboxes).await?);
                continue;
            }
            let mut timing = after_work(bed, &sandboxes).await?;
            let saved = bed.client.create_checkpoint(&request).await?;
            timing.mark("checkpoint");
            ensure!(saved.sandbox_count == u32::from(count), "the checkpoint lacks a sandbox");
            checkpoints.push(timing);
            bed.client.delete_checkpoint(NAME).await?;
        }
    }

    bed.client.create_checkpoint(&request).await?;
    let mut restore = after_work(bed, &sandboxes).await?;
    for result in bed.client.restore_checkpoint(NAME, &RestoreCheckpoint::default()).await? {
        ensure!(result.error.is_none(), "a sandbox was not restored: {:?}", result.error);
    }
    try_join_all(sandboxes.iter().map(|sandbox| bed.shell(sandbox, "test -s /dev/shm/work"))).await?;
    restore.mark("restore");

    let mut report = bed.report("checkpoint");
    let baseline = ("as many snapshots at once", totals(&snapshots));
    report.compare(&format!("checkpoint of {count} sandboxes"), "ms", totals(&checkpoints), baseline, 1.2);
    report.figure("restore, until all answer", restore.total(), "ms");
    Ok(report)
}

async fn after_work(bed: &Testbed, sandboxes: &[Sandbox]) -> Result<Timing> {
    for sandbox in sandboxes {
        bed.shell(sandbox, WORK).await?;
    }
    bed.settle().await?;
    Ok(Timing::start())
}

async fn snapshot_all(bed: &Testbed, sandboxes: &[Sandbox]) -> Result<Timing> {
    let request = NewSnapshot::default();
    let mut timing = after_work(bed, sandboxes).await?;
    let taken = try_join_all(sandboxes.iter().map(|it| bed.client.create_snapshot(&it.sandbox_id, &request))).await?;
    timing.mark("snapshots");
    for snapshot in taken {
        bed.client.delete_snapshot(&snapshot.snapshot_id).await?;
    }
    Ok(timing)
}
