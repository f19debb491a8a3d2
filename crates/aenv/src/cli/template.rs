//! `aenv template`.

use std::process::ExitCode;

use aenv_api::{
    dataset::{Kind, LabelChanges, Labels, ListedTemplate, Selection, check_labels},
    image::WithEntrypoint,
    template::NewTemplate,
};
use aenv_client::Client;
use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use futures::StreamExt;
use indicatif::HumanBytes;

use super::{
    auth::Server,
    build::Watch,
    completion, report,
    selection::{self, Selectors},
    store::Common,
    values,
};
use crate::output::{fields, note, print_lines};

const DELETES_AT_ONCE: usize = 8;

#[derive(Subcommand)]
pub enum Command {
    /// List templates, and the images that were started by name
    #[command(visible_alias = "ls")]
    List(List),
    /// Show all that is known of a template or an image
    Inspect {
        /// Its name or whole ID, or the image that it was pulled from in a list
        name: String,
        #[command(flatten)]
        common: Common,
    },
    /// Set or remove a template's labels
    Label {
        name: String,
        #[arg(value_parser = values::pair, value_name = "KEY=VALUE", required_unless_present = "remove")]
        labels: Vec<(String, String)>,
        /// Take this label away
        #[arg(long, value_name = "KEY")]
        remove: Vec<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Let every team start a template and build on it, with all its tags
    Publish {
        name: String,
        #[command(flatten)]
        common: Common,
    },
    /// Keep a template to your team again; sandboxes started from it go on
    Unpublish {
        name: String,
        #[command(flatten)]
        common: Common,
    },
    /// Delete templates and images; sandboxes started from them go on
    #[command(visible_alias = "rm")]
    #[command(
        after_help = "Examples:\n  aenv template delete task\n  aenv template delete --label dataset=swe --unused-for 30d"
    )]
    Delete(Delete),
    /// Show the log of a build, from its start until it ends
    Watch(Watch),
    /// Make a default template from this Debian or Ubuntu machine's own package sources
    Default(super::defaults::Make),
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::List(command) => command.run().await?,
            Self::Inspect { name, common } => {
                let found = inspect(&common.server.client()?, &name).await?;
                common.output.print(&found, || fields(&serde_json::json!(found)))?;
            }
            Self::Label { name, labels, remove, common } => {
                let mut changes = setting(values::distinct(labels)?);
                for key in remove {
                    let value = changes.labels.insert(key.clone(), None);
                    ensure!(value.flatten().is_none(), "{key} is both set and removed; choose one");
                }
                let labels = common.server.client()?.change_labels(&name, &changes).await?;
                common.output.print(&labels, || values::pairs(&labels))?;
            }
            Self::Publish { name, common } => {
                let published = common.server.client()?.publish_template(&name, true).await?;
                common.output.print(&published, || format!("Published as {}", published.names.join(", ")))?;
            }
            Self::Unpublish { name, common } => {
                let withdrawn = common.server.client()?.publish_template(&name, false).await?;
                common.output.print(&withdrawn, || format!("Unpublished {}", withdrawn.names.join(", ")))?;
            }
            Self::Delete(command) => return command.run().await,
            Self::Default(command) => return command.run(),
            Self::Watch(command) => command.run().await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub struct List {
    /// List the templates that any team has published, in place of your own
    #[arg(long)]
    public: bool,
    /// Print only their IDs
    #[arg(short, long, conflicts_with = "output")]
    quiet: bool,
    #[command(flatten)]
    selectors: Selectors,
    #[command(flatten)]
    common: Common,
}

impl List {
    pub async fn run(self) -> Result<()> {
        let found = self.selectors.find(&self.common.server.client()?, self.public).await?;
        if self.quiet {
            return print_lines(found.iter().map(|listed| &listed.template.template_id));
        }
        let header = ["ID", "NAME", "TAGS", "CPUS", "MEMORY", "OWN", "SHARED", "STARTS", "USED", "UPDATED", "LABELS"];
        self.common.output.list(&found, header, row)
    }
}

#[derive(Args)]
pub struct Delete {
    /// Names, or whole IDs
    #[arg(required_unless_present = "selectors", conflicts_with = "selectors", value_name = "NAME")]
    #[arg(add = completion::templates())]
    names: Vec<String>,
    #[command(flatten)]
    selectors: Selectors,
    #[command(flatten)]
    server: Server,
}

impl Delete {
    pub async fn run(self) -> Result<ExitCode> {
        let client = self.server.client()?;
        Ok(if self.names.is_empty() {
            delete_all(&client, &self.selectors.find(&client, false).await?).await
        } else {
            delete_each(&client, &self.names, Client::delete_template).await
        })
    }
}

