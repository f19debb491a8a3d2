//! What a user may have meant by a name that finds no template.
//!
//! The cost does not grow with the number of templates. Only the names that sort next to the given one are read, which in a
//! small team are all of them. In a large one that misses a slip early in the name, so the names that lack one of its
//! characters, or have two of them swapped, are looked up as well.

use std::fmt;

use aenv_api::{team::Team, template::DEFAULT_TAG};
use sqlx::{Row, any::AnyRow};

use crate::{
    Catalog, Reference, Result,
    image_names::{LONGEST_NAME, template_name_of},
    query::{Query, first, parsed},
    teams::{qualified, unqualified},
};

/// How many names are read on each side of the given one.
const NEIGHBOURS: u32 = 200;
/// How many of the nearest names are checked for having a build.
const MOST_CHECKED: usize = 5;
const MOST_TAGS: usize = 10;
const MOST_EDITS: usize = 3;

/// The templates that a request could have named.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Among {
    /// Only a team's own can be described, changed and deleted.
    Own,
    OwnAndPublished,
}

/// Displays as a clause of an error.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hint {
    /// A template with this name, which is like the given one.
    Near(String),
    /// The template is there, and lacks the tag that was wanted.
    Tags { name: String, wanted: String, tags: Vec<String>, has_more: bool },
}

impl fmt::Display for Hint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Near(name) => write!(formatter, "did you mean the template '{name}'?"),
            Self::Tags { name, wanted, tags, has_more } => {
                let more = if *has_more { " and more" } else { "" };
                write!(formatter, "the template '{name}' has no tag '{wanted}', but has {}{more}", tags.join(", "))?;
                tags.first().map_or(Ok(()), |tag| write!(formatter, "; name one, as in '{name}:{tag}'"))
            }
        }
    }
}

struct Candidate {
    id: String,
    team: Team,
    name: String,
}

impl Candidate {
    fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self { id: row.try_get("id")?, team: parsed(row, "team")?, name: unqualified(row.try_get("name")?) })
    }
}

impl Catalog {
    /// A hint for the error about `text`. It takes several queries, so it is for requests that have already failed.
    pub async fn hint(&self, text: &str, among: Among) -> Option<Hint> {
        let hint = self.find_hint(text, among).await;
        hint.inspect_err(|error| tracing::warn!("cannot look for a template with a similar name: {error}")).ok()?
    }

    async fn find_hint(&self, text: &str, among: Among) -> Result<Option<Hint>> {
        let Reference::Template(name, tag) = Reference::parse(text) else { return Ok(None) };
        if text.len() > 2 * LONGEST_NAME + 1 {
            return Ok(None);
        }
        if let Some(id) = self.visible_template(name, among).await? {
            let wanted = tag.unwrap_or(DEFAULT_TAG);
            if self.has_tag(&id, wanted).await? {
                return Ok(Some(Hint::Near(text.to_owned())));
            }
            let mut tags = self.first_tags(&id).await?;
            let has_more = tags.len() > MOST_TAGS;
            tags.truncate(MOST_TAGS);
            let hint =
                (!tags.is_empty()).then(|| Hint::Tags { name: name.into(), wanted: wanted.into(), tags, has_more });
            return Ok(hint);
        }
        for (id, near) in self.nearest(&name.to_lowercase(), &template_name_of(text), among).await? {
            match tag {
                Some(tag) if self.has_tag(&id, tag).await? => return Ok(Some(Hint::Near(format!("{near}:{tag}")))),
                _ if !self.first_tags(&id).await?.is_empty() => return Ok(Some(Hint::Near(near))),
                _ => {}
            }
        }
        Ok(None)
    }

    async fn visible_template(&self, name: &str, among: Among) -> Result<Option<String>> {
        Ok(match self.template_name(name).await? {
            None if among == Among::OwnAndPublished => self.published_template(name).await?.map(|(_, it)| it.id),
            own => own.map(|template| template.id),
        })
    }

    async fn has_tag(&self, template_id: &str, tag: &str) -> Result<bool> {
        self.finds(sql!("SELECT 1 FROM tags WHERE template_id = $1 AND tag = $2", template_id, tag)).await
    }

