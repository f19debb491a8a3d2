//! Giving a sandbox's guest its volumes, and saving what it has written to them.
//!
//! A guest's memory holds a part of each mounted filesystem, so a snapshot includes the volumes as they were. One rule
//! then covers every kind of start. A mount of the sandbox's that the snapshot has goes on from there, and one that it
//! lacks gets the volume's present contents. Whatever else the snapshot has is a copy, which is saved to no volume.

use std::sync::Arc;

use aenv_api::volume::{MOST_MOUNTS, Mode, VolumeMount, check_name};
use aenv_catalog::{Author, Catalog, Mount, MountSource, Sandbox as Record};
use aenv_store::manifest::MountedVolume;

use super::{
    plan,
    volumes::{Volumes, has_writer},
};
use crate::{
    blobs::Pinned,
    error::{Error, ErrorKind, Result},
    machine::has_programs,
    run::{Run, Then},
};

const UNFLUSHED: &str = "unflushed_volumes";

pub struct Mounter {
    catalog: Catalog,
    volumes: Arc<Volumes>,
}

/// How one guest is to start.
pub struct Plan {
    /// The snapshot that was asked for or, if its memory has no device for volumes, its disk.
    pub snapshot: Arc<Pinned>,
    pub volumes: Vec<MountedVolume>,
    /// What the sandbox's user should hear of.
    pub warnings: Vec<String>,
    /// The contents that are newly mounted. They must stay pinned until the guest has started.
    pub pins: Vec<Arc<Pinned>>,
}

/// Whether a sandbox has changes to save. A record that cannot be read counts, so that the save says what is wrong.
pub fn is_writer(record: &Record) -> bool {
    record.mounts().map_or(true, |mounts| mounts.iter().any(|mount| mount.writes().is_some()))
}

/// Notes what a pause has left in the guest's memory only, and so is lost if the sandbox ends before it runs again.
pub fn note_unflushed(record: &mut Record, loss: Option<&String>) {
    record.set_extra(UNFLUSHED, loss);
}

pub fn unflushed(record: &Record) -> Option<String> {
    record.extra(UNFLUSHED).ok().flatten()
}

impl Mounter {
    pub fn new(catalog: Catalog, volumes: Arc<Volumes>) -> Self {
        Self { catalog, volumes }
    }

