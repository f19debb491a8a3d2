//! What is asked of a registry for an image that is known, and who may have the answer.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_image::ErrorKind::{NotFound, Unauthorized, Unreachable};
use aenv_image::Freshness::{self, Checked, Current, Within};
use aenv_image::{Error, Image, Records, Resolver};
use aenv_registry::{Client, Settings};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::assert_fails;
use crate::fixture::{INDEX, Layout, layer};
use crate::proxy::{Fault, Proxy};
use crate::registries::{FRONT, HOST, LOGIN, Registry, credentials, files, isolate, password_auth};

pub const RECENT: Freshness = Within(Duration::from_secs(3600));
const MIRROR: &str = "127.0.0.1:5003";

#[derive(Clone, Default)]
pub struct Memory(Arc<Mutex<HashMap<String, String>>>);

impl Records for Memory {
    fn get<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Option<String>> {
        Box::pin(async move { self.0.lock().get(key).cloned() })
    }

    fn set<'a>(&'a self, key: &'a str, value: Option<String>) -> BoxFuture<'a, ()> {
        match value {
            Some(value) => self.0.lock().insert(key.to_owned(), value),
            None => self.0.lock().remove(key),
        };
        Box::pin(async {})
    }
}

impl Memory {
    pub fn resolver(&self, settings: Settings, mirrors: &[&str]) -> Resolver {
        let mirrors = mirrors.iter().map(|mirror| mirror.parse().unwrap()).collect();
        Resolver::new(Client::new(settings), mirrors, self.clone(), &[1; 64])
    }
}

/// One that knows no image yet.
pub fn resolver(settings: Settings) -> Resolver {
    Memory::default().resolver(settings, &[])
}

/// Finds an image behind the proxy.
pub async fn find(resolver: &Resolver, name: &str, login: Option<&str>, freshness: Freshness) -> Result<Image, Error> {
    resolver.find(&format!("{FRONT}/{name}"), credentials(login), freshness).await
}

/// A refusal that no client waits out.
pub fn for_an_hour(status: u16) -> Fault {
    Fault::status(format!("{status} Away\r\nRetry-After: 3600"))
}

fn pulls(proxy: &Proxy, repository: &str) -> usize {
    proxy.count(&format!("GET /v2/{repository}/manifests/"))
}

#[tokio::test]
async fn a_known_image_costs_no_pull_and_outlasts_its_registry() {
    let Some(home) = isolate() else { return };
    let registry = Registry::start(&home, None);
    let proxy = Proxy::start(FRONT, HOST);
    registry.push(&Layout::of(&[layer().file("a", "")]), "app", "");
    let memory = Memory::default();
    let resolver = memory.resolver(Settings::default(), &[]);

    let first = join_all((0..8).map(|_| find(&resolver, "app", None, RECENT))).await;
    let reference = first[7].as_ref().unwrap().reference().unwrap();
    assert_eq!((proxy.count("HEAD "), pulls(&proxy, "app")), (1, 1));
    resolver.find(&reference, None, RECENT).await.unwrap();

    proxy.heal();
    let resolver = memory.resolver(Settings::default(), &[]);
    find(&resolver, "app", None, RECENT).await.unwrap();
    resolver.find(&reference, None, Within(Duration::ZERO)).await.unwrap();
    assert_eq!(proxy.count(""), 0);
    for freshness in [Within(Duration::ZERO), Checked, Current] {
        find(&resolver, "app", None, freshness).await.unwrap();
    }
    assert_eq!((proxy.count("HEAD "), proxy.count("")), (3, 3));

    proxy.set(|_| for_an_hour(429));
    assert_fails(find(&resolver, "app", None, Current).await, Unreachable, "rate limit");
    for fault in [for_an_hour(429), Fault::status("503 Busy"), Fault::Silence] {
        proxy.set(move |_| fault.clone());
        assert_eq!(find(&resolver, "app", None, Checked).await.unwrap().reference().unwrap(), reference);
        assert_eq!(proxy.count(""), 1);
    }
}

#[tokio::test]
async fn a_tag_that_moves_or_goes_is_noticed() {
    let Some(home) = isolate() else { return };
    let registry = Registry::start(&home, None);
    let proxy = Proxy::start(FRONT, HOST);
    let resolver = resolver(Settings::default());
    let reference = async |freshness| find(&resolver, "app", None, freshness).await.unwrap().reference().unwrap();
    registry.push(&Layout::of(&[layer().file("old", "")]), "app", "");
    let old = reference(RECENT).await;

    registry.push(&Layout::of(&[layer().file("new", "")]), "app", "");
    assert_eq!(reference(RECENT).await, old);
    // Docker Hub still answers HEAD when its limit is reached.
    proxy.set(|head| if head.starts_with("GET") { for_an_hour(429) } else { Fault::None });
    assert_eq!(reference(Checked).await, old);
    proxy.heal();
    assert_eq!(files(find(&resolver, "app", None, Within(Duration::ZERO)).await).await, "/new");

    proxy.spoil("HEAD ", 1, Fault::status("405 Not allowed"));
    assert_ne!(reference(Current).await, old);
    proxy.set(|_| Fault::status("404 Gone"));
    assert_fails(find(&resolver, "app", None, Checked).await, NotFound, "not found");
    assert_fails(find(&resolver, "app", None, RECENT).await, NotFound, "not found");
}

