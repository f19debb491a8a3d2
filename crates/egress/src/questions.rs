//! The proxy's questions to the node about one sandbox.

use std::{io, net::SocketAddrV4, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::{
    protocol::{Answer, QUESTIONS, Question},
    wire::{self, Directory},
};

/// How long a connection or a request waits for a server that is restarting, or for its catalog.
const PATIENCE: Duration = Duration::from_secs(120);
const RETRY_AFTER: Duration = Duration::from_millis(200);
/// A guest can cause questions at will, and each may cost a query.
const MOST_AT_ONCE: usize = 4;
const REPORT_WITHIN: Duration = Duration::from_millis(500);
/// The reports of one sandbox that wait for a server, and how long each does.
const MOST_LATE_REPORTS: usize = 8;
const LATE_REPORT_PATIENCE: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Node {
    directory: Arc<Directory>,
    machine: String,
    turns: Arc<Semaphore>,
    late_reports: Arc<Semaphore>,
}

impl Node {
    pub fn new(directory: Arc<Directory>, machine: String) -> Self {
        let [turns, late_reports] = [MOST_AT_ONCE, MOST_LATE_REPORTS].map(Semaphore::new).map(Arc::new);
        Self { directory, machine, turns, late_reports }
    }

    /// Never returns [`Answer::Later`] or [`Answer::Failed`].
    pub async fn ask(&self, question: &Question) -> Result<Answer> {
        let deadline = Instant::now() + PATIENCE;
        let mut obstacle = "it does not answer".to_owned();
        while let Ok(answer) = timeout_at(deadline, self.ask_once(question)).await
            && Instant::now() < deadline
        {
            match answer {
                Ok(Answer::Failed(cause)) => bail!(cause),
                Ok(Answer::Later(cause)) => obstacle = cause,
                Ok(answer) => return Ok(answer),
                Err(_) => {}
            }
            sleep(RETRY_AFTER).await;
        }
        Err(anyhow!("the aenv server was unavailable for {} s: {obstacle}", PATIENCE.as_secs()))
    }

    /// Has the server put a failure in the sandbox's record, now or when it is back.
    pub async fn report(&self, destination: SocketAddrV4, cause: &anyhow::Error) {
        let report = Question::Report { destination, cause: format!("{cause:#}") };
        if let Ok(Ok(Answer::Noted)) = timeout(REPORT_WITHIN, self.ask_once(&report)).await {
            return;
        }
        let Ok(place) = self.late_reports.clone().try_acquire_owned() else { return };
        let node = self.clone();
        tokio::spawn(timeout(LATE_REPORT_PATIENCE, async move {
            let _place = place;
            while !matches!(node.ask_once(&report).await, Ok(Answer::Noted)) {
                sleep(10 * RETRY_AFTER).await;
            }
        }));
    }

    async fn ask_once(&self, question: &Question) -> io::Result<Answer> {
        let _turn = self.turns.acquire().await;
        let mut node = self.directory.connect(QUESTIONS).await?;
        wire::send(&mut node, &(&self.machine, question), &[]).await?;
        Ok(wire::receive(&mut node).await?.0)
    }
}
