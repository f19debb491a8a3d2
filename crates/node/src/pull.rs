//! From an image to a template: convert its layers, boot it once, and keep the snapshot.

use std::{path::Path, sync::Arc};

use aenv_api::template::{NewTemplate, PullEvent, RegistryCredentials};
use aenv_catalog::Build;
use aenv_image::Image;
use aenv_store::Manifest;
use tokio::sync::mpsc;

use crate::{
    Error, Result,
    build::startup,
    convert::image_snapshot,
    names,
    pool::{Pool, Stock},
    services::Services,
};

pub const DEFAULT_CPUS: u32 = 1;
pub const DEFAULT_MEMORY_MIB: u32 = 1024;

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
    let startup = startup::checked(request.start_cmd, request.ready_cmd, request.probe)?;

    step("Reading the image");
    let image = match &source {
        Source::Registry { image, credentials } => services.image(image, credentials.clone()).await?,
        Source::Archive(file) => {
            Image::from_archive(Path::new(&format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)))).await?
        }
    };
    let (name, tag) = match (name, image.default_name()) {
        (Some(name), _) => name,
        (None, Some(name)) => names::template(&name)?,
        (None, None) => return Err(Error::invalid("the image has no name of its own; give one with --name")),
    };

    let disk = image_snapshot(services, Some(&image), shape, report).await?;

    step(if startup.is_some() { "Booting, and waiting until it is ready" } else { "Booting" });
    let manifest = Manifest { startup, ..disk.manifest.clone() };
    let snapshot = Arc::new(startup::make_template(services, manifest, &step).await?);

    let (build, released) = services.catalog.put_build(&snapshot, Some((&name, &tag)), None).await?;
    services.release(released);
    services.note_warm(snapshot.id.to_string());
    Pool::stock(services, Stock::Loaded(snapshot));
    Ok(build)
}
