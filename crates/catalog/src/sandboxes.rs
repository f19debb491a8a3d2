//! Sandboxes: running, paused, and for a while those that have ended.

use std::{collections::BTreeMap, time::Duration};

use aenv_api::{network::Network, observation::Ending};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, Row, any::AnyRow};
use uuid::Uuid;

use crate::{
    Catalog, Cursor, Page, Released, Result, Snapshot,
    query::{Query, convert, damaged, parsed, time},
};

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
    /// Set on top of its snapshot's variables.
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
    /// The state after an end.
    pub fn end(&self, ending: Ending, cause: String) -> Self {
        let last = match self {
            Self::Running { origin: last, .. } | Self::Paused { snapshot: last } => Some(*last),
            Self::Ended { .. } => None,
        };
        Self::Ended { ending, cause, last: last.filter(|_| !ending.is_intended()) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    Kill,
    Pause { memory: bool },
}

/// Selects among the sandboxes that have not ended.
#[derive(Default)]
pub struct SandboxFilter {
    pub id_prefix: Option<String>,
    pub state: Option<aenv_api::sandbox::State>,
    /// A template's ID or name.
    pub template: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub started_after: Option<Timestamp>,
    pub oldest_first: bool,
}

impl Sandbox {
    /// When a paused sandbox's retention runs out.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let retention = self.options.paused_retention.filter(|_| matches!(self.state, State::Paused { .. }))?;
        self.end_at.checked_add(Duration::from_secs(retention)).ok()
    }

    /// Adds an event to the history.
    pub fn note(&mut self, text: impl Into<String>) {
        self.history.push(Event { time: Timestamp::now(), text: text.into(), is_console: false });
        self.history.drain(..self.history.len().saturating_sub(MOST_EVENTS));
    }

    pub(crate) async fn replace(&self, connection: &mut AnyConnection, released: &mut Released) -> Result<()> {
        let (state, detail, snapshot_id) = match &self.state {
            State::Running { machine, origin } => ("running", machine.as_str(), Some(origin.to_string())),
            State::Paused { snapshot } => ("paused", "", Some(snapshot.to_string())),
            State::Ended { cause, last, .. } => ("ended", cause.as_str(), last.map(|last| last.to_string())),
        };
        let ending = if let State::Ended { ending, .. } = self.state { Some(ending) } else { None };
        // A request that failed may be tried again under its key.
        let idempotency = self.options.idempotency.as_ref().filter(|_| ending != Some(Ending::StartFailed));
        let previous = sqlx::query("DELETE FROM sandboxes WHERE id = $1 RETURNING snapshot_id").bind(&self.id);
        let previous = previous.fetch_all(&mut *connection).await?.pop();
        sqlx::query(
            "INSERT INTO sandboxes (id, state, detail, snapshot_id, template_id, alias, access_token, cpus, memory_mib,
                disk_size, metadata, env, on_timeout, auto_resume, started_at, end_at, options, history, ending,
                paused_with_memory, idempotency_key, expires_at)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21,
                $22)",
        )
        .bind(&self.id)
        .bind(state)
        .bind(detail)
        .bind(snapshot_id.as_deref())
        .bind(&self.template_id)
        .bind(self.alias.as_deref())
        .bind(&self.access_token)
        .bind(i64::from(self.cpus))
        .bind(i64::from(self.memory_mib))
        .bind(self.disk_size.cast_signed())
        .bind(encode_metadata(&self.metadata))
        .bind(serde_json::to_string(&self.env).map_err(damaged)?)
        .bind(match self.on_timeout {
            OnTimeout::Kill => "kill",
            OnTimeout::Pause { memory: true } => "pause",
            OnTimeout::Pause { memory: false } => "pause-disk",
        })
        .bind(i64::from(self.auto_resume))
        .bind(self.started_at.as_microsecond())
        .bind(self.end_at.as_microsecond())
        .bind(serde_json::to_string(&self.options).map_err(damaged)?)
        .bind(serde_json::to_string(&self.history).map_err(damaged)?)
        .bind(ending.map(Ending::code))
        .bind(i64::from(self.paused_with_memory))
        .bind(idempotency.map(|idempotency| idempotency.key.as_str()))
        .bind(self.expires_at().map(Timestamp::as_microsecond))
        .execute(&mut *connection)
        .await?;
        let previous = previous.map(|row| row.try_get::<Option<String>, _>(0)).transpose()?.flatten();
        if let Some(previous) = previous.filter(|previous| Some(previous) != snapshot_id.as_ref()) {
            released.collect(connection, &previous).await?;
        }
        Ok(())
    }

    pub(crate) fn read(row: &AnyRow) -> Result<Self> {
        let text = |column| row.try_get::<String, _>(column);
        Ok(Self {
            id: text("id")?,
            state: match text("state")?.as_str() {
                "running" => State::Running { machine: text("detail")?, origin: parsed(row, "snapshot_id")? },
                "paused" => State::Paused { snapshot: parsed(row, "snapshot_id")? },
                _ => {
                    let ending = row.try_get::<Option<String>, _>("ending")?.and_then(|code| Ending::from_code(&code));
                    let last = row.try_get::<Option<String>, _>("snapshot_id")?.and_then(|id| id.parse().ok());
                    State::Ended { ending: ending.unwrap_or(Ending::Failed), cause: text("detail")?, last }
                }
            },
            template_id: text("template_id")?,
            alias: row.try_get("alias")?,
            access_token: text("access_token")?,
            cpus: convert(row.try_get("cpus")?)?,
            memory_mib: convert(row.try_get("memory_mib")?)?,
            disk_size: convert(row.try_get("disk_size")?)?,
            metadata: form_urlencoded::parse(text("metadata")?.as_bytes()).into_owned().collect(),
            env: serde_json::from_str(&text("env")?).map_err(damaged)?,
            on_timeout: match text("on_timeout")?.as_str() {
                "kill" => OnTimeout::Kill,
                other => OnTimeout::Pause { memory: other == "pause" },
            },
            auto_resume: row.try_get::<i64, _>("auto_resume")? != 0,
            started_at: time(row, "started_at")?,
            end_at: time(row, "end_at")?,
            options: serde_json::from_str(&text("options")?).map_err(damaged)?,
            paused_with_memory: row.try_get::<i64, _>("paused_with_memory")? != 0,
            history: serde_json::from_str(&text("history")?).map_err(damaged)?,
        })
    }
}

