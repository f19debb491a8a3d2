//! The loop that measures the node, and carries out the policy's actions.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_api::{
    agent::{METRICS_PATH, Metrics},
    control,
    node::{Activity, NodeUsage, SandboxUsage},
};
use aenv_vm::{Engine, Usage};
use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::task::spawn_blocking;

use crate::{
    capacity::{
        Admission, Gauge, Level, Limits, MIB, Reading, balloon,
        policy::{Action, Guest, Policy},
    },
    error::Result,
    machine::{Pool, agent},
    sandbox::{Entrance, Reclaim, Request, Sandboxes},
};

const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(25);

pub struct Governor {
    gauge: Arc<Gauge>,
    admission: Arc<Admission>,
    pool: Arc<Pool>,
    sandboxes: Sandboxes,
    limits: Limits,
    engine: Engine,
    /// What is known of each running sandbox, by its ID.
    guests: Mutex<HashMap<String, Guest>>,
}

impl Governor {
    pub fn new(
        gauge: Arc<Gauge>,
        admission: Arc<Admission>,
        pool: Arc<Pool>,
        sandboxes: Sandboxes,
        limits: Limits,
        engine: Engine,
    ) -> Self {
        Self { gauge, admission, pool, sandboxes, limits, engine, guests: Mutex::default() }
    }

    pub async fn run(self: Arc<Self>) {
        let policy = Policy {
            idle_after: self.limits.idle_after,
            shrinks_at_once: std::thread::available_parallelism().map_or(1, |cpus| cpus.get().div_ceil(4)),
        };
        loop {
            let started = Instant::now();
            let gauge = self.gauge.clone();
            let (reading, usages) =
                match spawn_blocking(move || gauge.read()).await.map_err(|error| error.try_into_panic()) {
                    Ok(measured) => measured,
                    // Without readings the node would fill up for good, so the supervisor must hear of this.
                    Err(Ok(panic)) => std::panic::resume_unwind(panic),
                    Err(Err(_cancelled)) => return,
                };
            self.admission.update(reading);
            // Pooled machines also keep their snapshots' files on the disk.
            if reading.level() > Level::Ample || reading.disk_free < reading.disk_reserve {
                self.pool.empty();
            }
            for (entrance, action) in self.plan(&policy, &reading, &usages) {
                tokio::spawn(self.clone().act(entrance, action));
            }
            let interval = if usages.is_empty() { LONGEST_INTERVAL / 4 } else { interval(&reading, started.elapsed()) };
            tokio::time::sleep(interval).await;
        }
    }

    fn plan(&self, policy: &Policy, reading: &Reading, usages: &HashMap<Pid, Usage>) -> Vec<(Entrance, Action)> {
        let now = Instant::now();
        let entrances = self.sandboxes.entrances();
        let mut known = self.guests.lock();
        known.retain(|id, _| entrances.contains_key(id));
        for (id, entrance) in &entrances {
            let Some(usage) = usages.get(&entrance.meter.hypervisor()) else { continue };
            let new = || Guest::new(now, usage.cpu, usage.private, self.engine.resting_memory());
            let guest = known.entry(id.clone()).or_insert_with(new);
            guest.is_parked = entrance.is_parked();
            guest.balloon_mib = entrance.withheld.balloon_mib();
            guest.observe(now, usage.cpu, usage.private, self.limits.idle_load);
        }
        if !self.limits.reclaim {
            return Vec::new();
        }
        let (ids, mut guests): (Vec<_>, Vec<_>) = known.iter_mut().unzip();
        let actions = policy.plan(now, reading, &mut guests);
        actions.into_iter().map(|(index, action)| (entrances[ids[index]].clone(), action)).collect()
    }

    async fn act(self: Arc<Self>, entrance: Entrance, action: Action) {
        let id = &entrance.record.id;
        if matches!(action, Action::Trim | Action::Shrink) && !self.confirm(&entrance).await {
            return;
        }
        let result = self.perform(&entrance, action).await;
        tracing::debug!(sandbox = id, "{action:?}: {result:?}");
        let mut known = self.guests.lock();
        // A shrink may have taken the place of a chore that did not end.
        let is_current =
            |guest: &&mut Guest| guest.chore == Some(action) || matches!(action, Action::Park | Action::Unpark);
        if let Some(guest) = known.get_mut(id).filter(is_current) {
            guest.finish(Instant::now(), action, result.unwrap_or(false));
        }
    }

    /// The loop itself makes no exact readings, since each takes a lock that a stalled hypervisor may hold.
    async fn confirm(&self, entrance: &Entrance) -> bool {
        let hypervisor = entrance.meter.hypervisor();
        let overcount = spawn_blocking(move || Usage::overcount(hypervisor)).await.unwrap_or(0);
        self.guests.lock().get_mut(&entrance.record.id).is_some_and(|guest| guest.confirm(overcount))
    }

