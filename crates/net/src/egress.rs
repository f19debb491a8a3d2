//! One sandbox's policy, as a table in its namespace. A sandbox that is denied nothing has none.
//!
//! The table judges each packet, in either direction, by the address that its connection was made to. A domain stands
//! for the addresses that the host's resolvers gave for it, whatever the guest later says to them. That goes for the
//! connections that are diverted to the egress proxy too, and for those that the proxy makes in their place.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::sync::Arc;

use aenv_api::{activity::Refusal, link::GUEST_ADDRESS};
use anyhow::Result;
use libc::{NF_ACCEPT, NF_DROP, NFT_CMP_NEQ};
use parking_lot::Mutex;

use crate::diversion::Diversion;
use crate::endpoints::{self, Endpoints, Opening};
use crate::namespace::Namespace;
use crate::netlink::{Message, Netlink};
use crate::nftables::{Attempt, Rule, Table, commit};
use crate::policy::Policy;
use crate::range::Ranges;
use crate::refusals::{self, Refusals};
use crate::{blocking, slot_rules};

const TABLE: Table = Table::ipv4("egress");
const FORWARD: &str = "forward";
const RESOLVED: &str = "resolved";
/// Beyond this many, the addresses that were resolved longest ago close again.
const MOST_RESOLVED: usize = 4096;

#[derive(Debug)]
pub struct Egress {
    namespace: Namespace,
    endpoints: Arc<Endpoints>,
    /// Unknown in an adopted slot that has a table. It changes only while `filled` is locked.
    policy: Mutex<Option<Arc<Policy>>>,
    /// Locked while the kernel is told, so only by blocking tasks.
    filled: Mutex<Filled>,
    refusals: Mutex<Refusals>,
    /// It changes only while `filled` is locked.
    diversion: Diversion,
}

/// What lookups have put into the table.
#[derive(Debug, Default)]
struct Filled {
    /// The latest last.
    resolved: VecDeque<(String, Ipv4Addr)>,
    openings: Vec<Opening>,
    /// Whether the table also has addresses that an earlier server resolved, and this does not.
    is_partial: bool,
}

impl Egress {
    pub fn unrestricted(namespace: Namespace, endpoints: Arc<Endpoints>, diversion: Diversion) -> Self {
        let policy = Mutex::new(Some(Arc::default()));
        Self { namespace, endpoints, policy, filled: Mutex::default(), refusals: Mutex::default(), diversion }
    }

    pub fn adopt(namespace: Namespace, endpoints: Arc<Endpoints>, mut diversion: Diversion) -> io::Result<Self> {
        let mut netlink = namespace.enter(Netlink::netfilter)?;
        diversion.find_earlier(&mut netlink)?;
        let has_table = TABLE.has_chain(&mut netlink, FORWARD)? || diversion.is_installed();
        let policy = Mutex::new((!has_table).then(Arc::default));
        Ok(Self { policy, ..Self::unrestricted(namespace, endpoints, diversion) })
    }

    pub fn listener(&self) -> Option<Arc<TcpListener>> {
        self.diversion.listener()
    }

    /// The allowed name that opened an address, unless the policy allows the address itself. Of several it is
    /// `preferred`, or else the latest. This blocks.
    pub fn name_that_opened(&self, address: Ipv4Addr, preferred: Option<&str>) -> Option<String> {
        let filled = self.filled.lock();
        self.policy().filter(|policy| !policy.allowed.contains(address))?;
        let mut names = filled.resolved.iter().filter(|(_, known)| *known == address).map(|(name, _)| name);
        names.clone().find(|name| Some(name.as_str()) == preferred).or_else(|| names.next_back()).cloned()
    }

    /// False if the table is known to refuse a destination. This blocks.
    pub fn admits(&self, destination: SocketAddrV4) -> bool {
        let (filled, address) = (self.filled.lock(), *destination.ip());
        let Some(policy) = self.policy().filter(|policy| policy.denied.contains(address)) else { return true };
        filled.is_partial
            || policy.allowed.contains(address)
            || filled.resolved.iter().any(|(_, known)| *known == address)
            || filled.openings.iter().any(|opening| opening.admits(address, destination.port()))
    }

    pub fn policy(&self) -> Option<Arc<Policy>> {
        self.policy.lock().clone()
    }

    pub fn endpoints(&self) -> &Endpoints {
        &self.endpoints
    }

    pub fn note_refused_lookup(&self, name: &str) {
        self.refusals.lock().note_lookup(name);
    }

    pub fn note_proxy_failure(&self, destination: Option<SocketAddrV4>, cause: &str) {
        self.refusals.lock().note_proxy_failure(destination, cause);
    }

    pub fn note_answer(&self, name: &str, addresses: &[Ipv4Addr]) {
        self.refusals.lock().note_answer(name, addresses);
    }

