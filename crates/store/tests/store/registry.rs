//! Layers read in place from a real registry.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use aenv_api::template::RegistryCredentials;
use aenv_overlaybd::{ReadAt, wrapper, zfile};
use aenv_store::{Location, Remote};
use serde_json::json;

use crate::proxy::{Fault, Proxy};
use crate::stage::{KIB, MIB, Stage, assert_fails, assert_reads, noise, read, shell, wait_until};

const REGISTRY: &str = "127.0.0.1:5000";
const FRONT: &str = "127.0.0.1:5001";
/// `user:secret`, as basic authentication encodes it.
const LOGIN: &str = "dXNlcjpzZWNyZXQ=";

fn start(protected: bool) -> Option<(Stage, Proxy, Remote)> {
    let mut stage = Stage::enter(&["docker-registry", "htpasswd", "curl"])?;
    let storage = json!({"filesystem": {"rootdirectory": stage.tmpfs("registry", "64m")}});
    let mut config = json!({"version": 0.1, "http": {"addr": REGISTRY}, "storage": storage});
    if protected {
        shell("htpasswd -Bbc -C 4 passwords user secret");
        config["auth"] = json!({"htpasswd": {"realm": "test", "path": "passwords"}});
    }
    std::fs::write("config.yml", config.to_string()).unwrap();
    let mut command = Command::new("docker-registry");
    command.args(["serve", "config.yml"]);
    stage.serve(command, REGISTRY);
    let remote = stage.node(&stage.store("store"), "cache", 64 * MIB).0;
    Some((stage, Proxy::start(FRONT, REGISTRY), remote))
}

fn push(bytes: &[u8]) -> Location {
    std::fs::write("blob", bytes).unwrap();
    let digest = format!("sha256:{}", &shell("sha256sum blob")[..64]);
    let curl = "curl -sSf --noproxy '*' -u user:secret";
    let upload =
        shell(&format!("{curl} -X POST -w '%header{{location}}' http://{REGISTRY}/v2/team/app/blobs/uploads/"));
    shell(&format!("{curl} -T blob '{upload}&digest={digest}'"));
    Location::Registry { repository: format!("{FRONT}/team/app"), digest, size: bytes.len() as u64 }
}

fn compressed(bytes: &Vec<u8>) -> Vec<u8> {
    let mut out = Vec::new();
    zfile::compress(bytes, &mut out, zfile::Options::default()).unwrap();
    out
}

fn wrapped(bytes: &Vec<u8>) -> Vec<u8> {
    let mut out = Vec::new();
    wrapper::wrap(bytes, &mut out).unwrap();
    out
}

fn credentials(password: &str) -> Option<RegistryCredentials> {
    Some(RegistryCredentials { username: "user".into(), password: password.into() })
}

#[test]
fn each_nesting_is_read_with_a_password() {
    let Some((stage, _proxy, remote)) = start(true) else { return };
    let layer = stage.layer(100, &noise(1, MIB));
    for stored in [layer.clone(), compressed(&layer), wrapped(&layer), wrapped(&compressed(&layer))] {
        let location = push(&stored);
        assert_fails(remote.open(&location, None), "denied access");
        assert_fails(remote.open(&location, credentials("wrong")), "denied access");
        let blob = remote.open(&location, credentials("secret")).unwrap();
        assert_eq!(blob.size(), layer.len() as u64);
        assert_reads(&blob, &layer, 0, layer.len());
    }

    std::fs::create_dir(".docker").unwrap();
    std::fs::write(".docker/config.json", json!({"auths": {FRONT: {"auth": LOGIN}}}).to_string()).unwrap();
    assert_fails(remote.open(&push(&noise(2, 9000)), None), "not an overlaybd layer");
    let named = |repository: String| Location::Registry { repository, digest: format!("sha256:{:064}", 0), size: 9 };
    assert_fails(remote.open(&named(format!("{FRONT}/absent")), None), "is missing from the registry");
    assert_fails(remote.open(&named(format!("{FRONT}/a/../b?c")), None), "is not a repository");
}

#[test]
fn a_refusal_reaches_only_the_reader_whose_password_is_wrong() {
    let Some((stage, proxy, _)) = start(true) else { return };
    let (remote, cache) = stage.node(&stage.store("store"), "other", MIB);
    let location = push(&stage.layer(0, &noise(1, 4 * KIB)));
    let hold = proxy.hold(|_| true);
    std::thread::scope(|scope| {
        let wrong = scope.spawn(|| remote.open(&location, credentials("wrong")));
        wait_until(|| cache.status().misses == 1);
        let right = scope.spawn(|| remote.open(&location, credentials("secret")));
        wait_until(|| cache.status().misses == 2);
        drop(hold);
        assert_fails(wrong.join().unwrap(), "denied access");
        right.join().unwrap().unwrap();
    });
}

