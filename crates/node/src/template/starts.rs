//! Counting starts. They reach the catalog in groups, so that no start waits for its count, and those of one template do
//! not queue for its row.

use std::{collections::HashMap, sync::Arc, time::Duration};

use aenv_catalog::{Catalog, Started};
use parking_lot::Mutex;
use tokio::sync::Notify;

const BETWEEN_WRITES: Duration = Duration::from_secs(3);

pub struct StartCounts {
    catalog: Catalog,
    image_retention: Duration,
    unstored: Mutex<HashMap<Started, u32>>,
    counted: Notify,
}

impl StartCounts {
    pub fn new(catalog: Catalog, image_retention: Duration) -> Self {
        Self { catalog, image_retention, unstored: Mutex::default(), counted: Notify::new() }
    }

    pub fn add(&self, started: Started, count: u32) {
        *self.unstored.lock().entry(started).or_default() += count;
        self.counted.notify_one();
    }

    pub async fn keep_storing(self: Arc<Self>) {
        loop {
            self.counted.notified().await;
            // The sandbox's first command comes first.
            tokio::time::sleep(BETWEEN_WRITES / 10).await;
            self.store().await;
            tokio::time::sleep(BETWEEN_WRITES).await;
        }
    }

    /// What cannot be stored is kept for the next time.
    pub async fn store(&self) {
        let counts = std::mem::take(&mut *self.unstored.lock());
        if counts.is_empty() {
            return;
        }
        if let Err(error) = self.catalog.count_starts(&counts, self.image_retention).await {
            tracing::debug!("cannot count starts: {error}");
            counts.into_iter().for_each(|(started, count)| self.add(started, count));
        }
    }
}
