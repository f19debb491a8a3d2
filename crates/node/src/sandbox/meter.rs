//! A running sandbox's use of resources over time.
//!
//! CPU time is read from the host, at the cost of a few system calls. The guest is asked for the rest only while it is
//! busy or when a client asks, so an idle one is never woken.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use aenv_api::{
    agent::{METRICS_PATH, Metrics},
    observation::Metric,
};
use aenv_catalog::Sandbox as Record;
use jiff::Timestamp;
use parking_lot::Mutex;
use rustix::process::Pid;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::machine::Link;

const INTERVAL: Duration = Duration::from_secs(5);
/// An hour of a busy sandbox.
const MOST_SAMPLES: usize = 720;
/// The share of one CPU below which a guest counts as idle.
const IDLE: f64 = 0.05;

/// Oldest first. It can pass from one meter to the next.
pub type Series = Arc<Mutex<VecDeque<Metric>>>;

/// Samples one run until it is dropped.
pub struct Meter {
    probe: Arc<Probe>,
    _sampler: AbortOnDropHandle<()>,
}

struct Probe {
    link: Link,
    record: Arc<Record>,
    hypervisor: Pid,
    series: Series,
    /// The last two readings of the hypervisor's CPU time. It is locked while the guest is asked.
    readings: tokio::sync::Mutex<[(Instant, Duration); 2]>,
}

impl Meter {
    pub fn start(link: Link, record: Arc<Record>, hypervisor: Pid, series: Series) -> Self {
        let readings = tokio::sync::Mutex::new([read(hypervisor); 2]);
        let probe = Arc::new(Probe { link, record, hypervisor, series, readings });
        Self { probe: probe.clone(), _sampler: AbortOnDropHandle::new(tokio::spawn(probe.watch())) }
    }

    pub fn hypervisor(&self) -> Pid {
        self.probe.hypervisor
    }

    /// The samples so far, the last of them recent if the guest answers.
    pub async fn samples(&self) -> Vec<Metric> {
        let probe = &self.probe;
        let refresh = async {
            let readings = probe.readings.lock().await;
            if probe.series.lock().back().is_none_or(|last| last.timestamp + INTERVAL < Timestamp::now()) {
                probe.sample(load(readings[0], read(probe.hypervisor))).await;
            }
        };
        let _ = tokio::time::timeout(INTERVAL, refresh).await;
        probe.series.lock().iter().copied().collect()
    }
}

impl Probe {
    async fn watch(self: Arc<Self>) {
        let mut was_busy = false;
        loop {
            tokio::time::sleep(INTERVAL).await;
            let mut readings = self.readings.lock().await;
            *readings = [readings[1], read(self.hypervisor)];
            let load = load(readings[0], readings[1]);
            // One more sample shows where it came to rest.
            if std::mem::replace(&mut was_busy, load >= IDLE) || was_busy {
                self.sample(load).await;
            }
        }
    }

    /// A guest that does not answer leaves a gap.
    async fn sample(&self, load: f64) {
        let reply = self.link.ask_agent(METRICS_PATH, &self.record.access_token).await;
        let Some(guest) = reply.and_then(|json| serde_json::from_slice::<Metrics>(&json).ok()) else { return };
        let (timestamp, cpu_count) = (Timestamp::now(), self.record.cpus);
        let mut series = self.series.lock();
        if series.len() == MOST_SAMPLES {
            series.pop_front();
        }
        series.push_back(Metric {
            timestamp,
            timestamp_unix: timestamp.as_second(),
            cpu_count,
            cpu_used_pct: ((load / f64::from(cpu_count)).min(1.0) * 10_000.0).round() / 100.0,
            mem_used: guest.mem_used,
            mem_total: guest.mem_total,
            mem_cache: guest.mem_cache,
            disk_used: guest.disk_used,
            disk_total: guest.disk_total,
        });
    }
}

/// How many CPUs were busy between two readings.
fn load(before: (Instant, Duration), after: (Instant, Duration)) -> f64 {
    after.1.saturating_sub(before.1).div_duration_f64(after.0 - before.0)
}

fn read(process: Pid) -> (Instant, Duration) {
    (Instant::now(), aenv_vm::Usage::of(process).cpu)
}
