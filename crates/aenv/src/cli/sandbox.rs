//! Commands that list sandboxes and change their state.

use std::process::ExitCode;

use aenv_api::sandbox::{self, Connect, ListQuery, State};
use aenv_client::Client;
use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};

use super::{auth::Server, completion, report, values};
use crate::output::{Output, note, print_lines};

/// The sandbox that a command acts on.
#[derive(Args)]
pub struct Target {
    /// The sandbox's ID, or a unique prefix of it
    #[arg(add = completion::sandboxes(None))]
    id: String,
    #[command(flatten)]
    server: Server,
}

impl Target {
    pub fn new(id: String, server: Server) -> Self {
        Self { id, server }
    }

    /// A client, and the whole ID.
    pub async fn find(&self) -> Result<(Client, String)> {
        let client = self.server.client()?;
        let id = resolve(&client, &self.id).await?;
        Ok((client, id))
    }

    /// The same, but a whole ID may be that of a sandbox that has ended.
    pub async fn find_even_ended(&self) -> Result<(Client, String)> {
        if self.id.len() == aenv_api::id::short().len() {
            Ok((self.server.client()?, self.id.clone()))
        } else {
            self.find().await
        }
    }
}

async fn resolve(client: &Client, prefix: &str) -> Result<String> {
    match look_up(client, prefix).await? {
        Some(id) => Ok(id),
        // Given a whole ID, the server can say why that sandbox ended.
        None if prefix.len() == aenv_api::id::short().len() => Ok(client.get(prefix).await?.sandbox.sandbox_id),
        None => bail!("no sandbox has an ID that starts with {prefix:?}; `aenv list` shows the IDs"),
    }
}

/// The whole ID of the running or paused sandbox that has this prefix, if one has.
async fn look_up(client: &Client, prefix: &str) -> Result<Option<String>> {
    // An unset shell variable must not select whichever sandbox is alone on the server.
    ensure!(!prefix.is_empty(), "the sandbox ID is empty; `aenv list` shows the IDs");
    let matches = client.list(&ListQuery { prefix: Some(prefix.into()), ..ListQuery::default() }).await?;
    let ids: Vec<_> = matches.into_iter().map(|info| info.sandbox.sandbox_id).collect();
    match ids.as_slice() {
        [] => Ok(None),
        [id] => Ok(Some(id.clone())),
        _ => bail!("{prefix:?} matches {} sandboxes; give more of the ID:\n  {}", ids.len(), ids.join("\n  ")),
    }
}

