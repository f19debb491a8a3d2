//! Opening a node, which wires its layers together from the bottom up, and closing it.
//!
//! Opening waits for no guest, and needs no free space on a home that has been used before.

use std::{sync::Arc, time::Duration};

use aenv_catalog::Catalog;
use aenv_net::Network;
use aenv_store::{LocalBlobs, Pins, Store};
use aenv_vm::{GuestFiles, Hypervisor};
use anyhow::Result;

use super::{
    catalog::{database, open_catalog},
    host::Host,
    making::wire_making,
    parts::{Base, Guests, Making, Node, Parts, Storage},
    statistics::Statistics,
};
use crate::{
    background::Background,
    blobs::{Blobs, Collector, Logins, Merger, Publisher, collect_store_periodically, import_modules},
    capacity::{Admission, Gauge},
    cluster::Member,
    cluster_lease::{ClusterLease, check_store},
    config::{Config, Tuning},
    egress::{EgressProxy, require_key_of_running},
    expiry::expire_paused,
    governor::Governor,
    home::Home,
    hooks::Hooks,
    machine::{Allocator, Machines, Platform, Pool, PoolSize},
    preparation::Upkeep,
    quota::Quotas,
    run::{Bases, LayerStore, MemorySavers, Orphanage, RunFactory, Runner, volume_patience},
    sandbox::{Ender, Handover, Reclaimer, Records, Roles, Sandboxes, Saver, Starter, VolumeSaver, recover},
    template::{ListPuller, StartCounts, Sweeper},
    vault::Keyring,
    volume::{Mounter, SpareGuests, Volumes},
};

/// The longest that a request waits for its sandbox's guest to be adopted.
const ADOPTION_PATIENCE: Duration = Duration::from_secs(30);
/// How long a server that stops waits to store its last counts of starts.
const COUNTS_WITHIN: Duration = Duration::from_secs(2);

impl Node {
    /// Opens a home, and takes over the sandboxes that an earlier server left running in it.
    pub async fn open(home: Home, config: Config) -> Result<Self> {
        Self::open_with(home, config, Tuning::default()).await
    }

    pub async fn open_with(home: Home, config: Config, tuning: Tuning) -> Result<Self> {
        let (base, storage, platform) = open_base(home, &config, &tuning).await?;
        let network = platform.network.clone();
        let guests = wire_guests(&base, &storage, platform, &config, &tuning);
        let making = wire_making(&base, &storage, &guests, &config, &tuning).await;

        let origins = &making.origins;
        let volumes = Arc::new(Volumes::new(base.catalog.clone(), storage.blobs.clone(), origins.clone()));
        let spare_guests =
            SpareGuests::new(volumes.clone(), origins.clone(), guests.runner.clone(), base.background.clone());

        let records = Records::new(base.catalog.clone(), storage.blobs.clone());
        let roles = wire_roles(&base, &storage, &guests, &making, &volumes, &records, &tuning);
        let ender = roles.ender.clone();
        let sandboxes = Sandboxes::new(roles);
        for (record, orphan) in recover(&records, &guests.orphanage).await? {
            sandboxes.adopt(record, orphan);
        }
        // Only now does every layer that a guest needs have its pin.
        if let Err(error) = storage.blobs.suspect_all() {
            tracing::warn!("cannot look for unused data: {error}");
        }

        let Guests { gauge, admission, allocator, pool, .. } = guests;
        let governor = Arc::new(Governor::new(
            gauge,
            admission.clone(),
            pool.clone(),
            sandboxes.clone(),
            config.limits,
            config.engine,
        ));
        let member = Arc::new(Member::new(
            base.catalog.clone(),
            base.lease.clone(),
            sandboxes.clone(),
            storage.blobs.clone(),
            storage.publisher.clone(),
            pool.clone(),
            admission.clone(),
            base.background.clone(),
        ));
        let parts = Parts {
            statistics: Statistics::new(&base.host.home),
            pauses_on_timeout: tuning.pauses_on_timeout,
            base,
            storage,
            making,
            volumes,
            spare_guests,
            admission,
            pool,
            records,
            ender,
            sandboxes,
            governor,
            member,
        };
        start_loops(&parts, &allocator, &tuning, config.stopping);
        let Base { host, background, .. } = &parts.base;
        supervise(background, "firewall", &network, Network::keep_connected);
        if let Some(upkeep) = Upkeep::new(&host.home, &config, &tuning.host).filter(|_| !config.stopping) {
            supervise(background, "kernel settings", &upkeep, Upkeep::run);
        }
        let catalog = parts.base.catalog.clone();
        Ok(Self(Arc::new(parts), catalog))
    }

