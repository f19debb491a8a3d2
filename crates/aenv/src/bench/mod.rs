//! `aenv bench`: each speed target, measured beside its baseline in one run.

mod all;
mod archives;
mod bare;
mod burst;
mod catalog;
mod checkpoint;
mod cluster;
mod cold;
mod compose;
mod convert;
mod counts;
mod dataset;
mod density;
mod disk;
mod enclosure;
mod fork;
mod idle;
mod images;
mod layers;
mod layout;
mod pause;
mod platform;
mod qcow2;
mod registry;
mod report;
mod resume;
mod sample;
mod saved;
mod simulated;
mod start;
mod testbed;
mod timing;
mod volumes;
mod work;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};

use self::{
    layout::{Page, Style},
    report::Report,
};
use crate::output::print_line;

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the results as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Print the results as Markdown, with a description of the host
    #[arg(long, global = true, conflicts_with = "json")]
    markdown: bool,
    /// Exit with status 1 if a target is missed
    #[arg(long, global = true)]
    check: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Every benchmark, in one report that also says which could not run
    All(all::Options),
    #[command(flatten)]
    One(Benchmark),
}

#[derive(Subcommand)]
enum Benchmark {
    /// From a request for a sandbox to its first command's result
    Start(testbed::Options),
    /// From a request to resume to the first command's result
    Resume {
        #[command(flatten)]
        options: testbed::Options,
        #[command(flatten)]
        load: resume::Options,
    },
    /// Pause and snapshot, after a guest has changed memory, freed memory or written to its disk
    Pause {
        #[command(flatten)]
        options: testbed::Options,
        #[command(flatten)]
        load: pause::Options,
    },
    /// Fork into 16, until all have answered
    Fork(testbed::Options),
    /// Images that have never run: their first result, their size in the store, and their use of the pools
    Images {
        #[command(flatten)]
        options: testbed::Options,
        #[command(flatten)]
        load: images::Options,
    },
    /// Pulling, labelling, listing and deleting 1,000 small images, against 100
    Dataset {
        #[command(flatten)]
        options: testbed::Options,
        #[command(flatten)]
        load: dataset::Options,
    },
    /// A checkpoint of 24 sandboxes, against 24 snapshots at once
    Checkpoint {
        #[command(flatten)]
        options: testbed::Options,
        #[command(flatten)]
        load: checkpoint::Options,
    },
    /// A saved project with PostgreSQL and Redis, against a plain start and beside podman
    Compose {
        #[command(flatten)]
        options: testbed::Options,
        #[command(flatten)]
        project: compose::Options,
    },
    /// A start with a volume of 10 MiB and of 10 GiB, against one without, and the host's cache of it
    Volumes {
        #[command(flatten)]
        options: testbed::Options,
        #[command(flatten)]
        load: volumes::Options,
    },
    /// Touching memory, unpacking, importing and compiling in a guest, against a plain virtual machine
    Work {
        #[command(flatten)]
        options: testbed::Options,
        #[command(flatten)]
        load: work::Options,
    },
    /// Many large sandboxes that work and then wait, in one small memory cgroup
    Density {
        #[command(flatten)]
        options: testbed::Options,
        #[command(flatten)]
        load: density::Options,
    },
    /// The memory of an idle sandbox: fresh, resumed and shrunk
    Idle(testbed::Options),
    /// 200 creates at once on a node with room for 50, and 10,000 paused sandboxes
    Burst(testbed::Options),
    /// The first command on an empty cache, from an S3 server 10 ms away
    Cold {
        #[command(flatten)]
        options: testbed::Options,
        /// The binary of MinIO, which the benchmark starts for itself
        #[arg(long, default_value = "minio", value_name = "FILE")]
        minio: std::path::PathBuf,
    },
    /// Converting an image, against umoci
    Convert(testbed::Options),
    /// Lookups and lists in a catalog of very many templates
    Catalog {
        #[command(flatten)]
        options: testbed::Options,
        /// How many templates it has
        #[arg(long, default_value_t = 1_500_000, value_name = "COUNT")]
        templates: u32,
    },
    /// A start through a separate gateway, and placement among simulated nodes
    Cluster {
        #[command(flatten)]
        options: testbed::Options,
        #[command(flatten)]
        size: cluster::Options,
    },
    /// Reading and writing layers, against a flat file
    Layers(sample::Options),
    /// I/O through a served disk, against qemu-storage-daemon
    Disk(sample::Options),
}

pub fn run(Arguments { command, json, markdown, check }: Arguments) -> Result<ExitCode> {
    let mut page = Page::new(if markdown { Style::Markdown } else { Style::Terminal });
    let (as_json, failed) = match command {
        Command::All(options) => {
            let summary = all::all(options)?;
            summary.lay_out(&mut page);
            (serde_json::to_string_pretty(&summary)?, summary.has_failure() || (check && !summary.met()))
        }
        Command::One(benchmark) => {
            let report = measure(benchmark)?;
            page.report(&report);
            if markdown {
                page.platform(&report.host);
            }
            (serde_json::to_string_pretty(&report)?, check && !report.met())
        }
    };
    print_line(&if json { as_json } else { page.finish() })?;
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn measure(benchmark: Benchmark) -> Result<Report> {
    match benchmark {
        Benchmark::Start(options) => testbed::run(options, start::start),
        Benchmark::Resume { options, load } => testbed::run(options, async |bed| resume::resume(bed, load).await),
        Benchmark::Pause { options, load } => testbed::run(options, async |bed| pause::pause(bed, load).await),
        Benchmark::Fork(options) => testbed::run(options, fork::fork),
        Benchmark::Images { options, load } => testbed::run(options, async |bed| images::images(bed, load).await),
        Benchmark::Dataset { options, load } => testbed::run(options, async |bed| dataset::dataset(bed, load).await),
        Benchmark::Checkpoint { options, load } => {
            testbed::run(options, async |bed| checkpoint::checkpoint(bed, load).await)
        }
        Benchmark::Compose { options, project } => {
            testbed::run(options, async |bed| compose::compose(bed, project).await)
        }
        Benchmark::Volumes { options, load } => testbed::run(options, async |bed| volumes::volumes(bed, load).await),
        Benchmark::Work { options, load } => testbed::run(options, async |bed| work::work(bed, load).await),
        Benchmark::Density { options, load } => testbed::run(options, async |bed| density::density(bed, load).await),
        Benchmark::Idle(options) => testbed::run(options, idle::idle),
        Benchmark::Burst(options) => testbed::run(options, burst::burst),
        Benchmark::Cold { options, minio } => testbed::run(options, async |bed| cold::cold(bed, &minio).await),
        Benchmark::Convert(options) => testbed::run(options, convert::convert),
        Benchmark::Catalog { options, templates } => {
            testbed::run(options, async |bed| catalog::catalog(bed, templates).await)
        }
        Benchmark::Cluster { options, size } => testbed::run(options, async |bed| cluster::cluster(bed, size).await),
        Benchmark::Layers(options) => layers::layers(&options),
        Benchmark::Disk(options) => disk::disk(&options),
    }
}
