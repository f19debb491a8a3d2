//! From a Compose project to the snapshot that boots it.
//!
//! Each distinct image is a drive, loaded on demand like any disk. The root disk starts with only the files that the
//! services bind, and gets their changes and their volumes.

use std::{collections::BTreeMap, sync::Arc};

use aenv_api::{
    build::{BuildPlan, Level, SCRATCH, Step, StepKind},
    compose::{ComposeBuild, ComposeEvent, ComposeProject},
    service::BINDS_DIRECTORY,
    team::Team,
};
use aenv_catalog::Build;
use aenv_compose::{ImageSource, Project, ServiceImage};
use aenv_store::{
    Manifest,
    manifest::{Disk, Drive, Extension},
};
use aenv_vm::Shape;
use futures::future::join_all;
use tokio::sync::mpsc;

use super::{
    jobs::Builds,
    log::Log,
    plan,
    stage::{report_conversion, whole_config},
    steps::{MOST_DRIVES, layers},
};
use crate::{
    background::Background,
    blobs::{Pinned, ids},
    error::{Error, Result},
    names,
    template::{
        finder::Purpose, images::Images, origin::Resolved, startup::make_template, templates::Templates,
        workshop::Workshop,
    },
};

/// What the record of a project that comes from no template has in place of a template's ID.
const TEMPLATE_ID: &str = "compose";
const LONGEST_STARTUP_TIMEOUT: u64 = 24 * 3600;

pub struct Projects {
    builds: Arc<Builds>,
    images: Arc<Images>,
    workshop: Arc<Workshop>,
    templates: Arc<Templates>,
    background: Background,
}

impl Projects {
    pub fn new(
        builds: Arc<Builds>,
        images: Arc<Images>,
        workshop: Arc<Workshop>,
        templates: Arc<Templates>,
        background: Background,
    ) -> Self {
        Self { builds, images, workshop, templates, background }
    }

    /// The snapshot from which a new sandbox boots the project. Work on its images goes on if the caller leaves.
    pub async fn resolve(
        self: &Arc<Self>,
        team: &Team,
        request: ComposeProject,
        cpus: Option<u32>,
        memory_mib: Option<u32>,
    ) -> Result<Resolved> {
        let (project, shape) = read(&request, cpus, memory_mib)?;
        let (projects, team) = (self.clone(), team.clone());
        let resolve = async move {
            let (nobody, _) = mpsc::channel(1);
            let snapshot = Arc::new(projects.assemble(&team, &project, &request, shape, &nobody).await?);
            let notice = Some(project.notices.join("; ")).filter(|notice| !notice.is_empty());
            Ok(Resolved {
                extension_params: Default::default(),
                snapshot,
                template_id: TEMPLATE_ID.to_owned(),
                alias: Some(project.name),
                sandbox_snapshot: None,
                notice,
                started: None,
            })
        };
        self.background.detach(Box::pin(resolve)).await
    }

    /// Without a name, this only leaves the project's images in the cache.
    pub async fn build(
        &self,
        team: &Team,
        request: ComposeBuild,
        events: mpsc::Sender<ComposeEvent>,
    ) -> Result<Option<Build>> {
        let name = request.name.as_deref().map(names::template).transpose()?;
        let (project, shape) = read(&request.project, request.cpu_count, request.memory_mb)?;
        let disks = self.assemble(team, &project, &request.project, shape, &events).await?;
        let Some((name, tag)) = name else { return Ok(None) };
        let log = Log::live(events, None);
        log.say(Level::Info, "Starting the project, and waiting until it is healthy");
        let template =
            Box::pin(make_template(&self.workshop, disks.manifest.clone(), &|line| log.output(line))).await?;
        let build = self.templates.put(team, &template, Some((&name, &tag)), None).await?;
        self.templates.warm_up(Arc::new(template));
        Ok(Some(build))
    }

    async fn assemble(
        &self,
        team: &Team,
        project: &Project,
        request: &ComposeProject,
        shape: Shape,
        events: &mpsc::Sender<ComposeEvent>,
    ) -> Result<Pinned> {
        // One image's failure does not cut short the others, whose layers the next attempt will need.
        let made = project
            .images
            .iter()
            .map(|(service, source)| Box::pin(self.disk(team, service, source, request, shape, events)));
        let mut disks = BTreeMap::new();
        for (service, disk) in project.images.keys().zip(join_all(made).await) {
            disks.extend(
                disk.map_err(|error| error.context(format_args!("service {service}")))?.map(|it| (service, it)),
            );
        }

        let mut drives: Vec<Drive> = Vec::new();
        let mut images = BTreeMap::new();
        for (service, source) in &project.images {
            let maker = if let ImageSource::SameAs(maker) = source { maker } else { service };
            let image = disks.get(maker).ok_or_else(|| Error::internal(format!("{maker} has no image")))?;
            let index = drives.iter().position(|drive| ids(&drive.disk.layers) == layers(image));
            let directory = format!("/images/{}", index.unwrap_or(drives.len()));
            if index.is_none() {
                let disk = Disk { room: None, ..image.manifest.disk.clone() };
                // Any other disk may have a journal to replay.
                let read_only = matches!(source, ImageSource::Registry { .. });
                drives.push(Drive { disk, mount_path: directory.clone(), sub_path: None, read_only });
            }
            images.insert(service.clone(), ServiceImage { directory, config: whole_config(&image.manifest) });
        }
        if drives.len() > MOST_DRIVES {
            let count = drives.len();
            let advice = "let some services share one, or leave some out with profiles";
            return Err(Error::invalid(format!(
                "the project has {count} images and the limit is {MOST_DRIVES}; {advice}"
            )));
        }

        let mut extension = Extension::default();
        extension.workload = Some(project.workload(&images).map_err(|error| Error::invalid(error.to_string()))?);
        extension.startup_timeout = request.startup_timeout;
        let root = self.root_disk(team, request.files_hash.clone(), shape, events).await?;
        let mut manifest = Manifest { drives, defaults: Default::default(), ..root.manifest.clone() };
        manifest.set_extension(&extension);
        Pinned::create(self.workshop.blobs().pins(), manifest)
    }

