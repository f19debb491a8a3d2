//! From an image to a disk: each of its layers is converted once, on top of those below it.

use std::{
    collections::BTreeMap,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use aenv_api::template::{PullEvent, RegistryCredentials};
use aenv_block::Kind;
use aenv_catalog::Catalog;
use aenv_image::{AllowedRegistries, CONVERTER_VERSION, DISK_SIZE, Image, OverlaybdLayer};
use aenv_store::{
    Location, Manifest, Pin,
    manifest::{Disk, VERSION},
};
use aenv_vm::Shape;
use tokio::process::Command;

use crate::{
    blobs::{Blobs, Pinned, reference, seal},
    error::{Error, ErrorKind, Result},
    keyed_locks::KeyedLocks,
    machine::Allocator,
};

pub struct Images {
    catalog: Catalog,
    blobs: Arc<Blobs>,
    block: Arc<aenv_block::Client>,
    allocator: Arc<Allocator>,
    registries: AllowedRegistries,
    /// Stands in for Docker Hub.
    mirror: Option<String>,
    /// The `aenv` binary, which converts each layer in a process of its own.
    program: PathBuf,
    /// By what a layer is made from, so that it is made once however many images share it.
    converting: KeyedLocks,
}

impl Images {
    pub fn new(
        catalog: Catalog,
        blobs: Arc<Blobs>,
        block: Arc<aenv_block::Client>,
        allocator: Arc<Allocator>,
        registries: AllowedRegistries,
        mirror: Option<String>,
        program: PathBuf,
    ) -> Self {
        Self { catalog, blobs, block, allocator, registries, mirror, program, converting: KeyedLocks::default() }
    }

    /// Reads the manifest of an image that a client has named.
    pub(super) async fn find(&self, name: &str, credentials: Option<RegistryCredentials>) -> Result<Image> {
        self.registries.check(name)?;
        Ok(match self.mirror.as_ref().and_then(|mirror| aenv_image::mirrored(name, mirror)) {
            // The client's login is Docker Hub's.
            Some(name) => Image::from_registry(&name, None).await?,
            None => Image::from_registry(name, credentials).await?,
        })
    }

    /// A snapshot that boots the image's disk or, without an image, an empty one.
    pub(super) async fn snapshot(
        &self,
        image: Option<&Image>,
        shape: Shape,
        report: impl Fn(PullEvent) + Send + Sync,
    ) -> Result<Pinned> {
        let (disk, _layers) = self.disk(image, report).await?;
        let manifest = Manifest {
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
        Pinned::create(self.blobs.pins(), manifest)
    }

    /// The image as a disk, and the pins of its layers.
    pub(super) async fn disk(
        &self,
        image: Option<&Image>,
        report: impl Fn(PullEvent) + Send + Sync,
    ) -> Result<(Disk, Vec<Pin>)> {
        let (layers, size) = match image.and_then(|image| Some((image, image.overlaybd_layers()?))) {
            Some((image, remote)) => {
                let layers = self.refer(image, remote).await?;
                let size = self.filesystem_size(&layers).await?;
                (layers, size)
            }
            None => (self.convert_all(image, report).await?, DISK_SIZE),
        };
        Ok((
            Disk { size, room: None, layers: layers.iter().map(reference).collect(), image_layers: layers.len() },
            layers,
        ))
    }

    /// Makes blobs of layers that stay in their registry.
    async fn refer(&self, image: &Image, layers: Vec<OverlaybdLayer>) -> Result<Vec<Pin>> {
        if let Some((layer, login)) = layers.first().zip(image.credentials()) {
            self.blobs.remember_login(&layer.repository, login)?;
        }
        let mut pins = Vec::new();
        for OverlaybdLayer { repository, digest, size } in layers {
            let input = format!("{repository}@{digest}");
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

    async fn convert_all(&self, image: Option<&Image>, report: impl Fn(PullEvent) + Send + Sync) -> Result<Vec<Pin>> {
        let mut layers = vec![self.convert(&[], "ext4", async |disk| aenv_image::format_disk(disk).await).await?.0];
        let Some(image) = image else { return Ok(layers) };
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
                image.apply_layer(index, disk, converter, throttled).await
            };
            let (converted, cached) = self.convert(&layers, &layer.diff_id, apply).await?;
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