    /// Finishes the requests under way. Running sandboxes carry on, for the next server to take over; if there are
    /// none, nothing is left on the host. Returns how many there are.
    pub async fn close(self) -> Result<usize> {
        let Parts { base, storage, making, pool, sandboxes, .. } = &*self.0;
        base.background.start_closing();
        let left_running = sandboxes.finished().await;
        pool.close();
        base.background.wait_for_jobs().await;
        let _ = tokio::time::timeout(COUNTS_WITHIN, making.starts.store()).await;
        storage.collector.finish().await;
        base.lease.end(&base.catalog, left_running == 0).await;
        base.catalog.close().await;
        if left_running == 0 {
            base.egress.stop().await?;
            base.host.clear().await?;
        }
        Ok(left_running)
    }

    /// Fails while the node cannot do its work: its block server does not answer, or one of its loops has died.
    pub async fn check_ready(&self) -> crate::error::Result<()> {
        self.0.base.background.check()?;
        // Anyone may ask, and the block server's own error quotes its log.
        let silent = "the block server does not answer; see `run/block/log` in the server's home";
        self.0.base.host.block.check().await.map_err(|_| crate::error::Error::unavailable(silent))
    }

    pub fn catalog(&self) -> &Catalog {
        &self.1
    }

    pub fn home(&self) -> &Home {
        &self.0.base.host.home
    }
}

/// Does all that can fail for a wrong setting before anything is set up on the host.
async fn open_base(home: Home, config: &Config, tuning: &Tuning) -> Result<(Base, Storage, Platform)> {
    let database = database(&home, config)?;
    let store = Store::open(&config.store).await?.remembered_in(&home.local());
    let logins = Logins::open(home.secrets().join("registries.json"))?;
    let mut hypervisor = Hypervisor::new(config.engine, &config.hypervisor)?;
    if let Some(template) = &tuning.host.cpu_template {
        hypervisor = hypervisor.with_cpu_template(template.clone())?;
    }
    if tuning.host.async_disks {
        hypervisor = hypervisor.with_async_disks()?;
    }
    // The initramfs goes to the home's tmpfs, so that a full disk cannot keep the server from starting.
    let guest = GuestFiles::find(&home.guest(), config.kernel.as_deref(), home.run().join("initramfs"))?;
    let catalog = open_catalog(&database, &tuning.cluster).await?;
    let key_file = home.secrets().join("secrets-key");
    let keyring = Arc::new(Keyring::new(tuning.secrets_key.clone(), key_file, config.cluster.is_some()));
    if !config.stopping {
        require_key_of_running(&catalog, &keyring).await?;
    }
    let background = Background::default();
    if config.cluster.is_some() && !config.stopping {
        check_store(&catalog, &store, &config.store, &home.root().join("checked-store")).await?;
    }
    if config.cluster.is_none() {
        remember_used_store(&catalog, &store).await?;
    }
    let lease = ClusterLease::begin(&catalog, config.engine, hypervisor.host(), config.cluster.as_ref()).await?;
    if config.cluster.is_some() {
        let renewal = (lease.clone(), catalog.clone());
        background.supervise_to_its_end("lease", move || renewal.0.clone().keep(renewal.1.clone()));
    }
    let (pins, candidates) = Pins::new(LocalBlobs::open(&home.local())?);
    let modules = import_modules(&catalog, &pins, &guest.modules).await?;

    if let Err(error) = catalog.cancel_reservation(None).await {
        tracing::error!("starts that the last server left unfinished still count toward their teams' quotas: {error}");
    }
    let quotas = Arc::new(Quotas::new(catalog.clone(), background.clone(), tuning.history_retention));

    let (host, network) = Host::open(home, config, tuning, &guest).await?;
    let egress = Arc::new(EgressProxy::open(&host.home, config, catalog.clone(), keyring.clone(), network.clone())?);
    let blobs = Arc::new(Blobs::open(catalog.clone(), pins, host.block.clone(), logins, background.clone()).await?);
    let publisher = Publisher::new(catalog.clone(), store.clone(), blobs.clone(), lease.clone(), background.clone());
    let collector = Collector::new(catalog.clone(), blobs.clone(), candidates, background.clone());
    let storage = Storage { store, blobs, publisher: Arc::new(publisher), collector: Arc::new(collector) };
    let platform =
        Platform { hypervisor, network, guest: Arc::new(guest), modules, disk_rate: config.limits.disk_rate };
    let hooks = Arc::new(Hooks::new(&host.home, tuning.custom_extension.clone()));
    Ok((Base { host, catalog, lease, background, quotas, keyring, egress, hooks }, storage, platform))
}

