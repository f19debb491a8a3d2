//! Starting a child for a client or for a service, in the sandbox itself or in a container.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aenv_api::agent::process::{ProcessConfig, PtySize};
use aenv_api::service::Container;

use super::cgroup::{Cgroup, Cgroups};
use super::command::Command;
use super::confinement::{Confinement, Entry};
use super::spawn::{self, Failure};
use super::stdio::{self, AgentEnds};
use crate::agent::Identity;
use crate::error::{Context, Result, invalid};

/// A container that runs, as the commands that join it need it.
pub struct Enclosure {
    pub container: Arc<Container>,
    /// A descriptor of its first process.
    pub first_process: OwnedFd,
    pub cgroups: Cgroups,
}

impl Enclosure {
    pub fn confinement(&self) -> Confinement<'_> {
        Confinement { container: &self.container, entry: Entry::Beside(self.first_process.as_fd()) }
    }
}

#[derive(Clone, Copy)]
pub enum Streams {
    Terminal(PtySize),
    Pipes { open_input: bool },
}

pub struct Launch<'a> {
    pub process: &'a ProcessConfig,
    pub identity: &'a Identity,
    /// The default user if absent.
    pub user: Option<&'a str>,
    pub streams: Streams,
    pub cgroup: Option<&'a Cgroup>,
    pub confinement: Option<Confinement<'a>>,
}

pub struct Child {
    pub pid: u32,
    /// The name of the user that it runs as.
    pub user: String,
    pub ends: AgentEnds,
    /// Why its program could not be executed. It then exits as a shell would.
    pub complaint: Option<String>,
}

impl Launch<'_> {
    pub fn start(self) -> Result<Child> {
        let Self { process, identity, user, streams, cgroup, confinement } = self;
        // A container has terminals of its own, so they too are opened among its files. The pipes are not, since its
        // root could have made `/dev/null` a disk.
        let (command, user, terminal) = identity.act(user, |caller| {
            let command = Command::new(process, identity, &caller, matches!(streams, Streams::Terminal(_)))?;
            let terminal = match streams {
                Streams::Terminal(size) => Some(stdio::terminal(size, &caller.user).or_reply("open a terminal")?),
                Streams::Pipes { .. } => None,
            };
            Ok((command, caller.user, terminal))
        })?;
        let open_input = matches!(streams, Streams::Pipes { open_input: true });
        let (ends, theirs) = terminal.map_or_else(|| stdio::pipes(open_input, &user), Ok).or_reply("open pipes")?;
        let spawned = spawn::spawn(&command, &user, &theirs, cgroup, confinement.as_ref());
        let (pid, failure) = spawned.or_reply("start a process")?;
        match failure {
            None => Ok(Child { pid, user: user.name, ends, complaint: None }),
            Some(Failure::Execute(error)) => {
                Ok(Child { pid, user: user.name, ends, complaint: Some(format!("{}: {error}\n", process.cmd)) })
            }
            Some(Failure::Directory(error)) => {
                Err(invalid(format!("cannot use {:?} as the working directory: {error}", command.directory)))
            }
            Some(Failure::Setup(error)) => Err(error).or_reply(format_args!("run as {}", user.name)),
        }
    }
}
