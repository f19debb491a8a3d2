//! Teams, and confining a catalog's handle to one of them.

use aenv_api::team::{Quota, QuotaChanges, Team, TeamInfo};
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};
use uuid::Uuid;

use crate::{
    Catalog, Error, Released, Report, Result, Sandbox,
    change::Change,
    query::{Query, first, from_json, parsed, time, to_json},
    reserve::Need,
    schema::HAS_TEAMS,
};

/// The team of a row of `sandboxes`.
pub(crate) const TEAM_OF_SANDBOX: &str =
    "COALESCE((SELECT team FROM sandbox_teams WHERE sandbox_id = sandboxes.id), 'default')";
const NODES_OF_FIRST_RELEASE: &str = r#"FROM nodes WHERE state <> 'gone' AND report LIKE '%"version":"0.1.0"%'"#;
/// How many cached steps, and how many ended sandboxes, one transaction deletes.
const BATCH: i64 = 200;

/// What keeps a team from being deleted, and how to find it.
const POSSESSIONS: [(&str, &str); 8] = [
    (
        "sandboxes",
        "SELECT 1 FROM sandbox_teams t CROSS JOIN sandboxes s WHERE t.team = $1 AND s.id = t.sandbox_id AND s.state <> 'ended'",
    ),
    ("sandboxes", "SELECT 1 FROM reservations WHERE team = $1"),
    ("lists that are being pulled", "SELECT 1 FROM pulls WHERE team = $1 AND ready + failed < total"),
    (
        "templates",
        "SELECT 1 FROM templates t WHERE team = $1 AND (EXISTS (SELECT 1 FROM builds WHERE template_id = t.id)
         OR EXISTS (SELECT 1 FROM jobs WHERE template_id = t.id AND status = 'building'))",
    ),
    ("checkpoints", "SELECT 1 FROM checkpoints WHERE team = $1 AND expires_at IS NULL"),
    ("volumes", "SELECT 1 FROM volumes WHERE team = $1"),
    ("secrets", "SELECT 1 FROM secrets WHERE team = $1"),
    (
        "snapshots",
        "SELECT 1 FROM snapshots s JOIN builds b ON b.snapshot_id = s.id WHERE s.team = $1 AND b.sandbox_id IS NOT NULL",
    ),
];

#[derive(Debug)]
#[non_exhaustive]
pub enum TeamDeletion {
    Deleted(Released),
    NotFound,
    /// It still has things of this kind.
    Has(&'static str),
    /// Its keys go with it, and no other is an administrator's.
    HasLastAdministrator,
}

/// A name as it is stored. No valid name has a colon, so one team's text never spells another team's name.
pub(crate) fn qualified(team: &Team, name: &str) -> String {
    if team.is_default() && !name.contains(':') { name.to_owned() } else { format!("{team}:{name}") }
}

pub(crate) fn unqualified(stored: String) -> String {
    stored.split_once(':').map(|(_, name)| name.to_owned()).unwrap_or(stored)
}

fn read(row: &AnyRow) -> Result<TeamInfo> {
    let mut info = TeamInfo::default();
    info.name = parsed(row, "name")?;
    info.team_id = info.name.clone();
    info.quota = from_json(row, "quota")?;
    info.created_at = time(row, "created_at")?;
    Ok(info)
}

impl Catalog {
    /// A handle that finds only what is this team's, and makes things for it.
    ///
    /// A handle without a team finds everything by its ID, and takes names to be the default team's.
    pub fn of(&self, team: &Team) -> Self {
        Self(self.0.clone(), Some(team.clone()))
    }

    /// A handle without a team.
    pub fn of_all(&self) -> Self {
        Self(self.0.clone(), None)
    }

    /// Whose names this handle takes, and for whom it makes things.
    pub fn team(&self) -> Team {
        self.1.clone().unwrap_or_default()
    }

    /// Whether this handle finds what is that team's.
    pub fn sees(&self, team: &Team) -> bool {
        self.1.as_ref().is_none_or(|own| own == team)
    }

    pub(crate) fn qualified(&self, name: &str) -> String {
        qualified(&self.team(), name)
    }

    /// Appends a condition, whose `?` stands for the team, if this handle has one.
    ///
    /// SQLite takes an index of teams for a selective one. Where another is better, write `team || '' = ?`.
    pub(crate) fn confine(&self, query: &mut Query, condition: &'static str) {
        if let Some(team) = &self.1 {
            query.push(condition, [team.into()]);
        }
    }

