//! One sandbox's place on the network.

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::link::TAP_NAME;
use anyhow::{Context, Result, bail, ensure};
use rustix::net::netdevice::name_to_index;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::conntrack::{self, Sweeper};
use crate::diversion::Diversion;
use crate::dns::{Forwarder, Resolver};
use crate::egress::Egress;
use crate::home::{Home, SLOTS};
use crate::namespace::Namespace;
use crate::netlink::Netlink;
use crate::network::Network;
use crate::observer::Observer;
use crate::policy::Policy;
use crate::pool::Lease;
use crate::route::{self, End};
use crate::router::{Diverted, Router};
use crate::{blocking, slot_rules};

/// The veth's end inside the namespace.
pub(crate) const VETH_NAME: &str = "host0";
const HOST_MAC: [u8; 6] = [0x02, 0xae, 0, 0, 1, 1];
const SLOT_MAC: [u8; 6] = [0x02, 0xae, 0, 0, 1, 2];
/// How long a change of policy waits for the addresses of its domains.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(2);

/// A namespace with a tap, a way out and a resolver. Dropping it stops the resolver and closes its three descriptors,
/// but a hypervisor in the namespace keeps the rest working.
#[derive(Debug)]
pub struct Slot {
    home: Home,
    namespace: Namespace,
    resolver: AbortOnDropHandle<()>,
    egress: Arc<Egress>,
    forwarder: Forwarder,
    router: Router,
    /// The lookups of the policy's domains that are still under way.
    lookups: JoinSet<()>,
    /// The [audiences](crate::audience) that its link is in, which is unknown in an adopted slot.
    audiences: Option<u32>,
    lease: Lease,
    sweeper: Arc<Sweeper>,
}

impl Slot {
    /// The number to record, and to pass to [`Network::adopt_slot`] after a restart.
    pub fn index(&self) -> u32 {
        self.lease.index
    }

    /// The namespace's address on its link to the host, from which the guest's traffic comes.
    pub fn address(&self) -> Ipv4Addr {
        self.home.slot_address(self.index())
    }

