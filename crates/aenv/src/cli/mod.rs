//! The commands that talk to a server.

mod agentenv;
pub mod auth;
mod build;
mod checkpoint;
pub mod completion;
mod compose;
mod conflicts;
mod copy;
mod defaults;
pub mod docker;
mod exec;
mod forward;
mod history;
mod image_list;
mod inspect;
mod key;
mod login;
mod network_policy;
pub mod node;
mod pull;
mod pull_list;
mod retry;
mod sandbox;
mod secret;
mod selection;
mod service;
mod session;
mod snapshot;
mod store;
mod team;
mod template;
mod terminal;
mod top;
mod transfer;
mod values;
mod volume;

use std::process::ExitCode;

use aenv_api::sandbox::State;
use anyhow::Result;
use clap::Subcommand;

use self::agentenv::Defaults;
use crate::output::note;

#[derive(Subcommand)]
pub enum Command {
    /// Check and store a server's URL and API key
    Auth(auth::Auth),
    /// Make a template from an OCI image, or from each of a list
    #[command(
        after_help = "Examples:\n  aenv pull ubuntu:22.04 --name ubuntu\n  aenv pull docker-archive:task.tar --memory 2048\n  aenv pull --from-file images.txt --label dataset=swe"
    )]
    Pull(pull::Pull),
    /// Make a template from a Dockerfile
    #[command(
        after_help = "Examples:\n  aenv build Dockerfile --name task\n  aenv build . -f docker/Dockerfile --name task"
    )]
    Build(build::Build),
    /// List, inspect, label, publish or delete templates, or watch a build
    #[command(subcommand, visible_alias = "templates", alias = "image")]
    Template(template::Command),
    /// The same as `template list`
    #[command(hide = true)]
    Images(template::List),
    /// The same as `template delete`
    #[command(hide = true)]
    Rmi(template::Delete),
    /// Start a sandbox and attach a shell
    #[command(after_help = "Examples:\n  aenv start ubuntu\n  aenv start ubuntu -d --timeout 1h --metadata run=7")]
    Start(exec::Start),
    /// Run a Compose project as one sandbox, or save it as a template
    #[command(subcommand)]
    Compose(compose::Command),
    /// Attach a shell to a sandbox, resuming it if it is paused
    #[command(visible_alias = "cn", alias = "attach")]
    Connect(exec::Connect),
    /// Run a program in a sandbox and return its exit code
    #[command(
        after_help = "Examples:\n  aenv exec ID python3 -m pytest\n  aenv exec -u root ID sh -c 'ls /root | wc -l'"
    )]
    Exec(exec::Exec),
    /// Run a program in a new sandbox, return its exit code, and delete the sandbox
    #[command(
        after_help = "Examples:\n  aenv run python:3.13 -- python3 -c 'print(6 * 7)'\n  aenv run base -t -- bash"
    )]
    Run(exec::Run),
    /// Copy a file or directory into a sandbox
    #[command(after_help = "Examples:\n  aenv upload ID ./repo /work")]
    Upload(transfer::Upload),
    /// Copy a file or directory out of a sandbox
    Download(transfer::Download),
    /// Copy a file or directory into or out of a sandbox, as `docker cp` does
    #[command(after_help = "Examples:\n  aenv cp ./repo ID:/work\n  aenv cp ID:/work/result.txt .")]
    Cp(copy::Cp),
    /// Make ports of a sandbox reachable on this machine
    #[command(after_help = "Examples:\n  aenv port-forward ID 8080:80 5432")]
    PortForward(forward::PortForward),
    /// List sandboxes
    #[command(visible_aliases = ["ls", "ps"])]
    List(sandbox::List),
    /// Show all that is known of a sandbox
    Inspect(inspect::Inspect),
    /// Show a sandbox's events, commands and refusals, its services' output and the end of its console
    Logs(inspect::Logs),
    /// Show, live, what the running sandboxes take of the host
    #[command(alias = "stats")]
    Top(top::Top),
    /// Save a sandbox's state and stop it
    #[command(mut_args = completion::only(State::Running))]
    Pause(sandbox::Pause),
    /// Continue a paused sandbox
    #[command(alias = "unpause", mut_args = completion::only(State::Paused))]
    Resume(sandbox::Resume),
    /// Set how much longer a sandbox lives
    #[command(mut_args = completion::only(State::Running))]
    Timeout(sandbox::Timeout),
    /// Delete sandboxes, running or paused
    #[command(visible_aliases = ["rm", "kill"])]
    #[command(after_help = "Examples:\n  aenv delete ID\n  aenv delete --metadata run=7")]
    Delete(sandbox::Delete),
    /// Create, list or delete snapshots
    #[command(subcommand, visible_alias = "snap")]
    Snapshot(snapshot::Command),
    /// Copy a sandbox, memory included, into new ones
    #[command(after_help = "Examples:\n  aenv fork ID -n 8")]
    Fork(snapshot::Fork),
    /// Return a sandbox to a snapshot's state
    Rollback(snapshot::Rollback),
    /// Start a sandbox that has failed from its last snapshot
    Restore(snapshot::Restore),
    /// Create, list, inspect, save or delete volumes, which outlive sandboxes
    #[command(subcommand)]
    Volume(volume::Command),
    /// Save many sandboxes at once, and bring them all back
    #[command(subcommand)]
    Checkpoint(checkpoint::Command),
    /// Store values that sandboxes can use in HTTPS requests, and cannot read
    #[command(subcommand)]
    Secret(secret::Command),
    /// Create, list, update or delete teams and their quotas
    #[command(subcommand)]
    Team(team::Command),
    /// Show the sandbox, CPU and memory time and the storage that teams have used
    #[command(
        after_help = "Examples:\n  aenv usage --since 7d\n  aenv usage --by job --since 2027-01-01 --until 2027-02-01"
    )]
    Usage(history::Usage),
    /// Show which key changed what
    Audit(history::Audit),
    /// Create, list or revoke API keys
    #[command(subcommand)]
    Key(key::Command),
    /// Publish a snapshot's root filesystem as an overlaybd image
    Push(store::Push),
    /// See what the store holds, import from it, collect its garbage, or wait for an upload
    #[command(subcommand)]
    Store(store::Store),
    /// Look at the server's cache of stored data
    #[command(subcommand)]
    Cache(store::Cache),
}

