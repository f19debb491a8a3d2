//! The web console's files. They hold no data: the page asks the API for it, with the key that its user types.

use axum::response::{IntoResponse, Redirect, Response};
use http::{
    StatusCode,
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE},
};

use crate::{
    error::{Error, Result},
    extract::Path,
};

const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($kind:literal: $($name:literal)*;)*) => {
        &[$($(($name, $kind, include_str!(concat!("../../console/", $name))),)*)*]
    };
}

const FILES: &[(&str, &str, &str)] = files! {
    "text/html": "index.html";
    "text/css": "style.css";
    "image/svg+xml": "icon.svg";
    "text/javascript": "api.js" "main.js" "nodes.js" "page.js" "sandboxes.js" "screen.js" "templates.js" "terminal.js" "tree.js";
};

pub async fn redirect() -> Redirect {
    Redirect::permanent("console/")
}

pub async fn index() -> Result<Response> {
    file(Path("index.html".to_owned())).await
}

pub async fn file(Path(name): Path<String>) -> Result<Response> {
    let missing = || Error::new(StatusCode::NOT_FOUND, "the console has no such file");
    let (_, kind, text) = FILES.iter().find(|file| file.0 == name).ok_or_else(missing)?;
    let headers = [(CONTENT_TYPE, *kind), (CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-cache")];
    Ok((headers, *text).into_response())
}
