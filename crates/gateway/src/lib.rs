//! The HTTP API and the proxy to sandboxes, on one listener.
//!
//! A single server and a cluster's node answer with the same handlers. A cluster's gateway has only those that need no
//! node, and passes other requests on (`cluster`), each with a note that the node checks (`peer`).

mod builds;
mod cluster;
mod console;
mod error;
mod extract;
mod front;
mod idempotency;
mod keys;
mod metrics;
mod observation;
mod openapi;
mod peer;
mod proxy;
mod reply;
mod routes;
mod sandboxes;
mod storage;
mod target;
mod templates;
mod tls;
mod traces;
mod unsupported;

use std::{sync::Arc, time::Duration};

use aenv_catalog::Catalog;
use aenv_node::Node;
use axum::{
    Extension, Router,
    middleware::from_fn_with_state,
    routing::{get, put},
    serve::ListenerExt,
};
use http::{Method, StatusCode, Uri};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{cluster::Cluster, error::Error};
pub use crate::{peer::Credentials, tls::Tls};

/// How long replies get to finish when the server stops. Streams never would.
const GRACE: Duration = Duration::from_secs(1);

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

/// What requests share, besides the node.
struct Gateway {
    catalog: Catalog,
    keys: keys::Keys,
    metrics: metrics::Metrics,
    traces: Option<traces::Traces>,
    domain: Option<String>,
    has_tls: bool,
    image_metadata_key: Option<String>,
    idempotency: idempotency::Keys,
    signature_search: tokio::sync::Mutex<()>,
}

/// Serves until `stop` is cancelled.
pub async fn serve(listener: TcpListener, role: Role, config: Config, stop: CancellationToken) -> anyhow::Result<()> {
    let (catalog, is_node) = match &role {
        Role::Single(node) => (node.catalog().clone(), false),
        Role::Node(node) => (node.catalog().clone(), true),
        Role::Gateway(catalog) => (catalog.clone(), false),
    };
    let gateway = Arc::new(Gateway {
        keys: keys::Keys::open(&catalog, config.api_key.as_deref()).await?,
        domain: config.domain,
        image_metadata_key: config.image_metadata_key,
        has_tls: config.tls.is_some() && !is_node,
        metrics: Default::default(),
        traces: config.otlp_endpoint.as_deref().map(traces::Traces::new).transpose()?,
        idempotency: Default::default(),
        signature_search: Default::default(),
        catalog,
    });
    let router = match role {
        Role::Single(node) => node_router(node, &gateway, Router::new()),
        Role::Node(node) => peer::guard(node_router(node.clone(), &gateway, peer::routes()), node, gateway.clone())?,
        Role::Gateway(_) => {
            let cluster = Cluster::join(gateway.clone()).await?;
            tokio::spawn(stop.clone().run_until_cancelled_owned(cluster.clone().watch()));
            let api = Router::from(cluster::routes()).with_state(cluster.clone()).merge(catalog_routes(&gateway));
            let forward = async |Extension(cluster): Extension<Arc<Cluster>>, request| cluster.forward(request).await;
            let api = api.fallback(forward).method_not_allowed_fallback(forward);
            let api =
                api.layer(from_fn_with_state(gateway.clone(), front::admit)).route("/uploads/{hash}", put(forward));
            whole(api.layer(Extension(cluster.clone()))).layer(from_fn_with_state(cluster, cluster::intercept))
        }
    };
    let stopped = stop.clone().cancelled_owned();
    let server = async {
        match config.tls {
            Some(tls) => axum::serve(tls.listen(listener), router).with_graceful_shutdown(stopped).await,
            None => {
                let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
                axum::serve(listener, router).with_graceful_shutdown(stopped).await
            }
        }
    };
    let served = tokio::select! {
        result = server => result,
        () = async { stop.cancelled().await; tokio::time::sleep(GRACE).await } => Ok(()),
    };
    if let Some(traces) = &gateway.traces {
        traces.close().await;
    }
    Ok(served?)
}

fn node_router(node: Node, gateway: &Arc<Gateway>, extra: Router<Node>) -> Router {
    let unknown = async |method: Method, uri: Uri| {
        Error::new(StatusCode::NOT_FOUND, format!("{method} {} is not a route of this server", uri.path()))
    };
    let wrong_method = async |method: Method, uri: Uri| {
        Error::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
    };
    let api = Router::from(routes::of_node()).merge(extra).with_state(node.clone()).merge(catalog_routes(gateway));
    let api = api.fallback(unknown).method_not_allowed_fallback(wrong_method);
    let api = api.layer(from_fn_with_state(gateway.clone(), front::admit));
    let api = api.merge(builds::keyless_routes().with_state(node.clone()));
    whole(api).layer(from_fn_with_state((node, gateway.clone()), proxy::intercept))
}

/// Wraps the routes for a layer that comes before the path, since some paths exist in sandboxes too.
fn whole(api: Router) -> Router {
    // A server listens only once it is ready, and a gateway stays so without its database.
    let is_well = get(async || StatusCode::NO_CONTENT);
    Router::new()
        .fallback_service(api.merge(console::routes()).route("/health", is_well.clone()).route("/ready", is_well))
}

fn catalog_routes(gateway: &Gateway) -> Router {
    Router::from(routes::of_catalog()).with_state(gateway.catalog.clone())
}
