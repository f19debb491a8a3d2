//! Performing a build's actions. Each starts from a disk and leaves another, which is cached.

use std::{collections::BTreeMap, sync::Arc};

use aenv_api::{
    build::{BuildPlan, Level, MountKind},
    control::ProcessDefaults,
};
use aenv_store::{
    Manifest,
    manifest::{Disk, Drive},
};
use aenv_vm::Shape;
use serde::Serialize;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{
    accounts,
    action::{Action, State},
    builder::Builder,
    copy::{self, Origin},
    log::Log,
    run::{Command, Mount, Surroundings},
};
use crate::{
    blobs::{Pinned, ids},
    error::{Error, Result},
    template::{guest::Guest, mask::Mask},
};

/// Changes whenever the same action would leave a different disk.
const CACHE_VERSION: u32 = 2;
/// Firecracker has interrupt lines for 17 devices, of which every guest needs four.
pub const MOST_DRIVES: usize = 13;

pub struct Steps<'a> {
    builder: &'a Builder,
    plan: &'a BuildPlan,
    shape: Shape,
    log: &'a Log,
    mask: Option<Mask>,
    /// The guest of the latest action, which the next one uses if it starts from the same disk.
    worker: Option<(Arc<Pinned>, Guest)>,
    /// Likewise, the guest that was last copied from.
    donor: Option<(Arc<Pinned>, Guest)>,
    /// The cache mounts that this build has used, by their keys.
    caches: BTreeMap<String, Arc<Pinned>>,
}

/// A disk that a step mounts. What the step writes to it is dropped, unless it is a cache's.
struct Mounted {
    disk: Arc<Pinned>,
    cache_key: Option<String>,
}

impl<'a> Steps<'a> {
    pub fn new(builder: &'a Builder, plan: &'a BuildPlan, shape: Shape, log: &'a Log) -> Result<Self> {
        let mask = Mask::of(plan.secrets.values().map(|secret| &secret.0[..]))?;
        Ok(Self { builder, plan, shape, log, mask, worker: None, donor: None, caches: BTreeMap::new() })
    }

    /// `finished` has the earlier stages, by index.
    pub async fn apply(&mut self, state: &mut State, action: &Action, finished: &BTreeMap<usize, State>) -> Result<()> {
        let sources = Vec::from_iter(action.stages().into_iter().map(|index| finished[&index].disk.clone()));
        // Layers stand for their contents, so a step that ran again leaves nothing after it cached.
        let source_layers = Vec::from_iter(sources.iter().map(|disk| layers(disk)));
        let key = key(&(layers(&state.disk), source_layers, action, self.plan.docker));
        if !state.forced
            && let Some(disk) = self.cached(&key).await?
        {
            self.log.say(Level::Info, "Cached");
            state.disk = disk;
            return Ok(());
        }
        let worker = self.worker.take();
        let has_disk = |mount: &Mount| matches!(mount.options.kind, MountKind::Bind | MountKind::Cache);
        if let Action::Run(command) = action
            && command.mounts.iter().any(has_disk)
        {
            drop(worker);
            let disk = Box::pin(self.run_with_disks(command, state, finished)).await?;
            state.disk = self.keep(&key, disk).await?;
            return Ok(());
        }
        let mut guest = self.guest(worker, &state.disk).await?;
        let mut reusable = true;
        match action {
            Action::Provision => accounts::provision(&guest).await?,
            Action::AddUser(name) => accounts::add(&guest, name).await?,
            Action::MakeDirectory { path, user } => guest.make_directory(path, user).await?,
            Action::Run(command) if self.plan.docker => {
                command
                    .run_in_container(&guest, &self.surroundings(vec![None; command.mounts.len()]), self.log)
                    .await?;
            }
            Action::Run(command) => reusable = command.run_in_guest(&guest, self.log).await?,
            Action::Copy(copy) => match sources.into_iter().next() {
                Some(disk) => {
                    let donor = self.donor.take();
                    let donor = self.guest(donor, &disk).await?;
                    copy::copy(copy, Origin::Guest(&donor), &guest).await?;
                    self.donor = Some((disk, donor));
                }
                None => copy::copy(copy, Origin::Uploads(self.builder.uploads(), &self.builder.team), &guest).await?,
            },
        }
        state.disk = self.keep(&key, guest.save().await?).await?;
        self.worker = reusable.then(|| (state.disk.clone(), guest));
        Ok(())
    }

