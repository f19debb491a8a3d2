//! A node's last hour: its memory, its sandboxes, and how long their starts took. It is kept in memory only.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use aenv_api::node::NodeUsage;
use aenv_node::Node;
use jiff::Timestamp;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The seconds that one sample covers.
const STEP: i64 = 10;
const KEPT_SECONDS: i64 = 3600;

/// One node's figures, or the sums of several nodes'. Sizes mean what they do in `GET /usage`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(rename = "NodeSample")]
pub struct Sample {
    /// The start of the ten seconds that it covers, in Unix seconds.
    pub time: i64,
    pub running_sandboxes: u64,
    pub queued_starts: u64,
    pub limit_bytes: u64,
    pub room_bytes: u64,
    pub configured_bytes: u64,
    pub disk_free_bytes: u64,
    /// `ample`, `tight`, `short` or `critical`. Sums have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pressure: Option<String>,
    /// How many sandboxes were created, by the milliseconds that it took, rounded to two digits.
    pub starts: BTreeMap<u64, u64>,
}

impl Sample {
    fn add(&mut self, other: &Self) {
        self.running_sandboxes += other.running_sandboxes;
        self.queued_starts += other.queued_starts;
        self.limit_bytes += other.limit_bytes;
        self.room_bytes += other.room_bytes;
        self.configured_bytes += other.configured_bytes;
        // A disk that cannot be measured has the greatest number.
        self.disk_free_bytes = self.disk_free_bytes.saturating_add(other.disk_free_bytes);
        for (milliseconds, count) in &other.starts {
            *self.starts.entry(*milliseconds).or_default() += count;
        }
    }
}

/// Adds up several nodes' samples. It stops at the last time that all have reached, since their clocks differ a little.
pub fn sum(series: &[Vec<Sample>]) -> Vec<Sample> {
    let end = series.iter().filter_map(|samples| samples.last()).map(|sample| sample.time).min();
    let mut sums = BTreeMap::new();
    for sample in series.iter().flatten().filter(|sample| Some(sample.time) <= end) {
        sums.entry(sample.time).or_insert_with(|| Sample { time: sample.time, ..Sample::default() }).add(sample);
    }
    sums.into_values().collect()
}

/// The samples by their times.
#[derive(Default)]
pub struct History(Mutex<BTreeMap<i64, Sample>>);

impl History {
    pub async fn keep_measuring(self: Arc<Self>, node: Node) {
        loop {
            if let Err(error) = self.measure(&node).await {
                tracing::debug!("the node's history has a gap: {error}");
            }
            // Twice for each sample, so that none is missed.
            tokio::time::sleep(Duration::from_secs(STEP.unsigned_abs() / 2)).await;
        }
    }

    pub async fn measure(&self, node: &Node) -> aenv_node::Result<()> {
        let (usage, running) = node.total_usage().await?;
        self.note_usage(Timestamp::now(), usage, running);
        Ok(())
    }

    fn note_usage(&self, now: Timestamp, usage: NodeUsage, running: usize) {
        self.change(now, |sample| {
            sample.running_sandboxes = running as u64;
            sample.queued_starts = usage.queued_starts as u64;
            sample.limit_bytes = usage.limit_bytes;
            sample.room_bytes = usage.room_bytes;
            sample.configured_bytes = usage.configured_bytes;
            sample.disk_free_bytes = usage.disk_free_bytes;
            sample.pressure = Some(usage.pressure);
        });
    }

    pub fn note_start(&self, now: Timestamp, latency: Duration) {
        let milliseconds = u64::try_from(latency.as_millis()).unwrap_or_default();
        let unit = 10_u64.pow(milliseconds.checked_ilog10().unwrap_or(0).saturating_sub(1));
        let rounded = (milliseconds + unit / 2) / unit * unit;
        self.change(now, |sample| *sample.starts.entry(rounded).or_default() += 1);
    }

    /// A new sample has the figures of the one before it, until the node is measured again.
    fn change(&self, now: Timestamp, change: impl FnOnce(&mut Sample)) {
        let time = now.as_second() - now.as_second() % STEP;
        let mut samples = self.0.lock();
        if !samples.contains_key(&time) {
            let last = samples.values().next_back().cloned().unwrap_or_default();
            samples.retain(|other, _| (time - KEPT_SECONDS..time).contains(other));
            samples.insert(time, Sample { time, starts: BTreeMap::new(), ..last });
        }
        samples.entry(time).and_modify(change);
    }

    /// Oldest first. The latest is always among them.
    pub fn since(&self, time: i64) -> Vec<Sample> {
        let samples = self.0.lock();
        let latest = samples.keys().next_back().copied().unwrap_or_default();
        samples.range(time.min(latest)..).map(|(_, sample)| sample.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn times(samples: &[Sample]) -> Vec<i64> {
        samples.iter().map(|sample| sample.time).collect()
    }

    #[test]
    fn an_hour_is_kept_and_nothing_from_ahead_of_a_clock_that_was_set_back() {
        let history = History::default();
        for second in (0..7200).step_by(5) {
            history.note_usage(at(second), NodeUsage::default(), 1);
        }
        assert_eq!(times(&history.since(0)), Vec::from_iter((3590..7200).step_by(10)));
        assert_eq!(times(&history.since(7175)), [7180, 7190]);
        assert_eq!(times(&history.since(9000)), [7190]);
        history.note_usage(at(105), NodeUsage::default(), 1);
        assert_eq!(times(&history.since(0)), [100]);
    }

    #[test]
    fn a_start_counts_once_under_its_rounded_latency() {
        let history = History::default();
        history.note_usage(at(9), NodeUsage { limit_bytes: 7, ..NodeUsage::default() }, 0);
        for milliseconds in [0, 87, 1249, 1150, 996] {
            history.note_start(at(12), Duration::from_millis(milliseconds));
        }
        history.note_usage(at(20), NodeUsage::default(), 0);
        let [_, busy, after] = &history.since(0)[..] else { panic!("three samples") };
        assert_eq!(busy.starts, [(0, 1), (87, 1), (1000, 1), (1200, 2)].into());
        assert_eq!(busy.limit_bytes, 7);
        assert!(after.starts.is_empty());
    }

    #[test]
    fn a_sum_ends_where_the_slowest_clock_is() {
        let sample = |time, room_bytes| Sample { time, room_bytes, starts: [(50, 1)].into(), ..Sample::default() };
        let sums = sum(&[vec![sample(0, 1), sample(10, 2), sample(20, 4)], vec![sample(10, 8)]]);
        assert_eq!(sums, [sample(0, 1), Sample { starts: [(50, 2)].into(), ..sample(10, 10) }]);
    }
}
