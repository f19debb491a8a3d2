//! What of the catalog is in the store, and the records from which it can be rebuilt.

use std::{collections::BTreeMap, time::Duration};

use aenv_api::{
    dataset::Labels,
    team::{Quota, Team},
};
use aenv_store::Location;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::Row;
use uuid::Uuid;

use crate::{
    Catalog, Reference, Result, Sandbox, Snapshot, VolumeRecord,
    change::Change,
    checkpoints::StoredMember,
    query::{first, parsed, to_json},
    starts::count_from_now,
    teams::{bar_first_release, insert_team},
};

/// All that the catalog knows of one snapshot. This is a stored format: fields are only ever added, with defaults.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// As the catalog has it, so that its own version is checked.
    pub manifest: String,
    pub locations: BTreeMap<Uuid, Location>,
    /// The blobs that were converted from images, by their inputs.
    pub conversions: BTreeMap<String, Uuid>,
    pub build: Option<StoredBuild>,
    /// The sandboxes that are paused as this snapshot.
    pub paused: Vec<Sandbox>,
}

/// An [`Entry`], with what has been added since the first release. That release reads it as the entry alone.
#[derive(Clone, Serialize, Deserialize)]
pub struct FullEntry {
    #[serde(flatten)]
    pub entry: Entry,
    /// Those of its template.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    labels: Labels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    checkpoint_member: Option<StoredMember>,
    #[serde(default, skip_serializing_if = "Team::is_default")]
    team: Team,
    /// Whether its template is published.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_public: bool,
    /// The volume whose contents it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    volume: Option<VolumeRecord>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredBuild {
    /// Its template's ID and name.
    pub template: Option<(String, String)>,
    pub tags: Vec<String>,
    pub sandbox_id: Option<String>,
    pub created_at: Timestamp,
}

/// A snapshot whose root is behind, and how many changes it had when it was listed.
#[derive(Clone, Copy)]
pub struct Unstored {
    pub snapshot: Uuid,
    changes: i64,
}

impl Catalog {
    /// Those whose roots are this node's to write.
    pub async fn unstored(&self) -> Result<Vec<Unstored>> {
        let query = sql!("SELECT * FROM unstored WHERE node = $1", self.node());
        self.all(query, |row| Ok(Unstored { snapshot: parsed(row, "snapshot_id")?, changes: row.try_get("changes")? }))
            .await
    }

    /// Notes that the root is up to date, unless the snapshot has changed again.
    ///
    /// This may remove a volume's earlier snapshots. The store has their blobs, which are freed as their roots are removed.
    pub async fn mark_stored(&self, Unstored { snapshot, changes }: Unstored) -> Result<()> {
        let delete = "DELETE FROM unstored WHERE snapshot_id = $1 AND changes = $2 AND node = $3";
        let ((), _) = transact!(self, |change| {
            if change.run(sql!(delete, snapshot, changes, self.node())).await? {
                change.settle_volume(snapshot).await?;
            }
        })?;
        Ok(())
    }

    /// Asks for a snapshot's root to be written again or, if there is no such snapshot, removed.
    pub async fn mark_unstored(&self, snapshot: Uuid) -> Result<()> {
        transact!(self, |change| change.touch(snapshot).await?).map(drop)
    }

    pub async fn is_stored(&self, snapshot: Uuid) -> Result<bool> {
        Ok(!self.finds(sql!("SELECT 1 FROM unstored WHERE snapshot_id = $1", snapshot)).await?)
    }

