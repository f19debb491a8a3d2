//! What clients can do with templates, builds and named snapshots.

use std::collections::BTreeMap;

use aenv_api::{
    build::{BuildPlan, NewBuild, Plan},
    compose::{ComposeBuild, ComposeEvent},
    dataset::{Labels, ListPull},
    image::{ConfigRequest, ImageConfig, WithEntrypoint},
    storage::Push,
    template::{NewTemplate, PullEvent},
};
use aenv_catalog::{Among, Build, Job};
use tokio::sync::mpsc;
use uuid::Uuid;

use super::parts::{Making, Node};
use crate::{
    error::{Error, Result},
    template::{Source, Uploads, pull},
};

impl Node {
    /// Makes a template of an image, reporting progress to `events`.
    pub async fn pull(&self, source: Source, template: NewTemplate, events: mpsc::Sender<PullEvent>) -> Result<Build> {
        self.pull_with(source, WithEntrypoint::new(template, None), events).await
    }

    /// Like [`Self::pull`], for a template that may be saved with its entrypoint running.
    pub async fn pull_with(
        &self,
        source: Source,
        template: WithEntrypoint<NewTemplate>,
        events: mpsc::Sender<PullEvent>,
    ) -> Result<Build> {
        self.check_storage().await?;
        let node = self.clone();
        let working = self.0.member.note_work();
        let pulled = async move {
            let _working = working;
            let Making { images, workshop, templates, .. } = &node.0.making;
            pull(images, workshop, templates, &node.team(), source, template, events).await
        };
        self.0.base.background.detach(pulled).await
    }

    /// Queues a list of images for the cluster's nodes, or joins or repeats the pull that has this ID.
    pub async fn pull_list(&self, id: &str, request: ListPull) -> Result<()> {
        self.check_storage().await?;
        self.0.making.lists.queue(&self.team(), id, request).await
    }

    /// Sets a template's labels, removes those that have no value, and returns all that it then has.
    pub async fn change_labels(&self, name: &str, changes: &BTreeMap<String, Option<String>>) -> Result<Labels> {
        self.0.making.templates.change_labels(&self.team(), name, changes).await
    }

    /// Fetches and builds a project's images. With a name, it also saves the healthy project as a template.
    pub async fn build_project(
        &self,
        request: ComposeBuild,
        events: mpsc::Sender<ComposeEvent>,
    ) -> Result<Option<Build>> {
        self.check_storage().await?;
        let (projects, team) = (self.0.making.projects.clone(), self.team());
        let working = self.0.member.note_work();
        let built = async move {
            let _working = working;
            projects.build(&team, request, events).await
        };
        self.0.base.background.detach(Box::pin(built)).await
    }

    /// The configuration that a stage gets from its base.
    pub async fn image_config(&self, request: ConfigRequest) -> Result<ImageConfig> {
        self.0.making.builds.builder(&self.team()).config(request).await
    }

    /// Publishes a snapshot's root filesystem as an image. Returns the image's name, pinned by digest.
    pub async fn push(&self, name: &str, request: Push) -> Result<String> {
        let (build, image) = self.0.making.pusher.push(&self.team(), name, request).await?;
        // Another team's published template is not this team's to describe.
        if self.catalog().build(aenv_catalog::Reference::Build(build)).await?.is_some() {
            self.catalog().note_push(build, &image).await?;
        }
        Ok(image)
    }

    /// Deletes a template, a snapshot, or an image that was started by name. Sandboxes that came from it are unaffected.
    pub async fn delete_template(&self, name: &str) -> Result<()> {
        let templates = self.0.making.templates.clone();
        let (team, name) = (self.team(), name.to_owned());
        self.0.base.background.spawn(async move { templates.delete(&team, &name).await }).await?
    }

    /// Deletes the snapshots that have a name, or the one with an ID. A template of the same name keeps its own builds.
    pub async fn delete_snapshot(&self, name: &str) -> Result<()> {
        let templates = self.0.making.templates.clone();
        let (team, name) = (self.team(), name.to_owned());
        self.0.base.background.spawn(async move { templates.delete_snapshots(&team, &name).await }).await?
    }

    /// Lets every team start a template and build on it, or ends that. Returns the name that they know it by.
    pub async fn publish_template(&self, name: &str, is_public: Option<bool>) -> Result<String> {
        let Some(template) = self.catalog().template_named(name).await? else {
            return Err(Error::unknown_template(self.catalog(), name, Among::Own).await);
        };
        if let Some(is_public) = is_public {
            if !self.catalog().publish(&template.id, is_public).await? {
                return Err(Error::no_template(name));
            }
            self.0.storage.blobs.note_catalog_change();
        }
        Ok(format!("{}/{}", self.team(), template.name))
    }

    pub fn uploads(&self) -> &Uploads {
        self.0.making.builds.uploads()
    }

    /// Gives a build its ID, and returns it with its template's name.
    pub async fn announce_build(&self, request: NewBuild) -> Result<(Job, String)> {
        self.check_storage().await?;
        self.0.making.builds.announce(&self.team(), request).await
    }

    /// Starts a build, which goes on in the background. One whose plan is refused has failed.
    pub async fn start_build(&self, job: Job, plan: Plan) -> Result<()> {
        self.start_build_with(job, plan.into()).await
    }

    /// Like [`Self::start_build`], for a plan with all that a Dockerfile can say.
    pub async fn start_build_with(&self, job: Job, plan: BuildPlan) -> Result<()> {
        self.0.base.background.spawn(self.0.making.builds.clone().start(self.team(), job, plan)).await?
    }

    /// Points `tags` at the finished build that `target` names, and returns that build's ID.
    pub async fn tag_build(&self, target: &str, tags: Vec<String>) -> Result<(Uuid, Vec<String>)> {
        self.0.making.templates.tag(&self.team(), target, tags).await
    }

    pub async fn remove_tags(&self, template_id: &str, tags: Vec<String>) -> Result<()> {
        self.0.making.templates.remove_tags(template_id, tags).await
    }
}
