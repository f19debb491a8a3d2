//! Templates that their teams have published, which every team can start and build on.

use std::collections::HashSet;

use aenv_api::team::Team;

use crate::{
    Build, Catalog, Reference, Result, TemplateName,
    builds::SELECT_BUILDS,
    query::{first, parsed},
    teams::qualified,
};

impl Catalog {
    /// Says whether there is such a template.
    pub async fn publish(&self, template_id: &str, is_public: bool) -> Result<bool> {
        let (is_found, _) = transact!(self, |change| {
            let mut update = sql!("UPDATE templates SET is_public = $2 WHERE id = $1", template_id, is_public);
            self.confine(&mut update, "AND team || '' = ?");
            let is_found = change.run(update).await?;
            if is_found {
                change.touch_builds(template_id).await?;
            }
            is_found
        })?;
        Ok(is_found)
    }

    /// Those of these templates that are published.
    pub async fn published(&self, template_ids: &[&str]) -> Result<HashSet<String>> {
        let query = sql!("SELECT id FROM templates WHERE is_public <> 0 AND id IN").texts(template_ids);
        Ok(self.all(query, first).await?.into_iter().collect())
    }

    /// Whether a build that this handle has found is its team's, and not one that another team has published.
    pub async fn is_own_build(&self, build: &Build) -> Result<bool> {
        let Some((template_id, _)) = &build.template else { return Ok(true) };
        self.finds(sql!("SELECT 1 FROM templates WHERE id = $1 AND team = $2", template_id, &self.team())).await
    }

    /// A published template, by its ID or as `TEAM/NAME`. The default team's are also found by their names alone.
    pub(crate) async fn published_template(&self, text: &str) -> Result<Option<(Team, TemplateName)>> {
        // Otherwise whoever can publish could take the place of every team's images.
        let is_image = text.split_once('/').is_some_and(|(host, _)| host.contains('.') || host == "localhost");
        let name = if is_image { "" } else { text };
        let in_team = name.split_once('/').and_then(|(team, name)| Some(qualified(&team.parse().ok()?, name)));
        let query = "SELECT * FROM templates WHERE is_public <> 0 AND (id = $1 OR name = $2 OR name = $3)
            ORDER BY CASE WHEN id = $1 THEN 0 WHEN name = $2 THEN 1 ELSE 2 END LIMIT 1";
        let query = sql!(query, text, in_team.as_ref(), &qualified(&Team::default(), name));
        self.one(query, |row| Ok((parsed(row, "team")?, TemplateName::read(row)?))).await
    }

    /// Finds nothing by a name that this handle's team has for a template of its own.
    pub async fn published_build(&self, reference: Reference<'_>) -> Result<Option<Build>> {
        match reference {
            Reference::Build(id) => {
                let mut query = sql!(SELECT_BUILDS);
                query.push("WHERE b.snapshot_id = ? AND t.is_public <> 0", [id.into()]);
                self.one(query, Build::read).await
            }
            Reference::Template(name, _) if self.template_name(name).await?.is_some() => Ok(None),
            Reference::Template(name, tag) => match self.published_template(name).await? {
                Some((team, template)) => self.of(&team).build(Reference::Template(&template.id, tag)).await,
                None => Ok(None),
            },
        }
    }
}
