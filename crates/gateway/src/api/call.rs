//! What the gate has found out about a request, for its handler.

use std::sync::{Arc, OnceLock};

use aenv_api::team::{Role, Team};
use aenv_catalog::Catalog;
use aenv_node::{Node, Phases};
use aide::OperationInput;
use axum::extract::{FromRef, FromRequestParts};
use http::{StatusCode, request::Parts};

use crate::{
    auth::Caller,
    error::{Error, Result},
};

/// Every route is mounted behind the gate, so every handler can take this.
#[derive(Clone)]
pub struct Call {
    pub caller: Caller,
    /// Whether the request names the team that it acts in.
    pub names_team: bool,
    pub phases: Phases,
    /// The most children of a fork that a gateway wants to stay with their parent.
    pub kept: Option<u32>,
    pub(super) subject: Arc<OnceLock<String>>,
}

impl Call {
    /// False for a read-only key, which must get no token either.
    pub fn may_write(&self) -> bool {
        self.caller.is_at_least(Role::Member)
    }

    /// Tells the audit log what the request is about, if its path does not.
    pub fn note_subject(&self, subject: &str) {
        let _ = self.subject.set(subject.to_owned());
    }

    pub fn confine<T: Confine>(&self, whole: T) -> T {
        match self.caller.team() {
            Some(team) => whole.of(team),
            None => whole,
        }
    }

    /// The team to confine a view of all teams to. An administrator sees them all, unless the request names one.
    pub fn overview_team(&self) -> Option<&Team> {
        self.caller.team().filter(|_| self.names_team || !self.caller.is_at_least(Role::Admin))
    }

    pub fn overview<T: Confine>(&self, whole: T) -> T {
        if self.overview_team().is_some() { self.confine(whole) } else { whole }
    }
}

impl<S: Sync> FromRequestParts<S> for Call {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let call = parts.extensions.get().cloned();
        call.ok_or_else(|| Error::new(StatusCode::INTERNAL_SERVER_ERROR, "a route was mounted without its gate"))
    }
}

impl OperationInput for Call {}

/// Like `State`, confined to the caller's team.
pub struct Own<T>(pub T);

pub trait Confine {
    fn of(&self, team: &Team) -> Self;
}

impl Confine for Catalog {
    fn of(&self, team: &Team) -> Self {
        self.of(team)
    }
}

impl Confine for Node {
    fn of(&self, team: &Team) -> Self {
        self.of(team)
    }
}

impl<S: Sync, T: FromRef<S> + Confine> FromRequestParts<S> for Own<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        Ok(Self(Call::from_request_parts(parts, state).await?.confine(T::from_ref(state))))
    }
}

impl<T> OperationInput for Own<T> {}
