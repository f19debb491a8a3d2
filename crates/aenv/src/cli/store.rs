//! `aenv store`, `aenv cache` and `aenv push`.

use std::process::ExitCode;

use aenv_api::{
    dataset::StoreUse,
    sandbox::ListQuery,
    storage::{self, Collect},
};
use aenv_client::Saved;
use anyhow::{Result, anyhow};
use clap::{Args, Subcommand};
use indicatif::HumanBytes;
use serde_json::Value;

use super::{auth::Server, pull, report, values};
use crate::{
    output::{Output, note, table},
    progress::during,
};

#[derive(Args)]
pub struct Common {
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub server: Server,
}

#[derive(Subcommand)]
pub enum Store {
    /// Show what takes the store's space
    Du(Common),
    /// Add the store's templates, snapshots, volumes and paused sandboxes to the server's catalog
    Import(Common),
    /// Remove from the store what nothing refers to
    Gc {
        /// Only say what would be removed
        #[arg(long)]
        dry_run: bool,
        /// Spare what is newer than this, such as 10m [default: 1h]
        #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
        grace: Option<u64>,
        #[command(flatten)]
        common: Common,
    },
    /// Wait until the store has a paused sandbox, a snapshot or a template
    Wait {
        /// Its whole ID, or its name
        name: String,
        #[command(flatten)]
        common: Common,
    },
}

fn number(counts: &Value, name: &str) -> u64 {
    counts[name].as_u64().unwrap_or_default()
}

impl Store {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Du(Common { output, server }) => {
                let uses = during("Adding up", server.client()?.store_use()).await?;
                let row = |kind: &str, count: String, bytes, registry_bytes| {
                    [kind.to_owned(), count, HumanBytes(bytes).to_string(), HumanBytes(registry_bytes).to_string()]
                };
                let kinds = uses.iter().map(|it| row(&it.kind, it.count.to_string(), it.bytes, it.registry_bytes));
                let sum = |part: fn(&StoreUse) -> u64| uses.iter().map(part).sum();
                let total = row("total", String::new(), sum(|it| it.bytes), sum(|it| it.registry_bytes));
                output.print(&uses, || table(["KIND", "COUNT", "STORED", "IN REGISTRIES"], kinds.chain([total])))?;
            }
            Self::Import(Common { output, server }) => {
                let added = during("Reading the store", server.client()?.import_store()).await?;
                let (templates, snapshots, paused) = (added.templates, added.snapshots, added.paused_sandboxes);
                output.print(&added, || {
                    format!("Added {templates} templates, {snapshots} snapshots and {paused} paused sandboxes.")
                })?;
                return Ok(added.errors.iter().fold(ExitCode::SUCCESS, |_, error| report(&anyhow!("{error}"))));
            }
            Self::Gc { dry_run, grace, common } => {
                let counts =
                    during("Looking for unused data", common.server.client()?.collect(&Collect { dry_run, grace }))
                        .await?;
                common.output.print(&counts, || {
                    let amount = |blobs, bytes| {
                        format!("{} blobs of {}", number(&counts, blobs), HumanBytes(number(&counts, bytes)))
                    };
                    let (removed, kept) = (amount("removedBlobs", "removedBytes"), amount("keptBlobs", "keptBytes"));
                    format!("{} {removed}, keeping {kept}.", if dry_run { "Would remove" } else { "Removed" })
                })?;
                counts["advice"].as_str().into_iter().for_each(note);
            }
            Self::Wait { name, common } => {
                let client = common.server.client()?;
                let sandboxes = client.list(&ListQuery { prefix: Some(name.clone()), ..ListQuery::default() }).await?;
                let is_sandbox = sandboxes.iter().any(|info| info.sandbox.sandbox_id == name);
                let saved = if is_sandbox { Saved::PausedSandbox(&name) } else { Saved::Template(&name) };
                let status = client.wait_until_stored(saved, |cause| note(&format!("Still trying: {cause}")));
                let status = during("Uploading", status).await?;
                common.output.print(&status, || format!("{name} is stored."))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Subcommand)]
pub enum Cache {
    /// Show the cache's use and hit rate
    Status(Common),
}

impl Cache {
    pub async fn run(self) -> Result<()> {
        let Self::Status(Common { output, server }) = self;
        let mut counts = server.client()?.cache_status().await?;
        let [bound, used, hits, misses, fetched, requests] =
            ["bound", "used", "hits", "misses", "fetchedBytes", "requests"].map(|name| number(&counts, name));
        let rate = (hits + misses > 0).then(|| hits as f64 / (hits + misses) as f64);
        counts.as_object_mut().into_iter().for_each(|counts| drop(counts.insert("hitRate".to_owned(), rate.into())));
        output.print(&counts, || {
            let rate = rate
                .map_or("no reads yet".to_owned(), |rate| format!("{:.1}% of {} reads", rate * 100.0, hits + misses));
            let [bound, used, fetched] = [bound, used, fetched].map(HumanBytes);
            format!("Used     {used} of {bound}\nHits     {rate}\nFetched  {fetched} in {requests} requests")
        })
    }
}

#[derive(Args)]
pub struct Push {
    /// A snapshot or a template, by name or whole ID
    snapshot: String,
    /// Where to publish it, such as registry.example/team/task:1
    image: String,
    #[command(flatten)]
    common: Common,
}

impl Push {
    pub async fn run(self) -> Result<()> {
        let request = storage::Push { credentials: pull::credentials(pull::registry(&self.image)), image: self.image };
        let message = format!("Pushing {} to {}", self.snapshot, request.image);
        let pushed = during(message, self.common.server.client()?.push(&self.snapshot, &request)).await?;
        self.common.output.print(&pushed, || pushed.image_ref.clone())
    }
}
