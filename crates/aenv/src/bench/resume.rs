//! Resume: from the request to the first command's result.

use aenv_api::{sandbox::Sandbox, template::Snapshot};
use anyhow::Result;
use clap::Args;
use futures::future::try_join_all;

use super::{
    bare::Bare,
    counts::Meter,
    report::Report,
    testbed::{TEMPLATE, Testbed},
    timing::{Timing, pooled_percent, profile, profile_burst, totals, until_running},
};

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// How many pauses the long-lived sandbox has behind it
    #[arg(long, default_value_t = 200)]
    generations: usize,
    /// How many sandboxes are resumed at the same time
    #[arg(long, default_value_t = 10, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    at_once: u16,
}

pub async fn resume(bed: &Testbed, options: Options) -> Result<Report> {
    bed.prepare().await?;
    // The baseline restores what a first pause saves.
    let first = paused(bed).await?;
    let snapshot: Snapshot = bed.act(&first, "snapshots", &mut Timing::start()).await?;
    let bare = Bare::of(bed, &snapshot.snapshot_id, first.envd_access_token.clone()).await?;

    let mut report = bed.report("resume");
    one_at_a_time(bed, &bare, &first, options.generations, &mut report).await?;
    at_once(bed, &bare, options.at_once.into(), &mut report).await?;
    after_restart(bed, &bare, &mut report).await?;
    Ok(report)
}

/// Resumes sandboxes after their first pause, and `old` after `generations` of them.
async fn one_at_a_time(
    bed: &Testbed,
    bare: &Bare<'_>,
    old: &Sandbox,
    generations: usize,
    report: &mut Report,
) -> Result<()> {
    for _ in 1..generations {
        bed.resume(old).await?;
        bed.pause(old).await?;
    }
    let [mut ours, mut theirs, mut aged]: [Vec<Timing>; 3] = Default::default();
    for _ in 0..bed.warm_up() + bed.samples {
        theirs.push(bare.time_start().await?);
        let sandbox = paused(bed).await?;
        ours.push(counted_resume(bed, &sandbox).await?);
        bed.delete([sandbox]).await?;
        aged.push(counted_resume(bed, old).await?);
        bed.pause(old).await?;
    }
    let [ours, theirs, aged] = [&ours, &theirs, &aged].map(|timings| &timings[bed.warm_up()..]);
    report.compare("request to first result", "ms", totals(ours), ("bare", totals(theirs)), 1.1);
    report.compare("request to CPUs running", "ms", until_running(ours), ("bare", until_running(theirs)), 0.5);
    let late = format!("generation {generations} and later");
    report.compare(&late, "ms", totals(aged), ("the first", totals(ours)), 1.25);
    report.figure("aenv: served from a pool", pooled_percent(ours), "%");
    profile(report, "aenv", ours);
    profile(report, "bare", theirs);
    profile(report, "late generation", aged);
    Ok(())
}

async fn at_once(bed: &Testbed, bare: &Bare<'_>, count: usize, report: &mut Report) -> Result<()> {
    let [mut ours, mut theirs, mut last_burst]: [Vec<Timing>; 3] = Default::default();
    for _ in 0..bed.slow_samples() {
        theirs.push(bare.time_starts(count).await?);
        let mut sandboxes = Vec::new();
        for _ in 0..count {
            sandboxes.push(paused(bed).await?);
        }
        bed.settle().await?;
        let meter = Meter::start(bed).await?;
        let mut timing = Timing::start();
        last_burst = try_join_all(sandboxes.iter().map(|sandbox| bed.resume(sandbox))).await?;
        timing.mark("all");
        ours.push(timing.with(meter.stop().await?));
        bed.delete(sandboxes).await?;
    }
    let what = format!("{count} at once");
    report.compare(&format!("{what}, to the last result"), "ms", totals(&ours), ("bare", totals(&theirs)), 1.1);
    profile(report, &what, &ours);
    profile(report, &format!("{what}, bare"), &theirs);
    profile_burst(report, &last_burst, "resumes/s");
    Ok(())
}

/// A new block server has a new mount, so the page cache has nothing of any memory file. It may still have the files
/// of the layers.
async fn after_restart(bed: &Testbed, bare: &Bare<'_>, report: &mut Report) -> Result<()> {
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for _ in 0..bed.slow_samples() {
        theirs.push(bare.time_start().await?);
        let sandbox = paused(bed).await?;
        bed.settle().await?;
        bed.stop().await?;
        bed.serve(&[]).await?;
        ours.push(counted_resume(bed, &sandbox).await?);
        bed.delete([sandbox]).await?;
    }
    report.compare("request to first result, memory cold", "ms", totals(&ours), ("bare", totals(&theirs)), 1.1);
    report.figure("memory cold: served from a pool", pooled_percent(&ours), "%");
    profile(report, "memory cold", &ours);
    Ok(())
}

async fn paused(bed: &Testbed) -> Result<Sandbox> {
    let (sandbox, _) = bed.start(TEMPLATE).await?;
    bed.pause(&sandbox).await?;
    Ok(sandbox)
}

async fn counted_resume(bed: &Testbed, sandbox: &Sandbox) -> Result<Timing> {
    bed.settle().await?;
    let meter = Meter::start(bed).await?;
    let timing = bed.resume(sandbox).await?;
    Ok(timing.with(meter.stop().await?))
}
