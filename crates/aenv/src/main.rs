//! The `aenv` command: the client, and every server role.

mod bench;
mod block;
mod cli;
mod convert;
mod doctor;
mod host;
mod layer;
mod migrate;
mod output;
mod process;
mod server;
mod settings;
mod setup;
mod stop;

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
enum Command {
    #[command(flatten)]
    Client(cli::Command),
    /// Run the server: the API, and sandboxes on this host
    Serve(settings::SettingsArgs),
    /// Run a cluster's API, which keeps no state
    Gateway(settings::SettingsArgs),
    /// Run a cluster's sandboxes on this host, or list and drain its nodes
    #[command(args_conflicts_with_subcommands = true)]
    Node {
        #[command(subcommand)]
        command: Option<cli::node::Command>,
        #[command(flatten)]
        settings: settings::SettingsArgs,
    },
    /// Move a single server's catalog into a cluster's database
    Migrate(settings::SettingsArgs),
    /// Pause the running sandboxes, and end everything that belongs to a home
    Stop(stop::StopArgs),
    /// Measure speed against the targets
    Bench(bench::Arguments),
    /// Look into overlaybd layer files
    #[command(subcommand)]
    Layer(layer::Command),
    /// Get the guest kernel, and Firecracker where KVM is usable
    Setup(settings::SettingsArgs),
    /// Say what this host offers and how to mend what is missing
    Doctor {
        #[command(flatten)]
        settings: settings::SettingsArgs,
        #[command(flatten)]
        output: output::Output,
    },
    #[command(hide = true)]
    ConvertLayer(convert::Arguments),
    #[command(hide = true)]
    BlockServer(block::Arguments),
}

fn main() -> ExitCode {
    run(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Client(command) => cli::block_on(command.run()),
        Command::Serve(settings) => server::serve(settings.resolve()?),
        Command::Gateway(settings) => server::gateway(settings.resolve()?),
        Command::Node { command: Some(command), .. } => cli::block_on(command.run()),
        Command::Node { command: None, settings } => server::node(settings.resolve()?),
        Command::Migrate(settings) => migrate::run(&settings.resolve()?),
        Command::Stop(arguments) => stop::stop(arguments),
        Command::BlockServer(arguments) => block::run(arguments),
        Command::Bench(arguments) => bench::run(arguments),
        Command::Layer(command) => layer::run(command),
        Command::ConvertLayer(arguments) => Ok(convert::run(arguments)),
        Command::Setup(settings) => setup::run(&settings.resolve()?),
        Command::Doctor { settings, output } => doctor::run(&settings.resolve()?, output),
    }
}
