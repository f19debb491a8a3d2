//! The `aenv` command: the client, and every server role.

mod output;
mod settings;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Sandboxes for AI agents: microVMs made from OCI images.
#[derive(Parser)]
#[command(name = "aenv", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {}

fn main() -> ExitCode {
    run(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {}
}
