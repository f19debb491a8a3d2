//! What a node keeps only in order to describe itself.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::OnceCell;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use crate::{capacity::HostMeter, error::Result, home::Home};

pub(super) struct Statistics {
    pub instance_id: Uuid,
    pub cluster_id: OnceCell<String>,
    pub host: HostMeter,
    pub creating: TaskTracker,
    pub successes: AtomicU64,
    pub failures: AtomicU64,
}

impl Statistics {
    pub fn new(home: &Home) -> Self {
        Self {
            instance_id: aenv_api::id::uuid(),
            cluster_id: OnceCell::new(),
            host: HostMeter::new(home.local()),
            creating: TaskTracker::new(),
            successes: AtomicU64::new(0),
            failures: AtomicU64::new(0),
        }
    }

    pub async fn count_create<T>(&self, create: impl Future<Output = Result<T>>) -> Result<T> {
        let created = self.creating.track_future(create).await;
        let count = if created.is_ok() { &self.successes } else { &self.failures };
        count.fetch_add(1, Relaxed);
        created
    }
}