    /// Says whether it had its effect. The agent is asked outside the sandbox's queue, which a slow one would hold up.
    async fn perform(&self, Entrance { link, record, withheld, meter, .. }: &Entrance, action: Action) -> Result<bool> {
        let reclaim = async |reclaim| self.sandboxes.ask(&record.id, Request::Reclaim(reclaim)).await.map(drop);
        match action {
            Action::Trim => agent::tell(link, control::TRIM_PATH).await?,
            Action::Shrink => reclaim(Reclaim::Shrink).await?,
            Action::Park => reclaim(Reclaim::Park).await?,
            Action::Unpark => reclaim(Reclaim::Unpark).await?,
            Action::Deflate => reclaim(Reclaim::Balloon { mib: 0 }).await?,
            Action::Press => {
                let reply = link.ask_agent(METRICS_PATH, &record.access_token).await;
                let guest = reply.and_then(|json| serde_json::from_slice::<Metrics>(&json).ok());
                let hypervisor = Some(meter.hypervisor()).filter(|_| self.engine == Engine::Firecracker);
                let spare = spawn_blocking(move || hypervisor.and_then(Usage::spare_mappings)).await?;
                let size = guest
                    .and_then(|guest| balloon::next_size(withheld.balloon_mib(), record.memory_mib, &guest, spare));
                reclaim(Reclaim::Balloon { mib: size.unwrap_or(0) }).await?;
                return Ok(size.is_some());
            }
        }
        Ok(true)
    }

    /// What the node and each running sandbox take of the host. This blocks, as it reads several files for each.
    pub fn usage(&self) -> NodeUsage {
        let mut sandboxes: Vec<_> =
            self.sandboxes.entrances().values().map(|entrance| self.usage_of(entrance)).collect();
        sandboxes.sort_by_key(|sandbox| std::cmp::Reverse(sandbox.private_bytes));
        let totals = self.totals(sandboxes.iter().map(|sandbox| sandbox.configured_bytes).sum());
        NodeUsage { sandboxes, ..totals }
    }

    /// Like [`Self::usage`], with the number of sandboxes in place of their list, which is slow to make.
    pub fn total_usage(&self) -> (NodeUsage, usize) {
        let entrances = self.sandboxes.entrances();
        let configured_bytes = entrances.values().map(|entrance| u64::from(entrance.record.memory_mib) * MIB).sum();
        (self.totals(configured_bytes), entrances.len())
    }

    fn totals(&self, configured_bytes: u64) -> NodeUsage {
        let (reading, _) = self.gauge.read();
        NodeUsage {
            limit_bytes: reading.limit,
            room_bytes: reading.room,
            reserve_bytes: reading.floor(Level::Tight),
            configured_bytes,
            overcommit: configured_bytes as f64 / reading.limit as f64,
            pressure: format!("{:?}", reading.level()).to_lowercase(),
            queued_starts: self.admission.queued(),
            disk_free_bytes: reading.disk_free,
            sandboxes: Vec::new(),
        }
    }

    fn usage_of(&self, entrance: &Entrance) -> SandboxUsage {
        let record = &entrance.record;
        let usage = Usage::of(entrance.meter.hypervisor());
        let proportional_bytes = Usage::proportional(entrance.meter.hypervisor());
        let private_bytes = usage.private.saturating_sub(Usage::overcount(entrance.meter.hypervisor()));
        let known = self.guests.lock();
        let guest = known.get(&record.id);
        SandboxUsage {
            sandbox_id: record.id.clone(),
            template: record.alias.clone().unwrap_or_else(|| record.template_id.clone()),
            activity: match guest {
                _ if entrance.is_parked() => Activity::Parked,
                Some(guest) if guest.is_idle(Instant::now(), Duration::ZERO) => Activity::Idle,
                _ => Activity::Busy,
            },
            cpu_count: record.cpus,
            cpu_load: guest.map_or(0.0, |guest| guest.load),
            configured_bytes: u64::from(record.memory_mib) * MIB,
            private_bytes,
            shared_bytes: usage.shared,
            proportional_bytes,
            balloon_bytes: u64::from(entrance.withheld.balloon_mib()) * MIB,
            shrinks: guest.map_or(0, |guest| guest.shrinks),
        }
    }
}

/// The next reading comes soon enough that guests which all grow at full speed are seen before they pass the critical
/// level, but not so soon that measuring, which `took` this long, keeps a CPU busy.
fn interval(reading: &Reading, took: Duration) -> Duration {
    let units = reading.room.saturating_sub(reading.floor(Level::Short)) / reading.unit.max(1);
    (SHORTEST_INTERVAL * units.min(100) as u32).max(took * 4).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
}
