//! How many sandboxes there are in each state.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sqlx::Row;

use crate::{
    Catalog, Result,
    query::{Query, convert},
};

#[derive(Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SandboxCounts {
    pub running: u64,
    pub paused: u64,
    /// By the code of the cause.
    pub ended: BTreeMap<String, u64>,
}

impl Catalog {
    pub async fn count_by_state(&self, ended_since: Timestamp) -> Result<SandboxCounts> {
        // With a query of their own, the paused ones are counted in the index, and their rows are not read.
        let live = sql!("SELECT state, COUNT(*) FROM sandboxes WHERE state IN ('running', 'moving', 'paused')");
        let mut live = self.count_groups(live, "GROUP BY state").await?;
        let ended = "SELECT COALESCE(ending, ''), COUNT(*) FROM sandboxes WHERE state = 'ended' AND end_at >= $1";
        let ended = self.count_groups(sql!(ended, ended_since), "GROUP BY ending").await?;
        let paused = live.remove("paused").unwrap_or_default();
        Ok(SandboxCounts { running: live.values().sum(), paused, ended })
    }

    async fn count_groups(&self, mut query: Query, grouping: &'static str) -> Result<BTreeMap<String, u64>> {
        self.confine_sandboxes(&mut query);
        query.push(grouping, []);
        let groups = self.all(query, |row| Ok((row.try_get(0)?, convert(row.try_get(1)?)?))).await?;
        Ok(groups.into_iter().collect())
    }
}
