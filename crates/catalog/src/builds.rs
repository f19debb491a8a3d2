//! The snapshots that users can start from, and the templates that name them.

use aenv_api::{dataset::Labels, team::Team, template::DEFAULT_TAG};
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};
use uuid::Uuid;

use crate::{
    Catalog, Cursor, Page, Released, Result, Sandbox, Snapshot, State,
    change::Change,
    image_names::{are_alike, template_name_of},
    query::{Query, Value, first, parsed, time},
    reserve::Need,
    teams::{qualified, unqualified},
};

pub(crate) const SELECT_BUILDS: &str =
    "SELECT b.*, s.manifest, t.name FROM builds b JOIN snapshots s ON s.id = b.snapshot_id
    LEFT JOIN templates t ON t.id = b.template_id";

/// A checkpoint's snapshots go only with it.
const OUTSIDE_CHECKPOINTS: &str =
    "snapshot_id = $1 AND NOT EXISTS (SELECT 1 FROM checkpoint_members m WHERE m.snapshot_id = $1)";

/// What a user's text names.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reference<'a> {
    /// A snapshot's ID, alone or in place of a tag.
    Build(Uuid),
    /// A template's name or ID, with or without a tag.
    Template(&'a str, Option<&'a str>),
}

impl<'a> Reference<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (name, tag) = text.split_once(':').map_or((text, None), |(name, tag)| (name, Some(tag)));
        // Only the form with hyphens, since 32 hexadecimal digits make a good name.
        let build = Some(tag.unwrap_or(name)).filter(|text| text.len() == 36).and_then(|text| text.parse().ok());
        build.map_or(Self::Template(name, tag), Self::Build)
    }
}

/// The ID of what a [`Reference`] names.
enum Named {
    Template(String),
    Build(Uuid),
}

#[derive(Debug, Clone)]
pub struct Build {
    pub snapshot: Snapshot,
    /// Its template's ID and name.
    pub template: Option<(String, String)>,
    /// The sandbox that it was taken of, unless it was made from an image.
    pub sandbox_id: Option<String>,
    pub created_at: Timestamp,
}

pub struct Template {
    pub id: String,
    pub name: String,
    pub created_at: Timestamp,
    pub tags: Vec<String>,
    pub build_count: u64,
    /// The build with the default tag, else the newest.
    pub build: Build,
}

/// Selects templates, or images that were started by name.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct TemplateFilter {
    /// A name or an ID.
    pub name: Option<String>,
    pub prefix: Option<String>,
    pub labels: Labels,
    /// Its newest build is older than this.
    pub made_before: Option<Timestamp>,
    /// It has been neither made nor started since.
    pub unused_since: Option<Timestamp>,
    /// Selects among what any team has published. Each name is then `TEAM/NAME`.
    pub is_public: bool,
}

impl Build {
    pub(crate) fn read(row: &AnyRow) -> Result<Self> {
        let name = row.try_get::<Option<String>, _>("name")?.map(unqualified);
        Ok(Self {
            snapshot: Snapshot::read(row)?,
            template: row.try_get::<Option<String>, _>("template_id")?.zip(name),
            sandbox_id: row.try_get("sandbox_id")?,
            created_at: time(row, "created_at")?,
        })
    }
}

