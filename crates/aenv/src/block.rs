//! The block server's two processes, which the node starts. A keeper outlives upgrades and then starts the new binary
//! as its worker, so these arguments only ever grow.

use std::{
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, ExitCode},
};

use anyhow::Result;
use clap::Args;

use crate::{
    logging::{self, LogFilter, LogFormat},
    process::{own_program, return_freed_memory},
};

#[derive(Args)]
pub struct Arguments {
    run: PathBuf,
    local: PathBuf,
    #[arg(long)]
    worker: bool,
    #[arg(long)]
    takeover: bool,
}

pub fn run(Arguments { run, local, worker, takeover }: Arguments) -> Result<ExitCode> {
    logging::init(LogFormat::Text, &LogFilter::default());
    return_freed_memory();
    let paths = aenv_block::Paths { run, local };
    if worker {
        aenv_block::run_worker(paths, takeover)?;
    } else {
        let installed = std::env::current_exe().ok();
        aenv_block::run_keeper(&paths, |takeover| {
            let mut worker = Command::new(installed.clone().filter(|path| path.exists()).unwrap_or_else(own_program));
            worker.arg0("aenv").arg("block-server").args([&paths.run, &paths.local]).arg("--worker");
            worker.args(takeover.then_some("--takeover"));
            worker
        })?;
    }
    Ok(ExitCode::SUCCESS)
}
