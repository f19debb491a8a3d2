//! The table of routes. Every role's router, a cluster's choice of node, and the OpenAPI document are made of it.

use aenv_node::Node;
use axum::Json;

use super::{
    build_history, builds,
    checkpoints::{self, fleet},
    compose, console, datasets, extension, health, keys, metrics, node_history, nodes, observation, openapi, overview,
    peers,
    route::{Answer, Handler, Route, Verb::*},
    sandboxes, secrets,
    state::OnGateway,
    storage, teams, templates, unsupported,
    volumes::{self, content},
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
        Post "/sandboxes", Write, node(Create, sandboxes::create), "Start a sandbox, as old SDKs do";
        Post "/v2/sandboxes", Write, node(Create, sandboxes::create), "Start a sandbox from a template, a snapshot or an image";
        Post "/sandboxes-cold", Write, node(CreateCold, sandboxes::create_cold), "Boot an image, with no template";
        Post "/sandboxes-compose", Write, node(CreateCold, compose::create), "Start a Compose project as one sandbox";
        Get "/sandboxes", Read, anywhere(sandboxes::list_running), "List all running sandboxes, as old SDKs do";
        Get "/v2/sandboxes", Read, anywhere(sandboxes::list), "List running and paused sandboxes";
        Get "/sandboxes-ended", Read, anywhere(observation::ended), "List the sandboxes that have ended, and are still remembered";
        Get "/sandboxes/metrics", Read, each(observation::latest_metrics, nodes::latest_metrics), "The latest sample of several sandboxes";

        Get "/sandboxes/{id}", Read, anywhere(sandboxes::get), "Describe a sandbox, or say why it has ended";
        Delete "/sandboxes/{id}", Write, node(Delete, sandboxes::delete), "Delete a sandbox";
        Post "/sandboxes/{id}/connect", Write, node(Resume, sandboxes::connect), "Have a sandbox running, as old SDKs do";
        Post "/v2/sandboxes/{id}/connect", Write, node(Resume, sandboxes::connect), "Have a sandbox running, and get its token";
        Post "/sandboxes/{id}/resume", Write, node(Resume, sandboxes::resume), "Resume a paused sandbox";
        Post "/sandboxes/{id}/rollback", Write, node(Resume, sandboxes::rollback), "Return a sandbox to a snapshot";
        Post "/sandboxes/{id}/restore", Write, node(Resume, sandboxes::restore), "Restore a failed sandbox from its last snapshot";
        Post "/sandboxes/{id}/fork", Write, node(Fork, sandboxes::fork), "Fork a sandbox";
        Post "/sandboxes/{id}/pause", Write, node(Owner, sandboxes::pause), "Pause a sandbox";
        Post "/sandboxes/{id}/snapshots", Write, node(Owner, templates::create_snapshot), "Take a snapshot";
        Post "/sandboxes/{id}/timeout", Write, node(Owner, sandboxes::set_timeout), "Move the deadline";
        Post "/sandboxes/{id}/refreshes", Write, node(Owner, sandboxes::refresh), "Extend the deadline";
        Put "/sandboxes/{id}/network", Write, node(Owner, sandboxes::set_network), "Replace the egress policy";
        Get "/sandboxes/{id}/custom-extension-params", Write, anywhere(extension::get), "The parameters that lifecycle hooks are given";
        Patch "/sandboxes/{id}/custom-extension-params", Write, node(Owner, extension::patch), "Have the custom extension change those parameters";
        Put "/sandboxes/{id}/paused-retention", Write, node(Owner, sandboxes::set_retention), "Say how long it is kept while paused";
        Get "/sandboxes/{id}/ports/{port}", Write, node(Owner, traffic::tunnel), "Upgrade to a TCP connection to a port";
        Get "/sandboxes/{id}/metrics", Read, node(Owner, observation::metrics), "A sandbox's use of CPU, memory and disk";
        Get "/sandboxes/{id}/logs", Read, node(Owner, observation::log_with_lines), "A sandbox's log, as old SDKs read it";
        Get "/v2/sandboxes/{id}/logs", Read, node(Owner, observation::log), "A sandbox's events and record, its services' output and the end of its console";
        Get "/sandboxes/{id}/record", Read, node(Owner, observation::record), "What a sandbox has run, been refused and used";
        Get "/sandboxes/{id}/services", Read, node(Owner, compose::services), "List a sandbox's Compose services, or its entrypoint";
        Post "/sandboxes/{id}/services/{name}/stop", Write, node(Owner, compose::stop_service), "Stop one service";
        Get "/sandboxes/{id}/storage", Read, node(Owner, storage::of_sandbox), "Whether a paused sandbox is in the store";

        Get "/overview", Read, anywhere(overview::counts), "Count the sandboxes in each state, and the last hour's ends by cause";
        Get "/sandbox-summaries", Read, anywhere(overview::summaries), "List sandboxes in any state, with their parents and the time they have left";
        Get "/sandboxes/{id}/summary", Read, anywhere(overview::summary), "Describe a sandbox in any state, with its parent and the time it has left";
        Get "/builds-failed", Read, anywhere(overview::failed_builds), "List the latest 100 builds that failed";
        Get "/node-history", Read, each(node_history::of_node, node_history::of_cluster), "The nodes' memory, sandboxes and starts over the last hour";

        Post "/checkpoints", Write, each(checkpoints::create::<Node>, checkpoints::create::<OnGateway>), "Save all the sandboxes that have some metadata";
        Get "/checkpoints", Read, anywhere(checkpoints::list), "List checkpoints";
        Get "/checkpoints/{name}", Read, anywhere(checkpoints::get), "Describe a checkpoint";
        Post "/checkpoints/{name}/restore", Write, each(checkpoints::restore::<Node>, checkpoints::restore::<OnGateway>), "Bring a checkpoint's sandboxes back";
        Delete "/checkpoints/{name}", Write, node(AnyNewerNode, checkpoints::delete), "Delete a checkpoint";
        Post fleet::SAVE_PATH, Peer, node(Owner, fleet::save);
        Post fleet::RECALL_PATH, Peer, node(Resume, fleet::recall);
        Post fleet::DRAFT_PATH, Peer, node(AnyNewerNode, fleet::seal);
        Delete fleet::DRAFT_PATH, Peer, node(AnyNewerNode, fleet::discard);

        Post "/volumes", Write, node(AnyNewerNode, volumes::create), "Make a volume: empty, of an image, or as a copy of another";
        Get "/volumes", Read, anywhere(volumes::list), "List volumes";
        Get "/volumes/{volume}", Read, anywhere(volumes::get), "Describe a volume, and get its token";
        Delete "/volumes/{volume}", Write, node(Volume, volumes::delete), "Delete a volume that no sandbox has mounted";
        Post "/volumes/{volume}/save", Write, node(Volume, volumes::save), "Save what a running sandbox has written to a volume";
        Post "/volumes/{volume}/revert", Write, node(Volume, volumes::revert), "Give up a volume's changes that the store lacks";
        Get "/volumes/{volume}/storage", Read, node(Volume, volumes::storage), "Whether a volume is in the store";
        Get "/volumecontent/{volume}/file", Public, node(Volume, content::read_file);
        Put "/volumecontent/{volume}/file", Public, node(Volume, content::write_file);
        Get "/volumecontent/{volume}/dir", Public, node(Volume, content::list);
        Post "/volumecontent/{volume}/dir", Public, node(Volume, content::make_directory);
        Get "/volumecontent/{volume}/path", Public, node(Volume, content::look_at);
        Patch "/volumecontent/{volume}/path", Public, node(Volume, content::change);
        Delete "/volumecontent/{volume}/path", Public, node(Volume, content::remove);
        Put "/volumecontent/{volume}/archive", Public, node(Volume, content::unpack);

        Get "/snapshots", Read, anywhere(templates::list_snapshots), "List snapshots";
        Get "/snapshots/{name}", Read, anywhere(templates::get_snapshot), "Describe a snapshot";
        Delete "/snapshots/{name}", Write, node(AnyNode, templates::delete_snapshot), "Delete snapshots, and no template's own build";
        Get "/templates", Read, anywhere(datasets::all_templates), "List all templates, as old SDKs and E2B's CLI do";
        Get "/v2/templates", Read, anywhere(datasets::templates), "List templates";
        Get "/v2/templates/{name}", Read, anywhere(builds::detail), "Describe a template";
        Get "/templates/{name}", Read, anywhere(build_history::template), "Describe a template, with its builds";
        Get "/templates/aliases/{name}", Read, anywhere(builds::alias), "Find a template by name";
        Post "/templates/pull", Write, node(Pull, templates::pull), "Make a template of an image in a registry";
        Post "/templates/import", Write, node(Import, templates::import), "Make a template of the OCI layout or `docker save` archive in the body";
        Delete "/templates/{name}", Write, node(AnyNode, templates::delete), "Delete a template, a tag, a snapshot or an image";
        Patch "/v2/templates/{name}", Write, node(AnyNewerNode, templates::publish), "Publish a template to all teams, or end that";
        Patch "/templates/{name}", Write, node(AnyNewerNode, templates::publish), "Publish a template, as old clients do";
        // A template can have any name, these included.
        Get "/templates/pull", Read, anywhere(|catalog, query| build_history::template_named(catalog, query, "pull"));
        Get "/templates/import", Read, anywhere(|catalog, query| build_history::template_named(catalog, query, "import"));
        Get "/templates/tags", Read, anywhere(|catalog, query| build_history::template_named(catalog, query, "tags"));
        Delete "/templates/pull", Write, node(AnyNode, |node, call| templates::delete_named(node, call, "pull"));
        Delete "/templates/import", Write, node(AnyNode, |node, call| templates::delete_named(node, call, "import"));
        Put "/templates/{name}/labels", Write, node(AnyNewerNode, datasets::change_labels), "Set or remove a template's labels";
        Get "/images", Read, anywhere(datasets::images), "List the images that were started by name";
        Put "/pulls/{pull}", Write, node(AnyNewerNode, datasets::pull), "Make templates of a list of images, in the background";
        Get "/pulls/{pull}", Read, anywhere(datasets::pull_status), "How far a list's pull is, and each image's outcome";
        Delete "/pulls/{pull}", Write, anywhere(datasets::cancel_pull), "Stop pulling a list";
        Get "/templates/{name}/tags", Read, anywhere(builds::tags), "List a template's tags";
        Post "/templates/tags", Write, node(AnyNode, builds::assign_tags), "Tag a build";
        Delete "/templates/tags", Write, node(AnyNode, builds::remove_tags), "Remove tags";
        Get "/templates/{name}/storage", Read, node(AnyNode, storage::of_template), "Whether a template or a snapshot is in the store";
        Post "/templates/{name}/push", Write, node(AnyNode, storage::push), "Publish a root filesystem as an overlaybd image";

        Post "/v3/templates", Write, node(AnyNode, builds::announce), "Announce a build";
        Post "/v2/templates", Write, node(AnyNode, builds::announce_older), "Announce a build, as old SDKs do";
        Get "/templates/{name}/files/{hash}", Write, node(AnyNode, builds::offer_upload), "Get a URL to upload a build's files to";
        Get "/uploads/{hash}", Write, node(AnyNewerNode, builds::offer_upload_alone), "Get a URL to upload a Compose project's files to";
        Put "/uploads/{hash}", Public, node(AnyNode, builds::upload);
        Post "/v2/templates/{name}/builds/{build}", Write, node(Build, builds::start), "Start a build";
        Post "/images/config", Write, node(AnyNewerNode, builds::image_config), "The configuration of an image or a template";
        Post "/compose/build", Write, node(Build, compose::build), "Build a Compose project's images, and save it as a template";
        Get "/builds", Read, anywhere(builds::under_way), "List the builds that run or wait";
        Get "/templates/{name}/builds", Read, anywhere(builds::list), "List a template's builds";
        Get "/templates/{name}/builds/{build}/status", Read, anywhere(builds::progress), "A build's status and log";
        Get "/templates/{name}/builds/{build}/logs", Read, anywhere(build_history::log), "A build's log, by time";
        Delete "/templates/{name}/builds/{build}/builder", Write, anywhere(builds::cancel), "Cancel a build";
        Put "/templates/{name}/builds/{build}/builder", Write, anywhere(unsupported::buildkit);

        Post "/store/import", Admin, node(AnyNewerNode, storage::import), "Add what the store holds to the catalog";
        Post "/store/gc", Admin, node(AnyNode, storage::collect), "Remove what nothing refers to from the store";
        Get "/store/usage", Admin, anywhere(datasets::store_use), "What takes the store's space";
        Get "/cache", Read, each(nodes::own_cache, nodes::cache), "The cache's use and counts";
        Get "/usage", Read, each(nodes::own_usage, nodes::usage), "What the running sandboxes take of their hosts";
        Get "/nodes", Read, each(nodes::own_entry, nodes::list), "List the nodes";
        Get "/nodes/{id}", Read, each(nodes::own_detail, nodes::detail), "Describe a node";
        Post "/nodes/{id}/drain", Admin, gateway(nodes::drain, unsupported::DRAINING), "Move a cluster's node's sandboxes away";
        Delete "/nodes/{id}/drain", Admin, gateway(nodes::drain, unsupported::DRAINING), "Let a drained node take work again";
        Get RUNNING_PATH, Peer, node(AnyNode, peers::running);
        Post ARRIVE_PATH, Peer, node(Owner, peers::arrive);
        Get BLOB_PATH, Peer, node(AnyNode, peers::blob);

        Post "/secrets", Write, node(AnyNewerNode, secrets::create), "Make a secret";
        Get "/secrets", Read, node(AnyNewerNode, secrets::list), "List secrets, without their values";
        Get "/secrets/{name}", Read, node(AnyNewerNode, secrets::get), "Describe a secret";
        Post "/secrets/{name}", Write, node(AnyNewerNode, secrets::update), "Give a secret a new value";
        Delete "/secrets/{name}", Write, node(AnyNewerNode, secrets::delete), "Delete a secret";

        Get "/teams", Read, anywhere(teams::list), "List teams, with their quotas and what they use of them";
        Post "/teams", Admin, anywhere(teams::create), "Make a team";
        Patch "/teams/{name}", Admin, node(AnyNewerNode, teams::update), "Change a team's quota";
        Delete "/teams/{name}", Admin, node(AnyNewerNode, teams::delete), "Delete a team that has nothing left, and its keys";
        Get "/usage/report", Read, node(AnyNewerNode, teams::usage), "What teams have used over a period";
        Get "/audit", Read, anywhere(teams::audit), "Which key asked for which change";
        Get "/keys", Admin, anywhere(keys::list), "List the API keys";
        Post "/keys", Admin, anywhere(keys::create), "Make an API key";
        Delete "/keys/{id}", Admin, anywhere(keys::revoke), "Revoke an API key";
        Get "/openapi.json", Read, anywhere(document), "This document";
        Get "/metrics", Scrape, each(metrics::of_node, metrics::of_gateway), "This process's metrics, for Prometheus";
        Get "/health", Probe, anywhere(health::alive);
        Get "/ready", Probe, each(health::node_is_ready, health::gateway_is_ready);
        Get "/console", Public, anywhere(console::redirect);
        Get "/console/", Public, anywhere(console::index);
        Get "/console/{file}", Public, anywhere(console::file);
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
            let goes_to_owner = class.names_a_sandbox();
            assert_eq!(goes_to_owner, route.path.contains("/sandboxes/{id}"), "{:?} {}", route.method, route.path);
        }
    }

    /// The end-to-end test of roles and teams walks the OpenAPI document, so it misses what that leaves out.
    #[test]
    fn every_route_that_takes_a_key_is_in_the_document() {
        let is_missing = |route: &&Route| route.permission.role().is_some() && route.summary.is_none();
        let missing = Vec::from_iter(all().iter().filter(is_missing).map(|route| route.path));
        let named_like_routes = ["pull", "import", "tags", "pull", "import"].map(|name| format!("/templates/{name}"));
        assert_eq!(missing[..5], named_like_routes);
        assert_eq!(missing[5..], ["/templates/{name}/builds/{build}/builder"], "it only refuses");
    }

    #[test]
    fn only_these_routes_need_no_key_or_are_offered_by_a_node_directly() {
        let paths = |has: fn(crate::auth::Permission) -> bool| -> Vec<_> {
            all().iter().filter(|route| has(route.permission)).map(|route| route.path).collect()
        };
        let keyless = ["/uploads/{hash}", "/health", "/ready", "/console", "/console/", "/console/{file}"];
        // The content routes take a volume's token, which their handlers ask for with `Opened`.
        let mut found = paths(|permission| permission.is_keyless());
        found.retain(|path| !path.starts_with(content::PREFIX));
        assert_eq!(found, keyless);
        assert_eq!(paths(|permission| permission.is_direct()), ["/metrics", "/health", "/ready"]);
    }
}
