//! From an image to a disk: each of its layers is converted once, on top of those below it.

use std::{collections::BTreeMap, os::unix::fs::FileExt, path::Path, sync::Arc};

use aenv_api::template::PullEvent;
use aenv_block::Kind;
use aenv_image::{CONVERTER_VERSION, DISK_SIZE, Image, OverlaybdLayer};
use aenv_store::{
    Location, Manifest, Pin,
    manifest::{Disk, VERSION},
};
use aenv_vm::Shape;
use anyhow::Context;
use tokio::process::Command;

use crate::{
    Error, Result,
    blobs::sync,
    capture::seal,
    machine::Lease,
    services::Services,
    snapshot::{Pinned, reference},
};

/// A snapshot that boots the image's disk or, without an image, an empty one.
pub async fn image_snapshot(
    services: &Arc<Services>,
    image: Option<&Image>,
    shape: Shape,
    report: impl Fn(PullEvent) + Send + Sync,
) -> Result<Pinned> {
    let (disk, _layers) = image_disk(services, image, report).await?;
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
    Ok(Pinned::create(&services.pins, manifest)?)
}

/// The image as a disk, and the pins of its layers.
pub async fn image_disk(
    services: &Arc<Services>,
    image: Option<&Image>,
    report: impl Fn(PullEvent) + Send + Sync,
) -> Result<(Disk, Vec<Pin>)> {
    let (layers, size) = match image.and_then(|image| Some((image, image.overlaybd_layers()?))) {
        Some((image, remote)) => {
            let layers = refer(services, image, remote).await?;
            let size = filesystem_size(services, &layers).await?;
            (layers, size)
        }
        None => (convert_all(services, image, report).await?, DISK_SIZE),
    };
    Ok((Disk { size, room: None, layers: layers.iter().map(reference).collect(), image_layers: layers.len() }, layers))
}

/// Makes blobs of layers that stay in their registry.
async fn refer(services: &Services, image: &Image, layers: Vec<OverlaybdLayer>) -> Result<Vec<Pin>> {
    if let Some((layer, login)) = layers.first().zip(image.credentials()) {
        services.logins.remember(&layer.repository, login)?;
    }
    let mut pins = Vec::new();
    for OverlaybdLayer { repository, digest, size } in layers {
        let input = format!("{repository}@{digest}");
        let _turn = services.turns.take(input.clone()).await;
        let pin = match converted(services, &input).await? {
            Some(pin) => pin,
            None => {
                let pin = services.pins.reserve();
                let location = Location::Registry { repository, digest, size };
                services.catalog.put_locations(&BTreeMap::from([(pin.id(), location)])).await?;
                services.catalog.put_conversion(&input, pin.id()).await?;
                services.locate([&pin]).await?;
                pin
            }
        };
        pins.push(pin);
    }
    Ok(pins)
}

/// Reads the size from the superblock.
async fn filesystem_size(services: &Arc<Services>, layers: &[Pin]) -> Result<u64> {
    let lease = Lease::new(services, aenv_api::id::short());
    let disk =
        services.block.open(&lease.name, Kind::ReadOnlyDisk, 4096, Some(layers.iter().map(Pin::id).collect())).await?;
    let (path, mut superblock) = (services.block.path(disk), [0; 1024]);
    let read = move || std::fs::File::open(path)?.read_exact_at(&mut superblock, 1024).map(|()| superblock);
    let superblock = match tokio::task::spawn_blocking(read).await? {
        Ok(superblock) => superblock,
        Err(error) => {
            let cause = services.block.failure(&lease.name).await?.unwrap_or(error.to_string());
            return Err(Error::invalid(format!("the image's layers cannot be read: {cause}")));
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

async fn converted(services: &Services, input: &str) -> Result<Option<Pin>> {
    let Some(layer) = services.catalog.conversion(input).await? else { return Ok(None) };
    Ok(services.hold(layer).await.ok())
}

async fn convert_all(
    services: &Arc<Services>,
    image: Option<&Image>,
    report: impl Fn(PullEvent) + Send + Sync,
) -> Result<Vec<Pin>> {
    let mut layers = vec![convert(services, &[], "ext4", async |disk| aenv_image::format_disk(disk).await).await?.0];
    let Some(image) = image else { return Ok(layers) };
    for (index, layer) in image.layers().iter().enumerate() {
        let (number, count, total) = (index + 1, image.layers().len(), layer.size);
        let progress = |done, cached| {
            report(PullEvent::Layer { number, count, digest: layer.digest.clone(), done, total, cached })
        };
        let apply = async |disk: &Path| {
            let mut converter = Command::new(&services.program);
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
        let (converted, cached) = convert(services, &layers, &layer.diff_id, apply).await?;
        progress(total, cached);
        layers.push(converted);
    }
    Ok(layers)
}

/// The layer that `write` makes on top of `parents`, and whether it had been made before from the same `input`.
async fn convert(
    services: &Arc<Services>,
    parents: &[Pin],
    input: &str,
    write: impl AsyncFnOnce(&Path) -> Result<(), aenv_image::Error>,
) -> Result<(Pin, bool)> {
    let input = format!("{input} on {} by {CONVERTER_VERSION}", parents.last().map(Pin::id).unwrap_or_default());
    let _turn = services.turns.take(input.clone()).await;
    if let Some(layer) = converted(services, &input).await? {
        return Ok((layer, true));
    }
    let lease = Lease::new(services, aenv_api::id::short());
    let disk =
        services.block.open(&lease.name, Kind::Disk, DISK_SIZE, Some(parents.iter().map(Pin::id).collect())).await?;
    // A conversion that fills the host's disk should fail, and so free it.
    services.block.abandon(&lease.name).await?;
    write(&services.block.path(disk)).await?;
    let layer = seal(services, disk, services.pins.reserve()).await?.context("the converter wrote nothing")?;
    sync(services.pins.blobs(), [layer.id()]).await?;
    services.catalog.put_conversion(&input, layer.id()).await?;
    Ok((layer, false))
}
