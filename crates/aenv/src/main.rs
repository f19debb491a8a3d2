//! The `aenv` command: the client and, with the feature `server`, every server role.

#[cfg(feature = "server")]
mod bench;
#[cfg(feature = "server")]
mod block;
mod cli;
#[cfg(feature = "server")]
mod convert;
#[cfg(feature = "server")]
mod doctor;
#[cfg(feature = "server")]
mod egress;
#[cfg(feature = "server")]
mod host;
#[cfg(feature = "server")]
mod host_commands;
#[cfg(feature = "server")]
mod layer;
#[cfg(feature = "server")]
mod logging;
#[cfg(feature = "server")]
mod migrate;
mod output;
#[cfg(feature = "server")]
mod process;
mod progress;
#[cfg(all(test, feature = "server"))]
mod reference;
#[cfg(feature = "server")]
mod server;
#[cfg(feature = "server")]
mod settings;
#[cfg(feature = "server")]
mod setup;
#[cfg(feature = "server")]
mod stop;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::output::note;

const EXAMPLE: &str = "To begin:
  aenv auth
  aenv pull ubuntu:22.04 --name ubuntu
  aenv start ubuntu";

/// Sandboxes for AI agents: microVMs made from OCI images.
#[derive(Parser)]
#[command(name = "aenv", version, after_help = EXAMPLE)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Client(Box<cli::Command>),
    #[cfg(feature = "server")]
    #[command(flatten)]
    Host(Box<host_commands::Command>),
    /// List and drain a cluster's nodes
    #[cfg(not(feature = "server"))]
    #[command(subcommand)]
    Node(cli::node::Command),
    /// Print the script that completes commands, sandbox IDs and template names in a shell
    #[command(after_help = "Examples:\n  source <(aenv completion bash)")]
    Completion {
        /// The shell that is to read it
        shell: clap_complete::Shell,
    },
    /// Print a script that completes only commands and options, and never asks a server
    Completions {
        /// The shell that is to read it
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    cli::completion::answer_shell(Cli::command);
    let parsed = Cli::try_parse().unwrap_or_else(|error| cli::docker::advise(error, std::env::args_os()).exit());
    run(parsed.command).unwrap_or_else(|error| {
        note(&format!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Client(command) => cli::block_on(command.run()),
        #[cfg(feature = "server")]
        Command::Host(command) => command.run(),
        #[cfg(not(feature = "server"))]
        Command::Node(command) => cli::block_on(command.run()),
        Command::Completion { shell } => cli::completion::print_script(shell).map(|()| ExitCode::SUCCESS),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "aenv", &mut script);
            output::print_line(&String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
        }
    }
}
