//! Pulling lists of images. A list goes into the catalog's queue, and each node takes images from there while it has room.

use std::{collections::HashSet, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use aenv_api::{
    dataset::{LONGEST_IMAGE, ListPull, ListedImage, MOST_IMAGES, check_labels},
    team::Team,
    template::NewTemplate,
};
use aenv_catalog::{Build, Catalog, Outcome, QueuedImage, Reference, Turn, template_name_of};
use futures::FutureExt;
use sha2::{Digest, Sha256};
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
    time::sleep,
};

use super::{
    images::Images,
    pull::{Source, prepare},
    startup,
    templates::Templates,
    workshop::Workshop,
};
use crate::{
    cluster_lease::ClusterLease,
    error::{Error, ErrorKind, Result},
    names::{self, DEFAULT_SHAPE},
    quota::Quotas,
};

/// How often the queue is looked at while images wait, or another node may have been given some.
const INTERVAL: Duration = Duration::from_secs(1);
const MOST_ATTEMPTS: u32 = 5;
/// The wait before an image's second attempt. It doubles for each further one.
const FIRST_WAIT: Duration = Duration::from_secs(2);
/// How long all nodes leave a registry alone once it has asked for fewer requests.
const RESPITE: Duration = Duration::from_secs(60);

pub struct ListPuller {
    pub catalog: Catalog,
    pub lease: ClusterLease,
    pub images: Arc<Images>,
    pub workshop: Arc<Workshop>,
    pub templates: Arc<Templates>,
    pub quotas: Arc<Quotas>,
    /// The most images that the whole cluster pulls from one registry at once.
    pub concurrency: u32,
    pub queued: Notify,
}

