//! `aenv template`.

use std::process::ExitCode;

use aenv_api::template::TemplateQuery;
use anyhow::Result;
use clap::{Args, Subcommand};

use super::{auth::Server, report, terminal::note, values};
use crate::output::Output;

#[derive(Subcommand)]
pub enum Command {
    /// List templates
    #[command(visible_alias = "ls")]
    List {
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        server: Server,
    },
    /// Delete templates; sandboxes started from them go on
    #[command(visible_alias = "rm")]
    Delete(Delete),
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::List { output, server } => {
                let templates = server.client()?.templates(&TemplateQuery::default()).await?;
                output.list(&templates, ["ID", "NAME", "TAGS", "CPUS", "MEMORY", "UPDATED"], |template| {
                    [
                        template.template_id.clone(),
                        template.names.join(", "),
                        template.tags.join(", "),
                        template.cpu_count.to_string(),
                        values::mebibytes(template.memory_mb),
                        values::relative(template.updated_at),
                    ]
                })?;
                Ok(ExitCode::SUCCESS)
            }
            Self::Delete(command) => command.run().await,
        }
    }
}

/// Deletes templates or snapshots, which the API treats alike.
#[derive(Args)]
pub struct Delete {
    /// Names, or whole IDs
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    server: Server,
}

impl Delete {
    pub async fn run(self) -> Result<ExitCode> {
        let client = self.server.client()?;
        let mut code = ExitCode::SUCCESS;
        for name in &self.names {
            match client.delete_template(name).await {
                Ok(()) => note(&format!("Deleted {name}")),
                Err(error) => code = report(&error.into()),
            }
        }
        Ok(code)
    }
}
