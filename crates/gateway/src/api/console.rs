//! The web console's files. They hold no data: the page asks the API for it, with the key that its user types.

use axum::response::{IntoResponse, Redirect, Response};
use http::{
    StatusCode,
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
};

use crate::{
    error::{Error, Result},
    extract::Path,
};

/// xterm.js makes `style` elements and attributes, and takes no nonce. No text can become markup or a script, since
/// Trusted Types are required and none may be made.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($directory:expr, $($name:literal)*) => {
        &[$(($name, include_str!(concat!($directory, "/", $name))),)*]
    };
}

const OWN: &[(&str, &str)] = files! {
    "../../console",
    "index.html" "style.css" "icon.svg" "actions.js" "agent.js" "api.js" "dom.js" "files.js" "format.js" "history.js"
    "libraries.js" "lineage.js" "log.js" "main.js" "nodes.js" "overview.js" "plot.js" "record.js" "sandbox.js"
    "sandboxes.js" "shell.js" "teams.js" "templates.js" "terminal.js" "volumes.js" "widgets.js"
};

/// From the build script, which leaves them empty if npm is missing.
const LIBRARIES: &[(&str, &str)] = files! {
    env!("OUT_DIR"),
    "anser.js" "licenses.txt" "uplot.css" "uplot.js" "xterm.css" "xterm.js" "xterm-fit.js"
};

pub async fn redirect() -> Redirect {
    Redirect::permanent("console/")
}

pub async fn index() -> Result<Response> {
    file(Path("index.html".to_owned())).await
}

pub async fn file(Path(name): Path<String>) -> Result<Response> {
    let missing = |message| Error::new(StatusCode::NOT_FOUND, message);
    let found = OWN.iter().chain(LIBRARIES).find(|(known, _)| *known == name);
    let (_, text) = found.ok_or_else(|| missing("the console has no such file"))?;
    if text.is_empty() {
        return Err(missing("this aenv was built without the console's libraries; install npm, and build it again"));
    }
    let headers = [
        (CONTENT_TYPE, content_type(&name)),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CONTENT_SECURITY_POLICY, POLICY),
        (CACHE_CONTROL, "no-cache"),
    ];
    Ok((headers, *text).into_response())
}

fn content_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_libraries_are_built_in() {
        for (name, text) in LIBRARIES {
            assert!(!text.is_empty(), "{name} is missing; install npm, and see the build's warning");
        }
    }

    #[test]
    fn every_file_of_the_page_is_served() {
        for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/console")).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            let is_of_the_page = !content_type(&name).starts_with("text/plain");
            assert_eq!(OWN.iter().any(|(known, _)| *known == name), is_of_the_page, "{name}");
        }
    }
}
