//! The rules inside a sandbox's namespace. They are encoded here because running `nft` would take longer than all the
//! rest of making a slot. Attribute numbers are those of `linux/netfilter/nf_tables.h`.

use std::io;
use std::net::Ipv4Addr;

use aenv_api::link::GUEST_ADDRESS;
use libc::{NF_ACCEPT, NF_DROP, NFT_CMP_EQ, NFT_CMP_NEQ, NFT_META_IIF, NFT_META_L4PROTO, NFT_META_OIF, NFT_REG_1};

use crate::dns;
use crate::netlink::{Body, Message, Netlink};

const TABLE: &str = "sandbox";
const ESTABLISHED_OR_RELATED: u32 = 0b110;

/// Installs the rules in one transaction, through a netfilter socket of the namespace.
pub fn install(netlink: &mut Netlink, tap: u32, veth: u32, address: Ipv4Addr) -> io::Result<()> {
    let (tap, veth) = (tap.to_ne_bytes(), veth.to_ne_bytes());
    let guest = GUEST_ADDRESS.octets();
    let to_resolver = |protocol: i32| {
        Rule::default()
            .meta(NFT_META_L4PROTO)
            .compare(NFT_CMP_EQ, &[protocol as u8])
            .destination_port()
            .compare(NFT_CMP_EQ, &dns::PORT.to_be_bytes())
            .verdict(NF_ACCEPT)
    };
    let arriving = [
        // The guest may use no address but its own.
        Rule::default()
            .meta(NFT_META_IIF)
            .compare(NFT_CMP_EQ, &tap)
            .source()
            .compare(NFT_CMP_NEQ, &guest)
            .verdict(NF_DROP),
        // Nothing but replies comes in from outside.
        Rule::default().known_connection().verdict(NF_ACCEPT),
        Rule::default().meta(NFT_META_IIF).compare(NFT_CMP_EQ, &veth).verdict(NF_DROP),
    ];
    // Of the host's sockets in here, the guest reaches the resolver and those that connected to it.
    let local = [
        Rule::default().known_connection().verdict(NF_ACCEPT),
        to_resolver(libc::IPPROTO_UDP),
        to_resolver(libc::IPPROTO_TCP),
        Rule::default().verdict(NF_DROP),
    ];
    let leaving = [Rule::default().meta(NFT_META_OIF).compare(NFT_CMP_EQ, &veth).translate_source(address)];

    let mut batch = vec![boundary(libc::NFNL_MSG_BATCH_BEGIN), create(libc::NFT_MSG_NEWTABLE, in_table())];
    batch.extend(chain("prerouting", "filter", libc::NF_INET_PRE_ROUTING, libc::NF_IP_PRI_FILTER, arriving));
    batch.extend(chain("input", "filter", libc::NF_INET_LOCAL_IN, libc::NF_IP_PRI_FILTER, local));
    batch.extend(chain("postrouting", "nat", libc::NF_INET_POST_ROUTING, libc::NF_IP_PRI_NAT_SRC, leaving));
    // Errors are reported unasked, so one acknowledgement at the end is enough.
    if let Some(last) = batch.last_mut() {
        last.flags |= libc::NLM_F_ACK;
    }
    batch.push(boundary(libc::NFNL_MSG_BATCH_END));
    netlink.request(batch).map(drop)
}

fn boundary(kind: i32) -> Message {
    Message { kind: kind as u16, flags: 0, body: Body::new(&[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]) }
}

fn create(kind: i32, body: Body) -> Message {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    Message { kind, flags: libc::NLM_F_CREATE | libc::NLM_F_APPEND, body }
}

fn in_table() -> Body {
    Body::new(&[libc::NFPROTO_IPV4 as u8, 0, 0, 0]).text(1, TABLE)
}

fn chain(name: &str, kind: &str, hook: i32, priority: i32, rules: impl IntoIterator<Item = Rule>) -> Vec<Message> {
    let hook = Body::default().big_endian(1, hook).big_endian(2, priority);
    let chain = create(libc::NFT_MSG_NEWCHAIN, in_table().text(3, name).nested(4, hook).text(7, kind));
    let rules = rules.into_iter().map(|rule| create(libc::NFT_MSG_NEWRULE, in_table().text(2, name).nested(4, rule.0)));
    std::iter::once(chain).chain(rules).collect()
}

/// A list of expressions, each of which loads the first register or acts on it.
#[derive(Default)]
struct Rule(Body);

impl Rule {
    fn expression(self, name: &str, data: Body) -> Self {
        Self(self.0.nested(1, Body::default().text(1, name).nested(2, data)))
    }

    fn meta(self, key: i32) -> Self {
        self.expression("meta", register().big_endian(2, key))
    }

    fn payload(self, header: i32, offset: i32, length: i32) -> Self {
        self.expression("payload", register().big_endian(2, header).big_endian(3, offset).big_endian(4, length))
    }

    fn source(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 12, 4)
    }

    fn destination_port(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
    }

    fn compare(self, operator: i32, bytes: &[u8]) -> Self {
        self.expression("cmp", register().big_endian(2, operator).nested(3, value(bytes)))
    }

    fn known_connection(self) -> Self {
        let (mask, zero) = (ESTABLISHED_OR_RELATED.to_ne_bytes(), [0; 4]);
        let masked =
            register().big_endian(2, NFT_REG_1).big_endian(3, 4).nested(4, value(&mask)).nested(5, value(&zero));
        self.expression("ct", register().big_endian(2, libc::NFT_CT_STATE))
            .expression("bitwise", masked)
            .compare(NFT_CMP_NEQ, &zero)
    }

    fn verdict(self, code: i32) -> Self {
        let verdict = Body::default().nested(2, Body::default().big_endian(1, code));
        self.expression("immediate", Body::default().big_endian(1, libc::NFT_REG_VERDICT).nested(2, verdict))
    }

    fn translate_source(self, address: Ipv4Addr) -> Self {
        let nat = Body::default().big_endian(1, libc::NFT_NAT_SNAT).big_endian(2, libc::NFPROTO_IPV4);
        self.expression("immediate", register().nested(2, value(&address.octets())))
            .expression("nat", nat.big_endian(3, NFT_REG_1))
    }
}

fn register() -> Body {
    Body::default().big_endian(1, NFT_REG_1)
}

fn value(bytes: &[u8]) -> Body {
    Body::default().bytes(1, bytes)
}
