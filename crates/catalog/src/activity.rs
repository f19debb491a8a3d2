//! Sandboxes' records of what they did. Nodes send only what is new, and the catalog merges it in.

use aenv_api::activity::{Activity, Usage};
use serde::{Deserialize, Serialize};

use crate::{
    Catalog, Result,
    query::{from_json, to_json},
};

/// What a node has learned of a sandbox. Sending it twice changes nothing.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct News {
    /// Its counters are those of the present hypervisor and network slot alone.
    pub activity: Activity,
    /// Name what the counters were read from. Each new one starts from zero.
    pub hypervisor: String,
    pub slot: String,
}

/// This is a stored format: fields are only ever added, with defaults.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    activity: Activity,
    cpu_ms: Counter,
    sent_bytes: Counter,
    received_bytes: Counter,
}

/// The last reading of a count that starts again with each source.
#[derive(Default, Serialize, Deserialize)]
struct Counter {
    source: String,
    reading: u64,
}

impl Counter {
    /// Returns what has been added since the last reading.
    fn read(&mut self, source: &str, reading: u64) -> u64 {
        if self.source != source {
            *self = Self { source: source.to_owned(), reading: 0 };
        }
        let growth = reading.saturating_sub(self.reading);
        self.reading += growth;
        growth
    }
}

impl Record {
    fn merge(&mut self, News { activity, hypervisor, slot }: News) {
        let Usage { cpu_ms, sent_bytes, received_bytes, memory_bytes, disk_bytes, .. } = activity.usage;
        let usage = &mut self.activity.usage;
        usage.cpu_ms += self.cpu_ms.read(&hypervisor, cpu_ms);
        usage.sent_bytes += self.sent_bytes.read(&slot, sent_bytes);
        usage.received_bytes += self.received_bytes.read(&slot, received_bytes);
        usage.memory_bytes = memory_bytes.or(usage.memory_bytes);
        usage.disk_bytes = disk_bytes.or(usage.disk_bytes);
        self.activity.merge_lists(activity);
    }
}

const SELECT: &str = "SELECT record FROM activity WHERE sandbox_id = $1";

impl Catalog {
    /// A sandbox's record, with any news that has yet to be [added](Self::add_activity).
    pub async fn activity(&self, sandbox_id: &str, news: Vec<News>) -> Result<Activity> {
        let record = self.one(sql!(SELECT, sandbox_id), |row| from_json::<Record>(row, "record")).await?;
        let mut record = record.unwrap_or_default();
        news.into_iter().for_each(|news| record.merge(news));
        Ok(record.activity)
    }

    /// Takes the news oldest first.
    pub async fn add_activity(&self, sandbox_id: &str, news: &[News]) -> Result<()> {
        let upsert = "INSERT INTO activity VALUES ($1, $2) ON CONFLICT (sandbox_id) DO UPDATE SET record = $2";
        let added = transact!(self, |change| {
            let record = change.one(sql!(SELECT, sandbox_id), |row| from_json::<Record>(row, "record")).await?;
            let mut record = record.unwrap_or_default();
            news.iter().for_each(|news| record.merge(news.clone()));
            change.run(sql!(upsert, sandbox_id, &to_json(&record)?)).await?
        });
        added.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn use_adds_up_over_hypervisors_however_often_each_is_reported() {
        let mut record = Record::default();
        // The zero is the reading of a hypervisor that has died.
        for (hypervisor, cpu_ms) in [("a", 10), ("a", 10), ("a", 30), ("a", 0), ("b", 5), ("b", 7)] {
            let mut news = News { hypervisor: hypervisor.to_owned(), ..News::default() };
            news.activity.usage.cpu_ms = cpu_ms;
            record.merge(news);
        }
        assert_eq!(record.activity.usage.cpu_ms, 37);
    }
}
