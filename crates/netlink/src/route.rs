//! Routing netlink messages: links, addresses, neighbours and routes.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{NLM_F_ACK, NLM_F_DUMP};

use crate::range::Range;
use crate::socket::{Body, CREATE, Message, Netlink, attribute, field, native, records};

const INET: u8 = libc::AF_INET as u8;
const VETH_INFO_PEER: u16 = 1;
const IFLA_INET_CONF: u16 = 1;
const IPV4_DEVCONF_FORWARDING: u16 = 1;
const IFLA_NEW_IFINDEX: u16 = 49;
const RTAX_MTU: u16 = 2;
const TC_H_ROOT: u32 = u32::MAX;
/// The routing protocol number that marks a route as a home's claim on its range.
const CLAIM_PROTOCOL: u8 = 174;

/// A network interface.
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    /// The index of the other end of a veth, in that end's namespace.
    pub peer: Option<u32>,
}

/// An IPv4 route from any table.
pub struct Route {
    pub destination: Range,
    /// The links it sends through; none unless it is a unicast route.
    pub links: Vec<u32>,
    pub mtu: Option<u32>,
    /// The owner, if this route was made by [`claim`].
    pub claimed_by: Option<u32>,
}

pub fn links(netlink: &mut Netlink) -> io::Result<Vec<Link>> {
    let replies = netlink.request([Message { kind: libc::RTM_GETLINK, flags: NLM_F_DUMP, body: link_header(0, 0) }])?;
    Ok(replies.iter().filter_map(|reply| parse_link(reply)).collect())
}

/// Looks a link up. This also makes the kernel apply a pending change of carrier, which it otherwise leaves to a
/// background task, dropping whatever is sent until then.
pub fn link(netlink: &mut Netlink, name: &str) -> io::Result<Link> {
    let body = link_header(0, 0).text(libc::IFLA_IFNAME, name);
    let replies = netlink.request([Message { kind: libc::RTM_GETLINK, flags: NLM_F_ACK, body }])?;
    Ok(replies.first().and_then(|reply| parse_link(reply)).ok_or(io::ErrorKind::InvalidData)?)
}

/// How many bytes a link has received, and how many it has sent.
pub fn bytes_carried(netlink: &mut Netlink, name: &str) -> io::Result<(u64, u64)> {
    let body = link_header(0, 0).text(libc::IFLA_IFNAME, name);
    let replies = netlink.request([Message { kind: libc::RTM_GETLINK, flags: NLM_F_ACK, body }])?;
    let counters = replies.first().and_then(|reply| attribute(reply.get(16..)?, libc::IFLA_STATS64));
    let counter = |index: usize| field(counters?, 8 * index).map(u64::from_ne_bytes);
    Ok(counter(2).zip(counter(3)).ok_or(io::ErrorKind::InvalidData)?)
}

fn parse_link(reply: &[u8]) -> Option<Link> {
    let attributes = reply.get(16..)?;
    let name = attribute(attributes, libc::IFLA_IFNAME)?.strip_suffix(&[0])?;
    Some(Link {
        index: u32::from_ne_bytes(field(reply, 4)?),
        name: String::from_utf8_lossy(name).into_owned(),
        mtu: native(attributes, libc::IFLA_MTU)?,
        peer: native(attributes, libc::IFLA_LINK),
    })
}

pub fn routes(netlink: &mut Netlink) -> io::Result<Vec<Route>> {
    let body = route_header(0, 0, 0);
    let replies = netlink.request([Message { kind: libc::RTM_GETROUTE, flags: NLM_F_DUMP, body }])?;
    Ok(replies.iter().filter_map(|reply| parse_route(reply)).collect())
}

fn parse_route(reply: &[u8]) -> Option<Route> {
    let ([_, length, _, _, _, protocol, _, kind], attributes) = (field(reply, 0)?, reply.get(12..)?);
    let start = attribute(attributes, libc::RTA_DST).and_then(|value| field(value, 0)).unwrap_or_default();
    let hops = records(attribute(attributes, libc::RTA_MULTIPATH).unwrap_or_default());
    let links = hops.filter_map(|hop| field(hop, 4).map(u32::from_ne_bytes)).chain(native(attributes, libc::RTA_OIF));
    Some(Route {
        destination: Range::new(start, length),
        links: links.filter(|_| kind == libc::RTN_UNICAST).collect(),
        mtu: attribute(attributes, libc::RTA_METRICS).and_then(|metrics| native(metrics, RTAX_MTU)),
        claimed_by: native(attributes, libc::RTA_PRIORITY)
            .filter(|_| protocol == CLAIM_PROTOCOL && kind == libc::RTN_UNREACHABLE),
    })
}

