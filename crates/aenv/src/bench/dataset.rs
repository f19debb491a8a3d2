//! Pulling, labelling, listing and deleting many images, against a tenth as many. What each image costs should not grow.

use std::{
    cell::Cell,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::Value;

use super::{
    counts::Meter,
    registry::Registry,
    report::{Report, Spread, milliseconds},
    testbed::{Testbed, WARM_AFTER},
};

const LABEL: &str = "--label=dataset=bench";
/// How much more an image of the long list may cost than one of the short list.
const TARGET: f64 = 1.25;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// How many images the long list has
    #[arg(long, default_value_t = 1000, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(10..))]
    images: u16,
}

/// What one list cost, for each of its images.
struct Costs {
    /// Milliseconds, by what was done.
    times: [(&'static str, f64); 3],
    cpu_ms: f64,
    /// In MiB, and for the whole list.
    most_memory: f64,
}

pub async fn dataset(bed: &Testbed, Options { images }: Options) -> Result<Report> {
    let (long, short) = (usize::from(images), usize::from(images) / 10);
    let registry = Registry::serve(1 + short + long).await?;
    let (first, rest) = registry.images.split_at(1);
    bed.start_server(bed.aenv("serve").env_remove(WARM_AFTER)).await?;
    // This one pays for the shared layer and for the base snapshot, and keeps them.
    run(bed, &["pull", &first[0]]).await?;
    let few = measure(bed, &rest[..short]).await?;
    let many = measure(bed, &rest[short..]).await?;

    let mut report = bed.report_on("dataset", "images of 16 KiB on one base");
    let against = format!("a list of {short}");
    let mut compare = |measure: &str, unit, ours, baseline| {
        let measure = format!("{measure}, in a list of {long}");
        report.compare(&measure, unit, Spread::of([ours]), (&against, Spread::of([baseline])), TARGET);
    };
    for ((what, ours), (_, baseline)) in many.times.into_iter().zip(few.times) {
        compare(&format!("time to {what} an image"), "ms", ours, baseline);
    }
    compare("host CPU for an image", "ms", many.cpu_ms, few.cpu_ms);
    let per_image = |costs: &Costs, count: usize| costs.most_memory * 1024.0 / count as f64;
    compare("the server's most memory for an image", "KiB", per_image(&many, long), per_image(&few, short));
    report.figure(format!("the server's most memory, with {short}"), few.most_memory, "MiB");
    report.figure(format!("the server's most memory, with {long}"), many.most_memory, "MiB");
    Ok(report)
}

async fn measure(bed: &Testbed, images: &[String]) -> Result<Costs> {
    eprintln!("Pulling, listing and deleting {} images", images.len());
    let list = bed.home().join("images.txt");
    fs_err::write(&list, images.join("\n"))?;
    let from_file = format!("--from-file={}", list.display());
    let count = images.len() as f64;
    // Each time lasts until the work that the command has left for the background is done too.
    let timed = async |arguments: &[&str]| {
        let started = Instant::now();
        let output = run(bed, arguments).await?;
        bed.settle().await?;
        anyhow::Ok((output, milliseconds(started.elapsed()) / count))
    };
    let most_memory = Cell::new(0.0);
    let meter = Meter::start(bed).await?;
    let work = async {
        let (_, pull) = timed(&["pull", &from_file, LABEL]).await?;
        let (listed, list) = timed(&["template", "list", LABEL]).await?;
        ensure!(serde_json::from_slice::<Vec<Value>>(&listed)?.len() == images.len(), "the list lacks an image");
        let (_, delete) = timed(&["template", "delete", LABEL]).await?;
        Ok([("pull and label", pull), ("list", list), ("delete", delete)])
    };
    let times = tokio::select! {
        times = work => times?,
        never = watch_memory(bed, &most_memory) => match never {},
    };
    Ok(Costs { times, cpu_ms: meter.stop().await?.host_cpu_ms / count, most_memory: most_memory.get() })
}

async fn watch_memory(bed: &Testbed, most: &Cell<f64>) -> Infallible {
    loop {
        most.set(most.get().max(bed.server_heap().unwrap_or(0.0)));
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

/// Runs the command line, and returns what it printed.
async fn run(bed: &Testbed, arguments: &[&str]) -> Result<Vec<u8>> {
    let output =
        bed.aenv(arguments[0]).args(&arguments[1..]).env("AENV_URL", bed.url).kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}
