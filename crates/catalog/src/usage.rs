//! What teams have used over a period.

use std::{collections::BTreeMap, ops::Range};

use aenv_api::{history::UsageEntry, team::Team};
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};

use crate::{
    Catalog, Result, Sandbox,
    change::Change,
    query::{Query, convert, parsed},
    reserve::Need,
    sandboxes::{encode_metadata, metadata_value},
    teams::TEAM_OF_SANDBOX,
};

const AT_ONCE: i64 = 2000;
/// When a row of `sandboxes` began to use what no span has yet: at its start, unless it has been resized or has stopped since.
const UNCOUNTED_SINCE: &str = "COALESCE((SELECT MAX(end_at) FROM spans
    WHERE sandbox_id = sandboxes.id AND spans.started_at >= sandboxes.started_at), sandboxes.started_at)";
const GIB: f64 = (1 << 30) as f64;

/// A time for which a sandbox ran, in microseconds.
struct Span {
    sandbox_id: String,
    time: Range<i64>,
    team: Team,
    cpus: u32,
    memory_mib: u32,
    metadata: String,
}

impl Span {
    fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self {
            sandbox_id: row.try_get(0)?,
            time: row.try_get("started_at")?..row.try_get("end_at")?,
            team: parsed(row, "team")?,
            cpus: convert(row.try_get("cpus")?)?,
            memory_mib: convert(row.try_get("memory_mib")?)?,
            metadata: row.try_get("metadata")?,
        })
    }
}

struct Report<'a> {
    period: Range<i64>,
    by: Option<&'a str>,
    entries: BTreeMap<(Team, Option<String>), UsageEntry>,
}

impl Report<'_> {
    fn entry(&mut self, team: Team, value: Option<String>) -> &mut UsageEntry {
        self.entries.entry((team, value)).or_insert_with_key(|(team, value)| {
            let mut entry = UsageEntry::default();
            entry.team = team.clone();
            entry.value = value.clone();
            entry
        })
    }

    /// How much of `time` lies in the period.
    fn seconds(&self, time: &Range<i64>) -> f64 {
        time.end.min(self.period.end).saturating_sub(time.start.max(self.period.start)).max(0) as f64 / 1e6
    }

    fn add(&mut self, span: Span) {
        let seconds = self.seconds(&span.time);
        if seconds == 0.0 {
            return;
        }
        let entry = self.entry(span.team, self.by.and_then(|key| metadata_value(&span.metadata, key)));
        entry.sandbox_seconds += seconds;
        entry.cpu_seconds += seconds * f64::from(span.cpus);
        entry.memory_gib_seconds += seconds * f64::from(span.memory_mib) / 1024.0;
    }
}

impl Catalog {
    /// By team and, given `by`, by the value of that key of the metadata.
    pub async fn usage(&self, period: Range<Timestamp>, by: Option<&str>) -> Result<Vec<UsageEntry>> {
        let period = period.start.as_microsecond()..period.end.min(Timestamp::now()).as_microsecond();
        let mut report = Report { period, by, entries: BTreeMap::new() };

        // Those that run are read first. One that ends meanwhile is then seen twice, and not missed.
        let mut running = sql!(format!(
            "SELECT id, {UNCOUNTED_SINCE} AS started_at, end_at, {TEAM_OF_SANDBOX} AS team, cpus, memory_mib, metadata
             FROM sandboxes WHERE state IN ('running', 'moving')"
        ));
        self.confine_sandboxes(&mut running);
        let running = self.all(running, Span::read).await?.into_iter();
        let mut running = BTreeMap::from_iter(running.map(|span| ((span.sandbox_id.clone(), span.time.start), span)));
        let mut last = (report.period.start, String::new());
        loop {
            let spans = self.all(self.spans_after(&last, report.period.end), Span::read).await?;
            let Some(latest) = spans.last() else { break };
            last = (latest.time.end, latest.sandbox_id.clone());
            for span in spans {
                running.remove(&(span.sandbox_id.clone(), span.time.start));
                report.add(span);
            }
        }
        for span in running.into_values() {
            report.add(Span { time: span.time.start..i64::MAX, ..span });
        }

        match by {
            Some(key) => {
                for ((team, value), bytes) in self.paused_storage(key).await? {
                    report.entry(team, value).storage_bytes = bytes;
                }
            }
            None => self.add_storage(&mut report).await?,
        }
        Ok(report.entries.into_values().collect())
    }

    fn spans_after(&self, (end_at, id): &(i64, String), started_before: i64) -> Query {
        let after = "SELECT * FROM spans WHERE end_at >= $1 AND (end_at, sandbox_id) > ($1, $2) AND started_at < $3";
        let mut query = sql!(after, *end_at, id, started_before);
        self.confine(&mut query, "AND team = ?");
        query.push("ORDER BY end_at, sandbox_id LIMIT ?", [AT_ONCE.into()]);
        query
    }

