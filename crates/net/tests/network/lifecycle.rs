//! Opening, restarting, reusing and removing.

use std::collections::BTreeSet;

use aenv_net::Network;

use crate::dns::{assert_resolves, start_resolver};
use crate::stage::{Machine, PATIENCE, PUBLIC, SILENCE, assert_echoes, isolated, shell};
use crate::{abandon, open, sandbox, veth_addresses};

fn host_state() -> String {
    shell("ip -brief link; ip -4 route show table all; nft list ruleset; grep . /proc/sys/net/ipv4/conf/*/forwarding")
}

#[test]
fn homes_that_start_together_avoid_each_other_routes_and_resolvers() {
    isolated(async || {
        let internet = Machine::internet();
        let server = internet.serve(PUBLIC);
        shell("ip route add 10.0.0.0/8 via 198.51.100.1 table 52; echo nameserver 172.29.0.2 > /etc/resolv.conf");
        let before = host_state();
        let homes = <[_; 3]>::from(tokio::join!(open(), open(), open()));
        let mut sandboxes = Vec::new();
        for (_, network) in &homes {
            sandboxes.push(sandbox(network).await);
        }
        let addresses: BTreeSet<_> = sandboxes.iter().map(|(slot, _)| veth_addresses(slot).1).collect();
        assert_eq!(Vec::from_iter(addresses), ["172.29.32.1", "172.29.64.1", "172.29.96.1"]);

        for (removed, (state, _)) in homes.iter().enumerate() {
            sandboxes[removed..].iter().for_each(|(_, guest)| drop(guest.assert_reaches(&server)));
            Network::remove(state.path()).await.unwrap();
        }
        assert_eq!(host_state(), before);
    });
}

#[test]
fn a_restart_keeps_connections_and_adopts_slots() {
    isolated(async || {
        let internet = Machine::internet();
        let server = internet.serve(PUBLIC);
        start_resolver();
        let (state, network) = open().await;
        let (slot, guest) = sandbox(&network).await;
        let (index, hypervisor) = (slot.index(), Machine::of(slot.namespace()));
        let stream = guest.connect(server.address, PATIENCE).unwrap();
        let before = host_state();
        abandon(slot).await;
        drop(network);
        assert_echoes(&stream, 5);

        let network = Network::open(state.path(), &[]).await.unwrap();
        assert_eq!(host_state(), before);
        assert_echoes(&stream, 5);
        let fresh = network.create_slot().await.unwrap();
        assert_ne!(fresh.index(), index);
        for wrong in [Machine::of(fresh.namespace()), Machine::host()] {
            assert!(
                network.adopt_slot(index, wrong.namespace).await.unwrap_err().to_string().contains("not connected")
            );
        }
        let slot = network.adopt_slot(index, hypervisor.namespace.try_clone().unwrap()).await.unwrap();
        assert!(
            network.adopt_slot(index, hypervisor.namespace).await.unwrap_err().to_string().contains("already held")
        );
        assert_resolves(&guest);

        slot.release().await;
        fresh.release().await;
        assert!(!shell("ip link").contains("aenv"));
    });
}

#[test]
fn a_home_is_found_again_without_its_record_or_without_its_route() {
    isolated(async || {
        let ((first, _), (second, _)) = (open().await, open().await);
        Network::remove(first.path()).await.unwrap();
        let before = host_state();
        for damage in [format!("rm -r {}", second.path().display()), "ip route flush type unreachable".into()] {
            shell(&damage);
            Network::open(second.path(), &[]).await.unwrap();
            assert_eq!(host_state(), before);
        }
    });
}

#[test]
fn a_reused_address_inherits_no_connections() {
    isolated(async || {
        let internet = Machine::internet();
        let server = internet.udp(PUBLIC, 7);
        let (state, mut network) = open().await;
        let (_slot, bystander) = sandbox(&network).await;
        let call = |guest: &Machine, port| {
            let socket = guest.udp("0.0.0.0", port);
            socket.send_to(b"hello", (PUBLIC, 7)).unwrap();
            (socket, server.recv_from(&mut [0; 8]).unwrap().1)
        };
        let (kept, kept_peer) = call(&bystander, 4000);
        for restart in [false, true] {
            let (old, guest) = sandbox(&network).await;
            let (index, (_, peer)) = (old.index(), call(&guest, 5000));
            if restart {
                drop(old);
                shell(&format!("ip link delete aenv0s{index}"));
                network = Network::open(state.path(), &[]).await.unwrap();
            } else {
                old.release().await;
            }
            let new = network.create_slot().await.unwrap();
            assert_eq!(new.index(), index);
            let inside = Machine::of(new.namespace());
            inside.shell("nft flush ruleset");
            let heir = inside.udp("0.0.0.0", 5000);
            heir.set_read_timeout(Some(SILENCE)).unwrap();
            server.send_to(b"late", peer).unwrap();
            assert!(heir.recv(&mut [0; 8]).is_err());
            server.send_to(b"late", kept_peer).unwrap();
            assert_eq!(kept.recv(&mut [0; 8]).unwrap(), 4);
            new.release().await;
        }
    });
}

#[test]
fn an_index_whose_link_exists_is_passed_over() {
    isolated(async || {
        let (_state, network) = open().await;
        shell("ip link add aenv0s0 type veth peer name other");
        assert_eq!(network.create_slot().await.unwrap().index(), 1);
    });
}

#[test]
fn removal_and_failure_leave_nothing() {
    isolated(async || {
        let _internet = Machine::internet();
        shell("nft add table inet theirs");
        let (before, parent) = (host_state(), tempfile::tempdir().unwrap());
        let state = parent.path().join("state");
        Network::remove(&state).await.unwrap();

        shell("mount --bind -o ro /proc/sys/net /proc/sys/net");
        assert!(Network::open(&state, &[]).await.unwrap_err().to_string().contains("must be writable"));
        shell("umount --lazy /proc/sys/net");
        assert_eq!(host_state(), before);

        let network = Network::open(&state, &[]).await.unwrap();
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (baseline, mut slots) = (descriptors(), Vec::new());
        for _ in 0..20 {
            slots.push(network.create_slot().await.unwrap());
        }
        assert_eq!(descriptors() - baseline, 3 * slots.len());
        for _ in 0..2 {
            Network::remove(&state).await.unwrap();
            assert_eq!(host_state(), before);
        }
        assert_eq!(std::fs::read_dir(&state).unwrap().count(), 0);
    });
}
