//! Sandboxes' metrics, logs and records, and why they ended.

use std::collections::{BTreeMap, BTreeSet};

use aenv_api::{
    activity::Activity,
    observation::{EndedSandbox, Level, LogEntry, Metric},
};
use aenv_catalog::{Catalog, Sandbox as Record};
use aenv_node::Node;
use axum::Json;
use futures::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{call::Own, reply::Page};
use crate::{
    error::{Error, Result},
    extract::{Query, SandboxId, metadata_filter, paging, sandbox_id},
};

const MOST_SANDBOXES: usize = 100;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EndedQuery {
    /// As in the list of sandboxes.
    metadata: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

pub async fn ended(Own(catalog): Own<Catalog>, Query(query): Query<EndedQuery>) -> Result<Page<EndedSandbox>> {
    let (after, limit) = paging(query.next_token.as_deref(), query.limit)?;
    let describe = |Record { id, state, template_id, alias, started_at, end_at, metadata, .. }| {
        let aenv_catalog::State::Ended { ending, cause, last } = state else { return None };
        Some(EndedSandbox {
            sandbox_id: id,
            template: alias.unwrap_or(template_id),
            started_at,
            end_at,
            metadata,
            code: ending.code().to_owned(),
            cause,
            can_be_restored: last.is_some(),
        })
    };
    let found = catalog.ended_with(&metadata_filter(query.metadata.as_deref()), after, limit).await?;
    Ok(Page(found.items.into_iter().filter_map(describe).collect(), found.next))
}

pub async fn record(Own(node): Own<Node>, SandboxId(id): SandboxId) -> Result<Json<Activity>> {
    Ok(Json(node.activity(&id).await?))
}

/// In Unix seconds, both included.
#[derive(Deserialize, JsonSchema)]
pub struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn metrics(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    Query(period): Query<Period>,
) -> Result<Json<Vec<Metric>>> {
    let period = period.start.unwrap_or(i64::MIN)..=period.end.unwrap_or(i64::MAX);
    let mut samples = node.metrics(&id).await?;
    samples.retain(|sample| period.contains(&sample.timestamp_unix));
    Ok(Json(samples))
}

#[derive(Deserialize, JsonSchema)]
pub struct Several {
    /// Joined by commas.
    sandbox_ids: String,
}

impl Several {
    pub fn ids(&self) -> Result<BTreeSet<&str>> {
        let ids: BTreeSet<&str> = self.sandbox_ids.split(',').map(sandbox_id).collect();
        match ids.len() {
            ..=MOST_SANDBOXES => Ok(ids),
            count => Err(Error::invalid(format!("sandbox_ids names {count} sandboxes; name at most {MOST_SANDBOXES}"))),
        }
    }
}

/// The latest sample of each named sandbox that runs.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LatestMetrics {
    pub sandboxes: BTreeMap<String, Metric>,
}

pub async fn latest_metrics(Own(node): Own<Node>, Query(query): Query<Several>) -> Result<Json<LatestMetrics>> {
    let ids = query.ids()?;
    let series = join_all(ids.iter().map(|id| own_metrics(&node, id))).await;
    let latest = ids.iter().zip(series).filter_map(|(id, series)| Some((id.to_string(), series.ok()?.pop()?)));
    Ok(Json(LatestMetrics { sandboxes: latest.collect() }))
}

async fn own_metrics(node: &Node, id: &str) -> aenv_node::Result<Vec<Metric>> {
    node.require_own(id).await?;
    node.metrics(id).await
}

#[derive(Deserialize, JsonSchema)]
pub struct LogQuery {
    /// Where to begin, in Unix milliseconds.
    #[serde(alias = "start")]
    cursor: Option<i64>,
    limit: Option<usize>,
    direction: Option<Direction>,
    /// The lowest that is wanted.
    level: Option<Level>,
    search: Option<String>,
    /// Only the entries of this service.
    service: Option<String>,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

async fn entries(node: &Node, id: &str, query: LogQuery) -> Result<Vec<LogEntry>> {
    let mut entries = node.log(id).await?;
    if let Some(name) = query.service.as_ref().filter(|name| !name.is_empty()) {
        node.service(id, name).await?;
        // As with `docker logs`, the commands that clients ran in it are no part of a service's log.
        let is_command = |entry: &LogEntry| entry.fields.get("source").is_some_and(|source| source == "command");
        entries.retain(|entry| entry.fields.get("service") == Some(name) && !is_command(entry));
    }
    let backward = query.direction == Some(Direction::Backward);
    entries.retain(|entry| {
        let time = entry.timestamp.as_millisecond();
        query.cursor.is_none_or(|cursor| if backward { time <= cursor } else { time >= cursor })
            && query.level.is_none_or(|level| entry.level >= level)
            && query.search.as_ref().is_none_or(|text| entry.message.contains(text))
    });
    if backward {
        entries.reverse();
    }
    entries.truncate(query.limit.unwrap_or(1000));
    Ok(entries)
}

#[derive(Serialize, JsonSchema)]
pub struct Log {
    logs: Vec<LogEntry>,
}

pub async fn log(Own(node): Own<Node>, SandboxId(id): SandboxId, Query(query): Query<LogQuery>) -> Result<Json<Log>> {
    Ok(Json(Log { logs: entries(&node, &id, query).await? }))
}

/// The first generation's reply, which has each entry in two forms.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LogWithLines {
    logs: Vec<LogLine>,
    log_entries: Vec<LogEntry>,
}

#[derive(Serialize, JsonSchema)]
struct LogLine {
    timestamp: String,
    /// The text of a JSON object with `level`, `message` and `logger`, which E2B's CLI parses.
    line: String,
}

impl LogLine {
    fn of(entry: &LogEntry) -> Self {
        // The CLI hides fields called `source` and `service`, and filters by the beginning of `logger`.
        let origin =
            Vec::from_iter(["source", "service"].into_iter().filter_map(|name| entry.fields.get(name).cloned()));
        let line = json!({"level": entry.level, "message": entry.message, "logger": origin.join(".")});
        Self { timestamp: entry.timestamp.to_string(), line: line.to_string() }
    }
}

pub async fn log_with_lines(
    Own(node): Own<Node>,
    SandboxId(id): SandboxId,
    Query(query): Query<LogQuery>,
) -> Result<Json<LogWithLines>> {
    let log_entries = entries(&node, &id, query).await?;
    Ok(Json(LogWithLines { logs: log_entries.iter().map(LogLine::of).collect(), log_entries }))
}
