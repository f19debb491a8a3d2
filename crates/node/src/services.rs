//! What all of a node's tasks share.

use std::{
    collections::{BTreeMap, HashSet},
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use aenv_api::template::RegistryCredentials;
use aenv_block::{Storage, Transport};
use aenv_catalog::{Build, Catalog, Database, Reference, Released};
use aenv_image::{AllowedRegistries, Image};
use aenv_net::Network;
use aenv_overlaybd::LayerWriter;
use aenv_store::{LocalBlobs, Pin, Pins, Store};
use aenv_vm::{Bounds, Engine, GuestFiles, Hypervisor, Staged};
use anyhow::{Context, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tokio::{
    process::Command,
    sync::{RwLock, Semaphore, mpsc},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use uuid::Uuid;

use crate::{
    Error, ErrorKind, Home, Result,
    blobs::{Logins, sync},
    cluster::{Membership, Tenure},
    collector::Collector,
    density::{Admission, Gauge, Governor, Limits, Ticket},
    pool::Pool,
    publisher::Publisher,
    snapshot::Pinned,
    turns::Turns,
};

/// The size of every modules drive, so that a machine can be made before it is known which one it gets.
pub const MODULES_SIZE: u64 = 1 << 30;

#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    pub engine: Engine,
    /// The hypervisor's binary.
    pub hypervisor: PathBuf,
    /// Replaces the kernel from `aenv setup`.
    pub kernel: Option<PathBuf>,
    pub pool_size: usize,
    /// What every sandbox may reach.
    #[serde(skip)]
    pub endpoints: Vec<aenv_net::Endpoint>,
    #[serde(skip)]
    pub build_limits: crate::BuildLimits,
    #[serde(skip)]
    pub registries: AllowedRegistries,
    /// Stands in for Docker Hub.
    #[serde(skip)]
    pub mirror: Option<String>,
    #[serde(skip)]
    pub limits: Limits,
    /// Absent for a single server, whose catalog is in its home.
    pub cluster: Option<Membership>,
    /// A directory, or `s3://bucket/prefix`.
    pub store: String,
    pub cache_size: u64,
    pub disk_transport: Transport,
    /// Leaves the block server's settings and the store as they are, for a node that only stops things.
    #[serde(skip)]
    pub stopping: bool,
    /// The `aenv` binary, for the roles that are processes of their own.
    #[serde(skip)]
    pub program: PathBuf,
    /// The guest agent's binary.
    #[serde(skip)]
    pub agent: &'static [u8],
}

impl Config {
    /// What the server that last used an active home ran with.
    pub fn last_used(home: &Home) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(home.run().join("config.json")).ok()?).ok()
    }
}

pub struct Services {
    pub home: Home,
    pub catalog: Catalog,
    pub tenure: Tenure,
    pub pins: Pins,
    pub block: aenv_block::Client,
    pub network: Network,
    pub hypervisor: Hypervisor,
    pub guest: Arc<GuestFiles>,
    /// The modules of the kernel that guests boot now.
    pub modules: Pin,
    pub pool: Pool,
    pub limits: Limits,
    pub bounds: Bounds,
    pub registries: AllowedRegistries,
    pub mirror: Option<String>,
    /// How many sandboxes have ended here since the server started, by the code of the cause.
    pub endings: parking_lot::Mutex<BTreeMap<&'static str, u64>>,
    pub can_stage: bool,
    pub gauge: Gauge,
    pub admission: Admission,
    pub governor: Governor,
    pub program: PathBuf,
    /// Work that no request waits for, but closing does.
    pub jobs: TaskTracker,
    /// Bounds the merges that run at once.
    pub merging: Semaphore,
    pub turns: Turns,
    pub store: Store,
    pub publisher: Publisher,
    pub logins: Logins,
    /// Orders telling the block server where a blob is after telling it to forget.
    pub locating: RwLock<()>,
    /// The blobs that a shared catalog knows this node to be reading.
    pub held: parking_lot::Mutex<HashSet<Uuid>>,
    pub closing: CancellationToken,
    pub collector: Collector,
}