#[tokio::test]
async fn an_image_keeps_its_identity_when_another_platform_is_built_again() {
    let Some(home) = isolate() else { return };
    let registry = Registry::start(&home, None);
    let resolver = resolver(Settings::default());
    let layout = Layout::new();
    let entry = |file: &str, architecture: &str| -> Value {
        let mut entry = layout.image(&[layer().file(file, "")], |_| {});
        entry["platform"] = json!({"os": "linux", "architecture": architecture});
        entry
    };
    let mut images = Vec::new();
    for file in ["one", "two"] {
        let entries = [entry("ours", "amd64"), entry(file, "arm64")];
        let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries});
        layout.tag(&[layout.blob(INDEX, index.to_string().as_bytes())]);
        registry.push(&layout, "app", "");
        images.push(resolver.find(&format!("{HOST}/app"), None, Current).await.unwrap());
    }
    assert_ne!(images[0].reference(), images[1].reference());
    assert_eq!(images[0].identity().unwrap(), images[1].identity().unwrap());
}

#[tokio::test]
async fn a_known_private_image_goes_only_to_a_login_that_was_accepted() {
    let Some(home) = isolate() else { return };
    let registry = Registry::start(&home, Some(password_auth(&home, LOGIN)));
    let proxy = Proxy::start(FRONT, HOST);
    registry.push(&Layout::of(&[layer().file("secret", "")]), "private", "");
    let memory = Memory::default();
    let resolver = memory.resolver(Settings::default(), &[]);
    let reference = find(&resolver, "private", Some(LOGIN), RECENT).await.unwrap().reference().unwrap();
    let pinned = reference.split_once('/').unwrap().1;
    find(&resolver, pinned, Some(LOGIN), RECENT).await.unwrap();
    assert!(!format!("{:?}", memory.0.lock()).contains("pass:word"));

    for name in ["private", pinned] {
        for stranger in [None, Some("user:wrong")] {
            proxy.heal();
            assert_fails(find(&resolver, name, stranger, RECENT).await, Unauthorized, "denied access");
            proxy.set(|_| for_an_hour(503));
            assert_fails(find(&resolver, name, stranger, RECENT).await, Unreachable, "status 503");
        }
        find(&resolver, name, Some(LOGIN), RECENT).await.unwrap();
    }

    // A new password costs no pull, and the old one stops working at once.
    password_auth(&home, "user:next");
    proxy.heal();
    find(&resolver, "private", Some("user:next"), RECENT).await.unwrap();
    assert_eq!(pulls(&proxy, "private"), 0);
    assert_fails(find(&resolver, "private", Some(LOGIN), RECENT).await, Unauthorized, "denied access");
    proxy.set(|_| for_an_hour(503));
    assert_fails(find(&resolver, "private", Some(LOGIN), RECENT).await, Unreachable, "status 503");
}

#[tokio::test]
async fn a_mirror_is_asked_first_and_never_gets_the_registrys_login() {
    let Some(home) = isolate() else { return };
    let registry = Registry::start(&home, Some(password_auth(&home, LOGIN)));
    let _open = Registry::start_with(&home, json!({"addr": "127.0.0.1:5004"}), None);
    let origin = Proxy::start(FRONT, HOST);
    let mirror = Proxy::start(MIRROR, "127.0.0.1:5004");
    for name in ["app", "cache/app", "rare"] {
        registry.push(&Layout::of(&[layer().file("a", "")]), name, "");
    }
    let resolver = Memory::default().resolver(Settings::default(), &[&format!("{FRONT}={MIRROR}/cache")]);
    let image = find(&resolver, "app", Some(LOGIN), Current).await.unwrap();
    assert!(image.reference().unwrap().starts_with(&format!("{MIRROR}/cache/app@")));
    assert!(image.given_credentials().is_none());
    assert_eq!(origin.count(""), 0);
    assert_eq!(files(find(&resolver, "rare", Some(LOGIN), Current).await).await, "/a");
    let absent = find(&resolver, "absent", Some(LOGIN), Current).await;
    assert_fails(absent, NotFound, &format!("{MIRROR}/cache/absent: not found"));

    // It fails between the manifest and the layers.
    let challenge = Fault::status("401 Who\r\nWWW-Authenticate: Basic realm=\"mirror\"");
    for fault in [challenge, for_an_hour(503)] {
        mirror.set(move |_| fault.clone());
        origin.heal();
        let again = find(&resolver, "app", Some(LOGIN), Current).await.unwrap();
        assert_eq!((again.identity(), pulls(&origin, "app")), (image.identity(), 0));
        assert!(mirror.count("") > 0);
        assert_eq!(mirror.count(&BASE64_STANDARD.encode(LOGIN)), 0);
    }
    assert_eq!(files(Ok(image)).await, "/a");
}

#[tokio::test]
async fn an_image_that_its_mirror_has_evicted_outlasts_an_outage_of_its_registry() {
    let Some(home) = isolate() else { return };
    let registry = Registry::start(&home, None);
    let (origin, mirror) = (Proxy::start(FRONT, HOST), Proxy::start(MIRROR, HOST));
    registry.push(&Layout::of(&[layer().file("a", "")]), "app", "");
    let resolver = Memory::default().resolver(Settings::default(), &[&format!("{FRONT}={MIRROR}")]);
    let known = find(&resolver, "app", None, Current).await.unwrap().identity();

    mirror.set(|_| Fault::status("404 Gone"));
    origin.set(|_| for_an_hour(503));
    for _ in 0..2 {
        assert_eq!(find(&resolver, "app", None, Checked).await.unwrap().identity(), known);
    }
    origin.set(|_| Fault::status("404 Gone"));
    assert_fails(find(&resolver, "app", None, Checked).await, NotFound, "not found");
}
