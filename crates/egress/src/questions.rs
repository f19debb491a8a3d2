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

pub struct Node {
    directory: Arc<Directory>,
    machine: String,
    turns: Semaphore,
}

impl Node {
    pub fn new(directory: Arc<Directory>, machine: String) -> Self {
        Self { directory, machine, turns: Semaphore::new(MOST_AT_ONCE) }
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

    /// Has the server put a failure in the sandbox's record, if it is there.
    pub async fn report(&self, destination: SocketAddrV4, cause: &anyhow::Error) {
        let report = Question::Report { destination, cause: format!("{cause:#}") };
        let _ = timeout(REPORT_WITHIN, self.ask_once(&report)).await;
    }

    async fn ask_once(&self, question: &Question) -> io::Result<Answer> {
        let _turn = self.turns.acquire().await;
        let mut node = self.directory.connect(QUESTIONS).await?;
        wire::send(&mut node, &(&self.machine, question), &[]).await?;
        Ok(wire::receive(&mut node).await?.0)
    }
}
