//! `aenv key`.

use aenv_api::{
    key::{NewKey, WithRights},
    team::Role,
};
use anyhow::{Result, bail};
use clap::Subcommand;

use super::{auth::Server, store::Common, values};
use crate::output::note;

#[derive(Subcommand)]
pub enum Command {
    /// Make an API key, and show it this once
    #[command(after_help = "Examples:\n  aenv key create --team rl --name trainer\n  aenv key create --role read-only")]
    Create {
        /// What it is for
        #[arg(long)]
        name: Option<String>,
        /// admin, member or read-only [default: member with --team, else admin]
        #[arg(long)]
        role: Option<Role>,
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
            Self::Create { name, role, common } => {
                let client = common.server.client()?;
                let request = WithRights::new(NewKey { name }, common.server.team()?, role);
                let created = client.create_key_with(&request).await?;
                if created.role.is_none() && (request.team.is_some() || request.role.is_some()) {
                    client.revoke_key(&created.key.details.id).await?;
                    bail!(
                        "the server has no teams or roles, so the key would have had every right; upgrade the server"
                    );
                }
                common.output.print(&created, || created.key.key.clone())
            }
            Self::List(Common { output, server }) => {
                let keys = server.client()?.keys_with_rights().await?;
                output.list(
                    &keys,
                    ["ID", "NAME", "TEAM", "ROLE", "CREATED"],
                    |WithRights { key, team, role, .. }| {
                        let team = team.clone().unwrap_or_default().to_string();
                        let role = role.unwrap_or_else(Role::of_earlier_keys).as_str().to_owned();
                        [key.id.clone(), key.name.clone(), team, role, values::relative(key.created_at)]
                    },
                )
            }
            Self::Revoke { id, server } => {
                server.client()?.revoke_key(&id).await?;
                note(&format!("Revoked {id}"));
                Ok(())
            }
        }
    }
}
