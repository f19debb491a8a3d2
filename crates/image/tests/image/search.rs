//! Short names in a list of registries. The two registries are two proxies before one, each with a path of its own.

use std::path::Path;
use std::time::Duration;

use aenv_image::ErrorKind::{InvalidInput, NotFound, Unauthorized, Unreachable};
use aenv_image::Freshness::{self, Checked, Current, Within};
use aenv_image::{AllowedRegistries, Error, Resolver, SearchList};
use aenv_registry::Settings;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::join_all;
use serde_json::json;

use crate::fixture::{Layout, layer};
use crate::proxy::{Fault, Proxy};
use crate::registries::{FRONT, HOST, LOGIN, Registry, TOKEN_SERVICE, credentials, isolate, password_auth, serve};
use crate::resolver::{Memory, RECENT, for_an_hour};
use crate::{assert_fails, shell};

const BACK: &str = "127.0.0.1:5003";
const FIRST: &str = "127.0.0.1:5002/first/app";
const SECOND: &str = "127.0.0.1:5003/second/app";

struct Rig {
    registry: Registry,
    first: Proxy,
    second: Proxy,
    resolver: Resolver,
    list: SearchList,
    allowed: AllowedRegistries,
}

impl Rig {
    /// Only the second registry has `app`.
    fn new(registry: Registry) -> Self {
        registry.push(&Layout::of(&[layer().file("second", "")]), "second/app", "");
        Self {
            registry,
            first: Proxy::start(FRONT, HOST),
            second: Proxy::start(BACK, HOST),
            resolver: Memory::default().resolver(Settings::default(), &[]),
            list: SearchList([format!("{FRONT}/first"), format!("{BACK}/second")].map(|it| it.parse().unwrap()).into()),
            allowed: AllowedRegistries::default(),
        }
    }

    fn forget(&mut self) {
        self.resolver = Memory::default().resolver(Settings::default(), &[]);
    }

    fn push_to_first(&self) {
        self.registry.push(&Layout::of(&[layer().file("first", "")]), "first/app", "");
    }

    /// The repository that served it.
    async fn find_as(&self, name: &str, login: Option<&str>, freshness: Freshness) -> Result<String, Error> {
        let image = self.list.find(&self.resolver, &self.allowed, name, credentials(login), freshness).await?;
        Ok(image.reference().unwrap().split_once('@').unwrap().0.to_owned())
    }

    async fn find(&self, freshness: Freshness) -> Result<String, Error> {
        self.find_as("app", None, freshness).await
    }
}

/// How Docker Hub answers for a repository that is unknown or private.
fn challenge() -> Fault {
    Fault::status(format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{TOKEN_SERVICE}/token\""))
}

fn log_in(home: &Path, hosts: &[&str], login: &str) {
    let auths = serde_json::Map::from_iter(
        hosts.iter().map(|host| ((*host).to_owned(), json!({"auth": BASE64_STANDARD.encode(login)}))),
    );
    shell(home, &format!("mkdir -p .docker; echo '{}' > .docker/config.json", json!({"auths": auths})));
}

#[tokio::test]
async fn the_first_registry_that_has_the_name_serves_it() {
    let Some(home) = isolate() else { return };
    let mut rig = Rig::new(Registry::start(&home, None));
    assert_eq!(rig.find(RECENT).await.unwrap(), SECOND);

    let error = rig.find_as("nothing:1", None, RECENT).await.unwrap_err();
    assert_eq!(error.kind(), NotFound);
    for place in [format!("{FRONT}/first/nothing:1: not found"), format!("{BACK}/second/nothing:1: not found")] {
        assert!(error.to_string().contains(&place), "{error}");
    }

    rig.push_to_first();
    rig.first.heal();
    assert_eq!((rig.find(RECENT).await.unwrap().as_str(), rig.first.count("")), (SECOND, 0));
    assert_eq!(rig.find(Within(Duration::ZERO)).await.unwrap(), FIRST);
    assert_eq!(rig.find(RECENT).await.unwrap(), FIRST);
    assert_eq!(rig.find_as(SECOND, None, RECENT).await.unwrap(), SECOND);

    rig.first.heal();
    rig.allowed = AllowedRegistries(vec![BACK.to_owned()]);
    assert_eq!((rig.find(Current).await.unwrap().as_str(), rig.first.count("")), (SECOND, 0));
    assert_fails(rig.find_as(FIRST, None, RECENT).await, InvalidInput, "allow_registries");

    rig.allowed = AllowedRegistries::default();
    rig.first.set(|_| Fault::status("404 Deleted"));
    assert_eq!(rig.find(Checked).await.unwrap(), SECOND);
}

