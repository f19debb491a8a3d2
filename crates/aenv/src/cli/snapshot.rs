//! `aenv snapshot`, `aenv fork` and `aenv rollback`.

use std::process::ExitCode;

use aenv_api::{
    sandbox::{self, MAX_FORK_COUNT},
    template::{ListedSnapshot, NewSnapshot, TakenSnapshot, TemplateQuery},
};
use aenv_client::Client;
use anyhow::{Result, anyhow};
use clap::{Args, Subcommand, value_parser};

use super::{auth::Server, completion, report, sandbox::Target, store::Common, template::delete_each, values};
use crate::output::{Output, note};

#[derive(Subcommand)]
pub enum Command {
    /// Save a sandbox's state while it goes on running
    Create {
        /// A name by which to start sandboxes from it
        #[arg(long)]
        name: Option<String>,
        /// Keep the files but not the memory
        #[arg(long)]
        disk_only: bool,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        target: Target,
    },
    /// List snapshots
    #[command(visible_alias = "ls")]
    List {
        /// Only those of this sandbox; once it has ended, give its whole ID
        #[arg(long, value_name = "ID", add = completion::sandboxes(None))]
        sandbox_id: Option<String>,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        server: Server,
    },
    /// Delete snapshots; sandboxes started from them go on
    #[command(visible_alias = "rm")]
    Delete {
        /// Names, or whole IDs
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        server: Server,
    },
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Create { name, disk_only, output, target } => {
                let (client, id) = target.find().await?;
                let request = NewSnapshot { name, memory: Some(!disk_only) };
                let TakenSnapshot { snapshot, notice } = client.take_snapshot(&id, &request).await?;
                if let Some(notice) = notice {
                    note(&format!("note: {notice}"));
                }
                output.print(&snapshot, || snapshot.snapshot_id.clone())?;
            }
            Self::List { sandbox_id, output, server } => {
                let mut query = TemplateQuery::default();
                let client = server.client()?;
                if let Some(id) = sandbox_id {
                    query.sandbox_id = Some(Target::new(id, server).find_even_ended().await?.1);
                }
                let snapshots = client.list_snapshots(&query).await?;
                let header = ["ID", "NAME", "SANDBOX", "HOLDS", "STORAGE", "CREATED", "IMAGE REF"];
                output.list(&snapshots, header, |ListedSnapshot { snapshot, image_ref, .. }| {
                    [
                        snapshot.snapshot_id.clone(),
                        snapshot.names.join(", "),
                        snapshot.sandbox_id.clone(),
                        if snapshot.memory { "disk and memory" } else { "disk" }.into(),
                        snapshot.storage.to_string(),
                        values::relative(snapshot.created_at),
                        image_ref.clone().unwrap_or_else(|| "-".into()),
                    ]
                })?;
            }
            Self::Delete { names, server } => {
                return Ok(delete_each(&server.client()?, &names, Client::delete_snapshot).await);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub struct Fork {
    /// How many children to make
    #[arg(short = 'n', long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_FORK_COUNT.into()))]
    count: u32,
    /// How long they live, such as 90, 10m or 2h [default: 5m]
    #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
    timeout: Option<u64>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

impl Fork {
    pub async fn run(self) -> Result<ExitCode> {
        let (client, id) = self.target.find().await?;
        let results = client.fork(&id, &sandbox::Fork { count: Some(self.count), timeout: self.timeout }).await?;
        self.output.print(&results, || {
            let children = results.iter().filter_map(|result| Some(result.sandbox.as_ref()?.sandbox_id.as_str()));
            children.collect::<Vec<_>>().join("\n")
        })?;
        let mut code = ExitCode::SUCCESS;
        for error in results.iter().filter_map(|result| result.error.as_ref()) {
            code = report(&anyhow!("a child did not start: {}", error.message));
        }
        Ok(code)
    }
}

#[derive(Args)]
pub struct Rollback {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
    /// The snapshot's name, or its whole ID
    snapshot: String,
}

impl Rollback {
    pub async fn run(self) -> Result<()> {
        let (client, id) = self.target.find().await?;
        let sandbox = client.rollback(&id, &self.snapshot).await?;
        self.output.print(&sandbox, || format!("Rolled {id} back to {}", self.snapshot))
    }
}

#[derive(Args)]
pub struct Restore {
    /// The sandbox's whole ID
    id: String,
    /// How long it then lives, such as 90, 10m or 2h [default: 5m]
    #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
    timeout: Option<u64>,
    #[command(flatten)]
    common: Common,
}

impl Restore {
    pub async fn run(self) -> Result<()> {
        let request = sandbox::Connect { timeout: self.timeout, ..Default::default() };
        let sandbox = self.common.server.client()?.restore(&self.id, &request).await?;
        self.common.output.print(&sandbox, || format!("Restored {} from its last snapshot", self.id))
    }
}