fn row(ListedTemplate { template, kind, labels, size, .. }: &ListedTemplate) -> [String; 11] {
    [
        template.template_id.clone(),
        template.names.join(", "),
        if *kind == Kind::Image { "(image)".to_owned() } else { template.tags.join(", ") },
        template.cpu_count.to_string(),
        values::mebibytes(template.memory_mb),
        HumanBytes(size.own_bytes).to_string(),
        HumanBytes(size.shared_bytes).to_string(),
        template.spawn_count.to_string(),
        template.last_spawned_at.map_or("never".to_owned(), values::relative),
        values::relative(template.updated_at),
        values::pairs(labels),
    ]
}

/// Of an image that was started in several sizes or versions, the one that was started last.
async fn inspect(client: &Client, name: &str) -> Result<ListedTemplate> {
    let mut selection = Selection::default();
    let template_id = client.template_id(name).await;
    selection.name = Some(template_id.as_deref().unwrap_or(name).to_owned());
    let found = selection::find(client, &selection).await?.into_iter();
    if let Some(latest) = found.max_by_key(|listed| (listed.kind == Kind::Template, listed.template.last_spawned_at)) {
        return Ok(latest);
    }
    template_id?;
    anyhow::bail!("template '{name}' has no finished build; see `aenv template watch {name}`")
}

fn setting(labels: Labels) -> LabelChanges {
    let mut changes = LabelChanges::default();
    changes.labels.extend(labels.into_iter().map(|(key, value)| (key, Some(value))));
    changes
}

/// Adds the labels, if there are any, to a template that is being made.
pub async fn label(client: &Client, template_id: &str, labels: Labels) -> Result<()> {
    if !labels.is_empty() {
        client.change_labels(template_id, &setting(labels)).await?;
    }
    Ok(())
}

/// What `pull` and `build` both let a user say about the template.
#[derive(Args)]
pub struct Settings {
    /// Virtual CPUs of its sandboxes
    #[arg(long, aliases = ["cpus", "cpu-count"], value_parser = values::cpus, value_name = "COUNT")]
    cpu: Option<u32>,
    /// Memory of its sandboxes, in MiB or with a unit, such as 2G
    #[arg(short, long, aliases = ["mem", "memory-mb"], value_parser = values::size::<u32>, value_name = "SIZE")]
    memory: Option<u32>,
    /// A shell command that is already running in every sandbox
    #[arg(long, value_name = "COMMAND")]
    start_cmd: Option<String>,
    /// A shell command that must succeed before the template is saved; it is tried until it does
    #[arg(long, value_name = "COMMAND")]
    ready_cmd: Option<String>,
    /// A port in the guest, or a URL there, that must answer before the template is saved
    #[arg(long, value_name = "PORT|URL")]
    probe: Option<String>,
    /// Save it with the image's ENTRYPOINT and CMD running, once its HEALTHCHECK has passed
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    run_entrypoint: Option<bool>,
    /// Label the template, for `aenv template list` and `delete` to select by
    #[arg(long, value_parser = values::pair, value_name = "KEY=VALUE")]
    label: Vec<(String, String)>,
}

impl Settings {
    pub fn labels(&self) -> Result<Labels> {
        let labels = values::distinct(self.label.clone())?;
        // Refused now, a wrong label does not leave a template that has been made without it.
        check_labels(&labels).map_err(anyhow::Error::msg)?;
        Ok(labels)
    }

    pub fn named(self, name: Option<String>) -> WithEntrypoint<NewTemplate> {
        let Self { cpu, memory, start_cmd, ready_cmd, probe, run_entrypoint, .. } = self;
        let template = NewTemplate { name, cpu_count: cpu, memory_mb: memory, start_cmd, ready_cmd, probe };
        WithEntrypoint::new(template, run_entrypoint)
    }
}

/// Goes on after a failure, and then gives the exit code for one.
pub async fn delete_each(
    client: &Client,
    names: &[String],
    delete: impl AsyncFn(&Client, &str) -> aenv_client::Result<()>,
) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for name in names {
        match delete(client, name).await {
            Ok(()) => note(&format!("Deleted {name}")),
            Err(error) => code = report(&error.into()),
        }
    }
    code
}

async fn delete_all(client: &Client, selected: &[ListedTemplate]) -> ExitCode {
    if selected.is_empty() {
        note("Nothing is selected, so nothing was deleted.");
    }
    let delete = async |listed: &ListedTemplate| {
        (listed.template.names.join(", "), client.delete_template(&listed.template.template_id).await)
    };
    let mut results = futures::stream::iter(selected).map(delete).buffered(DELETES_AT_ONCE);
    let mut code = ExitCode::SUCCESS;
    while let Some((name, result)) = results.next().await {
        match result {
            Ok(()) => note(&format!("Deleted {name}")),
            // It has gone since it was listed.
            Err(error) if error.status() == Some(404) => {}
            Err(error) => code = report(&error.into()),
        }
    }
    code
}
