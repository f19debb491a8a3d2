//! The templates and named snapshots in the catalog.
//!
//! Every change to them passes through [`Templates::release`], so that the pool never keeps machines of one that is gone.

use std::{collections::BTreeMap, sync::Arc};

use aenv_api::{
    dataset::{Labels, check_labels},
    team::Team,
    template::DEFAULT_TAG,
};
use aenv_catalog::{Among, Build, Catalog, Reference, Released, Sandbox as Record};
use uuid::Uuid;

use crate::{
    background::Background,
    blobs::{Blobs, Pinned},
    cluster_lease::ClusterLease,
    error::{Error, ErrorKind, Result},
    hooks::ExtensionParams,
    machine::Pool,
    names,
    run::Runner,
};

const MOST_TAGS: usize = 100;

pub struct Templates {
    catalog: Catalog,
    blobs: Arc<Blobs>,
    pool: Arc<Pool>,
    runner: Arc<Runner>,
    lease: ClusterLease,
    background: Background,
}

impl Templates {
    pub fn new(
        catalog: Catalog,
        blobs: Arc<Blobs>,
        pool: Arc<Pool>,
        runner: Arc<Runner>,
        lease: ClusterLease,
        background: Background,
    ) -> Self {
        Self { catalog, blobs, pool, runner, lease, background }
    }

    /// Finds a template or a snapshot by its name or ID: the team's own, or a published one.
    pub async fn find(&self, team: &Team, name: &str) -> Result<(Build, Arc<Pinned>)> {
        self.blobs.find_build(team, name).await
    }

    /// Like [`Self::find`], for a caller that fails without it. The error says what the user may have meant.
    pub async fn require(&self, team: &Team, name: &str) -> Result<(Build, Arc<Pinned>)> {
        self.blobs.require_build(team, name).await
    }

    /// The `customExtensionParams` that `team` inherits from a build. Publishing a template shares its files, and not the
    /// networks that its team's parameters give access to.
    pub async fn extension_params(&self, team: &Team, build: &Build) -> Result<ExtensionParams> {
        let params = build.snapshot.manifest.extension().custom_extension_params;
        if params.is_empty() || self.catalog.of(team).is_own_build(build).await? {
            return Ok(params);
        }
        Ok(ExtensionParams::new())
    }

    /// Adds a snapshot under a name and a tag, together with the record of the sandbox that it was taken of.
    pub async fn put(
        &self,
        team: &Team,
        snapshot: &Pinned,
        name: Option<(&str, &str)>,
        sandbox: Option<&Record>,
    ) -> Result<Build> {
        let (build, released) = self.catalog.of(team).put_build(snapshot, name, sandbox).await?;
        self.release(released);
        Ok(build)
    }

    /// The snapshot that was made from `input` before, if it can still be used.
    /// That must be a [key](Team::cache_key) of the team that asks.
    pub(super) async fn find_cached(&self, input: &str) -> Result<Option<Arc<Pinned>>> {
        self.blobs.find_cached(input).await
    }

    pub(super) async fn put_cached(&self, team: &Team, input: &str, snapshot: &Pinned) -> Result<()> {
        self.release(self.catalog.of(team).put_cached_step(input, snapshot).await?);
        Ok(())
    }

    /// Deletes what a start by this name would find. Of an image's name, that is its template and also the image.
    pub async fn delete(&self, team: &Team, name: &str) -> Result<()> {
        let catalog = self.catalog.of(team);
        if self.delete_builds(&catalog, Reference::parse(name)).await? {
            return Ok(());
        }
        let had_template = match catalog.own_build_named(name).await? {
            Some(listed) => self.delete_builds(&catalog, Reference::Build(listed.snapshot.id)).await?,
            None => false,
        };
        match catalog.delete_started_image(name).await? {
            Some(released) => self.release(released),
            None if had_template => {}
            None => return Err(Error::unknown_template(&catalog, name, Among::Own).await),
        }
        Ok(())
    }

