//! The governor's requests to a sandbox. One that no longer runs has nothing to give.

use std::sync::Arc;

use aenv_api::observation::Ending;
use aenv_catalog::{Sandbox as Record, State};

use super::Sandbox;
use crate::{Phases, Result, run::Supply, snapshot::Pinned};

impl Sandbox {
    pub async fn set_balloon(&mut self, mib: u32) -> Result<()> {
        let Some(run) = &mut self.run else { return Ok(()) };
        Ok(run.set_balloon(mib).await?)
    }

    pub async fn set_parked(&mut self, parked: bool) -> Result<()> {
        let Some(run) = &mut self.run else { return Ok(()) };
        Ok(if parked { run.park().await } else { run.unpark().await }?)
    }

    pub async fn shrink(&mut self) -> Result<()> {
        let Some(run) = &mut self.run else { return Ok(()) };
        run.check_capture()?;
        let snapshot = match run.save_for_shrink().await {
            Ok(snapshot) => snapshot,
            Err(error) => {
                let error = self.carry_on(true, "shrink", error.into()).await;
                tracing::warn!("{error}");
                return Err(error);
            }
        };
        if let Err(error) = run.reload(snapshot.clone()).await {
            tracing::warn!("cannot shrink in place: {error:#}");
            return self.move_to_new_machine(snapshot).await;
        }
        self.open();
        let Some(run) = &mut self.run else { return Ok(()) };
        Ok(run.settle_after_shrink().await?)
    }

    /// Finishes a shrink whose machine is lost. The guest keeps everything but its connections. If it cannot start it is
    /// left paused, for a later resume.
    pub async fn move_to_new_machine(&mut self, snapshot: Arc<Pinned>) -> Result<()> {
        self.open_link.send_replace(None);
        self.run = None;
        let mut paused = Record { state: State::Paused { snapshot: snapshot.id }, ..self.record.clone() };
        paused.paused_with_memory = true;
        paused.note("it was paused, as its hypervisor was lost while it shrank");
        let saved = async {
            snapshot.sync(&self.services).await?;
            self.change(paused, Some(&snapshot)).await
        };
        if let Err(error) = saved.await {
            self.fail(Ending::Failed, format!("it could not be saved after a failed shrink: {error}")).await;
            return Err(error);
        }
        self.enter(self.record.clone(), snapshot, Supply::Blank, None, &Phases::start()).await.map(drop)
    }
}
