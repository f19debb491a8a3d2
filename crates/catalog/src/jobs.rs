//! Builds that clients have asked for, from their announcement until they expire, and their logs.

use aenv_api::build::{BuildSummary, LogEntry, Reason, Status};
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};
use uuid::Uuid;

use crate::{
    Build, Catalog, Cursor, Page, Reference, Released, Result, Snapshot,
    query::{convert, damaged, first, from_json, parsed, time, to_json},
    teams::unqualified,
};

#[derive(Debug, Clone)]
pub struct Job {
    /// Also the ID of the snapshot that it makes.
    pub id: Uuid,
    pub template_id: String,
    pub status: Status,
    /// What it is tagged with when it becomes ready.
    pub tags: Vec<String>,
    pub cpus: u32,
    pub memory_mib: u32,
    pub reason: Option<Reason>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

impl Job {
    fn read(row: &AnyRow) -> Result<Self> {
        let step = row.try_get("failed_step")?;
        Ok(Self {
            id: parsed(row, "id")?,
            template_id: row.try_get("template_id")?,
            status: serde_json::from_value(row.try_get::<String, _>("status")?.into()).map_err(damaged)?,
            tags: row.try_get::<String, _>("tags")?.split(' ').map(str::to_owned).collect(),
            cpus: convert(row.try_get("cpus")?)?,
            memory_mib: convert(row.try_get("memory_mib")?)?,
            reason: row.try_get::<Option<String>, _>("failure")?.map(|message| Reason { message, step }),
            created_at: time(row, "created_at")?,
            updated_at: time(row, "updated_at")?,
        })
    }

    /// Stands in for the job that a pulled image or a sandbox's snapshot never had.
    fn of(build: Build) -> Option<Self> {
        Some(Self {
            id: build.snapshot.id,
            template_id: build.template?.0,
            status: Status::Ready,
            tags: Vec::new(),
            cpus: build.snapshot.manifest.cpus,
            memory_mib: build.snapshot.manifest.memory_mib,
            reason: None,
            created_at: build.created_at,
            updated_at: build.created_at,
        })
    }

    pub fn summary(self) -> BuildSummary {
        BuildSummary {
            build_id: self.id,
            status: self.status,
            created_at: self.created_at,
            updated_at: self.updated_at,
            finished_at: matches!(self.status, Status::Ready | Status::Error).then_some(self.updated_at),
            cpu_count: self.cpus,
            memory_mb: self.memory_mib,
            tags: self.tags,
        }
    }
}

impl Catalog {
    /// Adds a waiting job, and its template if that is new.
    pub async fn put_job(&self, name: &str, tags: Vec<String>, cpus: u32, memory_mib: u32) -> Result<Job> {
        let (id, now) = (aenv_api::id::uuid(), Timestamp::now());
        let (template_id, _) = transact!(self, |change| {
            let template_id = change.put_template(&aenv_api::id::short(), &self.team(), name, now).await?;
            let insert = "INSERT INTO jobs VALUES ($1, $2, 'waiting', $3, $4, $5, NULL, NULL, $6, $6, $6, NULL)";
            change.run(sql!(insert, id, &template_id, &tags.join(" "), cpus, memory_mib, now)).await?;
            template_id
        })?;
        let status = Status::Waiting;
        Ok(Job { id, template_id, status, tags, cpus, memory_mib, reason: None, created_at: now, updated_at: now })
    }

    /// The job of any build that has a template.
    pub async fn job(&self, id: Uuid) -> Result<Option<Job>> {
        let mut query = sql!("SELECT jobs.* FROM jobs JOIN templates t ON t.id = template_id WHERE jobs.id = $1", id);
        self.confine(&mut query, "AND t.team || '' = ?");
        match self.one(query, Job::read).await? {
            Some(job) => Ok(Some(job)),
            None => Ok(self.build(Reference::Build(id)).await?.and_then(Job::of)),
        }
    }