    /// Like [`Self::confine`], for a query of the table `sandboxes`.
    pub(crate) fn confine_sandboxes(&self, query: &mut Query) {
        if let Some(team) = &self.1 {
            query.push("AND", []).push(TEAM_OF_SANDBOX, []).push("= ?", [team.into()]);
        }
    }

    /// The teams that this handle sees, with what they use now.
    pub async fn teams(&self) -> Result<Vec<TeamInfo>> {
        let mut query = sql!("SELECT * FROM teams");
        self.confine(&mut query, "WHERE name = ?");
        query.push("ORDER BY name", []);
        let mut teams = self.all(query, read).await?;
        for info in &mut teams {
            let taken = self.of(&info.name).taken().await?;
            (info.sandboxes, info.cpus, info.memory_mb) = (taken.sandboxes, taken.cpus, taken.memory_mib);
            info.storage_bytes = self.of(&info.name).measured_storage().await?;
        }
        Ok(teams)
    }

    /// Every team's quota.
    pub async fn quotas(&self) -> Result<Vec<(Team, Quota)>> {
        self.all(sql!("SELECT * FROM teams"), |row| Ok((parsed(row, "name")?, from_json(row, "quota")?))).await
    }

    /// None if this handle's team does not exist.
    pub async fn quota(&self) -> Result<Option<Quota>> {
        self.one(sql!("SELECT quota FROM teams WHERE name = $1", &self.team()), |row| from_json(row, "quota")).await
    }

    /// False if it exists.
    pub async fn put_team(&self, team: &Team, quota: &Quota) -> Result<bool> {
        Ok(transact!(self, |change| change.run(insert_team(team, quota)?).await?)?.0)
    }

    /// Says whether there is such a team.
    pub async fn change_quota(&self, team: &Team, changes: &QuotaChanges) -> Result<bool> {
        let (is_found, _) = transact!(self, |change| {
            match change.quota(team).await? {
                Some(quota) => {
                    let quota = to_json(&changes.applied_to(quota))?;
                    change.run(sql!("UPDATE teams SET quota = $2 WHERE name = $1", team, &quota)).await?
                }
                None => false,
            }
        })?;
        Ok(is_found)
    }

    /// Deletes a team that has nothing left, with its keys, its caches and its ended sandboxes. Its history stays.
    pub async fn delete_team(&self, team: &Team) -> Result<TeamDeletion> {
        if let Some(obstacle) = transact!(self, Need::Vital, |change| change.obstacle_to_deleting(team).await?)?.0 {
            return Ok(obstacle);
        }
        let mut all = Released::default();
        loop {
            let (outcome, released) = transact!(self, Need::Vital, |change| change.delete_team(team).await?)?;
            all.builds.extend(released.builds);
            all.blobs.extend(released.blobs);
            match outcome {
                Some(TeamDeletion::Deleted(_)) => return Ok(TeamDeletion::Deleted(all)),
                Some(obstacle) => return Ok(obstacle),
                None => {}
            }
        }
    }

    /// Keeps the first release from starting on this catalog, since it would drop teams, volumes and header rules unnoticed.
    /// If one of its nodes still runs, this returns that node's name instead.
    pub async fn close_to_first_release(&self) -> Result<Option<String>> {
        if self.is_closed_to_first_release().await? {
            return Ok(None);
        }
        self.change(bar_first_release).await?;
        if self.is_closed_to_first_release().await? {
            return Ok(None);
        }
        let old =
            self.one(sql!(format!("SELECT report {NODES_OF_FIRST_RELEASE} LIMIT 1")), |row| from_json(row, "report"));
        Ok(Some(old.await?.map(|report: Report| report.info.name).unwrap_or_default()))
    }

    pub(crate) async fn is_closed_to_first_release(&self) -> Result<bool> {
        self.finds(sql!("SELECT 1 FROM migrations WHERE version >= $1", HAS_TEAMS as i64)).await
    }

    /// Whose image a layer that is read from a registry was found in.
    pub async fn team_of_layer(&self, blob: Uuid) -> Result<Team> {
        let input: Option<String> =
            self.one(sql!("SELECT input FROM conversions WHERE blob_id = $1", blob), first).await?;
        Ok(input.as_deref().map(Team::of_cache_key).unwrap_or_default())
    }
}

/// Does nothing while one of its nodes runs.
pub(crate) fn bar_first_release() -> Query {
    let insert = format!(
        "INSERT INTO migrations SELECT $1 WHERE NOT EXISTS (SELECT 1 {NODES_OF_FIRST_RELEASE}) ON CONFLICT DO NOTHING"
    );
    sql!(insert, HAS_TEAMS as i64)
}

pub(crate) fn insert_team(team: &Team, quota: &Quota) -> Result<Query> {
    Ok(sql!("INSERT INTO teams VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", team, &to_json(quota)?, Timestamp::now()))
}

impl Change<'_> {
    pub(crate) async fn quota(&mut self, team: &Team) -> Result<Option<Quota>> {
        self.one(sql!("SELECT quota FROM teams WHERE name = $1", team), |row| from_json(row, "quota")).await
    }

