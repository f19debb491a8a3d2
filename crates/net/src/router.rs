//! Where the egress proxy sends a sandbox's diverted connections.

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::blocking;
use crate::dns::Forwarder;
use crate::egress::Egress;
use crate::endpoints::Endpoints;
use crate::namespace::Namespace;
use crate::network::Network;
use crate::options::Options;
use crate::policy::Policy;

/// What the egress proxy needs of a slot.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diverted {
    /// Its connections have passed the sandbox's policy, and are judged again with each packet.
    pub listener: Arc<TcpListener>,
    pub namespace: Namespace,
    pub router: Router,
}

/// Answers for one slot, under whatever policy it has at the time.
#[derive(Clone, Debug)]
pub struct Router {
    names: Names,
    egress: Arc<Egress>,
}

impl Router {
    pub(crate) fn new(network: &Network, egress: Arc<Egress>) -> Self {
        Self { names: Names::of(network), egress }
    }

    fn policy(&self) -> Arc<Policy> {
        self.egress.policy().unwrap_or_default()
    }

    pub(crate) async fn look_up(&self, name: &str) -> Vec<Ipv4Addr> {
        self.names.look_up(name, &self.policy()).await
    }

    /// Whether an address is one that no SOCKS server is asked for, since only the host can say if it is open.
    pub fn is_closed(&self, address: Ipv4Addr) -> bool {
        self.names.options.closed().contains(address)
    }

    /// The allowed name by which the guest found an address, unless its policy allows the address itself.
    pub async fn name_that_opened(&self, address: Ipv4Addr, preferred: Option<String>) -> Result<Option<String>> {
        let (egress, wanted) = (self.egress.clone(), preferred.clone());
        let known = blocking(move || Ok(egress.name_that_opened(address, wanted.as_deref()))).await?;
        // The lookup may have been made under an earlier server.
        let policy = self.policy();
        match preferred.filter(|name| known.is_none() && !policy.allowed.contains(address) && policy.allows(name)) {
            Some(name) => Ok(self.look_up(&name).await.contains(&address).then_some(name)),
            None => Ok(known),
        }
    }

    /// False if the policy denies a destination.
    pub async fn admits(&self, destination: SocketAddrV4) -> Result<bool> {
        let egress = self.egress.clone();
        blocking(move || Ok(egress.admits(destination))).await
    }

    /// Puts a failure among the sandbox's refusals. Without a destination, it was the proxy itself that failed.
    pub fn note_failure(&self, destination: Option<SocketAddrV4>, cause: &str) {
        self.egress.note_proxy_failure(destination, cause);
    }

    /// See [`Network::find_socks_server`].
    pub async fn find_socks_server(&self, host: &str, port: u16) -> Result<Vec<SocketAddrV4>> {
        self.names.find_socks_server(host, port, &self.policy()).await
    }
}

impl Network {
    /// The addresses of a SOCKS server. Fails if it has none, or if one is closed to a sandbox with this policy.
    pub async fn find_socks_server(&self, host: &str, port: u16, policy: &Policy) -> Result<Vec<SocketAddrV4>> {
        Names::of(self).find_socks_server(host, port, policy).await
    }
}

/// Resolves names as a guest's resolver does.
#[derive(Clone, Debug)]
struct Names {
    forwarder: Forwarder,
    endpoints: Arc<Endpoints>,
    options: Arc<Options>,
}

impl Names {
    fn of(network: &Network) -> Self {
        let Network { forwarder, endpoints, options, .. } = network.clone();
        Self { forwarder, endpoints, options }
    }

    async fn look_up(&self, name: &str, policy: &Policy) -> Vec<Ipv4Addr> {
        let name = name.to_ascii_lowercase();
        if !self.endpoints.has_name(&name, policy) {
            return self.forwarder.look_up(&name).await;
        }
        let endpoints = self.endpoints.clone();
        blocking(move || endpoints.resolve(&name)).await.unwrap_or_default()
    }

    async fn find_socks_server(&self, host: &str, port: u16, policy: &Policy) -> Result<Vec<SocketAddrV4>> {
        let found = match host.parse() {
            Ok(address) => vec![address],
            Err(_) => self.look_up(host, policy).await,
        };
        let (closed, openings) = (self.options.closed(), self.endpoints.openings(policy));
        let is_open = |address: &Ipv4Addr| {
            !closed.contains(*address) || openings.iter().any(|opening| opening.admits(*address, port))
        };
        // One message serves for both, so that a client learns nothing of the names in the host's network.
        ensure!(
            !found.is_empty() && found.iter().all(is_open),
            "egressProxy's host {host} does not resolve, or is at a private or closed address; correct it, or have the \
             operator open {host}:{port} as an endpoint"
        );
        Ok(found.into_iter().map(|address| SocketAddrV4::new(address, port)).collect())
    }
}
