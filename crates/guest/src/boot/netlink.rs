//! The changes to links for which there is no `ioctl`.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

const HEADER_LENGTH: usize = 16;
const VETH_INFO_PEER: u16 = 1;
const IFLA_NEW_IFINDEX: u16 = 49;
const LARGEST_MTU: u32 = 65_535;

/// Makes a veth with the end `name` here, and the end `peer`, which takes packets of any size, in `namespace`.
pub fn add_veth(name: &str, mac: [u8; 6], peer: &str, namespace: BorrowedFd) -> io::Result<()> {
    // The default is a queue for each CPU, which costs memory.
    let queues = [number(libc::IFLA_NUM_TX_QUEUES, 1), number(libc::IFLA_NUM_RX_QUEUES, 1)].concat();
    let peer = [
        link_header(0),
        text(libc::IFLA_IFNAME, peer),
        number(libc::IFLA_MTU, LARGEST_MTU),
        number(libc::IFLA_NET_NS_FD, namespace.as_raw_fd().cast_unsigned()),
        queues.clone(),
    ];
    let data = attribute(libc::IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, &peer.concat()));
    let link = [
        link_header(0),
        text(libc::IFLA_IFNAME, name),
        attribute(libc::IFLA_ADDRESS, &mac),
        queues,
        attribute(libc::IFLA_LINKINFO, &[text(libc::IFLA_INFO_KIND, "veth"), data].concat()),
    ];
    request(libc::RTM_NEWLINK, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &link.concat())
}

/// Moves a link to `namespace`, where it has the index `new_index`.
pub fn move_link(index: u32, namespace: BorrowedFd, new_index: u32) -> io::Result<()> {
    let namespace = number(libc::IFLA_NET_NS_FD, namespace.as_raw_fd().cast_unsigned());
    request(libc::RTM_SETLINK, 0, &[link_header(index), namespace, number(IFLA_NEW_IFINDEX, new_index)].concat())
}

pub fn rename_link(index: u32, name: &str) -> io::Result<()> {
    request(libc::RTM_SETLINK, 0, &[link_header(index), text(libc::IFLA_IFNAME, name)].concat())
}

fn request(kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let length = (HEADER_LENGTH + body.len()) as u32;
    let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
    send(&socket, &message, SendFlags::empty())?;
    // The acknowledgement is a header and an error number. What follows those is cut off.
    let mut reply = [0; HEADER_LENGTH + 4];
    recv(&socket, &mut reply[..], RecvFlags::empty())?;
    let [.., first, second, third, fourth] = reply;
    match i32::from_ne_bytes([first, second, third, fourth]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}

/// A `struct ifinfomsg` that changes no flag.
fn link_header(index: u32) -> Vec<u8> {
    [0, index, 0, 0].map(u32::to_ne_bytes).concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = value.len() as u16 + 4;
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_ne_bytes())
}
