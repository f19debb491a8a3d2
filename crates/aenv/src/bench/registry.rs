//! A registry in memory, with any number of small images on one base.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use axum::{
    Router,
    body::Bytes,
    extract::{Path, State},
    response::IntoResponse,
    routing::get,
};
use http::{StatusCode, header::CONTENT_TYPE};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio_util::task::AbortOnDropHandle;

use super::archives::{Filler, append};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const BASE_BYTES: usize = 8 << 20;
const OWN_BYTES: usize = 16 << 10;

/// Manifests and blobs alike, by digest or tag.
type Contents = HashMap<String, Bytes>;

pub struct Registry {
    pub images: Vec<String>,
    _server: AbortOnDropHandle<()>,
}

impl Registry {
    pub async fn serve(count: usize) -> Result<Self> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let mut contents = Contents::new();
        let base = add(&mut contents, "layer.v1.tar", layer("base", BASE_BYTES, 0)?);
        let mut images = Vec::new();
        for number in 1..=count {
            let own = add(&mut contents, "layer.v1.tar", layer("own", OWN_BYTES, number as u64)?);
            let rootfs = json!({"type": "layers", "diff_ids": [base["digest"], own["digest"]]});
            let config = json!({"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs});
            let config = add(&mut contents, "config.v1+json", config.to_string().into());
            let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [base, own]});
            add(&mut contents, "manifest.v1+json", manifest.to_string().into());
            contents.insert(number.to_string(), manifest.to_string().into());
            images.push(format!("{address}/task:{number}"));
        }
        let routes = Router::new().route("/v2/", get(())).route("/v2/task/{kind}/{name}", get(answer));
        let routes = routes.with_state(Arc::new(contents));
        let server = tokio::spawn(async move { drop(axum::serve(listener, routes).await) });
        Ok(Self { images, _server: AbortOnDropHandle::new(server) })
    }
}

async fn answer(
    State(contents): State<Arc<Contents>>,
    Path((kind, name)): Path<(String, String)>,
) -> impl IntoResponse {
    let content = contents.get(&name).ok_or(StatusCode::NOT_FOUND)?;
    let media_type = if kind == "manifests" { MANIFEST } else { "application/octet-stream" };
    Ok::<_, StatusCode>(([(CONTENT_TYPE, media_type)], [("docker-content-digest", digest(content))], content.clone()))
}

fn layer(name: &str, size: usize, seed: u64) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    append(&mut archive, name, size as u64, Filler(seed).bytes(size).as_slice())?;
    Ok(archive.into_inner()?)
}

/// Returns its descriptor.
fn add(contents: &mut Contents, kind: &str, content: Vec<u8>) -> Value {
    let digest = digest(&content);
    let descriptor =
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": content.len()});
    contents.insert(digest, content.into());
    descriptor
}

fn digest(content: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}
