//! What the egress proxy reads: clients' rules, guests' TLS hellos, and SOCKS servers' replies.

use std::net::{Ipv4Addr, SocketAddrV4};

use aenv_api::egress::Proxying;
use aenv_egress::{hello, socks};
use futures::executor::block_on;
use serde_json::Value;
use tokio::io::AsyncReadExt;

/// Reads the bytes as a JSON array of `rules` and `egressProxy`.
pub fn header_rules(bytes: &[u8]) {
    let Ok((rules, proxy)) = serde_json::from_slice::<(Value, Value)>(bytes) else { return };
    let Ok(whole) = Proxying::parse(&rules, &proxy) else { return };
    for proxying in [whole.clone(), whole.echo()] {
        let (rules, proxy) = proxying.to_json();
        assert!(Proxying::parse(&rules, &proxy).is_ok_and(|again| again == proxying), "what is kept reads the same");
    }
    assert!(whole.echo().rules.domains().eq(whole.rules.domains()), "the echo diverts the same domains");
    assert!(whole.echo().socks.is_none_or(|socks| socks.password.is_none()));
    for name in whole.rules.domains().map(|domain| domain.replace('*', "any")) {
        assert!(whole.echo().rules.headers_for(&name).iter().all(|header| !header.is_presented()));
        for header in whole.rules.headers_for(&name) {
            let values = header.secrets().map(|secret| (secret.clone(), "value".to_owned())).collect();
            let expanded = header.expand(&values).ok().expect("every secret has a value");
            assert!(!expanded.contains("${e2b.secrets.") && !expanded.contains(['\r', '\n', '\0']));
        }
    }
}

/// What is passed on must be all that was sent, in whatever pieces it arrives.
pub fn tls_hello(bytes: &[u8]) {
    let read = |split: usize| {
        let (first, second) = bytes.split_at(split);
        let mut guest = first.chain(second);
        let (mut seen, hello) = block_on(hello::read(&mut guest)).expect("it is in memory");
        assert!(seen.len() < 2 * hello::LONGEST_HELLO);
        block_on(guest.read_to_end(&mut seen)).expect("it is in memory");
        assert_eq!(seen, bytes);
        hello
    };
    let (whole, split) = (read(0), read(bytes.len() / 2));
    assert!(whole.is_none() || split.is_none() || whole == split);
}

pub fn socks_reply(bytes: &[u8]) {
    let mut server = tokio::io::join(bytes, Vec::new());
    let login = socks::Login { username: "user", password: "hunter2" };
    let outcome = block_on(socks::connect(&mut server, Some(login), SocketAddrV4::new(Ipv4Addr::LOCALHOST, 80), None));
    let (unread, sent) = server.into_inner();
    let has_sent_password = sent.windows(7).any(|part| part == b"hunter2");
    assert_eq!(has_sent_password, bytes.starts_with(&[5, 2]), "only a server that asks gets the password");
    match outcome {
        Ok(()) => {
            let reply = &bytes[if has_sent_password { 4 } else { 2 }..bytes.len() - unread.len()];
            assert!(matches!(
                (reply, reply.len()),
                ([5, 0, _, 1, ..], 10) | ([5, 0, _, 4, ..], 22) | ([5, 0, _, 3, ..], _)
            ));
        }
        Err(error) => assert!(!format!("{error:#}").contains("hunter2")),
    }
}
