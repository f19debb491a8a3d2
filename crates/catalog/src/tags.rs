//! The tags of templates.

use aenv_api::build::Tag;
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};
use uuid::Uuid;

use crate::{
    Catalog, Released, Result,
    change::Change,
    query::{first, parsed, time},
    teams::unqualified,
};

/// The tag that a template's own build gets when a snapshot takes `tag` from it.
pub fn displaced_tag(tag: &str) -> String {
    format!("{tag}.before-snapshot")
}

/// A template, which may have no finished build yet.
pub struct TemplateName {
    pub id: String,
    pub name: String,
    pub created_at: Timestamp,
}

impl TemplateName {
    pub(crate) fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            name: unqualified(row.try_get("name")?),
            created_at: time(row, "created_at")?,
        })
    }
}

impl Catalog {
    pub async fn template_name(&self, id_or_name: &str) -> Result<Option<TemplateName>> {
        let mut query =
            sql!("SELECT * FROM templates WHERE (id = $1 OR name = $2)", id_or_name, &self.qualified(id_or_name));
        self.confine(&mut query, "AND team || '' = ?");
        query.push("ORDER BY id = $1", []);
        self.one(query, TemplateName::read).await
    }

    /// The template that a user's text names: by its ID, by its name with any tag of its own, or as a listed image.
    pub async fn template_named(&self, text: &str) -> Result<Option<TemplateName>> {
        if let Some(template) = self.template_name(text).await? {
            return Ok(Some(template));
        }
        let Some((id, _)) = self.own_build_named(text).await?.and_then(|build| build.template) else { return Ok(None) };
        self.template_name(&id).await
    }

    /// The tags that point at a build.
    pub async fn tags(&self, build: Uuid) -> Result<Vec<String>> {
        self.all(sql!("SELECT tag FROM tags WHERE snapshot_id = $1 ORDER BY tag", build), first).await
    }

    /// The tags of a template's finished builds.
    pub(crate) async fn template_tags(&self, template_id: &str) -> Result<Vec<Tag>> {
        let query = sql!(
            "SELECT tag, b.snapshot_id, created_at FROM tags JOIN builds b ON b.snapshot_id = tags.snapshot_id
             WHERE tags.template_id = $1 ORDER BY tag",
            template_id
        );
        let tags = self.all(query, |row| {
            let (build_id, created_at) = (parsed(row, "snapshot_id")?, time(row, "created_at")?);
            Ok(Tag { tag: row.try_get("tag")?, build_id, created_at })
        });
        tags.await
    }

    /// Points tags of its template at a build. Returns nothing if there is no such build.
    pub async fn put_tags(&self, build: Uuid, tags: &[String]) -> Result<Option<Released>> {
        let (is_found, released) = transact!(self, |change| {
            let query =
                sql!("SELECT template_id FROM builds WHERE snapshot_id = $1 AND template_id IS NOT NULL", build);
            let template_id: Option<String> = change.one(query, first).await?;
            if let Some(template_id) = &template_id {
                for tag in tags {
                    change.move_tag(template_id, tag, build).await?;
                }
                change.delete_untagged(template_id).await?;
            }
            template_id.is_some()
        })?;
        Ok(is_found.then_some(released))
    }

    pub async fn delete_tags(&self, template_id: &str, tags: &[String]) -> Result<Released> {
        let ((), released) = transact!(self, |change| {
            for tag in tags {
                change.delete_tag(template_id, tag).await?;
            }
            change.delete_untagged(template_id).await?
        })?;
        Ok(released)
    }
}

impl Change<'_> {
    pub(crate) async fn set_tag(&mut self, template_id: &str, tag: &str, build: Uuid) -> Result<()> {
        self.delete_tag(template_id, tag).await?;
        // In PostgreSQL a conflict with a transaction that came in between then has this one run again.
        self.run(sql!("INSERT INTO tags VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", template_id, tag, build)).await?;
        self.touch(build).await
    }

    /// Like [`Self::set_tag`], but a snapshot only borrows the tag of a template's own build. Another own build replaces
    /// the lender for good.
    pub(crate) async fn move_tag(&mut self, template_id: &str, tag: &str, build: Uuid) -> Result<()> {
        let as_snapshot = sql!("SELECT 1 FROM builds WHERE snapshot_id = $1 AND sandbox_id IS NOT NULL", build);
        if self.finds(as_snapshot).await? {
            self.set_aside(template_id, tag).await?;
        } else {
            self.delete_tag(template_id, &displaced_tag(tag)).await?;
        }
        self.set_tag(template_id, tag, build).await
    }

    /// Keeps the template's own build that has `tag`, which a snapshot is about to take. Untagged, it would be deleted.
    async fn set_aside(&mut self, template_id: &str, tag: &str) -> Result<()> {
        let own = "SELECT b.snapshot_id FROM tags JOIN builds b ON b.snapshot_id = tags.snapshot_id
            WHERE tags.template_id = $1 AND tag = $2 AND b.sandbox_id IS NULL";
        let Some(build) = self.one(sql!(own, template_id, tag), first).await? else { return Ok(()) };
        self.set_tag(template_id, &displaced_tag(tag), build).await
    }

    /// Undoes [`Self::set_aside`].
    pub(crate) async fn give_back(&mut self, template_id: &str, tag: &str) -> Result<()> {
        let displaced = displaced_tag(tag);
        let holder = sql!("SELECT snapshot_id FROM tags WHERE template_id = $1 AND tag = $2", template_id, &displaced);
        let Some(build) = self.one(holder, first).await? else { return Ok(()) };
        self.set_tag(template_id, tag, build).await?;
        self.delete_tag(template_id, &displaced).await
    }

    async fn delete_tag(&mut self, template_id: &str, tag: &str) -> Result<()> {
        let delete =
            sql!("DELETE FROM tags WHERE template_id = $1 AND tag = $2 RETURNING snapshot_id", template_id, tag);
        let Some::<Uuid>(build) = self.one(delete, first).await? else { return Ok(()) };
        self.run(sql!("UPDATE jobs SET wanted_at = $2 WHERE id = $1", build, Timestamp::now())).await?;
        self.touch(build).await
    }
}
