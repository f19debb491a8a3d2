//! A template with all its builds, and a build's log by time, as E2B's and AgentENV's clients ask for them.

use aenv_api::{
    NEXT_TOKEN_HEADER,
    build::{BuildSummary, Level, LogEntry, Status, TemplateDetail},
    sandbox::ENVD_VERSION,
};
use aenv_catalog::{Catalog, Job, Reference};
use axum::Json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    builds::{self, LOG_PAGE, LONGEST_LOG_PAGE, find_job, no_template},
    call::Own,
    reply::WithHeader,
};
use crate::{
    error::Result,
    extract::{Paging, Path, Query, paging},
};

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateWithBuilds {
    #[serde(flatten)]
    template: TemplateDetail,
    aliases: Vec<String>,
    /// Of the build that the name alone starts, or else of the newest. So are the sizes.
    #[serde(rename = "buildID")]
    build_id: Uuid,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    /// 0 until that build is ready.
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    envd_version: &'static str,
    /// A page of them, newest first.
    builds: Vec<BuildSummary>,
}

pub async fn template(
    catalog: Own<Catalog>,
    Path(name): Path<String>,
    query: Query<Paging>,
) -> Result<WithHeader<Json<TemplateWithBuilds>>> {
    template_named(catalog, query, &name).await
}

pub async fn template_named(
    Own(catalog): Own<Catalog>,
    Query(query): Query<Paging>,
    name: &str,
) -> Result<WithHeader<Json<TemplateWithBuilds>>> {
    let (after, limit) = paging(query.next_token.as_deref(), query.limit)?;
    let Json(template) = builds::detail(Own(catalog.clone()), Path(name.to_owned())).await?;
    let page = catalog.history_page(&template.template_id, |_| true, after, limit).await?;
    let main = match &template.default_build {
        Some(build) => Some(build.clone()),
        None => catalog.history(&template.template_id).await?.into_iter().next().map(Job::summary),
    };
    let main = main.ok_or_else(|| no_template(name))?;
    let made = if main.status == Status::Ready { catalog.build(Reference::Build(main.build_id)).await? } else { None };
    let reply = TemplateWithBuilds {
        aliases: template.names.clone(),
        template,
        build_id: main.build_id,
        cpu_count: main.cpu_count,
        memory_mb: main.memory_mb,
        disk_size_mb: made.map_or(0, |build| build.snapshot.manifest.disk.size >> 20),
        envd_version: ENVD_VERSION,
        builds: page.items.into_iter().map(Job::summary).collect(),
    };
    Ok(WithHeader::new(NEXT_TOKEN_HEADER, page.next, Json(reply)))
}

#[derive(Deserialize, JsonSchema)]
pub struct BuildLogQuery {
    /// The time to start at, in milliseconds since 1970. Entries of that millisecond are included.
    cursor: Option<i64>,
    limit: Option<u32>,
    direction: Option<Direction>,
    /// The least that is included.
    level: Option<Level>,
    /// There is one log, which both name.
    #[expect(dead_code, reason = "either value asks for the same")]
    source: Option<LogSource>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum LogSource {
    Temporary,
    Persistent,
}

#[derive(Serialize, JsonSchema)]
pub struct BuildLog {
    logs: Vec<LogEntry>,
}

pub async fn log(
    Own(catalog): Own<Catalog>,
    Path((name, build)): Path<(String, String)>,
    Query(query): Query<BuildLogQuery>,
) -> Result<Json<BuildLog>> {
    let job = find_job(&catalog, &name, &build).await?;
    // The table knows its entries only by position, and a log's length is bounded.
    let mut logs = catalog.log(job.id, 0, u32::MAX).await?;
    let is_backward = query.direction == Some(Direction::Backward);
    if is_backward {
        logs.reverse();
    }
    logs.retain(|entry| {
        let time = entry.timestamp.as_millisecond();
        let is_reached = query.cursor.is_none_or(|cursor| if is_backward { time <= cursor } else { time >= cursor });
        is_reached && query.level.is_none_or(|least| entry.level >= least)
    });
    logs.truncate(query.limit.unwrap_or(LOG_PAGE).min(LONGEST_LOG_PAGE) as usize);
    Ok(Json(BuildLog { logs }))
}
