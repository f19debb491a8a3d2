//! Making, finding and deleting volumes.

use std::sync::Arc;

use aenv_api::volume::{LARGEST_SIZE_MIB, NewVolume, check_name};
use aenv_catalog::{Author, Catalog, Released, Volume, VolumeObstacle, VolumeRecord};
use aenv_store::{
    Manifest,
    manifest::{Disk, VERSION},
};
use jiff::Timestamp;
use uuid::Uuid;

use crate::{
    blobs::{Blobs, Pinned},
    error::{Error, ErrorKind, Result},
    template::Origins,
};

pub struct Volumes {
    catalog: Catalog,
    blobs: Arc<Blobs>,
    origins: Arc<Origins>,
}

impl Volumes {
    pub fn new(catalog: Catalog, blobs: Arc<Blobs>, origins: Arc<Origins>) -> Self {
        Self { catalog, blobs, origins }
    }

    /// `catalog` is that of the team which is to have it, and the request must have been [checked](check_request).
    pub async fn create(&self, catalog: &Catalog, request: NewVolume) -> Result<Volume> {
        let name = &request.name;
        let name_taken = || Error::invalid(format!("there is a volume named {name} already; choose another name"));
        if catalog.volume(name).await?.is_some() {
            return Err(name_taken());
        }
        let source = match (&request.from_volume, &request.image) {
            (Some(original), _) => {
                let original = catalog.volume(original).await?.ok_or_else(|| no_volume(original))?;
                self.open(&original.record.id).await?.1
            }
            (None, Some(image)) => self.origins.files_of(&catalog.team(), image, request.credentials).await?,
            (None, None) => Arc::new(self.origins.empty_volume().await?),
        };
        let mut disk = source.manifest.disk.clone();
        if request.from_volume.is_none() {
            disk.room = None;
            disk.image_layers = disk.layers.len();
        }
        if let Some(mib) = request.size_mb {
            resize(&mut disk, mib << 20);
        }
        if disk.size > LARGEST_SIZE_MIB << 20 {
            return Err(Error::invalid(format!(
                "the image's filesystem is over {LARGEST_SIZE_MIB} MiB; use a smaller one"
            )));
        }
        let contents = Pinned::create(self.blobs.pins(), holding(disk, &source.manifest))?;
        let id = aenv_api::id::short();
        let now = Timestamp::now();
        let record = VolumeRecord {
            token: format!("{id}.{}", aenv_api::id::access_token()),
            id,
            team: catalog.team(),
            name: name.clone(),
            mode: request.mode.unwrap_or_default(),
            created_at: now,
            saved_at: now,
            saved_by: None,
        };
        if !catalog.create_volume(&record, &contents).await? {
            return Err(name_taken());
        }
        self.blobs.note_catalog_change();
        self.find(&record.id).await
    }

    pub async fn delete(&self, volume: &VolumeRecord) -> Result<()> {
        let deleted = self.catalog.delete_volume(&volume.id).await?;
        self.release(deleted).map_err(|obstacle| match obstacle {
            VolumeObstacle::MountedBy(sandbox) => {
                let advice = "delete the sandboxes that have it first";
                Error::conflict(format!("volume {} is mounted in sandbox {sandbox}; {advice}", volume.name))
                    .with_code(IN_USE)
            }
            other => refusal(&volume.name, other),
        })
    }

    /// Gives up the changes that the store lacks.
    pub async fn revert(&self, volume: &VolumeRecord) -> Result<()> {
        let reverted = self.catalog.revert_volume(&volume.id).await?;
        self.release(reverted).map_err(|obstacle| refusal(&volume.name, obstacle))
    }

    /// Makes `disk` a volume's contents, and returns the ID of their snapshot.
    pub(super) async fn save(&self, id: &str, name: &str, disk: &Disk, author: Author<'_>) -> Result<Uuid> {
        let saved = self.catalog.save_volume(id, disk, author).await?;
        self.release(saved).map_err(|obstacle| refusal(name, obstacle))
    }