impl Services {
    /// Also returns the blobs that may have become garbage, for the collector.
    pub async fn open(home: Home, config: Config) -> anyhow::Result<(Arc<Self>, mpsc::UnboundedReceiver<Uuid>)> {
        let is_local = Home::catalog_file(home.root()).exists();
        ensure!(
            config.cluster.is_none() || !is_local,
            "{} has a catalog of its own; move it into the database with `aenv migrate`, or use another home",
            home.root().display()
        );
        ensure!(
            config.cluster.is_some() || is_local || !home.root().join("node-id").exists(),
            "{} is the home of a cluster's node; set AENV_DATABASE, or use another home",
            home.root().display()
        );
        let (store, logins) =
            (Store::open(&config.store).await?, Logins::open(home.secrets().join("registries.json"))?);
        let hypervisor = Hypervisor::new(config.engine, &config.hypervisor)?;
        let initramfs = home.local().join("initramfs");
        let guest = GuestFiles::prepare(&home.root().join("guest"), config.kernel.as_deref(), config.agent, initramfs)?;
        let catalog = Catalog::open(&match &config.cluster {
            Some(cluster) => Database::Postgres { url: cluster.database.clone(), node: Some(home.node_id()?) },
            None => Database::Sqlite(Home::catalog_file(home.root())),
        })
        .await?;
        let tenure = Tenure::begin(&catalog, &store, &hypervisor, &config).await?;
        let held = catalog.held().await?.into_iter().collect::<HashSet<_>>().into();
        let (pins, candidates) = Pins::new(LocalBlobs::open(&home.local())?);
        let modules = import_modules(&catalog, &pins, &guest.modules).await?;

        let was_active = home.is_active()?;
        let engine = Config::last_used(&home).map_or(config.engine, |last| last.engine);
        ensure!(engine == config.engine, "sandboxes may be running here on the {engine} engine; run `aenv stop` first");
        home.activate()?;
        let host = async {
            fs_err::write(home.run().join("config.json"), serde_json::to_vec(&config)?)?;
            let network =
                Network::open(&home.network(), &config.endpoints).await?.with_rate(config.limits.network_rate);
            let bounds = open_bounds(&home).await?;
            let paths = aenv_block::Paths { run: home.run().join("block"), local: home.local() };
            let mut keeper = Command::new(&config.program);
            keeper.arg0("aenv").arg("block-server").arg(&paths.run).arg(&paths.local).env_clear();
            let block = aenv_block::Client::start(paths, keeper).await?;
            if !config.stopping
                && let Err(error) = block.configure(storage(&home, &config)).await
            {
                if !was_active {
                    block.stop().await?;
                }
                return Err(error);
            }
            anyhow::Ok((network, bounds, block))
        };
        let (network, bounds, block) = match host.await {
            Err(error) if !was_active => {
                recorded_bounds(&home).unwrap_or_default().remove().await;
                let _ = (Network::remove(&home.network()).await, home.deactivate());
                return Err(error);
            }
            result => result?,
        };
        let gauge = Gauge::new(config.limits.memory, config.engine, home.local());
        let services = Self {
            admission: Admission::new(gauge.read().0, gauge.least_guest),
            governor: Governor::default(),
            can_stage: Staged::works_in(&home.machines()),
            limits: config.limits,
            registries: config.registries,
            mirror: config.mirror,
            endings: Default::default(),
            gauge,
            bounds,
            collector: Collector::default(),
            publisher: Publisher::default(),
            locating: RwLock::default(),
            jobs: TaskTracker::new(),
            pool: Pool::new(config.pool_size),
            program: config.program,
            guest: Arc::new(guest),
            merging: Semaphore::new(4),
            turns: Turns::default(),
            closing: CancellationToken::new(),
            home,
            catalog,
            tenure,
            held,
            pins,
            block,
            network,
            hypervisor,
            modules,
            store,
            logins,
        };
        Ok((Arc::new(services), candidates))
    }

    /// Waits for background work. With `everything`, also ends what would outlive the server.
    pub async fn close(&self, everything: bool) -> anyhow::Result<()> {
        self.pool.close();
        self.jobs.close();
        self.jobs.wait().await;
        self.collector.finish().await;
        self.tenure.end(&self.catalog, everything).await;
        self.catalog.close().await;
        if everything {
            self.block.stop().await?;
            Network::remove(&self.home.network()).await?;
            self.bounds.remove().await;
            self.home.deactivate()?;
        }
        Ok(())
    }