    fn surroundings(&self, directories: Vec<Option<String>>) -> Surroundings<'_> {
        Surroundings { shape: self.shape, secrets: &self.plan.secrets, mask: self.mask.as_ref(), directories }
    }

    /// Runs a step in a guest of its own, which has the stages and caches that it mounts as drives.
    async fn run_with_disks(
        &mut self,
        command: &Command,
        state: &State,
        finished: &BTreeMap<usize, State>,
    ) -> Result<Pinned> {
        let directory = |index: usize| format!("/mounts/{index}");
        let mut mounted: Vec<Mounted> = Vec::new();
        let mut directories = Vec::new();
        for mount in &command.mounts {
            let stage = mount.stage.map(|index| finished[&index].disk.clone());
            let Some(wanted) = self.disk_of(mount, stage, state.forced).await? else {
                directories.push(None);
                continue;
            };
            let is_same = |it: &Mounted| it.cache_key == wanted.cache_key && layers(&it.disk) == layers(&wanted.disk);
            let index = mounted.iter().position(is_same).unwrap_or(mounted.len());
            if index == mounted.len() {
                mounted.push(wanted);
            }
            directories.push(Some(directory(index)));
        }

        let mut manifest = state.disk.manifest.clone();
        let own_drives = manifest.drives.len();
        for (index, Mounted { disk, .. }) in mounted.iter().enumerate() {
            let disk = Disk { room: None, ..disk.manifest.disk.clone() };
            manifest.drives.push(Drive { disk, mount_path: directory(index), sub_path: None, read_only: false });
        }
        if manifest.drives.len() > MOST_DRIVES {
            return Err(Error::invalid(format!("it mounts over {MOST_DRIVES} stages and caches; split the step")));
        }
        let pins = self.builder.workshop.blobs().pins();
        let disks = Arc::new(Pinned::create(pins, manifest)?);
        let mut guest = self.builder.workshop.start_for_dockerfile(disks, own_drives).await?;
        command.run_in_container(&guest, &self.surroundings(directories), self.log).await?;

        let saved = guest.save().await?;
        let mut manifest = saved.manifest.clone();
        for (drive, Mounted { disk: before, cache_key }) in
            manifest.drives.split_off(own_drives).into_iter().zip(mounted)
        {
            if let Some(key) = cache_key {
                let cache = Pinned::create(pins, Manifest { disk: drive.disk, ..before.manifest.clone() })?;
                let cache = self.keep(&key, cache).await?;
                self.caches.insert(key, cache);
            }
        }
        Pinned::create(pins, manifest)
    }

    /// As in Docker, a build that passes over the cache of steps also starts with new cache mounts.
    async fn disk_of(&self, mount: &Mount, stage: Option<Arc<Pinned>>, forced: bool) -> Result<Option<Mounted>> {
        let options = &mount.options;
        if options.kind != MountKind::Cache {
            return Ok(stage.map(|disk| Mounted { disk, cache_key: None }));
        }
        let key =
            key(&("cache mount", &options.id, options.uid, options.gid, options.mode, stage.as_deref().map(layers)));
        let mut known = self.caches.get(&key).cloned();
        if known.is_none() && !forced {
            known = self.cached(&key).await?;
        }
        let disk = match known.or(stage) {
            Some(disk) => disk,
            None => Arc::new(self.builder.images.snapshot(&self.builder.team, None, self.shape, drop).await?),
        };
        Ok(Some(Mounted { disk, cache_key: Some(key) }))
    }

    /// The guest has no defaults, since each step brings its own.
    async fn guest(&self, spare: Option<(Arc<Pinned>, Guest)>, disk: &Arc<Pinned>) -> Result<Guest> {
        let workshop = &self.builder.workshop;
        match spare.filter(|(spare, _)| Arc::ptr_eq(spare, disk)) {
            Some((_, guest)) => Ok(guest),
            None if self.plan.docker => workshop.start_for_dockerfile(disk.clone(), disk.manifest.drives.len()).await,
            None => workshop.start(disk.clone(), ProcessDefaults::default()).await,
        }
    }

    pub async fn cached(&self, key: &str) -> Result<Option<Arc<Pinned>>> {
        let disk = self.builder.templates.find_cached(&self.builder.team.cache_key(key)).await?;
        Ok(disk.map(|disk| Arc::new(disk.disk_only(self.shape))))
    }

    pub async fn keep(&self, key: &str, disk: Pinned) -> Result<Arc<Pinned>> {
        let team = &self.builder.team;
        self.builder.templates.put_cached(team, &team.cache_key(key), &disk).await?;
        Ok(Arc::new(disk.disk_only(self.shape)))
    }
}

pub fn layers(disk: &Pinned) -> Vec<Uuid> {
    ids(&disk.manifest.disk.layers)
}

pub fn key(input: &impl Serialize) -> String {
    hex::encode(Sha256::digest(serde_json::json!([CACHE_VERSION, input]).to_string()))
}
