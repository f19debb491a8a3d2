//! Archives, and the documents in them.

use aenv_image::ErrorKind::InvalidInput;
use aenv_image::Image;
use serde_json::json;

use crate::disk::{Disk, TOOLS, paths};
use crate::fixture::{Layer, Layout, configuration, digest, gzip, layer};
use crate::{assert_fails, can_run, shell};

async fn open(archive: Layer) -> Result<Image, aenv_image::Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, archive.0).unwrap();
    Image::from_archive(file.path()).await
}

#[tokio::test]
async fn defaults_follow_docker_exec() {
    let layout = Layout::new();
    layout.tag(&[layout.image(&[], |config| config["config"] = json!({"Env": null, "User": "", "WorkingDir": ""}))]);
    let image = layout.open().await.unwrap();
    let defaults = image.defaults();
    assert_eq!((image.reference(), image.default_name(), defaults.user), (None, None, None));
    assert_eq!(defaults.workdir.as_deref(), Some("/"));
    assert_eq!(defaults.env["PATH"], "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");

    let process = json!({"Env": ["PATH=/opt", "A=1", "A=b=c", "BARE"], "User": "1:2", "WorkingDir": "app"});
    layout.tag(&[layout.image(&[], |config| config["config"] = process.clone())]);
    let expected = json!({"env": {"PATH": "/opt", "A": "b=c"}, "user": "1:2", "workdir": "/app"});
    assert_eq!(json!(layout.open().await.unwrap().defaults()), expected);
}

#[tokio::test]
async fn reads_what_skopeo_saves() {
    if !can_run(&TOOLS) || !can_run(&["skopeo"]) {
        return;
    }
    let layout = Layout::of(&[layer().file("a", "1"), layer().file("b", "2"), layer().file("a", "1")]);
    for (target, options) in [("docker-archive", ""), ("oci-archive", "--dest-compress-format zstd")] {
        let copy = format!("skopeo --insecure-policy copy {options} oci:oci:image {target}:{target}:team/app:v1");
        shell(layout.path(), &copy);
        let image = Image::from_archive(&layout.path().join(target)).await.unwrap();
        assert_eq!(image.default_name().as_deref(), Some("app:v1"));
        assert_eq!(paths(&Disk::of(&image).await.tree()), "/a /b");
    }
}

#[tokio::test]
async fn classic_archives_link_and_compress_layers() {
    if !can_run(&TOOLS) {
        return;
    }
    let (a, b) = (layer().file("a", "").0, layer().file("b", "").0);
    let archive = layer()
        .entry(tar::EntryType::Regular, "1/layer.tar", &a, |_| {})
        .entry(tar::EntryType::Regular, "2.tar.gz", &gzip(&b), |_| {})
        .symlink("3/layer.tar", "../1/layer.tar")
        .file("c.json", &configuration(&[digest(&a), digest(&b), digest(&a)]).to_string())
        .file("manifest.json", r#"[{"Config":"c.json","Layers":["1/layer.tar","2.tar.gz","3/layer.tar"]}]"#);
    assert_eq!(paths(&Disk::of(&open(archive).await.unwrap()).await.tree()), "/a /b");
}

#[tokio::test]
async fn an_archive_cannot_name_other_files() {
    let outside = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&outside, configuration(&[]).to_string()).unwrap();
    let host = outside.path().to_str().unwrap();
    for name in [host, &format!("../../..{host}"), "symlink", "hard", "loop"] {
        let archive = layer().symlink("symlink", host).hard_link("hard", host).symlink("loop", "loop");
        let archive = archive.file("manifest.json", &json!([{"Config": name}]).to_string());
        assert_fails(open(archive).await, InvalidInput, "the archive has no file");
    }
    let index = json!({"manifests": [{"digest": format!("sha256:../../..{host}"), "size": 100}]});
    assert_fails(open(layer().file("index.json", &index.to_string())).await, InvalidInput, "not a SHA-256 digest");
}

#[tokio::test]
async fn other_files_are_refused() {
    let plain = layer().file("etc/passwd", "root");
    for (archive, text) in [
        (layer(), "it is empty"),
        (Layer(gzip(&plain.0)), "it is compressed"),
        (Layer(plain.0[..514].to_vec()), "cut short"),
        (plain, "neither index.json nor manifest.json"),
        (layer().file("index.json", "{"), "not that of a container image"),
        (layer().file("manifest.json", r#"[{"Config":"a"},{"Config":"b"}]"#), "several images"),
    ] {
        assert_fails(open(archive).await, InvalidInput, text);
    }
}

#[tokio::test]
async fn unusable_images_are_refused() {
    let layout = Layout::new();
    let mut blocks = layout.layer(b"blocks");
    blocks["annotations"] = json!({"containerd.io/snapshot/overlaybd/blob-digest": digest(b"blocks")});
    let tampered = layout.image(&[], |config| config["author"] = "a".into());
    std::fs::write(layout.blob_path(tampered["digest"].as_str().unwrap()), "{}").unwrap();
    for (entries, text) in [
        (vec![layout.image(&[], |config| config["architecture"] = "arm64".into())], "is for linux/arm64"),
        (vec![layout.manifest(&configuration(&[digest(b"blocks")]), &[blocks])], "overlaybd image"),
        (vec![layout.manifest(&configuration(&[]), &[layout.layer(b"")])], "1 layers but 0 diff IDs"),
        (vec![layout.manifest(&configuration(&["--help".into()]), &[layout.layer(b"")])], "not a SHA-256 digest"),
        (vec![layout.manifest(&json!({"name": "chart"}), &[])], "not that of a container image"),
        (vec![layout.image(&vec![layer(); 201], |_| {})], "201 layers"),
        (vec![layout.image(&[], |config| config["author"] = "a".repeat(9 << 20).into())], "larger than 8 MiB"),
        (vec![layout.image(&[], |_| {}), layout.image(&[layer()], |_| {})], "several images"),
        (vec![tampered], "digest does not match"),
    ] {
        layout.tag(&entries);
        assert_fails(layout.open().await, InvalidInput, text);
    }
}
