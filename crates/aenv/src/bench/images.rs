//! Many images that each run once: their first result, what they add to the store, and whether pools serve them.

use std::{path::Path, time::Instant};

use aenv_api::{sandbox::Sandbox, template::NewTemplate};
use aenv_client::Saved;
use anyhow::Result;
use clap::Args;

use super::{
    archives::{BaseLayers, Filler, Layer},
    counts::Meter,
    report::{MIB, Report},
    saved::SavedSnapshot,
    testbed::{TEMPLATE, Testbed, WARM_AFTER},
    timing::{Timing, pooled_percent, profile, totals},
};

/// The bytes in the one file that each image adds.
const OWN_BYTES: usize = 1 << 20;
/// Images whose starts are not counted. They pay for what all images share, and a template is pooled from its second start.
const WARM_UP: usize = 2;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// How many images the stream of starts goes through
    #[arg(long, default_value_t = 50, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    images: u16,
}

pub async fn images(bed: &Testbed, options: Options) -> Result<Report> {
    bed.prepare().await?;
    bed.client.wait_until_stored(Saved::Template(TEMPLATE), |cause| eprintln!("{cause}")).await?;
    restart(bed).await?;

    let empty = stored_bytes(bed).await?;
    let first = pull_all(bed, 0..WARM_UP).await?;
    first_results(bed, &first).await?;
    let before = stored_bytes(bed).await?;

    let count = bed.samples + usize::from(options.images);
    let names = pull_all(bed, WARM_UP..WARM_UP + count).await?;
    // A pull may leave machines in a pool, which an image that was pulled long ago would not have.
    restart(bed).await?;
    first_results(bed, &first).await?;

    let (sampled, streamed) = names.split_at(bed.samples);
    let mut report = bed.report("images");
    let (new, warm) = first_results(bed, sampled).await?;
    let baseline = ("a warm template", totals(&warm));
    report.compare("first result from an image that has never run", "ms", totals(&new), baseline, 1.5);
    profile(&mut report, "new image", &new);
    profile(&mut report, "warm template", &warm);
    stream(bed, streamed, &mut report).await?;

    let own = own_layer_bytes(bed, &names).await? / count as f64;
    let added = (stored_bytes(bed).await? - before) / count as f64;
    report.at_most("stored for each further image, beyond its own layer", "MiB", (added - own) / MIB, 1.0);
    report.figure("stored for its own layer, of one file of 1 MiB", own / MIB, "MiB");
    report.figure(format!("stored for the first {WARM_UP} together"), (before - empty) / MIB, "MiB");
    Ok(report)
}

/// The new server makes templates as a user's does, without the memory that the other benchmarks ask for.
async fn restart(bed: &Testbed) -> Result<()> {
    bed.stop().await?;
    bed.start_server(bed.aenv("serve").env_remove(WARM_AFTER)).await
}

/// Makes a template of a new image for each number, and returns their names once the store has them.
async fn pull_all(bed: &Testbed, numbers: std::ops::Range<usize>) -> Result<Vec<String>> {
    eprintln!("Pulling {} images", numbers.len());
    let archive = bed.home().join("further.tar");
    let mut names = Vec::new();
    for number in numbers {
        let name = format!("image-{number}");
        let mut layer = Layer::new(bed.home())?;
        layer.add(&format!("opt/{name}"), &Filler(number as u64).bytes(OWN_BYTES))?;
        layer.write_image(&bed.image, BaseLayers::Omitted, &archive)?;
        let template =
            NewTemplate { name: Some(name.clone()), cpu_count: Some(1), memory_mb: Some(512), ..Default::default() };
        bed.client.import(&template, fs_err::read(&archive)?).await?.finish(drop).await?;
        bed.client.wait_until_stored(Saved::Template(&name), |cause| eprintln!("{cause}")).await?;
        names.push(name);
    }
    Ok(names)
}

/// The first command shows that the guest has this image's disk, and not another's.
async fn start_image(bed: &Testbed, name: &str) -> Result<(Sandbox, Timing)> {
    bed.start_and_run(name, &format!("test -f /opt/{name}")).await
}

/// Starts each image and the warm template in turns, on an idle server.
async fn first_results(bed: &Testbed, names: &[String]) -> Result<(Vec<Timing>, Vec<Timing>)> {
    let mut new = Vec::new();
    let mut warm = Vec::new();
    bed.settle().await?;
    for name in names {
        let (sandbox, timing) = bed.counted_start(TEMPLATE).await?;
        warm.push(timing);
        bed.delete([sandbox]).await?;

        let meter = Meter::start(bed).await?;
        let (sandbox, timing) = start_image(bed, name).await?;
        new.push(timing.with(meter.stop().await?));
        bed.delete([sandbox]).await?;
    }
    Ok((new, warm))
}

/// Each start follows the deletion of the one before at once, so the pools get no time of their own to refill.
async fn stream(bed: &Testbed, names: &[String], report: &mut Report) -> Result<()> {
    let mut timings = Vec::new();
    let meter = Meter::start(bed).await?;
    let started = Instant::now();
    for name in names {
        let (sandbox, timing) = start_image(bed, name).await?;
        timings.push(timing);
        bed.client.kill(&sandbox.sandbox_id).await?;
    }
    let rate = names.len() as f64 / started.elapsed().as_secs_f64();
    let counts = meter.stop().await?;

    let what = format!("stream over {} images", names.len());
    report.at_least(&format!("{what}: served from a pool"), "%", pooled_percent(&timings), 90.0);
    report.figure(format!("{what}: pace, one after another"), rate, "starts/s");
    report.figure(format!("{what}: first result"), totals(&timings).p50, "ms");
    report.count(&format!("{what}: all of it, with refills and deletes"), counts);
    Ok(())
}

/// What the store holds for the top layer of each image.
async fn own_layer_bytes(bed: &Testbed, names: &[String]) -> Result<f64> {
    let mut total = 0;
    for name in names {
        let snapshot = SavedSnapshot::find(bed, name).await?;
        let disk = &snapshot.manifest.disk;
        if let Some(own) = disk.layers.iter().take(disk.image_layers).next_back() {
            total += snapshot.stored_bytes(own.id)?;
        }
    }
    Ok(total as f64)
}

async fn stored_bytes(bed: &Testbed) -> Result<f64> {
    bed.settle().await?;
    Ok(bytes_under(&bed.home().join("store"))? as f64)
}

fn bytes_under(directory: &Path) -> Result<u64> {
    let mut total = 0;
    for entry in fs_err::read_dir(directory)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        total += if metadata.is_dir() { bytes_under(&entry.path())? } else { metadata.len() };
    }
    Ok(total)
}
