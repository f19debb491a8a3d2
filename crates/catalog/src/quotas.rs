//! Holding teams to their quotas of running sandboxes.
//!
//! A sandbox counts while its row is running or moving. Before that it counts by a reservation, which its node makes
//! before any guest runs. Transactions are serializable, so no two reservations take the same room.

use aenv_api::team::{Quota, Team};
use sqlx::{Row, any::AnyRow};

use crate::{
    Catalog, Result,
    change::Change,
    query::{Query, convert},
    reserve::Need,
    teams::TEAM_OF_SANDBOX,
};

/// What one sandbox takes, or several together.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Amount {
    pub sandboxes: u64,
    pub cpus: u64,
    pub memory_mib: u64,
}

/// Why a team cannot have a sandbox.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Shortage {
    /// `unit` is a plural. Waiting helps unless `wanted` alone is more than `limit`.
    Of {
        unit: &'static str,
        limit: u64,
        wanted: u64,
    },
    TeamDeleted,
}

/// What became of a request for room.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub enum Reservation {
    /// It lasts until the sandbox is written as running or moving, or it is [cancelled](Catalog::cancel_reservation).
    Made,
    Needless,
    Refused(Shortage),
}

impl Amount {
    pub fn of_one(cpus: u32, memory_mib: u32) -> Self {
        Self { sandboxes: 1, cpus: cpus.into(), memory_mib: memory_mib.into() }
    }

    fn read(row: &AnyRow) -> Result<Self> {
        let sum = |column: usize| convert(row.try_get(column)?);
        Ok(Self { sandboxes: sum(0)?, cpus: sum(1)?, memory_mib: sum(2)? })
    }

    fn shortage(self, taken: Self, quota: &Quota) -> Option<Shortage> {
        let parts = [
            ("sandboxes", quota.max_sandboxes, taken.sandboxes, self.sandboxes),
            ("CPUs", quota.max_cpus, taken.cpus, self.cpus),
            ("MiB of memory", quota.max_memory_mb, taken.memory_mib, self.memory_mib),
        ];
        let exceeded = parts.into_iter().filter_map(|(unit, limit, taken, wanted)| {
            limit.filter(|limit| taken + wanted > *limit).map(|limit| (unit, limit, wanted))
        });
        // One that waiting cannot cure is named first.
        let (unit, limit, wanted) = exceeded.min_by_key(|(_, limit, wanted)| wanted <= limit)?;
        Some(Shortage::Of { unit, limit, wanted })
    }
}

/// What a team's sandboxes take, but for one. A running sandbox that is about to grow counts at its larger size.
fn taken_without(team: &Team, sandbox_id: &str) -> Query {
    let rows = match team.is_default() {
        true => format!("sandboxes WHERE {TEAM_OF_SANDBOX} = $1"),
        false => {
            "sandbox_teams t CROSS JOIN sandboxes WHERE t.team = $1 AND t.is_active = 1 AND id = t.sandbox_id".into()
        }
    };
    let query = format!(
        "SELECT COUNT(*), CAST(COALESCE(SUM(cpus), 0) AS BIGINT), CAST(COALESCE(SUM(memory_mib), 0) AS BIGINT)
         FROM (SELECT MAX(cpus) AS cpus, MAX(memory_mib) AS memory_mib FROM (
           SELECT id, cpus, memory_mib FROM {rows} AND state IN ('running', 'moving')
           UNION ALL SELECT sandbox_id, cpus, memory_mib FROM reservations WHERE team = $1
         ) every_row WHERE id <> $2 GROUP BY id) every_sandbox"
    );
    sql!(query, team, sandbox_id)
}

impl Catalog {
    pub(crate) async fn taken(&self) -> Result<Amount> {
        Ok(self.one(taken_without(&self.team(), ""), Amount::read).await?.unwrap_or_default())
    }

    /// What keeps this handle's team from having a sandbox now. It reserves nothing, and only saves work that would be wasted.
    pub async fn shortage(&self, sandbox_id: &str, wanted: Amount) -> Result<Option<Shortage>> {
        let Some(quota) = self.quota().await? else { return Ok(Some(Shortage::TeamDeleted)) };
        if !quota.limits_sandboxes() {
            return Ok(None);
        }
        let taken = self.one(taken_without(&self.team(), sandbox_id), Amount::read).await?.unwrap_or_default();
        Ok(wanted.shortage(taken, &quota))
    }

    /// Takes room in the quota of this handle's team, in place of any that the sandbox has.
    pub async fn reserve(&self, sandbox_id: &str, wanted: Amount) -> Result<Reservation> {
        // A team without limits pays for no commit.
        if self.quota().await?.is_some_and(|quota| !quota.limits_sandboxes()) {
            return Ok(Reservation::Needless);
        }
        let team = self.team();
        Ok(transact!(self, |change| change.reserve(&team, sandbox_id, wanted).await?)?.0)
    }

    /// Cancels a reservation of this node's or, without a sandbox, all of them.
    pub async fn cancel_reservation(&self, sandbox_id: Option<&str>) -> Result<()> {
        let mine = "FROM reservations WHERE node = $1 AND sandbox_id = COALESCE($2, sandbox_id)";
        // Looking first lets a server start on a full disk, and a node before it has its lease.
        if !self.finds(sql!(format!("SELECT 1 {mine} LIMIT 1"), self.node(), sandbox_id)).await? {
            return Ok(());
        }
        let delete = || sql!(format!("DELETE {mine}"), self.node(), sandbox_id);
        transact!(self, Need::Vital, |change| change.run(delete()).await?).map(drop)
    }
}

impl Change<'_> {
    async fn reserve(&mut self, team: &Team, sandbox_id: &str, wanted: Amount) -> Result<Reservation> {
        let Some(quota) = self.quota(team).await? else { return Ok(Reservation::Refused(Shortage::TeamDeleted)) };
        let taken = self.one(taken_without(team, sandbox_id), Amount::read).await?.unwrap_or_default();
        if let Some(shortage) = wanted.shortage(taken, &quota) {
            return Ok(Reservation::Refused(shortage));
        }
        let upsert = "INSERT INTO reservations VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (sandbox_id) DO UPDATE SET cpus = $3, memory_mib = $4, node = $5";
        let (cpus, memory_mib) = (wanted.cpus.cast_signed(), wanted.memory_mib.cast_signed());
        self.run(sql!(upsert, sandbox_id, team, cpus, memory_mib, self.node)).await?;
        Ok(Reservation::Made)
    }
}