/// The first release kept no note of its store, so the catalog has to tell that an empty directory is a share that is
/// not mounted. It is asked only once, as an operator deletes the note to begin an empty store.
async fn remember_used_store(catalog: &Catalog, store: &Store) -> Result<()> {
    if catalog.fact("store_remembered").await?.is_some() {
        return Ok(());
    }
    if catalog.has_stored_blobs().await? {
        store.remember();
    }
    // A full disk must not keep the server from starting.
    let _ = catalog.agree_on("store_remembered", "").await;
    Ok(())
}

fn wire_guests(base: &Base, storage: &Storage, platform: Platform, config: &Config, tuning: &Tuning) -> Guests {
    let Base { host: Host { home, bounds, block }, hooks, background, .. } = base;
    let blobs = &storage.blobs;
    let gauge = Gauge::new(config.limits.memory, config.engine, home.local());
    let gauge = Arc::new(gauge.with_disk_reserve(tuning.host.disk_reserve));
    let admission = Arc::new(Admission::new(gauge.read().0, gauge.start_cost(), config.limits.queue_timeout));
    let allocator =
        Allocator::new(home, block.clone(), gauge.clone(), bounds.clone(), hooks.clone(), background.clone());
    let allocator = Arc::new(allocator);
    let boot_inputs = platform.boot_inputs();
    let machines =
        Arc::new(Machines::new(platform, allocator.clone(), block.clone(), blobs.clone(), background.clone()));
    let size = PoolSize { least: config.pool_size, most: tuning.pool_limit };
    let pool = Arc::new(Pool::new(size, machines.clone(), admission.clone(), background.clone()));

    let merger = Merger::new(block.clone(), blobs.pins().clone(), background.clone());
    let savers =
        MemorySavers::new(config.engine, block.clone(), blobs.local().clone(), admission.clone(), &home.machines());
    let layers = LayerStore::new(blobs.clone(), block.clone(), merger, savers, gauge.clone());
    let factory =
        Arc::new(RunFactory::new(machines.clone(), block.clone(), blobs.pins().clone(), layers, tuning.agent_timeout));
    let bases = Bases::open(factory.clone(), background.clone(), home.bases(), boot_inputs);
    let runner = Arc::new(Runner::new(factory.clone(), bases, pool.clone(), admission.clone()));
    let orphanage = Orphanage::new(factory, allocator.clone(), blobs.clone());
    Guests { gauge, admission, allocator, machines, pool, runner, orphanage }
}