    /// The mounts of a new sandbox, among the volumes of `catalog`'s team. A refusal lists every bad entry.
    pub async fn resolve(catalog: &Catalog, entries: &[VolumeMount]) -> Result<Vec<Mount>> {
        if entries.len() > MOST_MOUNTS {
            return Err(Error::invalid(format!("a sandbox can have at most {MOST_MOUNTS} volumeMounts; mount fewer")));
        }
        let mut mounts = Vec::new();
        let mut problems = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let checked = plan::check_path(entry, &entries[..index]).and_then(|()| check_name(entry.volume()));
            let added = match checked {
                Ok(()) => add_mount(&mut mounts, entry, catalog.volume(entry.volume()).await?),
                Err(problem) => Err(problem),
            };
            problems.extend(added.err().map(|problem| format!("volumeMounts[{index}]: {problem}")));
        }
        if problems.is_empty() { Ok(mounts) } else { Err(Error::invalid(problems.join(". "))) }
    }

    /// Decides what a guest of the sandbox gets if it starts from `snapshot`, and brings the record's mounts into line.
    pub async fn plan(&self, record: &mut Record, snapshot: Arc<Pinned>) -> Result<Plan> {
        let saved = snapshot.manifest.volumes();
        let mut linked = record.mounts()?;
        let mut plan = Plan { snapshot, volumes: Vec::new(), warnings: Vec::new(), pins: Vec::new() };
        if saved.is_empty() && linked.is_empty() {
            return Ok(plan);
        }
        note_unflushed(record, None);
        for copy in linked.extract_if(.., |mount| mount.source.is_none()) {
            if saved.iter().all(|volume| volume.mount_id != copy.id) {
                plan.warnings.push(format!("its copy of volume {} is gone, since this state has none", copy.name));
            }
        }
        let mut added = Vec::new();
        for mount in &mut linked {
            if !saved.iter().any(|volume| volume.mount_id == mount.id) {
                let (volume, contents) = self.mount_anew(&record.id, mount).await?;
                added.push(volume);
                plan.pins.push(contents);
            } else if mount.writes().is_some() && !self.catalog.may_write_through(&record.id, mount).await? {
                mount.source = None;
                plan.warnings.push(format!(
                    "volume {} has been written by another or deleted since this state was saved, so the sandbox has a \
                     copy of its own, whose changes do not reach the volume",
                    mount.name
                ));
            }
        }
        if !added.is_empty() {
            plan.snapshot = fit_for_volumes(plan.snapshot)?;
        }
        plan.volumes = plan::stack(saved, added, plan.snapshot.manifest.memory.is_none())?;
        record.set_mounts(&plan::describe(&plan.volumes, &linked));
        Ok(plan)
    }

    async fn mount_anew(&self, sandbox: &str, mount: &mut Mount) -> Result<(MountedVolume, Arc<Pinned>)> {
        let is_overtaken = !mount.read_only && !self.catalog.may_write_through(sandbox, mount).await?;
        if is_overtaken {
            // Under the same ID, a rollback to one of the sandbox's earlier snapshots would undo the other's changes.
            mount.id = aenv_api::id::short();
        }
        let name = &mount.name;
        let source = mount.source.as_mut().ok_or_else(|| Error::internal("a copy cannot be mounted anew"))?;
        if is_overtaken
            && let Some(writer) = self.catalog.volume_writer(&source.volume_id).await?
            && writer.sandbox_id != sandbox
        {
            let advice = format!("mount it read-only as `{name}:ro`, mount a copy of it, or delete that sandbox");
            return Err(has_writer(name, &writer.sandbox_id).advise(advice));
        }
        let (_, contents) = self.volumes.open(&source.volume_id).await.map_err(|error| match error.kind {
            // To the SDKs, a 404 would mean that the sandbox or its template is missing.
            ErrorKind::NotFound => Error::conflict(format!("its volume {name} has been deleted; start a new sandbox")),
            _ => error,
        })?;
        source.snapshot = contents.id;
        let mut disk = contents.manifest.disk.clone();
        if mount.read_only {
            // Merging would give each reader a copy of its own.
            disk.image_layers = disk.layers.len();
        }
        let paths = mount.paths.clone();
        Ok((
            MountedVolume { mount_id: mount.id.clone(), name: name.clone(), disk, paths, read_only: mount.read_only },
            contents,
        ))
    }

    /// Saves the volumes that a sandbox writes. Returns why they lack what its guest had only cached, if they do.
    pub async fn save(&self, record: &Record, run: &mut Run, then: Then) -> Result<Option<Error>> {
        let mounts = record.mounts()?;
        let sealed = run.seal_volumes(then).await?;
        for volume in &sealed.volumes {
            let mount = mounts.iter().find(|mount| mount.id == volume.mount_id);
            if let Some(source) = mount.and_then(Mount::writes) {
                let author = Author::Sandbox { id: &record.id, mount_id: &volume.mount_id };
                self.volumes.save(&source.volume_id, &volume.name, &volume.disk, author).await?;
            }
        }
        Ok(sealed.unflushed)
    }
}

/// A volume that is mounted at several paths is one filesystem, and so one mount.
fn add_mount(mounts: &mut Vec<Mount>, entry: &VolumeMount, volume: Option<aenv_catalog::Volume>) -> Result<(), String> {
    let name = entry.volume();
    let volume = volume.ok_or_else(|| format!("there is no volume {name}; see `aenv volume list`"))?;
    if entry.private_copy {
        return Err(format!(
            "`privateCopy` is only for replies; make a copy of {name} with `fromVolume`, and mount that"
        ));
    }
    let read_only = entry.asks_to_read() || volume.record.mode == Mode::ReadOnly;
    if read_only && entry.asks_to_write() {
        return Err(format!("{name} can only be mounted read-only here; leave out `:rw`"));
    }
    let source = MountSource { volume_id: volume.record.id, snapshot: volume.snapshot.id };
    let is_same = |mount: &&mut Mount| mount.source.as_ref().is_some_and(|other| other.volume_id == source.volume_id);
    match mounts.iter_mut().find(is_same) {
        Some(mount) if mount.read_only == read_only => mount.paths.push(entry.path.clone()),
        Some(_) => return Err(format!("{name} is mounted both read-only and writable; choose one")),
        None => mounts.push(Mount {
            id: aenv_api::id::short(),
            name: volume.record.name,
            paths: vec![entry.path.clone()],
            read_only,
            source: Some(source),
        }),
    }
    Ok(())
}

/// The snapshot itself, or its disk if its memory is only in the way.
fn fit_for_volumes(snapshot: Arc<Pinned>) -> Result<Arc<Pinned>> {
    let manifest = &snapshot.manifest;
    if manifest.extension().is_project() {
        return Err(Error::invalid(
            "a Compose project's services cannot mount volumes; leave out `volumeMounts`, and use the project's own",
        ));
    }
    if manifest.has_volume_disk() {
        return Ok(snapshot);
    }
    if has_programs(manifest) {
        return Err(Error::invalid(
            "this template or snapshot holds a guest that an earlier release booted, which has no device for volumes; \
             build the template again, or take a snapshot without memory and start from that",
        ));
    }
    Ok(Arc::new(snapshot.disk_only(snapshot.shape())))
}
