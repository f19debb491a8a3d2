//! Finds or makes the snapshot that a new sandbox starts from.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_api::{storage::AttachedDrive, team::Team, template::RegistryCredentials};
use aenv_catalog::{Build, Started};
use aenv_image::Image;
use aenv_store::{
    Manifest,
    manifest::{Disk, Drive},
};
use aenv_vm::Shape;
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use twox_hash::XxHash3_128;
use uuid::Uuid;

use super::{
    entrypoint,
    finder::Purpose,
    images::{Images, kept_as},
    popularity::Popularity,
    startup::make_warm_template,
    templates::Templates,
    workshop::Workshop,
};
use crate::{
    background::Background,
    blobs::Pinned,
    error::{Error, ErrorKind, Result},
    hooks::ExtensionParams,
    keyed_locks::KeyedLocks,
    names::{self, DEFAULT_SHAPE},
};

/// Both engines have few interrupt lines for virtio devices.
const MOST_DRIVES: usize = 8;
const LARGEST_DISK_MIB: u64 = 1 << 20;
/// A little less than the minute that the SDKs give a request.
const SDK_PATIENCE: Duration = Duration::from_secs(55);
/// How long a start that could do without saved memory waits for it, as it may when another node has yet to store it.
const WARM_WITHIN: Duration = Duration::from_secs(1);
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(300);

/// What a client names to start from.
pub enum Origin {
    /// A template, a snapshot, or else an image with its registry.
    Name(String),
    /// An image, which is converted once.
    Image(String),
    /// An image, with disks and boot arguments of the client's own.
    Cold(Box<Cold>),
}

#[derive(Clone)]
pub struct Cold {
    pub image: String,
    pub credentials: Option<RegistryCredentials>,
    pub disk_mib: Option<u64>,
    pub boot_arguments: String,
    pub drives: Vec<AttachedDrive>,
}

/// The snapshot that an [`Origin`] stands for, and what a sandbox's record says of it.
pub struct Resolved {
    pub snapshot: Arc<Pinned>,
    pub template_id: String,
    pub alias: Option<String>,
    /// The ID of the snapshot that was named, if that was taken of a sandbox.
    pub sandbox_snapshot: Option<Uuid>,
    /// What its client should be told.
    pub notice: Option<String>,
    /// What its start counts for.
    pub started: Option<Started>,
    /// What it inherits, unless its request has its own.
    pub extension_params: ExtensionParams,
}

pub struct Origins {
    images: Arc<Images>,
    workshop: Arc<Workshop>,
    templates: Arc<Templates>,
    background: Background,
    /// By what a template without a name is made from.
    making: KeyedLocks,
    popularity: Popularity,
    /// A digest of the agent. A template keeps the agent that it was made with, so a new agent needs new templates.
    agent: String,
    /// How long a start waits for its image, if not to the end.
    image_wait: Option<Duration>,
    /// By image and team, for the next start of it.
    unheard_failures: Mutex<HashMap<String, (Instant, Error)>>,
}

impl Origins {
    pub fn new(
        images: Arc<Images>,
        workshop: Arc<Workshop>,
        templates: Arc<Templates>,
        background: Background,
        agent: &[u8],
        image_wait: Option<Duration>,
    ) -> Self {
        let agent = format!("{:032x}", XxHash3_128::oneshot(agent));
        Self {
            popularity: Popularity::new(workshop.warm_after()),
            images,
            workshop,
            templates,
            background,
            making: KeyedLocks::default(),
            agent,
            image_wait,
            unheard_failures: Mutex::default(),
        }
    }

    /// Any part of the size that is not given is the origin's own.
    pub async fn resolve(
        self: &Arc<Self>,
        team: &Team,
        origin: &Origin,
        cpus: Option<u32>,
        memory_mib: Option<u32>,
        run_entrypoint: Option<bool>,
    ) -> Result<Resolved> {
        let shape = |default| names::shape_or(cpus, memory_mib, default);
        let (image, cold) = match origin {
            Origin::Cold(cold) => (&cold.image, Some(cold.clone())),
            Origin::Image(image) => (image, None),
            Origin::Name(name) => match self.find_template(team, name).await? {
                Some((build, snapshot)) => {
                    let shape = shape(snapshot.shape())?;
                    let is_of_a_sandbox = build.sandbox_id.is_some();
                    let resolved = self.resolve_build(team, build, snapshot, shape).await?;
                    return self.settle_entrypoint(resolved, run_entrypoint, is_of_a_sandbox);
                }
                None => (name, None),
            },
        };
        let needs_command = run_entrypoint.unwrap_or(self.workshop.runs_entrypoints());
        // Unboxed, the future of a create is nested too deeply for the compiler of any crate that awaits it.
        let prepare = Box::pin(self.clone().resolve_image(
            team.clone(),
            image.clone(),
            cold,
            shape(DEFAULT_SHAPE)?,
            needs_command,
        ));
        let background = self.background.clone();
        let resolved =
            self.wait_for_image(team, image, Box::pin(async move { background.detach(prepare).await })).await?;
        self.templates.note_warm(image.clone());
        self.settle_entrypoint(resolved, run_entrypoint, false)
    }

