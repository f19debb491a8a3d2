//! The table of routes. Every role's router, a cluster's choice of node, and the OpenAPI document are made of it.

use aenv_node::Node;
use axum::Json;

use super::{
    builds,
    checkpoints::{self, fleet},
    compose, console, datasets, health, keys, metrics, nodes, observation, openapi, peers,
    route::{Answer, Handler, Route, Verb::*},
    sandboxes,
    state::OnGateway,
    storage, templates, unsupported,
};
use crate::{
    auth::{ARRIVE_PATH, BLOB_PATH, Permission::*, RUNNING_PATH},
    cluster::Class,
    traffic,
};

/// Each row is `method path, permission, answer, summary;`. See [`Answer`] for who answers, and [`Class`] for the classes.
macro_rules! table {
    ($($method:ident $path:expr, $permission:ident, $place:ident $handlers:tt $(, $summary:literal)?;)*) => {
        vec![$(Route {
            method: $method,
            path: $path,
            permission: $permission,
            answer: table!(@$place $handlers),
            summary: None$(.or(Some($summary)))?,
        }),*]
    };
    (@anywhere($handler:expr)) => { Answer::Anywhere(Handler::new($handler)) };
    (@node($class:ident, $handler:expr)) => { Answer::Node(Class::$class, Handler::new($handler)) };
    (@each($node:expr, $gateway:expr)) => { Answer::Each { node: Handler::new($node), gateway: Handler::new($gateway) } };
    (@gateway($gateway:expr, $feature:expr)) => { Answer::Gateway { gateway: Handler::new($gateway), feature: $feature } };
}

