//! The table that sends a guest's connections to the egress proxy's listener in its namespace.
//!
//! With a SOCKS server, that is all TCP to addresses that are not closed. With header rules, it is HTTPS to every
//! address but those that the resolver has given only for names without a rule. An address of unknown name is diverted,
//! since a restored guest remembers addresses, and a request that silently lacked its header would look like the
//! program's fault. The proxy passes such a connection on untouched if its server name has no rule.
//!
//! A slot that has once had the table keeps it and its listener, so that the connections which the proxy carries go on.

use std::collections::HashSet;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use aenv_api::link::{GATEWAY_ADDRESS, TAP_NAME};
use libc::{NF_ACCEPT, NFT_CMP_EQ, NFT_CMP_NEQ, NFT_META_L4PROTO};
use parking_lot::Mutex;
use rustix::net::netdevice::name_to_index;

use crate::endpoints::Opening;
use crate::namespace::Namespace;
use crate::netlink::{Message, Netlink};
use crate::network::Network;
use crate::nftables::{Rule, Table};
use crate::options::Options;
use crate::policy::Policy;
use crate::slot::VETH_NAME;
use crate::slot_rules::{self, Bounds};

/// The one port on which header rules apply.
pub const HTTPS_PORT: u16 = 443;
const TABLE: Table = Table::ipv4("diversion");
const CHAIN: &str = "divert";
const RULED: &str = "ruled";
const UNRULED: &str = "unruled";
const CLOSED: &str = "closed";
/// Beyond this many in both sets, they start again empty.
const MOST_SORTED: usize = 4096;
const BACKLOG: i32 = 1024;

#[derive(Debug)]
pub struct Diversion {
    options: Arc<Options>,
    bounds: Bounds,
    /// Whether an earlier server left a table.
    is_inherited: bool,
    installed: Mutex<Option<Installed>>,
}

/// A table of this server's, and what its sets hold.
#[derive(Debug)]
pub struct Installed {
    listener: Arc<TcpListener>,
    ruled: HashSet<Ipv4Addr>,
    unruled: HashSet<Ipv4Addr>,
}

impl Diversion {
    pub fn new(network: &Network) -> Self {
        let options = network.options.clone();
        Self { options, bounds: network.bounds, is_inherited: false, installed: Mutex::default() }
    }

    pub fn find_earlier(&mut self, netlink: &mut Netlink) -> io::Result<()> {
        self.is_inherited = TABLE.has_chain(netlink, CHAIN)?;
        Ok(())
    }

    pub fn is_installed(&self) -> bool {
        self.is_inherited || self.installed.lock().is_some()
    }

    pub fn listener(&self) -> Option<Arc<TcpListener>> {
        self.installed.lock().as_ref().map(|installed| installed.listener.clone())
    }

    /// Adds the table for a policy to `changes`, if the slot needs one. [`Self::take_on`] must follow their commit.
    pub fn plan(
        &self,
        namespace: &Namespace,
        policy: &Policy,
        openings: &[Opening],
        changes: &mut Vec<Message>,
    ) -> io::Result<Option<Installed>> {
        if !policy.diverts() && !self.is_installed() {
            return Ok(None);
        }
        // An earlier server's listener may live on in the proxy, so each server has a port of its own.
        let listener = self.listener().map_or_else(|| listen(namespace).map(Arc::new), Ok)?;
        let (tap, veth) = (name_to_index(&*listener, TAP_NAME)?, name_to_index(&*listener, VETH_NAME)?);
        changes.extend(slot_rules::admit_diverted(tap, veth, self.bounds));
        changes.extend([TABLE.create(), TABLE.delete(), TABLE.create()]);
        changes.extend([RULED, UNRULED].map(|set| TABLE.address_set(set)));
        changes.extend(TABLE.range_set(CLOSED, &self.options.closed()));
        let rules = rules(policy, openings, listener.local_addr()?.port());
        changes.extend(TABLE.hook(CHAIN, "nat", libc::NF_INET_PRE_ROUTING, libc::NF_IP_PRI_NAT_DST, rules));
        if policy.is_tunnelled {
            // These were made before there was a SOCKS server, and would go on around it.
            let direct = [Rule::default().connected_to_any(CLOSED).verdict(NF_ACCEPT), Rule::default().reset_tcp()];
            changes.extend(TABLE.hook("direct", "filter", libc::NF_INET_FORWARD, libc::NF_IP_PRI_FILTER + 1, direct));
        }
        // The guest may remember these. Whether the others have a rule now is not known.
        let ruled = self.installed.lock().as_ref().map(|installed| installed.ruled.clone());
        let ruled = ruled.filter(|_| policy.has_rules()).unwrap_or_default();
        changes.extend(TABLE.add_addresses(RULED, ruled.iter().copied()));
        Ok(Some(Installed { listener, ruled, unruled: HashSet::new() }))
    }

