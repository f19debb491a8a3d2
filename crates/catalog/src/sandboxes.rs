//! The rows of sandboxes: running, paused, and for a while those that have ended.

use std::collections::BTreeMap;

use aenv_api::observation::Ending;
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};

use crate::{
    Catalog, Cursor, Error, OnTimeout, Page, Released, Result, Sandbox, Snapshot, State,
    annotations::StoredOptions,
    change::Change,
    query::{Query, convert, first, from_json, parsed, time, to_json},
    reserve::Need,
    teams::qualified,
};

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
    pub(crate) fn read(row: &AnyRow) -> Result<Self> {
        let text = |column| row.try_get::<String, _>(column);
        let StoredOptions { options, annotations } = from_json(row, "options")?;
        let mut sandbox = Self {
            id: text("id")?,
            state: match text("state")?.as_str() {
                "running" => State::Running { machine: text("detail")?, origin: parsed(row, "snapshot_id")? },
                "paused" | "moving" => State::Paused { snapshot: parsed(row, "snapshot_id")? },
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
            env: from_json(row, "env")?,
            on_timeout: match text("on_timeout")?.as_str() {
                "kill" => OnTimeout::Kill,
                other => OnTimeout::Pause { memory: other == "pause" },
            },
            auto_resume: row.try_get::<i64, _>("auto_resume")? != 0,
            started_at: time(row, "started_at")?,
            end_at: time(row, "end_at")?,
            options,
            paused_with_memory: row.try_get::<i64, _>("paused_with_memory")? != 0,
            history: from_json(row, "history")?,
            is_moving: text("state")? == "moving",
            node: row.try_get("node")?,
            generation: row.try_get("generation")?,
        };
        if let Some(stored) = annotations {
            sandbox.annotate(|annotations| *annotations = stored);
        }
        Ok(sandbox)
    }
}

pub(crate) fn encode_metadata<'a>(pairs: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    format!("&{}&", form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish())
}

pub(crate) fn metadata_value(encoded: &str, key: &str) -> Option<String> {
    form_urlencoded::parse(encoded.as_bytes()).find(|(name, _)| name == key).map(|(_, value)| value.into_owned())
}

/// Adds the parts of a filter that apply to sandboxes in any state.
fn require_match(query: &mut Query, filter: &SandboxFilter) {
    if let Some(prefix) = filter.id_prefix.as_deref() {
        // No ID goes on with more than twenty of the last letter.
        query.push("AND id BETWEEN ? AND ?", [prefix.into(), format!("{prefix}{:z<21}", "").as_str().into()]);
    }
    if let Some(template) = filter.template.as_deref() {
        query.push("AND ? IN (template_id, alias)", [template.into()]);
    }
    for pair in &filter.metadata {
        query.push("AND REPLACE(metadata, ?, '') <> metadata", [encode_metadata([pair]).as_str().into()]);
    }
}

