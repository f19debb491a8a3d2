//! Egress policies, and the operator's endpoints.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use aenv_api::link::GATEWAY_ADDRESS;
use aenv_api::network::Egress;
use aenv_net::{Endpoint, Network, Policy};

use crate::stage::{HOST, Machine, PATIENCE, PUBLIC, SILENCE, Server, assert_echoes, isolated, shell, wait_until};
use crate::{abandon, open, sandbox, veth_addresses};

const ALL: &str = "0.0.0.0/0";
const SECOND: &str = "203.0.113.20";
const THIRD: &str = "192.0.2.30";
const PRIVATE: &str = "10.1.2.3";
const NAMES: [(&str, &str); 4] =
    [("one.test", PUBLIC), ("a.wild.test", SECOND), ("other.test", THIRD), ("private.wild.test", PRIVATE)];

fn list(entries: &[&str]) -> Option<Vec<String>> {
    Some(entries.iter().map(|entry| entry.to_string()).collect())
}

fn policy(allow: &[&str], deny: &[&str]) -> Policy {
    Policy::new(&Egress { allow_out: list(allow), deny_out: list(deny), ..Egress::default() }, None).unwrap()
}

fn servers() -> (Machine, [Server; 4]) {
    let internet = Machine::internet();
    [SECOND, THIRD, PRIVATE].iter().for_each(|address| internet.add_address(address));
    let servers = [PUBLIC, SECOND, THIRD, PRIVATE].map(|address| internet.serve(address));
    (internet, servers)
}

fn question(name: &str) -> Vec<u8> {
    let labels = name.split('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
    labels.chain([0, 0, 1, 0, 1]).collect()
}

/// Serves `NAMES`, each through an alias, and reports every question that it gets.
fn start_resolver() -> Receiver<Vec<u8>> {
    let (socket, (report, asked)) = (UdpSocket::bind("127.0.0.53:53").unwrap(), channel());
    thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, peer)) = socket.recv_from(&mut buffer) {
            let (id, asked) = (&buffer[..2], &buffer[12..length]);
            let _ = report.send(asked.to_vec());
            let reply = match NAMES.iter().find(|(name, _)| question(name).eq_ignore_ascii_case(asked)) {
                None => [id, b"\x81\x83\0\x01\0\0\0\0\0\0", asked].concat(),
                Some((_, address)) => {
                    let records = b"\xc0\x0c\0\x05\0\x01\0\0\0\x3c\0\x05\x03cdn\0\x03cdn\0\0\x01\0\x01\0\0\0\x3c\0\x04";
                    let address = address.parse::<Ipv4Addr>().unwrap().octets();
                    [id, b"\x81\x80\0\x01\0\x02\0\0\0\0", asked, records, &address].concat()
                }
            };
            socket.send_to(&reply, peer).unwrap();
        }
    });
    asked
}

/// The last address of the answer, or the code of the failure.
fn resolve(guest: &Machine, name: &str) -> Result<String, u8> {
    let (socket, mut reply) = (guest.udp("0.0.0.0", 0), [0; 512]);
    socket.send_to(&[&b"id\x01\0\0\x01\0\0\0\0\0\0"[..], &question(name)].concat(), (GATEWAY_ADDRESS, 53)).unwrap();
    let length = socket.recv(&mut reply).unwrap();
    match reply[3] & 0x0f {
        0 => Ok(Ipv4Addr::from_octets(*reply[..length].last_chunk().unwrap()).to_string()),
        code => Err(code),
    }
}

fn pings(guest: &Machine, address: &str) -> bool {
    use rustix::net::{AddressFamily, SocketType, ipproto, socket};
    guest.shell("echo 0 0 > /proc/sys/net/ipv4/ping_group_range");
    let socket = guest.run(|| socket(AddressFamily::INET, SocketType::DGRAM, Some(ipproto::ICMP))).unwrap();
    let socket = UdpSocket::from(socket);
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.connect((address, 0)).unwrap();
    socket.send(&[8, 0, 0, 0, 0, 0, 0, 0]).unwrap();
    socket.recv(&mut [0; 64]).is_ok()
}

