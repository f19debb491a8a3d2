//! Overlaybd images, to and from a real registry.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_api::control::ProcessDefaults;
use aenv_image::ErrorKind::{Internal, InvalidInput};
use aenv_image::{Error, OverlaybdLayer, PushLayer};
use aenv_overlaybd::{Layer, LayerWriter, Stack, zfile};
use futures::FutureExt;
use serde_json::{Value, json};

use crate::disk::Disk;
use crate::fixture::{Layout, configuration, digest, noise};
use crate::registries::{HOST, Registry, credentials, isolate, pull};
use crate::{assert_fails, shell};

const PREFIX: &str = "containerd.io/snapshot/overlaybd/";
const SIZE: usize = 8 << 20;

fn raw_layer(path: PathBuf, offset: u64, data: &[u8]) -> PathBuf {
    let file = std::fs::File::options().read(true).write(true).create(true).truncate(true).open(&path).unwrap();
    let mut writer = LayerWriter::create(file, Default::default(), SIZE as u64).unwrap();
    writer.write(offset, data).unwrap();
    writer.finish().unwrap();
    path
}

fn defaults() -> ProcessDefaults {
    let env = [("PATH", "/bin"), ("QUOTED", "a=\"b\"")].map(|(name, value)| (name.into(), value.into())).into();
    ProcessDefaults { env, user: Some("app:staff".into()), workdir: Some("/work".into()) }
}

async fn push(name: &str, login: Option<&str>, paths: &[PathBuf]) -> Result<String, Error> {
    let layer = |path: PathBuf| Box::new(move || async move { Ok(path) }.boxed()) as PushLayer;
    let (layers, scratch) = (paths.iter().cloned().map(layer).collect(), tempfile::tempdir().unwrap());
    let (reference, credentials) = (format!("{HOST}/{name}"), credentials(login));
    let task = tokio::spawn(async move {
        let pinned = aenv_image::push(&reference, credentials, layers, &defaults(), scratch.path()).await;
        assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
        pinned
    });
    task.await.unwrap()
}

#[tokio::test]
async fn a_pushed_image_is_copied_by_skopeo_and_reads_back() {
    let Some(home) = isolate() else { return };
    let _registry = Registry::start(&home, None);
    let mut expected = noise(3 << 20);
    let raw = [raw_layer(home.join("0"), 0, &expected), raw_layer(home.join("1"), 4096, &[7; 8192])];
    expected[4096..][..8192].fill(7);
    expected.resize(SIZE, 0);

    push("team/disk:base", None, &raw[..1]).await.unwrap();
    // The registry writes a blob's link again with each upload.
    let uploads = || shell(&home, "find storage -path '*/_layers/*' -name link -printf '%p %T@\\n'");
    let first = String::from_utf8(uploads()).unwrap();
    let pinned = push("team/disk:v1", None, &raw).await.unwrap();
    let second = String::from_utf8(uploads()).unwrap();
    assert_eq!((first.lines().filter(|line| second.contains(line)).count(), second.lines().count()), (2, 4));

    let copy = "skopeo --insecure-policy copy --src-tls-verify=false --dest-tls-verify=false --preserve-digests";
    shell(&home, &format!("{copy} docker://{pinned} dir:copy; {copy} dir:copy docker://{HOST}/copy"));
    let image = pull("copy", None).await.unwrap();
    assert_eq!((image.defaults(), image.credentials().is_none()), (defaults(), true));
    let layers = image.overlaybd_layers().unwrap();
    let manifest: Value = serde_json::from_slice(&std::fs::read(home.join("copy/manifest.json")).unwrap()).unwrap();
    let (mut blobs, mut opened) = (Vec::new(), Vec::new());
    for (index, layer) in layers.iter().enumerate() {
        blobs.push(home.join("copy").join(&layer.digest["sha256:".len()..]));
        let blob = std::fs::read(&blobs[index]).unwrap();
        let (digest, size) = (digest(&blob), blob.len() as u64);
        assert_eq!(*layer, OverlaybdLayer { repository: format!("{HOST}/copy"), digest, size });
        assert_eq!(image.layers()[index].diff_id, layer.digest);
        assert_eq!(manifest["layers"][index]["annotations"][format!("{PREFIX}blob-size")], size.to_string());
        let layer = Layer::open_file(&blobs[index]).unwrap();
        assert_eq!((layer.info().tar, layer.info().compression), (true, Some(zfile::Options::default())));
        opened.push(Arc::new(layer));
    }
    let mut disk = vec![1; SIZE];
    Stack::new(opened).unwrap().read_at(&mut disk, 0).unwrap();
    assert!(disk == expected);
    assert_fails(Disk::tiny().apply(&image).await, InvalidInput, "overlaybd");

    assert_eq!(push("team/disk:again", None, &blobs).await.unwrap(), pinned);
    assert_fails(push(&pinned[HOST.len() + 1..], None, &raw).await, InvalidInput, "give a tag");
    assert_fails(push("empty", None, &[]).await, InvalidInput, "1 to 200 layers");
    assert_fails(push("other", None, &[home.join("config.yml")]).await, Internal, "cannot prepare layer 1");
}

#[tokio::test]
async fn only_plain_ext4_stacks_are_accepted() {
    let Some(home) = isolate() else { return };
    let (registry, layout) = (Registry::start(&home, None), Layout::new());
    let layer = |text: &str, annotations: &[(&str, &str)]| {
        let mut layer = layout.layer(text.as_bytes());
        for (name, value) in [("blob-digest", &*digest(text.as_bytes()))].iter().chain(annotations) {
            layer["annotations"][format!("{PREFIX}{name}")] = json!(value);
        }
        layer
    };
    let publish = async |layers: &[Value]| {
        let diff_ids = Vec::from_iter(layers.iter().map(|layer| layer["digest"].as_str().unwrap().to_owned()));
        layout.tag(&[layout.manifest(&configuration(&diff_ids), layers)]);
        registry.push(&layout, "image", "--preserve-digests");
        pull("image", None).await
    };
    let base = layer("base", &[]);
    let image = publish(&[base.clone(), layer("trace", &[("acceleration-layer", "yes")])]).await.unwrap();
    assert_eq!(Vec::from_iter(image.overlaybd_layers().unwrap().into_iter().map(|it| it.digest)), [digest(b"base")]);
    assert_eq!(publish(&[layout.layer(b"files")]).await.unwrap().overlaybd_layers(), None);
    for (top, text) in [
        (layer("top", &[("version", "0.1.0-turbo.ociv1")]), "turboOCI"),
        (layer("top", &[("blob-fs-type", "erofs")]), "\"erofs\", and only ext4"),
        (layer("top", &[("blob-digest", &digest(b"other"))]), "another blob"),
        (layout.layer(b"files"), "mixes"),
    ] {
        assert_fails(publish(&[base.clone(), top]).await, InvalidInput, text);
    }
}

/// Needs a registry that lets only `login` into `private`.
pub async fn check_push_login(home: &Path, login: &str) {
    let layers = [raw_layer(home.join("layer"), 0, &[1; 512])];
    for wrong in [None, Some("user:wrong")] {
        assert_fails(push("private:disk", wrong, &layers).await, aenv_image::ErrorKind::Unauthorized, "denied access");
    }
    push("private:disk", Some(login), &layers).await.unwrap();
}
