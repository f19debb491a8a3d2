//! `aenv secret`.

use std::{
    io::{self, IsTerminal, Read},
    process::ExitCode,
};

use aenv_api::secret::{LONGEST_VALUE, NewSecret, Secret, SecretUpdate, checked_name};
use aenv_client::Client;
use anyhow::{Context, Result, anyhow, ensure};
use clap::Subcommand;

use super::{auth::Server, store::Common, template::delete_each, terminal, values};
use crate::output::fields;

#[derive(Subcommand)]
pub enum Command {
    /// Store a value that header rules can use and nobody can read; it is asked for, or read from standard input
    #[command(after_help = "Examples:\n  aenv secret create openai < token.txt")]
    Create {
        name: String,
        /// A label
        #[arg(long, value_parser = values::pair, value_name = "KEY=VALUE")]
        metadata: Vec<(String, String)>,
        /// Give it a random placeholder, which a guest must send to have the value put in its place
        #[arg(long)]
        random_placeholder: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Give a secret a new value, which running sandboxes get with their next request
    Update {
        name: String,
        /// Replaces all of its labels
        #[arg(long, value_parser = values::pair, value_name = "KEY=VALUE")]
        metadata: Vec<(String, String)>,
        #[command(flatten)]
        common: Common,
    },
    /// List secrets, without their values
    #[command(visible_alias = "ls")]
    List(Common),
    /// Show a secret's placeholder and labels
    Inspect {
        name: String,
        #[command(flatten)]
        common: Common,
    },
    /// Delete secrets; requests that need them fail from then on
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
            Self::Create { name, metadata, random_placeholder, common } => {
                let client = common.server.client()?;
                let mut request = NewSecret::default();
                request.name = checked_name(&name).map_err(|message| anyhow!(message))?;
                request.metadata = Some(values::distinct(metadata)?);
                request.randomized_placeholder = Some(random_placeholder);
                request.value = read_value()?;
                let secret = client.create_secret(&request).await?;
                common.output.print(&secret, || secret.placeholder.clone().unwrap_or_default())?;
            }
            Self::Update { name, metadata, common } => {
                let client = common.server.client()?;
                let mut request = SecretUpdate::default();
                request.metadata = Some(values::distinct(metadata)?).filter(|metadata| !metadata.is_empty());
                request.value = read_value()?;
                let secret = client.update_secret(&name, &request).await?;
                common.output.print(&secret, || format!("{} is at version {}", secret.name, secret.current_version))?;
            }
            Self::List(Common { output, server }) => {
                output.list(
                    &server.client()?.secrets().await?,
                    ["ID", "NAME", "VERSION", "UPDATED", "METADATA"],
                    row,
                )?;
            }
            Self::Inspect { name, common } => {
                let secret = common.server.client()?.secret(&name).await?;
                common.output.print(&secret, || fields(&serde_json::json!(secret)))?;
            }
            Self::Delete { names, server } => {
                return Ok(delete_each(&server.client()?, &names, Client::delete_secret).await);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn row(secret: &Secret) -> [String; 5] {
    [
        secret.secret_id.clone(),
        secret.name.clone(),
        secret.current_version.to_string(),
        values::relative(secret.updated_at),
        values::pairs(&secret.metadata),
    ]
}

/// No flag takes the value, since other users of the machine could read it there.
fn read_value() -> Result<String> {
    let value = match io::stdin().is_terminal() {
        true => terminal::ask_secret("Value: ")?,
        false => io::read_to_string(io::stdin().take(2 * LONGEST_VALUE as u64))
            .context("cannot read the value from standard input; give it as UTF-8 text")?,
    };
    // Editors add these to a file, and a header's value cannot begin or end with a space.
    let value = value.trim_start_matches('\u{feff}').trim();
    ensure!(!value.is_empty(), "no value was given; send it to standard input, as in `aenv secret create NAME < FILE`");
    Ok(value.to_owned())
}
