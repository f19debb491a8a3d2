//! Finds or makes the snapshot that a new sandbox starts from.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use aenv_api::{storage::AttachedDrive, template::RegistryCredentials};
use aenv_store::{
    Manifest,
    manifest::{Disk, Drive},
};
use aenv_vm::Shape;
use futures::future::try_join_all;

use crate::{
    Create, Error, ErrorKind, Result,
    build::startup::make_template,
    convert::{image_disk, image_snapshot},
    names,
    pull::{DEFAULT_CPUS, DEFAULT_MEMORY_MIB},
    services::Services,
    snapshot::Pinned,
};

/// Both engines have few interrupt lines for virtio devices.
const MOST_DRIVES: usize = 8;
const LARGEST_DISK_MIB: u64 = 1 << 20;
/// The kernel's command line holds 2048 bytes, ours included.
const LONGEST_BOOT_ARGUMENTS: usize = 1024;

/// What a client names to start from.
pub enum Source {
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

pub struct Origin {
    pub snapshot: Arc<Pinned>,
    pub template_id: String,
    pub alias: Option<String>,
}

pub async fn resolve(services: &Arc<Services>, request: &Create) -> Result<Origin> {
    let shape =
        |own: Shape| names::shape(request.cpus.unwrap_or(own.cpus), request.memory_mib.unwrap_or(own.memory_mib));
    let usual = Shape { cpus: DEFAULT_CPUS, memory_mib: DEFAULT_MEMORY_MIB };
    let (snapshot, image) = match &request.source {
        Source::Cold(cold) => (Arc::new(boot_disk(services, cold, shape(usual)?).await?), &cold.image),
        Source::Image(image) => (image_template(services, image, shape(usual)?).await?, image),
        Source::Name(name) => match services.find_build(name).await {
            Err(error) if error.kind == ErrorKind::NotFound && names_a_registry(name) => {
                (image_template(services, name, shape(usual)?).await?, name)
            }
            found => {
                let (build, snapshot) = found?;
                let (own, shape) = (snapshot.shape(), shape(snapshot.shape())?);
                let snapshot = match (shape == own, &snapshot.manifest.memory, &build.sandbox_id) {
                    (true, ..) => snapshot,
                    (false, None, _) => Arc::new(snapshot.disk_only(shape)),
                    (false, Some(_), Some(_)) => return Err(Error::resize(own)),
                    // A template's disk was synced, and its start command can be run again.
                    (false, Some(_), None) => {
                        let input = format!("template {}", snapshot.id);
                        cached_template(services, input, shape, async move { Ok(snapshot.disk_only(shape)) }).await?
                    }
                };
                services.note_warm(build.snapshot.id.to_string());
                let (template_id, alias) = build.template.unzip();
                return Ok(Origin {
                    snapshot,
                    template_id: template_id.unwrap_or(build.snapshot.id.to_string()),
                    alias,
                });
            }
        },
    };
    services.note_warm(image.clone());
    Ok(Origin {
        template_id: snapshot.manifest.image.clone().unwrap_or_default(),
        alias: Some(image.clone()),
        snapshot,
    })
}

/// A short name could as well be a mistyped template's, which should not go to Docker Hub.
fn names_a_registry(name: &str) -> bool {
    name.split_once('/').is_some_and(|(host, _)| host.contains(['.', ':']) || host == "localhost")
}

async fn image_template(services: &Arc<Services>, name: &str, shape: Shape) -> Result<Arc<Pinned>> {
    // Asked each time, since a tag can move.
    let (image, shared) = (services.image(name, None).await?, services.clone());
    let input = format!("image {}", image.reference().unwrap_or_default());
    cached_template(services, input, shape, async move { image_snapshot(&shared, Some(&image), shape, drop).await })
        .await
}

/// A template without a name, made once however many ask, and also if they give up waiting.
async fn cached_template(
    services: &Arc<Services>,
    input: String,
    shape: Shape,
    disk: impl Future<Output = Result<Pinned>> + Send + 'static,
) -> Result<Arc<Pinned>> {
    let (input, shared) = (format!("{input} with {} CPUs and {} MiB", shape.cpus, shape.memory_mib), services.clone());
    services
        .detach(async move {
            let _turn = shared.turns.take(input.clone()).await;
            if let Some(id) = shared.catalog.cached_step(&input).await?
                && let Ok(known) = shared.find_snapshot(id).await
                && known
                    .manifest
                    .memory
                    .as_ref()
                    .is_some_and(|memory| shared.hypervisor.obstacle(&memory.host).is_none())
            {
                return Ok(known);
            }
            let disk = disk.await?;
            let template = make_template(&shared, disk.manifest.clone(), &|_| {}).await?;
            shared.release(shared.catalog.put_cached_step(&input, &template).await?);
            Ok(Arc::new(template))
        })
        .await
}

async fn boot_disk(services: &Arc<Services>, cold: &Cold, shape: Shape) -> Result<Pinned> {
    check(cold)?;
    let image = services.image(&cold.image, cold.credentials.clone()).await?;
    let drives = try_join_all(cold.drives.iter().map(async |drive| {
        // A login is only for the registry that it was given for.
        let same_registry = drive.source.image.split('/').next() == cold.image.split('/').next();
        let image = services.image(&drive.source.image, cold.credentials.clone().filter(|_| same_registry)).await?;
        let (disk, pins) = image_disk(services, Some(&image), drop).await?;
        let (read_only, sub_path) = (drive.read_only.unwrap_or(true), drive.sub_path.clone());
        let disk = sized(disk, drive.disk_size_mb.filter(|_| !read_only));
        Result::<_>::Ok((Drive { disk, mount_path: mount_path(drive), sub_path, read_only }, pins))
    }));
    let (root, drives) = tokio::try_join!(image_snapshot(services, Some(&image), shape, drop), drives)?;
    let manifest = Manifest {
        disk: sized(root.manifest.disk.clone(), cold.disk_mib),
        drives: drives.iter().map(|(drive, _)| drive.clone()).collect(),
        boot_arguments: cold.boot_arguments.clone(),
        ..root.manifest.clone()
    };
    Ok(Pinned::create(&services.pins, manifest)?)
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
