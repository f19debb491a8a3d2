//! nftables over netlink, because running `nft` would take longer than all the rest of making a slot. Attribute
//! numbers are those of `linux/netfilter/nf_tables.h`.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use libc::{NFT_CMP_EQ, NFT_CMP_NEQ, NFT_REG_1};

use crate::range::{Range, Ranges};
use crate::socket::{Body, Message, Netlink, attribute, field, records};

const NEW: u32 = 0b1000;
const ESTABLISHED_OR_RELATED: u32 = 0b110;
const INVALID_OR_UNTRACKED: u32 = 0b100_0001;
const DESTINATION_TRANSLATED: u32 = 1 << 5;
const ICMP_PROHIBITED: u8 = 13;
/// The number by which `nft list` knows to print a set's keys as addresses.
const ADDRESS_TYPE: i32 = 7;
/// Likewise for an address, a protocol and a port, each in four bytes.
const ATTEMPT_TYPE: i32 = ADDRESS_TYPE << 12 | 12 << 6 | 13;
/// An element has no time of its own, but what is left of this tells its age.
const ATTEMPT_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// Keeps a list of elements within the 16-bit length of its attribute.
const ELEMENTS_PER_MESSAGE: usize = 1024;

/// Applies the changes in one transaction.
pub fn commit(netlink: &mut Netlink, mut changes: Vec<Message>) -> io::Result<()> {
    let boundary =
        |kind| Message { kind: kind as u16, flags: 0, body: Body::new(&[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]) };
    // Errors are reported unasked, so one acknowledgement at the end is enough.
    let Some(last) = changes.last_mut() else { return Ok(()) };
    last.flags |= libc::NLM_F_ACK;
    let (begin, end) = (boundary(libc::NFNL_MSG_BATCH_BEGIN), boundary(libc::NFNL_MSG_BATCH_END));
    netlink.request([begin].into_iter().chain(changes).chain([end])).map(drop)
}

/// A number that changes with every change to any table of the namespace.
pub fn generation(netlink: &mut Netlink) -> io::Result<u32> {
    let replies = netlink.request([message(libc::NFT_MSG_GETGEN, libc::NLM_F_ACK, Body::new(&[0; 4]))])?;
    let id = replies.first().and_then(|reply| field(attribute(reply.get(4..)?, 1)?, 0));
    id.map(u32::from_be_bytes).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// The first try to connect to one destination, as [`Rule::note_attempt`] recorded it.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub address: Ipv4Addr,
    pub protocol: u8,
    pub port: u16,
    pub age: Duration,
}

impl Attempt {
    fn parse(element: &[u8]) -> Option<Self> {
        let key = attribute(attribute(element, 1)?, 1)?;
        let left = Duration::from_millis(u64::from_be_bytes(field(attribute(element, 5)?, 0)?));
        Some(Self {
            address: Ipv4Addr::from_octets(field(key, 0)?),
            protocol: *key.get(4)?,
            port: u16::from_be_bytes(field(key, 8)?),
            age: ATTEMPT_LIFETIME.saturating_sub(left),
        })
    }
}

/// Makes the messages that change one table.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    family: i32,
    name: &'a str,
}

impl<'a> Table<'a> {
    pub const fn ipv4(name: &'a str) -> Self {
        Self { family: libc::NFPROTO_IPV4, name }
    }

    pub const fn inet(name: &'a str) -> Self {
        Self { family: libc::NFPROTO_INET, name }
    }

    fn body(self) -> Body {
        Body::new(&[self.family as u8, 0, 0, 0]).text(1, self.name)
    }

    pub fn create(self) -> Message {
        add(libc::NFT_MSG_NEWTABLE, self.body())
    }

    pub fn delete(self) -> Message {
        message(libc::NFT_MSG_DELTABLE, 0, self.body())
    }

