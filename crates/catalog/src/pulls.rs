//! The queue of images that clients have asked for by the list. Every node takes its work from here, so a pull needs no
//! client, and outlasts any server.

use std::time::Duration;

use aenv_api::{
    dataset::{ListPull, PullStatus, PulledImage},
    team::Team,
};
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};

use crate::{
    Catalog, Result,
    change::Change,
    query::{convert, first, from_json, parsed, to_json},
    teams::qualified,
};

/// One line of a list.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct QueuedImage {
    pub image: String,
    /// Its template's.
    pub name: String,
    pub registry: String,
}

impl QueuedImage {
    pub fn new(image: String, name: String, registry: String) -> Self {
        Self { image, name, registry }
    }
}

/// An image that this node is to pull.
#[non_exhaustive]
pub struct Turn {
    pull_id: String,
    position: i64,
    pub team: Team,
    pub image: QueuedImage,
    /// This one included.
    pub attempts: u32,
    /// The request, less its images.
    pub settings: ListPull,
}

#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    Ready,
    Failed(String),
    /// Any node is to try it again after this time.
    Later(Duration),
    /// Its registry is to be left alone for this time. The attempt does not count.
    Limited(Duration),
}

const IS_MINE: &str = "pull_id = $1 AND position = $2 AND status = 'running' AND node = $3";

impl Catalog {
    /// Queues a list, or joins or repeats the pull that has this ID. False means that its `digest` is another.
    pub async fn put_pull(&self, id: &str, digest: &str, settings: &ListPull, images: &[QueuedImage]) -> Result<bool> {
        let id = &self.qualified(id);
        let add_registry = "INSERT INTO pull_registries VALUES ($1, 0) ON CONFLICT DO NOTHING";
        let registries = std::collections::BTreeSet::from_iter(images.iter().map(|image| &image.registry));
        let (is_same, _) = transact!(self, |change| {
            let known: Option<String> = change.one(sql!("SELECT digest FROM pulls WHERE id = $1", id), first).await?;
            let is_same = known.as_ref().is_none_or(|known| known == digest);
            if is_same {
                match known {
                    None => change.queue(id, &self.team(), digest, &to_json(settings)?, images).await?,
                    Some(_) => change.repeat(id, settings).await?,
                }
                for registry in &registries {
                    change.run(sql!(add_registry, *registry)).await?;
                }
            }
            is_same
        })?;
        Ok(is_same)
    }

    pub async fn pull_status(&self, id: &str) -> Result<Option<PullStatus>> {
        let id = &self.qualified(id);
        let Some(mut status) = self.one(sql!("SELECT * FROM pulls WHERE id = $1", id), counts).await? else {
            return Ok(None);
        };
        if !status.has_ended() {
            let limited = "SELECT registry FROM pull_registries r WHERE not_before > $1
                AND EXISTS (SELECT 1 FROM pull_images i WHERE i.pull_id = $2 AND i.registry = r.registry) ORDER BY registry";
            status.limited_by = self.all(sql!(limited, Timestamp::now(), id), first).await?;
            return Ok(Some(status));
        }
        let images = self.all(sql!("SELECT * FROM pull_images WHERE pull_id = $1 ORDER BY position", id), |row| {
            let mut image = PulledImage::default();
            image.image = row.try_get("image")?;
            image.name = row.try_get("name")?;
            image.error = row.try_get("error")?;
            Ok(image)
        });
        status.images = images.await?;
        Ok(Some(status))
    }

    /// The images that are being pulled are finished, and the templates stay. Says whether there was such a pull.
    pub async fn delete_pull(&self, id: &str) -> Result<bool> {
        self.change(|| sql!("DELETE FROM pulls WHERE id = $1", &self.qualified(id))).await
    }

    /// Forgets the pulls that no client has asked for since `before`.
    pub async fn expire_pulls(&self, before: Timestamp) -> Result<()> {
        for id in self.all::<String>(sql!("SELECT id FROM pulls WHERE asked_at < $1", before), first).await? {
            self.change(|| sql!("DELETE FROM pulls WHERE id = $1", &id)).await?;
        }
        Ok(())
    }

