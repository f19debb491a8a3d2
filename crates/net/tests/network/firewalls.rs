//! Other programs' firewalls on the host.

use std::io::{Read, Write};

use aenv_net::Network;

use crate::stage::{HOST, Machine, PATIENCE, PUBLIC, assert_echoes, isolated, shell, wait_until};
use crate::{open, open_with, sandbox};

/// An address that each firewall's operator has refused by name.
const FORBIDDEN: &str = "203.0.113.66";

/// What Docker sets up, with a rule of the operator's where Docker says to put those.
fn docker(iptables: &str) -> String {
    let commands = [
        "-N DOCKER-USER",
        &format!("-A DOCKER-USER -d {FORBIDDEN} -j DROP"),
        "-A DOCKER-USER -j RETURN",
        "-A FORWARD -j DOCKER-USER",
        "-A FORWARD -i docker0 -j ACCEPT",
        "-P FORWARD DROP",
    ];
    commands.map(|command| format!("{iptables} {command}")).join("\n")
}

fn rules() -> String {
    shell("nft --stateless list ruleset 2>/dev/null; iptables -S; iptables-legacy -S")
}

#[test]
fn a_firewall_is_opened_after_its_operators_rules_and_left_as_it_was() {
    isolated(async || {
        let internet = Machine::internet();
        internet.add_address(FORBIDDEN);
        let (server, forbidden) = (internet.serve(PUBLIC), internet.serve(FORBIDDEN));
        // The chain that logs and rejects also serves the operator's own rule.
        let closing_reject = |iptables| {
            let commands = [
                "-N LOGDROP",
                "-A LOGDROP -m limit --limit 3/min -j LOG --log-prefix '\" -j ACCEPT '",
                "-A LOGDROP -m comment --comment 'all the rest' -j REJECT",
                &format!("-A FORWARD -d {FORBIDDEN} -j LOGDROP"),
                "-A FORWARD -j LOGDROP",
            ];
            commands.map(|command| format!("{iptables} {command}")).join("\n")
        };
        let table = |zone: &str, base: &str| {
            let zone = format!("chain zone {{ ip daddr {FORBIDDEN} drop; {zone} }}");
            format!(
                "nft 'table inet wall {{ {zone}; chain through {{ type filter hook forward priority 10; {base} }}; }}'"
            )
        };
        let firewalls = [
            docker("iptables"),
            docker("iptables-legacy"),
            closing_reject("iptables"),
            closing_reject("iptables-legacy"),
            table("limit rate 3/minute log; reject;", "ct state established accept; goto zone;"),
            table("", "policy drop; goto zone;"),
            table("", "policy drop; jump zone; return;"),
        ];
        for firewall in firewalls {
            shell(&firewall);
            let before = rules();
            let (state, network) = open().await;
            let (_slot, guest) = sandbox(&network).await;
            guest.assert_reaches(&server);
            guest.assert_denied(&forbidden);
            assert_eq!(aenv_net::diagnose(), [""; 0]);

            let opened = rules();
            Network::open(state.path(), &[]).await.unwrap();
            assert_eq!(rules().matches("aenv0s").count(), opened.matches("aenv0s").count());
            Network::remove(state.path()).await.unwrap();
            assert_eq!(rules(), before);
            shell("nft flush ruleset; for command in -F -X '-P FORWARD ACCEPT'; do iptables-legacy $command; done");
        }
    });
}

#[test]
fn a_firewall_that_starts_or_reloads_later_is_opened_too() {
    isolated(async || {
        let internet = Machine::internet();
        let server = internet.serve(PUBLIC);
        let (_state, network) = open().await;
        let (_other_state, other) = open().await;
        let (_slot, guest) = sandbox(&network).await;
        let _upkeep = [network, other].map(|network| tokio::spawn(network.keep_connected()));
        let is_whole = || aenv_net::diagnose().is_empty();

        shell(&docker("iptables"));
        wait_until("the firewall to be opened", is_whole).await;
        guest.assert_reaches(&server);

        shell(&format!("nft flush ruleset\n{}", docker("iptables")));
        wait_until("the home's table to be back", is_whole).await;
        guest.assert_reaches(&server);

        shell(&format!("iptables -A FORWARD -d {PUBLIC} -j DROP"));
        wait_until("the operator's new rule to come first", is_whole).await;
        guest.assert_denied(&server);
        assert_eq!(shell("iptables -S").matches("aenv").count(), 4);

        shell("iptables -P FORWARD ACCEPT");
        wait_until("the rules to go, since none is needed", || !shell("iptables -S").contains("aenv")).await;
    });
}

#[test]
fn rules_give_way_to_later_refusals_but_not_to_later_acceptances() {
    isolated(async || {
        for iptables in ["iptables", "iptables-legacy"] {
            shell(&docker(iptables));
            let (state, _) = open().await;
            let last_after = async |rule| {
                shell(&format!("{iptables} -A FORWARD {rule}"));
                Network::open(state.path(), &[]).await.unwrap();
                shell(&format!("{iptables} -S FORWARD | tail -n 1"))
            };
            assert!(last_after("-m mark --mark 1 -j ACCEPT").await.contains("mark"));
            assert!(last_after("-j MARK --set-mark 1").await.contains("MARK"));
            assert!(last_after("-p udp -j DROP").await.contains("aenv0s+"));
            assert_eq!(shell(&format!("{iptables} -S")).matches("aenv").count(), 2);
            Network::remove(state.path()).await.unwrap();
        }
    });
}

