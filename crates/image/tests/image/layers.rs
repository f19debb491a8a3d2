//! What layers may hold.

use tar::EntryType::{Block, Char, Directory, Fifo, GNULongLink, GNULongName, Regular, Symlink, XGlobalHeader};

use crate::disk::{Disk, TOOLS, Tree, assert_same, describe, paths};
use crate::fixture::{Layer, Layout, configuration, digest, gzip, layer, noise};
use crate::{can_run, shell};

/// Converts the layers, and requires the tree that `umoci` makes of them.
async fn compare(layers: &[Layer]) -> Option<Tree> {
    can_run(&TOOLS).then_some(())?;
    let layout = Layout::of(layers);
    let tree = Disk::of(&layout.open().await.unwrap()).await.tree();
    shell(layout.path(), "umask 022; umoci unpack --image oci:image bundle");
    assert_same(&tree, &describe(&layout.path().join("bundle/rootfs")));
    Some(tree)
}

#[tokio::test]
async fn the_empty_filesystem_is_small_repeatable_and_journalled() {
    if !can_run(&TOOLS) {
        return;
    }
    let (disk, again) = (Disk::formatted().await, Disk::formatted().await);
    assert_eq!(paths(&disk.tree()), "");
    assert!(disk.allocated() < 1 << 20, "{}", disk.allocated());
    let summary = |disk: &Disk| String::from_utf8(shell(disk.path().parent().unwrap(), "dumpe2fs disk")).unwrap();
    assert_eq!(summary(&disk), summary(&again));
    assert_eq!(summary(&disk).matches("ITABLE_ZEROED").count(), 512);

    let before = disk.allocated();
    disk.apply(&Layout::of(&[layer().file("a/b", "c")]).open().await.unwrap()).await.unwrap();
    assert!(disk.allocated() - before < 128 << 10, "{}", disk.allocated() - before);
    let after = summary(&disk);
    assert!(after.contains("has_journal") && after.contains("Journal sequence:         0x00000001"), "{after:.3000}");
}

#[tokio::test]
async fn owners_modes_times_and_special_files() {
    let device = |major, minor| {
        move |header: &mut tar::Header| header.set_device_major(major).and(header.set_device_minor(minor)).unwrap()
    };
    let first = layer()
        .owned(Directory, "./", 0o751, 0, 7)
        .owned(Directory, "tmp", 0o1777, 0, 0)
        .owned(Regular, "setuid", 0o6755, 1000, 1001)
        .owned(Regular, "root-setuid", 0o4711, 0, 0)
        .owned(Regular, "closed", 0, 4_000_000, 4_000_001)
        .owned(Directory, "shared", 0o2775, 0, 50)
        .file("shared/file", "root's")
        .directory("shared/plain")
        .owned(Fifo, "fifo", 0o600, 5, 5)
        .entry(Char, "null", b"", device(1, 3))
        .entry(Block, "block", b"", device(259, 70_000))
        .entry(Symlink, "link", b"", |header| {
            header.set_link_name("setuid").unwrap();
            header.set_uid(9);
        })
        .pax(&[("mtime", b"1234567890.12345"), ("uid", b"3000000000"), ("size", b"5")])
        .entry(Regular, "exact", b"hello", |header| header.set_size(0))
        .pax(&[("mtime", b"-1.25")])
        .file("ancient", "");
    let second = layer().owned(Directory, "tmp", 0o700, 3, 3).file("shared/later", "keeps the directory's time");
    let Some(tree) = compare(&[first, second]).await else { return };
    assert!(tree["/setuid"].starts_with("106755 1000:1001 1500000000."));
    assert!(tree["/shared"].starts_with("42775 0:50 1500000000."));
    assert!(
        tree["/exact"].starts_with("100644 3000000000:0 1234567890.123450000") && tree["/exact"].ends_with("hello")
    );
}

