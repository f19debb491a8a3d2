//! One node's requests for another's blobs. It knows the cluster's secret, so it asks as a gateway would.

use std::io;

use aenv_catalog::Report;
use aenv_node::Peers;
use axum::{body::Body, extract::Request};
use futures::future::BoxFuture;
use uuid::Uuid;

use super::connection::{Connection, Outcome};
use crate::auth::{BLOB_PATH, PeerHeader};

pub struct PeerBlobs {
    pub secret: String,
}

impl Peers for PeerBlobs {
    fn read_blob<'a>(&'a self, node: &'a Report, blob: Uuid) -> BoxFuture<'a, io::Result<Body>> {
        Box::pin(async move {
            let path = BLOB_PATH.replace("{blob}", &blob.to_string());
            let request = Request::get(path).body(Body::empty()).map_err(io::Error::other)?;
            match Connection::new(node, &self.secret).send(request, PeerHeader::default()).await {
                Outcome::Answered(reply) if reply.status().is_success() => Ok(Body::new(reply.into_body())),
                Outcome::Answered(reply) | Outcome::Refused(reply) => {
                    Err(io::Error::other(format!("it answered {}", reply.status())))
                }
                Outcome::Unreachable(cause) | Outcome::Broken(cause) => Err(io::Error::other(cause)),
            }
        })
    }
}