pub fn state_name(state: State) -> &'static str {
    match state {
        State::Running => "running",
        State::Paused => "paused",
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum StateName {
    Running,
    Paused,
}

impl From<StateName> for State {
    fn from(name: StateName) -> Self {
        match name {
            StateName::Running => Self::Running,
            StateName::Paused => Self::Paused,
        }
    }
}

#[derive(Args)]
pub struct List {
    /// Only those in this state
    #[arg(long, value_delimiter = ',', conflicts_with = "ended")]
    state: Vec<StateName>,
    /// Both running and paused ones, as without it
    #[arg(short, long, conflicts_with_all = ["state", "ended"])]
    all: bool,
    /// Print only their IDs
    #[arg(short, long, conflicts_with = "output")]
    quiet: bool,
    /// Only those with this label
    #[arg(long, value_parser = values::pair, value_name = "KEY=VALUE")]
    metadata: Vec<(String, String)>,
    /// Those that have ended instead, the latest first
    #[arg(long)]
    ended: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: Server,
}

impl List {
    pub async fn run(self) -> Result<()> {
        if self.ended {
            let ended = self.server.client()?.ended_with(&self.metadata).await?;
            if self.quiet {
                return print_lines(ended.iter().map(|ended| &ended.sandbox_id));
            }
            return self.output.list(&ended, ["ID", "TEMPLATE", "STARTED", "ENDED", "CAUSE"], |ended| {
                let (started, end) = (values::relative(ended.started_at), values::relative(ended.end_at));
                [ended.sandbox_id.clone(), ended.template.clone(), started, end, ended.cause.clone()]
            });
        }
        let mut sandboxes = self.server.client()?.list_with(&self.metadata).await?;
        if !self.state.is_empty() {
            sandboxes.retain(|info| self.state.iter().any(|&name| info.state == name.into()));
        }
        if self.quiet {
            return print_lines(sandboxes.iter().map(|info| &info.sandbox.sandbox_id));
        }
        self.output.list(&sandboxes, ["ID", "TEMPLATE", "STATE", "CPUS", "MEMORY", "STARTED", "ENDS"], |info| {
            let state = state_name(info.state);
            let ends = match info.state {
                State::Running => values::relative(info.end_at),
                State::Paused => "-".into(),
            };
            [
                info.sandbox.sandbox_id.clone(),
                info.sandbox.alias.as_ref().unwrap_or(&info.sandbox.template_id).clone(),
                info.storage.map_or(state.into(), |storage| format!("{state}, {storage}")),
                info.sandbox.cpu_count.to_string(),
                values::mebibytes(info.sandbox.memory_mb),
                values::relative(info.started_at),
                ends,
            ]
        })
    }
}

#[derive(Args)]
pub struct Pause {
    /// Keep the files but not the memory, so that resuming boots afresh
    #[arg(long)]
    disk_only: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

impl Pause {
    pub async fn run(self) -> Result<()> {
        let (client, id) = self.target.find().await?;
        let result = client.pause(&id, &sandbox::Pause { memory: Some(!self.disk_only), ..Default::default() }).await;
        let info = client.get(&id).await;
        // Paused already is what was asked for, unless the memory was to be dropped.
        let paused = info.as_ref().is_ok_and(|info| info.state == State::Paused);
        if let Err(error) = result
            && !(error.status() == Some(409) && paused && !self.disk_only)
        {
            return Err(error.into());
        }
        self.output.print(&info?, || format!("Paused {id}"))
    }
}

#[derive(Args)]
pub struct Resume {
    /// Boot afresh from its files, and give up its saved memory
    #[arg(long)]
    disk_only: bool,
    /// How long it then lives, such as 90, 10m or 2h [default: 5m]
    #[arg(long, value_parser = values::seconds, value_name = "DURATION")]
    timeout: Option<u64>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

impl Resume {
    pub async fn run(self) -> Result<()> {
        let (client, id) = self.target.find().await?;
        let request = Connect { timeout: self.timeout, memory: self.disk_only.then_some(false), ..Connect::default() };
        let sandbox = client.connect(&id, &request).await?;
        self.output.print(&sandbox, || format!("Resumed {id}"))
    }
}

#[derive(Args)]
pub struct Timeout {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
    /// Time from now, such as 90, 10m or 2h
    #[arg(value_parser = values::seconds)]
    duration: u64,
}

impl Timeout {
    pub async fn run(self) -> Result<()> {
        let (client, id) = self.target.find().await?;
        client.set_timeout(&id, self.duration).await?;
        match client.get(&id).await {
            Err(error) if error.status() == Some(404) => note(&format!("{id} has ended")),
            result => {
                let info = result?;
                self.output.print(&info, || format!("{id} ends {}", values::relative(info.end_at)))?;
            }
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Delete {
    /// Sandbox IDs, or unique prefixes of them
    #[arg(required_unless_present = "metadata", value_name = "ID", add = completion::sandboxes(None))]
    ids: Vec<String>,
    /// Succeed even if a sandbox does not exist
    #[arg(short, long)]
    force: bool,
    /// All those with this label, instead
    #[arg(long, conflicts_with = "ids", value_parser = values::pair, value_name = "KEY=VALUE")]
    metadata: Vec<(String, String)>,
    #[command(flatten)]
    server: Server,
}

impl Delete {
    pub async fn run(self) -> Result<ExitCode> {
        let client = self.server.client()?;
        // Resolving comes first, so that one deletion cannot make a later, ambiguous prefix unique.
        let mut code = ExitCode::SUCCESS;
        let mut ids = Vec::new();
        if !self.metadata.is_empty() {
            ids.extend(client.list_with(&self.metadata).await?.into_iter().map(|info| info.sandbox.sandbox_id));
        }
        for prefix in &self.ids {
            let found =
                if self.force { look_up(&client, prefix).await } else { resolve(&client, prefix).await.map(Some) };
            match found {
                Ok(Some(id)) if !ids.contains(&id) => ids.push(id),
                Ok(_) => {}
                Err(error) => code = report(&error),
            }
        }
        for id in ids {
            match client.kill(&id).await {
                Ok(()) => note(&format!("Deleted {id}")),
                // It has ended by itself since it was listed.
                Err(error) if error.status() == Some(404) && (self.force || self.ids.is_empty()) => {}
                Err(error) => code = report(&error.into()),
            }
        }
        Ok(code)
    }
}