    /// Gives none for a service that has another's image.
    async fn disk(
        &self,
        team: &Team,
        service: &str,
        source: &ImageSource,
        request: &ComposeProject,
        shape: Shape,
        events: &mpsc::Sender<ComposeEvent>,
    ) -> Result<Option<Pinned>> {
        let log = Log::live(events.clone(), Some(service));
        let disk = match source {
            ImageSource::SameAs(_) => return Ok(None),
            ImageSource::Registry { name, always_pull } => {
                log.say(Level::Info, &format!("Reading {name}"));
                let purpose = if *always_pull { Purpose::Pull } else { Purpose::Start };
                let image = self.images.finder().find(name, request.credentials.get(name).cloned(), purpose).await?;
                self.images.kept_snapshot(team, Some(&image), shape, |event| report_conversion(&log, event)).await?
            }
            ImageSource::Template(name) => {
                let mut plan = BuildPlan::default();
                plan.last.from_template = Some(name.clone());
                self.builds.builder(team).disk(&plan, shape, &log).await?
            }
            ImageSource::Build(_) => {
                let plan = request.builds.get(service).ok_or_else(|| Error::internal("it has no plan"))?;
                self.run_plan(team, plan, shape, &log).await?
            }
        };
        if !disk.manifest.drives.is_empty() {
            return Err(Error::invalid("its template has attached drives, which a service cannot have; name an image"));
        }
        Ok(Some(disk))
    }

    async fn root_disk(
        &self,
        team: &Team,
        files_hash: Option<String>,
        shape: Shape,
        events: &mpsc::Sender<ComposeEvent>,
    ) -> Result<Pinned> {
        if files_hash.is_none() {
            return self.images.snapshot(team, None, shape, drop).await;
        }
        let args = vec![".".to_owned(), format!("{BINDS_DIRECTORY}/")];
        let label = Some("Copying the files that the services bind".to_owned());
        let mut plan = BuildPlan::default();
        plan.docker = true;
        plan.last.from_image = Some(SCRATCH.to_owned());
        plan.last.steps.push(Step { kind: StepKind::Copy, args, files_hash, label, ..Step::default() }.into());
        self.run_plan(team, &plan, shape, &Log::live(events.clone(), None)).await
    }

    async fn run_plan(&self, team: &Team, plan: &BuildPlan, shape: Shape, log: &Log) -> Result<Pinned> {
        let built =
            self.builds.within_limits(team, log, Box::pin(self.builds.builder(team).disk(plan, shape, log))).await;
        built.map_err(|error| Error { message: log.blame(&error.message), ..error })
    }
}

/// Refuses all that can be refused before anything is fetched or started.
fn read(request: &ComposeProject, cpus: Option<u32>, memory_mib: Option<u32>) -> Result<(Project, Shape)> {
    let project = aenv_compose::parse(&request.compose, &request.compose_env, &request.profiles);
    let project = project.map_err(|error| Error::invalid(error.to_string()))?;
    let advice = "start the project with `aenv compose up`, which sends them";
    for (service, source) in &project.images {
        match (source, request.builds.get(service)) {
            (ImageSource::Build(_), None) => {
                return Err(Error::invalid(format!("services.{service}.build needs files of the client's; {advice}")));
            }
            (ImageSource::Build(_), Some(plan)) => {
                check_plan(plan).map_err(|error| error.context(format_args!("service {service}")))?;
            }
            _ => {}
        }
    }
    let is_built = |service: &String| matches!(project.images.get(service), Some(ImageSource::Build(_)));
    if let Some(service) = request.builds.keys().find(|service| !is_built(service)) {
        return Err(Error::invalid(format!("`builds` has a plan for {service:?}, which has no `build`; leave it out")));
    }
    if let Some(path) = project.binds.first().filter(|_| request.files_hash.is_none()) {
        return Err(Error::invalid(format!("the bind mount of {path:?} needs files of the client's; {advice}")));
    }
    if request.startup_timeout.is_some_and(|seconds| !(1..=LONGEST_STARTUP_TIMEOUT).contains(&seconds)) {
        return Err(Error::invalid(format!("startupTimeout is in seconds, from 1 to {LONGEST_STARTUP_TIMEOUT}")));
    }
    let (wanted_cpus, wanted_memory_mib) = project.size();
    let shape = names::shape_or(cpus, memory_mib, names::shape_within_host(wanted_cpus, wanted_memory_mib))?;
    Ok((project, shape))
}

fn check_plan(plan: &BuildPlan) -> Result<()> {
    let startup = [&plan.start_cmd, &plan.ready_cmd, &plan.probe];
    if startup.into_iter().any(Option::is_some) || plan.run_entrypoint.is_some() {
        return Err(Error::invalid(
            "its plan says how to start it; use `command` and `healthcheck` in the file instead",
        ));
    }
    plan::check(plan)
}