    /// The registries that images wait for, or are being pulled from.
    pub async fn pull_registries(&self) -> Result<Vec<String>> {
        self.all(sql!("SELECT registry FROM pull_registries"), first).await
    }

    /// Takes the next image of a registry, unless `limit` are being pulled from it, or this node has its share of those.
    pub async fn take_turn(&self, registry: &str, limit: u32) -> Result<Option<Turn>> {
        let nodes = self.count(sql!("SELECT COUNT(*) FROM nodes WHERE state = 'live' AND is_cordoned = 0")).await?;
        let share = (limit as usize).div_ceil(nodes.max(1));
        Ok(transact!(self, |change| change.take_turn(registry, limit as usize, share).await?)?.0)
    }

    /// Does nothing if the image has been taken from this node, or its pull was deleted.
    pub async fn end_turn(&self, turn: &Turn, outcome: &Outcome) -> Result<()> {
        transact!(self, |change| change.end_turn(turn, outcome).await?).map(drop)
    }

    /// Puts back the images that this node was pulling when it last stopped.
    pub async fn give_back_turns(&self) -> Result<()> {
        let update = "UPDATE pull_images SET status = 'waiting' WHERE status = 'running' AND node = $1";
        self.change(|| sql!(update, self.node())).await.map(drop)
    }
}

fn counts(row: &AnyRow) -> Result<PullStatus> {
    let mut status = PullStatus::default();
    status.total = convert(row.try_get("total")?)?;
    status.ready = convert(row.try_get("ready")?)?;
    status.failed = convert(row.try_get("failed")?)?;
    Ok(status)
}

