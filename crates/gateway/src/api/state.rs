//! What a handler can ask for with `State`, by where it runs. Asking for anything else does not compile.

use std::sync::Arc;

use aenv_api::team::Team;
use aenv_catalog::Catalog;
use aenv_node::Node;
use axum::extract::FromRef;

use super::{call::Confine, idempotency::IdempotencyLocks};
use crate::{cluster::Cluster, shared::Shared};

/// In every role.
#[derive(Clone)]
pub struct OnAny {
    pub shared: Arc<Shared>,
}

/// On a single server or a cluster's node.
#[derive(Clone)]
pub struct OnNode {
    pub shared: Arc<Shared>,
    pub node: Node,
    pub idempotency: IdempotencyLocks,
}

/// On a cluster's gateway.
pub type OnGateway = Arc<Cluster>;

impl Confine for OnNode {
    fn of(&self, team: &Team) -> Self {
        Self { node: self.node.of(team), ..self.clone() }
    }
}

impl FromRef<OnAny> for Arc<Shared> {
    fn from_ref(state: &OnAny) -> Self {
        state.shared.clone()
    }
}

impl FromRef<OnAny> for Catalog {
    fn from_ref(state: &OnAny) -> Self {
        state.shared.catalog.clone()
    }
}

impl FromRef<OnNode> for Arc<Shared> {
    fn from_ref(state: &OnNode) -> Self {
        state.shared.clone()
    }
}

impl FromRef<OnNode> for Node {
    fn from_ref(state: &OnNode) -> Self {
        state.node.clone()
    }
}
