//! A sandbox's metrics and log, and the node's use of its host.

use std::collections::BTreeSet;

use aenv_api::{
    node::NodeUsage,
    observation::{Level, LogEntry, Metric},
};
use aenv_node::Node;
use axum::{Json, extract::State};
use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{
    error::{Error, Result},
    extract::{Name, Query, sandbox_id},
};

const MOST_SANDBOXES: usize = 100;

pub async fn usage(State(node): State<Node>) -> Result<Json<NodeUsage>> {
    Ok(Json(node.usage().await?))
}

/// In Unix seconds, both included.
#[derive(Deserialize)]
pub struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn metrics(
    State(node): State<Node>,
    Name(id): Name,
    Query(period): Query<Period>,
) -> Result<Json<Vec<Metric>>> {
    let period = period.start.unwrap_or(i64::MIN)..=period.end.unwrap_or(i64::MAX);
    let mut samples = node.metrics(&id).await?;
    samples.retain(|sample| period.contains(&sample.timestamp_unix));
    Ok(Json(samples))
}

#[derive(Deserialize)]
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
pub async fn latest_metrics(State(node): State<Node>, Query(query): Query<Several>) -> Result<Json<Value>> {
    let ids = query.ids()?;
    let series = join_all(ids.iter().map(|id| node.metrics(id))).await;
    let latest = ids.iter().zip(series).filter_map(|(id, series)| Some((id.to_string(), json!(series.ok()?.last()?))));
    Ok(Json(json!({"sandboxes": latest.collect::<Map<_, _>>()})))
}

#[derive(Deserialize)]
pub struct LogQuery {
    /// Where to begin, in Unix milliseconds.
    #[serde(alias = "start")]
    cursor: Option<i64>,
    limit: Option<usize>,
    direction: Option<Direction>,
    /// The lowest that is wanted.
    level: Option<Level>,
    search: Option<String>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

async fn entries(node: &Node, id: &str, query: LogQuery) -> Result<Vec<LogEntry>> {
    let (mut entries, backward) = (node.log(id).await?, query.direction == Some(Direction::Backward));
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

pub async fn log(State(node): State<Node>, Name(id): Name, Query(query): Query<LogQuery>) -> Result<Json<Value>> {
    Ok(Json(json!({"logs": entries(&node, &id, query).await?})))
}

/// The first generation's reply, which has each entry in two forms.
pub async fn log_with_lines(
    State(node): State<Node>,
    Name(id): Name,
    Query(query): Query<LogQuery>,
) -> Result<Json<Value>> {
    let entries = entries(&node, &id, query).await?;
    let lines: Vec<_> =
        entries.iter().map(|entry| json!({"timestamp": entry.timestamp, "line": entry.message})).collect();
    Ok(Json(json!({"logs": lines, "logEntries": entries})))
}
