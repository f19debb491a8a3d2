//! Starting template builds, and following them.

use std::{collections::BTreeMap, time::Duration};

use aenv_api::{
    build::{
        BuildCreated, BuildPlan, BuildSummary, LogEntry, NewBuild, Progress, ProgressQuery, RegistryLogin, Status,
        Upload,
    },
    image::{ConfigRequest, WithEntrypoint},
    template::{NewTemplate, Pull},
};
use reqwest::header::CONTENT_LENGTH;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::{
    Client, Error, Result,
    dockerfile::{Files, Prepared, Recipe},
    endpoint::{decode, send},
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a server may be away, as for a restart, before a follower gives up.
const PATIENCE: Duration = Duration::from_secs(60);

impl Client {
    /// Announces a build, sends the files that the server lacks, and starts it. `sending` gets each upload's size.
    pub async fn build(&self, request: &NewBuild, recipe: &Recipe, sending: impl FnMut(u64)) -> Result<BuildCreated> {
        self.submit(request, &recipe.plan, &recipe.files, sending).await
    }

    /// Like [`Self::build`], for what [`Self::prepare_build`] has made.
    pub async fn start_build(
        &self,
        request: &NewBuild,
        prepared: &Prepared,
        sending: impl FnMut(u64),
    ) -> Result<BuildCreated> {
        self.submit(request, &prepared.plan, &prepared.files, sending).await
    }

    /// Starts a pull as a build with no steps, which [`Self::follow_build`] can show later. The template needs a name.
    pub async fn start_pull(&self, request: WithEntrypoint<Pull>) -> Result<BuildCreated> {
        let Pull { image, template, credentials } = request.request;
        let NewTemplate { name, cpu_count, memory_mb, start_cmd, ready_cmd, probe } = template;
        let mut base = ConfigRequest::default();
        base.image = Some(image);
        base.credentials = credentials;

        let mut plan = BuildPlan::default();
        plan.docker = true;
        plan.image_config = Some(self.image_config(&base).await?);
        plan.last.from_image = base.image;
        plan.last.from_image_registry = base.credentials.map(RegistryLogin::Registry);
        plan.start_cmd = start_cmd;
        plan.ready_cmd = ready_cmd;
        plan.probe = probe;
        plan.run_entrypoint = request.run_entrypoint;
        let build = NewBuild { name, cpu_count, memory_mb, ..NewBuild::default() };
        self.submit(&build, &plan, &BTreeMap::new(), drop).await
    }

    /// Makes a build fail, unless it has ended.
    pub async fn cancel_build(&self, template: &str, build: &str) -> Result<()> {
        self.delete(&["templates", template, "builds", build, "builder"]).await
    }

    /// Sends files that belong to no template's build, unless the server has them. `sending` gets the upload's size.
    pub async fn send_files(&self, files: &Files, mut sending: impl FnMut(u64)) -> Result<()> {
        self.offer(&["uploads", files.hash()], files, &mut sending).await
    }

    async fn submit(
        &self,
        request: &NewBuild,
        plan: &impl Serialize,
        uploads: &BTreeMap<String, Files>,
        mut sending: impl FnMut(u64),
    ) -> Result<BuildCreated> {
        let build: BuildCreated = decode(self.post(&["v3", "templates"], request).await?).await?;
        for (hash, files) in uploads {
            self.offer(&["templates", &build.template_id, "files", hash], files, &mut sending).await?;
        }
        let path = ["v2", "templates", &build.template_id, "builds", &build.build_id.to_string()];
        self.post(&path, plan).await?;
        Ok(build)
    }

    /// Asks at `path` whether the server has the files, and sends them if not.
    async fn offer(&self, path: &[&str], files: &Files, sending: &mut impl FnMut(u64)) -> Result<()> {
        let upload: Upload = decode(send(self.read(path)?).await?).await?;
        if upload.present { Ok(()) } else { self.upload(&upload.url, files, sending).await }
    }

    async fn upload(&self, url: &str, files: &Files, sending: &mut impl FnMut(u64)) -> Result<()> {
        let files = files.clone();
        let archive = tokio::task::spawn_blocking(move || files.pack()).await.map_err(std::io::Error::from)??;
        let size = archive.metadata()?.len();
        sending(size);
        send(self.endpoint.put_signed(url).header(CONTENT_LENGTH, size).body(tokio::fs::File::from_std(archive)))
            .await?;
        Ok(())
    }

    /// The newest build of a template, which is named by its ID or name. With `name:tag`, the newest that has that tag.
    pub async fn latest_build(&self, template: &str) -> Result<BuildSummary> {
        let (name, tag) = template.split_once(':').unwrap_or((template, ""));
        let request = self.read(&["templates", name, "builds"])?.query(&[("limit", "1"), ("tags", tag)]);
        let builds: Vec<BuildSummary> = decode(send(request).await?).await?;
        builds.into_iter().next().ok_or_else(|| Error::Argument(format!("{template} has no builds")))
    }

    /// Hands every line of a build's log to `log` as it comes, and returns the final state.
    pub async fn follow_build(&self, template: &str, build: &str, mut log: impl FnMut(&LogEntry)) -> Result<Progress> {
        let (mut query, mut last_reply) = (ProgressQuery::default(), None::<Instant>);
        loop {
            let request = self.read(&["templates", template, "builds", build, "status"])?.query(&query);
            match async { decode::<Progress>(send(request).await?).await }.await {
                Ok(progress) => {
                    last_reply = Some(Instant::now());
                    progress.log_entries.iter().for_each(&mut log);
                    query.logs_offset += progress.log_entries.len() as u32;
                    if !progress.log_entries.is_empty() {
                        continue;
                    }
                    if matches!(progress.status, Status::Ready | Status::Error) {
                        return Ok(progress);
                    }
                }
                Err(error) if error.is_transient() && last_reply.is_some_and(|time| time.elapsed() < PATIENCE) => {}
                Err(error) => return Err(error),
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
