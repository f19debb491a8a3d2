//! `aenv node list` and `aenv node drain`.

use std::{process::ExitCode, time::Duration};

use aenv_api::node::{NodeInfo, NodeStatus};
use aenv_client::Client;
use anyhow::{Context, Result, bail};
use clap::Subcommand;
use indicatif::HumanBytes;

use super::store::Common;
use crate::output::note;

#[derive(Subcommand)]
pub enum Command {
    /// List the nodes
    #[command(visible_alias = "ls")]
    List(Common),
    /// Move a node's sandboxes to others, and give it no more
    Drain {
        /// Its ID or name
        node: String,
        /// Let it take work again
        #[arg(long)]
        cancel: bool,
        /// Return without waiting until it is empty
        #[arg(short, long, conflicts_with = "cancel")]
        detach: bool,
        #[command(flatten)]
        common: Common,
    },
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::List(Common { output, server }) => {
                let header = ["ID", "NAME", "STATUS", "ENGINE", "SANDBOXES", "AVAILABLE", "MEMORY", "VERSION"];
                output.list(&server.client()?.nodes().await?, header, |node| {
                    let [available, limit] =
                        [node.available_bytes, node.limit_bytes].map(|bytes| HumanBytes(bytes).to_string());
                    let NodeInfo { id, name, hypervisor, version, .. } = node.clone();
                    [id, name, status(node), hypervisor, node.running_sandboxes.to_string(), available, limit, version]
                })?;
            }
            Self::Drain { node, cancel, detach, common } => {
                let client = common.server.client()?;
                let mut node = client.drain(&node, !cancel).await?;
                if !cancel && !detach {
                    node = wait_until_drained(&client, node).await?;
                }
                let outcome = if cancel { "takes work again".to_owned() } else { format!("is {}", status(&node)) };
                common.output.print(&node, || format!("{} {outcome}.", node.name))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn status(node: &NodeInfo) -> String {
    format!("{:?}", node.status).to_lowercase()
}

async fn wait_until_drained(client: &Client, mut node: NodeInfo) -> Result<NodeInfo> {
    let mut said = String::new();
    while node.status != NodeStatus::Drained {
        let NodeInfo { name, running_sandboxes, running_builds, unstored_snapshots, .. } = &node;
        if node.status == NodeStatus::Lost {
            bail!("{name} was lost before it was drained; `aenv list` shows what still runs");
        }
        let left = format!(
            "Waiting for {running_sandboxes} sandboxes, {running_builds} builds and {unstored_snapshots} uploads"
        );
        if left != std::mem::replace(&mut said, left.clone()) {
            note(&left);
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
        node = client
            .nodes()
            .await?
            .into_iter()
            .find(|listed| listed.id == node.id)
            .context("the node is no longer listed")?;
    }
    Ok(node)
}