#[test]
fn what_an_operator_has_shut_off_or_allowed_in_part_stays_so() {
    isolated(async || {
        for iptables in ["iptables", "iptables-legacy"] {
            for rule in ["-I DOCKER-USER -j DROP", "-I FORWARD -j DROP", "-I FORWARD -i aenv+ -d 192.0.2.1 -j ACCEPT"] {
                shell(&docker(iptables));
                let (state, _) = open().await;
                shell(&format!("{iptables} {rule}"));
                Network::open(state.path(), &[]).await.unwrap();
                assert!(!shell(&format!("{iptables} -S")).contains("aenv0s"), "{iptables} {rule}");
                Network::remove(state.path()).await.unwrap();
                assert_eq!(aenv_net::diagnose_with(&aenv_net::Options::default()).len(), 1);
                shell(&format!("for command in -F -X '-P FORWARD ACCEPT'; do {iptables} $command; done"));
            }
        }
    });
}

#[test]
fn a_connection_to_the_host_that_was_made_while_the_table_was_gone_is_cut() {
    isolated(async || {
        let internet = Machine::internet();
        let (server, on_host) = (internet.serve(PUBLIC), Machine::host().serve(HOST));
        let (_state, network) = open().await;
        let (_slot, guest) = sandbox(&network).await;
        let outward = guest.connect(server.address, PATIENCE).unwrap();
        // Without the table the handshake's last packet would leave untranslated, and the server would answer with a reset.
        server.callers.recv_timeout(PATIENCE).unwrap();

        shell("nft 'flush ruleset; table ip wall { chain in { type filter hook input priority 0; ct state new; }; }'");
        let inward = guest.connect(on_host.address, PATIENCE).unwrap();
        assert_echoes(&inward, 5);
        let _upkeep = tokio::spawn(network.keep_connected());
        let is_cut = || (&inward).write_all(b"x").and_then(|()| (&inward).read_exact(&mut [0])).is_err();
        wait_until("the connection to be cut", is_cut).await;
        assert_echoes(&outward, 5);
    });
}

#[test]
fn a_reject_is_found_where_nft_cannot_name_it() {
    isolated(async || {
        // As Ubuntu 22.04's does, this one lists each of iptables' extensions without its name.
        let directory = tempfile::tempdir().unwrap();
        let (real, path) = (shell("readlink -f $(command -v nft)"), directory.path().display());
        let script =
            format!("#!/bin/bash\nset -o pipefail\n{path}/real \"$@\" | sed 's/\"xt\": {{[^}}]*}}/\"xt\": null/g'\n");
        std::fs::write(directory.path().join("old"), script).unwrap();
        shell(&format!("cp {0} {path}/real; chmod +x {path}/old; mount --bind {path}/old {0}", real.trim()));
        shell("iptables -A FORWARD -j REJECT");
        assert!(shell("nft --json list ruleset").contains("\"xt\": null"));

        let internet = Machine::internet();
        let (state, network) = open().await;
        let (_slot, guest) = sandbox(&network).await;
        guest.assert_reaches(&internet.serve(PUBLIC));
        Network::remove(state.path()).await.unwrap();
        assert!(!shell("iptables -S").contains("aenv"));
    });
}

#[test]
fn a_firewall_is_only_reported_if_the_operator_wants_that() {
    isolated(async || {
        shell(&docker("iptables"));
        assert_eq!(aenv_net::diagnose_with(&aenv_net::Options::default()), [""; 0]);
        assert_eq!(aenv_net::diagnose().len(), 1);
        let before = shell("iptables -S");
        let _home = open_with(|options| options.opens_firewalls = false).await.unwrap();
        assert_eq!(shell("iptables -S"), before);
        assert_eq!(aenv_net::diagnose_with(&aenv_net::Options::default()).len(), 1);
    });
}

#[test]
fn a_dropping_firewall_is_reported_with_a_command_that_mends_it() {
    isolated(async || {
        let internet = Machine::internet();
        let server = internet.serve(PUBLIC);
        let (_state, network) = open().await;
        let (_slot, guest) = sandbox(&network).await;
        let firewalls = [
            "nft 'table inet wall { chain through { type filter hook forward priority 0; policy drop; }; }'",
            "iptables -P FORWARD DROP",
        ];
        for firewall in firewalls {
            shell(firewall);
            guest.assert_denied(&server);
            let [problem] = &aenv_net::diagnose()[..] else { panic!("{:?}", aenv_net::diagnose()) };
            shell(problem.split('`').nth(1).unwrap());
            guest.assert_reaches(&server);
            assert_eq!(aenv_net::diagnose(), [""; 0]);
        }
        shell("nft flush ruleset");
        assert!(aenv_net::diagnose()[0].contains("aenv0 has been deleted"));
    });
}
