//! The rules that every sandbox's namespace has.

use std::io;
use std::net::Ipv4Addr;

use aenv_api::link::GUEST_ADDRESS;
use libc::{NF_ACCEPT, NF_DROP, NFT_CMP_EQ, NFT_CMP_NEQ, NFT_META_IIF, NFT_META_L4PROTO, NFT_META_OIF};

use crate::netlink::{Message, Netlink};
use crate::nftables::{Rule, Table, commit};
use crate::range::Ranges;
use crate::tool::nft;
use crate::{dns, refusals};

pub const TABLE: Table = Table::ipv4("sandbox");

/// What one sandbox may take of the host's network.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// Bytes a second, each way.
    pub rate: Option<u64>,
    /// Each has an entry in the host's connection tracking, which all sandboxes share.
    pub connections: Option<u32>,
}

/// Whether the kernel can count connections, which takes a module of its own.
pub fn can_count_connections() -> bool {
    nft(&["--check", "--file", "-"], "table ip aenv-probe { chain probe { ct count over 1 drop; }; }").is_ok()
}

/// Installs the rules in one transaction, through a netfilter socket of the namespace.
pub fn install(
    netlink: &mut Netlink,
    tap: u32,
    veth: u32,
    address: Ipv4Addr,
    bounds: Bounds,
    closed: &Ranges,
) -> io::Result<()> {
    let (tap, veth) = (tap.to_ne_bytes(), veth.to_ne_bytes());
    let guest = GUEST_ADDRESS.octets();
    let arriving = [
        // The guest may use no address but its own.
        arrived_by(tap).source().compare(NFT_CMP_NEQ, &guest).verdict(NF_DROP),
        // Nothing but replies comes in from outside.
        Rule::default().known_connection().verdict(NF_ACCEPT),
        arrived_by(veth).verdict(NF_DROP),
    ];
    let leaving = [Rule::default().meta(NFT_META_OIF).compare(NFT_CMP_EQ, &veth).translate_source(address)];

    let mut batch = vec![TABLE.create()];
    batch.extend(TABLE.hook("prerouting", "filter", libc::NF_INET_PRE_ROUTING, libc::NF_IP_PRI_FILTER, arriving));
    batch.extend(TABLE.hook("input", "filter", libc::NF_INET_LOCAL_IN, libc::NF_IP_PRI_FILTER, local()));
    batch.extend(TABLE.hook("postrouting", "nat", libc::NF_INET_POST_ROUTING, libc::NF_IP_PRI_NAT_SRC, leaving));
    // The host refuses these, unless they are endpoints. They are noted here, where one sandbox cannot crowd out another.
    let to_closed = [Rule::default().new_connection().connected_to_any("closed").note_attempt(refusals::SET)];
    batch.push(TABLE.attempt_set(refusals::SET, refusals::MOST_NOTED));
    batch.extend(TABLE.range_set("closed", closed));
    batch.extend(TABLE.hook("record", "filter", libc::NF_INET_FORWARD, libc::NF_IP_PRI_FILTER + 1, to_closed));
    if let Some(rate) = bounds.rate {
        let excess = [tap, veth].map(|link| arrived_by(link).beyond(rate).verdict(NF_DROP));
        batch.extend(TABLE.hook("rate", "filter", libc::NF_INET_FORWARD, libc::NF_IP_PRI_FILTER + 1, excess));
    }
    if let Some(count) = bounds.connections {
        batch.extend(TABLE.chain("excess", [Rule::default().reset_tcp(), Rule::default().prohibit()]));
        let excess = [Rule::default().beyond_connections(count).jump("excess")];
        batch.extend(TABLE.hook("connections", "filter", libc::NF_INET_FORWARD, libc::NF_IP_PRI_FILTER + 1, excess));
    }
    commit(netlink, batch)
}

/// The changes that let diverted connections in, to a table of this release or an earlier one. What the proxy receives
/// from either side counts towards the same rate as what is forwarded.
pub fn admit_diverted(tap: u32, veth: u32, bounds: Bounds) -> Vec<Message> {
    const SHARED_RATE: &str = "shared_rate";
    let (tap, veth) = (tap.to_ne_bytes(), veth.to_ne_bytes());
    let mut changes = Vec::new();
    let mut first = Vec::new();
    if let Some(rate) = bounds.rate {
        let excess = [tap, veth].map(|link| arrived_by(link).beyond(rate).verdict(NF_DROP));
        changes.extend(TABLE.chain(SHARED_RATE, []));
        changes.extend(TABLE.replace_rules(SHARED_RATE, excess));
        changes.extend(TABLE.hook("rate", "filter", libc::NF_INET_FORWARD, libc::NF_IP_PRI_FILTER + 1, []));
        changes.extend(TABLE.replace_rules("rate", [Rule::default().jump(SHARED_RATE)]));
        first.push(Rule::default().redirected().jump(SHARED_RATE));
        first.push(arrived_by(veth).jump(SHARED_RATE));
    }
    first.push(Rule::default().redirected().verdict(NF_ACCEPT));
    changes.extend(TABLE.replace_rules("input", first.into_iter().chain(local())));
    changes
}

/// Of the host's sockets in here, the guest reaches the resolver and those that connected to it.
fn local() -> [Rule; 4] {
    let to_resolver = |protocol: i32| {
        Rule::default()
            .meta(NFT_META_L4PROTO)
            .compare(NFT_CMP_EQ, &[protocol as u8])
            .destination_port()
            .compare(NFT_CMP_EQ, &dns::PORT.to_be_bytes())
            .verdict(NF_ACCEPT)
    };
    [
        Rule::default().known_connection().verdict(NF_ACCEPT),
        to_resolver(libc::IPPROTO_UDP),
        to_resolver(libc::IPPROTO_TCP),
        Rule::default().verdict(NF_DROP),
    ]
}

fn arrived_by(link: [u8; 4]) -> Rule {
    Rule::default().meta(NFT_META_IIF).compare(NFT_CMP_EQ, &link)
}
