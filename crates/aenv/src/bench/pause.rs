//! Pause and snapshot: from the request until the data is safe on disk.

use std::time::{Duration, Instant};

use aenv_api::template::Snapshot;
use anyhow::Result;
use clap::{Args, value_parser};

use super::{
    bare::Bare,
    counts::Meter,
    report::{Report, Spread},
    testbed::{TEMPLATE, Testbed},
    timing::{Timing, profile, totals},
};

/// The template of 4 GiB.
const LARGE: &str = "bench-large";
/// The template that has room for `--changed` and `--freed`.
const ROOMY: &str = "bench-roomy";
/// The memory that every guest changes, unless it changes more.
const FEW_MIB: u32 = 32;
/// The time that `aenv bench idle` allows a guest for handing freed memory back.
const HANDING_BACK: Duration = Duration::from_secs(10);

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// The larger amount of changed memory; the smaller is 32
    #[arg(long, default_value_t = 512, value_name = "MIB", value_parser = value_parser!(u32).range(33..=8192))]
    changed: u32,
    /// The memory that a guest uses and frees before a pause
    #[arg(long, default_value_t = 1024, value_name = "MIB", value_parser = value_parser!(u32).range(1..=8192))]
    freed: u32,
    /// What a guest writes to its disk before a pause
    #[arg(long, default_value_t = 1024, value_name = "MIB", value_parser = value_parser!(u32).range(1..=8192))]
    written: u32,
}

/// One kind of sample: what the guest does, and the request that follows.
#[derive(Clone, Copy)]
struct Case<'a> {
    template: &'a str,
    changed_mib: u32,
    /// A command that runs after the memory has been changed.
    then: Option<&'a str>,
    wait: Duration,
    action: &'a str,
}

const USUAL: Case =
    Case { template: TEMPLATE, changed_mib: FEW_MIB, then: None, wait: Duration::ZERO, action: "pause" };

pub async fn pause(bed: &Testbed, options: Options) -> Result<Report> {
    // The changed memory is a file in /dev/shm, which may take half of the guest's.
    let roomy_mib = (2 * options.changed).max(options.freed).next_multiple_of(256) + 256;
    bed.prepare().await?;
    bed.pull(LARGE, &bed.image, 4096).await?;
    bed.pull(ROOMY, &bed.image, roomy_mib).await?;

    let guests = format!("512 MiB, and {roomy_mib} MiB for the larger change and the freed memory");
    let mut report = bed.report_on("pause", &guests);
    against_bare(bed, USUAL, bed.samples, &mut report).await?;
    let much = Case { template: ROOMY, changed_mib: options.changed, ..USUAL };
    against_bare(bed, much, bed.slow_samples(), &mut report).await?;
    after_freeing(bed, options.freed, &mut report).await?;
    after_writing(bed, options.written, &mut report).await?;

    let turns = in_turns(bed, Case { template: LARGE, ..USUAL }, USUAL, bed.samples).await?;
    report.compare("pause of 4 GiB", "ms", totals(&turns.with), ("512 MiB", totals(&turns.without)), 1.5);
    profile(&mut report, "4 GiB", &turns.with);
    Ok(report)
}

async fn against_bare(bed: &Testbed, case: Case<'_>, samples: usize, report: &mut Report) -> Result<()> {
    let bare = Bare::of(bed, case.template, None).await?;
    let [mut theirs, mut pauses, mut snapshots]: [Vec<Timing>; 3] = Default::default();
    for _ in 0..samples {
        let (mut guest, _) = bare.start().await?;
        guest.shell(&change_memory(case.changed_mib)).await?;
        let meter = Meter::start(bed).await?;
        let timing = guest.pause(bed.hypervisor.engine().tracks_changes()).await?;
        theirs.push(timing.with(meter.stop().await?));
        guest.end().await;
        pauses.push(measure(bed, case).await?.0);
        snapshots.push(measure(bed, Case { action: "snapshots", ..case }).await?.0);
    }
    let changed = format!("{} MiB changed", case.changed_mib);
    for (name, ours) in [("pause", &pauses), ("snapshot", &snapshots)] {
        let what = format!("{name}, {changed}");
        report.compare(&what, "ms", totals(ours), ("bare", totals(&theirs)), 1.1);
        profile(report, &what, ours);
    }
    profile(report, &format!("bare, {changed}"), &theirs);
    Ok(())
}

async fn after_freeing(bed: &Testbed, mib: u32, report: &mut Report) -> Result<()> {
    // dd fills one buffer of that size. Zeros would not do, since a pause might leave them out.
    let command = format!("yes used | dd of=/dev/null bs={mib}M count=1 iflag=fullblock status=none");
    for (when, wait) in [("at once", Duration::ZERO), ("10 s", HANDING_BACK)] {
        let without = Case { template: ROOMY, wait, ..USUAL };
        let turns = in_turns(bed, Case { then: Some(&command), ..without }, without, bed.slow_samples()).await?;
        turns.report(&format!("pause {when} after using and freeing {mib} MiB"), report);
    }
    Ok(())
}

async fn after_writing(bed: &Testbed, mib: u32, report: &mut Report) -> Result<()> {
    let command = format!("dd if=/dev/zero of=/var/tmp/written bs=1M count={mib} oflag=direct status=none");
    let turns = in_turns(bed, Case { then: Some(&command), ..USUAL }, USUAL, bed.slow_samples()).await?;
    turns.report(&format!("pause after writing {mib} MiB"), report);
    let throughput = Spread::of(turns.command_seconds.iter().map(|seconds| f64::from(mib) / seconds));
    report.figure("direct writes in the guest", throughput.p50, "MiB/s");
    Ok(())
}

/// The samples of a case and of its baseline.
#[derive(Default)]
struct Turns {
    with: Vec<Timing>,
    without: Vec<Timing>,
    command_seconds: Vec<f64>,
}

impl Turns {
    fn report(&self, what: &str, report: &mut Report) {
        report.compare(what, "ms", totals(&self.with), ("without", totals(&self.without)), 1.25);
        profile(report, what, &self.with);
    }
}

async fn in_turns(bed: &Testbed, with: Case<'_>, without: Case<'_>, samples: usize) -> Result<Turns> {
    let mut turns = Turns::default();
    for _ in 0..samples {
        turns.without.push(measure(bed, without).await?.0);
        let (timing, seconds) = measure(bed, with).await?;
        turns.with.push(timing);
        turns.command_seconds.push(seconds);
    }
    Ok(turns)
}

/// Also returns the seconds that the case's further command took.
async fn measure(bed: &Testbed, case: Case<'_>) -> Result<(Timing, f64)> {
    let (sandbox, _) = bed.start(case.template).await?;
    bed.settle().await?;
    // Finding the processes takes time, in which the host would catch up with the guest.
    let mut meter = Meter::start(bed).await?;
    bed.shell(&sandbox, &change_memory(case.changed_mib)).await?;
    let started = Instant::now();
    if let Some(command) = case.then {
        bed.shell(&sandbox, command).await?;
    }
    let seconds = started.elapsed().as_secs_f64();
    tokio::time::sleep(case.wait).await;

    meter.reset().await?;
    let mut timing = Timing::start();
    let snapshot: Option<Snapshot> = bed.act(&sandbox, case.action, &mut timing).await?;
    let counts = meter.stop().await?;
    if let Some(snapshot) = snapshot {
        bed.client.delete_template(&snapshot.snapshot_id).await?;
    }
    bed.delete([sandbox]).await?;
    Ok((timing.with(counts), seconds))
}

fn change_memory(mib: u32) -> String {
    format!("yes changed | head -c {mib}M >/dev/shm/changed")
}