fn encode_metadata<'a>(pairs: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    format!("&{}&", form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish())
}

impl Catalog {
    pub async fn sandbox(&self, id: &str) -> Result<Option<Sandbox>> {
        let query = sqlx::query("SELECT * FROM sandboxes WHERE id = $1").bind(id);
        query.fetch_optional(&self.readers).await?.as_ref().map(Sandbox::read).transpose()
    }

    /// The sandbox that a request with this idempotency key made, even if it has ended.
    pub async fn sandbox_with_key(&self, key: &str) -> Result<Option<Sandbox>> {
        let query = sqlx::query("SELECT * FROM sandboxes WHERE idempotency_key = $1").bind(key);
        query.fetch_optional(&self.readers).await?.as_ref().map(Sandbox::read).transpose()
    }

    /// The ID of the paused sandbox whose retention runs out first, and when it does.
    pub async fn next_to_expire(&self) -> Result<Option<(String, Timestamp)>> {
        let query = "SELECT id, expires_at FROM sandboxes WHERE expires_at IS NOT NULL ORDER BY expires_at LIMIT 1";
        let row = sqlx::query(query).fetch_optional(&self.readers).await?;
        row.map(|row| Ok((row.try_get("id")?, time(&row, "expires_at")?))).transpose()
    }

    /// The ID and access token of each sandbox that runs or, with `paused`, that traffic would resume.
    pub async fn access_tokens(&self, paused: bool) -> Result<Vec<(String, String)>> {
        let mut query = Query::default();
        query.push("SELECT id, access_token FROM sandboxes WHERE", []);
        query.push(if paused { "state = 'paused' AND auto_resume <> 0" } else { "state = 'running'" }, []);
        query.fetch(&self.readers, |row| Ok((row.try_get(0)?, row.try_get(1)?))).await
    }

    /// Adds or replaces a sandbox, together with the snapshot that its state names if that may be new.
    pub async fn put_sandbox(&self, sandbox: &Sandbox, snapshot: Option<&Snapshot>) -> Result<Released> {
        let mut transaction = self.writer.begin().await?;
        if let Some(snapshot) = snapshot {
            snapshot.insert(&mut transaction).await?;
        }
        let mut released = Released::default();
        sandbox.replace(&mut transaction, &mut released).await?;
        transaction.commit().await?;
        Ok(released)
    }

    /// Forgets the sandboxes that ended before `time`.
    pub async fn forget_ended(&self, time: Timestamp) -> Result<Released> {
        let (mut transaction, mut released) = (self.writer.begin().await?, Released::default());
        let kept = "DELETE FROM sandboxes WHERE state = 'ended' AND end_at < $1 AND snapshot_id IS NOT NULL RETURNING snapshot_id";
        for row in sqlx::query(kept).bind(time.as_microsecond()).fetch_all(&mut *transaction).await? {
            released.collect(&mut transaction, &row.try_get::<String, _>(0)?).await?;
        }
        let others = sqlx::query("DELETE FROM sandboxes WHERE state = 'ended' AND end_at < $1");
        others.bind(time.as_microsecond()).execute(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(released)
    }

    pub async fn sandboxes(&self, filter: &SandboxFilter, after: Option<Cursor>, limit: u32) -> Result<Page<Sandbox>> {
        let mut query = Query::default();
        query.push("SELECT * FROM sandboxes WHERE state <> 'ended'", []);
        if let Some(prefix) = filter.id_prefix.as_deref() {
            // No ID goes on with more than twenty of the last letter.
            query.push("AND id BETWEEN ? AND ?", [prefix.into(), format!("{prefix}{:z<21}", "").as_str().into()]);
        }
        match filter.state {
            Some(aenv_api::sandbox::State::Running) => query.push("AND state = 'running'", []),
            Some(aenv_api::sandbox::State::Paused) => query.push("AND state = 'paused'", []),
            None => &mut query,
        };
        if let Some(template) = filter.template.as_deref() {
            query.push("AND ? IN (template_id, alias)", [template.into()]);
        }
        for pair in &filter.metadata {
            query.push("AND REPLACE(metadata, ?, '') <> metadata", [encode_metadata([pair]).as_str().into()]);
        }
        if let Some(time) = filter.started_after {
            query.push("AND started_at >= ?", [time.as_microsecond().into()]);
        }
        let (beyond, order) = match filter.oldest_first {
            true => ("AND (started_at, id) > (?, ?)", "ORDER BY started_at, id LIMIT ?"),
            false => ("AND (started_at, id) < (?, ?)", "ORDER BY started_at DESC, id DESC LIMIT ?"),
        };
        if let Some(Cursor(time, id)) = after {
            query.push(beyond, [time.into(), id.as_str().into()]);
        }
        query.push(order, [(i64::from(limit) + 1).into()]);
        let sandboxes = query.fetch(&self.readers, Sandbox::read).await?;
        Ok(Page::new(sandboxes, limit, |sandbox| Cursor(sandbox.started_at.as_microsecond(), sandbox.id.clone())))
    }
}
