//! What the node tells the egress proxy about one sandbox.

use aenv_api::egress::Reference;
use aenv_catalog::{Catalog, SecretRef};
use aenv_egress::{Answer, Attachment, Question, Route};
use parking_lot::Mutex;

use crate::{
    error::{Error, ErrorKind, Result},
    vault::Keyring,
};

/// A guest can cause failures at will, so only this many different ones are logged for each of its settings.
const MOST_REPORTS: usize = 20;

/// A sandbox that the proxy serves.
pub struct Served {
    pub attachment: Attachment,
    id: String,
    /// Confined to the sandbox's team.
    catalog: Catalog,
    reported: Mutex<Vec<String>>,
}

impl Served {
    pub fn new(id: String, catalog: Catalog, attachment: Attachment) -> Self {
        Self { attachment, id, catalog, reported: Mutex::default() }
    }

    pub async fn answer(&self, question: Question, keyring: &Keyring) -> Answer {
        let answer = match question {
            Question::Values(secrets) => self.values(&secrets, keyring).await.map(Answer::Values),
            Question::Route { destination, server_name } => {
                let route = Route::find(&self.attachment, destination, server_name).await;
                route.map(Answer::Route).map_err(|error| Error::invalid(error.to_string()))
            }
            Question::Report(cause) => {
                self.report(cause);
                Ok(Answer::Noted)
            }
            _ => Err(Error::internal("the server does not know the proxy's question")),
        };
        match answer {
            Ok(answer) => answer,
            // The guest hears these, and a catalog's error may name the database.
            Err(error) if error.kind == ErrorKind::Unavailable => {
                self.report(error.message);
                Answer::Later("its catalog does not answer".to_owned())
            }
            Err(error) if error.kind == ErrorKind::Internal => {
                self.report(error.message);
                Answer::Failed("the aenv server failed; its log has the cause".to_owned())
            }
            Err(error) => Answer::Failed(error.message),
        }
    }

    async fn values(&self, secrets: &[Reference], keyring: &Keyring) -> Result<Vec<Option<String>>> {
        if !secrets.iter().all(|secret| self.attachment.proxying.rules.refers_to(secret)) {
            return Err(Error::conflict("the sandbox's header rules have just changed; send it again"));
        }
        let vault = keyring.vault().await?;
        let mut values = Vec::new();
        for secret in secrets {
            let secret = match secret {
                Reference::Name(name) => SecretRef::Name(name),
                Reference::Random(random) => SecretRef::Random(random),
            };
            values.push(self.catalog.secret_value(&vault, secret).await?);
        }
        Ok(values)
    }

    fn report(&self, cause: String) {
        let mut reported = self.reported.lock();
        if reported.len() < MOST_REPORTS && !reported.contains(&cause) {
            tracing::info!(sandbox = %self.id, "an outbound connection failed: {:.1000}", cause.escape_debug().to_string());
            reported.push(cause);
        }
    }
}
