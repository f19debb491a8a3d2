//! `aenv team`.

use std::process::ExitCode;

use aenv_api::team::{NewTeam, Quota, QuotaChanges, Team, TeamInfo};
use aenv_client::Client;
use anyhow::Result;
use clap::{Args, Subcommand};
use indicatif::HumanBytes;

use super::{auth::Server, store::Common, template::delete_each};
use crate::output::table;

const MIB: u64 = 1 << 20;
const HEADER: [&str; 5] = ["NAME", "SANDBOXES", "CPUS", "MEMORY", "STORAGE"];

#[derive(Subcommand)]
pub enum Command {
    /// Make a team; `aenv key create --team NAME` then gives it a key
    #[command(after_help = "Examples:\n  aenv team create rl --max-sandboxes 500 --max-memory 1TiB")]
    Create {
        name: Team,
        #[command(flatten)]
        limits: Limits,
        #[command(flatten)]
        common: Common,
    },
    /// List teams, with what they use of their quotas
    #[command(visible_alias = "ls")]
    List(Common),
    /// Change a team's quota; sandboxes that run go on
    #[command(mut_group("limits", |group| group.required(true)))]
    Update {
        name: Team,
        #[command(flatten)]
        limits: Limits,
        #[command(flatten)]
        common: Common,
    },
    /// Delete teams that have nothing left, and revoke their keys
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        server: Server,
    },
}

/// None is no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Limit(Option<u64>);

#[derive(Args)]
#[group(id = "limits", multiple = true)]
pub struct Limits {
    /// The most sandboxes that run at once, or `none`
    #[arg(long, value_parser = count, value_name = "N")]
    max_sandboxes: Option<Limit>,
    /// The most CPUs that they have in all, or `none`
    #[arg(long, value_parser = count, value_name = "N")]
    max_cpus: Option<Limit>,
    /// The most memory that they have in all, such as 512GiB, or `none`
    #[arg(long, value_parser = size, value_name = "SIZE")]
    max_memory: Option<Limit>,
    /// The most that it takes of the store, such as 2TiB, or `none`
    #[arg(long, value_parser = size, value_name = "SIZE")]
    max_storage: Option<Limit>,
}

fn count(text: &str) -> Result<Limit, &'static str> {
    match text {
        "none" => Ok(Limit(None)),
        _ => text.parse().map(Some).map(Limit).map_err(|_| "write a whole number, or `none`"),
    }
}

/// A bare number would be bytes, where `--memory` takes it for MiB, so it is refused.
fn size(text: &str) -> Result<Limit, &'static str> {
    match (text, aenv_api::units::bytes(text)) {
        ("none", _) => Ok(Limit(None)),
        (_, Some(bytes)) if bytes == 0 || text.ends_with(char::is_alphabetic) => Ok(Limit(Some(bytes))),
        _ => Err("write a number with a unit, such as 512MiB or 2TiB, or `none`"),
    }
}

impl Limits {
    fn changes(&self) -> QuotaChanges {
        let mut changes = QuotaChanges::default();
        changes.max_sandboxes = self.max_sandboxes.map(|limit| limit.0);
        changes.max_cpus = self.max_cpus.map(|limit| limit.0);
        changes.max_memory_mb = self.max_memory.map(|limit| limit.0.map(|bytes| bytes / MIB));
        changes.max_storage_bytes = self.max_storage.map(|limit| limit.0);
        changes
    }
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Create { name, limits, common } => {
                let request = NewTeam::new(name, limits.changes().applied_to(Quota::default()));
                let team = common.server.client()?.create_team(&request).await?;
                common.output.print(&team, || table(HEADER, [row(&team)]))?;
            }
            Self::List(Common { output, server }) => output.list(&server.client()?.teams().await?, HEADER, row)?,
            Self::Update { name, limits, common } => {
                let team = common.server.client()?.change_quota(&name, &limits.changes()).await?;
                common.output.print(&team, || table(HEADER, [row(&team)]))?;
            }
            Self::Delete { names, server } => {
                return Ok(delete_each(&server.client()?, &names, Client::delete_team).await);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn row(team: &TeamInfo) -> [String; 5] {
    let of = |used: u64, limit: Option<u64>, show: fn(u64) -> String| match limit {
        Some(limit) => format!("{} of {}", show(used), show(limit)),
        None => show(used),
    };
    [
        team.name.to_string(),
        of(team.sandboxes, team.quota.max_sandboxes, |count| count.to_string()),
        of(team.cpus, team.quota.max_cpus, |count| count.to_string()),
        of(team.memory_mb, team.quota.max_memory_mb, |mib| HumanBytes(mib.saturating_mul(MIB)).to_string()),
        of(team.storage_bytes, team.quota.max_storage_bytes, |bytes| HumanBytes(bytes).to_string()),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_needs_its_unit() {
        assert_eq!(
            ["2G", "1.5GiB", "0", "none"].map(size),
            [Some(2 << 30), Some(3 << 29), Some(0), None].map(Limit).map(Ok)
        );
        assert!(["2048", "", "-1G", "G", "many"].iter().all(|text| size(text).is_err()));
    }
}
