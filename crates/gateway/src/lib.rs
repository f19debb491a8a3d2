//! The HTTP API and the proxy to sandboxes, on one listener.
//!
//! A single server and a cluster's node answer with the same handlers. A cluster's gateway has only those that need no
//! node, and passes other requests on (`cluster`), each with a note that the node checks (`peer`).

mod builds;
mod cluster;
mod error;
mod extract;
mod idempotency;
mod keys;
mod observation;
mod peer;
mod proxy;
mod sandboxes;
mod storage;
mod target;
mod templates;
mod tls;
mod unsupported;

use std::{sync::Arc, time::Duration};

use aenv_api::API_KEY_HEADER;
use aenv_catalog::Catalog;
use aenv_node::{Node, Phases};
use axum::{
    Extension, Json, Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state, map_response},
    response::{IntoResponse, Response},
    routing::{delete, get, post, put},
    serve::ListenerExt,
};
use http::{HeaderValue, Method, StatusCode, Uri};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{cluster::Cluster, error::Error, peer::Errand};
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
}

/// What requests share, besides the node.
struct Gateway {
    catalog: Catalog,
    keys: keys::Keys,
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
        idempotency: Default::default(),
        signature_search: Default::default(),
        catalog,
    });
    let router = match role {
        Role::Single(node) => node_router(node, &gateway, Router::new()),
        Role::Node(node) => peer::guard(node_router(node.clone(), &gateway, peer::routes()), node)?,
        Role::Gateway(_) => {
            let cluster = Cluster::join(gateway.clone()).await?;
            tokio::spawn(stop.clone().run_until_cancelled_owned(cluster.clone().watch()));
            let api = cluster::routes().with_state(cluster.clone()).merge(catalog_routes(&gateway));
            let forward = async |Extension(cluster): Extension<Arc<Cluster>>, request| cluster.forward(request).await;
            let api = api.fallback(forward).method_not_allowed_fallback(forward);
            let api =
                api.layer(from_fn_with_state(gateway.clone(), authenticate)).route("/uploads/{hash}", put(forward));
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
    tokio::select! {
        result = server => Ok(result?),
        () = async { stop.cancelled().await; tokio::time::sleep(GRACE).await } => Ok(()),
    }
}

fn node_router(node: Node, gateway: &Arc<Gateway>, extra: Router<Node>) -> Router {
    let unknown = async |method: Method, uri: Uri| {
        Error::new(StatusCode::NOT_FOUND, format!("{method} {} is not a route of this server", uri.path()))
    };
    let wrong_method = async |method: Method, uri: Uri| {
        Error::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
    };
    let api = node_routes().merge(extra).with_state(node.clone()).merge(catalog_routes(gateway));
    let api = api.fallback(unknown).method_not_allowed_fallback(wrong_method);
    let api = api.layer(from_fn_with_state(gateway.clone(), authenticate));
    let api = api.merge(builds::keyless_routes().with_state(node.clone()));
    whole(api).layer(from_fn_with_state((node, gateway.clone()), proxy::intercept))
}

/// Wraps the routes for a layer that comes before the path, since some paths exist in sandboxes too.
fn whole(api: Router) -> Router {
    Router::new().fallback_service(api.route("/health", get(async || StatusCode::NO_CONTENT)))
}

fn catalog_routes(gateway: &Gateway) -> Router {
    Router::new()
        .route("/sandboxes", get(sandboxes::list_running))
        .route("/v2/sandboxes", get(sandboxes::list))
        .route("/sandboxes/{id}", get(sandboxes::get))
        .route("/snapshots", get(templates::list_snapshots))
        .route("/templates", get(templates::list))
        .route("/v2/templates", get(templates::list))
        .merge(builds::catalog_routes())
        .merge(keys::routes())
        .with_state(gateway.catalog.clone())
}

fn node_routes() -> Router<Node> {
    let nodes = async |State(node): State<Node>| Ok::<_, Error>(Json([node.info().await?]));
    Router::new()
        .route("/sandboxes", post(sandboxes::create).layer(map_response(forbid_retry)))
        .route("/v2/sandboxes", post(sandboxes::create).layer(map_response(forbid_retry)))
        .route("/sandboxes/{id}", delete(sandboxes::delete))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/resume", post(sandboxes::resume))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork).layer(map_response(forbid_retry)))
        .route("/sandboxes/{id}/rollback", post(sandboxes::rollback))
        .route("/sandboxes/{id}/restore", post(sandboxes::restore))
        .route("/sandboxes/{id}/refreshes", post(sandboxes::refresh))
        .route("/sandboxes/{id}/network", put(sandboxes::set_network))
        .route("/sandboxes/{id}/paused-retention", put(sandboxes::set_retention))
        .route("/sandboxes/{id}/ports/{port}", get(proxy::tunnel))
        .route("/sandboxes/metrics", get(observation::latest_metrics))
        .route("/sandboxes/{id}/metrics", get(observation::metrics))
        .route("/sandboxes/{id}/logs", get(observation::log_with_lines))
        .route("/v2/sandboxes/{id}/logs", get(observation::log))
        .route("/sandboxes/{id}/snapshots", post(templates::create_snapshot))
        // Any name can be deleted, these two included.
        .route("/templates/pull", post(templates::pull).delete(templates::delete))
        .route("/templates/import", post(templates::import).delete(templates::delete))
        .route("/templates/{name}", delete(templates::delete))
        .merge(builds::routes())
        .route("/nodes", get(nodes))
        .route("/usage", get(observation::usage))
        .route("/sandboxes-cold", post(sandboxes::create_cold).layer(map_response(forbid_retry)))
        .merge(storage::routes())
        .merge(unsupported::routes())
}

/// Only a 503 promises that no sandbox was started. After another of the server's errors, a retry could make a second.
async fn forbid_retry(mut response: Response) -> Response {
    if response.status().is_server_error() && response.status() != StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
    }
    response
}

/// Also reports where the request's time went.
async fn authenticate(State(gateway): State<Arc<Gateway>>, mut request: Request, next: Next) -> Response {
    let problem = match request.headers().get(API_KEY_HEADER).cloned() {
        // A gateway has checked the key.
        _ if request.extensions().get::<Errand>().is_some() => None,
        Some(given) if gateway.keys.admits(&given).await => None,
        Some(_) => Some("the API key is wrong or revoked"),
        None => Some("the X-API-Key header is missing"),
    };
    if let Some(problem) = problem {
        let advice = "use the key in secrets/api-key under the server's home, or the one that it was started with";
        return Error::new(StatusCode::UNAUTHORIZED, format!("{problem}; {advice}")).into_response();
    }
    let phases = Phases::start();
    request.extensions_mut().insert(phases.clone());
    request.extensions_mut().insert(gateway);
    let mut response = next.run(request).await;
    if let Some(timing) = HeaderValue::try_from(phases.to_string()).ok().filter(|timing| !timing.is_empty()) {
        response.headers_mut().insert("server-timing", timing);
    }
    response
}
