//! The state that all requests share.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_api::control::ProcessDefaults;

use crate::control::Machine;
use crate::error::Result;
use crate::files::{Uploads, Watchers};
use crate::metrics::CpuTimes;
use crate::paths;
use crate::process::Processes;
use crate::repeat::Reservations;
use crate::server::Connections;
use crate::users::{Accounts, User};

/// Everything the agent knows.
pub struct Agent {
    /// Absent when the agent is not PID 1, so that it leaves the clock, disk and network of that host alone.
    pub machine: Option<Machine>,
    pub identity: RefCell<Arc<Identity>>,
    pub connections: Connections,
    pub processes: Processes,
    pub reservations: Reservations,
    pub uploads: Uploads,
    pub watchers: Watchers,
    pub cpu_times: Cell<CpuTimes>,
}

impl Agent {
    /// An agent that has no identity yet.
    pub fn new(machine: Option<Machine>, processes: Processes) -> Self {
        Self {
            machine,
            processes,
            identity: RefCell::default(),
            connections: Connections::default(),
            reservations: Reservations::default(),
            uploads: Uploads::default(),
            watchers: Watchers::default(),
            cpu_times: Cell::default(),
        }
    }
}

/// What the host said this sandbox is.
#[derive(Default)]
pub struct Identity {
    pub sandbox_id: String,
    pub template_id: String,
    pub access_token: Option<String>,
    pub defaults: ProcessDefaults,
}

impl Identity {
    /// The variables that every command gets.
    pub fn environment(&self) -> BTreeMap<&str, &str> {
        let ours =
            [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &self.sandbox_id), ("E2B_TEMPLATE_ID", &self.template_id)];
        let mut variables = BTreeMap::new();
        variables.extend(self.defaults.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        variables.extend(ours);
        variables
    }

    /// Looks up the user that a request names, or the default one.
    pub fn caller(&self, name: Option<&str>) -> Result<Caller> {
        let name = [name, self.defaults.user.as_deref()].into_iter().flatten().find(|name| !name.is_empty());
        let accounts = Accounts::read();
        let user = accounts.resolve(name.unwrap_or("0"))?;
        let workdir = self.defaults.workdir.as_deref().filter(|path| !path.is_empty());
        let workdir = workdir.map(|path| paths::resolve(path, "/".as_ref()));
        Ok(Caller { user, accounts, workdir })
    }
}

/// On whose behalf a request acts.
pub struct Caller {
    pub user: User,
    pub accounts: Accounts,
    pub workdir: Option<PathBuf>,
}

impl Caller {
    /// Makes a request's path absolute. An empty one means the working directory.
    pub fn path(&self, path: &str) -> PathBuf {
        match &self.workdir {
            Some(workdir) if path.is_empty() => workdir.clone(),
            _ => paths::resolve(path, &self.user.home),
        }
    }
}
