//! From an image to a disk: each of its layers is converted once, on top of those below it.

use std::{path::Path, sync::Arc};

use aenv_api::template::PullEvent;
use aenv_block::Kind;
use aenv_image::{CONVERTER_VERSION, DISK_SIZE, Image};
use aenv_store::{Manifest, Pin, manifest::VERSION};
use aenv_vm::Shape;
use anyhow::Context;
use tokio::process::Command;

use crate::{
    Result,
    capture::seal,
    machine::Lease,
    services::{Services, sync},
    snapshot::{Pinned, reference},
};

/// A snapshot that boots the image's disk or, without an image, an empty one.
pub async fn image_snapshot(
    services: &Arc<Services>,
    image: Option<&Image>,
    shape: Shape,
    report: impl Fn(PullEvent) + Send + Sync,
) -> Result<Pinned> {
    let mut layers = vec![convert(services, &[], "ext4", async |disk| aenv_image::format_disk(disk).await).await?.0];
    if let Some(image) = image {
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
    }

    let manifest = Manifest {
        version: VERSION,
        cpus: shape.cpus,
        memory_mib: shape.memory_mib,
        disk_size: DISK_SIZE,
        disk: layers.iter().map(reference).collect(),
        image_layers: layers.len(),
        memory: None,
        defaults: image.map(Image::defaults).unwrap_or_default(),
        image: image.and_then(Image::reference),
        startup: None,
    };
    Ok(Pinned::create(&services.pins, manifest)?)
}

/// The layer that `write` makes on top of `parents`, and whether it had been made before from the same `input`.
async fn convert(
    services: &Arc<Services>,
    parents: &[Pin],
    input: &str,
    write: impl AsyncFnOnce(&Path) -> Result<(), aenv_image::Error>,
) -> Result<(Pin, bool)> {
    let input = format!("{input} on {} by {CONVERTER_VERSION}", parents.last().map(Pin::id).unwrap_or_default());
    let lock = {
        let mut locks = services.converting.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(&input).and_then(std::sync::Weak::upgrade).unwrap_or_default();
        locks.insert(input.clone(), Arc::downgrade(&lock));
        lock
    };
    let _turn = lock.lock().await;
    if let Some(layer) = services.catalog.conversion(&input).await?.and_then(|layer| services.pins.pin(layer).ok()) {
        return Ok((layer, true));
    }
    let lease = Lease::new(services, aenv_api::id::short());
    let disk =
        services.block.open(&lease.name, Kind::Disk, DISK_SIZE, Some(parents.iter().map(Pin::id).collect())).await?;
    write(&services.block.path(disk)).await?;
    let layer = seal(services, disk, services.pins.reserve()).await?.context("the converter wrote nothing")?;
    sync(services.pins.blobs(), [layer.id()]).await?;
    services.catalog.put_conversion(&input, layer.id()).await?;
    Ok((layer, false))
}
