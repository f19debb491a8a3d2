//! Volumes: a start with one against a start without, and what further readers add to the host's cache.

use aenv_api::{sandbox::Sandbox, volume::NewVolume};
use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::{
    counts::Meter,
    enclosure::Enclosure,
    report::Report,
    testbed::{TEMPLATE, Testbed},
    timing::{Timing, profile, totals},
};

const SMALL_MIB: u64 = 10;
const FURTHER_READERS: usize = 4;
/// The most that each of them reads.
const READ_MIB: u64 = 128;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// How much data the larger volume holds
    #[arg(long, default_value_t = 10_240, value_name = "MIB", value_parser = clap::value_parser!(u64).range(1..=60_000))]
    large: u64,
}

/// One way to start, and its timings.
struct Side {
    measure: String,
    /// The name of the volume, as a mount has it.
    mount: Option<String>,
    timings: Vec<Timing>,
}

pub async fn volumes(bed: &Testbed, Options { large }: Options) -> Result<Report> {
    let enclosure = Enclosure::enter(1 << 40)?;
    bed.prepare().await?;
    let mut sides = vec![Side { measure: "no volume".to_owned(), mount: None, timings: Vec::new() }];
    for (name, mib) in [("small", SMALL_MIB), ("large", large)] {
        fill(bed, name, mib).await?;
        for (access, suffix) in [("read-only", "ro"), ("writable", "rw")] {
            let measure = format!("{mib} MiB, {access}");
            sides.push(Side { measure, mount: Some(format!("{name}:{suffix}")), timings: Vec::new() });
        }
    }
    for round in 0..bed.warm_up() + bed.samples {
        for side in &mut sides {
            let timing = time_start(bed, side.mount.as_deref()).await?;
            side.timings.extend((round >= bed.warm_up()).then_some(timing));
        }
    }

    let mut report = bed.report("volumes");
    let plain = &sides[0].timings;
    for Side { measure, timings, .. } in &sides[1..] {
        let measure = format!("request to first result, {measure}");
        report.compare(&measure, "ms", totals(timings), ("no volume", totals(plain)), 1.25);
    }
    let added = cached_for_each_reader(bed, &enclosure, large.min(READ_MIB)).await?;
    report.at_most("of what a further reader reads, cached by the host again", "%", 100.0 * added, 5.0);
    for Side { measure, timings, .. } in &sides {
        profile(&mut report, measure, timings);
    }
    Ok(report)
}

/// Makes a volume with one file of this size, and waits until the store has it.
async fn fill(bed: &Testbed, name: &str, mib: u64) -> Result<()> {
    eprintln!("Filling a volume with {mib} MiB");
    let mut request = NewVolume::default();
    request.name = name.to_owned();
    bed.client.create_volume(&request).await?;
    let writer = start(bed, Some(name), &mut Timing::start()).await?;
    bed.shell(&writer, &format!("yes {name} | dd of=/data/file bs=1M count={mib} iflag=fullblock status=none")).await?;
    bed.delete([writer]).await?;
    bed.client.wait_until_volume_is_stored(name, drop).await?;
    bed.settle().await
}

async fn start(bed: &Testbed, mount: Option<&str>, timing: &mut Timing) -> Result<Sandbox> {
    let mounts = Vec::from_iter(mount.map(|name| json!({"name": name, "path": "/data"})));
    bed.post("/v2/sandboxes", json!({"templateID": TEMPLATE, "timeout": 36_000, "volumeMounts": mounts}), timing).await
}

async fn time_start(bed: &Testbed, mount: Option<&str>) -> Result<Timing> {
    let meter = Meter::start(bed).await?;
    let mut timing = Timing::start();
    let sandbox = start(bed, mount, &mut timing).await?;
    // It finds the volume's file, which shows that the mount is there. Without a volume it looks at as much.
    bed.shell(&sandbox, if mount.is_some() { "test -s /data/file" } else { "test -s /bin/bash" }).await?;
    timing.mark("command");
    let timing = timing.with(meter.stop().await?);
    bed.delete([sandbox]).await?;
    Ok(timing)
}

/// The growth of the host's page cache for each reader after the first, as a share of what it reads.
async fn cached_for_each_reader(bed: &Testbed, enclosure: &Enclosure, mib: u64) -> Result<f64> {
    let mut readers = Vec::new();
    for _ in 0..=FURTHER_READERS {
        readers.push(start(bed, Some("large:ro"), &mut Timing::start()).await?);
    }
    // Direct reads leave the guests' memory as it is, which the host caches too.
    let read = format!("dd if=/data/file of=/dev/null bs=1M count={mib} iflag=direct status=none");
    bed.shell(&readers[0], &read).await?;
    bed.settle().await?;
    let before = enclosure.cached_mib()?;
    for reader in &readers[1..] {
        bed.shell(reader, &read).await?;
    }
    let added = enclosure.cached_mib()? - before;
    bed.delete(readers).await?;
    Ok(added / (FURTHER_READERS as u64 * mib) as f64)
}
