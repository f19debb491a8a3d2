//! `aenv pull --from-file`. The servers do the work, and this only sends the list and watches.

use std::{collections::BTreeSet, io::Read, path::Path, process::ExitCode, time::Duration};

use aenv_api::{
    dataset::{Labels, ListPull, ListedImage, MOST_IMAGES, PullStatus, PulledImage},
    image::WithEntrypoint,
    template::NewTemplate,
};
use aenv_client::Client;
use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::{image_list, pull, report};
use crate::{
    output::{Output, note},
    progress,
};

const LONGEST_FILE: u64 = 64 << 20;
/// With the longest names, this many images fit a request.
const IMAGES_PER_REQUEST: usize = MOST_IMAGES / 2;
const INTERVAL: Duration = Duration::from_millis(250);
/// How long a server may be away before the watch is given up.
const PATIENCE: Duration = Duration::from_secs(120);

/// A list as the requests that carry it, each with an ID that follows from its content. So the same command finds the
/// same pulls again.
pub struct List(Vec<(String, ListPull)>);

impl List {
    pub fn read(path: &Path, template: &WithEntrypoint<NewTemplate>, labels: &Labels) -> Result<Self> {
        let file: Box<dyn Read> =
            if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(fs_err::File::open(path)?) };
        let read = || {
            let text = std::io::read_to_string(file.take(LONGEST_FILE + 1)).context("save it as UTF-8 text")?;
            ensure!(text.len() as u64 <= LONGEST_FILE, "it is over {} MiB; split it", LONGEST_FILE >> 20);
            image_list::parse(&text)
        };
        let images = read().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self::new(&images, template, labels))
    }

    fn new(images: &[ListedImage], template: &WithEntrypoint<NewTemplate>, labels: &Labels) -> Self {
        let part = |images: &[ListedImage]| {
            let request = ListPull::new(images.to_vec(), template.clone(), labels.clone());
            (hex::encode(&Sha256::digest(serde_json::json!(request).to_string())[..16]), request)
        };
        Self(images.chunks(IMAGES_PER_REQUEST).map(part).collect())
    }

    /// Queues it, with this user's Docker logins for its registries.
    pub async fn send(&self, client: &Client, refresh: bool) -> Result<()> {
        let mut logins = std::collections::HashMap::new();
        for (id, request) in &self.0 {
            let mut request = request.clone();
            request.refresh = refresh;
            for registry in BTreeSet::from_iter(request.images.iter().map(|listed| pull::registry(&listed.image))) {
                if let Some(login) = logins.entry(registry.to_owned()).or_insert_with(|| pull::credentials(registry)) {
                    let host = if registry == pull::HUB { "docker.io" } else { registry };
                    request.credentials.insert(host.to_owned(), login.clone());
                }
            }
            client.pull_list(id, &request).await?;
        }
        Ok(())
    }

    /// Waits until every image is ready or has failed.
    pub async fn watch(&self, client: &Client) -> Result<Vec<PulledImage>> {
        let bar = progress::count(self.len() as u64, "images");
        let mut images = Vec::new();
        let mut limited_by = Vec::new();
        // The parts are served in order, so the one that is watched is nearly all of the progress.
        for (id, _) in &self.0 {
            let before = images.len() as u64;
            loop {
                let status = patiently(client, id).await?;
                bar.set_position(before + u64::from(status.ready + status.failed));
                if status.has_ended() {
                    images.extend(status.images);
                    break;
                }
                for registry in status.limited_by.iter().filter(|registry| !limited_by.contains(*registry)) {
                    bar.suspend(|| note(&format!("Waiting for {registry}, which has asked for fewer requests")));
                }
                limited_by = status.limited_by;
                tokio::time::sleep(INTERVAL).await;
            }
        }
        Ok(images)
    }

    pub async fn cancel(&self, client: &Client) -> Result<()> {
        let mut was_found = false;
        for (id, _) in &self.0 {
            match client.cancel_pull(id).await {
                Err(error) if error.status() == Some(404) => {}
                result => was_found = result.map(|()| true)?,
            }
        }
        ensure!(was_found, "this list is not being pulled; give the same file, labels and settings as before");
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|(_, request)| request.images.len()).sum()
    }
}

async fn patiently(client: &Client, id: &str) -> Result<PullStatus> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match client.pull_status(id).await {
            Err(error) if error.is_transient() && Instant::now() < deadline => tokio::time::sleep(4 * INTERVAL).await,
            Err(error) if error.is_transient() => {
                return Err(error)
                    .context("the pull goes on once the server is back; run this command again to see it");
            }
            result => return Ok(result?),
        }
    }
}

/// Prints each image's outcome, and fails if any image has.
pub fn summarise(images: &[PulledImage], output: Output) -> Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    for image in images {
        if let Some(error) = &image.error {
            code = report(&anyhow!("{}: {error}", image.image.escape_debug()));
        }
    }
    let (total, ready) = (images.len(), images.iter().filter(|image| image.error.is_none()).count());
    output.print(images, || match total - ready {
        0 => format!("All {total} images are ready."),
        failed => format!("{ready} of {total} images are ready. Run this command again to retry the other {failed}."),
    })?;
    Ok(code)
}
