//! Each role's router. All are made of the table, and have a gate before every handler, those of errors included.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use aenv_node::Node;
use axum::{
    Router,
    extract::Request,
    middleware::from_fn_with_state,
    routing::{MethodRouter, any, on},
};
use http::{Method, StatusCode, Uri};

use super::{
    call::Call,
    gate::{self, Gate},
    idempotency::IdempotencyLocks,
    route::{Answer, Reads, Route, Verb},
    routes,
    state::{OnAny, OnNode},
    unsupported,
};
use crate::{
    auth::Permission,
    cluster::{Class, Cluster},
    error::Error,
    extract::{Path, sandbox_id},
    shared::Shared,
};

/// A single server's routes, or those that a cluster's node offers its gateways.
pub fn node_router(node: &Node, shared: &Arc<Shared>) -> Router {
    let is_offered = |permission| permission != Permission::Peer || shared.is_cluster_node;
    with_errors(on_node(node, shared, is_offered), shared)
}

/// The routes that a cluster's node offers others than its gateways.
pub fn direct_router(node: &Node, shared: &Arc<Shared>) -> Router {
    let refuse = async || Error::new(StatusCode::UNAUTHORIZED, "this is a cluster's node; send requests to a gateway");
    let paths = on_node(node, shared, Permission::is_direct).into_iter();
    let router = paths.fold(Router::new(), |router, (path, methods)| router.route(path, methods.router));
    router.fallback(refuse).method_not_allowed_fallback(refuse)
}

pub fn gateway_router(cluster: &Arc<Cluster>) -> Router {
    let shared = &cluster.shared;
    let mount = |method, answer| match answer {
        Answer::Anywhere(handler) => handler.mount(method, OnAny { shared: shared.clone() }),
        Answer::Each { gateway, .. } | Answer::Gateway { gateway, .. } => gateway.mount(method, cluster.clone()),
        // The node checks the query and the body, since it may be of a release that knows more fields.
        Answer::Node(class, _) => (forwarder(method, class, cluster.clone()), Reads::ALL),
    };
    with_errors(mount_all(shared, None, |permission| permission != Permission::Peer, mount), shared)
}

fn on_node(node: &Node, shared: &Arc<Shared>, is_offered: impl Fn(Permission) -> bool) -> Paths {
    let state = OnNode { shared: shared.clone(), node: node.clone(), idempotency: IdempotencyLocks::default() };
    mount_all(shared, Some(node), is_offered, |method, answer| match answer {
        Answer::Anywhere(handler) => handler.mount(method, OnAny { shared: shared.clone() }),
        Answer::Node(_, node) | Answer::Each { node, .. } => node.mount(method, state.clone()),
        Answer::Gateway { feature, .. } => {
            (on(method.filter(), async move || unsupported::refusal(feature)), Reads::ALL)
        }
    })
}

fn forwarder(method: Verb, class: Class, cluster: Arc<Cluster>) -> MethodRouter {
    on(method.filter(), move |call: Call, Path(path): Path<HashMap<String, String>>, request: Request| async move {
        let named = path.get("id").map(|id| sandbox_id(id)).or(path.get("volume").map(String::as_str));
        cluster.forward(class, named.unwrap_or_default(), call.caller, request).await
    })
}

type Paths = BTreeMap<&'static str, Methods>;

/// The routes of one path.
#[derive(Default)]
struct Methods {
    router: MethodRouter,
    needs_key: bool,
}

fn mount_all(
    shared: &Arc<Shared>,
    node: Option<&Node>,
    is_offered: impl Fn(Permission) -> bool,
    mount: impl Fn(Verb, Answer) -> (MethodRouter, Reads),
) -> Paths {
    let mut paths = Paths::new();
    for Route { method, path, permission, answer, .. } in routes::all() {
        if !is_offered(permission) {
            continue;
        }
        let makes_sandboxes = answer.class().is_some_and(Class::makes_sandboxes);
        let keeper = node.filter(|_| answer.class().is_some_and(Class::names_a_sandbox)).cloned();
        // An archive may come from a pipe, and `docker save` is silent for minutes while it prepares a large one.
        let is_import = matches!(answer.class(), Some(Class::Import));
        let body_timeout = if is_import { shared.timeouts.idle } else { shared.timeouts.body };
        let (handler, reads) = mount(method, answer);
        // Probes and browsers add parameters of their own to get past caches.
        let reads = if permission.is_keyless() { Reads::ALL } else { reads };
        let gate = Gate { shared: shared.clone(), permission, reads, makes_sandboxes, keeper, body_timeout };
        let methods = paths.entry(path).or_default();
        methods.needs_key |= !permission.is_keyless();
        let gated = handler.route_layer(from_fn_with_state(Arc::new(gate), gate::pass));
        methods.router = std::mem::take(&mut methods.router).merge(gated);
    }
    // Mounting has left the handlers' schemas in this thread's context.
    aide::generate::reset_context();
    paths
}

/// Adds the answers to a wrong path and a wrong method. Without a key, neither shows which routes need one.
fn with_errors(paths: Paths, shared: &Arc<Shared>) -> Router {
    let gated = |handler: MethodRouter, permission| -> MethodRouter {
        let body_timeout = shared.timeouts.body;
        let gate = Gate {
            shared: shared.clone(),
            permission,
            reads: Reads::ALL,
            makes_sandboxes: false,
            keeper: None,
            body_timeout,
        };
        handler.layer(from_fn_with_state(Arc::new(gate), gate::pass))
    };
    let wrong_path = async |method: Method, uri: Uri| {
        Error::new(StatusCode::NOT_FOUND, format!("{method} {} is not a route of this server", uri.path()))
    };
    let wrong_method = async |method: Method, uri: Uri| {
        Error::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
    };
    let mut router = Router::new();
    for (path, methods) in paths {
        let permission = if methods.needs_key { Permission::Read } else { Permission::Public };
        router = router.route(path, methods.router.fallback_service(gated(any(wrong_method), permission)));
    }
    router.fallback_service(gated(any(wrong_path), Permission::Read))
}
