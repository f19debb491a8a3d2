//! What an overview such as the console needs of the catalog: counts, sandboxes in any state, and failed builds.
//!
//! An administrator sees the sandboxes of all teams, unless the request names one.

use std::{collections::BTreeMap, time::Duration};

use aenv_api::{
    observation::Ending,
    sandbox::{OnTimeout, State as LiveState},
    team::{Role, Team},
};
use aenv_catalog::{Catalog, Sandbox as Record, SandboxFilter};
use axum::{Json, extract::State};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, Own},
    reply::Page,
};
use crate::{
    auth::Caller,
    error::{Error, Result},
    extract::{Query, SandboxId, metadata_filter, paging},
};

const HOUR: Duration = Duration::from_secs(3600);
const MOST_FAILED_BUILDS: u32 = 100;

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    /// That of the request's key.
    role: Option<Role>,
    /// The team that the request acts in.
    team: Option<Team>,
    running: u64,
    paused: u64,
    /// By the code of the cause.
    ended_in_last_hour: BTreeMap<String, u64>,
}

pub async fn counts(State(catalog): State<Catalog>, call: Call) -> Result<Json<Overview>> {
    let counts = call.overview(catalog).count_by_state(Timestamp::now() - HOUR).await?;
    Ok(Json(Overview {
        role: if let Caller::Key { role, .. } = call.caller { Some(role) } else { None },
        team: call.caller.team().cloned(),
        running: counts.running,
        paused: counts.paused,
        ended_in_last_hour: counts.ended,
    }))
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum SummaryState {
    Running,
    Paused,
    Ended,
}

/// A sandbox in any state. It has no tokens.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxSummary {
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    team: Team,
    state: SummaryState,
    #[serde(rename = "templateID")]
    template_id: String,
    alias: Option<String>,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    metadata: BTreeMap<String, String>,
    #[schemars(with = "String")]
    started_at: Timestamp,
    /// Its deadline while it runs, and afterwards when it stopped.
    #[schemars(with = "String")]
    end_at: Timestamp,
    /// Until its deadline: from now if it runs, and otherwise from when it stopped. Null if that was not recorded.
    seconds_left: Option<u64>,
    on_timeout: OnTimeout,
    /// When a paused sandbox will be deleted.
    #[schemars(with = "Option<String>")]
    expires_at: Option<Timestamp>,
    #[serde(rename = "nodeID")]
    node_id: Option<String>,
    /// The sandbox that it was forked from.
    #[serde(rename = "parentID")]
    parent_id: Option<String>,
    /// The ID of the snapshot of another sandbox that it was started from.
    started_from: Option<String>,
    /// The ID of the snapshot that it was last rolled back to.
    rolled_back_to: Option<String>,
    /// Why it ended, as in `GET /sandboxes-ended`.
    code: Option<&'static str>,
    cause: Option<String>,
    can_be_restored: bool,
}

fn summarize(record: Record) -> SandboxSummary {
    let annotations = record.annotations();
    let (state, code, cause) = match &record.state {
        aenv_catalog::State::Ended { ending, cause, .. } => {
            (SummaryState::Ended, Some(ending.code()), Some(cause.clone()))
        }
        _ if record.is_paused() => (SummaryState::Paused, None, None),
        _ => (SummaryState::Running, None, None),
    };
    SandboxSummary {
        team: record.team(),
        seconds_left: record.time_left(Timestamp::now()).map(|left| left.as_secs()),
        expires_at: record.expires_at(),
        can_be_restored: state == SummaryState::Ended && record.state.snapshot().is_some(),
        on_timeout: if record.on_timeout == aenv_catalog::OnTimeout::Kill { OnTimeout::Kill } else { OnTimeout::Pause },
        sandbox_id: record.id,
        state,
        template_id: record.template_id,
        alias: record.alias,
        cpu_count: record.cpus,
        memory_mb: record.memory_mib,
        metadata: record.metadata,
        started_at: record.started_at,
        end_at: record.end_at,
        node_id: record.node,
        parent_id: record.options.parent,
        started_from: annotations.started_from.map(|id| id.to_string()),
        rolled_back_to: annotations.rolled_back_to.map(|id| id.to_string()),
        code,
        cause,
    }
}

pub async fn summary(
    State(catalog): State<Catalog>,
    call: Call,
    SandboxId(id): SandboxId,
) -> Result<Json<SandboxSummary>> {
    let record = call.overview(catalog).sandbox(&id).await?;
    Ok(Json(summarize(record.ok_or_else(|| aenv_node::Error::no_sandbox(&id, None))?)))
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SummaryQuery {
    /// Running and paused sandboxes, if it is absent.
    state: Option<SummaryState>,
    /// Only IDs that start with this.
    prefix: Option<String>,
    /// A template's ID or name.
    template: Option<String>,
    /// As in the list of sandboxes.
    metadata: Option<String>,
    /// With `state=ended`, only those that ended with this code.
    code: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

pub async fn summaries(
    State(catalog): State<Catalog>,
    call: Call,
    Query(query): Query<SummaryQuery>,
) -> Result<Page<SandboxSummary>> {
    let catalog = call.overview(catalog);
    let (after, limit) = paging(query.next_token.as_deref(), query.limit)?;
    let filter = SandboxFilter {
        id_prefix: query.prefix,
        template: query.template,
        metadata: metadata_filter(query.metadata.as_deref()),
        state: match query.state {
            Some(SummaryState::Running) => Some(LiveState::Running),
            Some(SummaryState::Paused) => Some(LiveState::Paused),
            Some(SummaryState::Ended) | None => None,
        },
        ..SandboxFilter::default()
    };
    let ending = query.code.as_deref().map(read_code).transpose()?;
    let found = match (query.state, ending) {
        (Some(SummaryState::Ended), _) => catalog.ended_matching(&filter, ending, after, limit).await?,
        (_, None) => catalog.sandboxes(&filter, after, limit).await?,
        (_, Some(_)) => return Err(Error::invalid("only an ended sandbox has a code; add `state=ended`")),
    };
    Ok(Page(found.items.into_iter().map(summarize).collect(), found.next))
}

fn read_code(code: &str) -> Result<Ending> {
    let unknown = || Error::invalid(format!("'{code}' is not the code of an end; use one such as sandbox_timeout"));
    Ending::from_code(code).ok_or_else(unknown)
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailedBuild {
    /// Its template's.
    name: String,
    #[serde(rename = "buildID")]
    build_id: String,
    #[schemars(with = "String")]
    finished_at: Timestamp,
    reason: Option<String>,
}

pub async fn failed_builds(Own(catalog): Own<Catalog>) -> Result<Json<Vec<FailedBuild>>> {
    let describe = |(name, job): (String, aenv_catalog::Job)| FailedBuild {
        name,
        build_id: job.id.to_string(),
        finished_at: job.updated_at,
        reason: job.reason.map(|reason| reason.message),
    };
    Ok(Json(catalog.failed_jobs(MOST_FAILED_BUILDS).await?.into_iter().map(describe).collect()))
}
