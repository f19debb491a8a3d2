//! Holding teams to their quotas, and keeping the history of what they use.

use std::{
    collections::HashMap,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_api::team::{Quota, Team};
use aenv_catalog::{Amount, Catalog, Reservation, Shortage};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::{
    background::Background,
    error::{Error, ErrorKind, Result},
    keyed_locks::KeyedLocks,
};

const QUOTA_EXCEEDED: &str = "quota_exceeded";
const STORAGE_EXCEEDED: &str = "storage_quota_exceeded";
/// How often the storage of teams that have a limit on it is measured.
const INTERVAL: Duration = Duration::from_secs(10);
/// Likewise for the others, whose figures are only for reports.
const LONG_INTERVAL: Duration = Duration::from_secs(600);
/// How old a figure may be by which a request is refused.
const FRESH: Duration = Duration::from_secs(1);
const QUICK: Duration = Duration::from_millis(200);
/// A slower measurement is not repeated for this many times as long as it took, so that no team keeps the catalog busy.
const REST_FACTOR: u32 = 20;

pub struct Quotas {
    catalog: Catalog,
    background: Background,
    history_retention: Duration,
    measuring: KeyedLocks,
    /// When each team's storage was last measured, from beginning to end.
    measured: Mutex<HashMap<Team, Range<Instant>>>,
}

impl Quotas {
    pub fn new(catalog: Catalog, background: Background, history_retention: Duration) -> Self {
        Self { catalog, background, history_retention, measuring: KeyedLocks::default(), measured: Mutex::default() }
    }

    /// Refuses early what [`Self::within`] would refuse now, so that it takes no place in the node's queue.
    pub async fn check(&self, team: &Team, sandbox_id: &str, wanted: Amount) -> Result<()> {
        let shortage = self.catalog.of(team).shortage(sandbox_id, wanted).await?;
        shortage.map_or(Ok(()), |shortage| Err(refusal(team, shortage)))
    }

    /// Does `start` with room reserved in the team's quota. If that succeeds, it must have stored the sandbox as running or
    /// moving, which then holds the room.
    pub async fn within<T>(
        &self,
        team: &Team,
        sandbox_id: &str,
        wanted: Amount,
        start: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let result = match self.catalog.of(team).reserve(sandbox_id, wanted).await {
            Ok(Reservation::Needless) => return start.await,
            Ok(Reservation::Refused(shortage)) => return Err(refusal(team, shortage)),
            Ok(_) => start.await,
            // The reply to its commit may be what was lost.
            Err(error) => Err(error.into()),
        };
        if result.is_err() {
            self.cancel(sandbox_id).await;
        }
        result
    }

    /// Tries again in the background, for as long as the catalog is away.
    async fn cancel(&self, sandbox_id: &str) {
        let (catalog, id) = (self.catalog.clone(), sandbox_id.to_owned());
        let cancelling = self.background.spawn_until_closing(async move {
            while catalog.cancel_reservation(Some(&id)).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        let _ = tokio::time::timeout(Duration::from_secs(2), cancelling).await;
    }

    /// Fails if the team takes as much of the store as it may.
    pub async fn check_storage(&self, team: &Team) -> Result<()> {
        let catalog = self.catalog.of(team);
        match check_measured_storage(&catalog).await {
            Err(error) if error.code == Some(STORAGE_EXCEEDED) => {}
            checked => return checked,
        }
        // It may have deleted something just now. A crowd of refused requests shares one measurement.
        let _turn = self.measuring.take(team.cache_key("refusal")).await;
        if self.measured_at(team).is_none_or(|time| time.elapsed() > FRESH) {
            self.measure(team).await?;
        }
        check_measured_storage(&catalog).await
    }

    /// Does nothing if the last figure is too recent to measure again.
    pub async fn measure(&self, team: &Team) -> Result<()> {
        let _turn = self.measuring.take(team.to_string()).await;
        let is_resting = |last: &Range<Instant>| {
            let took = last.end - last.start;
            took > QUICK && last.end.elapsed() < REST_FACTOR * took
        };
        if self.measured.lock().get(team).is_some_and(is_resting) {
            return Ok(());
        }
        let began = Instant::now();
        self.catalog.of(team).measure_storage().await?;
        self.measured.lock().insert(team.clone(), began..Instant::now());
        Ok(())
    }

    fn measured_at(&self, team: &Team) -> Option<Instant> {
        self.measured.lock().get(team).map(|time| time.end)
    }

    /// Measures the teams that have a limit on their storage.
    pub async fn keep_measuring(self: Arc<Self>) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let mut teams = self.catalog.quotas().await.unwrap_or_default();
            teams.retain(|(_, quota)| quota.max_storage_bytes.is_some());
            if !teams.is_empty() && self.is_my_turn("storage quotas", INTERVAL).await {
                self.measure_each(teams).await;
            }
        }
    }

    /// Measures all teams, and forgets old history.
    pub async fn keep_history(self: Arc<Self>) {
        // The server's first requests come first.
        tokio::time::sleep(INTERVAL).await;
        loop {
            if self.is_my_turn("history", LONG_INTERVAL).await {
                let horizon = Timestamp::now().checked_sub(self.history_retention).unwrap_or(Timestamp::UNIX_EPOCH);
                while self.catalog.forget_history(horizon).await.unwrap_or(false) {}
                self.measure_each(self.catalog.quotas().await.unwrap_or_default()).await;
            }
            tokio::time::sleep(LONG_INTERVAL).await;
        }
    }

    async fn measure_each(&self, teams: Vec<(Team, Quota)>) {
        for (team, _) in teams {
            if let Err(error) = self.measure(&team).await {
                tracing::debug!(%team, "cannot measure what it stores: {error}");
            }
        }
    }

    async fn is_my_turn(&self, chore: &str, period: Duration) -> bool {
        !self.catalog.is_shared() || self.catalog.is_my_turn(chore, period).await.unwrap_or(false)
    }
}

/// Fails if the handle's team, when it was last measured, took as much of the store as it may.
pub async fn check_measured_storage(catalog: &Catalog) -> Result<()> {
    let team = catalog.team();
    let quota = catalog.quota().await?.ok_or_else(|| refusal(&team, Shortage::TeamDeleted))?;
    let Some(limit) = quota.max_storage_bytes else { return Ok(()) };
    let taken = catalog.measured_storage().await?;
    if taken < limit {
        return Ok(());
    }
    let message = format!(
        "team {team} takes {} MiB of the store, and its quota is {} MiB; delete templates, snapshots, volumes or paused \
         sandboxes, or ask an administrator for more",
        taken >> 20,
        limit >> 20
    );
    Err(Error::new(ErrorKind::TooMany, message).with_code(STORAGE_EXCEEDED))
}

fn refusal(team: &Team, shortage: Shortage) -> Error {
    match shortage {
        Shortage::Of { unit, limit, wanted } if wanted > limit && limit > 0 => Error::invalid(format!(
            "the sandbox needs {wanted} {unit}, and team {team} may have {limit} in all; choose a smaller size, or ask an \
             administrator for more"
        ))
        .with_code(QUOTA_EXCEEDED),
        // Harbor waits when it reads "maximum number of concurrent".
        Shortage::Of { unit, limit, .. } => {
            let message = format!(
                "team {team} has reached its maximum number of concurrent {unit} ({limit}); try again later, pause or \
                 delete sandboxes, or ask an administrator for more"
            );
            Error::new(ErrorKind::TooMany, message).with_code(QUOTA_EXCEEDED)
        }
        _ => Error::conflict(format!("team {team} has been deleted; use a key of another team")),
    }
}
