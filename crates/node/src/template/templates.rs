//! The templates and named snapshots in the catalog.
//!
//! Every change to them passes through [`Templates::release`], so that the pool never keeps machines of one that is gone.

use std::{collections::BTreeMap, sync::Arc};

use aenv_api::{
    dataset::{Labels, check_labels},
    template::DEFAULT_TAG,
};
use aenv_catalog::{Build, Catalog, Reference, Released, Sandbox as Record};
use uuid::Uuid;

use crate::{
    background::Background,
    blobs::{Blobs, Pinned},
    cluster_lease::ClusterLease,
    error::{Error, ErrorKind, Result},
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

    /// Finds a template or a snapshot by its name or ID.
    pub async fn find(&self, name: &str) -> Result<(Build, Arc<Pinned>)> {
        self.blobs.find_build(name).await
    }

    /// Adds a snapshot under a name and a tag, together with the record of the sandbox that it was taken of.
    pub async fn put(&self, snapshot: &Pinned, name: Option<(&str, &str)>, sandbox: Option<&Record>) -> Result<Build> {
        let (build, released) = self.catalog.put_build(snapshot, name, sandbox).await?;
        self.release(released);
        Ok(build)
    }

    /// The snapshot that was made from `input` before, if it can still be used.
    pub(super) async fn find_cached(&self, input: &str) -> Result<Option<Arc<Pinned>>> {
        self.blobs.find_cached(input).await
    }

    pub(super) async fn put_cached(&self, input: &str, snapshot: &Pinned) -> Result<()> {
        self.release(self.catalog.put_cached_step(input, snapshot).await?);
        Ok(())
    }

    /// Deletes what a start by this name would find. Of an image's name, that is its template and also the image.
    pub async fn delete(&self, name: &str) -> Result<()> {
        if self.delete_builds(Reference::parse(name)).await? {
            return Ok(());
        }
        let had_template = match self.catalog.build_named(name).await? {
            Some(listed) => self.delete_builds(Reference::Build(listed.snapshot.id)).await?,
            None => false,
        };
        match self.catalog.delete_started_image(name).await? {
            Some(released) => self.release(released),
            None if had_template => {}
            None => return Err(Error::no_template(name)),
        }
        Ok(())
    }

    /// Says whether there were any.
    async fn delete_builds(&self, reference: Reference<'_>) -> Result<bool> {
        let released = self.catalog.delete_builds(reference).await?;
        let was_found = !released.builds.is_empty();
        self.release(released);
        Ok(was_found)
    }

    /// Returns all the labels that the template then has.
    pub async fn change_labels(&self, name: &str, changes: &BTreeMap<String, Option<String>>) -> Result<Labels> {
        let template = self.catalog.template_named(name).await?.ok_or_else(|| Error::no_template(name))?;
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

    pub async fn delete_snapshots(&self, name: &str) -> Result<()> {
        let released = self.catalog.delete_snapshots(Reference::parse(name)).await?;
        let was_found = !released.builds.is_empty();
        self.release(released);
        if was_found {
            return Ok(());
        }
        let advice = "see `aenv snapshot list`, or use `aenv template delete` for a template";
        Err(Error::new(ErrorKind::NotFound, format!("snapshot '{name}' was not found; {advice}")))
    }

    pub async fn tag(&self, target: &str, tags: Vec<String>) -> Result<(Uuid, Vec<String>)> {
        let tags = checked_tags(tags)?;
        let (build, _) = self.find(target).await?;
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
