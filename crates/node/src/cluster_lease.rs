//! A node's lease in its cluster, and what it learns by renewing it.
//!
//! A node changes the catalog only while it holds the lease. Once the lease has run out, a gateway may take the node's
//! sandboxes away, and the next renewal shows that by a new epoch.

use std::{
    collections::HashSet,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_api::node::NodeInfo;
use aenv_catalog::{Catalog, Report};
use aenv_store::{Root, Store, manifest::Host};
use aenv_vm::Engine;
use anyhow::{Context, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, RwLock, RwLockReadGuard, watch};
use tokio_util::sync::CancellationToken;

use crate::error::Result;

const RENEWALS_PER_LEASE: u32 = 5;
/// How long the catalog is not told again that a source is warm.
const WARM_FOR: Duration = Duration::from_secs(600);
const CLUSTER_ROOTS: &str = "clusters";

/// How a node joins its cluster.
#[derive(Clone, Serialize, Deserialize)]
pub struct Membership {
    /// A `postgres://` URL.
    pub database: String,
    pub name: Option<String>,
    /// Where gateways reach it.
    pub url: String,
    /// The SHA-256 of its TLS certificate, in hexadecimal.
    pub certificate: Option<String>,
    pub lease_seconds: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Status {
    /// Changes when its sandboxes have been taken from it.
    epoch: i64,
    /// Counts the times that the catalog came back into reach.
    returns: u64,
    /// Whether the catalog has had a whole report, without which gateways place nothing here.
    has_joined: bool,
    is_cordoned: bool,
    is_leaving: bool,
}

impl Status {
    pub fn is_draining(&self) -> bool {
        self.is_cordoned || self.is_leaving
    }
}

/// A single server has one too, which never changes.
#[derive(Clone)]
pub struct ClusterLease(Arc<Shared>);

struct Shared {
    /// What the next renewal says.
    report: Mutex<Report>,
    is_urgent: Notify,
    status: watch::Sender<Status>,
    secret: Option<String>,
    warm: Mutex<(Instant, HashSet<String>)>,
    is_drain_over: RwLock<bool>,
    ended: CancellationToken,
}

impl ClusterLease {
    /// Joins the cluster, if there is one. [`Self::keep`] must then run.
    pub async fn begin(catalog: &Catalog, engine: Engine, host: &Host, cluster: Option<&Membership>) -> Result<Self> {
        let hostname = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let info = NodeInfo {
            id: catalog.node().to_owned(),
            name: cluster.and_then(|cluster| cluster.name.clone()).unwrap_or_else(hostname),
            url: cluster.map(|cluster| cluster.url.clone()),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            hypervisor: engine.to_string(),
            ..NodeInfo::default()
        };
        let report = Report {
            info,
            host: host.clone(),
            certificate: cluster.and_then(|cluster| cluster.certificate.clone()),
            lease_seconds: cluster.map_or(0, |cluster| cluster.lease_seconds),
        };
        let mut secret = None;
        let mut status = Status::default();
        if cluster.is_some() {
            let member = catalog.renew(&report).await?;
            status.epoch = member.epoch;
            status.is_cordoned = member.is_cordoned;
            secret = Some(catalog.secret().await?);
        }
        Ok(Self(Arc::new(Shared {
            report: Mutex::new(report),
            is_urgent: Notify::new(),
            status: watch::Sender::new(status),
            secret,
            warm: Mutex::new((Instant::now(), HashSet::new())),
            is_drain_over: RwLock::new(false),
            ended: CancellationToken::new(),
        })))
    }

    /// Renews the lease until [`Self::end`]. That is after the node has closed, since closing changes the catalog.
    pub async fn keep(self, catalog: Catalog) {
        self.0.ended.run_until_cancelled(self.renew(&catalog)).await;
    }

    async fn renew(&self, catalog: &Catalog) {
        let mut is_failing = false;
        let mut last_beats = None;
        loop {
            let wait = if is_failing { self.interval().min(Duration::from_millis(500)) } else { self.interval() };
            let _ = tokio::time::timeout(wait, self.0.is_urgent.notified()).await;
            let report = self.0.report.lock().clone();
            let had_lease = catalog.has_lease();
            let renewed = tokio::time::timeout(2 * self.interval(), catalog.renew(&report)).await;
            match renewed.unwrap_or_else(|_| Err(aenv_catalog::Error::Unreachable("it did not answer".to_owned()))) {
                Ok(member) => {
                    let has_returned = std::mem::take(&mut is_failing) || !had_lease;
                    if has_returned {
                        tracing::info!("renewed the lease again");
                    }
                    let is_behind = last_beats.replace(member.beats).is_some_and(|last| member.beats <= last);
                    // A later epoch means that the row was removed and made anew.
                    let has_lost_commits = is_behind && member.epoch <= self.epoch();
                    if has_lost_commits {
                        tracing::error!(
                            "the database has lost commits, as after a failover to an asynchronous standby; guests \
                             that it no longer knows will be ended"
                        );
                    }
                    self.0.status.send_if_modified(|status| {
                        let returns = status.returns + u64::from(has_returned || has_lost_commits);
                        let has_joined = status.has_joined || report.info.limit_bytes > 0;
                        let is_cordoned = member.is_cordoned;
                        let new = Status { epoch: member.epoch, returns, has_joined, is_cordoned, ..*status };
                        std::mem::replace(status, new) != new
                    });
                }
                Err(error) if !std::mem::replace(&mut is_failing, true) => {
                    tracing::warn!("cannot renew the lease, and will keep trying; guests run on: {error}");
                }
                Err(_) => {}
            }
        }
    }

    /// Stops renewing. A node that has been drained and `is_empty` also leaves the cluster at once.
    pub async fn end(&self, catalog: &Catalog, is_empty: bool) {
        self.0.ended.cancel();
        if is_empty
            && self.is_draining()
            && let Err(error) = catalog.evict(catalog.node(), None).await
        {
            tracing::warn!("cannot leave the cluster before the lease expires: {error}");
        }
    }

    pub fn interval(&self) -> Duration {
        Duration::from_secs(self.0.report.lock().lease_seconds.into()) / RENEWALS_PER_LEASE
    }

    pub fn identity(&self) -> NodeInfo {
        self.0.report.lock().info.clone()
    }

    /// Sets what renewals say from now on.
    pub fn report(&self, info: NodeInfo) {
        let mut report = self.0.report.lock();
        if (info.status, info.limit_bytes) != (report.info.status, report.info.limit_bytes) {
            self.0.is_urgent.notify_one();
        }
        report.info = info;
    }

    pub fn watch(&self) -> watch::Receiver<Status> {
        self.0.status.subscribe()
    }

    pub fn epoch(&self) -> i64 {
        self.0.status.borrow().epoch
    }

    pub fn is_draining(&self) -> bool {
        self.0.status.borrow().is_draining()
    }

    pub fn has_joined(&self) -> bool {
        self.0.status.borrow().has_joined
    }

    pub fn start_leaving(&self) {
        self.0.status.send_modify(|status| status.is_leaving = true);
    }

    /// Says that a drain has run out of time, so that no sandbox is sent away or started again any more.
    pub async fn end_drain(&self) {
        *self.0.is_drain_over.write().await = true;
    }

    /// Holds [`Self::end_drain`] up while the result lives. There is none once that has been called.
    pub async fn until_drain_ends(&self) -> Option<RwLockReadGuard<'_, bool>> {
        Some(self.0.is_drain_over.read().await).filter(|is_over| !**is_over)
    }

    pub fn secret(&self) -> Option<&str> {
        self.0.secret.as_deref()
    }

    /// Whether a cluster is yet to hear that this node has started `source`.
    pub fn is_news(&self, source: &str) -> bool {
        let mut warm = self.0.warm.lock();
        if warm.0.elapsed() > WARM_FOR {
            *warm = (Instant::now(), HashSet::new());
        }
        warm.1.insert(source.to_owned()) && self.0.secret.is_some()
    }

    /// The sources that [`Self::is_news`] has been asked about lately.
    pub fn warm(&self) -> Vec<String> {
        self.0.warm.lock().1.iter().cloned().collect()
    }
}

/// A node with a store of its own would record blobs as stored that no other could read. So the first node leaves a root
/// in its store, and names it in the catalog.
///
/// A node that has passed this before, as the file `note` records, also starts while the store is away. Otherwise its
/// sandboxes would be lost to a restart in an outage.
pub async fn check_store(catalog: &Catalog, store: &Store, location: &str, note: &Path) -> anyhow::Result<()> {
    let checked = compare_stores(catalog, store).await;
    let identity = format!("{location}\n{}", catalog.fact("store").await?.unwrap_or_default());
    let has_passed = std::fs::read_to_string(note).is_ok_and(|noted| noted == identity);
    match checked {
        // A full disk must not keep the server from starting.
        Ok(()) if !has_passed => drop(aenv_store::replace_file(note, identity, aenv_store::Outlast::Host)),
        Err(error) if has_passed && matches!(error.downcast_ref(), Some(aenv_store::Error::Unavailable(_))) => {
            tracing::warn!("starting without the store, which was the cluster's at the last start: {error:#}");
        }
        checked => checked?,
    }
    Ok(())
}

async fn compare_stores(catalog: &Catalog, store: &Store) -> anyhow::Result<()> {
    if catalog.fact("store").await?.is_some() {
        // Before any write, which would mark the mount point of a share that is not mounted as a store.
        let advice =
            "AENV_STORE is out of reach, or not the store that this cluster uses; give every node the same one";
        store.check_existing().await.context(advice)?;
    }
    let own = format!("{CLUSTER_ROOTS}/{}", aenv_api::id::short());
    store.put_root(&own, &Root { blobs: Vec::new(), body: serde_json::Value::Null }).await?;
    let agreed = catalog.agree_on("store", &own).await?;
    if agreed != own {
        store.delete_root(&own).await?;
    }
    let is_shared = store.get_root(&agreed).await?.is_some();
    ensure!(is_shared, "AENV_STORE is not the store that this cluster uses; give every node the same one");
    Ok(())
}