#[tokio::test]
async fn an_outage_changes_no_name() {
    let Some(home) = isolate() else { return };
    let mut rig = Rig::new(Registry::start(&home, None));
    for status in [503, 429] {
        rig.first.set(move |_| for_an_hour(status));
        assert_fails(rig.find(RECENT).await, Unreachable, &format!("if you mean {SECOND}:latest, write"));
    }
    assert_eq!(rig.second.count(""), 0);

    rig.first.heal();
    rig.find(RECENT).await.unwrap();
    rig.first.set(|_| for_an_hour(503));
    let found = join_all((0..8).map(|_| rig.find(Checked))).await;
    assert!(found.iter().all(|found| found.as_ref().unwrap() == SECOND));
    assert_eq!(rig.first.count(""), 1);
    assert_fails(rig.find(Current).await, Unreachable, "status 503");

    rig.push_to_first();
    rig.first.heal();
    assert_eq!(rig.find(Current).await.unwrap(), FIRST);
    rig.first.set(|_| for_an_hour(503));
    assert_eq!(rig.find(Checked).await.unwrap(), FIRST);

    // An image that is there but lacks a part is not absent.
    rig.forget();
    rig.first.set(|head| if head.contains("/blobs/") { Fault::status("404 Lost") } else { Fault::None });
    assert_fails(rig.find(RECENT).await, NotFound, "the search ends there");
}

#[tokio::test]
async fn a_denial_is_absence_only_where_no_login_is_to_blame() {
    let Some(home) = isolate() else { return };
    let mut rig = Rig::new(Registry::start(&home, None));
    // Like GitHub's, the token service itself refuses strangers the repository `first/other`.
    serve(TOKEN_SERVICE, |head| match head.contains(&BASE64_STANDARD.encode("user:expired")) {
        true => (401, String::new()),
        false if head.contains("other") => (403, String::new()),
        false => (200, json!({"token": "t"}).to_string()),
    });
    rig.first.set(|_| challenge());
    assert_eq!(rig.find(RECENT).await.unwrap(), SECOND);
    assert_fails(rig.find_as("other", None, RECENT).await, NotFound, "second/other:latest: not found");

    for refusal in ["403 Blocked by a firewall", "401 No\r\nWWW-Authenticate: Basic realm=\"r\""] {
        rig.forget();
        rig.first.set(move |_| Fault::status(refusal));
        assert_fails(rig.find(RECENT).await, Unauthorized, "the search ends there");
    }

    rig.first.set(|_| challenge());
    log_in(&home, &[FRONT], "user:expired");
    rig.forget();
    assert_fails(rig.find(RECENT).await, Unauthorized, "the search ends there");
    shell(&home, r#"echo '{"credsStore": "missing"}' > .docker/config.json"#);
    rig.forget();
    assert_fails(rig.find(RECENT).await, Unauthorized, "the search ends there");
    log_in(&home, &[FRONT], LOGIN);
    rig.forget();
    assert_eq!(rig.find(RECENT).await.unwrap(), SECOND);

    // The registry has served the name, and then withdraws the permission.
    rig.push_to_first();
    rig.first.heal();
    assert_eq!(rig.find(Checked).await.unwrap(), FIRST);
    rig.first.set(|_| challenge());
    for _ in 0..2 {
        assert_fails(rig.find(Checked).await, Unauthorized, "the search ends there");
    }
}

#[tokio::test]
async fn each_registry_gets_only_its_own_login() {
    let Some(home) = isolate() else { return };
    let mut rig = Rig::new(Registry::start(&home, Some(password_auth(&home, LOGIN))));
    assert_fails(rig.find_as("app", Some(LOGIN), RECENT).await, Unauthorized, "only for Docker Hub");
    assert_eq!(rig.first.count("authorization"), 0);
    assert_eq!(rig.find_as(SECOND, Some(LOGIN), RECENT).await.unwrap(), SECOND);

    log_in(&home, &[FRONT], LOGIN);
    rig.forget();
    rig.second.heal();
    assert_fails(rig.find(RECENT).await, Unauthorized, "second/app:latest: the registry denied");
    assert_eq!(rig.second.count("authorization"), 0);

    log_in(&home, &[FRONT, BACK], LOGIN);
    rig.forget();
    assert_eq!(rig.find_as("app", Some("hub:secret"), RECENT).await.unwrap(), SECOND);
    let of_docker_hub = BASE64_STANDARD.encode("hub:secret");
    assert_eq!((rig.first.count(&of_docker_hub), rig.second.count(&of_docker_hub)), (0, 0));
}
