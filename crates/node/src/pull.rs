//! From an image to a template: convert its layers, boot it once, and keep the snapshot.

use std::{path::Path, sync::Arc};

use aenv_api::template::{NewTemplate, PullEvent, RegistryCredentials};
use aenv_catalog::Build;
use aenv_image::Image;
use tokio::sync::mpsc;

use crate::{
    Error, Phases, Result,
    convert::image_snapshot,
    names,
    pool::{Pool, Stock},
    run::{Run, Supply},
    services::Services,
    trace::finish_template,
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

    let disk = image_snapshot(services, Some(&image), shape, report).await?;

    step("Booting");
    let mut run = Run::start(services, Arc::new(disk), Supply::Fresh, &Phases::start()).await?;
    run.greet(None).await?;
    step("Saving the snapshot");
    let snapshot = Arc::new(finish_template(run).await?);

    let (build, released) = services.catalog.put_build(&snapshot, Some((&name, &tag)), None).await?;
    services.release(released);
    Pool::stock(services, Stock::Loaded(snapshot));
    Ok(build)
}
