//! Overlaybd images that are found as referrers. The real registry has no referrers API, so it serves the fallback tag, and
//! the proxy before it stands in for the API.

use std::io::Write;
use std::net::TcpStream;

use aenv_image::Freshness::{self, Checked};
use aenv_image::{Image, Resolver};
use aenv_registry::Settings;
use serde_json::{Value, json};

use crate::fixture::{INDEX, Layout, MANIFEST, configuration, digest, layer};
use crate::proxy::{Fault, Proxy};
use crate::registries::{FRONT, HOST, Registry, files, isolate};
use crate::resolver::{Memory, RECENT, find, for_an_hour};

const NATIVE: &str = "application/vnd.containerd.overlaybd.native.v1+json";
const AZURE: &str = "application/vnd.azure.artifact.streaming.v1";
const TURBO: &str = "application/vnd.containerd.overlaybd.turbo.v1+json";

struct Rig {
    registry: Registry,
    proxy: Proxy,
    layout: Layout,
    memory: Memory,
    /// The manifest of `team/app`, and the index above it.
    manifest: Value,
    index: Value,
}

impl Rig {
    fn new(home: &std::path::Path) -> Self {
        let (registry, layout) = (Registry::start(home, None), Layout::new());
        let manifest = layout.image(&[layer().file("own", "")], |config| config["config"]["User"] = json!("app"));
        let index = layout.blob(INDEX, index_of(&[&manifest]).as_bytes());
        let rig =
            Self { registry, proxy: Proxy::start(FRONT, HOST), layout, memory: Memory::default(), manifest, index };
        rig.push(&rig.index, "latest");
        rig
    }

    fn push(&self, entry: &Value, tag: &str) {
        self.layout.tag(std::slice::from_ref(entry));
        self.registry.push(&self.layout, &format!("team/app:{tag}"), "--preserve-digests");
    }

    /// Pushes a manifest whose one layer holds `content`, and returns its entry in a list of referrers.
    fn referrer(&self, artifact_type: &str, subject: &Value, content: &str, edit: impl Fn(&mut Value)) -> Value {
        let mut layer = self.layout.layer(content.as_bytes());
        layer["annotations"] = json!({"containerd.io/snapshot/overlaybd/blob-digest": layer["digest"]});
        let config = configuration(&[digest(content.as_bytes())]).to_string();
        let config = self.layout.blob("application/vnd.oci.image.config.v1+json", config.as_bytes());
        let mut manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer], "subject": subject});
        edit(&mut manifest);
        let mut entry = self.layout.blob(MANIFEST, manifest.to_string().as_bytes());
        self.push(&entry, content);
        entry["artifactType"] = json!(artifact_type);
        entry
    }

    /// Not with skopeo, which drops the artifact types.
    fn list_by_tag(&self, subject: &Value, entries: &[&Value]) {
        let tag = subject["digest"].as_str().unwrap().replace(':', "-");
        let list = index_of(entries);
        let headers = format!("Content-Type: {INDEX}\r\nContent-Length: {}", list.len());
        let mut stream = TcpStream::connect(HOST).unwrap();
        write!(stream, "PUT /v2/team/app/manifests/{tag} HTTP/1.0\r\n{headers}\r\n\r\n{list}").unwrap();
        let reply = std::io::read_to_string(stream).unwrap();
        assert!(reply.contains("201 Created"), "{reply}");
    }

    fn list_by_api(&self, subject: &Value, entries: &[&Value]) {
        let path = format!("/referrers/{}", subject["digest"].as_str().unwrap());
        let list = index_of(entries);
        self.proxy.set(move |head| match head.contains("/referrers/") {
            true => Fault::Reply("200 OK".into(), if head.contains(&path) { list.clone() } else { index_of(&[]) }),
            false => Fault::None,
        });
    }

    fn resolver(&self, path: &str) -> Resolver {
        self.memory.resolver(Settings::default(), &[]).with_referrers(&[format!("{FRONT}/{path}").parse().unwrap()])
    }

    async fn image(&self, freshness: Freshness) -> Image {
        find(&self.resolver("team/"), "team/app", None, freshness).await.unwrap()
    }

    /// The digest of the layer that would be read in place.
    async fn streamed(&self, freshness: Freshness) -> Option<String> {
        Some(self.image(freshness).await.overlaybd_layers()?.remove(0).digest)
    }
}

fn index_of(entries: &[&Value]) -> String {
    json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}).to_string()
}

fn layer_of(content: &str) -> Option<String> {
    Some(digest(content.as_bytes()))
}