    /// All that the guest has been refused. This blocks.
    pub fn refusals(&self) -> io::Result<Vec<Refusal>> {
        let _unchanging = self.filled.lock();
        if let Some(policy) = self.policy() {
            self.read_refusals(&mut self.namespace.enter(Netlink::netfilter)?, &policy)?;
        }
        Ok(self.refusals.lock().all())
    }

    /// Takes in what the kernel has noted under `policy`. Says whether it had noted any closed address.
    fn read_refusals(&self, netlink: &mut Netlink, policy: &Policy) -> io::Result<bool> {
        let denied = if policy.is_open() { None } else { TABLE.attempts(netlink, refusals::SET)? };
        let to_closed = slot_rules::TABLE.attempts(netlink, refusals::SET)?.unwrap_or_default();
        let openings = self.endpoints.openings(policy);
        let mut refusals = self.refusals.lock();
        for attempt in denied.into_iter().flatten() {
            refusals.note_connection(attempt, true);
        }
        let is_open = |attempt: &Attempt| openings.iter().any(|opening| opening.admits(attempt.address, attempt.port));
        for attempt in to_closed.iter().filter(|attempt| !is_open(attempt)) {
            refusals.note_connection(*attempt, false);
        }
        Ok(!to_closed.is_empty())
    }

    /// The addresses of the endpoints that the guest would lose under `policy`.
    pub fn lost_under(&self, policy: &Policy) -> Ranges {
        let kept = self.endpoints.openings(policy);
        let present = self.policy().map(|present| self.endpoints.openings(&present)).unwrap_or_default();
        Ranges::new(present.iter().filter(|opening| !kept.contains(opening)).map(|opening| opening.range).collect())
    }

    /// Replaces the table in one transaction. `found` holds addresses of the new policy's domains, and `is_change`
    /// says that the guest has run under the present one. This blocks.
    pub fn enforce(&self, policy: Policy, found: Vec<(String, Ipv4Addr)>, is_change: bool) -> io::Result<()> {
        let (mut filled, mut netlink) = (self.filled.lock(), self.namespace.enter(Netlink::netfilter)?);
        let mut resolved: VecDeque<_> =
            filled.resolved.iter().filter(|(name, _)| policy.allows(name)).cloned().chain(found).collect();
        resolved.drain(..resolved.len().saturating_sub(MOST_RESOLVED));
        let (present, openings) = (self.policy(), self.endpoints.openings(&policy));
        let mut changes = Vec::new();
        // Whether an attempt at a closed address was refused depends on the policy of its time.
        if let Some(present) = present.as_ref().filter(|_| is_change)
            && self.read_refusals(&mut netlink, present)?
        {
            changes.push(slot_rules::TABLE.empty_set(refusals::SET));
        }
        let diversion = self.diversion.plan(&self.namespace, &policy, &openings, &mut changes)?;
        let is_partial =
            present.is_none() && TABLE.has_chain(&mut netlink, &policy.fingerprint(diversion.is_some()))?;
        if is_partial {
            // The addresses that an earlier server resolved stay open.
            changes.extend(TABLE.replace_rules(endpoints::CHAIN, endpoints::rules(&openings)));
        } else {
            if present.is_none_or(|present| !present.is_open()) {
                // An adopted slot may have no table, and deleting one that does not exist would fail.
                changes.extend([TABLE.create(), TABLE.delete()]);
            }
            changes.extend(if policy.is_open() { Vec::new() } else { table(&policy, &openings, diversion.is_some()) });
        }
        changes.extend(TABLE.add_addresses(RESOLVED, addresses(&resolved)));
        commit(&mut netlink, changes)?;
        if let Some(committed) = diversion {
            self.diversion.take_on(committed);
        }
        *self.policy.lock() = Some(Arc::new(policy));
        *filled = Filled { resolved, openings, is_partial };
        Ok(())
    }

    /// Opens the addresses that the host's resolvers gave for a name, if the policy allows that name.
    pub async fn open_name(self: &Arc<Self>, name: String, found: Vec<Ipv4Addr>) -> Result<()> {
        let is_allowed = |egress: &Self, name: &str| egress.policy().is_some_and(|policy| policy.allows(name));
        if found.is_empty() || !is_allowed(self, &name) {
            return Ok(());
        }
        let egress = self.clone();
        let opened = blocking(move || {
            let mut filled = egress.filled.lock();
            // The policy may have changed since.
            if !is_allowed(&egress, &name) {
                return Ok(());
            }
            let mut resolved = filled.resolved.clone();
            resolved.retain(|(other, address)| *other != name || !found.contains(address));
            resolved.extend(found.into_iter().map(|address| (name.clone(), address)));
            resolved.drain(..resolved.len().saturating_sub(MOST_RESOLVED));
            let (before, after) = (addresses(&filled.resolved), addresses(&resolved));
            let mut changes = TABLE.add_addresses(RESOLVED, &after - &before);
            changes.extend(TABLE.remove_addresses(RESOLVED, &before - &after));
            egress.commit(changes)?;
            filled.resolved = resolved;
            Ok(())
        });
        opened.await.inspect_err(|error| tracing::warn!("cannot open an allowed domain's addresses: {error:#}"))
    }

