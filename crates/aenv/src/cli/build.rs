//! `aenv build`, and `aenv template watch`.

use std::path::PathBuf;

use aenv_api::{
    build::{Level, NewBuild, Status},
    template::{NewTemplate, TemplateQuery},
};
use aenv_client::{Client, dockerfile};
use anyhow::{Context, Result, bail};
use clap::Args;
use indicatif::HumanBytes;

use super::{
    auth::Server,
    pull,
    template::{Settings, label},
};
use crate::{
    output::{Output, note},
    progress::spinner,
};

#[derive(Args)]
pub struct Build {
    /// A Dockerfile, or a directory that has one
    dockerfile: PathBuf,
    /// The template's name, or name:tag
    #[arg(long)]
    name: String,
    /// Where COPY and ADD find their files [default: the Dockerfile's directory]
    #[arg(long, value_name = "DIR")]
    context: Option<PathBuf>,
    /// A value for an ARG; with only a name, that of your environment variable
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// A secret for `RUN --mount=type=secret`; with only an ID, your environment variable of that name
    #[arg(long, value_name = "id=ID[,src=FILE|env=NAME]")]
    secret: Vec<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: Server,
}

impl Build {
    pub async fn run(self) -> Result<()> {
        let arguments = self.build_arg.iter().filter_map(|argument| match argument.split_once('=') {
            Some((name, value)) => Some((name.to_owned(), value.to_owned())),
            None => Some((argument.clone(), std::env::var(argument).ok()?)),
        });
        let labels = self.settings.labels()?;
        let mut inputs = dockerfile::Inputs::default();
        inputs.options =
            dockerfile::Options { context: self.context, arguments: arguments.collect(), target: self.target };
        inputs.secrets = self.secret.iter().map(|text| read_secret(text)).collect::<Result<_>>()?;
        let client = self.server.client()?;
        let reading = spinner("Reading the context");
        let mut prepared = client.prepare_build(&self.dockerfile, &inputs, pull::login).await?;
        drop(reading);
        prepared.notices.iter().for_each(|notice| note(&format!("warning: {notice}")));

        let settings = self.settings.named(Some(self.name));
        let NewTemplate { name, cpu_count, memory_mb, start_cmd, ready_cmd, probe } = settings.request;
        let plan = &mut prepared.plan;
        (plan.force, plan.start_cmd, plan.ready_cmd, plan.probe) = (self.no_cache, start_cmd, ready_cmd, probe);
        plan.run_entrypoint = settings.run_entrypoint;

        let request = NewBuild { name, cpu_count, memory_mb, ..NewBuild::default() };
        let sending = spinner("Sending the context");
        let announce = |size| sending.suspend(|| note(&format!("Sending {}", HumanBytes(size))));
        let build = client.start_build(&request, &prepared, announce).await?;
        drop(sending);
        label(&client, &build.template_id, labels).await?;
        follow(&client, &build.template_id, &build.build_id.to_string(), self.output).await
    }
}

/// Reads `--secret` as `docker build` does, and returns the ID and the value.
fn read_secret(text: &str) -> Result<(String, Vec<u8>)> {
    const FORM: &str = "write --secret id=ID,src=FILE or --secret id=ID,env=NAME";
    let (mut id, mut file, mut variable, mut kind) = (None, None, None, None);
    for option in text.split(',') {
        match option.split_once('=') {
            Some(("id", value)) => id = Some(value),
            Some(("src" | "source", value)) => file = Some(value),
            Some(("env", value)) => variable = Some(value),
            Some(("type", value @ ("file" | "env"))) => kind = Some(value),
            // The text is not repeated, since a mistaken one may hold the secret itself.
            _ => bail!(FORM),
        }
    }
    let id = id.filter(|id| !id.is_empty()).context(FORM)?;
    let is_only_a_variable = kind.is_none() && file.is_none() && std::env::var_os(id).is_some();
    let value = if variable.is_some() || kind == Some("env") || is_only_a_variable {
        let name = variable.or(file).unwrap_or(id);
        let value = std::env::var_os(name).with_context(|| format!("the secret {id} needs the variable {name}"))?;
        value.into_encoded_bytes()
    } else {
        fs_err::read(file.unwrap_or(id)).with_context(|| format!("cannot read the secret {id}"))?
    };
    Ok((id.to_owned(), value))
}

#[derive(Args)]
pub struct Watch {
    /// A template's name, or its whole ID
    name: String,
    /// The build's ID [default: the newest]
    #[arg(long, value_name = "ID")]
    build: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: Server,
}

impl Watch {
    pub async fn run(self) -> Result<()> {
        let client = self.server.client()?;
        let build = match self.build {
            Some(build) => build,
            None => client.latest_build(&self.name).await?.build_id.to_string(),
        };
        follow(&client, &self.name, &build, self.output).await
    }
}

/// Shows a build's log, and then its template or the cause of its failure.
async fn follow(client: &Client, template: &str, build: &str, output: Output) -> Result<()> {
    let progress = client.follow_build(template, build, |entry| {
        if entry.level != Level::Debug {
            note(&entry.message);
        }
    });
    let progress = progress.await?;
    if progress.status == Status::Error {
        bail!(progress.reason.map_or_else(|| "the build failed".into(), |reason| reason.message));
    }
    let query = TemplateQuery { name: Some(progress.template_id), ..TemplateQuery::default() };
    let template = client.templates(&query).await?.pop().context("the template was deleted after its build")?;
    let name = template.names.first().unwrap_or(&template.template_id);
    output.print(&template, || format!("Template {name} is ready."))
}
