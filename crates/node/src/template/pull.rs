//! From an image to a template: convert its layers, and run its start command if it has one.

use std::{
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use aenv_api::{
    image::WithEntrypoint,
    team::Team,
    template::{NewTemplate, PullEvent, RegistryCredentials},
};
use aenv_catalog::Build;
use aenv_image::Image;
use aenv_store::{Headroom, Manifest};
use tokio::sync::mpsc;

use super::{entrypoint, finder::Purpose, images::Images, startup, templates::Templates, workshop::Workshop};
use crate::{
    blobs::Pinned,
    error::{Error, Result},
    names::{self, DEFAULT_SHAPE},
};

pub enum Source {
    Registry {
        image: String,
        credentials: Option<RegistryCredentials>,
    },
    /// An OCI layout or the output of `docker save`, as a tar file that may be compressed and may have no name.
    Archive(std::fs::File),
}

pub async fn pull(
    images: &Images,
    workshop: &Workshop,
    templates: &Templates,
    team: &Team,
    source: Source,
    request: WithEntrypoint<NewTemplate>,
    events: mpsc::Sender<PullEvent>,
) -> Result<Build> {
    let (name, tag, snapshot) = prepare(images, workshop, team, source, request, events).await?;
    let build = templates.put(team, &snapshot, Some((&name, &tag)), None).await?;
    templates.warm_up(snapshot);
    Ok(build)
}

/// Makes a template's snapshot, and returns it with the name and the tag that it is to have.
pub(super) async fn prepare(
    images: &Images,
    workshop: &Workshop,
    team: &Team,
    source: Source,
    request: WithEntrypoint<NewTemplate>,
    events: mpsc::Sender<PullEvent>,
) -> Result<(String, String, Arc<Pinned>)> {
    let WithEntrypoint { request, run_entrypoint, .. } = request;
    // A client that is slow or gone misses some progress, and holds nothing up.
    let report = |event| drop(events.try_send(event));
    let step = |message: &str| report(PullEvent::Step { message: message.to_owned() });
    let shape = names::shape_or(request.cpu_count, request.memory_mb, DEFAULT_SHAPE)?;
    let name = request.name.as_deref().map(names::template).transpose()?;
    let startup = startup::checked(request.start_cmd, request.ready_cmd, request.probe)?;

    step("Reading the image");
    let image = match source {
        Source::Registry { image, credentials } => images.finder().find(&image, credentials, Purpose::Pull).await?,
        Source::Archive(file) => open_archive(file, workshop.scratch().to_owned()).await?,
    };
    let (name, tag) = match (name, image.default_name()) {
        (Some(name), _) => name,
        (None, Some(name)) => names::template(&name)?,
        (None, None) => return Err(Error::invalid("the image has no name of its own; give one with --name")),
    };

    let disk = images.snapshot(team, Some(&image), shape, report).await?;

    let is_started = startup.is_some() || run_entrypoint == Some(true);
    let mut manifest = Manifest { startup, ..disk.manifest.clone() };
    if let Some(warning) = entrypoint::settle(&mut manifest, run_entrypoint, workshop.runs_entrypoints())? {
        step(&format!("warning: {warning}"));
    }
    step(if is_started { "Starting it, and waiting until it is ready" } else { "Getting ready for its first start" });
    Ok((name, tag, Arc::new(startup::make_template(workshop, manifest, &step).await?)))
}

async fn open_archive(file: std::fs::File, scratch: PathBuf) -> Result<Image> {
    let headroom = Headroom::of(&scratch);
    let decompress = move || aenv_image::decompress_archive(file, &scratch, |length| headroom.claim(length));
    let file = tokio::task::spawn_blocking(decompress).await???;
    Ok(Image::from_archive(Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd()))).await?)
}
