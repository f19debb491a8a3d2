//! `aenv bench`: each speed target, measured beside its baseline in one run.

mod bare;
mod fork;
mod pause;
mod report;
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
}

pub fn run(Arguments { benchmark, json, check }: Arguments) -> Result<ExitCode> {
    let report = match benchmark {
        Benchmark::Start(options) => testbed::run(options, start::start),
        Benchmark::Resume { options, generations } => {
            testbed::run(options, async |bed| start::resume(bed, generations).await)
        }
        Benchmark::Pause(options) => testbed::run(options, pause::pause),
        Benchmark::Fork(options) => testbed::run(options, fork::fork),
    }?;
    print_line(&if json { serde_json::to_string_pretty(&report)? } else { report.describe() })?;
    Ok(if check && !report.met() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