pub fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    // A write to a pipe that nobody reads must not hold up the exit.
    runtime.shutdown_background();
    result
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Auth(command) => command.run().await?,
            Self::Pull(command) => return command.run().await,
            Self::Build(command) => command.run().await?,
            Self::Template(command) => return command.run().await,
            Self::Images(command) => command.run().await?,
            Self::Rmi(command) => return command.run().await,
            Self::Start(command) => return command.run().await,
            Self::Compose(command) => return command.run().await,
            Self::Connect(command) => return command.run().await,
            Self::Exec(command) => return Ok(exec::exit_code(command.run().await)),
            Self::Run(command) => return Ok(exec::exit_code(command.run().await)),
            Self::Inspect(command) => command.run().await?,
            Self::Logs(command) => command.run().await?,
            Self::Upload(command) => command.run(Defaults::chosen()?).await?,
            Self::Download(command) => command.run(Defaults::chosen()?).await?,
            Self::Cp(command) => command.run().await?,
            Self::PortForward(command) => command.run().await?,
            Self::List(command) => command.run().await?,
            Self::Top(command) => command.run().await?,
            Self::Pause(command) => command.run().await?,
            Self::Resume(command) => command.run().await?,
            Self::Timeout(command) => command.run().await?,
            Self::Delete(command) => return command.run().await,
            Self::Snapshot(command) => return command.run().await,
            Self::Fork(command) => return command.run().await,
            Self::Rollback(command) => command.run().await?,
            Self::Restore(command) => command.run().await?,
            Self::Volume(command) => return command.run().await,
            Self::Checkpoint(command) => return command.run().await,
            Self::Secret(command) => return command.run().await,
            Self::Team(command) => return command.run().await,
            Self::Usage(command) => command.run().await?,
            Self::Audit(command) => command.run().await?,
            Self::Key(command) => command.run().await?,
            Self::Push(command) => command.run().await?,
            Self::Store(command) => return command.run().await,
            Self::Cache(command) => command.run().await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Reports a failure that does not end the command, in the form that `main` uses for those that do.
fn report(error: &anyhow::Error) -> ExitCode {
    note(&format!("error: {error:#}"));
    ExitCode::FAILURE
}
