//! The labels of templates.

use std::collections::{BTreeMap, HashMap};

use aenv_api::dataset::Labels;
use sqlx::Row;

use crate::{Catalog, Result, change::Change};

impl Catalog {
    /// By template. Those that have none are left out.
    pub async fn labels(&self, template_ids: &[&str]) -> Result<HashMap<String, Labels>> {
        let query = sql!("SELECT * FROM labels WHERE template_id IN").texts(template_ids);
        let rows =
            self.all(query, |row| Ok((row.try_get("template_id")?, row.try_get("name")?, row.try_get("value")?)));
        let mut labels = HashMap::<String, Labels>::new();
        for (template_id, name, value) in rows.await? {
            labels.entry(template_id).or_default().insert(name, value);
        }
        Ok(labels)
    }

    /// Sets labels, or removes those that have no value. Says whether there is such a template.
    pub async fn change_labels(&self, template_id: &str, changes: &BTreeMap<String, Option<String>>) -> Result<bool> {
        let remove = "DELETE FROM labels WHERE template_id = $1 AND name = $2";
        let (is_found, _) = transact!(self, |change| {
            let is_found = change.finds(sql!("SELECT 1 FROM templates WHERE id = $1", template_id)).await?;
            let mut has_changed = false;
            for (name, value) in changes.iter().filter(|_| is_found) {
                has_changed |= match value {
                    Some(value) => change.put_label(template_id, name, value).await?,
                    None => change.run(sql!(remove, template_id, name)).await?,
                };
            }
            if has_changed {
                change.touch_builds(template_id).await?;
            }
            is_found
        })?;
        Ok(is_found)
    }
}

impl Change<'_> {
    /// Says whether that changed anything.
    pub(crate) async fn put_label(&mut self, template_id: &str, name: &str, value: &str) -> Result<bool> {
        let upsert = "INSERT INTO labels VALUES ($1, $2, $3)
            ON CONFLICT (template_id, name) DO UPDATE SET value = $3 WHERE labels.value <> $3";
        self.run(sql!(upsert, template_id, name, value)).await
    }
}
