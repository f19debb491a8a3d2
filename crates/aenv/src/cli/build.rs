//! `aenv build`, and `aenv template watch`.

use std::{io, path::PathBuf, time::Duration};

use aenv_api::{
    build::{BuildCreated, BuildPlan, Level, NewBuild, Status},
    template::{NewTemplate, TemplateQuery},
};
use aenv_client::{Client, dockerfile};
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use indicatif::{HumanBytes, ProgressBar};

use super::{
    agentenv::Defaults,
    auth::Server,
    completion, pull,
    template::{Settings, label},
    values,
};
use crate::{
    output::{Output, note},
    progress::spinner,
};

#[derive(Args)]
pub struct Build {
    /// A Dockerfile, or a directory that has one; with --file, the context
    #[arg(value_name = "PATH")]
    path: PathBuf,
    /// The Dockerfile, or - for standard input
    #[arg(short, long, conflicts_with = "context")]
    file: Option<PathBuf>,
    /// The template's name, or name:tag
    #[arg(short = 't', long, alias = "tag")]
    name: String,
    /// Build on this image, in place of the one that FROM names
    #[arg(long, alias = "user-image", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    image: Option<String>,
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
    /// Cancel the build if it takes longer than this, such as 90 or 10m [default: the server's limit]
    #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
    timeout: Option<u64>,
    /// How to show progress
    #[arg(long, default_value = "auto", value_name = "STYLE")]
    progress: ProgressStyle,
    /// AgentENV's choice of a BuildKit client, which only gives a note here
    #[arg(long, hide = true, value_name = "PATH")]
    buildctl: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: Server,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ProgressStyle {
    /// The log, and on a terminal a spinner while the context is read and sent
    #[value(alias = "tty")]
    Auto,
    /// Only the log
    Plain,
}

impl ProgressStyle {
    fn spinner(self, message: &str) -> ProgressBar {
        if self == Self::Plain { ProgressBar::hidden() } else { spinner(message) }
    }
}

impl Build {
    pub async fn run(self) -> Result<()> {
        let defaults = Defaults::chosen()?;
        ensure!(self.timeout != Some(0), "no build ends within a --timeout of 0; leave it out for the server's limit");
        if self.buildctl.is_some() {
            note("note: --buildctl is not used, since aenv builds without BuildKit");
        }
        let arguments = self.build_arg.iter().filter_map(|argument| match argument.split_once('=') {
            Some((name, value)) => Some((name.to_owned(), value.to_owned())),
            None => Some((argument.clone(), std::env::var(argument).ok()?)),
        });
        let labels = self.settings.labels()?;
        let mut inputs = dockerfile::Inputs::default();
        let (dockerfile, context) = match self.file {
            None => (self.path, self.context),
            Some(file) if file.as_os_str() == "-" => {
                inputs.inline = Some(io::read_to_string(io::stdin()).context("cannot read standard input")?);
                (self.path.join("Dockerfile"), Some(self.path))
            }
            Some(file) => (file, Some(self.path)),
        };
        inputs.options = dockerfile::Options { context, arguments: arguments.collect(), target: self.target };
        inputs.base = self.image;
        inputs.secrets = self.secret.iter().map(|text| read_secret(text)).collect::<Result<_>>()?;
        let client = self.server.client()?;
        let reading = self.progress.spinner("Reading the context");
        let mut prepared = client.prepare_build(&dockerfile, &inputs, pull::login).await?;
        drop(reading);
        prepared.notices.iter().for_each(|notice| note(&format!("warning: {notice}")));

        let settings = self.settings.named(Some(self.name));
        let NewTemplate { name, cpu_count, memory_mb, start_cmd, ready_cmd, probe } = settings.request;
        let plan = &mut prepared.plan;
        (plan.force, plan.start_cmd, plan.ready_cmd, plan.probe) = (self.no_cache, start_cmd, ready_cmd, probe);
        plan.run_entrypoint = settings.run_entrypoint;
        if defaults == Defaults::AgentEnv && plan.run_entrypoint.is_none() {
            start_as_the_image_says(plan)?;
        }

        let request = NewBuild { name, cpu_count, memory_mb, ..NewBuild::default() };
        let sending = self.progress.spinner("Sending the context");
        let announce = |size| sending.suspend(|| note(&format!("Sending {}", HumanBytes(size))));
        let build = client.start_build(&request, &prepared, announce).await?;
        drop(sending);
        label(&client, &build.template_id, labels).await?;
        follow_within(&client, &build, self.timeout, self.output).await
    }
}

/// Starts the image's `ENTRYPOINT` and `CMD` and waits for its `HEALTHCHECK`, unless the plan has its own in their place.
fn start_as_the_image_says(plan: &mut BuildPlan) -> Result<()> {
    let Some(config) = &mut plan.image_config else { return Ok(()) };
    let has_own_check = plan.ready_cmd.is_some() || plan.probe.is_some();
    match plan.start_cmd.as_deref() {
        None if !config.command().is_empty() => {
            plan.run_entrypoint = Some(true);
            if has_own_check {
                config.healthcheck = None;
            }
        }
        Some("") => plan.run_entrypoint = Some(false),
        Some(_) if !has_own_check => {
            let check = config.healthcheck.as_ref().and_then(|check| check.resolve(&config.shell_or_default()));
            let command = check.map(|check| shlex::try_join(check.command.iter().map(String::as_str)));
            plan.ready_cmd = command.transpose().context("the HEALTHCHECK is not a command")?;
        }
        None | Some(_) => {}
    }
    Ok(())
}

/// Like [`follow`], and cancels a build that has not ended after `seconds`.
async fn follow_within(client: &Client, build: &BuildCreated, seconds: Option<u64>, output: Output) -> Result<()> {
    let id = build.build_id.to_string();
    let mut following = std::pin::pin!(follow(client, &build.template_id, &id, output));
    let Some(seconds) = seconds else { return following.await };
    if let Ok(result) = tokio::time::timeout(Duration::from_secs(seconds), &mut following).await {
        return result;
    }
    let late = format!("the build ran past its --timeout of {seconds} s");
    match client.cancel_build(&build.template_id, &id).await {
        // It may have ended just before, so the build's own result counts.
        Ok(()) => following.await.context(late),
        Err(error) if error.status() == Some(409) => following.await,
        Err(error) => Err(error).context(format!("{late}, and could not be cancelled")),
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
    /// A template's name, name:tag, or its whole ID
    #[arg(add = completion::templates())]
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
        let template = self.name.split_once(':').map_or(self.name.as_str(), |(name, _tag)| name);
        follow(&client, template, &build, self.output).await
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Whether the entrypoint runs, the ready command, and whether the image keeps its health check.
    fn settled(mut fields: serde_json::Value, command: &[&str]) -> (Option<bool>, Option<String>, bool) {
        fields["imageConfig"] = json!({"Cmd": command, "Healthcheck": {"Test": ["CMD", "test", "-e", "/a b"]}});
        let mut plan: BuildPlan = serde_json::from_value(fields).unwrap();
        start_as_the_image_says(&mut plan).unwrap();
        (plan.run_entrypoint, plan.ready_cmd, plan.image_config.unwrap().healthcheck.is_some())
    }

    #[test]
    fn the_start_and_the_check_are_replaced_one_by_one() {
        assert_eq!(settled(json!({}), &["serve"]), (Some(true), None, true));
        assert_eq!(settled(json!({}), &[]), (None, None, true));
        assert_eq!(settled(json!({"readyCmd": "true"}), &["serve"]), (Some(true), Some("true".into()), false));
        assert_eq!(settled(json!({"startCmd": "own"}), &["serve"]), (None, Some("test -e '/a b'".into()), true));
        assert_eq!(settled(json!({"startCmd": ""}), &["serve"]), (Some(false), None, true));
    }
}
