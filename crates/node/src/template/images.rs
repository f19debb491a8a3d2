//! From an image to a disk: each of its layers is converted once, on top of those below it.
//!
//! Teams share no layer. A layer is found by its digest alone, so an image that only claimed another's digests would get its files.

use std::{
    collections::BTreeMap,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use aenv_api::{team::Team, template::PullEvent};
use aenv_block::Kind;
use aenv_catalog::Catalog;
use aenv_image::{CONVERTER_VERSION, Conversion, DISK_SIZE, Image, OverlaybdLayer, Spool};
use aenv_store::{
    Location, Manifest, Pin,
    manifest::{Disk, Extension, VERSION},
};
use aenv_vm::Shape;
use tokio::process::Command;
use twox_hash::XxHash3_128;

use super::finder::Finder;
use crate::{
    blobs::{Blobs, Pinned, reference, seal},
    error::{Error, ErrorKind, Result},
    keyed_locks::KeyedLocks,
    machine::Allocator,
    names::DEFAULT_SHAPE,
};

/// The disk space for layers that are downloaded ahead of their conversion, for all images together.
const SPOOL_SIZE: u32 = 2 << 30;
const IMAGE_LAYERS: &str = "image layers";

pub struct Images {
    finder: Finder,
    catalog: Catalog,
    blobs: Arc<Blobs>,
    block: Arc<aenv_block::Client>,
    allocator: Arc<Allocator>,
    block_paths: aenv_block::Paths,
    spool: Spool,
    /// The `aenv` binary, which converts each layer in a process of its own.
    program: PathBuf,
    /// By what a layer is made from, so that it is made once however many images share it.
    converting: KeyedLocks,
}

impl Images {
    pub fn new(
        finder: Finder,
        catalog: Catalog,
        blobs: Arc<Blobs>,
        block: Arc<aenv_block::Client>,
        allocator: Arc<Allocator>,
        block_paths: aenv_block::Paths,
        program: PathBuf,
    ) -> Self {
        let spool = Spool::new(block_paths.local.clone(), SPOOL_SIZE);
        Self {
            finder,
            catalog,
            blobs,
            block,
            allocator,
            block_paths,
            spool,
            program,
            converting: KeyedLocks::default(),
        }
    }

    pub(super) fn finder(&self) -> &Finder {
        &self.finder
    }

    /// Like [`Self::snapshot`], and keeps the layers for as long as an image's template would be. It is for uses after
    /// which nothing else may refer to them.
    pub(super) async fn kept_snapshot(
        &self,
        team: &Team,
        image: Option<&Image>,
        shape: Shape,
        report: impl Fn(PullEvent) + Send + Sync,
    ) -> Result<Pinned> {
        let snapshot = self.snapshot(team, image, shape, report).await?;
        if image.is_some() {
            self.keep(team, IMAGE_LAYERS, snapshot.manifest.disk.clone()).await;
        }
        Ok(snapshot)
    }

    /// Keeps layers whose use has failed for a day, so that the next attempt need not convert them again.
    pub(super) async fn keep_for_retry(&self, team: &Team, disk: Disk, failure: &Error) {
        // A full disk needs the room.
        if !failure.is_disk_full() {
            self.keep(team, "unused layers", disk).await;
        }
    }

    /// Makes a cached step of a disk whose layers are pinned. The catalog chooses its retention by `label`.
    async fn keep(&self, team: &Team, label: &str, disk: Disk) {
        let input = input_of(label, &disk);
        let _turn = self.converting.take(input.clone()).await;
        let keep = async {
            if self.catalog.cached_step(&input).await?.is_none() {
                let snapshot = Pinned::create(self.blobs.pins(), manifest(disk, DEFAULT_SHAPE, None))?;
                self.blobs.release(self.catalog.of(team).put_cached_step(&input, &snapshot).await?);
            }
            Result::<()>::Ok(())
        };
        if let Err(error) = keep.await {
            tracing::warn!("cannot keep an image's layers for later: {error}");
        }
    }

    /// A snapshot that boots the image's disk or, without an image, an empty one.
    pub(super) async fn snapshot(
        &self,
        team: &Team,
        image: Option<&Image>,
        shape: Shape,
        report: impl Fn(PullEvent) + Send + Sync,
    ) -> Result<Pinned> {
        let (disk, _layers) = self.disk(team, image, report).await?;
        Pinned::create(self.blobs.pins(), manifest(disk, shape, image))
    }

    /// A snapshot of an empty disk, to whose top directory any user may write.
    pub(super) async fn empty_volume(&self) -> Result<Pinned> {
        let format = async |disk: &Path| aenv_image::format_volume(disk).await;
        let (layer, _) = self.convert(&[], "ext4 for a volume", format).await?;
        Pinned::create(
            self.blobs.pins(),
            manifest(disk_of(std::slice::from_ref(&layer), DISK_SIZE), DEFAULT_SHAPE, None),
        )
    }

    /// The image as a disk, and the pins of its layers.
    async fn disk(
        &self,
        team: &Team,
        image: Option<&Image>,
        report: impl Fn(PullEvent) + Send + Sync,
    ) -> Result<(Disk, Vec<Pin>)> {
        if let Some((image, remote)) = image.and_then(|image| Some((image, image.overlaybd_layers()?))) {
            let layers = self.refer(team, image, remote).await?;
            match (self.filesystem_size(&layers).await, image.referrer()) {
                (Ok(size), _) => return Ok((disk_of(&layers, size), layers)),
                // The user named an ordinary image, which a faulty referrer must not spoil.
                (Err(error), Some(referrer)) if error.kind == ErrorKind::Invalid => {
                    let image = image.reference().unwrap_or_default();
                    tracing::warn!("converting {image}, since its referrer {referrer} is unusable: {error}");
                }
                (Err(error), _) => return Err(error),
            }
        }
        let layers = self.convert_all(team, image, report).await?;
        Ok((disk_of(&layers, DISK_SIZE), layers))
    }

    /// Makes blobs of layers that stay in their registry.
    async fn refer(&self, team: &Team, image: &Image, layers: Vec<OverlaybdLayer>) -> Result<Vec<Pin>> {
        // The host's own login may last only an hour, so the block server should ask for it whenever it needs it.
        let login = if self.block_paths.finds_host_logins() { image.given_credentials() } else { image.credentials() };
        if let Some((layer, login)) = layers.first().zip(login) {
            self.blobs.remember_login(team, &layer.repository, login)?;
        }
        let mut pins = Vec::new();
        for OverlaybdLayer { repository, digest, size } in layers {
            let input = team.cache_key(&format!("{repository}@{digest}"));
            let _turn = self.converting.take(input.clone()).await;
            let pin = match self.blobs.find_conversion(&input).await? {
                Some(pin) => pin,
                None => {
                    let pin = self.blobs.pins().reserve();
                    let location = Location::Registry { repository, digest, size };
                    self.catalog.put_locations(&BTreeMap::from([(pin.id(), location)])).await?;
                    self.catalog.put_conversion(&input, pin.id()).await?;
                    self.blobs.locate([&pin]).await?;
                    pin
                }
            };
            pins.push(pin);
        }
        Ok(pins)
    }

    /// Reads the size from the superblock.
    async fn filesystem_size(&self, layers: &[Pin]) -> Result<u64> {
        let resources = self.allocator.allocate();
        let layers = layers.iter().map(Pin::id).collect();
        let path = self.block.path(self.block.open(resources.name(), Kind::ReadOnlyDisk, 4096, Some(layers)).await?);
        let mut superblock = [0; 1024];
        let read = move || std::fs::File::open(path)?.read_exact_at(&mut superblock, 1024).map(|()| superblock);
        let superblock = match tokio::task::spawn_blocking(read).await? {
            Ok(superblock) => superblock,
            Err(error) => {
                let cause = self.block.fault(resources.name()).await?.map_or_else(|| error.into(), Error::from);
                // Unless the registry is away, the fault lies in the image that the client has named.
                let kind = if cause.kind == ErrorKind::Unavailable { cause.kind } else { ErrorKind::Invalid };
                return Err(Error::new(kind, format!("the image's layers cannot be read: {cause}")));
            }
        };
        let word = |offset: usize| u64::from(u32::from_le_bytes(superblock.as_chunks().0[offset / 4]));
        let (magic, is_64_bit, block_shift) = (word(0x38) & 0xffff, word(0x60) & 0x80 != 0, 10 + word(0x18));
        let blocks = word(0x4) | if is_64_bit { word(0x150) << 32 } else { 0 };
        if magic != 0xef53 || block_shift > 16 || !(1..1 << 34).contains(&blocks) {
            return Err(Error::invalid("the overlaybd image holds no ext4 filesystem; convert it again with ext4"));
        }
        Ok(blocks << block_shift)
    }

    async fn convert_all(
        &self,
        team: &Team,
        image: Option<&Image>,
        report: impl Fn(PullEvent) + Send + Sync,
    ) -> Result<Vec<Pin>> {
        // Every later layer's input names the one below it, so this keeps them all to the team.
        let input = team.cache_key("ext4");
        let mut layers = vec![self.convert(&[], &input, async |disk| aenv_image::format_disk(disk).await).await?.0];
        let Some(image) = image else { return Ok(layers) };
        let mut conversion = Conversion::new(image, &self.spool);
        for (index, layer) in image.layers().iter().enumerate() {
            let number = index + 1;
            let count = image.layers().len();
            let total = layer.size;
            let progress = |done, cached| {
                report(PullEvent::Layer { number, count, digest: layer.digest.clone(), done, total, cached })
            };
            let apply = async |disk: &Path| {
                let mut converter = Command::new(&self.program);
                converter.arg0("aenv").arg("convert-layer").env_clear();
                let mut reported = 0;
                progress(0, false);
                let throttled = |done: u64| {
                    if done - reported > total / 50 {
                        progress(std::mem::replace(&mut reported, done), false);
                    }
                };
                conversion.apply_layer(index, disk, converter, throttled).await
            };
            let (converted, cached) = match self.convert(&layers, &layer.diff_id, apply).await {
                Err(error) if index > 0 => {
                    self.keep_for_retry(team, disk_of(&layers, DISK_SIZE), &error).await;
                    return Err(error);
                }
                converted => converted?,
            };
            progress(total, cached);
            layers.push(converted);
        }
        Ok(layers)
    }

    /// The layer that `write` makes on top of `parents`, and whether it had been made before from the same `input`.
    async fn convert(
        &self,
        parents: &[Pin],
        input: &str,
        write: impl AsyncFnOnce(&Path) -> Result<(), aenv_image::Error>,
    ) -> Result<(Pin, bool)> {
        let input = format!("{input} on {} by {CONVERTER_VERSION}", parents.last().map(Pin::id).unwrap_or_default());
        let _turn = self.converting.take(input.clone()).await;
        if let Some(layer) = self.blobs.find_conversion(&input).await? {
            return Ok((layer, true));
        }
        let resources = self.allocator.allocate();
        let disk = self
            .block
            .open(resources.name(), Kind::Disk, DISK_SIZE, Some(parents.iter().map(Pin::id).collect()))
            .await?;
        // A conversion that fills the host's disk should fail, and so free it.
        self.block.abandon(resources.name()).await?;
        if let Err(error) = write(&self.block.path(disk)).await {
            return Err(resources.explain(error).await);
        }
        let layer = seal(&self.block, self.blobs.local(), disk, self.blobs.pins().reserve()).await?;
        let layer = layer.ok_or_else(|| Error::internal("the converter wrote nothing"))?;
        self.blobs.sync([layer.id()]).await?;
        self.catalog.put_conversion(&input, layer.id()).await?;
        Ok((layer, false))
    }
}

/// The input of the cached step by which [`Images::kept_snapshot`] keeps a disk.
pub(super) fn kept_as(disk: &Disk) -> String {
    input_of(IMAGE_LAYERS, disk)
}

fn input_of(label: &str, disk: &Disk) -> String {
    let ids = Vec::from_iter(disk.layers.iter().flat_map(|layer| layer.id.into_bytes()));
    format!("{label} {:032x}", XxHash3_128::oneshot(&ids))
}

fn disk_of(layers: &[Pin], size: u64) -> Disk {
    Disk { size, room: None, layers: layers.iter().map(reference).collect(), image_layers: layers.len() }
}

fn manifest(disk: Disk, shape: Shape, image: Option<&Image>) -> Manifest {
    let mut extension = Extension::default();
    extension.image_config = Some(image.map(Image::config).cloned().unwrap_or_default());
    let mut manifest = Manifest {
        version: VERSION,
        cpus: shape.cpus,
        memory_mib: shape.memory_mib,
        disk,
        drives: Vec::new(),
        boot_arguments: String::new(),
        memory: None,
        defaults: image.map(Image::defaults).unwrap_or_default(),
        image: image.and_then(Image::reference),
        startup: None,
    };
    manifest.set_extension(&extension);
    manifest
}