impl Change<'_> {
    async fn queue(
        &mut self,
        id: &str,
        team: &Team,
        digest: &str,
        settings: &str,
        images: &[QueuedImage],
    ) -> Result<()> {
        let now = Timestamp::now();
        let insert = "INSERT INTO pulls VALUES ($1, $2, $3, $4, 0, 0, $5, $6)";
        self.run(sql!(insert, id, digest, settings, images.len() as i64, now, team)).await?;
        let mut insert = sql!("INSERT INTO pull_images VALUES", id, now);
        for (QueuedImage { image, name, registry }, position) in images.iter().zip(0_i64..) {
            insert.push(if position == 0 { "" } else { "," }, []);
            let template = &qualified(team, name.split(':').next().unwrap_or_default());
            let values = [position.into(), image.into(), name.into(), template.into(), registry.into()];
            insert.push("($1, ?, ?, ?, ?, ?, 'waiting', NULL, 0, $2, NULL)", values);
        }
        self.run(insert).await.map(drop)
    }

    async fn repeat(&mut self, id: &str, settings: &ListPull) -> Result<()> {
        let again = "UPDATE pull_images SET status = 'waiting', attempts = 0, not_before = $2, error = NULL
            WHERE pull_id = $1 AND (status = 'failed' OR status = 'ready' AND ($3 <> 0 OR NOT EXISTS
              (SELECT 1 FROM templates t WHERE t.name = pull_images.template)))";
        let recount = "UPDATE pulls SET settings = $2, asked_at = $3, failed = 0,
            ready = (SELECT COUNT(*) FROM pull_images WHERE pull_id = $1 AND status = 'ready') WHERE id = $1 RETURNING *";
        let now = Timestamp::now();
        self.run(sql!(again, id, now, settings.refresh)).await?;
        let counted = self.one(sql!(recount, id, &to_json(settings)?, now), counts).await?;
        self.forget_logins_if_ended(id, counted, settings).await
    }

    async fn forget_logins_if_ended(
        &mut self,
        id: &str,
        status: Option<PullStatus>,
        settings: &ListPull,
    ) -> Result<()> {
        if status.is_some_and(|status| status.has_ended()) {
            let mut settings = settings.clone();
            settings.credentials.clear();
            self.run(sql!("UPDATE pulls SET settings = $2 WHERE id = $1", id, &to_json(&settings)?)).await?;
        }
        Ok(())
    }

    async fn take_turn(&mut self, registry: &str, limit: usize, share: usize) -> Result<Option<Turn>> {
        let now = Timestamp::now();
        let orphans = "UPDATE pull_images SET status = 'waiting' WHERE status = 'running' AND registry = $1
            AND node <> $2 AND NOT EXISTS (SELECT 1 FROM nodes WHERE id = pull_images.node AND state <> 'gone')";
        self.run(sql!(orphans, registry, self.node)).await?;
        let running = sql!("SELECT node FROM pull_images WHERE status = 'running' AND registry = $1", registry);
        let running: Vec<String> = self.all(running, first).await?;
        let is_limited = sql!("SELECT 1 FROM pull_registries WHERE registry = $1 AND not_before > $2", registry, now);
        let mine = running.iter().filter(|node| *node == self.node).count();
        if running.len() >= limit || mine >= share || self.finds(is_limited).await? {
            return Ok(None);
        }

        let next = "SELECT i.*, p.settings, p.team FROM pull_images i JOIN pulls p ON p.id = i.pull_id
            WHERE status = 'waiting' AND registry = $1 ORDER BY not_before, position LIMIT 1";
        let next = self.one(sql!(next, registry), |row| {
            let turn = Turn {
                pull_id: row.try_get("pull_id")?,
                position: row.try_get("position")?,
                team: parsed(row, "team")?,
                image: QueuedImage::new(row.try_get("image")?, row.try_get("name")?, row.try_get("registry")?),
                attempts: convert::<u32>(row.try_get("attempts")?)? + 1,
                settings: from_json(row, "settings")?,
            };
            Ok((turn, row.try_get::<i64, _>("not_before")?))
        });
        match next.await? {
            Some((turn, not_before)) if not_before <= now.as_microsecond() => {
                let take = "UPDATE pull_images SET status = 'running', node = $3, attempts = $4
                    WHERE pull_id = $1 AND position = $2";
                self.run(sql!(take, &turn.pull_id, turn.position, self.node, turn.attempts)).await?;
                Ok(Some(turn))
            }
            None if running.is_empty() => {
                self.run(sql!("DELETE FROM pull_registries WHERE registry = $1", registry)).await?;
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    async fn end_turn(&mut self, turn: &Turn, outcome: &Outcome) -> Result<()> {
        let Turn { pull_id, position, image: QueuedImage { registry, .. }, .. } = turn;
        let now = Timestamp::now();
        let (status, error, wait, attempts) = match outcome {
            Outcome::Ready => ("ready", None, Duration::ZERO, turn.attempts),
            Outcome::Failed(error) => ("failed", Some(error), Duration::ZERO, turn.attempts),
            Outcome::Later(wait) => ("waiting", None, *wait, turn.attempts),
            // The limit is on the team's own login, so other teams' lists go on.
            Outcome::Limited(wait) if !turn.team.is_default() && turn.settings.credentials.contains_key(registry) => {
                let hold = "UPDATE pull_images SET not_before = $3 WHERE pull_id = $1 AND registry = $2";
                self.run(sql!(hold, pull_id, registry, now + *wait)).await?;
                ("waiting", None, *wait, turn.attempts - 1)
            }
            Outcome::Limited(wait) => {
                let hold = "UPDATE pull_registries SET not_before = $2 WHERE registry = $1";
                self.run(sql!(hold, registry, now + *wait)).await?;
                ("waiting", None, Duration::ZERO, turn.attempts - 1)
            }
        };
        let end =
            format!("UPDATE pull_images SET status = $4, error = $5, not_before = $6, attempts = $7 WHERE {IS_MINE}");
        let was_mine = self.run(sql!(end, pull_id, *position, self.node, status, error, now + wait, attempts)).await?;
        if !was_mine || status == "waiting" {
            return Ok(());
        }
        let count = "UPDATE pulls SET ready = ready + $2, failed = failed + $3 WHERE id = $1 RETURNING *";
        let counted = self.one(sql!(count, pull_id, error.is_none(), error.is_some()), counts).await?;
        self.forget_logins_if_ended(pull_id, counted, &turn.settings).await
    }
}
