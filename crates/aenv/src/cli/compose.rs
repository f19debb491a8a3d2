//! `aenv compose`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::ExitCode,
};

use aenv_api::{
    compose::{ComposeBuild, ComposeSandbox},
    service::ServiceInfo,
};
use aenv_client::Client;
use aenv_compose::Loaded;
use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde_json::json;

use super::{agentenv::Defaults, auth::Server, exec, pull, sandbox::Target, values};
use crate::{
    output::{Output, note, print_line},
    progress::during,
};

#[derive(Subcommand)]
pub enum Command {
    /// Start a project as one sandbox, wait until it is healthy, and attach a shell
    #[command(after_help = "Examples:\n  aenv compose up -f compose.yaml -f ci.yaml -d --timeout 1h")]
    Up(Up),
    /// Save the healthy project as a template, from which it starts at once
    #[command(after_help = "Examples:\n  aenv compose build --name shop\n  aenv start shop")]
    Build(Build),
    /// Check a project's files, and print them as one, without a server
    Config(Files),
    /// Send a project's files to the server, and print the request that builds or starts it
    Prepare(Project),
    /// List a sandbox's services
    Ps {
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        target: Target,
    },
    /// Stop one service; its files can still be downloaded
    Stop {
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        target: Target,
        /// The service's name
        service: String,
    },
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Up(command) => return command.run().await,
            Self::Build(command) => command.run().await?,
            Self::Config(files) => print_line(&files.load()?.text)?,
            Self::Prepare(project) => match project.prepare().await {
                Ok((_, request)) => print_line(&serde_json::to_string(&request)?)?,
                // The project is not at fault, so its caller can try again.
                Err(error) if error.downcast_ref().is_some_and(aenv_client::Error::is_transient) => {
                    return Ok(exec::exit_code(Err(error)));
                }
                Err(error) => return Err(error),
            },
            Self::Ps { output, target } => {
                let (client, id) = target.find().await?;
                output.list(
                    &client.services(&id).await?,
                    ["SERVICE", "STATE", "HEALTH", "EXIT CODE", "RESTARTS"],
                    row,
                )?;
            }
            Self::Stop { output, target, service } => {
                let (client, id) = target.find().await?;
                let stopped = during("Stopping", client.stop_service(&id, &service)).await?;
                output.print(&stopped, || format!("Stopped {service}"))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn row(service: &ServiceInfo) -> [String; 5] {
    let word = |value: serde_json::Value| value.as_str().unwrap_or("-").to_owned();
    [
        format!("{}{}", service.name, if service.is_default { " (default)" } else { "" }),
        word(json!(service.state)),
        word(json!(service.health)),
        service.exit_code.map_or("-".to_owned(), |code| code.to_string()),
        service.restarts.to_string(),
    ]
}

#[derive(Args)]
pub struct Files {
    /// A Compose file; later ones are merged over earlier ones [default: compose.yaml and its override]
    #[arg(short, long, value_name = "FILE")]
    file: Vec<PathBuf>,
    /// Where relative paths start [default: the first file's directory]
    #[arg(long, value_name = "DIR")]
    project_directory: Option<PathBuf>,
    /// A variable to interpolate, over those of your environment
    #[arg(short, long, value_parser = values::pair, value_name = "KEY=VALUE")]
    env: Vec<(String, String)>,
    /// A JSON object of such variables, which keeps secrets off the command line
    #[arg(long, value_name = "FILE")]
    env_json: Option<PathBuf>,
    /// A file of variables to interpolate, in place of .env
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Also run the services that have this profile
    #[arg(long, value_name = "NAME")]
    profile: Vec<String>,
}

impl Files {
    fn load(self) -> Result<Loaded> {
        let own = std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let mut options = aenv_compose::Options::default();
        let given = self.env_json.as_deref().map(read_variables).transpose()?.unwrap_or_default();
        options.variables = own.chain(given).chain(self.env).collect();
        options.profiles = self.profile;
        options.project_directory = self.project_directory;
        options.env_files = self.env_file;
        let loaded = aenv_compose::load(&self.file, &options)?;
        loaded.project.notices.iter().for_each(|notice| note(&format!("warning: {notice}")));
        Ok(loaded)
    }
}

fn read_variables(path: &Path) -> Result<BTreeMap<String, String>> {
    serde_json::from_slice(&fs_err::read(path)?)
        .with_context(|| format!("{} must be a JSON object whose values are strings", path.display()))
}

/// What `up`, `build` and `prepare` let a user say about the project.
#[derive(Args)]
pub struct Project {
    #[command(flatten)]
    files: Files,
    /// Run every step of the builds again
    #[arg(long)]
    no_cache: bool,
    /// How long the services have to become healthy, such as 90 or 10m [default: 10m]
    #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
    startup_timeout: Option<u64>,
    /// How many CPUs the sandbox has [default: the most that one service may use]
    #[arg(long, aliases = ["cpus", "cpu-count"], value_parser = values::cpus, value_name = "COUNT")]
    cpu: Option<u32>,
    /// How much memory it has, in MiB or with a unit [default: the sum of the services' limits, and room for the kernel]
    #[arg(short, long, aliases = ["mem", "memory-mb"], value_parser = values::size::<u32>, value_name = "SIZE")]
    memory: Option<u32>,
    #[command(flatten)]
    server: Server,
}

impl Project {
    /// Reads the project, and sends its files.
    async fn prepare(self) -> Result<(Client, ComposeBuild)> {
        let loaded = self.files.load()?;
        let mut notices = Vec::new();
        let client = self.server.client()?;
        let prepared = client.prepare_project(&loaded, pull::login, |notice| notices.push(notice));
        let prepared = during("Sending the project's files", prepared).await;
        notices.iter().for_each(|notice| note(&format!("warning: {notice}")));
        let mut request = ComposeBuild::default();
        request.project = prepared?;
        request.project.startup_timeout = self.startup_timeout;
        request.project.builds.values_mut().for_each(|plan| plan.force |= self.no_cache);
        request.cpu_count = self.cpu;
        request.memory_mb = self.memory;
        Ok((client, request))
    }
}

#[derive(Args)]
pub struct Up {
    #[command(flatten)]
    project: Project,
    /// How long it lives once it is healthy, such as 90, 10m or 2h [default: 5m]
    #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
    timeout: Option<u64>,
    /// Label it
    #[arg(long, value_parser = values::pair, value_name = "KEY=VALUE")]
    metadata: Vec<(String, String)>,
    #[command(flatten)]
    presentation: exec::Presentation,
}

impl Up {
    async fn run(self) -> Result<ExitCode> {
        let defaults = Defaults::chosen()?;
        // The start would build the images too, but only this request shows the log.
        let (client, images) = self.project.prepare().await?;
        client.build_project(&images, note).await?;

        let mut request = ComposeSandbox::default();
        request.project = images.project;
        request.project.builds.values_mut().for_each(|plan| plan.force = false);
        request.sandbox.cpu_count = images.cpu_count;
        request.sandbox.memory_mb = images.memory_mb;
        request.sandbox.timeout = self.timeout;
        request.sandbox.metadata = Some(self.metadata.into_iter().collect());
        let mut started = during("Waiting until the services are healthy", client.create_project(&request)).await?;
        // The server has found the same things to warn of as `prepare` did.
        started.notice = None;
        self.presentation.present(&client, started, defaults).await
    }
}

#[derive(Args)]
pub struct Build {
    /// The template's name, or name:tag
    #[arg(long)]
    name: String,
    #[command(flatten)]
    project: Project,
    #[command(flatten)]
    output: Output,
}

impl Build {
    async fn run(self) -> Result<()> {
        let (client, mut request) = self.project.prepare().await?;
        request.name = Some(self.name.clone());
        let template = client.build_project(&request, note).await?.context("the server saved no template")?;
        self.output.print(&template, || format!("Template {} is ready.", self.name))
    }
}
