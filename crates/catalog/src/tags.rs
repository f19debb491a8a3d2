//! The tags of templates.

use aenv_api::build::Tag;
use jiff::Timestamp;
use sqlx::{AnyConnection, Row};
use uuid::Uuid;

use crate::{
    Catalog, Released, Result,
    builds::delete_untagged,
    query::{Query, parsed, time},
};

/// A template, which may have no finished build yet.
pub struct TemplateName {
    pub id: String,
    pub name: String,
    pub created_at: Timestamp,
}

impl Catalog {
    pub async fn template_name(&self, id_or_name: &str) -> Result<Option<TemplateName>> {
        let mut query = Query::default();
        query.push("SELECT * FROM templates WHERE id = ? OR name = ? ORDER BY id = ?", [id_or_name; 3].map(Into::into));
        let found = query.fetch(&self.readers, |row| {
            Ok(TemplateName {
                id: row.try_get("id")?,
                name: row.try_get("name")?,
                created_at: time(row, "created_at")?,
            })
        });
        Ok(found.await?.pop())
    }

    /// The tags that point at a build.
    pub async fn tags(&self, build: Uuid) -> Result<Vec<String>> {
        let mut query = Query::default();
        query.push("SELECT tag FROM tags WHERE snapshot_id = ? ORDER BY tag", [build.to_string().as_str().into()]);
        query.fetch(&self.readers, |row| Ok(row.try_get(0)?)).await
    }

    /// The tags of a template's finished builds.
    pub(crate) async fn template_tags(&self, template_id: &str) -> Result<Vec<Tag>> {
        let mut query = Query::default();
        query.push(
            "SELECT tag, b.snapshot_id, created_at FROM tags JOIN builds b ON b.snapshot_id = tags.snapshot_id
             WHERE tags.template_id = ? ORDER BY tag",
            [template_id.into()],
        );
        let tags = query.fetch(&self.readers, |row| {
            let (build_id, created_at) = (parsed(row, "snapshot_id")?, time(row, "created_at")?);
            Ok(Tag { tag: row.try_get("tag")?, build_id, created_at })
        });
        tags.await
    }

    /// Points tags of its template at a build. Returns nothing if there is no such build.
    pub async fn put_tags(&self, build: Uuid, tags: &[String]) -> Result<Option<Released>> {
        let mut transaction = self.writer.begin().await?;
        let query = sqlx::query("SELECT template_id FROM builds WHERE snapshot_id = $1 AND template_id IS NOT NULL");
        let Some(row) = query.bind(build.to_string()).fetch_optional(&mut *transaction).await? else { return Ok(None) };
        let template_id: String = row.try_get(0)?;
        for tag in tags {
            set_tag(&mut transaction, &template_id, tag, &build.to_string()).await?;
        }
        let released = delete_untagged(&mut transaction, &template_id).await?;
        transaction.commit().await?;
        Ok(Some(released))
    }

    pub async fn delete_tags(&self, template_id: &str, tags: &[String]) -> Result<Released> {
        let mut transaction = self.writer.begin().await?;
        for tag in tags {
            let delete = sqlx::query("DELETE FROM tags WHERE template_id = $1 AND tag = $2");
            delete.bind(template_id).bind(tag).execute(&mut *transaction).await?;
        }
        let released = delete_untagged(&mut transaction, template_id).await?;
        transaction.commit().await?;
        Ok(released)
    }
}

pub(crate) async fn set_tag(connection: &mut AnyConnection, template_id: &str, tag: &str, build: &str) -> Result<()> {
    let insert = "INSERT INTO tags VALUES ($1, $2, $3) ON CONFLICT (template_id, tag) DO UPDATE SET snapshot_id = $3";
    sqlx::query(insert).bind(template_id).bind(tag).bind(build).execute(connection).await?;
    Ok(())
}