/// One end of a veth.
pub struct End<'a> {
    pub name: &'a str,
    pub mac: [u8; 6],
}

/// Creates a veth with one end here and the other in `namespace`.
pub fn add_veth(here: End, there: End, namespace: BorrowedFd, mtu: u32) -> Message {
    let describe = |end: End| {
        link_header(0, 0)
            .text(libc::IFLA_IFNAME, end.name)
            .bytes(libc::IFLA_ADDRESS, &end.mac)
            .native(libc::IFLA_MTU, mtu)
            // The default is a queue for each CPU, which costs memory and time.
            .native(libc::IFLA_NUM_TX_QUEUES, 1)
            .native(libc::IFLA_NUM_RX_QUEUES, 1)
    };
    let peer = describe(there).native(libc::IFLA_NET_NS_FD, namespace.as_raw_fd() as u32);
    let info = Body::default()
        .text(libc::IFLA_INFO_KIND, "veth")
        .nested(libc::IFLA_INFO_DATA, Body::default().nested(VETH_INFO_PEER, peer));
    Message { kind: libc::RTM_NEWLINK, flags: CREATE, body: describe(here).nested(libc::IFLA_LINKINFO, info) }
}

pub fn add_bridge(name: &str, mac: [u8; 6]) -> Message {
    let link = link_header(0, 0).text(libc::IFLA_IFNAME, name).bytes(libc::IFLA_ADDRESS, &mac);
    let body = link.nested(libc::IFLA_LINKINFO, Body::default().text(libc::IFLA_INFO_KIND, "bridge"));
    Message { kind: libc::RTM_NEWLINK, flags: CREATE, body }
}

pub fn join_bridge(link: u32, bridge: u32) -> Message {
    Message { kind: libc::RTM_SETLINK, flags: NLM_F_ACK, body: link_header(link, 0).native(libc::IFLA_MASTER, bridge) }
}

/// Moves a link to `namespace`, where it has the index `new_index`.
pub fn move_link(link: u32, namespace: BorrowedFd, new_index: u32) -> Message {
    let body = link_header(link, 0).native(libc::IFLA_NET_NS_FD, namespace.as_raw_fd() as u32);
    Message { kind: libc::RTM_SETLINK, flags: NLM_F_ACK, body: body.native(IFLA_NEW_IFINDEX, new_index) }
}

pub fn rename_link(link: u32, name: &str) -> Message {
    Message { kind: libc::RTM_SETLINK, flags: NLM_F_ACK, body: link_header(link, 0).text(libc::IFLA_IFNAME, name) }
}

/// Gives a link an address in a subnet that has many.
pub fn add_address(link: u32, address: Ipv4Addr, length: u8) -> Message {
    let broadcast = Ipv4Addr::from_bits(address.to_bits() | !Range::new(address.octets(), length).mask());
    let body = Body::new(&[[INET, length, 0, 0], link.to_ne_bytes()].concat())
        .bytes(libc::IFA_LOCAL, &address.octets())
        .bytes(libc::IFA_BROADCAST, &broadcast.octets());
    Message { kind: libc::RTM_NEWADDR, flags: CREATE, body }
}

pub fn delete_link(name: &str) -> Message {
    Message { kind: libc::RTM_DELLINK, flags: NLM_F_ACK, body: link_header(0, 0).text(libc::IFLA_IFNAME, name) }
}

/// Puts a link in a group, so that [`delete_group`] can delete many for the price of one.
pub fn set_group(link: u32, group: u32) -> Message {
    Message { kind: libc::RTM_SETLINK, flags: NLM_F_ACK, body: link_header(link, 0).native(libc::IFLA_GROUP, group) }
}

pub fn delete_group(group: u32) -> Message {
    Message { kind: libc::RTM_DELLINK, flags: NLM_F_ACK, body: link_header(0, 0).native(libc::IFLA_GROUP, group) }
}

