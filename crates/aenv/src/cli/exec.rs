//! Commands that run something in a sandbox: `start`, `connect`, `exec` and `run`.

use std::{
    convert::Infallible,
    io::{self, IsTerminal},
    process::ExitCode,
    time::Duration,
};

use aenv_api::{
    agent::process::ProcessConfig,
    image::{StartedSandbox, WithEntrypoint},
    sandbox::{self, NewSandbox, Sandbox, State},
    storage::ColdSandbox,
    volume::{MOUNTS_FIELD, VolumeMount},
};
use aenv_client::Client;
use anyhow::{Result, bail};
use clap::{Args, ValueEnum};

use super::{
    agentenv::Defaults,
    auth::Server,
    completion,
    network_policy::NetworkPolicy,
    pull, report,
    retry::{self, Retry},
    sandbox::Target,
    service::Service,
    session::{FAILURE, Session},
    values, volume,
};
use crate::{
    output::{Output, note, print_line},
    progress::during,
};

/// Not a login shell, whose profile would replace the image's `PATH`.
const SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";
/// How far ahead an attached shell keeps the deadline.
const LEASE_SECONDS: u64 = 60;

/// What `start` and `run` both let a user say about the sandbox.
#[derive(Args)]
struct Settings {
    /// How many CPUs it has [default: the template's]
    #[arg(long, aliases = ["cpus", "cpu-count"], value_parser = values::cpus, value_name = "COUNT")]
    cpu: Option<u32>,
    /// How much memory it has, in MiB or with a unit, such as 2G [default: the template's]
    #[arg(short, long, aliases = ["mem", "memory-mb"], value_parser = values::size::<u32>, value_name = "SIZE")]
    memory: Option<u32>,
    /// Label it
    #[arg(short = 'l', long, alias = "label", value_parser = values::pair, value_name = "KEY=VALUE")]
    metadata: Vec<(String, String)>,
    /// Run the image's ENTRYPOINT and CMD in it, and wait for its HEALTHCHECK
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    run_entrypoint: Option<bool>,
    /// Mount a volume at a path; NAME:ro mounts it read-only
    #[arg(short, long, value_parser = volume::mount, value_name = "PATH=NAME")]
    volume: Vec<VolumeMount>,
    #[command(flatten)]
    policy: NetworkPolicy,
}

impl Settings {
    fn request(self, template: &str, timeout: Option<u64>) -> Result<WithEntrypoint<NewSandbox>> {
        let mut sandbox = NewSandbox {
            template_id: Some(template.to_owned()),
            cpu_count: self.cpu,
            memory_mb: self.memory,
            metadata: Some(self.metadata.into_iter().collect()),
            timeout,
            ..NewSandbox::default()
        };
        if !self.volume.is_empty() {
            sandbox.other.insert(MOUNTS_FIELD.to_owned(), serde_json::json!(self.volume));
        }
        self.policy.apply(&mut sandbox)?;
        Ok(WithEntrypoint::new(sandbox, self.run_entrypoint))
    }
}

/// Boots the image that a request names as its template.
async fn boot(
    client: &Client,
    request: WithEntrypoint<NewSandbox>,
    disk_size_mb: Option<u64>,
) -> aenv_client::Result<StartedSandbox> {
    let sandbox = request.request;
    let image = sandbox.template_id.clone().unwrap_or_default();
    let credentials = pull::login(&image);
    let cold = ColdSandbox { image, credentials, disk_size_mb, extra_boot_args: None, attached_drives: None, sandbox };
    let request = WithEntrypoint::new(cold, request.run_entrypoint);
    during("Fetching and booting the image", client.create_cold_with(&request)).await
}

/// Passes on what the server had to say about a new sandbox.
fn heed(started: StartedSandbox) -> Sandbox {
    if let Some(notice) = started.notice {
        note(&format!("warning: {notice}"));
    }
    started.sandbox
}

/// What `start` and `compose up` do with the new sandbox.
#[derive(Args)]
pub struct Presentation {
    /// Print the sandbox instead of attaching a shell
    #[arg(short, long)]
    detach: bool,
    /// Print only its ID, also into a pipe
    #[arg(short, long, requires = "detach", conflicts_with = "output")]
    quiet: bool,
    #[command(flatten)]
    output: Output,
}

