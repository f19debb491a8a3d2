//! `aenv bench`: each speed target, measured beside its baseline in one run.

mod bare;
mod burst;
mod catalog;
mod cluster;
mod cold;
mod convert;
mod density;
mod disk;
mod enclosure;
mod fork;
mod idle;
mod images;
mod layers;
mod pause;
mod qcow2;
mod report;
mod sample;
mod simulated;
mod start;
mod testbed;
mod timing;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::output::print_line;

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    benchmark: Benchmark,
    /// Print the results as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Exit with status 1 if a target is missed
    #[arg(long, global = true)]
    check: bool,
}

#[derive(Subcommand)]
enum Benchmark {
    /// From a request for a sandbox to its first command's result
    Start(testbed::Options),
    /// From a request to resume to the first command's result
    Resume {
        #[command(flatten)]
        options: testbed::Options,
        /// How many pauses the long-lived sandbox has behind it
        #[arg(long, default_value_t = 200)]
        generations: usize,
    },
    /// Pause and snapshot, with 32 MiB of changed memory
    Pause(testbed::Options),
    /// Fork into 16, until all have answered
    Fork(testbed::Options),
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

pub fn run(Arguments { benchmark, json, check }: Arguments) -> Result<ExitCode> {
    let report = match benchmark {
        Benchmark::Start(options) => testbed::run(options, start::start),
        Benchmark::Resume { options, generations } => {
            testbed::run(options, async |bed| start::resume(bed, generations).await)
        }
        Benchmark::Pause(options) => testbed::run(options, pause::pause),
        Benchmark::Fork(options) => testbed::run(options, fork::fork),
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
    }?;
    print_line(&if json { serde_json::to_string_pretty(&report)? } else { report.describe() })?;
    Ok(if check && !report.met() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
