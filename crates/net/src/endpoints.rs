//! What the operator lets guests reach, even at a private address and with no internet.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::audience::Audiences;
use crate::home::Home;
use crate::netlink::Netlink;
use crate::nftables::{Rule, Table, commit};
use crate::options::Options;
use crate::policy::{Policy, domain};
use crate::range::Range;

/// The chain that accepts the endpoints, both on the host and in a restricted sandbox's namespace.
pub const CHAIN: &str = "endpoints";
/// How long an address that a name no longer resolves to is kept, since resolvers may give a few of many in turn.
const REMEMBER: Duration = Duration::from_secs(300);
const LOOPBACK: Range = Range::new([127, 0, 0, 0], 8);

/// An IPv4 address, a CIDR block or a name, with an optional `:port`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Endpoint {
    host: Host,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Host {
    Range(Range),
    Name(String),
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let advice =
            || format!("{text:?} is not an endpoint; use an IPv4 address, a CIDR block or a name, then any :PORT");
        let (host, port) = text.trim().split_once(':').map_or((text.trim(), None), |(host, port)| (host, Some(port)));
        let port = port.map(|port| port.parse().ok().filter(|port| *port != 0).with_context(advice)).transpose()?;
        match Range::parse(host).map(Host::Range).or_else(|| domain(host).map(Host::Name)).with_context(advice)? {
            Host::Range(range) if !LOOPBACK.covers(range) => Ok(Self { host: Host::Range(range), port }),
            Host::Name(name) if name != "localhost" => Ok(Self { host: Host::Name(name), port }),
            _ => bail!("to a sandbox, {host} is itself; have the service listen on another of this host's addresses"),
        }
    }
}

impl TryFrom<String> for Endpoint {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl Endpoint {
    /// A name may come to stand for any address.
    fn may_be_in(&self, other: Range) -> bool {
        !matches!(self.host, Host::Range(range) if !range.overlaps(other))
    }

