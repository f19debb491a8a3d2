//! Keeping the audit log. Entries reach the catalog in groups, so that no start waits for a second commit.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use aenv_api::history::AuditEntry;
use aenv_catalog::Catalog;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// How a node tells its gateway what a request made. Clients never see it.
pub const SUBJECT_HEADER: &str = "aenv-subject";
pub const LONGEST_SUBJECT: usize = 256;
const BETWEEN_WRITES: Duration = Duration::from_secs(1);
/// How long a request, or a server that stops, waits for the log to be written.
const WRITE_WITHIN: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 500;
/// What is kept while the catalog is away.
const MOST_UNWRITTEN: usize = 100_000;

pub struct Audit {
    catalog: Catalog,
    /// Each with an ID.
    unwritten: Mutex<VecDeque<(String, AuditEntry)>>,
    added: Notify,
    writing: tokio::sync::Mutex<()>,
}

/// A request that is under way. It is logged when this is dropped, so also if its client leaves.
pub struct Audited<'a> {
    audit: &'a Audit,
    pub entry: AuditEntry,
}

impl Audit {
    pub fn new(catalog: Catalog) -> Self {
        Self { catalog, unwritten: Mutex::default(), added: Notify::new(), writing: Default::default() }
    }

    pub fn begin(&self, entry: AuditEntry) -> Audited<'_> {
        Audited { audit: self, entry }
    }

    pub async fn keep_writing(self: Arc<Self>) {
        loop {
            self.added.notified().await;
            tokio::time::sleep(BETWEEN_WRITES).await;
            if let Err(error) = self.write_all().await {
                tracing::debug!("cannot write the audit log yet: {error}");
                self.added.notify_one();
            }
        }
    }

    /// Writes what there is now, unless the catalog is slow or away.
    pub async fn flush(&self) {
        let _ = tokio::time::timeout(WRITE_WITHIN, self.write_all()).await;
    }

    async fn write_all(&self) -> aenv_catalog::Result<()> {
        let _writing = self.writing.lock().await;
        let mut left = self.unwritten.lock().len();
        while left > 0 {
            let some = Vec::from_iter(self.unwritten.lock().iter().take(AT_ONCE.min(left)).cloned());
            self.catalog.add_to_audit(&some).await?;
            self.unwritten.lock().drain(..some.len());
            left -= some.len();
        }
        Ok(())
    }
}

impl Drop for Audited<'_> {
    fn drop(&mut self) {
        // Clients repeat these every few seconds, and nothing was done.
        if self.entry.status == Some(StatusCode::TOO_MANY_REQUESTS.as_u16()) {
            return;
        }
        let mut unwritten = self.audit.unwritten.lock();
        if unwritten.len() == MOST_UNWRITTEN {
            let AuditEntry { key, action, subject, status, .. } = &self.entry;
            tracing::warn!(key, action, subject, status, "the audit log is full, so this request is logged only here");
            return;
        }
        unwritten.push_back((aenv_api::id::short(), std::mem::take(&mut self.entry)));
        self.audit.added.notify_one();
    }
}