    /// Where the hypervisor must run.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub fn observer(&self) -> Observer {
        Observer { namespace: self.namespace.clone(), egress: self.egress.clone() }
    }

    /// What the egress proxy needs, once a policy has had header rules or a SOCKS server. Connections wait in the
    /// listener until it is served.
    pub fn diverted(&self) -> Option<Diverted> {
        let listener = self.egress.listener()?;
        Some(Diverted { listener, namespace: self.namespace.clone(), router: self.router.clone() })
    }

    /// Puts a policy in force for every packet, those of established connections included, or changes nothing. This
    /// costs nothing where the policy is in force already, as the open one is in a new slot.
    pub async fn enforce(&mut self, policy: Policy) -> Result<()> {
        self.install(policy, Vec::new(), false).await
    }

    /// Like [`Self::enforce`], for a guest that is running. It first finds the addresses of the policy's domains, so
    /// that connections to them carry on.
    pub async fn change_policy(&mut self, policy: Policy) -> Result<()> {
        let (mut lookups, mut found) = (JoinSet::new(), Vec::new());
        for name in policy.exact_names().map(str::to_owned) {
            let forwarder = self.forwarder.clone();
            lookups.spawn(async move { (forwarder.look_up(&name).await, name) });
        }
        let deadline = tokio::time::Instant::now() + LOOKUP_PATIENCE;
        while let Ok(Some(Ok((addresses, name)))) = tokio::time::timeout_at(deadline, lookups.join_next()).await {
            found.extend(addresses.into_iter().map(|address| (name.clone(), address)));
        }
        self.install(policy, found, true).await
    }

    async fn install(&mut self, policy: Policy, found: Vec<(String, Ipv4Addr)>, is_change: bool) -> Result<()> {
        let audiences = self.egress.endpoints().audiences().bits(&policy);
        let lost = self.egress.lost_under(&policy);
        if self.egress.policy().is_none_or(|present| *present != policy) {
            self.restrict(policy, found, is_change).await?;
        }
        if self.audiences == Some(audiences) {
            return Ok(());
        }
        let (link, address) = (self.home.link(self.index()), self.home.slot_address(self.index()));
        let join = blocking(move || {
            let mut host = Netlink::route()?;
            let link = name_to_index(&host, &link)?;
            host.request([route::set_group(link, audiences)])?;
            // The host judges only a connection's first packet. Forgotten, the next one counts as that.
            if !lost.spans().is_empty() {
                conntrack::forget_between(address, |destination| lost.contains(destination))?;
            }
            Ok(())
        });
        join.await.context("cannot open or close a guest's endpoints")?;
        self.audiences = Some(audiences);
        Ok(())
    }

    async fn restrict(&mut self, policy: Policy, found: Vec<(String, Ipv4Addr)>, is_change: bool) -> Result<()> {
        let is_missing = |name: &&str| !found.iter().any(|(known, _)| known == name);
        let missing: Vec<String> = policy.exact_names().filter(is_missing).map(str::to_owned).collect();
        let ruled = Vec::from_iter(policy.exact_ruled_names().map(str::to_owned));
        let egress = self.egress.clone();
        blocking(move || Ok(egress.enforce(policy, found, is_change)?))
            .await
            .context("cannot install the network policy; check that `modprobe nft_reject_ipv4` works")?;
        // A restored guest may remember addresses, and so not ask for them.
        self.lookups = JoinSet::new();
        for name in missing {
            let (forwarder, egress) = (self.forwarder.clone(), self.egress.clone());
            self.lookups.spawn(async move {
                let addresses = forwarder.look_up(&name).await;
                let _logged = egress.open_name(name, addresses).await;
            });
        }
        for name in ruled {
            let (router, egress) = (self.router.clone(), self.egress.clone());
            self.lookups.spawn(async move {
                let addresses = router.look_up(&name).await;
                let _logged = egress.sort_name(name, addresses).await;
            });
        }
        Ok(())
    }

    /// Takes away the guest's way out and its resolver, for good. No policy does that, since the operator's endpoints
    /// are open under all of them. The host can still connect to the guest.
    pub async fn isolate(&mut self) -> Result<()> {
        self.resolver.abort();
        let link = self.home.link(self.index());
        blocking(move || Ok(Netlink::route()?.request_ignoring(libc::ENODEV, route::delete_link(&link))?))
            .await
            .context("cannot take a guest off the network")
    }

    /// Disconnects the namespace from the host now, and frees the index. A failure is logged: the link then goes when
    /// the namespace does, and the index is cleaned before its next use.
    pub async fn release(mut self) {
        let index = self.index();
        let result = blocking(move || {
            Netlink::route()?.request_ignoring(libc::ENODEV, route::delete_link(&self.home.link(index)))?;
            self.sweeper.forget(self.home.slot_address(index))?;
            self.lease.clean = true;
            // Moves the whole slot in here, where otherwise the closure would take copies of three fields.
            drop(self);
            Ok(())
        });
        if let Err(error) = result.await {
            tracing::warn!(index, "cannot release a network slot: {error:#}");
        }
    }

    /// On failure the namespace is dropped, which takes the veth with it.
    pub(crate) fn create(network: &Network) -> Result<Self> {
        let (home, mut host) = (network.home, Netlink::route()?);
        let namespace = Namespace::create(network.mtu())?;
        let lease = add_veth(network, &mut host, &namespace)?;
        let name = home.link(lease.index);
        let (host_address, slot_address) = (home.host_address(lease.index), home.slot_address(lease.index));

        let (mut inside, mut netfilter) = namespace.enter(|| Ok((Netlink::route()?, Netlink::netfilter()?)))?;
        let (tap, veth) = (name_to_index(&inside, TAP_NAME)?, name_to_index(&inside, VETH_NAME)?);
        slot_rules::install(&mut netfilter, tap, veth, slot_address, network.bounds, &network.options.closed())
            .context(
                "cannot install a sandbox's firewall rules; check that `modprobe -a nft_nat nft_ct nft_limit` works",
            )?;

        route::disable_ipv6(&name)?;
        let outer = route::bring_up(name_to_index(&host, &name)?, host_address, 31, slot_address, SLOT_MAC);
        host.request(outer).with_context(|| format!("cannot configure {name}"))?;
        let inner = route::bring_up(veth, slot_address, 31, host_address, HOST_MAC);
        inside
            .request(inner.into_iter().chain([route::add_default_route(host_address)]))
            .with_context(|| format!("cannot configure the other end of {name}"))?;
        // The host's end came up without a carrier, and looking at it makes the kernel notice that it has one now.
        route::link(&mut host, &name)?;
        let egress = Egress::unrestricted(namespace.clone(), network.endpoints.clone(), Diversion::new(network));
        Self::start(network, lease, namespace, egress, Some(0))
    }

    pub(crate) fn adopt(network: &Network, index: u32, namespace: Namespace) -> Result<Self> {
        let name = network.home.link(index);
        let lost = || format!("the sandbox's namespace is not connected to {name}; pause and resume it, or delete it");
        let outer = route::link(&mut Netlink::route()?, &name).with_context(lost)?;
        let inner = namespace.enter(|| route::link(&mut Netlink::route()?, VETH_NAME)).with_context(lost)?;
        ensure!(inner.peer == Some(outer.index), lost());
        let mut lease = network.pool.take(index).with_context(|| format!("network slot {index} is already held"))?;
        lease.clean = false;
        let egress = Egress::adopt(namespace.clone(), network.endpoints.clone(), Diversion::new(network))?;
        Self::start(network, lease, namespace, egress, None)
    }

    fn start(
        network: &Network,
        lease: Lease,
        namespace: Namespace,
        egress: Egress,
        audiences: Option<u32>,
    ) -> Result<Self> {
        let (forwarder, egress) = (network.forwarder.clone(), Arc::new(egress));
        let resolver = Resolver { forwarder: forwarder.clone(), egress: egress.clone() };
        let resolver = resolver.start(&namespace).context("cannot start a sandbox's resolver")?;
        let sweeper = network.sweeper.clone();
        Ok(Self {
            home: network.home,
            namespace,
            resolver,
            router: Router::new(network, egress.clone()),
            egress,
            forwarder,
            lookups: JoinSet::new(),
            audiences,
            lease,
            sweeper,
        })
    }
}

/// Joins the namespace to the host under the first index whose link does not exist.
fn add_veth(network: &Network, host: &mut Netlink, namespace: &Namespace) -> Result<Lease> {
    for _ in 0..SLOTS {
        let Some(mut lease) = network.pool.next() else { break };
        let was_clean = std::mem::take(&mut lease.clean);
        let name = network.home.link(lease.index);
        let (here, there) = (End { name: &name, mac: HOST_MAC }, End { name: VETH_NAME, mac: SLOT_MAC });
        match host.request([route::add_veth(here, there, namespace.as_fd(), network.mtu())]) {
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => continue,
            result => result.with_context(|| format!("cannot create {name}; check that `modprobe veth` works"))?,
        };
        if !was_clean {
            network
                .sweeper
                .forget(network.home.slot_address(lease.index))
                .context("cannot clear connection tracking")?;
        }
        return Ok(lease);
    }
    bail!("all {SLOTS} network slots of this node are in use; pause or delete some sandboxes")
}