    /// All of a template's builds, newest first. A ready one has the tags that point at it now.
    pub async fn history(&self, template_id: &str) -> Result<Vec<Job>> {
        let mut jobs = self.all(sql!("SELECT * FROM jobs WHERE template_id = $1", template_id), Job::read).await?;
        jobs.extend(self.builds_without_jobs(template_id).await?.into_iter().filter_map(Job::of));
        let tags = self.template_tags(template_id).await?;
        for job in jobs.iter_mut().filter(|job| job.status == Status::Ready) {
            job.tags = tags.iter().filter(|tag| tag.build_id == job.id).map(|tag| tag.tag.clone()).collect();
        }
        jobs.sort_by_key(|job| std::cmp::Reverse((job.created_at, job.id)));
        Ok(jobs)
    }

    /// A page of those entries of the [history](Self::history) that are `wanted`.
    pub async fn history_page(
        &self,
        template_id: &str,
        wanted: impl Fn(&Job) -> bool,
        after: Option<Cursor>,
        limit: u32,
    ) -> Result<Page<Job>> {
        let position = |job: &Job| (job.created_at.as_microsecond(), job.id.to_string());
        let after = after.map(|Cursor(time, id)| (time, id));
        let mut jobs = self.history(template_id).await?;
        jobs.retain(|job| wanted(job) && after.as_ref().is_none_or(|after| position(job) < *after));
        Ok(Page::new(jobs, limit, |job| Cursor(position(job).0, position(job).1)))
    }

    /// The jobs that are running or queued on any node, each with its template's name.
    pub async fn building(&self) -> Result<Vec<(String, Job)>> {
        let mut query =
            sql!("SELECT name, jobs.* FROM jobs JOIN templates t ON t.id = template_id WHERE status = 'building'");
        self.confine(&mut query, "AND t.team || '' = ?");
        query.push("ORDER BY jobs.created_at LIMIT 1000", []);
        self.all(query, |row| Ok((unqualified(first(row)?), Job::read(row)?))).await
    }

    /// The jobs that have failed and are still kept, the latest first, each with its template's name.
    pub async fn failed_jobs(&self, limit: u32) -> Result<Vec<(String, Job)>> {
        let mut query =
            sql!("SELECT name, jobs.* FROM jobs JOIN templates t ON t.id = template_id WHERE status = 'error'");
        self.confine(&mut query, "AND t.team || '' = ?");
        query.push("ORDER BY jobs.updated_at DESC LIMIT ?", [limit.into()]);
        self.all(query, |row| Ok((unqualified(first(row)?), Job::read(row)?))).await
    }

    /// How many jobs are running or queued on this node.
    pub async fn started_jobs(&self) -> Result<usize> {
        let mut query = sql!("SELECT COUNT(*) FROM jobs WHERE status = 'building' AND node = $1", self.node());
        self.confine(&mut query, "AND EXISTS (SELECT 1 FROM templates t WHERE t.id = template_id AND t.team = ?)");
        self.count(query).await
    }

    /// Says whether the job was waiting.
    pub async fn start_job(&self, id: Uuid) -> Result<bool> {
        let update = "UPDATE jobs SET status = 'building', updated_at = $2, wanted_at = $2, node = $3
            WHERE id = $1 AND status = 'waiting'";
        self.change(|| sql!(update, id, Timestamp::now(), self.node())).await
    }

    /// Makes the job with the snapshot's ID ready, unless it has been deleted or has failed. It takes each of its tags,
    /// except from a job that was asked for later.
    pub async fn finish_job(&self, snapshot: &Snapshot) -> Result<Option<Released>> {
        let update = "UPDATE jobs SET status = 'ready', updated_at = $2, wanted_at = $2
            WHERE id = $1 AND status = 'building' RETURNING *";
        let newer = "SELECT 1 FROM tags JOIN jobs ON jobs.id = tags.snapshot_id
            WHERE tags.template_id = $1 AND tag = $2 AND created_at > $3";
        let (is_finished, released) = transact!(self, |change| {
            let job = change.one(sql!(update, snapshot.id, Timestamp::now()), Job::read).await?;
            if let Some(job) = &job {
                let team =
                    change.one(sql!("SELECT team FROM templates WHERE id = $1", &job.template_id), first).await?;
                change
                    .put_build(snapshot, &team.unwrap_or_default(), Some(&job.template_id), None, job.updated_at)
                    .await?;
                for tag in &job.tags {
                    if !change.finds(sql!(newer, &job.template_id, tag, job.created_at)).await? {
                        change.move_tag(&job.template_id, tag, job.id).await?;
                    }
                }
                change.delete_untagged(&job.template_id).await?;
            }
            job.is_some()
        })?;
        Ok(is_finished.then_some(released))
    }