pub fn set_hardware(link: u32, mac: [u8; 6], mtu: u32) -> Message {
    let body = link_header(link, 0).bytes(libc::IFLA_ADDRESS, &mac).native(libc::IFLA_MTU, mtu);
    Message { kind: libc::RTM_SETLINK, flags: NLM_F_ACK, body }
}

pub fn set_no_queue(link: u32) -> Message {
    let header = [0, link, 0, TC_H_ROOT, 0].map(u32::to_ne_bytes).concat();
    Message { kind: libc::RTM_NEWQDISC, flags: CREATE, body: Body::new(&header).text(libc::TCA_KIND, "noqueue") }
}

/// Brings a link up as a router's port to a single neighbour, whose MAC is known so that nothing waits for ARP.
pub fn bring_up(link: u32, address: Ipv4Addr, length: u8, neighbour: Ipv4Addr, mac: [u8; 6]) -> [Message; 3] {
    let index = link.to_ne_bytes();
    let settings = Body::default().nested(IFLA_INET_CONF, Body::default().native(IPV4_DEVCONF_FORWARDING, 1));
    let up = link_header(link, libc::IFF_UP as u32)
        .nested(libc::IFLA_AF_SPEC, Body::default().nested(INET.into(), settings));
    let address = Body::new(&[[INET, length, 0, 0], index].concat()).bytes(libc::IFA_LOCAL, &address.octets());
    let neighbour = Body::new(&[&[INET, 0, 0, 0], &index[..], &libc::NUD_PERMANENT.to_ne_bytes(), &[0, 0]].concat())
        .bytes(libc::NDA_DST, &neighbour.octets())
        .bytes(libc::NDA_LLADDR, &mac);
    [
        Message { kind: libc::RTM_SETLINK, flags: NLM_F_ACK, body: up },
        Message { kind: libc::RTM_NEWADDR, flags: CREATE, body: address },
        Message {
            kind: libc::RTM_NEWNEIGH,
            flags: NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_REPLACE,
            body: neighbour,
        },
    ]
}

pub fn add_default_route(gateway: Ipv4Addr) -> Message {
    let body = route_header(0, libc::RTPROT_STATIC, libc::RTN_UNICAST).bytes(libc::RTA_GATEWAY, &gateway.octets());
    Message { kind: libc::RTM_NEWROUTE, flags: CREATE, body }
}

pub fn add_host_route(host: Ipv4Addr, gateway: Ipv4Addr) -> Message {
    let body = route_header(32, libc::RTPROT_STATIC, libc::RTN_UNICAST).bytes(libc::RTA_DST, &host.octets());
    Message { kind: libc::RTM_NEWROUTE, flags: CREATE, body: body.bytes(libc::RTA_GATEWAY, &gateway.octets()) }
}

/// An `unreachable` route over a whole range, with its owner as the metric. It shows other homes and other tools that
/// the range is taken, and keeps packets for vacant slots from following the default route.
pub fn claim(range: Range, owner: u32) -> Message {
    let body = route_header(range.length, CLAIM_PROTOCOL, libc::RTN_UNREACHABLE)
        .bytes(libc::RTA_DST, &range.start.octets())
        .native(libc::RTA_PRIORITY, owner);
    Message { kind: libc::RTM_NEWROUTE, flags: CREATE, body }
}

pub fn give_up_claim(range: Range, owner: u32) -> Message {
    Message { kind: libc::RTM_DELROUTE, flags: NLM_F_ACK, ..claim(range, owner) }
}

/// Turns IPv6 off on one of this thread's links, or on all future ones for `default`.
pub fn disable_ipv6(link: &str) -> io::Result<()> {
    match fs_err::write(format!("/proc/sys/net/ipv6/conf/{link}/disable_ipv6"), "1") {
        // The kernel has no IPv6, or the link's MTU is too small for it.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// A `struct ifinfomsg` that sets `flags` and leaves the others alone.
fn link_header(link: u32, flags: u32) -> Body {
    Body::new(&[0, link, flags, flags].map(u32::to_ne_bytes).concat())
}

/// A `struct rtmsg` for the main table.
fn route_header(length: u8, protocol: u8, kind: u8) -> Body {
    Body::new(&[INET, length, 0, 0, libc::RT_TABLE_MAIN, protocol, libc::RT_SCOPE_UNIVERSE, kind, 0, 0, 0, 0])
}
