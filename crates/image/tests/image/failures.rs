//! Conversions that must fail, and leave nothing behind.

use std::io::Write;
use std::process::Stdio;

use aenv_image::ErrorKind::{Internal, InvalidInput};
use tar::EntryType::{self, Regular, XHeader};

use crate::disk::{Disk, TOOLS, converter};
use crate::fixture::{Layer, Layout, digest, layer, noise};
use crate::{assert_fails, can_run};

#[tokio::test]
async fn bad_layers_are_explained() {
    if !can_run(&TOOLS) {
        return;
    }
    let sparse = |size, map| layer().pax(&[("GNU.sparse.size", size), ("GNU.sparse.map", map)]).file("a", "data");
    for (bad, text) in [
        (Layer(noise(4096)), "tar header is not valid"),
        (layer().entry(Regular, "a", b"", |header| header.set_size(1 << 20)), "/a: the layer is cut short"),
        (layer().entry(Regular, "a", b"", |header| header.set_size(65 << 30)), "does not fit in 64 GiB"),
        (layer().entry(Regular, "a", &vec![1; 20 << 20], |_| {}), "/a: the image does not fit"),
        ((0..100).fold(layer(), |layer, number| layer.file(number.to_string(), "")), "too many files"),
        (layer().entry(XHeader, "a", b"", |header| header.set_size(1 << 30)), "extended header is too large"),
        (layer().entry(XHeader, "a", b"99 a=b\n", |_| {}).file("a", ""), "PAX record is not valid"),
        (layer().entry(EntryType::new(b'Z'), "a", b"", |_| {}), "type 'Z' is unknown"),
        (layer().pax(&[("SCHILY.xattr.user.a", &[1; 9000])]).file("a", ""), "attributes do not fit"),
        (layer().pax(&[("uid", b"4294967295")]).file("a", ""), "owner is out of range"),
        (sparse(b"2", b"0,4"), "sparse map does not fit"),
        (sparse(b"1000000000000000", b"0,4"), "does not fit in 64 GiB"),
        (layer().hard_link("a", "../../etc/passwd"), "/a: the link's target does not exist"),
        (layer().symlink("a", "b/../a").file("a/c", ""), "symbolic links"),
        (layer().file("a", "").file("a/b", ""), "/a/b: Not a directory"),
        (layer().file("a/b", "").file("a/.wh...", ""), "names no file"),
        (layer().symlink(".", "a"), "root is not a directory"),
    ] {
        assert_fails(Disk::tiny().apply(&Layout::of(&[bad]).open().await.unwrap()).await, InvalidInput, text);
    }
}

#[tokio::test]
async fn both_digests_are_verified() {
    if !can_run(&TOOLS) {
        return;
    }
    let layers = [layer().entry(Regular, "a", &noise(4 << 20), |_| {})];
    let layout = Layout::new();
    layout.tag(&[layout.image(&layers, |config| config["rootfs"]["diff_ids"][0] = digest(b"other").into())]);
    let image = layout.open().await.unwrap();
    assert_fails(Disk::tiny().apply(&image).await, InvalidInput, "the diff ID does not match");

    // The time in a gzip header changes nothing but the blob's digest; the method after it stops the decoder.
    let layout = Layout::of(&layers);
    let path = layout.blob_path(&layout.open().await.unwrap().layers()[0].digest);
    for offset in [4, 2] {
        let mut blob = std::fs::read(&path).unwrap();
        blob[offset] ^= 1;
        std::fs::write(&path, blob).unwrap();
        assert_fails(Disk::tiny().apply(&layout.open().await.unwrap()).await, InvalidInput, "blob's digest");
    }
}

#[tokio::test]
async fn faults_of_the_host_are_not_blamed_on_the_image() {
    if !can_run(&TOOLS) {
        return;
    }
    let (image, disk) = (Layout::of(&[layer()]).open().await.unwrap(), Disk::tiny());
    for program in ["/nonexistent", "false"] {
        let result = image.apply_layer(0, &disk.path(), tokio::process::Command::new(program), |_| {}).await;
        assert_fails(result, Internal, "the converter failed");
    }
    assert_fails(aenv_image::format_disk(&disk.path()).await, Internal, "smaller than 64 GiB");
    std::fs::write(disk.path(), vec![0; 1 << 20]).unwrap();
    assert_fails(disk.apply(&image).await, Internal, "cannot mount");
}

#[tokio::test]
async fn cancelling_releases_the_disk() {
    if !can_run(&TOOLS) {
        return;
    }
    let image = Layout::of(&[layer().entry(Regular, "a", &noise(4 << 20), |_| {})]).open().await.unwrap();
    let disk = Disk::tiny();
    let (path, (started, mut has_started)) = (disk.path(), tokio::sync::mpsc::unbounded_channel());
    let mut conversion: futures::future::BoxFuture<_> =
        Box::pin(image.apply_layer(0, &path, converter(), move |_| started.send(()).unwrap()));
    tokio::select! {
        result = &mut conversion => panic!("ended early: {result:?}"),
        _ = has_started.recv() => {}
    }
    disk.wait_until_attached(true).await;
    drop(conversion);
    disk.wait_until_attached(false).await;
}

/// A parent's death closes its pipes. Input stays open here, as it seems to while the child works through a backlog.
#[tokio::test]
async fn the_child_ends_with_its_parent() {
    if !can_run(&TOOLS) {
        return;
    }
    let (disk, mut command) = (Disk::tiny(), converter().into_std());
    command.arg(disk.path()).arg(digest(b"")).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.as_ref().unwrap().write_all(&layer().file("a", "b").0).unwrap();
    disk.wait_until_attached(true).await;
    drop(child.stderr.take());
    disk.wait_until_attached(false).await;
    assert!(!child.wait().unwrap().success());
}
