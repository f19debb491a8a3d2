//! The API's routes, by what their handlers need.

use aenv_catalog::Catalog;
use aenv_node::Node;
use aide::axum::ApiRouter;
use axum::{Json, middleware::map_response, response::Response, routing::delete};
use http::{HeaderValue, StatusCode};

use crate::{
    builds, keys, metrics, observation,
    openapi::{api, document},
    proxy, sandboxes, storage, templates, unsupported,
};

/// Those that a cluster's gateway answers itself.
pub fn of_catalog() -> ApiRouter<Catalog> {
    let routes = api! {
        get "/sandboxes" => sandboxes::list_running, "List all running sandboxes, as old SDKs do";
        get "/v2/sandboxes" => sandboxes::list, "List running and paused sandboxes";
        get "/sandboxes/{id}" => sandboxes::get, "Describe a sandbox, or say why it has ended";
        get "/sandboxes-ended" => observation::ended, "List the sandboxes that ended in the last day";
        get "/snapshots" => templates::list_snapshots, "List snapshots";
        get "/templates" => templates::list, "List templates, as old SDKs do";
        get "/v2/templates" => templates::list, "List templates";
        get "/openapi.json" => async || Json(document()), "This document";
    };
    routes.merge(builds::catalog_routes()).merge(keys::routes())
}

pub fn of_node() -> ApiRouter<Node> {
    let starts = api! {
        post "/sandboxes" => sandboxes::create, "Start a sandbox, as old SDKs do";
        post "/v2/sandboxes" => sandboxes::create, "Start a sandbox from a template, a snapshot or an image";
        post "/sandboxes-cold" => sandboxes::create_cold, "Boot an image, with no template";
        post "/sandboxes/{id}/fork" => sandboxes::fork, "Fork a sandbox";
    };
    let others = api! {
        delete "/sandboxes/{id}" => sandboxes::delete, "Delete a sandbox";
        post "/sandboxes/{id}/connect" => sandboxes::connect, "Have a sandbox running, as old SDKs do";
        post "/v2/sandboxes/{id}/connect" => sandboxes::connect, "Have a sandbox running, and get its token";
        post "/sandboxes/{id}/resume" => sandboxes::resume, "Resume a paused sandbox";
        post "/sandboxes/{id}/timeout" => sandboxes::set_timeout, "Move the deadline";
        post "/sandboxes/{id}/pause" => sandboxes::pause, "Pause a sandbox";
        post "/sandboxes/{id}/rollback" => sandboxes::rollback, "Return a sandbox to a snapshot";
        post "/sandboxes/{id}/restore" => sandboxes::restore, "Restore a failed sandbox from its last snapshot";
        post "/sandboxes/{id}/refreshes" => sandboxes::refresh, "Extend the deadline";
        put "/sandboxes/{id}/network" => sandboxes::set_network, "Replace the egress policy";
        put "/sandboxes/{id}/paused-retention" => sandboxes::set_retention, "Say how long it is kept while paused";
        get "/sandboxes/{id}/ports/{port}" => proxy::tunnel, "Upgrade to a TCP connection to a port";
        get "/sandboxes/metrics" => observation::latest_metrics, "The latest sample of several sandboxes";
        get "/sandboxes/{id}/metrics" => observation::metrics, "A sandbox's use of CPU, memory and disk";
        get "/sandboxes/{id}/logs" => observation::log_with_lines, "A sandbox's log, as old SDKs read it";
        get "/v2/sandboxes/{id}/logs" => observation::log, "A sandbox's events and the end of its console";
        post "/sandboxes/{id}/snapshots" => templates::create_snapshot, "Take a snapshot";
        post "/templates/pull" => templates::pull, "Make a template of an image in a registry";
        post "/templates/import" => templates::import, "Make a template of the OCI layout or `docker save` archive in the body";
        delete "/templates/{name}" => templates::delete, "Delete a template, a tag or a snapshot";
        get "/nodes" => observation::nodes, "List the nodes";
        get "/usage" => observation::usage, "What the running sandboxes take of their hosts";
        get "/metrics" => metrics::of_node, "This process's metrics, for Prometheus";
    };
    starts
        .route_layer(map_response(forbid_retry))
        .merge(others)
        // Any name can be deleted, these two included.
        .route("/templates/pull", delete(templates::delete))
        .route("/templates/import", delete(templates::delete))
        .merge(builds::routes())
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
