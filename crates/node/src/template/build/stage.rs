//! Building a plan's stages: finding their bases, and following their steps to the last one's disk and settings.

use std::{collections::BTreeMap, sync::Arc};

use aenv_api::{
    build::{BuildPlan, BuildStage, Level, RegistryLogin, SCRATCH},
    image::{ConfigRequest, ImageConfig},
    template::PullEvent,
};
use aenv_store::{Manifest, manifest::Startup};
use aenv_vm::Shape;

use super::{
    accounts,
    action::{self, Action, State},
    builder::Builder,
    log::Log,
    plan,
    steps::{Steps, key},
};
use crate::{
    blobs::Pinned,
    error::{Error, ErrorKind, Result},
    template::{entrypoint, finder::Purpose, startup::make_template},
};

/// The image that the SDKs build on unless told otherwise, and the template that stands in for it.
const DEFAULT_IMAGE: (&str, &str) = ("e2bdev/base", "base");

impl Builder {
    /// Makes the template of a plan that has passed [`plan::check`].
    pub(super) async fn build(
        &self,
        plan: &BuildPlan,
        shape: Shape,
        startup: Option<Startup>,
        log: &Log,
    ) -> Result<Pinned> {
        let disk = self.disk(plan, shape, log).await?;
        log.begin("finalize", "Starting the template");
        let mut manifest = disk.manifest.clone();
        manifest.startup = match (startup, manifest.startup) {
            (Some(own), Some(base)) => Some(Startup { command: own.command.or(base.command), ..own }),
            (own, base) => own.or(base),
        };
        // Like a start command, the choice is passed on by the base. What runs is this image's own entrypoint.
        let mut extension = manifest.extension();
        let inherited = extension.workload.take().map(|_| true).or(extension.skips_entrypoint.then_some(false));
        manifest.set_extension(&extension);
        let asked = plan.run_entrypoint.or(inherited);
        if let Some(warning) = entrypoint::settle(&mut manifest, asked, self.workshop.runs_entrypoints())? {
            log.say(Level::Warn, &format!("warning: {warning}"));
        }
        Box::pin(make_template(&self.workshop, manifest, &|line| log.output(line))).await
    }

    /// The disk that such a plan leaves, with its settings.
    pub(super) async fn disk(&self, plan: &BuildPlan, shape: Shape, log: &Log) -> Result<Pinned> {
        let steps = Steps::new(self, plan, shape, log)?;
        let stages = Stages { builder: self, plan, shape, log, steps, finished: BTreeMap::new() };
        let State { disk, defaults, image, startup, mut extension, .. } = Box::pin(stages.build()).await?;
        // A client of the first release sends none with a Dockerfile, whose own entrypoint may differ from its base's.
        if plan.docker || plan.image_config.is_some() {
            extension.image_config.clone_from(&plan.image_config);
        }
        // An SDK's build sets the user of commands, and the entrypoint keeps the image's.
        if let Some(config) = extension.image_config.as_mut().filter(|_| plan.docker) {
            config.set_defaults(&defaults);
            config.env.clear();
        }
        let mut manifest = Manifest { defaults, image, startup, ..disk.manifest.clone() };
        manifest.set_extension(&extension);
        Pinned::create(self.workshop.blobs().pins(), manifest)
    }

    /// The whole configuration that a stage gets from its base.
    pub async fn config(&self, request: ConfigRequest) -> Result<ImageConfig> {
        let template = match (request.image, request.template) {
            (None, Some(name)) => self.templates.require(&self.team, &name).await?.1,
            (Some(name), None) => match self.stand_in(&name).await? {
                Some(template) => template,
                None => {
                    let image = self
                        .images
                        .finder()
                        .find_or_hint(&self.team, &name, request.credentials, Purpose::Build)
                        .await?;
                    let mut config = image.config().clone();
                    config.set_defaults(&image.defaults());
                    return Ok(config);
                }
            },
            _ => return Err(Error::invalid("name either an image or a template")),
        };
        Ok(whole_config(&template.manifest))
    }

    /// The template that takes an image's place, if there is one.
    async fn stand_in(&self, image: &str) -> Result<Option<Arc<Pinned>>> {
        if image.strip_suffix(":latest").unwrap_or(image) != DEFAULT_IMAGE.0 {
            return Ok(None);
        }
        match self.templates.find(&self.team, DEFAULT_IMAGE.1).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            found => found.map(|(_, template)| Some(template)),
        }
    }
}

/// A snapshot's configuration, with the variables, the user and the working directory that its commands get.
pub fn whole_config(manifest: &Manifest) -> ImageConfig {
    let mut config = manifest.extension().image_config.unwrap_or_default();
    config.set_defaults(&manifest.process_defaults());
    config
}