    pub fn take_on(&self, committed: Installed) {
        *self.installed.lock() = Some(committed);
    }

    /// Notes the addresses of a name. One that is in both sets is diverted.
    pub fn sort(
        &self,
        has_rule: bool,
        found: &[Ipv4Addr],
        commit: impl FnOnce(Vec<Message>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut installed = self.installed.lock();
        let Some(Installed { ruled, unruled, .. }) = &mut *installed else { return Ok(()) };
        if found.iter().all(|address| if has_rule { ruled.contains(address) } else { unruled.contains(address) }) {
            return Ok(());
        }
        let is_full = ruled.len() + unruled.len() >= MOST_SORTED;
        let mut changes = Vec::new();
        if is_full {
            changes.extend([RULED, UNRULED].map(|set| TABLE.empty_set(set)));
        }
        changes.extend(TABLE.add_addresses(if has_rule { RULED } else { UNRULED }, found.iter().copied()));
        commit(changes)?;
        if is_full {
            ruled.clear();
            unruled.clear();
        }
        if has_rule { ruled } else { unruled }.extend(found);
        Ok(())
    }
}

fn listen(namespace: &Namespace) -> io::Result<TcpListener> {
    let listener = namespace.enter(|| TcpListener::bind((GATEWAY_ADDRESS, 0)))?;
    rustix::net::listen(&listener, BACKLOG)?;
    Ok(listener)
}

/// They see only the first packet of each connection.
fn rules(policy: &Policy, openings: &[Opening], port: u16) -> Vec<Rule> {
    let https = || Rule::default().connected_to_port(libc::IPPROTO_TCP, HTTPS_PORT);
    let divert = |rule: Rule| rule.translate_destination(GATEWAY_ADDRESS, Some(port));
    let mut rules = vec![
        Rule::default().meta(NFT_META_L4PROTO).compare(NFT_CMP_NEQ, &[libc::IPPROTO_TCP as u8]).verdict(NF_ACCEPT),
        // A name may resolve to this address, and the proxy must not be led to what listens there.
        Rule::default().destination().compare(NFT_CMP_EQ, &GATEWAY_ADDRESS.octets()).verdict(NF_ACCEPT),
        // This may be one of the operator's endpoints. If it is closed, the host refuses the proxy as it would the guest.
        divert(https().connected_to_any(RULED)),
    ];
    if policy.has_rules() {
        // A restored guest remembers the addresses of endpoints too.
        let closed = || https().connected_to_any(CLOSED);
        rules.push(closed().connected_to_any(UNRULED).verdict(NF_ACCEPT));
        let secure = openings.iter().filter(|opening| opening.admits(opening.range.start, HTTPS_PORT));
        rules.extend(secure.map(|opening| divert(closed().connected_to(opening.range))));
    }
    rules.push(Rule::default().connected_to_any(CLOSED).verdict(NF_ACCEPT));
    if policy.is_tunnelled {
        rules.push(divert(Rule::default()));
    } else if policy.has_rules() {
        rules.push(Rule::default().connected_to_any(UNRULED).verdict(NF_ACCEPT));
        rules.push(divert(https()));
    }
    rules
}
