//! Asking several nodes the same question.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{body::Body, extract::Request};
use futures::StreamExt;
use serde::de::DeserializeOwned;

use super::{
    connection::{Outcome, read},
    state::Cluster,
    view::Peer,
};
use crate::auth::{PeerHeader, RUNNING_PATH};

const NODES_AT_ONCE: usize = 64;
const ANSWER_WITHIN: Duration = Duration::from_secs(6);
/// How often the nodes are asked what they run, at most.
const ROLL_CALL_APART: Duration = Duration::from_secs(5);

impl Cluster {
    /// The answers of those of the nodes that give one in time.
    pub async fn ask_all<T: DeserializeOwned>(&self, peers: Vec<Arc<Peer>>, path: &str) -> Vec<(Arc<Peer>, T)> {
        self.ask_all_within(peers, path, ANSWER_WITHIN).await
    }

    pub async fn ask_all_within<T: DeserializeOwned>(
        &self,
        peers: Vec<Arc<Peer>>,
        path: &str,
        patience: Duration,
    ) -> Vec<(Arc<Peer>, T)> {
        let ask = |peer: Arc<Peer>| async move {
            let answer = async {
                match peer.connection.send(Request::get(path).body(Body::empty()).ok()?, PeerHeader::default()).await {
                    Outcome::Answered(response) if response.status().is_success() => {
                        read(response.map(Body::new)).await.ok()
                    }
                    _ => None,
                }
            };
            let answer = tokio::time::timeout(patience, answer).await.ok()??;
            Some((peer, answer))
        };
        let answers: Vec<_> = futures::stream::iter(peers).map(ask).buffer_unordered(NODES_AT_ONCE).collect().await;
        answers.into_iter().flatten().collect()
    }

    /// Learns from the nodes where sandboxes run, for when the catalog is away.
    pub(super) async fn call_roll(&self) {
        let mut last = self.locations.last_roll_call.lock().await;
        if last.is_some_and(|last| last.elapsed() < ROLL_CALL_APART) {
            return;
        }
        let peers = self.view().live.values().cloned().collect();
        for (peer, running) in self.ask_all::<Vec<(String, i64)>>(peers, RUNNING_PATH).await {
            for (id, generation) in running {
                if self.locations.get(&id).is_none_or(|(_, known)| known < generation) {
                    self.locations.put(&id, &peer, generation);
                }
            }
        }
        *last = Some(Instant::now());
    }
}