impl Catalog {
    /// Finds none of another team, even if that is published.
    pub async fn build(&self, reference: Reference<'_>) -> Result<Option<Build>> {
        let mut query = sql!(SELECT_BUILDS);
        match reference {
            Reference::Build(id) => query.push("WHERE b.snapshot_id = ?", [id.into()]),
            Reference::Template(name, tag) => query.push(
                "WHERE b.snapshot_id = (SELECT snapshot_id FROM tags WHERE tag = ? AND template_id =
                 COALESCE((SELECT id FROM templates WHERE id = ?), (SELECT id FROM templates WHERE name = ?)))",
                [tag.unwrap_or(DEFAULT_TAG).into(), name.into(), self.qualified(name).as_str().into()],
            ),
        };
        self.confine(&mut query, "AND s.team || '' = ?");
        self.one(query, Build::read).await
    }

    /// What a user's text starts: a template, a snapshot, the template that a listed image of that name became, or else a
    /// published template.
    pub async fn build_named(&self, text: &str) -> Result<Option<Build>> {
        match self.own_build_named(text).await? {
            None => self.published_build(Reference::parse(text)).await,
            found => Ok(found),
        }
    }

    /// Like [`Self::build_named`], for what is to be changed.
    pub async fn own_build_named(&self, text: &str) -> Result<Option<Build>> {
        let found = self.build(Reference::parse(text)).await?;
        let of_image = template_name_of(text);
        if found.is_some() || of_image == text {
            return Ok(found);
        }
        // A user's own template may happen to have that name.
        let is_of_it = |build: &Build| {
            build.sandbox_id.is_none()
                && build.snapshot.manifest.image.as_ref().is_some_and(|image| are_alike(image, text))
        };
        Ok(self.build(Reference::Template(&of_image, None)).await?.filter(is_of_it))
    }

    /// Has a build count as made just now, since making it again gave the same.
    pub async fn renew_build(&self, build: Uuid) -> Result<()> {
        self.change(|| sql!("UPDATE builds SET created_at = $2 WHERE snapshot_id = $1", build, Timestamp::now()))
            .await
            .map(drop)
    }

    /// Lets users start from `snapshot`, under a name and tag if given.
    pub async fn put_build(
        &self,
        snapshot: &Snapshot,
        name: Option<(&str, &str)>,
        sandbox: Option<&Sandbox>,
    ) -> Result<(Build, Released)> {
        let (created_at, sandbox_id) = (Timestamp::now(), sandbox.map(|sandbox| sandbox.id.as_str()));
        let team = sandbox.map_or_else(|| self.team(), Sandbox::team);
        let (template, released) = transact!(self, |change| {
            let mut template = None;
            if let Some((name, _)) = name {
                let id = change.put_template(&aenv_api::id::short(), &team, name, created_at).await?;
                template = Some((id, name.to_owned()));
            }
            let template_id = template.as_ref().map(|(id, _)| id.as_str());
            change.put_build(snapshot, &team, template_id, sandbox_id, created_at).await?;
            if let Some((template_id, (_, tag))) = template_id.zip(name) {
                change.move_tag(template_id, tag, snapshot.id).await?;
                change.delete_untagged(template_id).await?;
            }
            if let Some(sandbox) = sandbox.filter(|sandbox| matches!(sandbox.state, State::Running { .. })) {
                change.put_sandbox(sandbox).await?;
            }
            template
        })?;
        Ok((
            Build { snapshot: snapshot.clone(), template, sandbox_id: sandbox_id.map(str::to_owned), created_at },
            released,
        ))
    }

    /// Deletes one build or, given a template without a tag, all of its builds. Unfinished ones count.
    pub async fn delete_builds(&self, reference: Reference<'_>) -> Result<Released> {
        let (builds, jobs, value) = match self.resolve(reference).await? {
            Some(Named::Template(id)) => ("template_id = $1", "template_id = $1", id),
            Some(Named::Build(id)) => (OUTSIDE_CHECKPOINTS, "id = $1", id.to_string()),
            None => return Ok(Released::default()),
        };
        let ((), released) = transact!(self, Need::Vital, |change| {
            change.delete_and_return_tags(builds, &value).await?;
            change.delete_jobs(jobs, (&value).into()).await?
        })?;
        Ok(released)
    }

    /// Like [`Self::delete_builds`], but deletes only the builds that were taken of sandboxes.
    pub async fn delete_snapshots(&self, reference: Reference<'_>) -> Result<Released> {
        let (named, value) = match self.resolve(reference).await? {
            Some(Named::Template(id)) => ("template_id = $1", id),
            Some(Named::Build(id)) => ("snapshot_id = $1", id.to_string()),
            None => return Ok(Released::default()),
        };
        let condition = format!("{named} AND sandbox_id IS NOT NULL");
        let ((), released) =
            transact!(self, Need::Vital, |change| { change.delete_and_return_tags(&condition, &value).await? })?;
        Ok(released)
    }

    /// Finds what a reference names, if this handle sees that. A build may be unfinished.
    async fn resolve(&self, reference: Reference<'_>) -> Result<Option<Named>> {
        if let Reference::Template(name, None) = reference {
            return Ok(self.template_name(name).await?.map(|template| Named::Template(template.id)));
        }
        Ok(match (self.build(reference).await?, reference) {
            (Some(build), _) => Some(Named::Build(build.snapshot.id)),
            (None, Reference::Build(id)) => self.job(id).await?.map(|job| Named::Build(job.id)),
            (None, Reference::Template(..)) => None,
        })
    }

    /// Whether a name is a template's in its own right, and not only that of snapshots. Unfinished builds count.
    pub async fn has_own_builds(&self, template_id: &str) -> Result<bool> {
        let query = "SELECT 1 FROM builds WHERE template_id = $1 AND sandbox_id IS NULL
            UNION ALL SELECT 1 FROM jobs WHERE template_id = $1 LIMIT 1";
        self.finds(sql!(query, template_id)).await
    }

    /// A template's builds that were pulled, or taken of sandboxes.
    pub(crate) async fn builds_without_jobs(&self, template_id: &str) -> Result<Vec<Build>> {
        let mut query = sql!(SELECT_BUILDS);
        query.push("WHERE b.template_id = ?", [template_id.into()]);
        query.push("AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.id = b.snapshot_id)", []);
        self.all(query, Build::read).await
    }

    /// The builds taken of sandboxes, newest first.
    pub async fn sandbox_builds(
        &self,
        sandbox_id: Option<&str>,
        name: Option<Reference<'_>>,
        after: Option<Cursor>,
        limit: u32,
    ) -> Result<Page<Build>> {
        let mut query = sql!(SELECT_BUILDS);
        query.push("WHERE b.sandbox_id IS NOT NULL", []);
        self.confine(&mut query, "AND s.team || '' = ?");
        if let Some(sandbox_id) = sandbox_id {
            query.push("AND b.sandbox_id = ?", [sandbox_id.into()]);
        }
        if let Some(Reference::Build(id)) = name {
            query.push("AND b.snapshot_id = ?", [id.into()]);
        }
        if let Some(Reference::Template(name, _)) = name {
            query.push(
                "AND b.template_id IN (SELECT id FROM templates WHERE id = ? OR name = ?)",
                [name.into(), self.qualified(name).as_str().into()],
            );
        }
        if let Some(Reference::Template(_, Some(tag))) = name {
            query.push("AND EXISTS (SELECT 1 FROM tags WHERE snapshot_id = b.snapshot_id AND tag = ?)", [tag.into()]);
        }
        if let Some(Cursor(time, id)) = after {
            query.push("AND (b.created_at, b.snapshot_id) < (?, ?)", [time.into(), id.as_str().into()]);
        }
        query.push("ORDER BY b.created_at DESC, b.snapshot_id DESC LIMIT ?", [(i64::from(limit) + 1).into()]);
        let builds = self.all(query, Build::read).await?;
        Ok(Page::new(builds, limit, |build| Cursor(build.created_at.as_microsecond(), build.snapshot.id.to_string())))
    }

    /// The templates that have a finished build, in the order of their names.
    pub async fn templates(&self, name: Option<&str>, after: Option<Cursor>, limit: u32) -> Result<Page<Template>> {
        self.templates_with(&TemplateFilter { name: name.map(str::to_owned), ..Default::default() }, after, limit).await
    }

    /// Like [`Self::templates`], for those that the filter selects.
    pub async fn templates_with(
        &self,
        filter: &TemplateFilter,
        after: Option<Cursor>,
        limit: u32,
    ) -> Result<Page<Template>> {
        if let Some(time) = filter.unused_since
            && !self.knows_starts_since(time).await?
        {
            return Ok(Page { items: Vec::new(), next: None });
        }
        let mut query = sql!(
            "SELECT b.*, s.manifest, t.name, t.team, t.created_at AS first_created_at,
               (SELECT string_agg(tag, ' ') FROM tags WHERE template_id = t.id) AS tags,
               (SELECT COUNT(*) FROM builds WHERE template_id = t.id) AS build_count
             FROM templates t JOIN builds b ON b.snapshot_id = COALESCE(
               (SELECT snapshot_id FROM tags WHERE template_id = t.id AND tag = $1),
               (SELECT snapshot_id FROM builds WHERE template_id = t.id ORDER BY created_at DESC LIMIT 1))
             JOIN snapshots s ON s.id = b.snapshot_id WHERE t.name > $2",
            DEFAULT_TAG,
            after.as_ref().map_or("", |cursor| &cursor.1),
        );
        if filter.is_public {
            query.push("AND t.is_public <> 0", []);
        } else {
            self.confine(&mut query, if filter.name.is_some() { "AND t.team || '' = ?" } else { "AND t.team = ?" });
        }
        let stored = |name: &str| match name.split_once('/').filter(|_| filter.is_public) {
            Some((team, name)) => team.parse().map(|team| qualified(&team, name)).unwrap_or(":".to_owned()),
            None => self.qualified(name),
        };
        if let Some(name) = &filter.name {
            query.push("AND (t.name = ? OR t.id = ?)", [stored(name).as_str().into(), name.into()]);
        }
        if let Some(prefix) = &filter.prefix {
            let (name, prefix) = match filter.is_public {
                true => (
                    "AND substr(CASE WHEN t.team = 'default' THEN 'default/' || t.name ELSE REPLACE(t.name, ':', '/') END, 1,",
                    prefix.clone(),
                ),
                false => ("AND substr(t.name, 1,", self.qualified(prefix)),
            };
            query.push(name, []).push("length(?)) = ?", [(&prefix).into(), (&prefix).into()]);
        }
        for (name, value) in &filter.labels {
            let has_label =
                "AND EXISTS (SELECT 1 FROM labels l WHERE l.template_id = t.id AND l.name = ? AND l.value = ?)";
            query.push(has_label, [name.into(), value.into()]);
        }
        for time in [filter.made_before, filter.unused_since].into_iter().flatten() {
            query.push(
                "AND NOT EXISTS (SELECT 1 FROM builds WHERE template_id = t.id AND created_at >= ?)",
                [time.into()],
            );
        }
        if let Some(time) = filter.unused_since {
            query.push("AND NOT EXISTS (SELECT 1 FROM starts WHERE source = t.id AND used_at >= ?)", [time.into()]);
        }
        query.push("ORDER BY t.name LIMIT ?", [(i64::from(limit) + 1).into()]);
        let templates = self.all(query, |row| {
            let tags = row.try_get::<Option<String>, _>("tags")?.unwrap_or_default();
            let mut tags: Vec<_> = tags.split_whitespace().map(str::to_owned).collect();
            tags.sort();
            let template = Template {
                id: row.try_get("template_id")?,
                name: row.try_get("name")?,
                created_at: time(row, "first_created_at")?,
                tags,
                build_count: row.try_get::<i64, _>("build_count")?.unsigned_abs(),
                build: Build::read(row)?,
            };
            Ok((parsed::<Team>(row, "team")?, template))
        });
        let Page { items, next } = Page::new(templates.await?, limit, |(_, template)| Cursor(0, template.name.clone()));
        let as_shown = |(team, template): (Team, Template)| {
            let name = unqualified(template.name);
            Template { name: if filter.is_public { format!("{team}/{name}") } else { name }, ..template }
        };
        Ok(Page { items: items.into_iter().map(as_shown).collect(), next })
    }
}