#[tokio::test]
async fn the_fallback_tag_leads_to_a_referrer_where_the_setting_asks() {
    let Some(home) = isolate() else { return };
    let rig = Rig::new(&home);
    let plain = rig.image(Checked).await;
    assert_eq!((plain.referrer(), plain.overlaybd_layers()), (None, None));

    let native = rig.referrer(NATIVE, &rig.manifest, "native", |_| {});
    rig.list_by_tag(&rig.manifest, &[&native]);
    let image = rig.image(Checked).await;
    assert_eq!(image.referrer(), native["digest"].as_str());
    let layers = image.overlaybd_layers().unwrap();
    assert_eq!(
        (&layers[0].repository, Some(layers[0].digest.clone())),
        (&format!("{FRONT}/team/app"), layer_of("native"))
    );
    assert_eq!((image.reference(), image.defaults().user.as_deref()), (plain.reference(), Some("app")));
    assert_eq!(files(Ok(image)).await, "/own");

    rig.proxy.heal();
    assert_eq!((rig.streamed(RECENT).await, rig.proxy.count("")), (layer_of("native"), 0));
    for freshness in [RECENT, Checked] {
        let elsewhere = find(&rig.resolver("tea"), "team/app", None, freshness).await.unwrap();
        assert_eq!((elsewhere.overlaybd_layers(), rig.proxy.count("/referrers/")), (None, 0));
    }
}

#[tokio::test]
async fn only_a_usable_overlaybd_image_of_this_subject_is_chosen() {
    let Some(home) = isolate() else { return };
    let rig = Rig::new(&home);
    let turbo = rig.referrer(TURBO, &rig.manifest, "turbo", |_| {});
    let ordinary = rig.referrer(NATIVE, &rig.manifest, "ordinary", |it| it["layers"][0]["annotations"] = json!({}));
    let of_index = rig.referrer(NATIVE, &rig.index, "of-index", |_| {});
    let mut of_arm = rig.referrer(AZURE, &rig.manifest, "arm", |_| {});
    of_arm["annotations"] = json!({"streaming.platform.arch": "arm64"});
    let gone = json!({"artifactType": NATIVE, "digest": digest(b"gone"), "size": 1});
    let azure = rig.referrer(AZURE, &rig.manifest, "azure", |_| {});
    let native = rig.referrer(NATIVE, &rig.manifest, "native", |_| {});

    for (subject, entries, expected) in [
        (&rig.manifest, &[&turbo, &ordinary, &of_index, &of_arm, &gone][..], None),
        (&rig.manifest, &[&azure, &native], layer_of("native")),
        (&rig.manifest, &[&ordinary, &azure], layer_of("azure")),
        // The one in use stays for as long as it is listed.
        (&rig.manifest, &[&native, &azure], layer_of("azure")),
        (&rig.index, &[&of_index], layer_of("of-index")),
        (&rig.manifest, &[], None),
    ] {
        rig.list_by_api(subject, entries);
        assert_eq!(rig.streamed(Checked).await, expected, "{entries:?}");
        assert_eq!(rig.proxy.count("/manifests/sha256-"), 0);
    }
}

#[tokio::test]
async fn pages_are_followed_and_a_failing_list_changes_nothing() {
    let Some(home) = isolate() else { return };
    let rig = Rig::new(&home);
    let native = rig.referrer(NATIVE, &rig.manifest, "native", |_| {});
    let answer = |fault: Fault| {
        rig.proxy.set(move |head| if head.contains("/referrers/") { fault.clone() } else { Fault::None })
    };
    let page = |next: &str| Fault::Reply(format!("200 OK\r\nLink: <{next}>; rel=\"next\""), index_of(&[]));
    let failures = [for_an_hour(503), Fault::status("403 No"), Fault::Reply("200 OK".into(), "<html>".into())];
    for fault in failures.clone() {
        answer(fault);
        assert_eq!(rig.streamed(Checked).await, None);
    }
    // Both the manifest's list and the index's go on for ever.
    answer(page("?again"));
    assert_eq!((rig.streamed(Checked).await, rig.proxy.count("/referrers/")), (None, 20));
    let other = Proxy::start("127.0.0.1:5003", HOST);
    answer(page("http://127.0.0.1:5003/v2/team/app/referrers/more"));
    assert_eq!((rig.streamed(Checked).await, other.count("")), (None, 0));

    let (first, second) = (page("?last=1"), index_of(&[&native]));
    rig.proxy.set(move |head| match head.contains("/referrers/") {
        true if head.contains("?last=1") => Fault::Reply("200 OK".into(), second.clone()),
        true => first.clone(),
        false => Fault::None,
    });
    assert_eq!(rig.streamed(Checked).await, layer_of("native"));
    for fault in failures {
        answer(fault);
        assert_eq!(rig.streamed(Checked).await, layer_of("native"));
    }
    rig.proxy.set(|_| for_an_hour(503));
    assert_eq!((rig.streamed(Checked).await, rig.proxy.count("")), (layer_of("native"), 1));

    // The tag moves to an image that the known referrer was not made from.
    rig.push(&rig.layout.image(&[layer().file("new", "")], |_| {}), "latest");
    answer(for_an_hour(503));
    assert_eq!(rig.streamed(Checked).await, None);
}