impl Presentation {
    /// Prints a new sandbox, or else attaches a shell to it.
    pub async fn present(self, client: &Client, started: StartedSandbox, defaults: Defaults) -> Result<ExitCode> {
        let sandbox = heed(started);
        if !self.detach {
            note(&format!("Started {}", sandbox.sandbox_id));
            return Ok(exit_code(attach(client, &sandbox).await));
        }
        if self.quiet || (defaults == Defaults::AgentEnv && !self.output.is_chosen()) {
            print_line(&sandbox.sandbox_id)?;
        } else {
            self.output.print(&sandbox, || sandbox.sandbox_id.clone())?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum OnTimeout {
    Pause,
    Delete,
}

#[derive(Args)]
pub struct Start {
    /// The name or ID of a template or a snapshot, or an image with its registry
    #[arg(default_value = "base", add = completion::templates())]
    template: String,
    /// Boot an image directly, without making a template of it
    #[arg(long)]
    cold: bool,
    #[command(flatten)]
    settings: Settings,
    /// The size of its disk, in MiB or with a unit; below 64G, the room for what it adds to the image
    #[arg(long, aliases = ["disk-mb", "disk-size-mb"], requires = "cold")]
    #[arg(value_parser = values::size::<u64>, value_name = "SIZE")]
    disk: Option<u64>,
    /// How long it lives, such as 90, 10m or 2h [default: 5m]
    #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
    timeout: Option<u64>,
    /// What becomes of it at its timeout [default: the server's choice]
    #[arg(long, value_name = "ACTION")]
    on_timeout: Option<OnTimeout>,
    /// Demand its access token for commands and files, as every sandbox does
    #[arg(long, hide = true)]
    secure: bool,
    /// Set a variable for all its commands
    #[arg(short, long, value_parser = values::pair, value_name = "KEY=VALUE")]
    env: Vec<(String, String)>,
    #[command(flatten)]
    presentation: Presentation,
    #[command(flatten)]
    server: Server,
}

impl Start {
    pub async fn run(self) -> Result<ExitCode> {
        let defaults = Defaults::chosen()?;
        let client = self.server.client()?;
        let mut request = self.settings.request(&self.template, self.timeout)?;
        let on_timeout = self.on_timeout.or((defaults == Defaults::AgentEnv).then_some(OnTimeout::Pause));
        request.request.auto_pause = on_timeout.map(|action| action == OnTimeout::Pause);
        request.request.env_vars = Some(self.env.into_iter().collect());
        let started = if self.cold {
            boot(&client, request, self.disk).await?
        } else {
            match during("Starting", client.create_with(&request)).await {
                // `docker start` takes a stopped container.
                Err(error) if error.status() == Some(404) && client.get(&self.template).await.is_ok() => {
                    let id = &self.template;
                    bail!("{id} is a sandbox; `aenv resume {id}` continues it, and `aenv fork {id}` starts a copy")
                }
                created => created?,
            }
        };
        self.presentation.present(&client, started, defaults).await
    }
}

#[derive(Args)]
pub struct Connect {
    /// How long it lives at least, such as 90, 10m or 2h [default: 5m]
    #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
    timeout: Option<u64>,
    #[command(flatten)]
    target: Target,
}

impl Connect {
    pub async fn run(self) -> Result<ExitCode> {
        let (client, id) = self.target.find().await?;
        let sandbox = client.connect(&id, &sandbox::Connect { timeout: self.timeout, ..Default::default() }).await?;
        Ok(exit_code(attach(&client, &sandbox).await))
    }
}

fn shell() -> ProcessConfig {
    ProcessConfig { cmd: "/bin/sh".into(), args: vec!["-c".into(), SHELL.into()], ..Default::default() }
}

async fn attach(client: &Client, sandbox: &Sandbox) -> Result<u8> {
    let id = &sandbox.sandbox_id;
    let terminal = io::stdin().is_terminal();
    let retry = Retry::new(client, id, retry::DEFAULT_WAIT_SECONDS);
    let code = tokio::select! {
        code = Session::new(retry, client.agent(sandbox)?, terminal).run(shell()) => code?,
        never = keep_alive(client, id) => match never {},
    };
    if terminal {
        note(&format!("The sandbox runs until its timeout. `aenv cn {id}` returns to it, `aenv rm {id}` ends it."));
    }
    Ok(code)
}

/// Failures are left to the session, which meets them too.
async fn keep_alive(client: &Client, id: &str) -> Infallible {
    loop {
        let _ = client.refresh(id, LEASE_SECONDS).await;
        tokio::time::sleep(Duration::from_secs(LEASE_SECONDS / 4)).await;
    }
}

#[derive(Args)]
struct Program {
    /// Run as this user: name, uid, name:group or uid:gid [default: the image's]
    #[arg(short, long)]
    user: Option<String>,
    /// Run in this directory [default: the image's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Set a variable
    #[arg(short, long, value_parser = values::pair, value_name = "KEY=VALUE")]
    env: Vec<(String, String)>,
    #[command(flatten)]
    service: Service,
    /// Give the program a terminal
    #[arg(short, long)]
    tty: bool,
    /// Forward standard input, as without it
    #[arg(short, long, hide = true)]
    interactive: bool,
    /// How long to wait while the sandbox is paused or the server is away
    #[arg(long, value_parser = values::seconds, value_name = "DURATION", default_value_t = retry::DEFAULT_WAIT_SECONDS)]
    wait: u64,
    /// The program and its arguments, passed on without a shell [default with --tty: a shell]
    #[arg(required_unless_present = "tty", trailing_var_arg = true)]
    command: Vec<String>,
}

impl Program {
    async fn execute(self, client: &Client, sandbox: &Sandbox) -> Result<u8> {
        let mut agent = self.service.agent(client, sandbox).await?;
        if let Some(user) = &self.user {
            agent = agent.with_user(user)?;
        }
        let mut command = self.command.into_iter();
        let mut process = match command.next() {
            Some(cmd) => ProcessConfig { cmd, args: command.collect(), ..Default::default() },
            None => shell(),
        };
        process.envs = self.env.into_iter().collect();
        process.cwd = self.workdir;
        Session::new(Retry::new(client, &sandbox.sandbox_id, self.wait), agent, self.tty).run(process).await
    }
}

#[derive(Args)]
pub struct Exec {
    /// Hold off the sandbox's timeout while the program runs
    #[arg(long)]
    keep_alive: bool,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    program: Program,
}

impl Exec {
    pub async fn run(self) -> Result<u8> {
        let keeps_alive = Defaults::chosen()? == Defaults::AgentEnv || self.keep_alive;
        let (client, id) = self.target.find().await?;
        let sandbox = awake(&client, &id).await?;
        tokio::select! {
            code = self.program.execute(&client, &sandbox) => code,
            never = keep_alive(&client, &id), if keeps_alive => match never {},
        }
    }
}

#[derive(Args)]
pub struct Run {
    /// A template or a snapshot, or else an image
    #[arg(add = completion::templates())]
    image: String,
    /// Delete the sandbox afterwards, as without it
    #[arg(long, hide = true)]
    rm: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    program: Program,
    #[command(flatten)]
    server: Server,
}

impl Run {
    pub async fn run(self) -> Result<u8> {
        // If this process is killed, the short timeout ends the sandbox, even on a server that would pause it.
        let mut request = self.settings.request(&self.image, Some(LEASE_SECONDS))?;
        request.request.auto_pause = Some(false);
        // As under `docker run`, the variables reach the entrypoint too.
        request.request.env_vars = Some(self.program.env.iter().cloned().collect());
        let client = self.server.client()?;
        let started = match during("Starting", client.create_with(&request)).await {
            Err(error) if error.status() == Some(404) => {
                note(&format!("There is no template {}; trying a registry for an image of that name", self.image));
                boot(&client, request, None).await?
            }
            created => created?,
        };
        let sandbox = heed(started);
        let code = tokio::select! {
            code = self.program.execute(&client, &sandbox) => code,
            never = keep_alive(&client, &sandbox.sandbox_id) => match never {},
        };
        if let Err(error) = client.kill(&sandbox.sandbox_id).await.as_ref()
            && error.status() != Some(404)
        {
            note(&format!("warning: {} is left to its timeout: {error}", sandbox.sandbox_id));
        }
        code
    }
}

/// Resumes the sandbox if it is paused. Connecting to a running one would move its deadline.
pub async fn awake(client: &Client, id: &str) -> Result<Sandbox> {
    let info = client.get(id).await?;
    Ok(match info.state {
        State::Running => info.sandbox,
        State::Paused => client.connect(id, &sandbox::Connect::default()).await?,
    })
}

pub fn exit_code(result: Result<u8>) -> ExitCode {
    ExitCode::from(result.unwrap_or_else(|error| {
        report(&error);
        FAILURE
    }))
}