impl Change<'_> {
    /// Returns the ID of the template with this name, which is added under `id` if it is new.
    pub(crate) async fn put_template(&mut self, id: &str, team: &Team, name: &str, now: Timestamp) -> Result<String> {
        self.require_team(team).await?;
        let insert =
            "INSERT INTO templates VALUES ($1, $2, $3, $4, 0) ON CONFLICT (name) DO UPDATE SET name = $2 RETURNING id";
        Ok(self.one(sql!(insert, id, &qualified(team, name), now, team), first).await?.unwrap_or_default())
    }

    pub(crate) async fn put_build(
        &mut self,
        snapshot: &Snapshot,
        team: &Team,
        template_id: Option<&str>,
        sandbox_id: Option<&str>,
        now: Timestamp,
    ) -> Result<()> {
        self.put_snapshot(snapshot, team).await?;
        self.run(sql!("INSERT INTO builds VALUES ($1, $2, $3, $4)", snapshot.id, template_id, sandbox_id, now)).await?;
        self.touch(snapshot.id).await
    }

    /// For a change to a template, which the root of each of its builds describes.
    pub(crate) async fn touch_builds(&mut self, template_id: &str) -> Result<()> {
        let builds = sql!("SELECT snapshot_id FROM builds WHERE template_id = $1", template_id);
        for build in self.all::<Uuid>(builds, first).await? {
            self.touch(build).await?;
        }
        Ok(())
    }

    /// A pulled build goes with its last tag. One that a job made stays until the job expires, since its client may be
    /// about to start it by its ID, and one that was taken of a sandbox stays until it is deleted.
    pub(crate) async fn delete_untagged(&mut self, template_id: &str) -> Result<()> {
        let untagged = "template_id = $1 AND sandbox_id IS NULL
            AND NOT EXISTS (SELECT 1 FROM tags WHERE tags.snapshot_id = builds.snapshot_id)
            AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.id = builds.snapshot_id)";
        self.delete_builds(untagged, template_id.into()).await
    }

    /// Like [`Self::delete_builds`], but a tag that a snapshot took from a template's own build goes back to that build.
    async fn delete_and_return_tags(&mut self, condition: &str, value: &str) -> Result<()> {
        let held = format!(
            "SELECT template_id, tag FROM tags WHERE snapshot_id IN
             (SELECT snapshot_id FROM builds WHERE {condition} AND sandbox_id IS NOT NULL)"
        );
        let held: Vec<(String, String)> =
            self.all(sql!(held, value), |row| Ok((row.try_get("template_id")?, row.try_get("tag")?))).await?;
        self.delete_builds(condition, value.into()).await?;
        for (template_id, tag) in held {
            self.give_back(&template_id, &tag).await?;
        }
        Ok(())
    }

    /// Deletes the builds that meet a condition on `value`, then what only they kept.
    pub(crate) async fn delete_builds(&mut self, condition: &str, value: Value) -> Result<()> {
        let delete = format!("DELETE FROM builds WHERE {condition} RETURNING snapshot_id AS id, template_id");
        for id in self.delete_from_templates(sql!(delete, value)).await? {
            self.touch(id).await?;
            self.collect(id).await?;
        }
        Ok(())
    }

    /// Likewise for jobs.
    pub(crate) async fn delete_jobs(&mut self, condition: &'static str, value: Value) -> Result<()> {
        let delete = format!("DELETE FROM jobs WHERE {condition} RETURNING id, template_id");
        self.delete_from_templates(sql!(delete, value)).await.map(drop)
    }

    /// Also deletes the templates that this leaves empty.
    async fn delete_from_templates(&mut self, delete: Query) -> Result<Vec<Uuid>> {
        let empty = "DELETE FROM templates WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM builds WHERE template_id = $1)
            AND NOT EXISTS (SELECT 1 FROM jobs WHERE template_id = $1)";
        let deleted: Vec<(Uuid, Option<String>)> =
            self.all(delete, |row| Ok((parsed(row, "id")?, row.try_get("template_id")?))).await?;
        let mut ids = Vec::new();
        for (id, template_id) in deleted {
            ids.push(id);
            let gone = match template_id {
                Some(template_id) if !self.run(sql!(empty, &template_id)).await? => continue,
                template_id => template_id.unwrap_or(id.to_string()),
            };
            self.run(sql!("DELETE FROM starts WHERE source = $1", &gone)).await?;
        }
        self.released.builds.extend(&ids);
        Ok(ids)
    }
}
