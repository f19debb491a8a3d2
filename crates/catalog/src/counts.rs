//! How many sandboxes there are in each state.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sqlx::Row;

use crate::{Catalog, Result, query::convert};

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
        let mut query = sql!(
            "SELECT state, ending, COUNT(*) FROM sandboxes
             WHERE (state IN ('running', 'moving', 'paused') OR (state = 'ended' AND end_at >= $1))",
            ended_since
        );
        self.confine_sandboxes(&mut query);
        query.push("GROUP BY state, ending", []);
        let groups: Vec<(String, Option<String>, u64)> =
            self.all(query, |row| Ok((row.try_get(0)?, row.try_get(1)?, convert(row.try_get(2)?)?))).await?;
        let mut counts = SandboxCounts::default();
        for (state, ending, count) in groups {
            match state.as_str() {
                "ended" => *counts.ended.entry(ending.unwrap_or_default()).or_default() += count,
                "paused" => counts.paused += count,
                _ => counts.running += count,
            }
        }
        Ok(counts)
    }
}
