//! The OpenAPI document, made of the routes and their handlers' types.

use aide::{axum::ApiRouter, openapi::OpenApi};
use serde_json::{Value, json};

use super::route::Route;

pub fn document(routes: &[Route]) -> Value {
    aide::generate::reset_context();
    let mut paths = json!({});
    for route in routes {
        let Some(summary) = route.summary else { continue };
        let mut operation = aide::generate::in_context(|context| route.answer.describe(context));
        operation.summary = Some(summary.to_owned());
        operation.extensions.extend(route.permission.role().map(|role| ("x-least-role".to_owned(), json!(role))));
        let names = route.path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let parameter = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
        paths[route.path]["parameters"] = names.map(parameter).collect();
        paths[route.path][format!("{:?}", route.method).to_lowercase()] = json!(operation);
    }
    // Finishing any router moves the schemas that the operations refer to from the context into the document.
    let mut schemas = OpenApi::default();
    let _ = ApiRouter::<()>::new().finish_api(&mut schemas);

    let mut document = json!(schemas);
    document["paths"] = paths;
    document["info"] = json!({"title": "aenv", "version": env!("CARGO_PKG_VERSION")});
    document["components"]["securitySchemes"] = json!({"key": {"type": "apiKey", "in": "header", "name": "X-API-Key"}});
    document["security"] = json!([{"key": []}]);
    document
}