impl ListPuller {
    /// Refuses what is wrong with the request as a whole. What is wrong with one image fails only that one.
    pub async fn queue(&self, team: &Team, id: &str, mut request: ListPull) -> Result<()> {
        if !(1..=64).contains(&id.len()) || !id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Err(Error::invalid("a pull's ID is 1 to 64 letters, digits or hyphens"));
        }
        let NewTemplate { name, cpu_count, memory_mb, start_cmd, ready_cmd, probe } = request.template.request.clone();
        if name.is_some() {
            return Err(Error::invalid("the images cannot all have one name; give each its own `name`"));
        }
        names::shape_or(cpu_count, memory_mb, DEFAULT_SHAPE)?;
        startup::checked(start_cmd, ready_cmd, probe)?;
        check_labels(&request.labels).map_err(Error::invalid)?;
        let content = serde_json::json!([request.images, request.template, request.labels]);
        let digest = hex::encode(Sha256::digest(content.to_string()));
        let images = queued(std::mem::take(&mut request.images))?;
        if !self.catalog.of(team).put_pull(id, &digest, &request, &images).await? {
            return Err(Error::conflict(format!("pull {id} is of another list, or has other settings; use a new ID")));
        }
        self.queued.notify_one();
        Ok(())
    }

    pub async fn run(self: Arc<Self>) {
        // Converting an image keeps about one CPU busy.
        let most = std::thread::available_parallelism().map_or(1, usize::from).max(2);
        let mut pulls = JoinSet::new();
        // The catalog may count images as this node's that it is not pulling: an earlier server's, or one that was taken
        // although the reply was lost. They are put back once nothing else is under way.
        let mut has_strays = true;
        let mut round = 0;
        loop {
            round += 1;
            let registries = self.catalog.pull_registries().await;
            let may_have_work = self.catalog.is_shared() || !registries.as_ref().is_ok_and(Vec::is_empty);
            let mut registries = registries.unwrap_or_default();
            if has_strays && pulls.is_empty() && !registries.is_empty() {
                has_strays = self.catalog.give_back_turns().await.is_err();
            }
            // Each registry is first in its turn, so that a long list keeps no other waiting.
            let first = round % registries.len().max(1);
            registries.rotate_left(first);
            for registry in &registries {
                while !has_strays && pulls.len() < most && !self.lease.is_draining() {
                    match self.catalog.take_turn(registry, self.concurrency).await {
                        Ok(Some(turn)) => drop(pulls.spawn(self.clone().serve(turn))),
                        Ok(None) => break,
                        Err(_) => has_strays = true,
                    }
                }
            }
            tokio::select! {
                Some(_) = pulls.join_next() => {}
                () = self.queued.notified() => {}
                () = sleep(INTERVAL), if may_have_work => {}
            }
        }
    }

    async fn serve(self: Arc<Self>, turn: Turn) {
        let pulled = match turn.attempts {
            ..=MOST_ATTEMPTS => AssertUnwindSafe(Box::pin(self.pull(&turn))).catch_unwind().await,
            _ => Ok(Err(Error::internal("its servers kept stopping while they pulled it; see their logs"))),
        };
        let outcome = match pulled.unwrap_or_else(|_| Err(Error::internal("the server has a fault; see its log"))) {
            Ok(()) => Outcome::Ready,
            Err(error) if error.is_rate_limit() => Outcome::Limited(RESPITE),
            Err(Error { kind: ErrorKind::Unavailable | ErrorKind::TooMany, .. }) if turn.attempts < MOST_ATTEMPTS => {
                Outcome::Later(FIRST_WAIT * (1 << (turn.attempts - 1)))
            }
            Err(error) => Outcome::Failed(error.message),
        };
        while let Err(error) = self.catalog.end_turn(&turn, &outcome).await {
            tracing::warn!(image = turn.image.image, "cannot record the end of its pull: {error}");
            sleep(5 * INTERVAL).await;
        }
    }

    async fn pull(&self, turn: &Turn) -> Result<()> {
        let Turn { team, image: QueuedImage { image, name, registry, .. }, settings, .. } = turn;
        // A wrong image makes a wrong name too, and is the cause.
        aenv_image::registry_of(image)?;
        self.quotas.check_storage(team).await?;
        let mut request = settings.template.clone();
        request.request.name = Some(name.clone());
        let source =
            Source::Registry { image: image.clone(), credentials: settings.credentials.get(registry).cloned() };
        let (unheard, _) = mpsc::channel(1);
        let (name, tag, snapshot) = prepare(&self.images, &self.workshop, team, source, request, unheard).await?;

        // An image that has not changed keeps its build, with the memory that it may have earned.
        match self.catalog.of(team).build(Reference::Template(&name, Some(&tag))).await? {
            Some(Build { snapshot: present, .. }) if present.manifest == snapshot.manifest => {
                self.catalog.renew_build(present.id).await?;
            }
            _ => {
                self.templates.put(team, &snapshot, Some((&name, &tag)), None).await?;
                self.templates.note_warm(snapshot.id.to_string());
            }
        }
        let labels = settings.labels.iter().map(|(name, value)| (name.clone(), Some(value.clone())));
        self.templates.change_labels(team, &name, &labels.collect()).await.map(drop)
    }
}

fn queued(images: Vec<ListedImage>) -> Result<Vec<QueuedImage>> {
    if !(1..=MOST_IMAGES).contains(&images.len()) {
        return Err(Error::invalid(format!("a pull has from 1 to {MOST_IMAGES} images; send a longer list in parts")));
    }
    let mut names = HashSet::new();
    let mut queued = Vec::new();
    for ListedImage { image, name, .. } in images {
        if image.len().max(name.as_ref().map_or(0, String::len)) > LONGEST_IMAGE {
            return Err(Error::invalid(format!("{image:.60}… is too long; use at most {LONGEST_IMAGE} bytes")));
        }
        let name = name.unwrap_or_else(|| template_name_of(&image));
        if !names.insert(name.clone()) {
            return Err(Error::invalid(format!("two images would both be named '{name}'; give each its own name")));
        }
        let registry = aenv_image::registry_of(&image).unwrap_or_default();
        queued.push(QueuedImage::new(image, name, registry));
    }
    Ok(queued)
}