#[tokio::test]
async fn xattrs_capabilities_and_acls() {
    // Both hold the byte of a line feed: capabilities 1 and 3, and an entry for user 10.
    let capability = hex::decode("010000020a000000000000000000000000000000").unwrap();
    let acl = "02000000 01000700ffffffff 020005000a000000 04000500ffffffff 10000500ffffffff 20000500ffffffff";
    let acl = hex::decode(acl.replace(' ', "")).unwrap();
    let first = layer()
        .pax(&[("SCHILY.xattr.security.capability", &capability), ("SCHILY.xattr.user.note", b"a\nb=c\0")])
        .owned(Regular, "tool", 0o755, 10, 10)
        .pax(&[("SCHILY.xattr.system.posix_acl_default", &acl), ("SCHILY.xattr.system.posix_acl_access", &acl)])
        .directory("acl")
        .owned(Regular, "acl/file", 0o666, 0, 0)
        .directory("acl/directory")
        .pax(&[("SCHILY.xattr.user.old", b"1"), ("SCHILY.xattr.com.apple.provenance", b"1")])
        .directory("changed");
    let second = layer().pax(&[("SCHILY.xattr.user.new", b"2")]).directory("changed");
    let Some(tree) = compare(&[first, second]).await else { return };
    assert!(tree["/tool"].contains(&hex::encode(capability)) && tree["/acl"].contains(&hex::encode(acl)));
    assert!(tree["/changed"].contains(r#"{"user.new": "32"}"#));
}

#[tokio::test]
async fn whiteouts_hide_only_lower_layers_in_any_order() {
    let mut lower = layer().file("gone", "").file("tree/a/b", "").file("kept", "").symlink("link", "kept");
    for name in ["early", "late"] {
        lower = lower.file(format!("{name}/old"), "").file(format!("{name}/sub/old"), "");
    }
    let upper = layer()
        .file(".wh.gone", "")
        .file(".wh.tree", "")
        .file(".wh.link", "")
        .file(".wh.never", "")
        .file("missing/.wh.never", "")
        .file("own", "")
        .file(".wh.own", "")
        .file("early/.wh..wh..opq", "")
        .file("early/new", "")
        .file("late/new", "")
        .directory("late/empty")
        .file("late/sub/new", "")
        .file("late/.wh..wh..opq", "");
    let Some(tree) = compare(&[lower, upper]).await else { return };
    assert_eq!(paths(&tree), "/early /early/new /kept /late /late/empty /late/new /late/sub /late/sub/new /own");
}

#[tokio::test]
async fn an_opaque_root_and_repeated_layers() {
    let (first, second) = (layer().file("a/b", "1"), layer().file("c", "2").file(".wh..wh..opq", ""));
    let Some(tree) = compare(&[first.clone(), layer(), second.clone(), first, second]).await else { return };
    assert_eq!(paths(&tree), "/c");
}

#[tokio::test]
async fn hard_links_reach_lower_layers_and_break_on_replacement() {
    let lower = layer().file("a", "old").hard_link("b", "a").file("c", "shared").symlink("s", "c");
    let upper = layer().file("a", "new").hard_link("deep/d", "/c").hard_link("t", "s");
    let Some(tree) = compare(&[lower, upper]).await else { return };
    assert!(tree["/b"].ends_with("links=1 size=3 old") && tree["/deep/d"].ends_with("links=2 size=6 shared"));
}

#[tokio::test]
async fn every_type_replaces_every_other() {
    let add = |layer: Layer, kind, path: &str| match kind {
        0 => layer.file(path, path),
        1 => layer.directory(path).file(format!("{path}/child"), ""),
        2 => layer.symlink(path, "/target"),
        _ => layer.owned(Fifo, path, 0o600, 0, 0),
    };
    let (mut lower, mut upper) = (layer().file("target/precious", "safe"), layer());
    for (from, to) in (0..16).map(|pair| (pair / 4, pair % 4)) {
        lower = add(lower, from, &format!("{from}-{to}"));
        upper = add(add(upper, to, &format!("{from}-{to}")), from, &format!("same-{from}-{to}"));
        upper = add(upper, to, &format!("same-{from}-{to}"));
    }
    let Some(tree) = compare(&[lower, upper]).await else { return };
    assert!(tree["/target/precious"].ends_with("safe") && !tree.contains_key("/target/child"));
}

#[tokio::test]
async fn long_and_undecodable_names() {
    let long = ["d".repeat(255), "e".repeat(255), "line\nfeed".to_owned()].join("/");
    let names = layer()
        .file(b"caf\xe9/\xff\xfe", "latin")
        .pax(&[("path", long.as_bytes())])
        .file("short", "pax")
        .pax(&[("linkpath", long.as_bytes())])
        .hard_link("hard", "short")
        .entry(GNULongName, "././@LongLink", format!("{long}-gnu\0").as_bytes(), |_| {})
        .entry(GNULongLink, "././@LongLink", format!("/{long}\0").as_bytes(), |_| {})
        .symlink("short", "short");
    let Some(tree) = compare(&[names]).await else { return };
    assert!(tree["/hard"].ends_with("links=2 size=3 pax") && tree[r"/caf\xe9/\xff\xfe"].ends_with("latin"));
}

#[tokio::test]
async fn paths_resolve_inside_the_image() {
    let outside = tempfile::tempdir().unwrap();
    std::fs::write(outside.path().join("victim"), "safe").unwrap();
    let (before, host) = (describe(outside.path()), outside.path().to_str().unwrap());
    let lower = layer()
        .symlink("absolute", host)
        .symlink("relative", &format!("../../..{host}"))
        .symlink("var/run", "/run/deep")
        .symlink("var/lock", "../run/lock")
        .symlink("direct", &format!("{host}/victim"));
    let upper = layer()
        .file("absolute/.wh.victim", "")
        .file("absolute/a", "")
        .file("relative/b", "")
        .file(format!("{host}/c"), "")
        .file(format!("../../..{host}/d"), "")
        .file("var/run/service/pid", "")
        .file("var/lock/file", "")
        .file("direct", "replaces the link");
    let Some(tree) = compare(&[lower, upper]).await else { return };
    assert!(["a", "b", "c", "d"].iter().all(|name| tree.contains_key(&format!("{host}/{name}"))));
    assert!(tree.contains_key("/run/deep/service/pid"));
    assert_same(&describe(outside.path()), &before);
}

#[tokio::test]
async fn an_enormous_directory_and_files_with_runs_of_zeros() {
    let mut data = noise(3 << 20);
    data[5000..1_500_000].fill(0);
    data[(3 << 20) - 8192..].fill(0);
    let lower = (0..20_000).fold(layer(), |layer, number| layer.file(format!("many/{number}"), ""));
    let upper = (0..100).fold(layer(), |layer, number| layer.file(format!("many/.wh.{number}"), ""));
    let Some(tree) = compare(&[lower, upper.entry(Regular, "data", &data, |_| {})]).await else { return };
    assert_eq!(tree.len(), 19_900 + 3);
}

/// The reference is the original, since `umoci` would write out every zero.
#[tokio::test]
async fn sparse_files_above_8_gib_in_every_format() {
    if !can_run(&TOOLS) {
        return;
    }
    let source = tempfile::tempdir().unwrap();
    let script = "mkdir root; cd root; chmod 755 .; truncate -s 9G sparse; truncate -s 1M hole; echo after > tail
        for n in $(seq 60); do echo $n | dd of=sparse bs=1M seek=$((n * 150)) conv=notrunc status=none; done
        touch -d @1500000000 . *";
    shell(source.path(), script);
    for format in ["gnu", "pax --sparse-version=0.0", "pax --sparse-version=0.1", "pax --sparse-version=1.0"] {
        let tar = shell(source.path(), &format!("tar -C root --sort=name --sparse --format={format} -c ."));
        let disk = Disk::of(&Layout::of(&[Layer(tar)]).open().await.unwrap()).await;
        assert_same(&disk.tree(), &describe(&source.path().join("root")));
        assert!(disk.allocated() < 4 << 20);
    }
}

#[tokio::test]
async fn compression_is_sniffed_and_odd_endings_are_accepted() {
    if !can_run(&TOOLS) {
        return;
    }
    let [a, b, c, mut d] = ["gzip", "zstd", "plain", "unpadded"].map(|name| layer().file(name, "text").0);
    d.truncate(512 + 4);
    let skippable = b"\x50\x2a\x4d\x18\x01\0\0\0x";
    let frames = [&b[..100], &b[100..]].map(|part| zstd::encode_all(part, 1).unwrap()).concat();
    let global = layer().entry(XGlobalHeader, "global", b"13 comment=x\n", |_| {}).file(".wh..wh.plnk/1", "").0;
    let blobs = [[gzip(&a[..700]), gzip(&a[700..])].concat(), [&skippable[..], &frames].concat()];
    let plain = [c, d, global, Vec::new()];
    let diff_ids = Vec::from_iter([&a, &b].into_iter().chain(&plain).map(|tar| digest(tar)));
    let layout = Layout::new();
    let layers = Vec::from_iter(blobs.iter().chain(&plain).map(|blob| layout.layer(blob)));
    layout.tag(&[layout.manifest(&configuration(&diff_ids), &layers)]);
    assert_eq!(paths(&Disk::of(&layout.open().await.unwrap()).await.tree()), "/gzip /plain /unpadded /zstd");
}
