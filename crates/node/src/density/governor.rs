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
use aenv_vm::Usage;
use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::task::spawn_blocking;

use super::{
    Level, MIB, balloon,
    gauge::Reading,
    policy::{Action, Guest, Policy},
};
use crate::{Entrance, Node, Result, agent};

const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(25);

/// What is known of each running sandbox, by its ID.
#[derive(Default)]
pub struct Governor(Mutex<HashMap<String, Guest>>);

/// Runs until the node closes.
pub async fn govern(node: Node) {
    let services = node.services.clone();
    let policy = Policy {
        idle_after: services.limits.idle_after,
        shrinks_at_once: std::thread::available_parallelism().map_or(1, |cpus| cpus.get().div_ceil(4)),
    };
    while !services.closing.is_cancelled() {
        let (started, shared) = (Instant::now(), services.clone());
        let Ok((reading, usages)) = spawn_blocking(move || shared.gauge.read()).await else { return };
        services.admission.update(reading);
        if reading.level() > Level::Ample {
            services.pool.empty();
        }
        for (entrance, action) in node.plan(&policy, &reading, &usages) {
            tokio::spawn(node.clone().act(entrance, action));
        }
        // Soon enough that guests which all grow at full speed are seen before they pass the critical level.
        let units = reading.room.saturating_sub(reading.floor(Level::Short)) / reading.unit.max(1);
        let interval = SHORTEST_INTERVAL * units.min(100) as u32;
        let interval = interval.max(started.elapsed() * 4).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        let interval = if usages.is_empty() { LONGEST_INTERVAL / 4 } else { interval };
        services.closing.run_until_cancelled(tokio::time::sleep(interval)).await;
    }
}

impl Node {
    fn plan(&self, policy: &Policy, reading: &Reading, usages: &HashMap<Pid, Usage>) -> Vec<(Entrance, Action)> {
        let (now, entrances) = (Instant::now(), self.tasks.entrances());
        let mut known = self.services.governor.0.lock();
        known.retain(|id, _| entrances.contains_key(id));
        for (id, entrance) in &entrances {
            let Some(usage) = usages.get(&entrance.meter.hypervisor()) else { continue };
            let new = || Guest::new(now, usage.cpu, usage.private, self.services.hypervisor.engine().resting_memory());
            let guest = known.entry(id.clone()).or_insert_with(new);
            (guest.is_parked, guest.balloon_mib) = (entrance.is_parked(), entrance.restraint.balloon_mib());
            guest.observe(now, usage.cpu, usage.private, self.services.limits.idle_load);
        }
        if !self.services.limits.reclaim {
            return Vec::new();
        }
        let (ids, mut guests): (Vec<_>, Vec<_>) = known.iter_mut().unzip();
        let actions = policy.plan(now, reading, &mut guests);
        actions.into_iter().map(|(index, action)| (entrances[ids[index]].clone(), action)).collect()
    }

    async fn act(self, entrance: Entrance, action: Action) {
        let id = &entrance.record.id;
        let result = self.perform(&entrance, action).await;
        tracing::debug!(sandbox = id, "{action:?}: {result:?}");
        let mut known = self.services.governor.0.lock();
        // A shrink may have taken the place of a chore that did not end.
        let is_current =
            |guest: &&mut Guest| guest.chore == Some(action) || matches!(action, Action::Park | Action::Unpark);
        if let Some(guest) = known.get_mut(id).filter(is_current) {
            guest.finish(Instant::now(), action, result.unwrap_or(false));
        }
    }

    /// Says whether it had its effect. The guest is asked things outside its queue, which a slow one would hold up.
    async fn perform(&self, Entrance { link, record, restraint, .. }: &Entrance, action: Action) -> Result<bool> {
        let balloon = async |mib| self.tasks.ask(&record.id, move |sandbox| Box::pin(sandbox.set_balloon(mib))).await;
        match action {
            Action::Trim => agent::call(link, control::TRIM_PATH, &serde_json::Map::new()).await?,
            Action::Shrink => self.tasks.ask(&record.id, |sandbox| Box::pin(sandbox.shrink())).await?,
            Action::Park => self.tasks.ask(&record.id, |sandbox| Box::pin(sandbox.set_parked(true))).await?,
            Action::Unpark => self.tasks.ask(&record.id, |sandbox| Box::pin(sandbox.set_parked(false))).await?,
            Action::Deflate => balloon(0).await?,
            Action::Press => {
                let reply = link.ask_agent(METRICS_PATH, &record.access_token).await;
                let guest = reply.and_then(|json| serde_json::from_slice::<Metrics>(&json).ok());
                let size = guest.and_then(|it| balloon::next_size(restraint.balloon_mib(), record.memory_mib, &it));
                balloon(size.unwrap_or(0)).await?;
                return Ok(size.is_some());
            }
        }
        Ok(true)
    }

    /// What the node and each running sandbox take of the host.
    pub async fn usage(&self) -> Result<NodeUsage> {
        let (services, entrances) = (Arc::clone(&self.services), self.tasks.entrances());
        let measure = move || {
            let describe = |entrance: &Entrance| {
                let (process, record) = (entrance.meter.hypervisor(), &entrance.record);
                let (usage, proportional_bytes) = (Usage::of(process), Usage::proportional(process));
                let known = services.governor.0.lock();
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
                    private_bytes: usage.private,
                    shared_bytes: usage.shared,
                    proportional_bytes,
                    balloon_bytes: u64::from(entrance.restraint.balloon_mib()) * MIB,
                    shrinks: guest.map_or(0, |guest| guest.shrinks),
                }
            };
            let mut sandboxes: Vec<_> = entrances.values().map(describe).collect();
            sandboxes.sort_by_key(|sandbox| std::cmp::Reverse(sandbox.private_bytes));
            let (reading, _) = services.gauge.read();
            let configured_bytes = sandboxes.iter().map(|sandbox| sandbox.configured_bytes).sum();
            NodeUsage {
                limit_bytes: reading.limit,
                room_bytes: reading.room,
                reserve_bytes: reading.floor(Level::Tight),
                configured_bytes,
                overcommit: configured_bytes as f64 / reading.limit as f64,
                pressure: format!("{:?}", reading.level()).to_lowercase(),
                queued_starts: services.admission.queued(),
                disk_free_bytes: reading.disk_free,
                sandboxes,
            }
        };
        Ok(spawn_blocking(measure).await?)
    }
}
