//! The routes of teams, their usage and their audit log.

use std::{sync::Arc, time::Duration};

use aenv_api::{
    history::{AuditEntry, AuditQuery, UsageEntry, UsageQuery},
    team::{NewTeam, QuotaChanges, Role, Team, TeamInfo},
};
use aenv_catalog::{Catalog, TeamDeletion};
use aenv_node::{Node, require_rollout};
use axum::{Json, extract::State, response::NoContent};
use http::StatusCode;
use jiff::Timestamp;

use super::{
    call::Call,
    reply::{Created, Page},
};
use crate::{
    auth::no_team,
    error::{Error, Result},
    extract::{Body, Path, Query, paging},
    shared::Shared,
};

const USUAL_PERIOD: Duration = Duration::from_secs(30 * 24 * 3600);

fn conflict(message: String) -> Error {
    Error::new(StatusCode::CONFLICT, message)
}

fn parse(name: &str) -> Result<Team> {
    name.parse().map_err(|_| no_team(name))
}

async fn describe(catalog: &Catalog, call: &Call) -> Result<Vec<TeamInfo>> {
    let mut teams = catalog.teams().await?;
    for info in &mut teams {
        info.is_default = call.caller.team() == Some(&info.name);
    }
    Ok(teams)
}

async fn describe_one(catalog: &Catalog, call: &Call, team: &Team) -> Result<TeamInfo> {
    describe(&catalog.of(team), call).await?.pop().ok_or_else(|| no_team(team.as_str()))
}

pub async fn list(State(catalog): State<Catalog>, call: Call) -> Result<Json<Vec<TeamInfo>>> {
    describe(&call.overview(catalog), &call).await.map(Json)
}

pub async fn create(
    State(catalog): State<Catalog>,
    call: Call,
    Body(NewTeam { name, quota, .. }): Body<NewTeam>,
) -> Result<Created<TeamInfo>> {
    call.note_subject(name.as_str());
    require_rollout(&catalog).await?;
    if !catalog.put_team(&name, &quota).await? {
        return Err(conflict(format!("team {name} exists; choose another name, or use `aenv team update {name}`")));
    }
    describe_one(&catalog, &call, &name).await.map(Created)
}

pub async fn update(
    State(node): State<Node>,
    call: Call,
    Path(name): Path<String>,
    Body(changes): Body<QuotaChanges>,
) -> Result<Json<TeamInfo>> {
    let team = parse(&name)?;
    require_rollout(node.catalog()).await?;
    if !node.catalog().change_quota(&team, &changes).await? {
        return Err(no_team(&name));
    }
    node.of(&team).measure_storage().await;
    describe_one(node.catalog(), &call, &team).await.map(Json)
}

pub async fn delete(
    State(node): State<Node>,
    State(shared): State<Arc<Shared>>,
    Path(name): Path<String>,
) -> Result<NoContent> {
    let team = parse(&name)?;
    if team.is_default() {
        return Err(Error::invalid("the default team cannot be deleted; to close it, give it `--max-sandboxes 0`"));
    }
    // A client that hangs up must not leave the team's keys working here.
    let whole = tokio::spawn(async move {
        match node.catalog().delete_team(&team).await? {
            TeamDeletion::Deleted(released) => node.release(released),
            TeamDeletion::Has(kind) => {
                return Err(conflict(format!(
                    "team {team} still has {kind}; delete them first, for which an administrator can set AENV_TEAM={team}"
                )));
            }
            TeamDeletion::HasLastAdministrator => {
                return Err(conflict(format!(
                    "team {team} has the only administrators' keys; run `aenv key create --team default --role admin` first"
                )));
            }
            _ => return Err(no_team(&name)),
        }
        shared.keys.reload().await?;
        Ok(NoContent)
    });
    whole.await?
}

pub async fn usage(
    State(node): State<Node>,
    call: Call,
    Query(query): Query<UsageQuery>,
) -> Result<Json<Vec<UsageEntry>>> {
    let node = call.overview(node);
    node.measure_storage().await;
    let until = query.until.unwrap_or_else(Timestamp::now);
    let since = query.since.unwrap_or(until.checked_sub(USUAL_PERIOD).unwrap_or(Timestamp::MIN));
    if since > until {
        return Err(Error::invalid("the period ends before it begins; give a `since` that is earlier than `until`"));
    }
    Ok(Json(node.catalog().usage(since..until, query.by.as_deref()).await?))
}

pub async fn audit(
    State(shared): State<Arc<Shared>>,
    call: Call,
    Query(query): Query<AuditQuery>,
) -> Result<Page<AuditEntry>> {
    let (after, limit) = paging(query.next_token.as_deref(), query.limit)?;
    shared.audit.flush().await;
    let found =
        call.overview(shared.catalog.clone()).audit(&query, call.caller.is_at_least(Role::Admin), after, limit).await?;
    Ok(Page(found.items, found.next))
}