    async fn add_storage(&self, report: &mut Report<'_>) -> Result<()> {
        let mut teams = sql!("SELECT DISTINCT team FROM storage_samples");
        self.confine(&mut teams, "WHERE team = ?");
        let from_the_last_before =
            "SELECT * FROM storage_samples WHERE team = $1 AND measured_at <= $3 AND measured_at >=
            COALESCE((SELECT MAX(measured_at) FROM storage_samples WHERE team = $1 AND measured_at <= $2), 0)
            ORDER BY measured_at DESC";
        for team in self.all(teams, |row| parsed::<Team>(row, "team")).await? {
            let query = sql!(from_the_last_before, &team, report.period.start, report.period.end);
            let samples: Vec<(i64, u64)> =
                self.all(query, |row| Ok((row.try_get("measured_at")?, convert(row.try_get("bytes")?)?))).await?;
            let mut until = i64::MAX;
            let mut gib_seconds = 0.0;
            for &(measured_at, bytes) in &samples {
                gib_seconds += report.seconds(&(measured_at..until)) * bytes as f64 / GIB;
                until = measured_at;
            }
            if gib_seconds > 0.0 {
                let entry = report.entry(team, None);
                entry.storage_bytes = samples.first().map_or(0, |(_, bytes)| *bytes);
                entry.storage_gib_seconds = Some(gib_seconds);
            }
        }
        for entry in report.entries.values_mut() {
            entry.storage_gib_seconds.get_or_insert(0.0);
        }
        Ok(())
    }

    /// Forgets some of the usage and the audit log from before `time`. Says whether there was any.
    pub async fn forget_history(&self, time: Timestamp) -> Result<bool> {
        // A team's last sample before then still says what it took afterwards.
        let superseded = "measured_at < $1 AND EXISTS (SELECT 1 FROM storage_samples later
            WHERE later.team = old.team AND later.measured_at > old.measured_at AND later.measured_at < $1)";
        let mut was_any = false;
        for (table, key, condition) in [
            ("spans", "sandbox_id, started_at", "end_at < $1"),
            ("audit", "asked_at, id", "asked_at < $1"),
            ("storage_samples", "team, measured_at", superseded),
        ] {
            let some = format!("SELECT {key} FROM {table} old WHERE {condition} LIMIT {AT_ONCE}");
            if self.finds(sql!(&some, time)).await? {
                let delete = format!("DELETE FROM {table} WHERE ({key}) IN ({some})");
                was_any |= transact!(self, Need::Vital, |change| change.run(sql!(&delete, time)).await?)?.0;
            }
        }
        Ok(was_any)
    }
}

impl Change<'_> {
    /// Keeps usage and reservations in step with a sandbox's row, which changes from `previous` to `next`.
    pub(crate) async fn account_for(&mut self, previous: Option<&Sandbox>, next: &Sandbox) -> Result<()> {
        let was_active = previous.is_some_and(Sandbox::is_active);
        let is_resized = previous.is_some_and(|it| (it.cpus, it.memory_mib) != (next.cpus, next.memory_mib));
        let goes_on = next.is_active() && !is_resized && previous.is_some_and(|it| it.started_at == next.started_at);
        if let Some(previous) = previous.filter(|_| was_active && !goes_on) {
            self.add_span(previous).await?;
        }
        if next.is_active() && (!was_active || is_resized) {
            self.run(sql!("DELETE FROM reservations WHERE sandbox_id = $1", &next.id)).await?;
        }
        Ok(())
    }

    async fn add_span(&mut self, sandbox: &Sandbox) -> Result<()> {
        let insert = "INSERT INTO spans VALUES ($1,
            COALESCE((SELECT MAX(end_at) FROM spans WHERE sandbox_id = $1 AND started_at >= $2), $2), $3, $4, $5, $6, $7)
            ON CONFLICT DO NOTHING";
        let Sandbox { id, started_at, cpus, memory_mib, metadata, .. } = sandbox;
        let (now, metadata) = (Timestamp::now(), encode_metadata(metadata));
        self.run(sql!(insert, id, *started_at, now, &sandbox.team(), *cpus, *memory_mib, &metadata)).await.map(drop)
    }

    /// Ends the spans and the reservations of a node that is lost.
    pub(crate) async fn account_for_loss_of(&mut self, node: &str) -> Result<()> {
        let insert = format!(
            "INSERT INTO spans SELECT id, {UNCOUNTED_SINCE}, $2, {TEAM_OF_SANDBOX}, cpus, memory_mib, metadata
             FROM sandboxes WHERE node = $1 AND state = 'running' ON CONFLICT DO NOTHING"
        );
        self.run(sql!(insert, node, Timestamp::now())).await?;
        self.run(sql!("DELETE FROM reservations WHERE node = $1", node)).await.map(drop)
    }
}
