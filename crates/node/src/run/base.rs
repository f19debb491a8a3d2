//! Base snapshots: guests that have booted, and have yet to read their root disk.
//!
//! One serves every disk of the usual size, so no image is booted. Each node makes its own, one for each size of guest,
//! and keeps it pinned, so a start never waits for the store on its account. A file in the home describes each. Nothing
//! depends on those files, since the snapshots of sandboxes list the layers that they share with a base.

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_catalog::Snapshot;
use aenv_store::{
    Manifest, Outlast,
    manifest::{Disk, VERSION},
};
use aenv_vm::Shape;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{capture::Contents, guest::RunFactory, memory::Then};
use crate::{
    background::Background,
    blobs::Pinned,
    error::{Context, Result},
    interrupt::Interrupt,
    keyed_locks::KeyedLocks,
    machine::{Paging, has_usual_disks},
    phases::Phases,
};

/// How many sizes keep their base. Each takes some tens of MiB of disk.
const MOST_BASES: usize = 16;
/// A guest that fails to wake may as well have a bad disk, so bases are given up for that at most once in this time.
const SUSPECT_EVERY: Duration = Duration::from_secs(300);

pub struct Bases {
    factory: Arc<RunFactory>,
    background: Background,
    directory: PathBuf,
    /// A digest of all that a booted guest depends on. A base that was made from anything else is not used.
    inputs: String,
    /// The least recently used first.
    known: Mutex<VecDeque<Arc<Pinned>>>,
    making: KeyedLocks,
    last_suspected: Mutex<Option<Instant>>,
}

#[derive(Serialize, Deserialize)]
struct Description {
    inputs: String,
    manifest: Manifest,
}

/// Whether a snapshot without memory can start from a base. Devices and boot arguments are fixed once a guest has booted.
pub fn fits_base(manifest: &Manifest) -> bool {
    manifest.memory.is_none() && has_usual_disks(manifest) && manifest.boot_arguments.is_empty()
}

/// The disk of `snapshot` under the memory of `base`.
pub fn on_base(factory: &RunFactory, snapshot: &Pinned, base: &Pinned) -> Result<Pinned> {
    let manifest = Manifest { memory: base.manifest.memory.clone(), ..snapshot.manifest.clone() };
    Pinned::new(&factory.pins, Snapshot { id: snapshot.id, manifest })
}

impl Bases {
    /// Pins those that an earlier server made, so it must come before the collector's first look.
    pub fn open(factory: Arc<RunFactory>, background: Background, directory: PathBuf, inputs: String) -> Self {
        let mut known = VecDeque::new();
        for file in std::fs::read_dir(&directory).into_iter().flatten().flatten() {
            let description = std::fs::read(file.path()).ok().and_then(|json| serde_json::from_slice(&json).ok());
            let current = description.filter(|description: &Description| description.inputs == inputs);
            match current.and_then(|description| Pinned::create(&factory.pins, description.manifest).ok()) {
                Some(base) => known.push_back(Arc::new(base)),
                None => drop(std::fs::remove_file(file.path())),
            }
        }
        Self {
            factory,
            background,
            directory,
            inputs,
            known: Mutex::new(known),
            making: KeyedLocks::default(),
            last_suspected: Mutex::default(),
        }
    }

    pub fn find(&self, shape: Shape) -> Option<Arc<Pinned>> {
        let mut known = self.known.lock();
        let position = known.iter().position(|base| base.shape() == shape)?;
        let base = known.remove(position)?;
        known.push_back(base.clone());
        Some(base)
    }

    /// Makes it if there is none, once however many ask. The caller must have room for a guest.
    pub async fn get(self: &Arc<Self>, shape: Shape, phases: &Phases) -> Result<Arc<Pinned>> {
        if let Some(base) = self.find(shape) {
            return Ok(base);
        }
        let base = self.background.detach(Box::pin(self.clone().make_once(shape))).await?;
        phases.mark("boot");
        Ok(base)
    }

    /// Gives up one that cannot be loaded, so that the next start makes another.
    pub fn forget(&self, base: &Pinned) {
        let mut known = self.known.lock();
        if let Some(position) = known.iter().position(|known| known.id == base.id) {
            known.remove(position);
            let _ = std::fs::remove_file(self.path(base.shape()));
        }
    }

    /// Gives up, and returns, the base that a guest was started on, if it was and none has been suspected lately.
    pub fn suspect(&self, origin: &Manifest) -> Option<Arc<Pinned>> {
        let base = self.known.lock().iter().find(|base| base.manifest.memory == origin.memory)?.clone();
        let mut last = self.last_suspected.lock();
        if last.is_some_and(|time| time.elapsed() < SUSPECT_EVERY) {
            return None;
        }
        *last = Some(Instant::now());
        self.forget(&base);
        Some(base)
    }

    async fn make_once(self: Arc<Self>, shape: Shape) -> Result<Arc<Pinned>> {
        let _making = self.making.take(format!("{shape:?}")).await;
        if let Some(base) = self.find(shape) {
            return Ok(base);
        }
        let base = Arc::new(self.make(shape).await?);
        let bases = self.clone();
        let manifest = base.manifest.clone();
        if let Err(error) = tokio::task::spawn_blocking(move || bases.describe(shape, manifest)).await? {
            tracing::warn!("the next server will have to boot a guest of this size again: {error}");
        }
        let oldest = {
            let mut known = self.known.lock();
            known.push_back(base.clone());
            known.front().filter(|_| known.len() > MOST_BASES).cloned()
        };
        if let Some(oldest) = oldest {
            self.forget(&oldest);
        }
        Ok(base)
    }

    async fn make(&self, shape: Shape) -> Result<Pinned> {
        let pins = &self.factory.pins;
        let empty = Arc::new(Pinned::create(pins, without_layers(shape))?);
        let phases = Phases::start();
        let machine = self.factory.machines.of(&empty, Paging::Shared, &phases).await?;
        machine.booted().await?;
        let mut run = self.factory.start(machine, empty, &Interrupt::default())?;
        let saved = run.capture(Contents::Everything, Then::Stop, &phases).await?;
        let mut manifest = saved.manifest.clone();
        if let Some(memory) = &mut manifest.memory {
            memory.template_layers = memory.layers.len();
            // What a boot touches says nothing of what a start will.
            memory.wake_trace = None;
        }
        Pinned::create(pins, manifest)
    }

    fn describe(&self, shape: Shape, manifest: Manifest) -> Result<()> {
        let json = serde_json::to_vec(&Description { inputs: self.inputs.clone(), manifest });
        fs_err::create_dir_all(&self.directory)?;
        aenv_store::replace_file(&self.path(shape), json.map_err(std::io::Error::from)?, Outlast::Host)
            .context("cannot describe its base snapshot")
    }

    fn path(&self, shape: Shape) -> PathBuf {
        self.directory.join(format!("{}-cpus-{}-mib.json", shape.cpus, shape.memory_mib))
    }
}

fn without_layers(shape: Shape) -> Manifest {
    Manifest {
        version: VERSION,
        cpus: shape.cpus,
        memory_mib: shape.memory_mib,
        disk: Disk { size: aenv_image::DISK_SIZE, room: None, layers: Vec::new(), image_layers: 0 },
        drives: Vec::new(),
        boot_arguments: String::new(),
        memory: None,
        defaults: Default::default(),
        image: None,
        startup: None,
    }
}