    /// A volume of any team, and its present contents, which can then be read.
    pub(super) async fn open(&self, id: &str) -> Result<(Volume, Arc<Pinned>)> {
        let mut volume = self.find(id).await?;
        loop {
            let error = match self.blobs.open_snapshot(volume.snapshot.clone()).await {
                Ok(contents) => return Ok((volume, contents)),
                Err(error) => error,
            };
            // Its blobs are also missing if it has just been saved again.
            let latest = self.find(id).await?;
            if latest.snapshot.id == volume.snapshot.id {
                return Err(unreadable(&volume, error));
            }
            volume = latest;
        }
    }

    pub(super) async fn find(&self, id: &str) -> Result<Volume> {
        self.catalog.volume_with_id(id).await?.ok_or_else(|| no_volume(id))
    }

    fn release<T>(&self, (outcome, released): (T, Released)) -> T {
        self.blobs.release(released);
        outcome
    }
}

const IN_USE: &str = "volume_in_use";

pub fn no_volume(name: &str) -> Error {
    let message = format!("volume {name:.200} was not found; see `aenv volume list`");
    Error::new(ErrorKind::NotFound, message).with_code("volume_not_found")
}

/// The refusal of a second writer.
pub fn has_writer(name: &str, sandbox: &str) -> Error {
    Error::conflict(format!(
        "sandbox {sandbox} writes volume {name}, and unlike E2B's, a volume here has one writer at a time"
    ))
    .with_code(IN_USE)
}

/// The refusal of a start that lost a race for a volume.
pub fn was_taken(name: &str) -> Error {
    let message = format!("volume {name} was taken or changed by another while the sandbox started; try again");
    Error::conflict(message).with_code(IN_USE)
}

fn refusal(name: &str, obstacle: VolumeObstacle) -> Error {
    match obstacle {
        VolumeObstacle::Missing => no_volume(name),
        VolumeObstacle::MountedBy(sandbox) => has_writer(name, &sandbox).advise("try again, or delete that sandbox"),
        VolumeObstacle::Overtaken => Error::unavailable(format!(
            "volume {name} was changed from elsewhere, so this change was not saved; try again"
        )),
        VolumeObstacle::NoFallback => Error::conflict(format!(
            "volume {name} has nothing to go back to: the store has its present contents, or has never had any"
        )),
    }
}

fn unreadable(volume: &Volume, error: Error) -> Error {
    let name = &volume.record.name;
    let error = error.context(format!("volume {name} cannot be read"));
    match volume.fallback_saved_at() {
        Some(time) => {
            error.advise(format!("or run `aenv volume revert {name}`, which gives up its changes since {time:.0}"))
        }
        None => error,
    }
}

/// Refuses a request that could not be honoured.
pub fn check_request(request: &NewVolume) -> Result<()> {
    check_name(&request.name).map_err(Error::invalid)?;
    let problem = if request.size_mb.is_some_and(|mib| !(1..=LARGEST_SIZE_MIB).contains(&mib)) {
        format!("a volume's size must be from 1 to {LARGEST_SIZE_MIB} MiB")
    } else if request.from_volume.is_some() && request.image.is_some() {
        "a volume is made from an image or from another volume; leave one of the two out".to_owned()
    } else if request.credentials.is_some() && request.image.is_none() {
        "`credentials` are for an image's registry; name the image, or leave them out".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::invalid(problem))
}

/// A filesystem cannot shrink, so the guest keeps a smaller volume from using the rest of it.
fn resize(disk: &mut Disk, bytes: u64) {
    disk.size = disk.size.max(bytes);
    disk.room = (bytes < disk.size).then_some(bytes);
}

/// A manifest that has nothing of `source` but the image that it descends from. No guest starts from it.
fn holding(disk: Disk, source: &Manifest) -> Manifest {
    Manifest {
        version: VERSION,
        cpus: 0,
        memory_mib: 0,
        disk,
        drives: Vec::new(),
        boot_arguments: String::new(),
        memory: None,
        defaults: Default::default(),
        image: source.image.clone(),
        startup: None,
    }
}
