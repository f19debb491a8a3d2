//! Teams, their keys, and their history.

use aenv_api::{
    history::{AuditEntry, AuditQuery, UsageEntry, UsageQuery},
    key::{CreatedKey, Key, NewKey, WithRights},
    team::{NewTeam, QuotaChanges, TEAM_HEADER, Team, TeamInfo, TemplateChanges, TemplateNames},
};

use crate::{
    Client, Result,
    endpoint::{decode, secret, send},
};

impl Client {
    /// A client whose requests act in this team. Only an administrator's key can name another than its own.
    pub fn in_team(self, team: &Team) -> Result<Self> {
        Ok(Self { endpoint: self.endpoint.with_header(TEAM_HEADER, secret(team.as_str(), "the team")?) })
    }

    pub async fn teams(&self) -> Result<Vec<TeamInfo>> {
        decode(send(self.read(&["teams"])?).await?).await
    }

    pub async fn create_team(&self, request: &NewTeam) -> Result<TeamInfo> {
        decode(self.post(&["teams"], request).await?).await
    }

    pub async fn change_quota(&self, team: &Team, changes: &QuotaChanges) -> Result<TeamInfo> {
        decode(self.patch(&["teams", team.as_str()], changes).await?).await
    }

    pub async fn delete_team(&self, name: &str) -> Result<()> {
        self.delete(&["teams", name]).await
    }

    /// Like [`Self::keys`], with each one's team and role.
    pub async fn keys_with_rights(&self) -> Result<Vec<WithRights<Key>>> {
        decode(send(self.read(&["keys"])?).await?).await
    }

    /// Like [`Self::create_key`], for a key of any team and role.
    pub async fn create_key_with(&self, request: &WithRights<NewKey>) -> Result<WithRights<CreatedKey>> {
        decode(self.post(&["keys"], request).await?).await
    }

    /// Lets every team start a template, or ends that.
    pub async fn publish_template(&self, name: &str, is_public: bool) -> Result<TemplateNames> {
        let mut changes = TemplateChanges::default();
        changes.public = Some(is_public);
        decode(self.patch(&["v2", "templates", name], &changes).await?).await
    }

    pub async fn usage_report(&self, query: &UsageQuery) -> Result<Vec<UsageEntry>> {
        decode(send(self.read(&["usage", "report"])?.query(query)).await?).await
    }

    /// The newest entries that match, and at most `most`.
    pub async fn audit(&self, query: &AuditQuery, most: usize) -> Result<Vec<AuditEntry>> {
        self.pages_up_to(&["audit"], query.clone(), |query| &mut query.next_token, most).await
    }
}
