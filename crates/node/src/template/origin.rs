//! Finds or makes the snapshot that a new sandbox starts from.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use aenv_api::{storage::AttachedDrive, template::RegistryCredentials};
use aenv_catalog::Build;
use aenv_store::{
    Manifest,
    manifest::{Disk, Drive},
};
use aenv_vm::Shape;
use futures::future::try_join_all;
use twox_hash::XxHash3_128;

use super::{images::Images, startup::make_template, templates::Templates, workshop::Workshop};
use crate::{
    background::Background,
    blobs::Pinned,
    error::{Error, ErrorKind, Result},
    keyed_locks::KeyedLocks,
    names::{self, DEFAULT_SHAPE},
};

/// Both engines have few interrupt lines for virtio devices.
const MOST_DRIVES: usize = 8;
const LARGEST_DISK_MIB: u64 = 1 << 20;
/// The kernel's command line holds 2048 bytes, ours included.
const LONGEST_BOOT_ARGUMENTS: usize = 1024;

/// What a client names to start from.
pub enum Origin {
    /// A template, a snapshot, or else an image with its registry.
    Name(String),
    /// An image, of which a template is made once.
    Image(String),
    /// An image to boot.
    Cold(Box<Cold>),
}

pub struct Cold {
    pub image: String,
    pub credentials: Option<RegistryCredentials>,
    pub disk_mib: Option<u64>,
    pub boot_arguments: String,
    pub drives: Vec<AttachedDrive>,
}

/// The snapshot that an [`Origin`] stands for, and what a sandbox's record says of it.
pub struct Resolved {
    pub snapshot: Arc<Pinned>,
    pub template_id: String,
    pub alias: Option<String>,
}

pub struct Origins {
    images: Arc<Images>,
    workshop: Arc<Workshop>,
    templates: Arc<Templates>,
    background: Background,
    /// By what a template without a name is made from.
    making: KeyedLocks,
    /// A digest of the agent. A template keeps the agent that it was made with, so a new agent needs new templates.
    agent: String,
}

impl Origins {
    pub fn new(
        images: Arc<Images>,
        workshop: Arc<Workshop>,
        templates: Arc<Templates>,
        background: Background,
        agent: &[u8],
    ) -> Self {
        let agent = format!("{:032x}", XxHash3_128::oneshot(agent));
        Self { images, workshop, templates, background, making: KeyedLocks::default(), agent }
    }

    /// Any part of the size that is not given is the origin's own.
    pub async fn resolve(
        self: &Arc<Self>,
        origin: &Origin,
        cpus: Option<u32>,
        memory_mib: Option<u32>,
    ) -> Result<Resolved> {
        let shape = |default| names::shape_or(cpus, memory_mib, default);
        let (snapshot, image) = match origin {
            Origin::Cold(cold) => (Arc::new(self.boot_disk(cold, shape(DEFAULT_SHAPE)?).await?), &cold.image),
            Origin::Image(image) => (self.image_template(image, shape(DEFAULT_SHAPE)?).await?, image),
            Origin::Name(name) => match self.templates.find(name).await {
                Ok((build, snapshot)) => {
                    let shape = shape(snapshot.shape())?;
                    return self.resolve_build(build, snapshot, shape).await;
                }
                Err(error) if error.kind == ErrorKind::NotFound && names_a_registry(name) => {
                    (self.image_template(name, shape(DEFAULT_SHAPE)?).await?, name)
                }
                Err(error) => return Err(error),
            },
        };
        self.templates.note_warm(image.clone());
        let template_id = snapshot.manifest.image.clone().unwrap_or_default();
        Ok(Resolved { snapshot, template_id, alias: Some(image.clone()) })
    }

    async fn resolve_build(self: &Arc<Self>, build: Build, snapshot: Arc<Pinned>, shape: Shape) -> Result<Resolved> {
        let snapshot = if shape == snapshot.shape() {
            snapshot
        } else if snapshot.manifest.memory.is_none() {
            Arc::new(snapshot.disk_only(shape))
        } else if build.sandbox_id.is_some() {
            return Err(Error::resize(snapshot.shape()));
        } else {
            // A template's disk was synced, and its start command can be run again.
            let input = format!("template {}", snapshot.id);
            self.cached_template(input, shape, async move { Ok(snapshot.disk_only(shape)) }).await?
        };
        self.templates.note_warm(build.snapshot.id.to_string());
        let (template_id, alias) = build.template.unzip();
        Ok(Resolved { snapshot, template_id: template_id.unwrap_or(build.snapshot.id.to_string()), alias })
    }

    async fn image_template(self: &Arc<Self>, name: &str, shape: Shape) -> Result<Arc<Pinned>> {
        // The registry is asked each time, since a tag can move.
        let image = self.images.find(name, None).await?;
        let input = format!("image {}", image.reference().unwrap_or_default());
        let images = self.images.clone();
        self.cached_template(input, shape, async move { images.snapshot(Some(&image), shape, drop).await }).await
    }

