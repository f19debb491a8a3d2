//! The web console's files. They hold no data: the page asks the API for it, with the key that its user types.

use axum::{Router, extract::Path, response::Redirect, routing::get};
use http::{
    StatusCode,
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE},
};

use crate::error::Error;

const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($kind:literal: $($name:literal)*;)*) => {
        &[$($(($name, $kind, include_str!(concat!("../console/", $name))),)*)*]
    };
}

const FILES: &[(&str, &str, &str)] = files! {
    "text/html": "index.html";
    "text/css": "style.css";
    "image/svg+xml": "icon.svg";
    "text/javascript": "api.js" "main.js" "nodes.js" "page.js" "sandboxes.js" "screen.js" "templates.js" "terminal.js" "tree.js";
};

pub fn routes() -> Router {
    let file = |name: &str| {
        let missing = || Error::new(StatusCode::NOT_FOUND, "the console has no such file");
        let (_, kind, text) = FILES.iter().find(|file| file.0 == name).ok_or_else(missing)?;
        Ok::<_, Error>(([(CONTENT_TYPE, *kind), (CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-cache")], *text))
    };
    Router::new()
        .route("/console", get(Redirect::permanent("console/")))
        .route("/console/", get(async move || file("index.html")))
        .route("/console/{file}", get(async move |Path(name): Path<String>| file(&name)))
}
