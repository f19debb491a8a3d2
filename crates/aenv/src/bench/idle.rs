//! What an idle sandbox costs its host: fresh, resumed, after freeing memory, and shrunk.

use std::time::{Duration, Instant};

use aenv_api::{node::SandboxUsage, sandbox::Sandbox};
use anyhow::{Context, Result, ensure};
use tokio::time::sleep;

use super::{
    bare::Bare,
    enclosure::Enclosure,
    report::{MIB, Report, Spread},
    testbed::{TEMPLATE, Testbed},
    timing::{Timing, totals},
};

/// For a guest to finish waking, and for the kernel's counts to catch up.
const QUIET: Duration = Duration::from_secs(3);
/// A guest may grow once more about five seconds after it wakes. Those of both sides must be past that.
const GROWN: Duration = Duration::from_secs(10);
/// Each bare guest needs a copy of the disk.
const MOST_BARE: usize = 8;
const HOLD: &str = "head -c 64M /dev/urandom >/dev/shm/held";

pub async fn idle(bed: &Testbed) -> Result<Report> {
    let (enclosure, count) = (Enclosure::enter(1 << 40)?, bed.samples);
    // Pooled machines would count as a cost of the sandboxes.
    bed.serve(&[("AENV_RECLAIM", "false"), ("AENV_POOL_SIZE", "0")]).await?;
    bed.pull(TEMPLATE, &bed.image, 1024).await?;
    let mut report = bed.report_on("idle", &format!("{count} of 1 GiB"));

    let theirs = bare_cost(bed, &enclosure, count.min(MOST_BARE)).await?;
    // The first pays for what all share.
    let mut sandboxes = vec![bed.start(TEMPLATE).await?.0];
    sleep(GROWN).await;
    let before = enclosure.unevictable_mib()?;
    for _ in 0..count {
        sandboxes.push(bed.start(TEMPLATE).await?.0);
    }
    sleep(GROWN).await;
    let ours = (enclosure.unevictable_mib()? - before) / count as f64;
    report.at_most("memory beyond the bare hypervisor's", "MiB", ours - theirs, 1.0);
    report.figure("unevictable memory of one, with the kernel's", ours, "MiB");
    report.figure("the same for the bare hypervisor", theirs, "MiB");
    report.figure("proportional memory, fresh", proportional(bed).await?, "MiB");
    for sandbox in &sandboxes {
        bed.pause(sandbox).await?;
        bed.resume(sandbox).await?;
    }
    report.figure("proportional memory, resumed", proportional(bed).await?, "MiB");
    report.at_least("freed memory back in 10 s", "%", returned(bed, &sandboxes[0]).await?, 90.0);
    bed.delete(sandboxes).await?;

    bed.stop().await?;
    bed.serve(&[("AENV_IDLE_AFTER", "3")]).await?;
    let (mut woken, mut resumed, mut sizes) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..count.min(8) {
        let (sandbox, _) = bed.start(TEMPLATE).await?;
        bed.shell(&sandbox, HOLD).await?;
        let (before, started) = (usage(bed, &sandbox).await?, Instant::now());
        while usage(bed, &sandbox).await?.shrinks == 0 {
            ensure!(started.elapsed() < Duration::from_secs(300), "the sandbox was not shrunk");
            sleep(Duration::from_millis(200)).await;
        }
        bed.settle().await?;
        sizes.push([before.proportional_bytes, usage(bed, &sandbox).await?.proportional_bytes]);
        let mut timing = Timing::start();
        bed.shell(&sandbox, "true").await?;
        timing.mark("command");
        woken.push(timing);
        bed.pause(&sandbox).await?;
        bed.settle().await?;
        resumed.push(bed.resume(&sandbox).await?);
        bed.delete([sandbox]).await?;
    }
    report.compare("first command after shrinking", "ms", totals(&woken), ("a resume", totals(&resumed)), 1.5);
    for (index, state) in ["holding 64 MiB, alone", "the same, shrunk"].into_iter().enumerate() {
        let size = Spread::of(sizes.iter().map(|pair| pair[index] as f64 / MIB)).p50;
        report.figure(format!("proportional memory, {state}"), size, "MiB");
    }
    Ok(report)
}

/// The MiB that each of `count` bare guests adds to a first one, which pays for what all share.
async fn bare_cost(bed: &Testbed, enclosure: &Enclosure, count: usize) -> Result<f64> {
    let bare = Bare::of(bed, TEMPLATE, None).await?;
    // What the kernel needs to cache these copies is no cost of the guests'.
    for slot in 1..=count {
        bare.reset_disk(slot)?;
    }
    let mut guests = vec![bare.start().await?.0];
    sleep(GROWN).await;
    let before = enclosure.unevictable_mib()?;
    for slot in 1..=count {
        guests.push(bare.restore(bare.prepare(slot).await?).await?.0);
    }
    sleep(GROWN).await;
    let added = enclosure.unevictable_mib()? - before;
    for guest in guests {
        guest.end().await;
    }
    Ok(added / count as f64)
}

async fn usage(bed: &Testbed, sandbox: &Sandbox) -> Result<SandboxUsage> {
    let mut all = bed.client.usage().await?.sandboxes.into_iter();
    all.find(|usage| usage.sandbox_id == sandbox.sandbox_id).context("the sandbox has ended")
}

async fn proportional(bed: &Testbed) -> Result<f64> {
    sleep(QUIET).await;
    Ok(Spread::of(bed.client.usage().await?.sandboxes.iter().map(|usage| usage.proportional_bytes as f64 / MIB)).p50)
}

/// The percentage of 400 MiB that the host has back 10 s after the guest freed it.
async fn returned(bed: &Testbed, sandbox: &Sandbox) -> Result<f64> {
    bed.shell(sandbox, "dd if=/dev/zero of=/dev/shm/used bs=1M count=400 status=none").await?;
    let peak = usage(bed, sandbox).await?.private_bytes;
    bed.shell(sandbox, "rm /dev/shm/used").await?;
    sleep(Duration::from_secs(10)).await;
    Ok(peak.saturating_sub(usage(bed, sandbox).await?.private_bytes) as f64 / MIB / 4.0)
}