    /// Gives nothing for the name of an image. A short name could as well be a mistyped template's, which should not go to
    /// a registry.
    async fn find_template(&self, team: &Team, name: &str) -> Result<Option<(Build, Arc<Pinned>)>> {
        if !aenv_image::has_registry(name) {
            return self.templates.require(team, name).await.map(Some);
        }
        match self.templates.find(team, name).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// A snapshot whose disk has all the files of a template or, if there is none of that name, of an image.
    pub async fn files_of(
        &self,
        team: &Team,
        name: &str,
        credentials: Option<RegistryCredentials>,
    ) -> Result<Arc<Pinned>> {
        match self.templates.find(team, name).await {
            Ok((build, snapshot)) if build.sandbox_id.is_some() && snapshot.manifest.memory.is_some() => {
                let advice = "take one with `--disk-only`, and use that";
                Err(Error::invalid(format!("snapshot {name} has a part of its files in its memory; {advice}")))
            }
            Ok((_, snapshot)) if snapshot.manifest.extension().is_project() => {
                Err(Error::invalid(format!("{name} is a Compose project; name one of its images")))
            }
            Ok((_, snapshot)) => Ok(snapshot),
            Err(error) if error.kind == ErrorKind::NotFound => {
                let image = self.images.finder().find_or_hint(team, name, credentials, Purpose::Start).await?;
                Ok(Arc::new(self.images.snapshot(team, Some(&image), DEFAULT_SHAPE, drop).await?))
            }
            Err(error) => Err(error),
        }
    }

    /// A snapshot of an empty disk, to whose top directory any user may write.
    pub async fn empty_volume(&self) -> Result<Pinned> {
        self.images.empty_volume().await
    }

    /// An entrypoint that its template does not run is started in the sandbox, with its variables and its network policy.
    fn settle_entrypoint(&self, resolved: Resolved, asked: Option<bool>, is_of_a_sandbox: bool) -> Result<Resolved> {
        let manifest = &resolved.snapshot.manifest;
        let extension = manifest.extension();
        if extension.workload.is_some() {
            let refusal = "this template or snapshot was saved with its entrypoint running; leave out `runEntrypoint`";
            return if asked == Some(false) { Err(Error::invalid(refusal)) } else { Ok(resolved) };
        }
        let has_default = self.workshop.runs_entrypoints() && !is_of_a_sandbox;
        if !asked.unwrap_or(has_default && entrypoint::suits_default(manifest, &extension)) {
            let is_unknown = has_default && asked.is_none() && extension.image_config.is_none();
            let notice = entrypoint::warning(&extension).or(is_unknown.then(|| entrypoint::UNKNOWN.to_owned()));
            return Ok(Resolved { notice, ..resolved });
        }
        Ok(Resolved { snapshot: self.with_entrypoint(manifest, is_of_a_sandbox)?, ..resolved })
    }

    /// A template as it is for a sandbox that runs an entrypoint and is rolled back to it.
    pub fn with_any_entrypoint(&self, template: Arc<Pinned>) -> Result<Arc<Pinned>> {
        let extension = template.manifest.extension();
        match extension.workload.is_none() && entrypoint::has_command(&extension) {
            true => self.with_entrypoint(&template.manifest, false),
            false => Ok(template),
        }
    }

    fn with_entrypoint(&self, manifest: &Manifest, is_of_a_sandbox: bool) -> Result<Arc<Pinned>> {
        let (mut manifest, mut extension) = (manifest.clone(), manifest.extension());
        entrypoint::enable(&mut extension)?;
        // The pool has machines ready for a base, and none for a snapshot that is made for one start.
        manifest.memory.take_if(|_| !is_of_a_sandbox && manifest.startup.is_none());
        extension.is_workload_pending = manifest.memory.is_some();
        manifest.set_extension(&extension);
        Ok(Arc::new(Pinned::create(self.workshop.blobs().pins(), manifest)?))
    }

    /// Says so if the work on an image, which goes on regardless, takes longer than clients usually wait.
    async fn wait_for_image(
        self: &Arc<Self>,
        team: &Team,
        image: &str,
        mut work: BoxFuture<'static, Result<Resolved>>,
    ) -> Result<Resolved> {
        if let Some(error) = self.take_unheard_failure(&team.cache_key(image)) {
            return Err(error);
        }
        let limit = self.image_wait.unwrap_or(SDK_PATIENCE);
        if let Ok(result) = tokio::time::timeout(limit, &mut work).await {
            return result;
        }
        // So that a cluster sends the next attempt here.
        self.templates.note_warm(image.to_owned());
        let message = format!(
            "image {image} is not ready after {} s, and its download and conversion go on; start it again in a while, \
             or use `aenv pull` ahead of time",
            limit.as_secs()
        );
        if self.image_wait.is_some() {
            self.background.spawn(self.clone().keep_any_failure(team.cache_key(image), work));
            return Err(Error::new(ErrorKind::TooMany, message).with_code("image_not_ready"));
        }
        // Nothing in a request says how long its client will wait, so an error here would cut off the patient ones.
        tracing::warn!("{message}; set image_wait to tell clients so before their request times out");
        work.await
    }

    /// Without this, every start of an image that fails slowly would be told that its conversion goes on.
    async fn keep_any_failure(self: Arc<Self>, image: String, work: BoxFuture<'static, Result<Resolved>>) {
        let Err(error) = work.await else { return };
        tracing::warn!("image {image} failed after its client was told to come back: {error}");
        self.unheard_failures.lock().insert(image, (Instant::now(), error));
    }

    fn take_unheard_failure(&self, image: &str) -> Option<Error> {
        let mut failures = self.unheard_failures.lock();
        failures.retain(|_, (time, _)| time.elapsed() < FAILURE_KEPT_FOR);
        failures.remove(image).map(|(_, error)| error)
    }

    async fn resolve_image(
        self: Arc<Self>,
        team: Team,
        name: String,
        cold: Option<Box<Cold>>,
        shape: Shape,
        needs_command: bool,
    ) -> Result<Resolved> {
        cold.as_deref().map(check).transpose()?;
        let credentials = cold.as_ref().and_then(|cold| cold.credentials.clone());
        let image = self.images.finder().find_or_hint(&team, &name, credentials, Purpose::Start).await?;
        let template_id = image.reference().unwrap_or_default();
        let (snapshot, input, warm_input) = match cold {
            Some(cold) => {
                let snapshot = self.boot_disk(&team, &image, &cold, shape).await?;
                let input = kept_as(&snapshot.manifest.disk);
                (Arc::new(snapshot), input, String::new())
            }
            None => {
                let (key, warm_key) = self.image_keys(&team, &image, shape);
                (self.image_template(&team, image, shape, needs_command).await?, key, warm_key)
            }
        };
        let started = Some(Started::Image { name: name.clone(), input, warm_input });
        let extension_params = ExtensionParams::new();
        Ok(Resolved {
            snapshot,
            template_id,
            alias: Some(name),
            sandbox_snapshot: None,
            notice: None,
            started,
            extension_params,
        })
    }

    async fn resolve_build(
        self: &Arc<Self>,
        team: &Team,
        build: Build,
        snapshot: Arc<Pinned>,
        shape: Shape,
    ) -> Result<Resolved> {
        let is_of_a_sandbox = build.sandbox_id.is_some();
        let has_memory = snapshot.manifest.memory.is_some();
        let is_resized = shape != snapshot.shape();
        if is_resized && has_memory && is_of_a_sandbox {
            return Err(Error::resize(snapshot.shape()));
        }
        let key = self.warm_key(team, &format!("template {}", snapshot.id), shape);
        // A template's disk was synced, and its start command can be run again.
        let mut snapshot = if is_resized { Arc::new(snapshot.disk_only(shape)) } else { snapshot };
        if snapshot.manifest.memory.is_none() && !is_of_a_sandbox {
            snapshot = self.warmest(team, key, snapshot).await?;
        }
        self.templates.note_warm(build.snapshot.id.to_string());
        let extension_params = self.templates.extension_params(team, &build).await?;
        let (template_id, alias) = build.template.unzip();
        let template_id = template_id.unwrap_or(build.snapshot.id.to_string());
        let started = Some(Started::Source(template_id.clone()));
        let sandbox_snapshot = is_of_a_sandbox.then_some(build.snapshot.id);
        Ok(Resolved { snapshot, template_id, alias, sandbox_snapshot, notice: None, started, extension_params })
    }

    /// The inputs of the cached steps that hold an image's disk, and any memory that it earns.
    fn image_keys(&self, team: &Team, image: &Image, shape: Shape) -> (String, String) {
        // Layers that are read in place stay tied to the registry or the mirror that served them.
        let source = if image.overlaybd_layers().is_some() { image.reference() } else { image.identity() };
        let referrer = image.referrer().map(|digest| format!(" through {digest}"));
        let input = format!("image {}{}", source.unwrap_or_default(), referrer.unwrap_or_default());
        let key = format!("{input} as a disk and its settings, for {} CPUs and {} MiB", shape.cpus, shape.memory_mib);
        (team.cache_key(&key), self.warm_key(team, &input, shape))
    }

    async fn image_template(
        self: &Arc<Self>,
        team: &Team,
        image: Image,
        shape: Shape,
        needs_command: bool,
    ) -> Result<Arc<Pinned>> {
        let (key, warm_key) = self.image_keys(team, &image, shape);
        if let Some(disk) = self.templates.find_cached(&key).await? {
            return self.warmest(team, warm_key, disk).await;
        }
        let reference = image.reference().unwrap_or_default();
        let first_releases_key = format!("image {reference} with {} CPUs and {} MiB", shape.cpus, shape.memory_mib);
        // The first release kept no entrypoint with its templates.
        let has_entrypoint = !image.config().entrypoint.is_empty() || needs_command;
        let convert = Box::pin(self.clone().convert_once(team.clone(), key, image, shape));
        let Some(earlier) =
            self.find_restorable(&team.cache_key(&first_releases_key)).await?.filter(|_| !has_entrypoint)
        else {
            return self.warmest(team, warm_key, convert.await?).await;
        };
        // It serves until the image has been converted again, so that an upgrade holds up no start.
        self.background.spawn_until_closing(async move {
            if let Err(error) = convert.await {
                tracing::warn!("cannot convert {reference} again: {error}");
            }
        });
        Ok(earlier)
    }

    async fn convert_once(self: Arc<Self>, team: Team, key: String, image: Image, shape: Shape) -> Result<Arc<Pinned>> {
        let _making = self.making.take(key.clone()).await;
        if let Some(known) = self.templates.find_cached(&key).await? {
            return Ok(known);
        }
        let disk = self.images.snapshot(&team, Some(&image), shape, drop).await?;
        self.templates.put_cached(&team, &key, &disk).await?;
        Ok(Arc::new(disk))
    }

    fn warm_key(&self, team: &Team, input: &str, shape: Shape) -> String {
        let Shape { cpus, memory_mib } = shape;
        team.cache_key(&format!("{input} with {cpus} CPUs, {memory_mib} MiB and the agent {}", self.agent))
    }

    async fn find_restorable(&self, key: &str) -> Result<Option<Arc<Pinned>>> {
        Ok(self.templates.find_cached(key).await?.filter(|known| self.workshop.can_restore_memory(known)))
    }

    /// The template with memory that `disk` needs or has earned, or else `disk` itself.
    async fn warmest(self: &Arc<Self>, team: &Team, key: String, disk: Arc<Pinned>) -> Result<Arc<Pinned>> {
        if self.workshop.saves_memory(&disk.manifest) {
            return self.background.detach(Box::pin(self.clone().warm_once(team.clone(), key, disk))).await;
        }
        let Ok(Ok(cached)) = tokio::time::timeout(WARM_WITHIN, self.templates.find_cached(&key)).await else {
            return Ok(disk);
        };
        match cached {
            Some(warm) if self.workshop.can_restore_memory(&warm) => return Ok(warm),
            // It serves another kind of node. Were it replaced, the two would take it from each other for ever.
            Some(_) => {}
            None if self.popularity.count(&key) => {
                let warm = Box::pin(self.clone().warm_once(team.clone(), key, disk.clone()));
                self.background.spawn_until_closing(async move {
                    if let Err(error) = warm.await {
                        tracing::warn!("cannot save memory for a much used image: {error}");
                    }
                });
            }
            None => {}
        }
        Ok(disk)
    }

    /// A template that has memory and no name, made once however many ask.
    async fn warm_once(self: Arc<Self>, team: Team, key: String, disk: Arc<Pinned>) -> Result<Arc<Pinned>> {
        if let Some(known) = self.find_restorable(&key).await? {
            return Ok(known);
        }
        let _making = self.making.take(key.clone()).await;
        if let Some(known) = self.find_restorable(&key).await? {
            return Ok(known);
        }
        let template = make_warm_template(&self.workshop, disk.manifest.clone(), &|_| {}).await?;
        self.templates.put_cached(&team, &key, &template).await?;
        Ok(Arc::new(template))
    }

    async fn boot_disk(&self, team: &Team, image: &Image, cold: &Cold, shape: Shape) -> Result<Pinned> {
        // One image's failure does not cut short the others, whose layers the next attempt will need.
        let drives = join_all(cold.drives.iter().map(|drive| self.drive(team, drive, cold, shape)));
        let (root, drives) = tokio::join!(self.images.kept_snapshot(team, Some(image), shape, drop), drives);
        let root = root?;
        let drives = drives.into_iter().collect::<Result<Vec<_>>>()?;
        let manifest = Manifest {
            disk: sized(root.manifest.disk.clone(), cold.disk_mib),
            drives: drives.iter().map(|(drive, _)| drive.clone()).collect(),
            boot_arguments: cold.boot_arguments.clone(),
            ..root.manifest.clone()
        };
        Pinned::create(self.workshop.blobs().pins(), manifest)
    }

    /// The drive, and a snapshot that pins its layers.
    async fn drive(&self, team: &Team, drive: &AttachedDrive, cold: &Cold, shape: Shape) -> Result<(Drive, Pinned)> {
        let credentials =
            cold.credentials.clone().filter(|_| aenv_image::have_same_registry(&drive.source.image, &cold.image));
        let image = self.images.finder().find(&drive.source.image, credentials, Purpose::Start).await?;
        let snapshot = self.images.kept_snapshot(team, Some(&image), shape, drop).await?;
        let read_only = drive.read_only.unwrap_or(true);
        let disk = sized(snapshot.manifest.disk.clone(), drive.disk_size_mb.filter(|_| !read_only));
        Ok((Drive { disk, mount_path: mount_path(drive), sub_path: drive.sub_path.clone(), read_only }, snapshot))
    }
}

/// A filesystem can grow but not shrink, so a smaller size bounds what is added to it.
fn sized(disk: Disk, mib: Option<u64>) -> Disk {
    match mib.map(|mib| mib << 20) {
        Some(size) if size < disk.size => Disk { room: Some(size), ..disk },
        size => Disk { size: size.unwrap_or(disk.size), ..disk },
    }
}

fn mount_path(drive: &AttachedDrive) -> String {
    drive.mount_path.clone().unwrap_or_else(|| format!("/mnt/{}", drive.drive_id))
}

fn check(cold: &Cold) -> Result<()> {
    let sizes = cold.drives.iter().filter_map(|drive| drive.disk_size_mb).chain(cold.disk_mib);
    let paths: BTreeSet<_> = cold.drives.iter().map(mount_path).collect();
    let is_taken = |path: &&String| {
        let path = Path::new(path);
        !path.is_absolute()
            || path.parent().is_none()
            || ["/dev", "/proc", "/sys"].iter().any(|own| path.starts_with(own))
    };
    Err(Error::invalid(if let Some(size) = { sizes }.find(|size| !(1..=LARGEST_DISK_MIB).contains(size)) {
        format!("a disk cannot have {size} MiB; choose from 1 to {LARGEST_DISK_MIB}")
    } else if cold.drives.len() > MOST_DRIVES {
        format!("a sandbox can have at most {MOST_DRIVES} attached drives")
    } else if paths.len() < cold.drives.len() {
        "two drives have the same mountPath; give each its own".to_owned()
    } else if let Some(path) = paths.iter().find(is_taken) {
        format!("a drive cannot be mounted at {path:?}; give an absolute path such as /mnt/data")
    } else {
        return names::check_boot_arguments(&cold.boot_arguments);
    }))
}
