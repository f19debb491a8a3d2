//! What the node tells the egress proxy about one sandbox.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use aenv_api::egress::Reference;
use aenv_catalog::{Catalog, SecretRef};
use aenv_egress::{Answer, Attachment, Question, Route};

use crate::{
    error::{Error, ErrorKind, Result},
    vault::Keyring,
};

/// A sandbox that the proxy serves.
pub struct Served {
    pub attachment: Attachment,
    id: String,
    /// Confined to the sandbox's team.
    catalog: Catalog,
    has_logged: AtomicBool,
}

impl Served {
    pub fn new(id: String, catalog: Catalog, attachment: Attachment) -> Self {
        Self { attachment, id, catalog, has_logged: AtomicBool::new(false) }
    }

    pub async fn answer(&self, question: Question, keyring: &Keyring) -> Answer {
        let answer = match question {
            Question::Values(secrets) => self.values(&secrets, keyring).await.map(Answer::Values),
            Question::Route { destination, server_name } => {
                let route = Route::find(&self.attachment, destination, server_name).await;
                route.map(Answer::Route).map_err(|error| Error::invalid(error.to_string()))
            }
            Question::Admits(destination) => {
                self.attachment.diverted.router.admits(destination).await.map(Answer::Verdict).map_err(Error::from)
            }
            Question::Report { destination, cause } => {
                self.attachment.diverted.router.note_failure(Some(destination), &cause);
                Ok(Answer::Noted)
            }
            _ => Err(Error::internal("the server does not know the proxy's question")),
        };
        match answer {
            Ok(answer) => answer,
            // The guest hears these, and a catalog's error may name the database.
            Err(error) if error.kind == ErrorKind::Unavailable => {
                self.log(&error);
                Answer::Later("its catalog does not answer".to_owned())
            }
            Err(error) if error.kind == ErrorKind::Internal => {
                self.log(&error);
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

    /// A guest can repeat a failure at will, so only the first is logged.
    fn log(&self, error: &Error) {
        if !self.has_logged.swap(true, Relaxed) {
            tracing::warn!(sandbox = %self.id, "cannot answer the egress proxy: {error}");
        }
    }
}
