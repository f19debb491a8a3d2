//! The HTTP API and the proxy to sandboxes, on one listener.

mod error;
mod extract;
mod proxy;
mod sandboxes;
mod templates;

use std::time::Duration;

use aenv_api::API_KEY_HEADER;
use aenv_node::{Node, Phases};
use axum::{
    Json, Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{delete, get, post},
    serve::ListenerExt,
};
use http::{HeaderValue, Method, StatusCode, Uri};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::error::Error;

/// How long replies get to finish when the server stops. Streams never would.
const GRACE: Duration = Duration::from_secs(1);

/// Serves until `stop` is cancelled.
pub async fn serve(listener: TcpListener, node: Node, api_key: &str, stop: CancellationToken) -> std::io::Result<()> {
    let api = routes().layer(from_fn_with_state(Sha256::digest(api_key).into(), authenticate));
    let router = api.route("/health", get(async || StatusCode::NO_CONTENT)).with_state(node.clone());
    // Routing headers come before the path, since some paths exist on both sides.
    let router = Router::new().fallback_service(router).layer(from_fn_with_state(node, proxy::intercept));
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    let server = axum::serve(listener, router).with_graceful_shutdown(stop.clone().cancelled_owned());
    tokio::select! {
        result = server => result,
        () = async { stop.cancelled().await; tokio::time::sleep(GRACE).await } => Ok(()),
    }
}

fn routes() -> Router<Node> {
    let unknown = async |method: Method, uri: Uri| {
        Error::new(StatusCode::NOT_FOUND, format!("{method} {} is not a route of this server", uri.path()))
    };
    let wrong_method = async |method: Method, uri: Uri| {
        Error::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
    };
    Router::new()
        .route("/sandboxes", post(sandboxes::create).get(sandboxes::list_running))
        .route("/v2/sandboxes", post(sandboxes::create).get(sandboxes::list))
        .route("/sandboxes/{id}", get(sandboxes::get).delete(sandboxes::delete))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/resume", post(sandboxes::resume))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/rollback", post(sandboxes::rollback))
        .route("/sandboxes/{id}/snapshots", post(templates::create_snapshot))
        .route("/snapshots", get(templates::list_snapshots))
        .route("/templates", get(templates::list))
        .route("/v2/templates", get(templates::list))
        // Any name can be deleted, these two included.
        .route("/templates/pull", post(templates::pull).delete(templates::delete))
        .route("/templates/import", post(templates::import).delete(templates::delete))
        .route("/templates/{name}", delete(templates::delete))
        .route("/nodes", get(async |State(node): State<Node>| Json([node.info()])))
        .fallback(unknown)
        .method_not_allowed_fallback(wrong_method)
}

/// Also reports where the request's time went.
async fn authenticate(State(key): State<[u8; 32]>, mut request: Request, next: Next) -> Response {
    let problem = match request.headers().get(API_KEY_HEADER) {
        Some(given) if Sha256::digest(given).ct_eq(&key).into() => None,
        Some(_) => Some("the API key is wrong"),
        None => Some("the X-API-Key header is missing"),
    };
    if let Some(problem) = problem {
        let advice = "use the key in secrets/api-key under the server's home, or the one that it was started with";
        return Error::new(StatusCode::UNAUTHORIZED, format!("{problem}; {advice}")).into_response();
    }
    let phases = Phases::start();
    request.extensions_mut().insert(phases.clone());
    let mut response = next.run(request).await;
    if let Some(timing) = HeaderValue::try_from(phases.to_string()).ok().filter(|timing| !timing.is_empty()) {
        response.headers_mut().insert("server-timing", timing);
    }
    response
}