    /// Fails one job that this node has started or, without an ID, all of them.
    pub async fn fail_jobs(&self, id: Option<Uuid>, Reason { message, step }: &Reason) -> Result<()> {
        let update = "UPDATE jobs SET status = 'error', failure = $2, failed_step = $3, updated_at = $4, wanted_at = $4
            WHERE status = 'building' AND node = $5 AND id = COALESCE($1, id)";
        self.change(|| sql!(update, id, message, step.as_ref(), Timestamp::now(), self.node())).await.map(drop)
    }

    /// Fails a job that waits or runs, on whichever node, and says whether it did.
    pub async fn cancel_job(&self, id: Uuid, message: &str) -> Result<bool> {
        let update = "UPDATE jobs SET status = 'error', failure = $2, updated_at = $3, wanted_at = $3
            WHERE id = $1 AND status IN ('waiting', 'building')";
        self.change(|| sql!(update, id, message, Timestamp::now())).await
    }

    /// Fails the jobs that were announced before `before` and never started.
    pub async fn fail_waiting_jobs(&self, before: Timestamp, message: &str) -> Result<()> {
        let update = "UPDATE jobs SET status = 'error', failure = $2, updated_at = $3, wanted_at = $3
            WHERE status = 'waiting' AND created_at < $1";
        self.change(|| sql!(update, before, message, Timestamp::now())).await.map(drop)
    }

    /// Deletes the finished jobs that have had no tag since `before`, with what they built.
    pub async fn expire_jobs(&self, before: Timestamp) -> Result<Released> {
        // Most jobs have tags, so they are passed over on a reader, where that holds nobody up.
        let expired = "SELECT id FROM jobs WHERE wanted_at < $1 AND status IN ('ready', 'error')
            AND NOT EXISTS (SELECT 1 FROM tags WHERE snapshot_id = jobs.id) LIMIT 1000";
        let expired: Vec<Uuid> = self.all(sql!(expired, before), first).await?;
        let ((), released) = transact!(self, |change| {
            for &id in &expired {
                if !change.finds(sql!("SELECT 1 FROM tags WHERE snapshot_id = $1", id)).await? {
                    change.delete_builds("snapshot_id = $1", id.into()).await?;
                    change.delete_jobs("id = $1", id.into()).await?;
                }
            }
        })?;
        Ok(released)
    }

    /// Adds to a job's log, which so far has `length` entries. A job that is gone gets none.
    pub async fn append_log(&self, id: Uuid, length: usize, entries: &[LogEntry]) -> Result<()> {
        // An earlier attempt may have been committed without a reply.
        let insert = "INSERT INTO job_logs SELECT id, $2, $3 FROM jobs WHERE id = $1 ON CONFLICT DO NOTHING";
        let appended = transact!(self, |change| {
            for (entry, position) in entries.iter().zip(length as i64..) {
                change.run(sql!(insert, id, position, &to_json(entry)?)).await?;
            }
        });
        appended.map(drop)
    }

    pub async fn log(&self, id: Uuid, offset: u32, limit: u32) -> Result<Vec<LogEntry>> {
        let query = "SELECT entry FROM job_logs WHERE job_id = $1 AND position >= $2 ORDER BY position LIMIT $3";
        self.all(sql!(query, id, offset, limit), |row| from_json(row, "entry")).await
    }
}
