//! Teams, and confining a catalog's handle to one of them.

use aenv_api::team::{Quota, QuotaChanges, Team, TeamInfo};
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};

use crate::{
    Catalog, Released, Result, Standing,
    change::Change,
    query::{Query, first, from_json, parsed, time, to_json},
    reserve::Need,
    schema::HAS_TEAMS,
};

const FIRST_RELEASE: &str = "0.1.0";
/// How many cached steps one transaction deletes.
const BATCH: i64 = 200;

/// What keeps a team from being deleted, and how to find it.
const POSSESSIONS: [(&str, &str); 7] = [
    ("sandboxes", "SELECT 1 FROM sandboxes WHERE team = $1 AND state <> 'ended'"),
    ("sandboxes", "SELECT 1 FROM reservations WHERE team = $1"),
    ("templates", "SELECT 1 FROM templates WHERE team = $1"),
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
    pub(crate) fn confine(&self, query: &mut Query, condition: &'static str) {
        if let Some(team) = &self.1 {
            query.push(condition, [team.into()]);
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
        if self.finds(sql!("SELECT 1 FROM migrations WHERE version >= $1", HAS_TEAMS as i64)).await? {
            return Ok(None);
        }
        let mut members = self.members().await?.into_iter();
        let old = members.find(|it| it.standing != Standing::Gone && it.report.info.version == FIRST_RELEASE);
        if old.is_none() {
            self.change(bar_first_release).await?;
        }
        Ok(old.map(|member| member.report.info.name))
    }
}

pub(crate) fn bar_first_release() -> Query {
    sql!("INSERT INTO migrations VALUES ($1) ON CONFLICT DO NOTHING", HAS_TEAMS as i64)
}

pub(crate) fn insert_team(team: &Team, quota: &Quota) -> Result<Query> {
    Ok(sql!("INSERT INTO teams VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", team, &to_json(quota)?, Timestamp::now()))
}

impl Change<'_> {
    pub(crate) async fn quota(&mut self, team: &Team) -> Result<Option<Quota>> {
        self.one(sql!("SELECT quota FROM teams WHERE name = $1", team), |row| from_json(row, "quota")).await
    }

    /// None means that it has done one batch of the work.
    async fn delete_team(&mut self, team: &Team) -> Result<Option<TeamDeletion>> {
        if self.quota(team).await?.is_none() {
            return Ok(Some(TeamDeletion::NotFound));
        }
        for (kind, query) in POSSESSIONS {
            if self.finds(sql!(format!("{query} LIMIT 1"), team)).await? {
                return Ok(Some(TeamDeletion::Has(kind)));
            }
        }
        let others = "SELECT 1 FROM api_keys WHERE team <> $1 AND role = 'admin' AND is_revoked = 0 LIMIT 1";
        if !self.finds(sql!(others, team)).await? {
            return Ok(Some(TeamDeletion::HasLastAdministrator));
        }

        let steps = format!(
            "snapshot_id IN (SELECT s.id FROM snapshots s JOIN cached_steps c ON c.snapshot_id = s.id
             WHERE s.team = $1 LIMIT {BATCH})"
        );
        self.delete_builds(&steps, team.into()).await?;
        let ended = sql!("SELECT id FROM sandboxes WHERE team = $1 LIMIT $2", team, BATCH);
        let ended: Vec<String> = self.all(ended, first).await?;
        for id in &ended {
            let delete = sql!("DELETE FROM sandboxes WHERE id = $1 RETURNING snapshot_id", id);
            let last = self.one(delete, |row| Ok(row.try_get::<Option<String>, _>(0)?)).await?.flatten();
            if let Some(snapshot) = last.and_then(|id| id.parse().ok()) {
                self.collect(snapshot).await?;
            }
            self.run(sql!("DELETE FROM activity WHERE sandbox_id = $1", id)).await?;
            self.run(sql!("DELETE FROM volume_mounts WHERE sandbox_id = $1", id)).await?;
        }
        if !ended.is_empty() || !self.released.builds.is_empty() {
            return Ok(None);
        }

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
