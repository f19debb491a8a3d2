//! From an image to a template: convert its layers, boot it once, and keep the snapshot.

use std::{path::Path, sync::Arc};

use aenv_api::{
    control,
    template::{NewTemplate, PullEvent, RegistryCredentials},
};
use aenv_block::Kind;
use aenv_catalog::Build;
use aenv_image::{CONVERTER_VERSION, DISK_SIZE, Image};
use aenv_store::{Manifest, Pin, manifest::VERSION};
use anyhow::Context;
use tokio::{process::Command, sync::mpsc};

use crate::{
    Error, Phases, Result, agent,
    capture::{Then, seal},
    machine::Lease,
    names,
    pool::{Pool, Stock},
    run::{Run, Supply},
    services::{Services, sync},
    snapshot::{Pinned, reference},
    trace,
};

const DEFAULT_CPUS: u32 = 1;
const DEFAULT_MEMORY_MIB: u32 = 1024;

pub enum Source {
    Registry {
        image: String,
        credentials: Option<RegistryCredentials>,
    },
    /// An OCI layout or the output of `docker save`, as a tar file that may have no name.
    Archive(std::fs::File),
}

pub async fn pull(
    services: &Arc<Services>,
    source: Source,
    request: NewTemplate,
    events: mpsc::Sender<PullEvent>,
) -> Result<Build> {
    // A client that is slow or gone misses some progress, and holds nothing up.
    let report = |event| drop(events.try_send(event));
    let step = |message: &str| report(PullEvent::Step { message: message.to_owned() });
    let shape =
        names::shape(request.cpu_count.unwrap_or(DEFAULT_CPUS), request.memory_mb.unwrap_or(DEFAULT_MEMORY_MIB))?;
    let name = request.name.as_deref().map(names::template).transpose()?;

    step("Reading the image");
    let image = match &source {
        Source::Registry { image, credentials } => Image::from_registry(image, credentials.clone()).await?,
        Source::Archive(file) => {
            Image::from_archive(Path::new(&format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)))).await?
        }
    };
    let (name, tag) = match (name, image.default_name()) {
        (Some(name), _) => name,
        (None, Some(name)) => names::template(&name)?,
        (None, None) => return Err(Error::invalid("the image has no name of its own; give one with --name")),
    };

    let mut layers = vec![convert(services, &[], "ext4", async |disk| aenv_image::format_disk(disk).await).await?.0];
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

    step("Booting");
    let manifest = Manifest {
        version: VERSION,
        cpus: shape.cpus,
        memory_mib: shape.memory_mib,
        disk_size: DISK_SIZE,
        disk: layers.iter().map(reference).collect(),
        image_layers: layers.len(),
        memory: None,
        defaults: image.defaults(),
        image: image.reference(),
    };
    let phases = Phases::start();
    let mut run = rehearse(services, Pinned::create(&services.pins, manifest)?).await?;
    step("Saving the snapshot");
    // So that the disk can also boot without the memory.
    run.tell(control::SYNC_PATH).await?;
    let booted = run.capture(true, Then::Stop, &phases).await?;
    drop(run);

    // A trial start shows that the snapshot works, and what a start touches.
    let mut manifest = booted.manifest.clone();
    let run = rehearse(services, booted).await?;
    let memory = run.machine.vm.memory();
    let touched = tokio::task::spawn_blocking(move || memory.touched()).await??;
    let wake_trace = trace::store(&services.pins, &touched.ranges)?;
    sync(services.pins.blobs(), [wake_trace.id()]).await?;
    manifest.memory.iter_mut().for_each(|memory| memory.wake_trace = Some(reference(&wake_trace)));
    let snapshot = Arc::new(Pinned::create(&services.pins, manifest)?);

    let (build, released) = services.catalog.put_build(&snapshot, Some((&name, &tag)), None).await?;
    services.release(released);
    Pool::stock(services, Stock::Loaded(snapshot));
    Ok(build)
}

/// Starts a snapshot and runs a command in it.
async fn rehearse(services: &Arc<Services>, snapshot: Pinned) -> Result<Run> {
    let mut run = Run::start(services, Arc::new(snapshot), Supply::Fresh, &Phases::start()).await?;
    run.greet(None).await?;
    if let Err(error) = run.while_alive(agent::rehearse(&run.link)).await {
        // The image's user may not exist, say, and commands can still name another.
        tracing::info!("a trial command failed: {error:#}");
    }
    Ok(run)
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