    /// Keeps work that was under way from leaving something to a team that has just been deleted.
    pub(crate) async fn require_team(&mut self, team: &Team) -> Result<()> {
        if team.is_default() || self.quota(team).await?.is_some() {
            return Ok(());
        }
        Err(Error::misconfigured(format!("team {team} has just been deleted")))
    }

    /// Keeps `sandbox_teams` in step with a sandbox's row, which changes from `previous` to `next`.
    pub(crate) async fn note_team(&mut self, previous: Option<&Sandbox>, next: &Sandbox) -> Result<()> {
        let team = next.team();
        if team.is_default() || previous.is_some_and(|previous| previous.is_active() == next.is_active()) {
            return Ok(());
        }
        self.require_team(&team).await?;
        let upsert =
            "INSERT INTO sandbox_teams VALUES ($1, $2, $3) ON CONFLICT (sandbox_id) DO UPDATE SET is_active = $3";
        self.run(sql!(upsert, &next.id, &team, next.is_active())).await.map(drop)
    }

    async fn obstacle_to_deleting(&mut self, team: &Team) -> Result<Option<TeamDeletion>> {
        if self.quota(team).await?.is_none() {
            return Ok(Some(TeamDeletion::NotFound));
        }
        for (kind, query) in POSSESSIONS {
            if self.finds(sql!(format!("{query} LIMIT 1"), team)).await? {
                return Ok(Some(TeamDeletion::Has(kind)));
            }
        }
        let others = "SELECT 1 FROM api_keys WHERE team <> $1 AND role = 'admin' AND is_revoked = 0 LIMIT 1";
        Ok((!self.finds(sql!(others, team)).await?).then_some(TeamDeletion::HasLastAdministrator))
    }

    /// None means that it has done one batch of the work.
    async fn delete_team(&mut self, team: &Team) -> Result<Option<TeamDeletion>> {
        let steps = format!(
            "snapshot_id IN (SELECT s.id FROM snapshots s JOIN cached_steps c ON c.snapshot_id = s.id
             WHERE s.team = $1 LIMIT {BATCH})"
        );
        self.delete_builds(&steps, team.into()).await?;
        let ended = "DELETE FROM sandboxes WHERE id IN (SELECT s.id FROM sandbox_teams t CROSS JOIN sandboxes s
            WHERE t.team = $1 AND s.id = t.sandbox_id AND s.state = 'ended' LIMIT $2) RETURNING snapshot_id, id";
        let ended: Vec<(Option<Uuid>, String)> =
            self.all(sql!(ended, team, BATCH), |row| Ok((first(row).ok(), row.try_get("id")?))).await?;
        for snapshot in ended.iter().filter_map(|(snapshot, _)| *snapshot) {
            self.collect(snapshot).await?;
        }
        self.forget_sandboxes(&Vec::from_iter(ended.iter().map(|(_, id)| id.as_str()))).await?;
        if !ended.is_empty() || !self.released.builds.is_empty() {
            return Ok(None);
        }

        if let Some(obstacle) = self.obstacle_to_deleting(team).await? {
            return Ok(Some(obstacle));
        }
        // These builds failed or never started, so no list shows their templates.
        self.delete_jobs("template_id IN (SELECT id FROM templates WHERE team = $1)", team.into()).await?;
        self.run(sql!("DELETE FROM pulls WHERE team = $1", team)).await?;
        self.run(sql!("UPDATE api_keys SET is_revoked = 1 WHERE team = $1", team)).await?;
        self.note_storage(team, 0).await?;
        self.run(sql!("DELETE FROM teams WHERE name = $1", team)).await?;
        Ok(Some(TeamDeletion::Deleted(Released::default())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_of_one_team_spells_a_name_of_another() {
        let [default, other] = ["default", "other"].map(|name| name.parse::<Team>().unwrap());
        assert_eq!(qualified(&default, "base"), "base");
        assert_ne!(qualified(&default, &qualified(&other, "base")), qualified(&other, "base"));
        assert_eq!(unqualified(qualified(&other, "a/b")), "a/b");
    }
}