    /// Says whether there were any.
    async fn delete_builds(&self, catalog: &Catalog, reference: Reference<'_>) -> Result<bool> {
        let released = catalog.delete_builds(reference).await?;
        let was_found = !released.builds.is_empty();
        self.release(released);
        Ok(was_found)
    }

    /// Returns all the labels that the template then has.
    pub async fn change_labels(
        &self,
        team: &Team,
        name: &str,
        changes: &BTreeMap<String, Option<String>>,
    ) -> Result<Labels> {
        let catalog = self.catalog.of(team);
        let Some(template) = catalog.template_named(name).await? else {
            return Err(Error::unknown_template(&catalog, name, Among::Own).await);
        };
        let mut labels = self.catalog.labels(&[&template.id]).await?.remove(&template.id).unwrap_or_default();
        for (name, value) in changes {
            match value {
                Some(value) => labels.insert(name.clone(), value.clone()),
                None => labels.remove(name),
            };
        }
        check_labels(&labels).map_err(Error::invalid)?;
        if !changes.is_empty() && !self.catalog.change_labels(&template.id, changes).await? {
            return Err(Error::no_template(name));
        }
        self.blobs.note_catalog_change();
        Ok(labels)
    }

    pub async fn delete_snapshots(&self, team: &Team, name: &str) -> Result<()> {
        let released = self.catalog.of(team).delete_snapshots(Reference::parse(name)).await?;
        let was_found = !released.builds.is_empty();
        self.release(released);
        if was_found {
            return Ok(());
        }
        let advice = "see `aenv snapshot list`, or use `aenv template delete` for a template";
        Err(Error::new(ErrorKind::NotFound, format!("snapshot '{name}' was not found; {advice}")))
    }

    pub async fn tag(&self, team: &Team, target: &str, tags: Vec<String>) -> Result<(Uuid, Vec<String>)> {
        let tags = checked_tags(tags)?;
        let catalog = self.catalog.of(team);
        let Some(build) = catalog.own_build_named(target).await? else {
            return Err(Error::unknown_template(&catalog, target, Among::Own).await);
        };
        let unnamed = || Error::invalid(format!("'{target}' belongs to no template, so it cannot have tags"));
        self.release(self.catalog.put_tags(build.snapshot.id, &tags).await?.ok_or_else(unnamed)?);
        Ok((build.snapshot.id, tags))
    }

    pub async fn remove_tags(&self, template_id: &str, tags: Vec<String>) -> Result<()> {
        self.release(self.catalog.delete_tags(template_id, &checked_tags(tags)?).await?);
        Ok(())
    }

    /// Must follow every change to the catalog that may have removed a template.
    pub fn release(&self, released: Released) {
        for build in &released.builds {
            self.pool.discard(*build);
        }
        self.blobs.release(released);
    }

    /// Gets ready for the first sandboxes of a template that has just been made.
    pub(super) fn warm_up(&self, template: Arc<Pinned>) {
        self.note_warm(template.id.to_string());
        self.runner.expect(template);
    }

    /// Tells a cluster's placement, in the background, that this node has a snapshot or an image in its cache.
    pub(super) fn note_warm(&self, source: String) {
        if self.lease.is_news(&source) {
            let catalog = self.catalog.clone();
            self.background.spawn(async move { catalog.note_warm(catalog.node(), &source).await });
        }
    }
}

pub(super) fn checked_tags(mut tags: Vec<String>) -> Result<Vec<String>> {
    tags.sort();
    tags.dedup();
    if !(1..=MOST_TAGS).contains(&tags.len()) {
        return Err(Error::invalid(format!("give from 1 to {MOST_TAGS} tags, such as '{DEFAULT_TAG}'")));
    }
    for tag in &tags {
        names::template(&format!("name:{tag}"))?;
    }
    Ok(tags)
}