#[test]
fn allowed_addresses_win_over_denied_ones_but_private_ones_stay_closed() {
    isolated(async || {
        let (_internet, [first, second, third, private]) = servers();
        let (_state, network) = open().await;
        let ((mut slot, guest), (_slot, unrestricted)) = (sandbox(&network).await, sandbox(&network).await);
        slot.enforce(policy(&[SECOND, "10.0.0.0/8"], &["203.0.113.77/24", PUBLIC])).await.unwrap();
        guest.assert_denied(&first);
        assert_eq!(guest.connect(first.address, PATIENCE).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        guest.assert_denied(&private);
        [&second, &third].iter().for_each(|server| drop(guest.assert_reaches(server)));
        assert_eq!([PUBLIC, SECOND].map(|address| pings(&guest, address)), [false, true]);
        unrestricted.assert_reaches(&first);

        let many: Vec<String> =
            (0..999).map(|index| format!("192.0.{}.{}", 2 + index / 100, index % 100 * 2)).collect();
        let many: Vec<&str> = many.iter().map(String::as_str).collect();
        slot.enforce(policy(&many, &[&many[..], &[ALL]].concat())).await.unwrap();
        guest.assert_reaches(&third);
        guest.assert_denied(&second);

        slot.enforce(Policy::default()).await.unwrap();
        guest.assert_reaches(&first);
        assert_eq!(Machine::of(slot.namespace()).shell("nft list tables"), "table ip sandbox\n");
    });
}

#[test]
fn no_internet_covers_lookups() {
    isolated(async || {
        let ((_internet, [server, ..]), asked) = (servers(), start_resolver());
        let (_state, network) = open().await;
        let (mut slot, guest) = sandbox(&network).await;
        assert_eq!(resolve(&guest, "one.test").unwrap(), PUBLIC);
        guest.assert_reaches(&server);
        assert_eq!(asked.try_iter().count(), 1);

        slot.enforce(Policy::new(&Egress::default(), Some(false)).unwrap()).await.unwrap();
        assert_eq!(resolve(&guest, "one.test"), Err(5));
        guest.assert_denied(&server);
        assert!(!pings(&guest, PUBLIC));
        assert_eq!(asked.try_iter().count(), 0);
    });
}

#[test]
fn domains_open_the_addresses_that_the_hosts_resolver_gives() {
    isolated(async || {
        let ((_internet, [first, second, third, private]), asked) = (servers(), start_resolver());
        let (_state, network) = open().await;
        let (mut slot, guest) = sandbox(&network).await;
        slot.enforce(policy(&["one.test", "*.wild.test"], &[ALL])).await.unwrap();
        guest.assert_denied(&second);
        // The guest has not asked for this one, which is looked up in the background.
        wait_until("the name to be opened", || pings(&guest, PUBLIC)).await;
        guest.assert_reaches(&first);
        assert_eq!(resolve(&guest, "A.Wild.test").unwrap(), SECOND);
        guest.assert_reaches(&second);
        assert_eq!(resolve(&guest, "private.wild.test").unwrap(), PRIVATE);
        guest.assert_denied(&private);
        assert_eq!(asked.try_iter().count(), 3);
        assert_eq!([resolve(&guest, "other.test"), resolve(&guest, "wild.test")], [Err(5), Err(5)]);
        guest.assert_denied(&third);
        assert_eq!(asked.try_iter().count(), 0);

        let egress = Egress { allow_out: list(&["*.wild.test"]), dns_servers: list(&[THIRD]), ..Egress::default() };
        slot.change_policy(Policy::new(&egress, Some(false)).unwrap()).await.unwrap();
        guest.assert_denied(&first);
        [&second, &third].iter().for_each(|server| drop(guest.assert_reaches(server)));
    });
}

#[test]
fn a_change_stops_exactly_the_connections_that_it_denies() {
    isolated(async || {
        let ((internet, [kept, ..]), _asked) = (servers(), start_resolver());
        let (_state, network) = open().await;
        let (mut slot, guest) = sandbox(&network).await;
        let kept = guest.connect(kept.address, PATIENCE).unwrap();
        let listener = internet.run(|| TcpListener::bind((SECOND, 80))).unwrap();
        let mut cut = guest.connect(listener.local_addr().unwrap(), PATIENCE).unwrap();
        let (mut far_end, _) = listener.accept().unwrap();
        let (near, far) = (guest.udp("0.0.0.0", 0), internet.udp(SECOND, 80));
        near.send_to(b"hello", (SECOND, 80)).unwrap();
        let (_, caller) = far.recv_from(&mut [0; 8]).unwrap();
        far.send_to(b"before", caller).unwrap();
        assert_eq!(near.recv(&mut [0; 8]).unwrap(), 6);

        slot.change_policy(policy(&["one.test"], &[ALL])).await.unwrap();
        assert_echoes(&kept, 1 << 16);
        far.send_to(b"after", caller).unwrap();
        far_end.write_all(b"after").unwrap();
        near.set_read_timeout(Some(SILENCE)).unwrap();
        assert!(near.recv(&mut [0; 8]).is_err());
        cut.write_all(b"after").unwrap();
        assert_eq!(cut.read(&mut [0; 8]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        far_end.set_read_timeout(Some(SILENCE)).unwrap();
        assert!(far_end.read(&mut [0; 8]).is_err());
    });
}

#[test]
fn a_policy_and_what_it_resolved_outlive_the_server() {
    isolated(async || {
        let ((_internet, [first, second, ..]), _asked) = (servers(), start_resolver());
        let (state, network) = open().await;
        let (mut slot, guest) = sandbox(&network).await;
        slot.enforce(policy(&["*.wild.test"], &[ALL])).await.unwrap();
        resolve(&guest, "a.wild.test").unwrap();
        let (index, namespace) = (slot.index(), slot.namespace().clone());
        let adopt = async |slot| {
            abandon(slot).await;
            guest.assert_denied(&first);
            let network = Network::open(state.path(), &[]).await.unwrap();
            network.adopt_slot(index, namespace.as_fd().try_clone_to_owned().unwrap()).await.unwrap()
        };
        let mut slot = adopt(slot).await;
        slot.enforce(policy(&["*.wild.test"], &[ALL])).await.unwrap();
        guest.assert_reaches(&second);
        assert_eq!(resolve(&guest, "one.test"), Err(5));

        // As after a crash between recording a change and making it.
        let mut slot = adopt(slot).await;
        slot.enforce(policy(&[PUBLIC], &[ALL])).await.unwrap();
        guest.assert_denied(&second);
        guest.assert_reaches(&first);
    });
}

#[test]
fn the_operators_endpoints_are_open_whatever_the_policy() {
    isolated(async || {
        let ((_internet, [public, _, _, private]), host) = (servers(), Machine::host());
        let office = Machine::neighbour("office", "192.168.9");
        ["192.168.9.5", "192.168.9.6"].iter().for_each(|address| office.add_address(address));
        let [named, moved] = ["192.168.9.5", "192.168.9.6"].map(|address| office.serve(address));
        let (own, other_port) = (host.serve(HOST), TcpListener::bind((HOST, 8)).unwrap());
        let hosts = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&hosts, "192.168.9.5 model.test\n").unwrap();
        shell(&format!("mount --bind {} /etc/hosts", hosts.path().display()));

        let state = tempfile::tempdir().unwrap();
        let endpoints = ["10.0.0.0/8", &format!("{HOST}:7"), "Model.test:7"].map(|text| text.parse().unwrap());
        let network = Network::open(state.path(), &endpoints).await.unwrap();
        let ((mut slot, closed), (open_slot, open)) = (sandbox(&network).await, sandbox(&network).await);
        slot.enforce(policy(&[], &[ALL])).await.unwrap();
        closed.assert_denied(&public);
        for guest in [&closed, &open] {
            [&private, &own, &named].iter().for_each(|server| drop(guest.assert_reaches(server)));
            assert!(guest.connect(other_port.local_addr().unwrap(), SILENCE).is_err());
            guest.assert_denied(&moved);
        }
        host.connect(other_port.local_addr().unwrap(), PATIENCE).unwrap();

        std::fs::write(&hosts, "192.168.9.6 model.test\n").unwrap();
        assert_eq!(resolve(&closed, "model.test").unwrap(), "192.168.9.6");
        closed.assert_reaches(&moved);

        // The first endpoint covers the sandboxes' own addresses. The slot's rules are lifted to show the host's.
        let inside = Machine::of(open_slot.namespace());
        inside.shell("nft flush chain ip sandbox input; nft flush chain ip sandbox prerouting");
        let sibling = inside.serve(&veth_addresses(&open_slot).1);
        assert!(matches!(sibling.address, SocketAddr::V4(address) if address.ip().octets()[0] == 10));
        closed.assert_denied(&sibling);
        shell("nft insert rule inet aenv0 refuse accept");
        closed.assert_reaches(&sibling);
    });
}

#[test]
fn endpoints_that_could_not_work_are_refused() {
    for text in
        ["", "a.test:", "a.test:0", "a.test:65536", "http://a.test", "*.a.test", "::1", "127.0.0.1:80", "localhost"]
    {
        assert!(text.parse::<Endpoint>().is_err(), "{text}");
    }
}
