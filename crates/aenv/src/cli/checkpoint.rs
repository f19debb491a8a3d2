//! `aenv checkpoint`.

use std::{process::ExitCode, time::Duration};

use aenv_api::{
    checkpoint::{Checkpoint, NewCheckpoint, RestoreCheckpoint},
    storage::Storage,
};
use aenv_client::Client;
use anyhow::{Result, anyhow, bail};
use clap::Subcommand;

use super::{auth::Server, report, store::Common, template::delete_each, values};
use crate::progress::during;

const STORAGE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum Command {
    /// Save every sandbox that has some metadata, all or none, while they run on
    #[command(after_help = "Examples:\n  aenv checkpoint create step-40 --metadata run=7 --wait")]
    Create {
        name: String,
        /// Selects the sandboxes that have this label
        #[arg(long, required = true, value_parser = values::pair, value_name = "KEY=VALUE")]
        metadata: Vec<(String, String)>,
        /// Return only once the store has it, so that it outlasts the loss of a node
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Bring each of its sandboxes back under its own ID and token, as it was then
    Restore {
        name: String,
        /// How long they then live, such as 90, 10m or 2h [default: what each had left, and at least 5m]
        #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
        timeout: Option<u64>,
        #[command(flatten)]
        common: Common,
    },
    /// List checkpoints
    #[command(visible_alias = "ls")]
    List(Common),
    /// Delete checkpoints; their sandboxes go on
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        server: Server,
    },
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Create { name, metadata, wait, common } => {
                let client = common.server.client()?;
                let request = NewCheckpoint::new(name, values::distinct(metadata)?);
                let mut checkpoint = during("Saving", client.create_checkpoint(&request)).await?;
                if wait {
                    checkpoint = during("Uploading", until_stored(&client, checkpoint)).await?;
                }
                let Checkpoint { name, sandbox_count, .. } = &checkpoint;
                common.output.print(&checkpoint, || format!("Saved {sandbox_count} sandboxes as {name}"))?;
            }
            Self::Restore { name, timeout, common } => {
                let mut request = RestoreCheckpoint::default();
                request.timeout = timeout;
                let results = during("Restoring", common.server.client()?.restore_checkpoint(&name, &request)).await?;
                let restored = results.iter().filter(|result| result.error.is_none()).count();
                common.output.print(&results, || format!("Restored {restored} of {} sandboxes", results.len()))?;
                let mut code = ExitCode::SUCCESS;
                for result in &results {
                    if let Some(error) = &result.error {
                        code = report(&anyhow!("{} was not restored: {}", result.sandbox.sandbox_id, error.message));
                    }
                }
                return Ok(code);
            }
            Self::List(Common { output, server }) => {
                let checkpoints = server.client()?.checkpoints().await?;
                output.list(&checkpoints, ["NAME", "SANDBOXES", "METADATA", "STORAGE", "CREATED"], |checkpoint| {
                    [
                        checkpoint.name.clone(),
                        checkpoint.sandbox_count.to_string(),
                        values::pairs(&checkpoint.metadata),
                        checkpoint.error.as_ref().map_or(checkpoint.storage.to_string(), |_| "on a lost node".into()),
                        values::relative(checkpoint.created_at),
                    ]
                })?;
            }
            Self::Delete { names, server } => {
                return Ok(delete_each(&server.client()?, &names, Client::delete_checkpoint).await);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn until_stored(client: &Client, mut checkpoint: Checkpoint) -> Result<Checkpoint> {
    while checkpoint.storage == Storage::Local {
        if let Some(error) = &checkpoint.error {
            bail!("checkpoint {} is not in the store: {error}", checkpoint.name);
        }
        tokio::time::sleep(STORAGE_INTERVAL).await;
        checkpoint = client.checkpoint(&checkpoint.name).await?;
    }
    Ok(checkpoint)
}