    pub fn has_chain(self, netlink: &mut Netlink, name: &str) -> io::Result<bool> {
        match netlink.request([message(libc::NFT_MSG_GETCHAIN, libc::NLM_F_ACK, self.body().text(3, name))]) {
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// A chain that packets enter by themselves.
    pub fn hook(
        self,
        name: &str,
        kind: &str,
        hook: i32,
        priority: i32,
        rules: impl IntoIterator<Item = Rule>,
    ) -> Vec<Message> {
        let hook = Body::default().big_endian(1, hook).big_endian(2, priority);
        self.fill(add(libc::NFT_MSG_NEWCHAIN, self.body().text(3, name).nested(4, hook).text(7, kind)), name, rules)
    }

    /// A chain to jump to.
    pub fn chain(self, name: &str, rules: impl IntoIterator<Item = Rule>) -> Vec<Message> {
        self.fill(add(libc::NFT_MSG_NEWCHAIN, self.body().text(3, name)), name, rules)
    }

    pub fn replace_rules(self, chain: &str, rules: impl IntoIterator<Item = Rule>) -> Vec<Message> {
        self.fill(message(libc::NFT_MSG_DELRULE, 0, self.body().text(2, chain)), chain, rules)
    }

    fn fill(self, first: Message, chain: &str, rules: impl IntoIterator<Item = Rule>) -> Vec<Message> {
        let append = |rule: Rule| add(libc::NFT_MSG_NEWRULE, self.body().text(2, chain).nested(4, rule.0));
        [first].into_iter().chain(rules.into_iter().map(append)).collect()
    }

    fn set(self, name: &str, flags: i32) -> Message {
        let keys = self.body().text(2, name).big_endian(3, flags).big_endian(4, ADDRESS_TYPE).big_endian(5, 4);
        // The kernel insists on an ID, though rules find the set by its name.
        add(libc::NFT_MSG_NEWSET, keys.big_endian(10, 0))
    }

    pub fn address_set(self, name: &str) -> Message {
        self.set(name, 0)
    }

    /// A set for [`Rule::note_attempt`], which takes no more once it has `size` elements.
    pub fn attempt_set(self, name: &str, size: usize) -> Message {
        // By default the kernel would look for expired elements every second, in every idle sandbox.
        const SWEEP_INTERVAL_MS: i32 = 24 * 3600 * 1000;
        let flags = libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL;
        let keys = self.body().text(2, name).big_endian(3, flags).big_endian(4, ATTEMPT_TYPE).big_endian(5, 12);
        let bounded = keys.nested(9, Body::default().big_endian(1, size as i32)).big_endian(10, 0);
        let lifetime = ATTEMPT_LIFETIME.as_millis() as u64;
        add(libc::NFT_MSG_NEWSET, bounded.bytes(11, &lifetime.to_be_bytes()).big_endian(12, SWEEP_INTERVAL_MS))
    }

    /// What an [attempt set](Self::attempt_set) holds, or None if there is no such set.
    pub fn attempts(self, netlink: &mut Netlink, set: &str) -> io::Result<Option<Vec<Attempt>>> {
        let replies =
            match netlink.request([message(libc::NFT_MSG_GETSETELEM, libc::NLM_F_DUMP, self.body().text(2, set))]) {
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(None),
                replies => replies?,
            };
        let lists = replies.iter().filter_map(|reply| attribute(reply.get(4..)?, 3));
        Ok(Some(lists.flat_map(records).filter_map(|element| Attempt::parse(element.get(4..)?)).collect()))
    }

    pub fn empty_set(self, set: &str) -> Message {
        message(libc::NFT_MSG_DELSETELEM, 0, self.body().text(2, set))
    }

    pub fn range_set(self, name: &str, ranges: &Ranges) -> Vec<Message> {
        let bounds = ranges.spans().iter().flat_map(|&(first, last)| {
            let end = last.checked_add(1).map(|end| key(end).big_endian(3, libc::NFT_SET_ELEM_INTERVAL_END));
            [key(first)].into_iter().chain(end)
        });
        let elements = self.elements(libc::NFT_MSG_NEWSETELEM, libc::NLM_F_CREATE, name, bounds);
        [self.set(name, libc::NFT_SET_INTERVAL)].into_iter().chain(elements).collect()
    }

    pub fn add_addresses(self, set: &str, addresses: impl IntoIterator<Item = Ipv4Addr>) -> Vec<Message> {
        let keys = addresses.into_iter().map(|address| key(address.to_bits()));
        self.elements(libc::NFT_MSG_NEWSETELEM, libc::NLM_F_CREATE, set, keys)
    }

    pub fn remove_addresses(self, set: &str, addresses: impl IntoIterator<Item = Ipv4Addr>) -> Vec<Message> {
        self.elements(libc::NFT_MSG_DELSETELEM, 0, set, addresses.into_iter().map(|address| key(address.to_bits())))
    }

    fn elements(self, kind: i32, flags: i32, set: &str, elements: impl Iterator<Item = Body>) -> Vec<Message> {
        let (mut elements, mut messages) = (elements.peekable(), Vec::new());
        while elements.peek().is_some() {
            let some = elements.by_ref().take(ELEMENTS_PER_MESSAGE);
            let list = some.fold(Body::default(), |list, element| list.nested(1, element));
            messages.push(message(kind, flags, self.body().text(2, set).nested(3, list)));
        }
        messages
    }
}

fn message(kind: i32, flags: i32, body: Body) -> Message {
    Message { kind: (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags, body }
}

fn add(kind: i32, body: Body) -> Message {
    message(kind, libc::NLM_F_CREATE | libc::NLM_F_APPEND, body)
}

fn key(address: u32) -> Body {
    Body::default().nested(1, value(&address.to_be_bytes()))
}

/// A list of expressions, each of which loads the first register or acts on it.
#[derive(Default)]
pub struct Rule(Body);

impl Rule {
    fn expression(self, name: &str, data: Body) -> Self {
        Self(self.0.nested(1, Body::default().text(1, name).nested(2, data)))
    }

    pub fn meta(self, key: i32) -> Self {
        self.expression("meta", register().big_endian(2, key))
    }

    fn payload(self, header: i32, offset: i32, length: i32) -> Self {
        self.expression("payload", register().big_endian(2, header).big_endian(3, offset).big_endian(4, length))
    }

    pub fn source(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 12, 4)
    }

    pub fn destination(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 16, 4)
    }

    pub fn destination_port(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
    }

    pub fn source_port(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0, 2)
    }