    /// One more than are shown, if there are that many.
    async fn first_tags(&self, template_id: &str) -> Result<Vec<String>> {
        let select = "SELECT tag FROM tags WHERE template_id = $1 ORDER BY tag LIMIT $2";
        self.all(sql!(select, template_id, MOST_TAGS as u32 + 1), first).await
    }

    /// The IDs of templates, each with the name by which this team reaches it. `of_image` is the name that the user's text
    /// would have as a listed image.
    async fn nearest(&self, name: &str, of_image: &str, among: Among) -> Result<Vec<(String, String)>> {
        let team = self.team();
        let mut candidates = self.around(&self.qualified(name), Some(&team)).await?;
        if candidates.len() >= NEIGHBOURS as usize {
            let slips = Vec::from_iter(slips(name).iter().map(|slip| self.qualified(slip)));
            let select = sql!("SELECT * FROM templates WHERE team || '' = $1 AND name IN", &team);
            candidates.extend(self.all(select.list(slips.iter().map(Into::into)), Candidate::read).await?);
        }
        if among == Among::OwnAndPublished {
            candidates.extend(self.around(name, None).await?);
            if let Some((Ok(owner), name)) = name.split_once('/').map(|(owner, name)| (owner.parse(), name)) {
                candidates.extend(self.around(&qualified(&owner, name), None).await?);
            }
        }
        let mut ranked = Vec::new();
        for Candidate { id, team: owner, name: own_name } in candidates {
            let is_of_another = owner != team;
            let shown = if is_of_another { format!("{owner}/{own_name}") } else { own_name.clone() };
            let distances = [(name, &shown), (name, &own_name), (of_image, &shown)].map(|(a, b)| distance(a, b));
            if let Some(distance) = distances.into_iter().flatten().min() {
                ranked.push((distance, is_of_another, shown, id));
            }
        }
        ranked.sort();
        ranked.dedup();
        Ok(ranked.into_iter().take(MOST_CHECKED).map(|(.., shown, id)| (id, shown)).collect())
    }

    /// The templates of `team`, or else the published ones, whose stored names sort next to `stored`.
    async fn around(&self, stored: &str, team: Option<&Team>) -> Result<Vec<Candidate>> {
        let mut found = Vec::new();
        for side in ["AND name >= ? ORDER BY name LIMIT ?", "AND name < ? ORDER BY name DESC LIMIT ?"] {
            let mut query: Query = match team {
                Some(team) => sql!("SELECT * FROM templates WHERE team = $1", team),
                None => sql!("SELECT * FROM templates WHERE is_public <> 0"),
            };
            query.push(side, [stored.into(), NEIGHBOURS.into()]);
            found.extend(self.all(query, Candidate::read).await?);
        }
        Ok(found)
    }
}

/// The name, and each that it becomes when one character is dropped or two are swapped.
fn slips(name: &str) -> Vec<String> {
    let letters = Vec::from_iter(name.chars());
    let mut slips = vec![name.to_owned()];
    for index in 0..letters.len() {
        slips.push(letters[..index].iter().chain(&letters[index + 1..]).collect());
        if index > 0 {
            let mut swapped = letters.clone();
            swapped.swap(index - 1, index);
            slips.push(String::from_iter(swapped));
        }
    }
    slips
}

/// How far apart two names are, if one could have been typed for the other. A name that is only the start or the last part
/// of the other counts as further than any typing error.
fn distance(given: &str, known: &str) -> Option<usize> {
    let allowed = (given.len() / 3).min(MOST_EDITS);
    if given.len().abs_diff(known.len()) <= allowed {
        let edits = strsim::osa_distance(given, known);
        if edits <= allowed {
            return Some(edits);
        }
    }
    let is_start = known.strip_prefix(given).is_some_and(|rest| rest.starts_with(['-', '_', '.']));
    let is_last_part = known.strip_suffix(given).is_some_and(|rest| rest.ends_with('/'));
    (is_start || is_last_part).then_some(MOST_EDITS + 1)
}
