//! The egress proxy's process, which the node starts.

use std::{os::fd::AsFd, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Args;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::{
    logging::{self, LogFilter, LogFormat},
    process::{return_freed_memory, runtime},
};

#[derive(Args)]
pub struct Arguments {
    directory: PathBuf,
}

pub fn run(Arguments { directory }: Arguments) -> Result<ExitCode> {
    logging::init(LogFormat::Text, &LogFilter::default());
    return_freed_memory();
    // A core dump would hold secrets' values.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let orders = std::io::stdin().as_fd().try_clone_to_owned()?;
    runtime()?.block_on(aenv_egress::run(&directory, orders))?;
    Ok(ExitCode::SUCCESS)
}
