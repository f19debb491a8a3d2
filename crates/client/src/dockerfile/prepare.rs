//! Translating with the server's help.
//!
//! The translator reads and hashes files, so it has a thread of its own. It sends its questions about bases back to the
//! caller's task, which has the logins. When that task goes away, the channel closes and the translator gives up.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
    path::Path,
};

use aenv_api::{
    build::{BuildStage, RegistryLogin, SCRATCH},
    image::{ConfigRequest, ImageConfig},
    template::RegistryCredentials,
};
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
    task::spawn_blocking,
};

use super::{Dockerfile, Inputs, Outcome, Prepared, stages::Pass};
use crate::{Client, Error, Result, endpoint::decode};

const CANCELLED: &str = "the build was cancelled";

struct Question {
    request: ConfigRequest,
    /// Of the `FROM`.
    line: usize,
    answer: oneshot::Sender<ImageConfig>,
}

/// The translator's way out of its thread.
pub struct Online {
    runtime: Handle,
    questions: mpsc::Sender<Question>,
}

impl Online {
    /// The configuration of the image or the template that `stage` is built on.
    pub fn config(&self, stage: &BuildStage, line: usize) -> Outcome<ImageConfig> {
        let mut request = ConfigRequest::default();
        request.image.clone_from(&stage.from_image);
        request.template.clone_from(&stage.from_template);
        let (answer, answered) = oneshot::channel();
        self.questions.blocking_send(Question { request, line, answer }).map_err(|_| CANCELLED)?;
        Ok(answered.blocking_recv().map_err(|_| CANCELLED)?)
    }

    /// Does `work` on this thread, for as long as the caller waits.
    pub fn wait<T>(&self, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        self.runtime.block_on(async {
            tokio::select! {
                outcome = work => outcome,
                () = self.questions.closed() => Err(CANCELLED.into()),
            }
        })
    }
}

impl Client {
    /// Reads the Dockerfile at `path`, or the one in that directory, asks the server for its bases' configurations, and
    /// fetches what it `ADD`s. `login` gives the credentials for an image's name.
    ///
    /// Faults that depend on no base are found before any request is made.
    pub async fn prepare_build(
        &self,
        path: &Path,
        inputs: &Inputs,
        login: impl Fn(&str) -> Option<RegistryCredentials>,
    ) -> Result<Prepared> {
        let file = Dockerfile::open(path, inputs)?;
        let name = file.name.clone();
        let (questions, mut asked) = mpsc::channel(1);
        let online = Online { runtime: Handle::current(), questions };
        let translation = spawn_blocking(move || {
            file.translate(Pass::Check)?;
            file.translate(Pass::Online(&online))
        });

        // Each login may cost a run of a credential helper.
        let mut logins = BTreeMap::new();
        let mut login = |image: &str| logins.entry(image.to_owned()).or_insert_with(|| login(image)).clone();
        let mut configs = BTreeMap::new();
        while let Some(Question { mut request, line, answer }) = asked.recv().await {
            let config = match configs.entry((request.image.clone(), request.template.clone())) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => {
                    request.credentials = request.image.as_deref().and_then(&mut login);
                    unknown.insert(self.image_config(&request).await.map_err(|error| locate(error, &name, line))?)
                }
            };
            // If the translator has gone, its result says why.
            let _ = answer.send(config.clone());
        }
        let mut prepared = translation.await.map_err(io::Error::from)??;
        for stage in prepared.plan.stages.iter_mut().chain([&mut prepared.plan.last]) {
            let image = stage.from_image.as_deref().filter(|image| *image != SCRATCH);
            stage.from_image_registry = image.and_then(&mut login).map(RegistryLogin::Registry);
        }
        Ok(prepared)
    }

    pub(crate) async fn image_config(&self, request: &ConfigRequest) -> Result<ImageConfig> {
        decode(self.post(&["images", "config"], request).await?).await
    }
}

/// Names the `FROM` in the server's refusal. A server that cannot be reached is no fault of any line.
fn locate(error: Error, name: &str, line: usize) -> Error {
    match error {
        Error::Status { status, message } => Error::Status { status, message: format!("{name}:{line}: {message}") },
        other => other,
    }
}
