//! The OpenAPI document, made of the routes and their handlers' types.

use aide::{
    axum::ApiRouter,
    openapi::{OpenApi, ReferenceOr},
    transform::TransformPathItem,
};
use serde_json::{Value, json};

use crate::{cluster, routes};

/// A router of documented routes, each given as `method path => handler, summary;`.
macro_rules! api {
    ($($method:ident $path:literal => $handler:expr, $summary:literal;)*) => {
        aide::axum::ApiRouter::new()
            $(.api_route_with($path, aide::axum::routing::$method($handler), |item| $crate::openapi::summarize(item, $summary)))*
    };
}
pub(crate) use api;

pub fn summarize<'a>(mut item: TransformPathItem<'a>, summary: &str) -> TransformPathItem<'a> {
    let methods = item.inner_mut();
    for operation in [&mut methods.get, &mut methods.post, &mut methods.put, &mut methods.delete].into_iter().flatten()
    {
        operation.summary = Some(summary.to_owned());
    }
    item
}

pub fn document() -> Value {
    fn finish<S: Clone + Send + Sync + 'static>(router: ApiRouter<S>) -> OpenApi {
        let mut part = OpenApi::default();
        let _ = router.finish_api(&mut part);
        part
    }
    aide::generate::reset_context();
    // Finishing one takes the schemas of all, which must be made first to get names of their own.
    let (node, catalog, cluster) = (routes::of_node(), routes::of_catalog(), cluster::routes());
    let mut whole = finish(node);
    let paths = &mut whole.paths.get_or_insert_default().paths;
    for (path, item) in [finish(catalog), finish(cluster)].into_iter().flat_map(|part| part.paths.unwrap_or_default()) {
        match (paths.get_mut(&path), item) {
            (Some(ReferenceOr::Item(known)), ReferenceOr::Item(item)) => known.merge_with(item),
            (_, item) => drop(paths.insert(path, item)),
        }
    }

    let mut document = json!(whole);
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let parameter = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
        item["parameters"] = names.map(parameter).collect();
    }
    document["info"] = json!({"title": "aenv", "version": env!("CARGO_PKG_VERSION")});
    document["components"]["securitySchemes"] = json!({"key": {"type": "apiKey", "in": "header", "name": "X-API-Key"}});
    document["security"] = json!([{"key": []}]);
    document
}