    pub fn set_source_port(self, protocol: i32, port: u16) -> Self {
        self.set_port(protocol, 0, port)
    }

    pub fn set_destination_port(self, protocol: i32, port: u16) -> Self {
        self.set_port(protocol, 2, port)
    }

    /// Changes one TCP or UDP packet and its checksum, with no regard to its connection.
    fn set_port(self, protocol: i32, offset: i32, port: u16) -> Self {
        let checksum_offset = if protocol == libc::IPPROTO_UDP { 6 } else { 16 };
        let field = Body::default().big_endian(2, libc::NFT_PAYLOAD_TRANSPORT_HEADER).big_endian(3, offset);
        let field = field.big_endian(4, 2).big_endian(5, NFT_REG_1);
        let change = field.big_endian(6, libc::NFT_PAYLOAD_CSUM_INET).big_endian(7, checksum_offset);
        self.expression("immediate", register().nested(2, value(&port.to_be_bytes()))).expression("payload", change)
    }

    pub fn compare(self, operator: i32, bytes: &[u8]) -> Self {
        self.expression("cmp", register().big_endian(2, operator).nested(3, value(bytes)))
    }

    fn mask(self, mask: [u8; 4]) -> Self {
        let operands = register().big_endian(2, NFT_REG_1).big_endian(3, 4);
        self.expression("bitwise", operands.nested(4, value(&mask)).nested(5, value(&[0; 4])))
    }

    fn in_state(self, states: u32) -> Self {
        let state = self.expression("ct", register().big_endian(2, libc::NFT_CT_STATE));
        state.mask(states.to_ne_bytes()).compare(NFT_CMP_NEQ, &[0; 4])
    }

    pub fn new_connection(self) -> Self {
        self.in_state(NEW)
    }

    /// Matches the packets that came by a link whose group has any of these bits.
    pub fn arrived_in_group(self, bits: u32) -> Self {
        self.meta(libc::NFT_META_IIFGROUP).mask(bits.to_ne_bytes()).compare(NFT_CMP_NEQ, &[0; 4])
    }

    /// Adds the connection's destination to an [attempt set](Table::attempt_set). A full set ends the rule, so a verdict
    /// needs a rule of its own.
    pub fn note_attempt(self, set: &str) -> Self {
        let parts = [libc::NFT_CT_DST_IP, libc::NFT_CT_PROTOCOL, libc::NFT_CT_PROTO_DST];
        let loaded = parts.into_iter().zip(libc::NFT_REG32_00..).fold(self, |rule, (key, register)| {
            rule.expression("ct", Body::default().big_endian(1, register).big_endian(2, key).bytes(3, &[0]))
        });
        let change = Body::default().text(1, set).big_endian(3, libc::NFT_DYNSET_OP_ADD);
        loaded.expression("dynset", change.big_endian(4, libc::NFT_REG32_00))
    }

    pub fn known_connection(self) -> Self {
        self.in_state(ESTABLISHED_OR_RELATED)
    }

    /// Matches the packets of connections whose destination has been translated.
    pub fn redirected(self) -> Self {
        let status = self.expression("ct", register().big_endian(2, libc::NFT_CT_STATUS));
        status.mask(DESTINATION_TRANSLATED.to_ne_bytes()).compare(NFT_CMP_NEQ, &[0; 4])
    }