impl Change<'_> {
    /// Removes what other tables have of sandboxes whose rows are gone.
    pub(crate) async fn forget_sandboxes(&mut self, ids: &[&str]) -> Result<()> {
        for table in ["activity", "volume_mounts", "sandbox_teams"] {
            self.run(sql!(format!("DELETE FROM {table} WHERE sandbox_id IN")).texts(ids)).await?;
        }
        Ok(())
    }

    /// Writes a sandbox that is new, or this node's in the same generation.
    pub(crate) async fn put_sandbox(&mut self, sandbox: &Sandbox) -> Result<()> {
        let (state, detail) = match &sandbox.state {
            State::Running { machine, .. } => ("running", machine.as_str()),
            State::Paused { .. } => (if sandbox.is_moving { "moving" } else { "paused" }, ""),
            State::Ended { cause, .. } => ("ended", cause.as_str()),
        };
        let ending = if let State::Ended { ending, .. } = sandbox.state { Some(ending) } else { None };
        // A request that failed may be tried again under its key.
        let idempotency = sandbox.options.idempotency.as_ref().filter(|_| ending != Some(Ending::StartFailed));
        let previous =
            self.one(sql!("DELETE FROM sandboxes WHERE id = $1 RETURNING *", &sandbox.id), Sandbox::read).await?;
        if previous
            .as_ref()
            .is_some_and(|it| (it.node.as_deref(), it.generation) != (Some(self.node), sandbox.generation))
        {
            return Err(Error::Moved(sandbox.id.clone()));
        }
        self.note_team(previous.as_ref(), sandbox).await?;
        self.account_for(previous.as_ref(), sandbox).await?;
        self.track_mounts(sandbox, previous.as_ref()).await?;
        let (snapshot, team) = (sandbox.state.snapshot(), sandbox.team());
        let (env, options) = sandbox.stored_parts();
        self.run(sql!(
            "INSERT INTO sandboxes (id, state, detail, snapshot_id, template_id, alias, access_token, cpus, memory_mib,
                disk_size, metadata, env, on_timeout, auto_resume, started_at, end_at, options, history, ending,
                paused_with_memory, idempotency_key, expires_at, node, generation)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21,
                $22, $23, $24)",
            &sandbox.id,
            state,
            detail,
            snapshot,
            &sandbox.template_id,
            sandbox.alias.as_ref(),
            &sandbox.access_token,
            sandbox.cpus,
            sandbox.memory_mib,
            sandbox.disk_size.cast_signed(),
            &encode_metadata(&sandbox.metadata),
            &to_json(&env)?,
            match sandbox.on_timeout {
                OnTimeout::Kill => "kill",
                OnTimeout::Pause { memory: true } => "pause",
                OnTimeout::Pause { memory: false } => "pause-disk",
            },
            sandbox.auto_resume,
            sandbox.started_at,
            sandbox.end_at,
            &to_json(&options)?,
            &to_json(&sandbox.history)?,
            ending.map(Ending::code),
            sandbox.paused_with_memory,
            idempotency.map(|idempotency| qualified(&team, &idempotency.key)).as_ref(),
            sandbox.expires_at(),
            // One that is over for good needs no node.
            sandbox.node.as_ref().filter(|_| snapshot.is_some()),
            sandbox.generation,
        ))
        .await?;
        // Roots list the sandboxes that are paused as them.
        let paused_as = |sandbox: &Sandbox| sandbox.state.snapshot().filter(|_| sandbox.is_paused());
        for snapshot in [previous.as_ref().and_then(paused_as), paused_as(sandbox)].into_iter().flatten() {
            self.touch(snapshot).await?;
        }
        match previous.and_then(|previous| previous.state.snapshot()) {
            Some(previous) if Some(previous) != snapshot => self.collect(previous).await,
            _ => Ok(()),
        }
    }
}

impl Catalog {
    pub async fn sandbox(&self, id: &str) -> Result<Option<Sandbox>> {
        let found = self.one(sql!("SELECT * FROM sandboxes WHERE id = $1", id), Sandbox::read).await?;
        Ok(found.filter(|sandbox| self.sees(&sandbox.team())))
    }

    /// The sandbox that a request with this idempotency key made, even if it has ended.
    pub async fn sandbox_with_key(&self, key: &str) -> Result<Option<Sandbox>> {
        self.one(sql!("SELECT * FROM sandboxes WHERE idempotency_key = $1", &self.qualified(key)), Sandbox::read).await
    }

    /// Of the paused sandboxes that this node has or could claim, the one whose retention runs out first, and when.
    pub async fn next_to_expire(&self) -> Result<Option<(String, Timestamp)>> {
        let query = sql!(
            "SELECT id, expires_at FROM sandboxes WHERE expires_at IS NOT NULL AND COALESCE(node, $1) = $1
             ORDER BY expires_at LIMIT 1",
            self.node()
        );
        self.one(query, |row| Ok((row.try_get("id")?, time(row, "expires_at")?))).await
    }

    /// The ID and access token of each sandbox that runs or, with `paused`, that traffic would resume.
    pub async fn access_tokens(&self, paused: bool) -> Result<Vec<(String, String)>> {
        let mut query = sql!("SELECT id, access_token FROM sandboxes WHERE");
        query.push(if paused { "state = 'paused' AND auto_resume <> 0" } else { "state IN ('running', 'moving')" }, []);
        self.all(query, |row| Ok((row.try_get(0)?, row.try_get(1)?))).await
    }

    /// Adds or replaces a sandbox, together with the snapshot that its state names if that may be new.
    pub async fn put_sandbox(&self, sandbox: &Sandbox, snapshot: Option<&Snapshot>) -> Result<Released> {
        let need = if matches!(sandbox.state, State::Ended { .. }) { Need::Vital } else { Need::Ordinary };
        let ((), released) = transact!(self, need, |change| {
            if let Some(snapshot) = snapshot {
                change.put_snapshot(snapshot, &sandbox.team()).await?;
            }
            change.put_sandbox(sandbox).await?
        })?;
        Ok(released)
    }

    /// Forgets the sandboxes that ended before `time`.
    pub async fn forget_ended(&self, time: Timestamp) -> Result<Released> {
        const BATCH: i64 = 1000;
        let mut all = Released::default();
        loop {
            let (count, released) = transact!(self, Need::Vital, |change| {
                let old = "SELECT id FROM sandboxes WHERE state = 'ended' AND end_at < $1 LIMIT $2";
                let delete =
                    sql!(format!("DELETE FROM sandboxes WHERE id IN ({old}) RETURNING snapshot_id, id"), time, BATCH);
                let gone: Vec<(_, String)> =
                    change.all(delete, |row| Ok((first(row).ok(), row.try_get("id")?))).await?;
                for snapshot in gone.iter().filter_map(|(snapshot, _)| *snapshot) {
                    change.collect(snapshot).await?;
                }
                let ids = Vec::from_iter(gone.iter().map(|(_, id)| id.as_str()));
                change.forget_sandboxes(&ids).await?;
                gone.len()
            })?;
            all.blobs.extend(released.blobs);
            if count < BATCH as usize {
                return Ok(all);
            }
        }
    }

