//! Acting for a team, and what a node does about teams as a whole.

use std::time::Duration;

use aenv_api::team::Team;
use aenv_catalog::{Released, Vault};

use super::parts::Node;
use crate::error::{Error, Result};

const MEASURE_WITHIN: Duration = Duration::from_secs(5);

impl Node {
    /// A handle that makes things for this team, and takes names to be that team's. So does its [catalog](Self::catalog).
    /// Sandboxes are found by their IDs, so ask [`Self::require_own`] first.
    pub fn of(&self, team: &Team) -> Self {
        Self(self.0.clone(), self.1.of(team))
    }

    pub fn team(&self) -> Team {
        self.1.team()
    }

    /// Fails for another team's sandbox just as for one that does not exist.
    pub async fn require_own(&self, id: &str) -> Result<()> {
        // A running sandbox stays in reach while the catalog is away.
        let is_own = match self.0.sandboxes.entrance(id) {
            Some(entrance) => self.1.sees(&entrance.record.team()),
            None => self.1.sandbox(id).await?.is_some(),
        };
        if is_own { Ok(()) } else { Err(Error::no_sandbox(id, None)) }
    }

    /// Fails if the team takes as much of the store as it may.
    pub async fn check_storage(&self) -> Result<()> {
        self.0.base.quotas.check_storage(&self.team()).await
    }

    /// Brings the figures for storage up to date, of the teams that this handle sees. If that takes long, it goes on in the
    /// background.
    pub async fn measure_storage(&self) {
        let (catalog, quotas) = (self.1.clone(), self.0.base.quotas.clone());
        let measuring = self.0.base.background.spawn_until_closing(async move {
            for (team, _) in catalog.quotas().await?.iter().filter(|(team, _)| catalog.sees(team)) {
                quotas.measure(team).await?;
            }
            Result::<()>::Ok(())
        });
        let _ = tokio::time::timeout(MEASURE_WITHIN, measuring).await;
    }

    /// Frees what a change to the catalog has let go of.
    pub fn release(&self, released: Released) {
        self.0.making.templates.release(released);
    }

    /// Fails in a cluster that has no key for secrets.
    pub async fn vault(&self) -> Result<Vault> {
        self.0.base.keyring.vault().await
    }
}