#[test]
fn bad_replies_give_right_bytes_or_an_error() {
    let Some((stage, proxy, remote)) = start(false) else { return };
    let layer = stage.layer(0, &noise(1, 5 * MIB));
    let location = push(&wrapped(&compressed(&layer)));
    crate::s3::survives_faults(&proxy, remote.clone(), &location, &layer);

    let blob = remote.open(&location, None).unwrap();
    proxy.spoil("", 1, Fault::IgnoreRange);
    assert_reads(&blob, &layer, MIB, 4 * KIB);
    assert_eq!(proxy.count("GET "), 1);

    let blob = remote.with_patience(Duration::from_secs(3)).open(&location, None).unwrap();
    proxy.spoil("", usize::MAX, Fault::status("429 Slow down\r\nRetry-After: 300"));
    assert_fails(read(&blob, 500 * KIB, 1), "limits our rate");
    // The registry would answer now, but it is not asked before the time that it gave.
    proxy.heal();
    assert_fails(read(&blob, 500 * KIB, 1), "limits our rate");
}

#[test]
fn tokens_and_redirects_are_kept_and_renewed() {
    let Some((stage, front, remote)) = start(false) else { return };
    let layer = stage.layer(0, &noise(1, 2 * MIB));
    let location = push(&compressed(&layer));
    let (storage, path) =
        (Proxy::start("127.0.0.1:5002", REGISTRY), format!("v2/team/app/blobs/{}", location.digest()));
    // Tokens and signed addresses are good only in the era in which they were given.
    let era = Arc::new(AtomicUsize::new(0));
    let (now, also_now) = (era.clone(), era.clone());
    front.set(move |head| match now.load(SeqCst) {
        era if head.starts_with("GET /token?scope=repository%3Ateam%2Fapp%3Apull&service=a%2Cb ") => {
            let token = json!({"token": format!("era{era}")}).to_string();
            Fault::Reply(if head.contains(LOGIN) { "200 OK" } else { "401 No" }.into(), token)
        }
        era if head.contains(&format!("Bearer era{era}")) => {
            Fault::status(format!("307 Elsewhere\r\nLocation: http://127.0.0.1:5002/{path}?era={era}"))
        }
        _ => {
            Fault::status(format!("401 No\r\nWWW-Authenticate: Bearer service=\"a,b\",realm=\"http://{FRONT}/token\""))
        }
    });
    storage.set(move |head| match also_now.load(SeqCst) {
        era if head.contains(&format!("?era={era} ")) => Fault::None,
        _ => Fault::status("403 Expired"),
    });

    let blob = remote.open(&location, credentials("secret")).unwrap();
    for round in 0..3 {
        era.store(round, SeqCst);
        assert_reads(&blob, &layer, (1924 - round * 500) * KIB, 4 * KIB);
        let asked = front.count("/blobs/");
        (1..5).for_each(|step| assert_reads(&blob, &layer, (1924 - step * 50 - round * 500) * KIB, 4 * KIB));
        assert_eq!((front.count("GET /token"), front.count("/blobs/")), (round + 1, asked));
    }
    assert_eq!(storage.count("authorization"), 0);
    assert_fails(remote.open(&push(&layer), credentials("wrong")), "denied access");
}

#[test]
fn a_login_that_expires_is_renewed_from_the_hosts_helper() {
    let Some((stage, _proxy, remote)) = start(true) else { return };
    let layer = stage.layer(0, &noise(1, 2 * MIB));
    let location = push(&compressed(&layer));
    // Neither the helper nor the file that names it is where this process would look.
    let here = std::env::current_dir().unwrap();
    let helper = r#"#!/bin/sh
read -r secret < "$GOOGLE_APPLICATION_CREDENTIALS"
echo "{\"Username\": \"user\", \"Secret\": \"$secret\"}"
"#;
    std::fs::write("helper", helper).unwrap();
    shell("install -D helper bin/docker-credential-cloud");
    std::fs::write("auth.json", json!({"credHelpers": {FRONT: "cloud"}}).to_string()).unwrap();
    let environment = json!({
        "PATH": here.join("bin"),
        "REGISTRY_AUTH_FILE": here.join("auth.json"),
        "GOOGLE_APPLICATION_CREDENTIALS": here.join("current"),
    });
    std::fs::write("settings", json!({"environment": environment}).to_string()).unwrap();
    let remote = remote.with_registries(aenv_registry::Client::following(here.join("settings")));

    let blob = remote.open(&location, credentials("secret")).unwrap();
    for (password, offset) in [("second", 500 * KIB), ("third", 1000 * KIB)] {
        shell(&format!("htpasswd -Bbc -C 4 passwords user {password}; echo {password} > current"));
        assert_reads(&blob, &layer, offset, 4 * KIB);
    }
    shell("htpasswd -Bbc -C 4 passwords user withdrawn");
    assert_fails(read(&blob, 1500 * KIB, 1), "denied access");
}
