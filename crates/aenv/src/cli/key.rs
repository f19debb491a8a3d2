//! `aenv key`.

use aenv_api::key::NewKey;
use anyhow::Result;
use clap::Subcommand;

use super::{auth::Server, store::Common, values};
use crate::output::note;

#[derive(Subcommand)]
pub enum Command {
    /// Make an API key, and show it this once
    Create {
        /// What it is for
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// List the keys that work
    #[command(visible_alias = "ls")]
    List(Common),
    /// Make a key stop working at once
    Revoke {
        /// Its ID in `aenv key list`
        id: String,
        #[command(flatten)]
        server: Server,
    },
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Create { name, common } => {
                let created = common.server.client()?.create_key(&NewKey { name }).await?;
                common.output.print(&created, || created.key.clone())
            }
            Self::List(Common { output, server }) => {
                output.list(&server.client()?.keys().await?, ["ID", "NAME", "CREATED"], |key| {
                    [key.id.clone(), key.name.clone(), values::relative(key.created_at)]
                })
            }
            Self::Revoke { id, server } => {
                server.client()?.revoke_key(&id).await?;
                note(&format!("Revoked {id}"));
                Ok(())
            }
        }
    }
}
