//! `aenv stop`.

use std::process::ExitCode;

use aenv_node::{Config, ErrorKind, Home, Node, Phases};
use anyhow::{Result, ensure};
use clap::Args;
use futures::StreamExt;
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};

use crate::{
    host,
    output::note,
    process::{own_program, runtime},
    server::AGENT,
    settings::SettingsArgs,
};

#[derive(Args)]
pub struct StopArgs {
    #[command(flatten)]
    settings: SettingsArgs,
    /// Delete any sandbox that cannot be paused, instead of leaving it running
    #[arg(long)]
    force: bool,
}

pub fn stop(StopArgs { settings, force }: StopArgs) -> Result<ExitCode> {
    host::require_root("stopping the server")?;
    let settings = settings.resolve()?;
    ensure!(
        settings.home.exists(),
        "{} does not exist; name the server's home with --home or AENV_HOME",
        settings.home.display()
    );
    if let Some(server) = Home::server(&settings.home).and_then(|id| Pid::from_raw(id.try_into().ok()?))
        && let Ok(server) = pidfd_open(server, PidfdFlags::empty())
    {
        pidfd_send_signal(&server, Signal::TERM)?;
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&server, PollFlags::IN)], None))?;
    }
    let home = Home::lock(&settings.home)?;
    let Some(config) = Config::last_used(&home) else {
        home.deactivate()?;
        note("Stopped.");
        return Ok(ExitCode::SUCCESS);
    };
    runtime()?.block_on(async {
        let node =
            Node::open(home, Config { pool_size: 0, stopping: true, program: own_program(), agent: AGENT, ..config })
                .await?;
        pause_all(&node, force).await;
        let unstored = node.catalog().unstored_count().await?;
        if unstored > 0 {
            note(&format!("{unstored} snapshots are only in this home so far. The next server stores them."));
        }
        let left = node.close().await?;
        ensure!(
            left == 0,
            "{left} sandboxes are still running; mend the cause and stop again, or delete them with --force"
        );
        note("Stopped.");
        Ok(ExitCode::SUCCESS)
    })
}

/// With `force`, deletes those that cannot be paused.
pub async fn pause_all(node: &Node, force: bool) {
    let pause = async |id: String| match node.pause(&id, true, Phases::start()).await {
        Ok(()) => note(&format!("Paused {id}.")),
        Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict) => {}
        Err(error) if force && node.delete(&id).await.is_ok() => note(&format!("Deleted {id}: {error}")),
        Err(error) => note(&format!("error: {error}")),
    };
    futures::stream::iter(node.running()).for_each_concurrent(8, pause).await;
}