    /// Whether any blob is in the store.
    pub async fn has_stored_blobs(&self) -> Result<bool> {
        self.finds(sql!(r#"SELECT 1 FROM locations WHERE location LIKE '%"kind":"stored"%' LIMIT 1"#)).await
    }

    /// How many snapshots this node has yet to store.
    pub async fn unstored_count(&self) -> Result<usize> {
        self.count(sql!(
            "SELECT COUNT(*) FROM unstored JOIN snapshots ON id = snapshot_id WHERE node = $1",
            self.node()
        ))
        .await
    }

    pub async fn entry(&self, snapshot: &Snapshot) -> Result<Entry> {
        let conversions =
            "SELECT c.* FROM conversions c JOIN snapshot_blobs b ON b.blob_id = c.blob_id WHERE snapshot_id = $1";
        let conversions =
            self.all(sql!(conversions, snapshot.id), |row| Ok((first(row)?, parsed(row, "blob_id")?))).await?;
        let paused = sql!("SELECT * FROM sandboxes WHERE snapshot_id = $1 AND state = 'paused'", snapshot.id);
        let tags = self.tags(snapshot.id).await?;
        Ok(Entry {
            manifest: to_json(&snapshot.manifest)?,
            locations: self.locations(&snapshot.manifest.blobs().collect::<Vec<_>>()).await?,
            conversions: conversions.into_iter().collect(),
            build: self.build(Reference::Build(snapshot.id)).await?.map(|build| StoredBuild {
                template: build.template,
                tags,
                sandbox_id: build.sandbox_id,
                created_at: build.created_at,
            }),
            paused: self.all(paused, Sandbox::read).await?,
        })
    }

    pub async fn full_entry(&self, snapshot: &Snapshot) -> Result<FullEntry> {
        // This comes first, so that a snapshot which is deleted meanwhile is never described without its team.
        let team = self.one(sql!("SELECT team FROM snapshots WHERE id = $1", snapshot.id), first).await?;
        let team = team.unwrap_or_default();
        let entry = self.entry(snapshot).await?;
        let template = entry.build.as_ref().and_then(|build| build.template.as_ref());
        let (labels, is_public) = match template {
            Some((id, _)) => {
                (self.labels(&[id]).await?.remove(id).unwrap_or_default(), !self.published(&[id]).await?.is_empty())
            }
            None => (Labels::new(), false),
        };
        let checkpoint_member = self.stored_member(snapshot.id).await?;
        let volume = self.stored_volume(snapshot.id).await?;
        Ok(FullEntry { entry, labels, checkpoint_member, team, is_public, volume })
    }

    /// Adds a snapshot from the store, unless it is known or was deleted here. A tag or a sandbox that two entries claim
    /// goes to the newer. Returns whether it was added; the caller then has its blobs pinned.
    pub async fn import(&self, snapshot: &Snapshot, entry: &Entry) -> Result<bool> {
        let entry = FullEntry {
            entry: entry.clone(),
            labels: Labels::new(),
            checkpoint_member: None,
            team: Team::default(),
            is_public: false,
            volume: None,
        };
        self.import_full(snapshot, &entry).await
    }

    /// Like [`Self::import`], with its team, its labels and its place in a checkpoint.
    pub async fn import_full(&self, snapshot: &Snapshot, entry: &FullEntry) -> Result<bool> {
        Ok(transact!(self, |change| change.import(snapshot, entry).await?)?.0)
    }
}

/// The schedule of the store's collection, which all nodes share. Times are in seconds since 1970.
impl Catalog {
    /// Sets the next collection for `delay` from now, unless one is set for some time within `longest`. A later one
    /// can only come from a clock that was wrong.
    pub async fn plan_collection(&self, delay: Duration, longest: Duration) -> Result<()> {
        let upsert = "INSERT INTO facts VALUES ('collection_due', $1)
            ON CONFLICT (name) DO UPDATE SET value = $1 WHERE CAST(facts.value AS BIGINT) > $2";
        let (due, latest) = (seconds_in(delay).to_string(), seconds_in(longest));
        self.change(|| sql!(upsert, &due, latest)).await.map(drop)
    }

    /// True for one caller once a collection is due. The next is then due after `hold`.
    pub async fn claim_collection(&self, hold: Duration) -> Result<bool> {
        let Some(due) = self.fact("collection_due").await? else { return Ok(false) };
        if due.parse().is_ok_and(|due: i64| due > Timestamp::now().as_second()) {
            return Ok(false);
        }
        let update = "UPDATE facts SET value = $1 WHERE name = 'collection_due' AND value = $2";
        let next = seconds_in(hold).to_string();
        self.change(|| sql!(update, &next, &due)).await
    }

    /// Sets the next collection for `delay` from now.
    pub async fn postpone_collection(&self, delay: Duration) -> Result<()> {
        self.set_fact("collection_due", &seconds_in(delay).to_string()).await
    }

    /// Notes that a collection has just succeeded.
    pub async fn note_collected(&self) -> Result<()> {
        self.set_fact("collected_at", &Timestamp::now().as_second().to_string()).await
    }

    /// When a collection last succeeded, on any node.
    pub async fn collected_at(&self) -> Result<Option<Timestamp>> {
        Ok(self.fact("collected_at").await?.and_then(|seconds| Timestamp::from_second(seconds.parse().ok()?).ok()))
    }

    /// The value under this name, if any process has set one.
    pub async fn fact(&self, name: &str) -> Result<Option<String>> {
        self.one(sql!("SELECT value FROM facts WHERE name = $1", name), first).await
    }

    async fn set_fact(&self, name: &str, value: &str) -> Result<()> {
        let upsert = "INSERT INTO facts VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2";
        self.change(|| sql!(upsert, name, value)).await.map(drop)
    }
}

fn seconds_in(delay: Duration) -> i64 {
    Timestamp::now().as_second().saturating_add_unsigned(delay.as_secs())
}

impl Change<'_> {
    async fn import(&mut self, snapshot: &Snapshot, full: &FullEntry) -> Result<bool> {
        let entry = &full.entry;
        let known = "SELECT 1 FROM snapshots WHERE id = $1 UNION SELECT 1 FROM unstored WHERE snapshot_id = $1";
        if self.finds(sql!(known, snapshot.id)).await? {
            return Ok(false);
        }
        if !full.team.is_default() {
            self.run(insert_team(&full.team, &Quota::default())?).await?;
            self.run(bar_first_release()).await?;
        }
        self.put_snapshot(snapshot, &full.team).await?;
        self.run(count_from_now()).await?;
        self.put_locations(&entry.locations).await?;
        for (input, blob) in &entry.conversions {
            self.run(sql!("INSERT INTO conversions VALUES ($1, $2) ON CONFLICT DO NOTHING", input, *blob)).await?;
        }
        if let Some(member) = &full.checkpoint_member {
            self.import_member(snapshot, member).await?;
        } else if let Some(build) = &entry.build {
            self.import_build(snapshot, build, full).await?;
        } else if let Some(volume) = &full.volume {
            self.run(bar_first_release()).await?;
            self.import_volume(volume, snapshot.id).await?;
        }
        for sandbox in &entry.paused {
            let present = self.one(sql!("SELECT * FROM sandboxes WHERE id = $1", &sandbox.id), Sandbox::read).await?;
            if present.is_none_or(|present| present.is_paused() && present.end_at < sandbox.end_at) {
                let take =
                    "UPDATE sandboxes SET node = $2, generation = generation + 1 WHERE id = $1 RETURNING generation";
                let generation = self.one(sql!(take, &sandbox.id, self.node), |row| Ok(row.try_get(0)?)).await?;
                let (node, generation) = (Some(self.node.to_owned()), generation.unwrap_or_default());
                self.put_sandbox(&Sandbox { node, generation, ..sandbox.clone() }).await?;
            }
        }
        // Its root says all this already. If nothing refers to it, removing it has that root removed too.
        self.run(sql!("DELETE FROM unstored WHERE snapshot_id = $1", snapshot.id)).await?;
        self.collect(snapshot.id).await?;
        Ok(true)
    }

    async fn import_build(&mut self, snapshot: &Snapshot, build: &StoredBuild, full: &FullEntry) -> Result<()> {
        let FullEntry { labels, team, is_public, .. } = full;
        let template_id = match &build.template {
            Some((id, name)) => Some(self.put_template(id, team, name, build.created_at).await?),
            None if build.sandbox_id.is_some() => None,
            // A cached step is not worth keeping without its input.
            None => return Ok(()),
        };
        self.put_build(snapshot, team, template_id.as_deref(), build.sandbox_id.as_deref(), build.created_at).await?;
        let Some(template_id) = template_id else { return Ok(()) };
        // A template that was there before stays private, since its other builds were never published.
        if *is_public && build.template.as_ref().is_some_and(|(id, _)| *id == template_id) {
            self.run(sql!("UPDATE templates SET is_public = 1 WHERE id = $1", &template_id)).await?;
        }
        for (name, value) in labels {
            self.put_label(&template_id, name, value).await?;
        }
        let newer = "SELECT 1 FROM tags t JOIN builds b ON b.snapshot_id = t.snapshot_id
            WHERE t.template_id = $1 AND tag = $2 AND created_at >= $3";
        for tag in &build.tags {
            if !self.finds(sql!(newer, &template_id, tag, build.created_at)).await? {
                self.set_tag(&template_id, tag, snapshot.id).await?;
            }
        }
        Ok(())
    }
}