    fn name(&self) -> Option<&str> {
        if let Host::Name(name) = &self.host { Some(name) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Opening {
    pub range: Range,
    /// The one port that is open, if not all are.
    port: Option<u16>,
    /// The [bit](crate::audience) that a slot needs, unless this is open to all.
    audience: Option<u32>,
}

impl Opening {
    pub fn admits(&self, address: Ipv4Addr, port: u16) -> bool {
        self.range.contains(address) && self.port.is_none_or(|open| open == port)
    }

    /// The rules that accept its connections, of those that `start` matches.
    fn rules(&self, start: impl Fn() -> Rule) -> Vec<Rule> {
        let to_range = || start().connected_to(self.range);
        let matches = match self.port {
            Some(port) => {
                [libc::IPPROTO_TCP, libc::IPPROTO_UDP].map(|kind| to_range().connected_to_port(kind, port)).into()
            }
            None => vec![to_range()],
        };
        matches.into_iter().map(|rule| rule.verdict(libc::NF_ACCEPT)).collect()
    }
}

/// For the namespace of a slot that has these openings.
pub fn rules(openings: &[Opening]) -> Vec<Rule> {
    openings.iter().flat_map(|opening| opening.rules(Rule::default)).collect()
}

/// For the host, which sees every slot's connections.
fn host_rules(openings: &[Opening]) -> impl Iterator<Item = Rule> {
    openings.iter().flat_map(|opening| {
        opening.rules(|| opening.audience.into_iter().fold(Rule::default(), Rule::arrived_in_group))
    })
}

fn is_among(audience: Option<u32>, bits: u32) -> bool {
    audience.is_none_or(|bit| bits & bit != 0)
}

/// When each name was last seen to have each address.
type Seen = BTreeMap<(String, Ipv4Addr), Instant>;

/// One home's endpoints, and the chain on the host that follows their names.
#[derive(Debug)]
pub struct Endpoints {
    home: Home,
    audiences: Audiences,
    /// Each with the bit that a slot needs, unless it is open to all.
    list: Vec<(Endpoint, Option<u32>)>,
    seen: Mutex<Seen>,
}

impl Endpoints {
    /// [`Self::install`] must follow.
    pub fn new(home: Home, open_to_all: &[Endpoint], options: &Options) -> Result<Self> {
        let audiences = Audiences::new(options)?;
        let mut list = Vec::from_iter(open_to_all.iter().map(|endpoint| (endpoint.clone(), None)));
        list.extend(audiences.endpoints(options).map(|(endpoint, bit)| (endpoint, Some(bit))));
        Ok(Self { home, audiences, list, seen: Mutex::default() })
    }

    /// Fills the chain of a new table.
    pub fn install(&self) -> io::Result<()> {
        let seen = self.seen.lock();
        if self.list.is_empty() { Ok(()) } else { self.write(&self.openings_of(&seen)) }
    }

    pub fn audiences(&self) -> &Audiences {
        &self.audiences
    }

    /// Whether any of them may have an address in the range.
    pub fn may_be_in(&self, range: Range) -> bool {
        self.list.iter().any(|(endpoint, _)| endpoint.may_be_in(range))
    }

    pub fn has_name(&self, name: &str, policy: &Policy) -> bool {
        let bits = self.audiences.bits(policy);
        self.list.iter().any(|(endpoint, audience)| endpoint.name() == Some(name) && is_among(*audience, bits))
    }

    /// Those that a guest under this policy may use.
    pub fn openings(&self, policy: &Policy) -> Vec<Opening> {
        let bits = self.audiences.bits(policy);
        let mut openings = self.openings_of(&self.seen.lock());
        openings.retain(|opening| is_among(opening.audience, bits));
        openings
    }

    fn openings_of(&self, seen: &Seen) -> Vec<Opening> {
        let ranges = |host: &Host| match host {
            Host::Range(range) => vec![*range],
            Host::Name(name) => seen.keys().filter(|key| key.0 == *name).map(|key| key.1.into()).collect(),
        };
        let mut openings = Vec::new();
        for (Endpoint { host, port }, audience) in &self.list {
            openings.extend(ranges(host).into_iter().map(|range| Opening { range, port: *port, audience: *audience }));
        }
        openings
    }

    /// A name that fails is tried again whenever a guest asks for it.
    pub async fn resolve_all(self: &Arc<Self>) {
        let mut lookups = tokio::task::JoinSet::new();
        for name in self.list.iter().filter_map(|(endpoint, _)| endpoint.name()).map(str::to_owned) {
            let endpoints = self.clone();
            lookups.spawn_blocking(move || {
                if let Err(error) = endpoints.resolve(&name) {
                    tracing::warn!("cannot resolve the allowed endpoint {name}: {error:#}");
                }
            });
        }
        lookups.join_all().await;
    }

    /// Resolves a name as the host's own programs do, and opens its addresses on the host. This blocks.
    pub fn resolve(&self, name: &str) -> Result<Vec<Ipv4Addr>> {
        let usable = |address| match address {
            IpAddr::V4(address) if !address.is_loopback() => Some(address),
            _ => None,
        };
        let found: Vec<_> = (name, 0).to_socket_addrs()?.filter_map(|found| usable(found.ip())).collect();
        ensure!(!found.is_empty(), "it has no IPv4 address beyond loopback");
        let mut seen = self.seen.lock();
        let mut next = seen.clone();
        next.retain(|(other, _), time| other != name || time.elapsed() < REMEMBER);
        next.extend(found.iter().map(|address| ((name.to_owned(), *address), Instant::now())));
        if !next.keys().eq(seen.keys()) {
            self.write(&self.openings_of(&next))?;
        }
        *seen = next;
        Ok(found)
    }

    fn write(&self, openings: &[Opening]) -> io::Result<()> {
        commit(&mut Netlink::netfilter()?, Table::inet(&self.home.table()).replace_rules(CHAIN, host_rules(openings)))
    }
}
