//! What the catalog knows of one sandbox.

use std::{collections::BTreeMap, time::Duration};

use aenv_api::{network::Network, observation::Ending, team::Team};
use aenv_store::manifest::EXTENSION_VARIABLE;
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::{Result, query::damaged};

/// The history is rewritten with every change, so it is short.
const MOST_EVENTS: usize = 32;

/// A paused one is also kept in the store, in this form: fields are only ever added, with defaults.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: String,
    pub state: State,
    pub template_id: String,
    pub alias: Option<String>,
    pub access_token: String,
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_size: u64,
    pub metadata: BTreeMap<String, String>,
    /// Its [variables](Self::variables), and its [extras](Self::extra).
    pub env: BTreeMap<String, String>,
    pub on_timeout: OnTimeout,
    pub auto_resume: bool,
    pub started_at: Timestamp,
    /// Its deadline while it runs, and afterwards when it stopped.
    pub end_at: Timestamp,
    pub options: Options,
    /// Whether its latest pause saved its memory.
    pub paused_with_memory: bool,
    /// Its latest events, oldest first. Its end is in `state`.
    pub history: Vec<Event>,
    /// Whether it is paused only on its way to another node. To clients it runs, and `end_at` is still its deadline.
    #[serde(skip)]
    pub is_moving: bool,
    /// The only node that may change it. If there is none, any may claim it.
    #[serde(skip)]
    pub node: Option<String>,
    /// Grows whenever it is claimed, or taken from its node.
    #[serde(skip)]
    pub generation: i64,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub network: Network,
    /// The client's `allow_internet_access`.
    pub internet: Option<bool>,
    /// What traffic must present, if its ports are private.
    pub traffic_token: Option<String>,
    /// Seconds that it may stay paused.
    pub paused_retention: Option<u64>,
    pub idempotency: Option<Idempotency>,
    /// The sandbox that it was forked from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
}

impl Options {
    /// The `Host` that replaces the client's in requests to a port.
    pub fn masked_host(&self, port: u16) -> Option<String> {
        let mask = self.network.mask_request_host.as_ref().filter(|mask| !mask.is_empty())?;
        Some(mask.replace("${PORT}", &port.to_string()))
    }
}

/// What lets a repeated request be answered with the sandbox that it made before.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Idempotency {
    pub key: String,
    pub request_digest: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    pub text: String,
    /// Whether the text is the guest's last output.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_console: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running {
        machine: String,
        /// The snapshot that it last came from or was saved as.
        origin: Uuid,
    },
    Paused {
        snapshot: Uuid,
    },
    #[serde(skip)]
    Ended {
        ending: Ending,
        cause: String,
        /// What it can be restored from, if nobody meant it to end.
        last: Option<Uuid>,
    },
}

impl State {
    /// The snapshot that this state keeps.
    pub fn snapshot(&self) -> Option<Uuid> {
        match self {
            Self::Running { origin: snapshot, .. } | Self::Paused { snapshot } => Some(*snapshot),
            Self::Ended { last, .. } => *last,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    Kill,
    Pause { memory: bool },
}

impl Sandbox {
    /// Whether it is paused, as clients see it.
    pub fn is_paused(&self) -> bool {
        matches!(self.state, State::Paused { .. }) && !self.is_moving
    }

    /// Whether it runs, as clients see it. It then counts toward its team's quota and usage.
    pub fn is_active(&self) -> bool {
        matches!(self.state, State::Running { .. }) || self.is_moving
    }

    /// Set on top of its snapshot's variables.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let mut variables = self.env.clone();
        variables.remove(EXTENSION_VARIABLE);
        variables
    }

    pub fn team(&self) -> Team {
        self.extra("team").ok().flatten().unwrap_or_default()
    }

    pub fn set_team(&mut self, team: &Team) {
        self.set_extra("team", Some(team).filter(|team| !team.is_default()));
    }

    /// A part that has been added since the first release. These are JSON in a variable that clients cannot set, so every
    /// release keeps them when it copies or stores the record.
    pub fn extra<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.extras().remove(name).map(serde_json::from_value).transpose().map_err(damaged)
    }

    pub fn set_extra<T: Serialize>(&mut self, name: &str, value: Option<&T>) {
        let mut extras = self.extras();
        match value {
            Some(value) => extras.insert(name.to_owned(), serde_json::json!(value)),
            None => extras.remove(name),
        };
        self.env.remove(EXTENSION_VARIABLE);
        if !extras.is_empty() {
            self.env.insert(EXTENSION_VARIABLE.to_owned(), Value::Object(extras).to_string());
        }
    }

    /// The first release let a client give that variable any value.
    fn extras(&self) -> Map<String, Value> {
        self.env.get(EXTENSION_VARIABLE).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// The record of a sandbox that ends now. Its deadline gives way to that time, by which it is listed and forgotten.
    pub fn ended(&self, ending: Ending, cause: String) -> Self {
        let can_be_restored = !matches!(self.state, State::Ended { .. }) && !ending.is_intended();
        let state = State::Ended { ending, cause, last: self.state.snapshot().filter(|_| can_be_restored) };
        let mut stopped = self.clone();
        stopped.stop_clock(Timestamp::now());
        Self { state, is_moving: false, ..stopped }
    }

    /// When a paused sandbox's retention runs out.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let retention = self.options.paused_retention.filter(|_| self.is_paused())?;
        self.end_at.checked_add(Duration::from_secs(retention)).ok()
    }

    /// Adds an event to the history.
    pub fn note(&mut self, text: impl Into<String>) {
        self.history.push(Event { time: Timestamp::now(), text: text.into(), is_console: false });
        self.history.drain(..self.history.len().saturating_sub(MOST_EVENTS));
    }
}