fn wire_roles(
    base: &Base,
    storage: &Storage,
    guests: &Guests,
    making: &Making,
    volumes: &Arc<Volumes>,
    records: &Records,
    tuning: &Tuning,
) -> Roles {
    let Guests { admission, machines, pool, runner, .. } = guests;
    let blobs = &storage.blobs;
    let ender = Arc::new(Ender::new(records.clone(), pool.clone()));
    let mounter = Arc::new(Mounter::new(base.catalog.clone(), volumes.clone()));
    let starter = Arc::new(Starter::new(
        records.clone(),
        ender.clone(),
        blobs.clone(),
        runner.clone(),
        admission.clone(),
        base.quotas.clone(),
        mounter.clone(),
        base.egress.clone(),
        base.hooks.clone(),
        base.background.clone(),
    ));
    let saver = Saver::new(
        records.clone(),
        ender.clone(),
        starter.clone(),
        blobs.clone(),
        runner.clone(),
        pool.clone(),
        making.templates.clone(),
    );
    let reclaimer = Reclaimer::new(records.clone(), ender.clone(), starter.clone(), blobs.clone());
    let handover = Handover::new(
        base.catalog.clone(),
        records.clone(),
        base.lease.clone(),
        storage.publisher.clone(),
        machines.clone(),
    );
    Roles {
        records: records.clone(),
        ender,
        starter,
        saver,
        reclaimer,
        handover,
        volumes: VolumeSaver::new(mounter, volume_patience(tuning.agent_timeout)),
        background: base.background.clone(),
        adoption_patience: tuning.agent_timeout.min(ADOPTION_PATIENCE),
        reprieve: tuning.agent_timeout,
    }
}

/// A node that `is_stopping` only pauses what runs, so it leaves the store and its cluster alone.
fn start_loops(parts: &Parts, allocator: &Arc<Allocator>, tuning: &Tuning, is_stopping: bool) {
    let Parts {
        base: Base { catalog, background, quotas, egress, .. },
        storage,
        making,
        pool,
        sandboxes,
        governor,
        member,
        ..
    } = parts;
    let (collector, ended_retention) = (storage.collector.clone(), tuning.ended_retention);
    background.supervise_to_its_end("collector", move || collector.clone().run(ended_retention));
    supervise(background, "pool", pool, Pool::expire);
    supervise(background, "disk check", allocator, Allocator::end_those_with_faults);
    let expiry = (catalog.clone(), sandboxes.clone());
    supervise(background, "expiry", &expiry, |(catalog, sandboxes)| expire_paused(catalog, sandboxes));
    if is_stopping {
        return;
    }
    supervise(background, "clean-up", &making.sweeper, Sweeper::run);
    supervise(background, "list pulls", &making.lists, ListPuller::run);
    supervise(background, "start counts", &making.starts, StartCounts::keep_storing);
    supervise(background, "storage quotas", quotas, Quotas::keep_measuring);
    supervise(background, "history", quotas, Quotas::keep_history);
    supervise(background, "egress proxy", egress, EgressProxy::keep_running);
    supervise(background, "egress answers", egress, EgressProxy::keep_answering);
    supervise(background, "governor", governor, Governor::run);
    supervise(background, "publisher", &storage.publisher, Publisher::run);
    let collection = (catalog.clone(), storage.store.clone());
    supervise(background, "store clean-up", &collection, |(catalog, store)| collect_store_periodically(catalog, store));
    if catalog.is_shared() {
        supervise(background, "report", member, Member::keep_reporting);
        supervise(background, "reconciliation", member, Member::keep_tidy);
        supervise(background, "drain", member, Member::keep_drained);
    }
}

/// Each start of the loop gets its own handle on `owner`.
fn supervise<T, F>(background: &Background, name: &'static str, owner: &T, run: fn(T) -> F)
where
    T: Clone + Send + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    let owner = owner.clone();
    background.supervise(name, move || run(owner.clone()));
}