pub fn report_conversion(log: &Log, event: PullEvent) {
    if let PullEvent::Layer { number, count, done, total, cached: false, .. } = event
        && done == total
    {
        log.say(Level::Info, &format!("Converted layer {number} of {count}"));
    }
}

struct Stages<'a> {
    builder: &'a Builder,
    plan: &'a BuildPlan,
    shape: Shape,
    log: &'a Log,
    steps: Steps<'a>,
    /// By index. One that was not needed is missing.
    finished: BTreeMap<usize, State>,
}

impl Stages<'_> {
    /// Returns the last stage.
    async fn build(mut self) -> Result<State> {
        for (index, (stage, needed)) in plan::stages(self.plan).into_iter().zip(plan::needed(self.plan)).enumerate() {
            if needed {
                let state = self.stage(stage).await?;
                self.finished.insert(index, state);
            }
        }
        Ok(self.finished[&self.plan.stages.len()].clone())
    }

    async fn stage(&mut self, stage: &BuildStage) -> Result<State> {
        let mut state = Box::pin(self.base(stage)).await?;
        for (step, number) in stage.steps.iter().zip(1..) {
            let title = plan::title(&step.step);
            self.log.begin(&number.to_string(), &format!("[{number}/{}] {title}", stage.steps.len()));
            state.forced |= step.step.force;
            if let Some(action) = action::interpret(step, self.plan.docker, &mut state)? {
                Box::pin(self.steps.apply(&mut state, &action, &self.finished)).await?;
            }
        }
        Ok(state)
    }

    async fn base(&mut self, stage: &BuildStage) -> Result<State> {
        if let Some(index) = stage.from_stage {
            self.log.begin("base", &format!("FROM stage {index}"));
            return Ok(self.finished[&index].clone());
        }
        if let Some(name) = &stage.from_template {
            self.log.begin("base", &format!("FROM template {name}"));
            return self.template(name).await;
        }
        let name = stage.from_image.as_deref().unwrap_or(SCRATCH);
        self.log.begin("base", &format!("FROM {name}"));
        if self.builder.stand_in(name).await?.is_some() {
            self.log.say(Level::Info, "Using this server's `base` template");
            return self.template(DEFAULT_IMAGE.1).await;
        }
        let credentials = match &stage.from_image_registry {
            Some(RegistryLogin::Registry(credentials)) => Some(credentials.clone()),
            _ => None,
        };
        let images = &self.builder.images;
        let image = if name == SCRATCH {
            None
        } else {
            Some(images.finder().find_or_hint(&self.builder.team, name, credentials, Purpose::Build).await?)
        };
        let log = self.log;
        let report = |event| report_conversion(log, event);
        let mut state =
            self.state(&images.kept_snapshot(&self.builder.team, image.as_ref(), self.shape, report).await?);
        if !self.plan.docker {
            self.log.say(Level::Info, &format!("Adding the account '{}'", accounts::DEFAULT_USER));
            Box::pin(self.steps.apply(&mut state, &Action::Provision, &self.finished)).await?;
            state.defaults.user = Some(accounts::DEFAULT_USER.to_owned());
            // That is what an image has unless it says otherwise, and the account cannot write there.
            state.defaults.workdir.take_if(|workdir| workdir == "/");
        }
        Ok(state)
    }

    async fn template(&mut self, name: &str) -> Result<State> {
        let (build, snapshot) = self.builder.templates.require(&self.builder.team, name).await?;
        let mut state = self.state(&snapshot);
        let Builder { templates, team, .. } = self.builder;
        state.extension.custom_extension_params = templates.extension_params(team, &build).await?;
        if state.extension.is_project() {
            return Err(Error::invalid(format!(
                "'{name}' is a Compose project, which is not one image; name an image"
            )));
        }
        if !snapshot.manifest.volumes().is_empty() {
            let advice = "build on a snapshot of a sandbox that has none";
            return Err(Error::invalid(format!("'{name}' has volumes mounted, which steps cannot change; {advice}")));
        }
        if build.sandbox_id.is_some() && snapshot.manifest.memory.is_some() {
            // A running sandbox's latest writes are only in its memory.
            let key = key(&snapshot.id);
            state.disk = match self.steps.cached(&key).await? {
                Some(disk) => disk,
                None => {
                    let mut guest = self.builder.workshop.start(snapshot, Default::default()).await?;
                    self.steps.keep(&key, guest.save().await?).await?
                }
            };
        }
        Ok(state)
    }

    fn state(&self, base: &Pinned) -> State {
        State {
            disk: Arc::new(base.disk_only(self.shape)),
            defaults: base.manifest.process_defaults(),
            arguments: BTreeMap::new(),
            image: base.manifest.image.clone(),
            startup: base.manifest.startup.clone(),
            extension: base.manifest.extension(),
            forced: self.plan.force,
        }
    }
}
