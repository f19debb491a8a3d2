//! The commands that act on this host, which a build of the client alone leaves out.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use crate::{bench, block, cli, convert, doctor, egress, layer, migrate, server, settings::SettingsArgs, setup, stop};

#[derive(Subcommand)]
pub enum Command {
    /// Run the server: the API, and sandboxes on this host
    Serve(SettingsArgs),
    /// Run a cluster's API, which keeps no state
    Gateway(SettingsArgs),
    /// Run a cluster's sandboxes on this host, or list and drain its nodes
    #[command(args_conflicts_with_subcommands = true)]
    Node {
        #[command(subcommand)]
        command: Option<cli::node::Command>,
        #[command(flatten)]
        settings: SettingsArgs,
    },
    /// Move a single server's catalog into a cluster's database
    Migrate(SettingsArgs),
    /// Pause the running sandboxes, and end everything that belongs to a home
    Stop(stop::StopArgs),
    /// Measure speed against the targets
    Bench(bench::Arguments),
    /// Look into overlaybd layer files
    #[command(subcommand)]
    Layer(layer::Command),
    /// Get the guest kernel, and Firecracker where KVM is usable
    Setup(SettingsArgs),
    /// Say what this host offers and how to mend what is missing
    Doctor(doctor::Arguments),
    #[command(hide = true)]
    ConvertLayer(convert::Arguments),
    #[command(hide = true)]
    BlockServer(block::Arguments),
    #[command(hide = true)]
    EgressProxy(egress::Arguments),
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Serve(settings) => server::serve(settings.resolve()?),
            Self::Gateway(settings) => server::gateway(settings.resolve()?),
            Self::Node { command: Some(command), .. } => cli::block_on(command.run()),
            Self::Node { command: None, settings } => server::node(settings.resolve()?),
            Self::Migrate(settings) => migrate::run(&settings.resolve()?),
            Self::Stop(arguments) => stop::stop(arguments),
            Self::BlockServer(arguments) => block::run(arguments),
            Self::EgressProxy(arguments) => egress::run(arguments),
            Self::Bench(arguments) => bench::run(arguments),
            Self::Layer(command) => layer::run(command),
            Self::ConvertLayer(arguments) => Ok(convert::run(arguments)),
            Self::Setup(settings) => setup::run(&settings.resolve()?),
            Self::Doctor(arguments) => doctor::run(arguments),
        }
    }
}
