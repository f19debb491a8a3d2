//! One sandbox, as the proxy has it.

use std::{net::SocketAddrV4, sync::Arc, time::Duration};

use aenv_api::egress::Proxying;
use aenv_net::Namespace;
use anyhow::Result;
use serde_json::Value;
use tokio::sync::{Semaphore, watch};

use crate::{
    authority::{Authority, Signer},
    protocol::{Answer, Question},
    questions::Node,
    trust::Verifier,
};

pub const MOST_CONNECTIONS: usize = 1024;
/// HTTP/2 has many in one connection.
pub const MOST_REQUESTS: usize = 1024;
/// For each of a TCP connection, a TLS handshake, and a SOCKS exchange with the outside.
pub const OUTBOUND_PATIENCE: Duration = Duration::from_secs(30);

pub struct Sandbox {
    pub namespace: Namespace,
    pub node: Node,
    pub settings: watch::Sender<Arc<Settings>>,
    /// The host's roots, as the latest server found them.
    pub roots: watch::Receiver<Verifier>,
    pub connections: Arc<Semaphore>,
    pub requests: Arc<Semaphore>,
}

impl Sandbox {
    pub fn new(namespace: Namespace, node: Node, settings: Arc<Settings>, roots: watch::Receiver<Verifier>) -> Self {
        Self {
            namespace,
            node,
            settings: watch::Sender::new(settings),
            roots,
            connections: Arc::new(Semaphore::new(MOST_CONNECTIONS)),
            requests: Arc::new(Semaphore::new(MOST_REQUESTS)),
        }
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// Returns once its SOCKS server is not the one in `settings`.
    pub async fn until_rerouted(&self, settings: &Settings) {
        let mut changes = self.settings.subscribe();
        while self.settings().proxying.socks == settings.proxying.socks {
            let _sender_outlives_this = changes.changed().await;
        }
    }

    /// Whether the policy has come to deny a destination since `settings` were the latest. The kernel sees to all
    /// connections but tunnels, whose destinations it does not know.
    pub async fn denies_since(&self, settings: &Arc<Settings>, destination: SocketAddrV4) -> bool {
        let may_be = settings.proxying.socks.is_some() && !Arc::ptr_eq(settings, &self.settings());
        may_be && matches!(self.node.ask(&Question::Admits(destination)).await, Ok(Answer::Verdict(false)))
    }

    /// Returns once [`Self::denies_since`] holds.
    pub async fn until_denied(&self, settings: &Arc<Settings>, destination: SocketAddrV4) {
        let mut changes = self.settings.subscribe();
        while !self.denies_since(settings, destination).await {
            let _sender_outlives_this = changes.changed().await;
        }
    }

    pub fn roots(&self) -> Verifier {
        self.roots.borrow().clone()
    }
}

pub struct Settings {
    pub proxying: Proxying,
    /// Present if there are header rules.
    pub signer: Option<Signer>,
    /// Takes the place of the host's roots for the SOCKS server.
    pub socks_roots: Option<Verifier>,
}

impl Settings {
    pub fn new(rules: &Value, socks: &Value, authority: Option<&Authority>) -> Result<Self> {
        let proxying = Proxying::parse(rules, socks)?;
        let socks_roots = proxying.socks.as_ref().map_or(Ok(None), Verifier::of_socks)?;
        Ok(Self { proxying, signer: authority.map(Authority::signer).transpose()?, socks_roots })
    }
}