    /// A template without a name, made once however many ask, and also if they give up waiting.
    async fn cached_template(
        self: &Arc<Self>,
        input: String,
        shape: Shape,
        disk: impl Future<Output = Result<Pinned>> + Send + 'static,
    ) -> Result<Arc<Pinned>> {
        let input = format!("{input} with {} CPUs, {} MiB and the agent {}", shape.cpus, shape.memory_mib, self.agent);
        let origins = self.clone();
        let make = async move {
            let _making = origins.making.take(input.clone()).await;
            let known = origins.templates.find_cached(&input).await?;
            if let Some(known) = known.filter(|known| origins.workshop.can_restore_memory(known)) {
                return Ok(known);
            }
            let disk = disk.await?;
            let template = make_template(&origins.workshop, disk.manifest.clone(), &|_| {}).await?;
            origins.templates.put_cached(&input, &template).await?;
            Ok(Arc::new(template))
        };
        // Unboxed, the future of a create is nested too deeply for the compiler of any crate that awaits it.
        self.background.detach(Box::pin(make)).await
    }

    async fn boot_disk(&self, cold: &Cold, shape: Shape) -> Result<Pinned> {
        check(cold)?;
        let image = self.images.find(&cold.image, cold.credentials.clone()).await?;
        let drives = try_join_all(cold.drives.iter().map(async |drive| {
            // A login is only for the registry that it was given for.
            let same_registry = drive.source.image.split('/').next() == cold.image.split('/').next();
            let image =
                self.images.find(&drive.source.image, cold.credentials.clone().filter(|_| same_registry)).await?;
            let (disk, pins) = self.images.disk(Some(&image), drop).await?;
            let read_only = drive.read_only.unwrap_or(true);
            let disk = sized(disk, drive.disk_size_mb.filter(|_| !read_only));
            Result::<_>::Ok((
                Drive { disk, mount_path: mount_path(drive), sub_path: drive.sub_path.clone(), read_only },
                pins,
            ))
        }));
        let (root, drives) = tokio::try_join!(self.images.snapshot(Some(&image), shape, drop), drives)?;
        let manifest = Manifest {
            disk: sized(root.manifest.disk.clone(), cold.disk_mib),
            drives: drives.iter().map(|(drive, _)| drive.clone()).collect(),
            boot_arguments: cold.boot_arguments.clone(),
            ..root.manifest.clone()
        };
        Pinned::create(self.workshop.blobs().pins(), manifest)
    }
}

/// A short name could as well be a mistyped template's, which should not go to Docker Hub.
fn names_a_registry(name: &str) -> bool {
    name.split_once('/').is_some_and(|(host, _)| host.contains(['.', ':']) || host == "localhost")
}

/// A filesystem can grow but not shrink, so a smaller size bounds what is added to it.
fn sized(disk: Disk, mib: Option<u64>) -> Disk {
    match mib.map(|mib| mib << 20) {
        Some(size) if size < disk.size => Disk { room: Some(size), ..disk },
        size => Disk { size: size.unwrap_or(disk.size), ..disk },
    }
}

fn mount_path(drive: &AttachedDrive) -> String {
    drive.mount_path.clone().unwrap_or_else(|| format!("/mnt/{}", drive.drive_id))
}

fn check(cold: &Cold) -> Result<()> {
    let sizes = cold.drives.iter().filter_map(|drive| drive.disk_size_mb).chain(cold.disk_mib);
    let paths: BTreeSet<_> = cold.drives.iter().map(mount_path).collect();
    let is_taken = |path: &&String| {
        let path = Path::new(path);
        !path.is_absolute()
            || path.parent().is_none()
            || ["/dev", "/proc", "/sys"].iter().any(|own| path.starts_with(own))
    };
    let arguments = &cold.boot_arguments;
    Err(Error::invalid(if let Some(size) = { sizes }.find(|size| !(1..=LARGEST_DISK_MIB).contains(size)) {
        format!("a disk cannot have {size} MiB; choose from 1 to {LARGEST_DISK_MIB}")
    } else if cold.drives.len() > MOST_DRIVES {
        format!("a sandbox can have at most {MOST_DRIVES} attached drives")
    } else if paths.len() < cold.drives.len() {
        "two drives have the same mountPath; give each its own".to_owned()
    } else if let Some(path) = paths.iter().find(is_taken) {
        format!("a drive cannot be mounted at {path:?}; give an absolute path such as /mnt/data")
    } else if arguments.len() > LONGEST_BOOT_ARGUMENTS || !arguments.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        format!("extraBootArgs must be at most {LONGEST_BOOT_ARGUMENTS} printable ASCII characters")
    } else {
        return Ok(());
    }))
}
