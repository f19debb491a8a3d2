//! A quick run of targets on valid inputs with a few bytes changed, the same in every run.

use std::net::Ipv4Addr;

use aenv_net::dns_message::{Question, query};
use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use tar::{Builder, EntryType, Header};

/// Changes bytes that are not padding, mostly to ones that mean something in these formats, and may cut the end off.
fn damaged(valid: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let places: Vec<_> = (0..valid.len()).filter(|&at| valid.len() < 512 || valid[at] != 0).collect();
    let byte = prop_oneof![any::<u8>(), prop::sample::select(b"\0\x01\x3f\xc0\xff01279 ,./=\nLKxS".as_slice())];
    let changes = prop::collection::vec((prop::sample::select(places), byte), 0..4);
    (changes, prop::option::weighted(0.2, any::<Index>())).prop_map(move |(changes, cut)| {
        let mut bytes = valid.clone();
        for (at, byte) in changes {
            bytes[at] = byte;
        }
        bytes.truncate(cut.map_or(valid.len(), |cut| cut.index(valid.len())));
        bytes
    })
}

fn dns_query() -> Vec<u8> {
    let mut message = query("Web-1.example.test");
    // The ID is random.
    message[..2].copy_from_slice(b"id");
    message
}

fn dns_reply() -> Vec<u8> {
    Question::parse(&dns_query()).expect("it is a query").answer(&[Ipv4Addr::new(192, 0, 2, 1); 3])
}

fn append(tar: &mut Builder<Vec<u8>>, kind: EntryType, path: &str, content: &str) {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(0o4755);
    header.set_size(if kind.is_file() { content.len() as u64 } else { 0 });
    let appended = match kind {
        EntryType::Symlink | EntryType::Link => tar.append_link(&mut header, path, content),
        _ => tar.append_data(&mut header, path, content.as_bytes()),
    };
    appended.expect("it is a valid entry");
}

/// An entry of each kind, and then `last`, which is a path, as a file.
fn tree(extensions: &[(&str, &[u8])], last: &str, content: &str) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    append(&mut tar, EntryType::Directory, "top", "");
    append(&mut tar, EntryType::Regular, "top/file", "text");
    append(&mut tar, EntryType::Link, "top/again", "top/file");
    append(&mut tar, EntryType::Symlink, "top/out", "../../outside");
    append(&mut tar, EntryType::Fifo, "top/pipe", "");
    tar.append_pax_extensions(extensions.iter().copied()).expect("they are valid records");
    append(&mut tar, EntryType::Regular, last, content);
    tar.into_inner().expect("it is in memory")
}

fn tars() -> impl Strategy<Value = Vec<u8>> {
    let map_in_data = format!("{:\0<512}data", "2\n1\n2\n7\n2\n");
    prop_oneof![
        damaged(tree(&[("mtime", b"-1.25"), ("uid", b"70000"), ("SCHILY.xattr.user.a", b"\n")], &"n".repeat(101), "")),
        damaged(tree(&[("GNU.sparse.size", b"9"), ("GNU.sparse.map", b"1,2,7,2")], "holes", "data")),
        damaged(tree(&[("GNU.sparse.major", b"1"), ("GNU.sparse.realsize", b"9")], "holes", &map_in_data)),
        damaged(tree(&[("path", b"../outside/file")], "short", "theirs")),
        damaged(tree(&[], "link/file", "theirs")),
        damaged(tree(&[], "top/out/file", "theirs")),
    ]
}

const COMPOSE: &str = r#"
x-base: &base {image: "app:${A:-1}", init: true}
networks: {back: {internal: true, ipam: {config: [{subnet: 10.0.0.0/29}]}}}
volumes: {data: }
services:
  db:
    <<: *base
    healthcheck: {test: ok, interval: 1m2.5s}
    networks: {back: {ipv4_address: 10.0.0.2}}
  main:
    extends: side
    command: sh -c 'echo $$B'
    depends_on: {db: {condition: service_healthy}}
    networks: [back, default]
    ports: ["80-81:90-91/udp", 22]
    volumes: ["data:/data:ro", /a/b]
  side: {build: ., mem_limit: 0.5gb}
"#;

const PROXYING: &str = r#"[{"*.A.test":[{"transform":{"headers":{"a":"x ${e2b.secrets.One}${y}","B":"${e2b.secrets.v2.r}"}}}],
"b.test":[]},{"address":"p.test:1080","username":"u","password":"p","tls":{"enabled":true,"caCert":"c"}}]"#;

/// A TLS 1.2 hello for `a.test` that offers `h2`.
fn tls_hello_record() -> Vec<u8> {
    let counted = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let extensions = b"\0\0\0\x0b\0\x09\0\0\x06a.test\0\x0d\0\x04\0\x02\x04\x03\0\x10\0\x05\0\x03\x02h2";
    let hello = [&b"\x03\x03"[..], &[7; 32], b"\0\0\x02\xc0\x2b\x01\0", &counted(extensions)].concat();
    [&b"\x16\x03\x01"[..], &counted(&[&b"\x01\0"[..], &counted(&hello)].concat())].concat()
}

#[test]
fn the_undamaged_hello_is_read() {
    let (_, hello) =
        futures::executor::block_on(aenv_egress::hello::read(&mut &tls_hello_record()[..])).expect("it reads");
    assert_eq!(hello.map(|hello| (hello.server_name, hello.protocols)), Some(("a.test".into(), vec![b"h2".into()])));
}

fn cases(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(cases(4096))]

    #[test]
    fn dns(bytes in prop_oneof![damaged(dns_query()), damaged(dns_reply())]) {
        crate::dns(&bytes);
    }

    #[test]
    fn header_rules(bytes in damaged(PROXYING.into())) {
        crate::header_rules(&bytes);
    }

    #[test]
    fn socks_reply(bytes in damaged(b"\x05\x02\x01\0\x05\0\0\x03\x01a\0\x50data".into())) {
        crate::socks_reply(&bytes);
    }

    #[test]
    fn tls_hello(bytes in damaged(tls_hello_record())) {
        crate::tls_hello(&bytes);
    }

    #[test]
    fn image_tar(bytes in tars()) {
        crate::image_tar(&bytes);
    }
}

proptest! {
    #![proptest_config(cases(256))]

    #[test]
    fn compose(bytes in damaged(COMPOSE.into())) {
        crate::compose(&bytes);
    }

    #[test]
    fn transfer_tar(bytes in tars()) {
        crate::transfer_tar(&bytes);
    }
}