    /// Has HTTPS to the addresses that were found for a name diverted if it has a header rule, and otherwise not.
    pub async fn sort_name(self: &Arc<Self>, name: String, found: Vec<Ipv4Addr>) -> Result<()> {
        if found.is_empty() || !self.policy().is_some_and(|policy| policy.has_rules()) {
            return Ok(());
        }
        let egress = self.clone();
        let sorted = blocking(move || {
            let _unchanging = egress.filled.lock();
            let Some(policy) = egress.policy() else { return Ok(()) };
            Ok(egress.diversion.sort(policy.has_rule_for(&name), &found, |changes| egress.commit(changes))?)
        });
        sorted.await.inspect_err(|error| tracing::warn!("cannot note a domain's addresses for header rules: {error:#}"))
    }

    /// Resolves the name of one of the operator's endpoints, and opens its addresses.
    pub async fn open_endpoint(self: &Arc<Self>, name: String) -> Result<Vec<Ipv4Addr>> {
        let egress = self.clone();
        blocking(move || {
            let found = egress.endpoints.resolve(&name)?;
            let mut filled = egress.filled.lock();
            let Some(policy) = egress.policy().filter(|policy| !policy.is_open()) else { return Ok(found) };
            let openings = egress.endpoints.openings(&policy);
            if filled.openings != openings {
                egress.commit(TABLE.replace_rules(endpoints::CHAIN, endpoints::rules(&openings)))?;
                filled.openings = openings;
            }
            Ok(found)
        })
        .await
    }

    fn commit(&self, changes: Vec<Message>) -> io::Result<()> {
        if changes.is_empty() { Ok(()) } else { commit(&mut self.namespace.enter(Netlink::netfilter)?, changes) }
    }
}

fn addresses(resolved: &VecDeque<(String, Ipv4Addr)>) -> HashSet<Ipv4Addr> {
    resolved.iter().map(|(_, address)| *address).collect()
}

fn verdicts() -> [Rule; 7] {
    [
        Rule::default().no_connection().verdict(NF_DROP),
        Rule::default().connected_to_any("allowed").verdict(NF_ACCEPT),
        Rule::default().connected_to_any(RESOLVED).verdict(NF_ACCEPT),
        Rule::default().jump(endpoints::CHAIN),
        Rule::default().connected_to_any("denied").note_attempt(refusals::SET),
        // A refusal fails at once in the guest, where silence would be a long wait.
        Rule::default().connected_to_any("denied").reset_tcp(),
        Rule::default().connected_to_any("denied").prohibit(),
    ]
}

fn table(policy: &Policy, openings: &[Opening], judges_diverted: bool) -> Vec<Message> {
    let mut changes =
        vec![TABLE.create(), TABLE.address_set(RESOLVED), TABLE.attempt_set(refusals::SET, refusals::MOST_NOTED)];
    changes.extend(TABLE.range_set("allowed", &policy.allowed));
    changes.extend(TABLE.range_set("denied", &policy.denied));
    changes.extend(TABLE.chain(&policy.fingerprint(judges_diverted), []));
    changes.extend(TABLE.chain(endpoints::CHAIN, endpoints::rules(openings)));
    changes.extend(TABLE.hook(FORWARD, "filter", libc::NF_INET_FORWARD, libc::NF_IP_PRI_FILTER, verdicts()));
    if judges_diverted {
        changes.extend(TABLE.chain("diverted", verdicts()));
        for (name, hook) in [("input", libc::NF_INET_LOCAL_IN), ("output", libc::NF_INET_LOCAL_OUT)] {
            let diverted = || Rule::default().redirected();
            // The reset that refuses a connection passes these hooks itself.
            let judge = [diverted().resetting().verdict(NF_ACCEPT), diverted().jump("diverted")];
            changes.extend(TABLE.hook(name, "filter", hook, libc::NF_IP_PRI_FILTER, judge));
        }
        // A SOCKS server need not be allowed, so the proxy itself ends the tunnels that a new policy denies.
        if !policy.is_tunnelled {
            let judge = [
                Rule::default().resetting().verdict(NF_ACCEPT),
                Rule::default().destination().compare(NFT_CMP_NEQ, &GUEST_ADDRESS.octets()).jump("diverted"),
            ];
            changes.extend(TABLE.hook("outer", "filter", libc::NF_INET_LOCAL_OUT, libc::NF_IP_PRI_FILTER, judge));
        }
    }
    changes
}