    /// Runs work that goes on if its caller leaves, and is given up if the server stops.
    pub async fn detach<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        self.jobs.spawn(self.closing.clone().run_until_cancelled_owned(work)).await?.ok_or_else(Error::closing)?
    }

    /// Reads the manifest of an image that a client has named.
    pub async fn image(&self, name: &str, credentials: Option<RegistryCredentials>) -> Result<Image> {
        self.registries.check(name)?;
        Ok(match self.mirror.as_ref().and_then(|mirror| aenv_image::mirrored(name, mirror)) {
            // The client's login is Docker Hub's.
            Some(name) => Image::from_registry(&name, None).await?,
            None => Image::from_registry(name, credentials).await?,
        })
    }

    /// Waits for room to start a sandbox.
    pub async fn admit(&self) -> Result<Ticket> {
        self.closing
            .run_until_cancelled(self.admission.admit(self.limits.queue_timeout))
            .await
            .ok_or_else(Error::closing)?
    }

    pub async fn find_build(&self, name: &str) -> Result<(Build, Arc<Pinned>)> {
        let mut previous = None;
        loop {
            let build = self.catalog.build(Reference::parse(name)).await?.ok_or_else(|| Error::no_template(name))?;
            match Pinned::locate(self, build.snapshot.clone()).await {
                Ok(snapshot) => return Ok((build, snapshot)),
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                // It may have been replaced or deleted just now.
                Err(_) if previous.replace(build.snapshot.id) != Some(build.snapshot.id) => {}
                Err(error) => return Err(anyhow!("'{name}' is damaged; delete it and make it again: {error}").into()),
            }
        }
    }

    pub async fn find_snapshot(&self, id: Uuid) -> Result<Arc<Pinned>> {
        let snapshot = self.catalog.snapshot(id).await?.with_context(|| format!("the catalog lacks snapshot {id}"))?;
        Pinned::locate(self, snapshot).await.map_err(|error| match error.kind {
            ErrorKind::Unavailable => error,
            _ => anyhow!("its snapshot is damaged, so it can only be deleted: {error}").into(),
        })
    }

    /// Follows every change to the catalog: frees what it let go of, and has the rest stored.
    pub fn release(&self, released: Released) {
        self.publisher.wake();
        released.builds.iter().for_each(|build| self.pool.discard(*build));
        released.blobs.iter().for_each(|blob| self.pins.suspect(*blob));
    }
}

/// The cgroups stay where the first server made them, since the hypervisors in them outlive it.
async fn open_bounds(home: &Home) -> anyhow::Result<Bounds> {
    if let Some(bounds) = recorded_bounds(home).filter(|bounds| bounds.create().is_ok()) {
        return Ok(bounds);
    }
    let bounds = Bounds::named(&format!("aenv-{}", aenv_api::id::short()));
    fs_err::write(home.run().join("cgroups.json"), serde_json::to_vec(&bounds)?)?;
    if let Err(error) = bounds.create() {
        tracing::warn!("sandboxes get no bounds on CPU time or threads: {error}; see `aenv doctor`");
        bounds.remove().await;
        return Ok(Bounds::default());
    }
    Ok(bounds)
}

fn recorded_bounds(home: &Home) -> Option<Bounds> {
    serde_json::from_slice(&std::fs::read(home.run().join("cgroups.json")).ok()?).ok()
}

fn storage(home: &Home, config: &Config) -> Storage {
    let variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    Storage {
        store: config.store.clone(),
        cache: home.root().join("cache"),
        cache_size: config.cache_size,
        environment: variables.filter(|(name, _)| aenv_block::is_passed_on(name)).collect(),
        transport: config.disk_transport,
    }
}

/// The modules drive as a layer, which snapshots can keep after `aenv setup` has replaced the file.
async fn import_modules(catalog: &Catalog, pins: &Pins, image: &Path) -> anyhow::Result<Pin> {
    let mut file = fs_err::File::open(image).context("the guest's modules are missing; run `aenv setup`")?;
    let metadata = file.metadata()?;
    let input = format!(
        "modules {} {} on {}",
        metadata.len(),
        jiff::Timestamp::try_from(metadata.modified()?)?,
        catalog.node()
    );
    let known = catalog.conversion(&input).await?.and_then(|blob| pins.pin(blob).ok());
    if let Some(pin) = known.filter(|pin| pin.size().is_some()) {
        return Ok(pin);
    }
    let pin = pins.reserve();
    pins.blobs().create(pin.id(), |layer| {
        // Without an ID inside, every server makes the same bytes, which the store keeps once.
        let mut writer = LayerWriter::create(layer, Uuid::nil(), MODULES_SIZE)?;
        let mut buffer = vec![0; 1 << 20];
        for offset in (0..metadata.len()).step_by(buffer.len()) {
            let piece = &mut buffer[..(metadata.len() - offset).min(1 << 20) as usize];
            file.read_exact(piece)?;
            writer.write_sparse(offset, piece)?;
        }
        writer.finish()
    })?;
    sync(pins.blobs(), [pin.id()]).await?;
    catalog.put_conversion(&input, pin.id()).await?;
    Ok(pin)
}
