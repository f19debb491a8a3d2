//! A sandbox's SOCKS server.

use std::io::ErrorKind;

use aenv_net::Policy;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    outside::{PRIVATE, SECOND, SOCKS, TLS_SOCKS_PORT},
    stage::{PUBLIC, wait_until},
    world::{Guest, in_a_world, rules},
};

fn proxy() -> Value {
    json!({"address": "socks.test:1080", "username": "user", "password": "password"})
}

fn with(mut proxy: Value, field: &str, value: impl Into<Value>) -> Value {
    proxy[field] = value.into();
    proxy
}

/// Sends a word to an echo server and closes its own half, and then reads to the end.
async fn echo(guest: &Guest, address: &str) -> Result<String, ErrorKind> {
    let exchange = async {
        let mut stream = guest.tcp(address.parse().unwrap(), 7).await?;
        stream.write_all(b"word").await?;
        stream.shutdown().await?;
        let mut text = String::new();
        stream.read_to_string(&mut text).await?;
        std::io::Result::Ok(text)
    };
    exchange.await.map_err(|error| error.kind())
}

#[test]
fn the_policy_and_the_rules_come_before_the_socks_server() {
    in_a_world(&[], async |world| {
        let _servers = [PUBLIC, SECOND, PRIVATE].map(|address| world.outside.machine.serve(address));
        let mut guest = world.sandbox(json!({"egressProxy": proxy()})).await;
        guest.look_up("api.test");
        assert_eq!(echo(&guest, PUBLIC).await.unwrap(), "word");
        assert_eq!(echo(&guest, PRIVATE).await, Err(ErrorKind::ConnectionRefused));

        let rules = rules(&["api.test", "private.test"], "value");
        let allowed = ["api.test", "beside.test", "private.test"];
        let network = json!({"egressProxy": proxy(), "rules": rules, "allowOut": allowed, "denyOut": ["0.0.0.0/0"]});
        world.set_network(&mut guest, network).await;
        assert_eq!(echo(&guest, SECOND).await, Err(ErrorKind::ConnectionRefused));
        assert_eq!(echo(&guest, SOCKS).await, Err(ErrorKind::ConnectionRefused));
        assert!(guest.https("private.test", "h2").await.unwrap().get().await.starts_with("502"));
        guest.look_up("beside.test");
        assert_eq!(guest.https_unresolved("api.test", "h2").await.unwrap().get().await, "value");
        assert_eq!(echo(&guest, PUBLIC).await.unwrap(), "word");
        assert_eq!(*world.outside.targets.lock(), ["203.0.113.10:7", "api.test:443", "beside.test:7"]);
    });
}

#[test]
fn a_failure_never_becomes_a_direct_connection() {
    in_a_world(&[], async |world| {
        let server = world.outside.machine.serve(PUBLIC);
        let secure = with(proxy(), "address", format!("{SOCKS}:{TLS_SOCKS_PORT}"));
        let tls = json!({"enabled": true, "serverName": "socks.test"});
        let mut guest = world.sandbox(json!({})).await;
        for (proxy, cause) in [
            (with(proxy(), "password", "wrong"), "refused the username and password"),
            (json!({"address": "socks.test:1080"}), "wants a login"),
            (with(proxy(), "address", "socks.test:1"), "cannot connect to 203.0.113.108:1"),
            (with(proxy(), "address", "private.test:1080"), "private or closed"),
            (with(secure.clone(), "tls", json!({"enabled": true})), "not valid for name"),
            (with(secure.clone(), "tls", with(tls.clone(), "caCert", world.authority.certificate())), "UnknownIssuer"),
        ] {
            world.set_network(&mut guest, json!({"egressProxy": proxy})).await;
            assert!(echo(&guest, PUBLIC).await.is_err(), "{cause}");
            wait_until(cause, || world.has_reported(cause)).await;
        }
        server.assert_undisturbed();
        for tls in [tls.clone(), with(tls, "caCert", world.outside.certificate.as_str())] {
            world.set_network(&mut guest, json!({"egressProxy": with(secure.clone(), "tls", tls)})).await;
            assert_eq!(echo(&guest, PUBLIC).await.unwrap(), "word");
        }
        assert!(echo(&guest, SECOND).await.is_err());
        wait_until("the report", || world.has_reported("answered \"connection refused\"")).await;
    });
}

#[test]
fn a_change_of_route_ends_the_connections_that_took_the_old_one() {
    in_a_world(&[], async |world| {
        let server = world.outside.machine.serve(PUBLIC);
        let mut guest = world.sandbox(json!({})).await;
        for network in [json!({"egressProxy": proxy()}), json!({})] {
            let mut stream = guest.tcp(PUBLIC.parse().unwrap(), 7).await.unwrap();
            let mut round = async || {
                stream.write_u8(1).await?;
                stream.read_u8().await
            };
            assert_eq!(round().await.unwrap(), 1);
            world.set_network(&mut guest, network).await;
            assert!(round().await.is_err());
        }
        assert_eq!(*world.outside.targets.lock(), ["203.0.113.10:7"]);
        assert_eq!(server.callers.try_iter().count(), 2);
        guest.machine.assert_reaches(&server);
    });
}

#[test]
fn a_socks_server_at_a_closed_address_must_be_an_endpoint() {
    in_a_world(&[&format!("{PRIVATE}:1080")], async |world| {
        let policy = Policy::default();
        let find = async |host, port| world.network.find_socks_server(host, port, &policy).await.is_ok();
        assert!(find("Socks.test", 1).await && find("private.test", 1080).await);
        assert!(!find("private.test", 1081).await && !find("127.0.0.1", 1080).await && !find("absent.test", 1).await);
    });
}
