//! Builds that clients have asked for, from their announcement until they expire, and their logs.

use aenv_api::build::{BuildSummary, LogEntry, Reason, Status};
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};
use uuid::Uuid;

use crate::{
    Build, Catalog, Cursor, Page, Reference, Released, Result, Snapshot,
    builds::{delete_builds, delete_jobs, delete_untagged, insert_build, insert_template},
    query::{Query, convert, damaged, parsed, time},
    tags::set_tag,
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
        let mut transaction = self.writer.begin().await?;
        let template_id = insert_template(&mut transaction, name, now).await?;
        let insert = sqlx::query("INSERT INTO jobs VALUES ($1, $2, 'waiting', $3, $4, $5, NULL, NULL, $6, $6, $6)");
        let insert = insert.bind(id.to_string()).bind(&template_id).bind(tags.join(" ")).bind(i64::from(cpus));
        insert.bind(i64::from(memory_mib)).bind(now.as_microsecond()).execute(&mut *transaction).await?;
        transaction.commit().await?;
        let status = Status::Waiting;
        Ok(Job { id, template_id, status, tags, cpus, memory_mib, reason: None, created_at: now, updated_at: now })
    }

    /// The job of any build that has a template.
    pub async fn job(&self, id: Uuid) -> Result<Option<Job>> {
        let query = sqlx::query("SELECT * FROM jobs WHERE id = $1").bind(id.to_string());
        match query.fetch_optional(&self.readers).await? {
            Some(row) => Job::read(&row).map(Some),
            None => Ok(self.build(Reference::Build(id)).await?.and_then(Job::of)),
        }
    }

    /// All of a template's builds, newest first. A ready one has the tags that point at it now.
    pub async fn history(&self, template_id: &str) -> Result<Vec<Job>> {
        let mut query = Query::default();
        query.push("SELECT * FROM jobs WHERE template_id = ?", [template_id.into()]);
        let mut jobs = query.fetch(&self.readers, Job::read).await?;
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

    /// How many jobs are running or queued.
    pub async fn started_jobs(&self) -> Result<usize> {
        let count = sqlx::query("SELECT COUNT(*) FROM jobs WHERE status = 'building'").fetch_one(&self.readers).await?;
        convert(count.try_get(0)?)
    }

    /// Says whether the job was waiting.
    pub async fn start_job(&self, id: Uuid) -> Result<bool> {
        let update = sqlx::query(
            "UPDATE jobs SET status = 'building', updated_at = $2, wanted_at = $2 WHERE id = $1 AND status = 'waiting'",
        );
        let update = update.bind(id.to_string()).bind(Timestamp::now().as_microsecond());
        Ok(update.execute(&self.writer).await?.rows_affected() == 1)
    }

    /// Makes the job with the snapshot's ID ready, unless it has been deleted. It takes each of its tags, except from a
    /// job that was asked for later.
    pub async fn finish_job(&self, snapshot: &Snapshot) -> Result<Option<Released>> {
        let (id, now) = (snapshot.id.to_string(), Timestamp::now());
        let mut transaction = self.writer.begin().await?;
        let update = sqlx::query(
            "UPDATE jobs SET status = 'ready', updated_at = $2, wanted_at = $2 WHERE id = $1 AND status = 'building'
             RETURNING *",
        );
        let row = update.bind(&id).bind(now.as_microsecond()).fetch_optional(&mut *transaction).await?;
        let Some(job) = row.as_ref().map(Job::read).transpose()? else { return Ok(None) };
        insert_build(&mut transaction, snapshot, Some(&job.template_id), None, now).await?;
        for tag in &job.tags {
            let newer = sqlx::query(
                "SELECT 1 FROM tags JOIN jobs ON jobs.id = tags.snapshot_id
                 WHERE tags.template_id = $1 AND tag = $2 AND created_at > $3",
            );
            let newer = newer.bind(&job.template_id).bind(tag).bind(job.created_at.as_microsecond());
            if newer.fetch_optional(&mut *transaction).await?.is_none() {
                set_tag(&mut transaction, &job.template_id, tag, &id).await?;
            }
        }
        let released = delete_untagged(&mut transaction, &job.template_id).await?;
        transaction.commit().await?;
        Ok(Some(released))
    }

    /// Fails one job that has started or, without an ID, all of them.
    pub async fn fail_jobs(&self, id: Option<Uuid>, reason: &Reason) -> Result<()> {
        let update = sqlx::query(
            "UPDATE jobs SET status = 'error', failure = $2, failed_step = $3, updated_at = $4, wanted_at = $4
             WHERE status = 'building' AND id = COALESCE($1, id)",
        );
        let update = update.bind(id.map(|id| id.to_string())).bind(reason.message.replace('\0', ""));
        update.bind(reason.step.as_deref()).bind(Timestamp::now().as_microsecond()).execute(&self.writer).await?;
        Ok(())
    }

    /// Fails the jobs that were announced before `before` and never started.
    pub async fn fail_waiting_jobs(&self, before: Timestamp, message: &str) -> Result<()> {
        let update = sqlx::query(
            "UPDATE jobs SET status = 'error', failure = $2, updated_at = $3, wanted_at = $3
             WHERE status = 'waiting' AND created_at < $1",
        );
        let update = update.bind(before.as_microsecond()).bind(message).bind(Timestamp::now().as_microsecond());
        update.execute(&self.writer).await?;
        Ok(())
    }

    /// Deletes the finished jobs that have had no tag since `before`, with what they built.
    pub async fn expire_jobs(&self, before: Timestamp) -> Result<Released> {
        // Most jobs have tags, so they are passed over on a reader, where that holds nobody up.
        let expired = sqlx::query(
            "SELECT id FROM jobs WHERE wanted_at < $1 AND status IN ('ready', 'error')
             AND NOT EXISTS (SELECT 1 FROM tags WHERE snapshot_id = jobs.id) LIMIT 1000",
        );
        let expired = expired.bind(before.as_microsecond()).fetch_all(&self.readers).await?;
        let (mut transaction, mut released) = (self.writer.begin().await?, Released::default());
        for row in expired {
            let id: String = row.try_get(0)?;
            let tagged = sqlx::query("SELECT 1 FROM tags WHERE snapshot_id = $1").bind(&id);
            if tagged.fetch_optional(&mut *transaction).await?.is_none() {
                delete_builds(&mut transaction, &mut released, "snapshot_id = $1", &id).await?;
                delete_jobs(&mut transaction, &mut released, "id = $1", &id).await?;
            }
        }
        transaction.commit().await?;
        Ok(released)
    }

    /// Adds to a job's log, which so far has `length` entries. A job that is gone gets none.
    pub async fn append_log(&self, id: Uuid, length: usize, entries: &[LogEntry]) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        for (entry, position) in entries.iter().zip(length as i64..) {
            let insert = sqlx::query("INSERT INTO job_logs SELECT id, $2, $3 FROM jobs WHERE id = $1");
            let insert =
                insert.bind(id.to_string()).bind(position).bind(serde_json::to_string(entry).map_err(damaged)?);
            insert.execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn log(&self, id: Uuid, offset: u32, limit: u32) -> Result<Vec<LogEntry>> {
        let mut query = Query::default();
        query.push(
            "SELECT entry FROM job_logs WHERE job_id = ? AND position >= ? ORDER BY position LIMIT ?",
            [id.to_string().as_str().into(), i64::from(offset).into(), i64::from(limit).into()],
        );
        query.fetch(&self.readers, |row| serde_json::from_str(&row.try_get::<String, _>(0)?).map_err(damaged)).await
    }
}