    /// Matches the packets that reset a connection, which must be known to be TCP.
    pub fn resetting(self) -> Self {
        const RST: u8 = 4;
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 12, 4).mask([0, RST, 0, 0]).compare(NFT_CMP_NEQ, &[0; 4])
    }

    pub fn no_connection(self) -> Self {
        self.in_state(INVALID_OR_UNTRACKED)
    }

    /// Loads something about the connection's first packet, which is the same in both directions and before any NAT.
    fn original(self, key: i32) -> Self {
        self.expression("ct", register().big_endian(2, key).bytes(3, &[0]))
    }

    /// Matches the packets of connections made to an address in the set.
    pub fn connected_to_any(self, set: &str) -> Self {
        self.original(libc::NFT_CT_DST_IP).expression("lookup", Body::default().text(1, set).big_endian(2, NFT_REG_1))
    }

    pub fn connected_to(self, range: Range) -> Self {
        self.original(libc::NFT_CT_DST_IP).mask(range.mask().to_be_bytes()).compare(NFT_CMP_EQ, &range.start.octets())
    }

    pub fn connected_to_port(self, protocol: i32, port: u16) -> Self {
        let protocol = self.original(libc::NFT_CT_PROTOCOL).compare(NFT_CMP_EQ, &[protocol as u8]);
        protocol.original(libc::NFT_CT_PROTO_DST).compare(NFT_CMP_EQ, &port.to_be_bytes())
    }

    /// Matches the packets beyond a rate, which a second's worth may exceed.
    pub fn beyond(self, bytes_per_second: u64) -> Self {
        let rate = Body::default().bytes(1, &bytes_per_second.to_be_bytes()).bytes(2, &1_u64.to_be_bytes());
        self.expression("limit", rate.big_endian(4, libc::NFT_LIMIT_PKT_BYTES).big_endian(5, libc::NFT_LIMIT_F_INV))
    }

    /// Matches the first packets of connections, while more than `count` of those that came this far are open.
    pub fn beyond_connections(self, count: u32) -> Self {
        const OVER: i32 = 1;
        self.in_state(NEW).expression("connlimit", Body::default().bytes(1, &count.to_be_bytes()).big_endian(2, OVER))
    }

    pub fn reset_tcp(self) -> Self {
        let tcp = self.meta(libc::NFT_META_L4PROTO).compare(NFT_CMP_EQ, &[libc::IPPROTO_TCP as u8]);
        tcp.expression("reject", Body::default().big_endian(1, libc::NFT_REJECT_TCP_RST))
    }

    pub fn prohibit(self) -> Self {
        let reply = Body::default().big_endian(1, libc::NFT_REJECT_ICMP_UNREACH).bytes(2, &[ICMP_PROHIBITED]);
        self.expression("reject", reply)
    }

    pub fn jump(self, chain: &str) -> Self {
        self.decide(Body::default().big_endian(1, libc::NFT_JUMP).text(2, chain))
    }

    pub fn verdict(self, code: i32) -> Self {
        self.decide(Body::default().big_endian(1, code))
    }

    fn decide(self, verdict: Body) -> Self {
        let verdict = Body::default().nested(2, verdict);
        self.expression("immediate", Body::default().big_endian(1, libc::NFT_REG_VERDICT).nested(2, verdict))
    }

    pub fn translate_source(self, address: Ipv4Addr) -> Self {
        let nat = Body::default().big_endian(1, libc::NFT_NAT_SNAT).big_endian(2, libc::NFPROTO_IPV4);
        self.expression("immediate", register().nested(2, value(&address.octets())))
            .expression("nat", nat.big_endian(3, NFT_REG_1))
    }

    /// Without a port, the connection keeps its own.
    pub fn translate_destination(self, address: Ipv4Addr, port: Option<u16>) -> Self {
        let nat = Body::default().big_endian(1, libc::NFT_NAT_DNAT).big_endian(2, libc::NFPROTO_IPV4);
        let nat = nat.big_endian(3, NFT_REG_1);
        let rule = self.expression("immediate", register().nested(2, value(&address.octets())));
        let Some(port) = port else { return rule.expression("nat", nat) };
        let port = Body::default().big_endian(1, libc::NFT_REG_2).nested(2, value(&port.to_be_bytes()));
        rule.expression("immediate", port).expression("nat", nat.big_endian(5, libc::NFT_REG_2))
    }

    /// Gives a connection the address of the link that it leaves by.
    pub fn masquerade(self) -> Self {
        self.expression("masq", Body::default())
    }
}

fn register() -> Body {
    Body::default().big_endian(1, NFT_REG_1)
}

fn value(bytes: &[u8]) -> Body {
    Body::default().bytes(1, bytes)
}
