//! Putting together the state and the router of each role.

use std::{sync::Arc, time::Duration};

use aenv_catalog::Catalog;
use aenv_node::Node;
use axum::{Router, middleware::from_fn_with_state};
use tokio::net::TcpListener;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    api,
    audit::Audit,
    auth::{self, Keys},
    cluster::{self, Cluster, PeerBlobs},
    listener,
    shared::Shared,
    telemetry::Telemetry,
    timeouts::{Timeouts, USUAL_GRACE},
    traffic::{self, Tls},
};

pub enum Role {
    Single(Node),
    /// A cluster's, which answers only its gateways.
    Node(Node),
    Gateway(Catalog),
}

pub struct Config {
    /// Replaces the key that was last given here.
    pub api_key: Option<String>,
    /// What clients are told that sandboxes' ports are under.
    pub domain: Option<String>,
    pub tls: Option<Tls>,
    /// The key of a new sandbox's metadata that, if present, names the image to start from.
    pub image_metadata_key: Option<String>,
    /// Where traces are sent.
    pub otlp_endpoint: Option<String>,
}

/// Settings that have a default. More may be added, so start from [`Tuning::default`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Tuning {
    /// How long the requests and streams that are under way get to finish, once the server stops.
    pub shutdown_grace: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { shutdown_grace: USUAL_GRACE }
    }
}

/// Serves until `stop` is cancelled.
pub async fn serve(listener: TcpListener, role: Role, config: Config, stop: CancellationToken) -> anyhow::Result<()> {
    serve_tuned(listener, role, config, Tuning::default(), stop).await
}

pub async fn serve_tuned(
    listener: TcpListener,
    role: Role,
    config: Config,
    tuning: Tuning,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    serve_with(listener, role, config, Timeouts { grace: tuning.shutdown_grace, ..Timeouts::default() }, stop).await
}

pub async fn serve_with(
    listener: TcpListener,
    role: Role,
    config: Config,
    timeouts: Timeouts,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let catalog = match &role {
        Role::Single(node) | Role::Node(node) => node.catalog().clone(),
        Role::Gateway(catalog) => catalog.clone(),
    };
    let is_cluster_node = matches!(role, Role::Node(_));
    if is_cluster_node && let Some(tls) = &config.tls {
        tls.pin_for_gateways();
    }
    let shared = Arc::new(Shared {
        keys: Keys::open(&catalog, config.api_key.as_deref()).await?,
        audit: Arc::new(Audit::new(catalog.clone())),
        catalog,
        telemetry: Telemetry::new(config.otlp_endpoint.as_deref())?,
        history: Arc::default(),
        timeouts,
        is_cluster_node,
        domain: config.domain,
        has_tls: config.tls.is_some() && !is_cluster_node,
        image_metadata_key: config.image_metadata_key,
        signature_search: Default::default(),
    });
    let _audit = AbortOnDropHandle::new(tokio::spawn(shared.audit.clone().keep_writing()));
    let _history = match &role {
        Role::Single(node) | Role::Node(node) => {
            Some(AbortOnDropHandle::new(tokio::spawn(shared.history.clone().keep_measuring(node.clone()))))
        }
        Role::Gateway(_) => None,
    };
    // Requests that finish during the grace still need to know of the nodes.
    let mut watch = None;
    let router = match role {
        Role::Single(node) => node_router(&node, &shared),
        Role::Node(node) => {
            if let Some(secret) = node.secret() {
                node.set_peers(PeerBlobs { secret: secret.to_owned() });
            }
            auth::guard(node_router(&node, &shared), api::direct_router(&node, &shared), node)?
        }
        Role::Gateway(_) => {
            let cluster = Cluster::join(shared.clone()).await?;
            watch = Some(AbortOnDropHandle::new(tokio::spawn(cluster.clone().watch())));
            before_routing(api::gateway_router(&cluster)).layer(from_fn_with_state(cluster, cluster::intercept))
        }
    };
    listener::serve(listener, config.tls, router, timeouts, stop).await;
    drop(watch);
    shared.audit.flush().await;
    shared.telemetry.close().await;
    Ok(())
}

fn node_router(node: &Node, shared: &Arc<Shared>) -> Router {
    let intercept = from_fn_with_state((node.clone(), shared.clone()), traffic::intercept);
    before_routing(api::node_router(node, shared)).layer(intercept)
}

/// Wraps the routes for a layer that runs before the path is looked at, since some paths exist in sandboxes too.
fn before_routing(api: Router) -> Router {
    Router::new().fallback_service(api)
}