pub fn all() -> Vec<Route> {
    table! {
        Post "/sandboxes", Key, node(Create, sandboxes::create), "Start a sandbox, as old SDKs do";
        Post "/v2/sandboxes", Key, node(Create, sandboxes::create), "Start a sandbox from a template, a snapshot or an image";
        Post "/sandboxes-cold", Key, node(CreateCold, sandboxes::create_cold), "Boot an image, with no template";
        Post "/sandboxes-compose", Key, node(CreateCold, compose::create), "Start a Compose project as one sandbox";
        Get "/sandboxes", Key, anywhere(sandboxes::list_running), "List all running sandboxes, as old SDKs do";
        Get "/v2/sandboxes", Key, anywhere(sandboxes::list), "List running and paused sandboxes";
        Get "/sandboxes-ended", Key, anywhere(observation::ended), "List the sandboxes that have ended, and are still remembered";
        Get "/sandboxes/metrics", Key, each(observation::latest_metrics, nodes::latest_metrics), "The latest sample of several sandboxes";

        Get "/sandboxes/{id}", Key, anywhere(sandboxes::get), "Describe a sandbox, or say why it has ended";
        Delete "/sandboxes/{id}", Key, node(Delete, sandboxes::delete), "Delete a sandbox";
        Post "/sandboxes/{id}/connect", Key, node(Resume, sandboxes::connect), "Have a sandbox running, as old SDKs do";
        Post "/v2/sandboxes/{id}/connect", Key, node(Resume, sandboxes::connect), "Have a sandbox running, and get its token";
        Post "/sandboxes/{id}/resume", Key, node(Resume, sandboxes::resume), "Resume a paused sandbox";
        Post "/sandboxes/{id}/rollback", Key, node(Resume, sandboxes::rollback), "Return a sandbox to a snapshot";
        Post "/sandboxes/{id}/restore", Key, node(Resume, sandboxes::restore), "Restore a failed sandbox from its last snapshot";
        Post "/sandboxes/{id}/fork", Key, node(Fork, sandboxes::fork), "Fork a sandbox";
        Post "/sandboxes/{id}/pause", Key, node(Owner, sandboxes::pause), "Pause a sandbox";
        Post "/sandboxes/{id}/snapshots", Key, node(Owner, templates::create_snapshot), "Take a snapshot";
        Post "/sandboxes/{id}/timeout", Key, node(Owner, sandboxes::set_timeout), "Move the deadline";
        Post "/sandboxes/{id}/refreshes", Key, node(Owner, sandboxes::refresh), "Extend the deadline";
        Put "/sandboxes/{id}/network", Key, node(Owner, sandboxes::set_network), "Replace the egress policy";
        Put "/sandboxes/{id}/paused-retention", Key, node(Owner, sandboxes::set_retention), "Say how long it is kept while paused";
        Get "/sandboxes/{id}/ports/{port}", Key, node(Owner, traffic::tunnel), "Upgrade to a TCP connection to a port";
        Get "/sandboxes/{id}/metrics", Key, node(Owner, observation::metrics), "A sandbox's use of CPU, memory and disk";
        Get "/sandboxes/{id}/logs", Key, node(Owner, observation::log_with_lines), "A sandbox's log, as old SDKs read it";
        Get "/v2/sandboxes/{id}/logs", Key, node(Owner, observation::log), "A sandbox's events and record, its services' output and the end of its console";
        Get "/sandboxes/{id}/record", Key, node(Owner, observation::record), "What a sandbox has run, been refused and used";
        Get "/sandboxes/{id}/services", Key, node(Owner, compose::services), "List a sandbox's Compose services, or its entrypoint";
        Post "/sandboxes/{id}/services/{name}/stop", Key, node(Owner, compose::stop_service), "Stop one service";
        Get "/sandboxes/{id}/storage", Key, node(Owner, storage::of_sandbox), "Whether a paused sandbox is in the store";

        Post "/checkpoints", Key, each(checkpoints::create::<Node>, checkpoints::create::<OnGateway>), "Save all the sandboxes that have some metadata";
        Get "/checkpoints", Key, anywhere(checkpoints::list), "List checkpoints";
        Get "/checkpoints/{name}", Key, anywhere(checkpoints::get), "Describe a checkpoint";
        Post "/checkpoints/{name}/restore", Key, each(checkpoints::restore::<Node>, checkpoints::restore::<OnGateway>), "Bring a checkpoint's sandboxes back";
        Delete "/checkpoints/{name}", Key, node(AnyNewerNode, checkpoints::delete), "Delete a checkpoint";
        Post fleet::SAVE_PATH, Peer, node(Owner, fleet::save);
        Post fleet::RECALL_PATH, Peer, node(Resume, fleet::recall);
        Post fleet::DRAFT_PATH, Peer, node(AnyNewerNode, fleet::seal);
        Delete fleet::DRAFT_PATH, Peer, node(AnyNewerNode, fleet::discard);

        Get "/snapshots", Key, anywhere(templates::list_snapshots), "List snapshots";
        Delete "/snapshots/{name}", Key, node(AnyNode, templates::delete_snapshot), "Delete snapshots, and no template's own build";
        Get "/templates", Key, anywhere(datasets::templates), "List templates, as old SDKs do";
        Get "/v2/templates", Key, anywhere(datasets::templates), "List templates";
        Get "/v2/templates/{name}", Key, anywhere(builds::detail), "Describe a template";
        Get "/templates/aliases/{name}", Key, anywhere(builds::alias), "Find a template by name";
        Post "/templates/pull", Key, node(Pull, templates::pull), "Make a template of an image in a registry";
        Post "/templates/import", Key, node(Import, templates::import), "Make a template of the OCI layout or `docker save` archive in the body";
        Delete "/templates/{name}", Key, node(AnyNode, templates::delete), "Delete a template, a tag, a snapshot or an image";
        // A template can have any name, these two included.
        Delete "/templates/pull", Key, node(AnyNode, |node, call| templates::delete_named(node, call, "pull"));
        Delete "/templates/import", Key, node(AnyNode, |node, call| templates::delete_named(node, call, "import"));
        Put "/templates/{name}/labels", Key, node(AnyNewerNode, datasets::change_labels), "Set or remove a template's labels";
        Get "/images", Key, anywhere(datasets::images), "List the images that were started by name";
        Put "/pulls/{pull}", Key, node(AnyNewerNode, datasets::pull), "Make templates of a list of images, in the background";
        Get "/pulls/{pull}", Key, anywhere(datasets::pull_status), "How far a list's pull is, and each image's outcome";
        Delete "/pulls/{pull}", Key, anywhere(datasets::cancel_pull), "Stop pulling a list";
        Get "/templates/{name}/tags", Key, anywhere(builds::tags), "List a template's tags";
        Post "/templates/tags", Key, node(AnyNode, builds::assign_tags), "Tag a build";
        Delete "/templates/tags", Key, node(AnyNode, builds::remove_tags), "Remove tags";
        Get "/templates/{name}/storage", Key, node(AnyNode, storage::of_template), "Whether a template or a snapshot is in the store";
        Post "/templates/{name}/push", Key, node(AnyNode, storage::push), "Publish a root filesystem as an overlaybd image";

        Post "/v3/templates", Key, node(AnyNode, builds::announce), "Announce a build";
        Post "/v2/templates", Key, node(AnyNode, builds::announce_older), "Announce a build, as old SDKs do";
        Get "/templates/{name}/files/{hash}", Key, node(AnyNode, builds::offer_upload), "Get a URL to upload a build's files to";
        Get "/uploads/{hash}", Key, node(AnyNewerNode, builds::offer_upload_alone), "Get a URL to upload a Compose project's files to";
        Put "/uploads/{hash}", Public, node(AnyNode, builds::upload);
        Post "/v2/templates/{name}/builds/{build}", Key, node(Build, builds::start), "Start a build";
        Post "/images/config", Key, node(AnyNewerNode, builds::image_config), "The configuration of an image or a template";
        Post "/compose/build", Key, node(Build, compose::build), "Build a Compose project's images, and save it as a template";
        Get "/builds", Key, anywhere(builds::under_way), "List the builds that run or wait";
        Get "/templates/{name}/builds", Key, anywhere(builds::list), "List a template's builds";
        Get "/templates/{name}/builds/{build}/status", Key, anywhere(builds::progress), "A build's status and log";

        Post "/store/import", Key, node(AnyNewerNode, storage::import), "Add what the store holds to the catalog";
        Post "/store/gc", Key, node(AnyNode, storage::collect), "Remove what nothing refers to from the store";
        Get "/store/usage", Key, anywhere(datasets::store_use), "What takes the store's space";
        Get "/cache", Key, each(nodes::own_cache, nodes::cache), "The cache's use and counts";
        Get "/usage", Key, each(nodes::own_usage, nodes::usage), "What the running sandboxes take of their hosts";
        Get "/nodes", Key, each(nodes::own_entry, nodes::list), "List the nodes";
        Post "/nodes/{id}/drain", Key, gateway(nodes::drain, unsupported::DRAINING), "Move a cluster's node's sandboxes away";
        Delete "/nodes/{id}/drain", Key, gateway(nodes::drain, unsupported::DRAINING), "Let a drained node take work again";
        Get RUNNING_PATH, Peer, node(AnyNode, peers::running);
        Post ARRIVE_PATH, Peer, node(Owner, peers::arrive);
        Get BLOB_PATH, Peer, node(AnyNode, peers::blob);

        Get "/keys", Key, anywhere(keys::list), "List the API keys";
        Post "/keys", Key, anywhere(keys::create), "Make an API key";
        Delete "/keys/{id}", Key, anywhere(keys::revoke), "Revoke an API key";
        Get "/openapi.json", Key, anywhere(document), "This document";
        Get "/metrics", Scrape, each(metrics::of_node, metrics::of_gateway), "This process's metrics, for Prometheus";
        Get "/health", Probe, anywhere(health::alive);
        Get "/ready", Probe, each(health::node_is_ready, health::gateway_is_ready);
        Get "/console", Public, anywhere(console::redirect);
        Get "/console/", Public, anywhere(console::index);
        Get "/console/{file}", Public, anywhere(console::file);

        Any "/volumes", Key, anywhere(unsupported::volumes);
        Any "/volumes/{*rest}", Key, anywhere(unsupported::volumes);
        Any "/volumecontent", Key, anywhere(unsupported::volumes);
        Any "/volumecontent/{*rest}", Key, anywhere(unsupported::volumes);
        Any "/secrets", Key, anywhere(unsupported::secrets);
        Any "/secrets/{*rest}", Key, anywhere(unsupported::secrets);
    }
}

async fn document() -> Json<serde_json::Value> {
    Json(openapi::document(&all()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_goes_to_the_node_of_a_sandbox_exactly_if_its_path_names_one() {
        for route in all() {
            let Some(class) = route.answer.class() else { continue };
            let goes_to_owner = matches!(class, Class::Owner | Class::Resume | Class::Delete | Class::Fork);
            assert_eq!(goes_to_owner, route.path.contains("/sandboxes/{id}"), "{:?} {}", route.method, route.path);
        }
    }

    #[test]
    fn only_these_routes_need_no_key_or_are_offered_by_a_node_directly() {
        let paths = |has: fn(crate::auth::Permission) -> bool| -> Vec<_> {
            all().iter().filter(|route| has(route.permission)).map(|route| route.path).collect()
        };
        let keyless = ["/uploads/{hash}", "/health", "/ready", "/console", "/console/", "/console/{file}"];
        assert_eq!(paths(|permission| permission.is_keyless()), keyless);
        assert_eq!(paths(|permission| permission.is_direct()), ["/metrics", "/health", "/ready"]);
    }
}
