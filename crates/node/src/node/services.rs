//! What clients can learn of a sandbox's services and do with them, and the log that has their output and its record.

use std::time::Duration;

use aenv_api::{activity::Activity, observation::LogEntry, service::ServiceInfo};
use aenv_catalog::State;

use super::parts::Node;
use crate::{
    error::{Error, ErrorKind, Result},
    machine::services,
    sandbox::{Answer, Entrance, Request, log},
};

/// The rest of the log is wanted most when the guest is stuck, so it does not wait long for the services' part.
const LOG_PATIENCE: Duration = Duration::from_secs(30);
/// Likewise for a change of state to end, before the record is read.
const CHANGE_PATIENCE: Duration = Duration::from_secs(10);

impl Node {
    /// Its Compose project's services, or its entrypoint. The sandbox must be running.
    pub async fn services(&self, id: &str) -> Result<Vec<ServiceInfo>> {
        let Entrance { link, record, has_services, .. } = self.entrance_for_services(id).await?;
        if has_services { services::list(&link, &record.access_token).await } else { Ok(Vec::new()) }
    }

    pub async fn service(&self, id: &str, name: &str) -> Result<ServiceInfo> {
        let all = self.services(id).await?;
        all.iter().find(|service| service.name == name).cloned().ok_or_else(|| {
            let names = Vec::from_iter(all.iter().map(|service| service.name.as_str())).join(", ");
            let message = format!("sandbox {id} has no service {name:?}; it has [{names}]");
            Error::new(ErrorKind::NotFound, message).with_code("service_not_found")
        })
    }

    /// Returns once the service has ended. Its files stay.
    pub async fn stop_service(&self, id: &str, name: &str) -> Result<ServiceInfo> {
        self.service(id, name).await?;
        let Entrance { link, record, .. } = self.entrance_for_services(id).await?;
        services::stop(&link, &record.access_token, name).await?;
        self.service(id, name).await
    }

    pub(super) async fn runs_entrypoint(&self, id: &str) -> Result<bool> {
        let record = self.catalog().sandbox(id).await?;
        let Some(snapshot) = record.and_then(|record| record.state.snapshot()) else { return Ok(false) };
        let workload = self.catalog().snapshot(snapshot).await?.and_then(|it| it.manifest.extension().workload);
        Ok(workload.is_some_and(|workload| workload.services.iter().all(|service| service.container.is_none())))
    }

    async fn entrance_for_services(&self, id: &str) -> Result<Entrance> {
        let paused = || Error::conflict(format!("sandbox {id} is paused; resume it to reach its services"));
        self.entrance_if_running(id).await?.ok_or_else(paused)
    }

    /// What a sandbox has run, been refused and used. It can be read for as long as the cause of the sandbox's end.
    pub async fn activity(&self, id: &str) -> Result<Activity> {
        if let Some(entrance) = self.0.sandboxes.entrance(id) {
            return entrance.reader.activity().await;
        }
        let record = self.catalog().sandbox(id).await?.ok_or_else(|| Error::no_sandbox(id, None))?;
        // A guest that is being adopted or paused knows more than the catalog does.
        if matches!(record.state, State::Running { .. })
            && let Ok(Ok(Some(entrance))) = tokio::time::timeout(CHANGE_PATIENCE, self.entrance_if_running(id)).await
        {
            return entrance.reader.activity().await;
        }
        Ok(self.catalog().activity(id, Vec::new()).await?)
    }

    /// The log, oldest first, which can be read for as long as the cause of the sandbox's end. The services' part is in
    /// the guest, so only a running sandbox's log has it.
    pub async fn log(&self, id: &str) -> Result<Vec<LogEntry>> {
        let mut record = self.catalog().sandbox(id).await?.ok_or_else(|| Error::no_sandbox(id, None))?;
        let activity = self.activity(id).await?;
        if !matches!(record.state, State::Running { .. }) {
            return Ok(log::entries(&record, &activity, "", Vec::new()));
        }
        let console = self.ask(id, Request::Console).await.map(Answer::into_console).unwrap_or_default();
        let mut lines = Vec::new();
        if let Some(entrance) = self.0.sandboxes.entrance(id).filter(|entrance| entrance.has_services) {
            match tokio::time::timeout(LOG_PATIENCE, services::log(&entrance.link, &record.access_token)).await {
                Ok(Ok(read)) => lines = read,
                _ => log::warn(&mut record, "the output of its services cannot be read now; try again"),
            }
        }
        Ok(log::entries(&record, &activity, &console, lines))
    }
}