    /// The sandboxes that have ended and are still remembered, the latest first.
    pub async fn ended(&self, after: Option<Cursor>, limit: u32) -> Result<Page<Sandbox>> {
        self.ended_with(&BTreeMap::new(), after, limit).await
    }

    /// Like [`Self::ended`], for those whose metadata has all of these.
    pub async fn ended_with(
        &self,
        metadata: &BTreeMap<String, String>,
        after: Option<Cursor>,
        limit: u32,
    ) -> Result<Page<Sandbox>> {
        let filter = SandboxFilter { metadata: metadata.clone(), ..SandboxFilter::default() };
        self.ended_matching(&filter, None, after, limit).await
    }

    /// Like [`Self::ended`], for those with the filter's prefix, template and metadata, and with any given ending.
    pub async fn ended_matching(
        &self,
        filter: &SandboxFilter,
        ending: Option<Ending>,
        after: Option<Cursor>,
        limit: u32,
    ) -> Result<Page<Sandbox>> {
        let Cursor(time, id) = after.unwrap_or(Cursor(i64::MAX, String::new()));
        let ended = "SELECT * FROM sandboxes WHERE state = 'ended' AND end_at <= $1 AND (end_at, id) < ($1, $2)";
        let mut query = sql!(ended, time, &id);
        self.confine_sandboxes(&mut query);
        require_match(&mut query, filter);
        if let Some(ending) = ending {
            query.push("AND ending = ?", [ending.code().into()]);
        }
        query.push("ORDER BY end_at DESC, id DESC LIMIT ?", [(i64::from(limit) + 1).into()]);
        let ended = self.all(query, Sandbox::read).await?;
        Ok(Page::new(ended, limit, |sandbox| Cursor(sandbox.end_at.as_microsecond(), sandbox.id.clone())))
    }

    pub async fn sandboxes(&self, filter: &SandboxFilter, after: Option<Cursor>, limit: u32) -> Result<Page<Sandbox>> {
        let mut query = self.matching(sql!("SELECT * FROM sandboxes WHERE state <> 'ended'"), filter);
        let (beyond, order) = match filter.oldest_first {
            true => ("AND (started_at, id) > (?, ?)", "ORDER BY started_at, id LIMIT ?"),
            false => ("AND (started_at, id) < (?, ?)", "ORDER BY started_at DESC, id DESC LIMIT ?"),
        };
        if let Some(Cursor(time, id)) = after {
            query.push(beyond, [time.into(), id.as_str().into()]);
        }
        query.push(order, [(i64::from(limit) + 1).into()]);
        let sandboxes = self.all(query, Sandbox::read).await?;
        Ok(Page::new(sandboxes, limit, |sandbox| Cursor(sandbox.started_at.as_microsecond(), sandbox.id.clone())))
    }

    pub async fn count_sandboxes(&self, filter: &SandboxFilter) -> Result<usize> {
        self.count(self.matching(sql!("SELECT COUNT(*) FROM sandboxes WHERE state <> 'ended'"), filter)).await
    }

    /// How many paused sandboxes this node holds, and the sums of their CPUs and their MiB of memory.
    pub async fn paused_here(&self) -> Result<(u64, u64, u64)> {
        let query =
            "SELECT COUNT(*), CAST(COALESCE(SUM(cpus), 0) AS BIGINT), CAST(COALESCE(SUM(memory_mib), 0) AS BIGINT)
            FROM sandboxes WHERE node = $1 AND state = 'paused'";
        let read = |row: &AnyRow| Ok((convert(row.try_get(0)?)?, convert(row.try_get(1)?)?, convert(row.try_get(2)?)?));
        Ok(self.one(sql!(query, self.node()), read).await?.unwrap_or_default())
    }

    fn matching(&self, mut query: Query, filter: &SandboxFilter) -> Query {
        self.confine_sandboxes(&mut query);
        match filter.state {
            Some(aenv_api::sandbox::State::Running) => query.push("AND state <> 'paused'", []),
            Some(aenv_api::sandbox::State::Paused) => query.push("AND state = 'paused'", []),
            None => &mut query,
        };
        require_match(&mut query, filter);
        if let Some(time) = filter.started_after {
            query.push("AND started_at >= ?", [time.into()]);
        }
        query
    }
}
