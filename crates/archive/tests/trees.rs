//! Packing and unpacking, on a real filesystem and against GNU tar.

#![allow(clippy::unwrap_used, reason = "helpers fail their test by panicking")]

use std::io;
use std::path::Path;
use std::process::Command;

use aenv_archive::{Directories, Rules, pack, unpack, unpack_continuing};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::process::{getegid, geteuid};
use tar::{EntryType, Header};
use tempfile::{TempDir, tempdir};

const TREE: &str = r#"
    long=$(printf %0150d 0)
    mkdir -p "tree/$long/deep" tree/empty tree/sealed
    cd tree
    echo far > "$long/deep/$long"; echo in > sealed/file; echo odd > "$(printf 'a b\n\377')"; seq 100000 > large
    ln large again; ln "$long/deep/$long" near; ln -s ./a//b/ short; ln -s "../$long/" long; ln -s /nowhere dangling
    chmod 751 large; chmod 1777 empty; chmod 555 sealed
    find . -exec touch -hd @1500000000 {} +
"#;

fn shell(directory: &Path, script: &str) -> Vec<u8> {
    let output = Command::new("sh").args(["-ec", script]).current_dir(directory).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn directory(script: &str) -> TempDir {
    let directory = tempdir().unwrap();
    shell(directory.path(), script);
    directory
}

fn listing(directory: &Path) -> String {
    let script = "find . -mindepth 1 -printf '%p %y %m %n %Ts %l\n' | sort; find . -type f -exec cksum {} + | sort";
    shell(directory, script).escape_ascii().to_string().replace("\\n", "\n")
}

fn packed(source: &Path, name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    pack(source, name.as_ref(), &[], &mut bytes).unwrap();
    bytes
}

fn trusted(mut tar: &[u8], destination: &Path) -> io::Result<u64> {
    let us = (geteuid().as_raw(), getegid().as_raw());
    unpack(
        &mut tar,
        destination,
        Rules::Trusted { implied_owner: us, owner: &|_, _| us, restore_top: false, restore_existing: true },
    )
}

fn confined(mut tar: &[u8], destination: &Path, top: &str) -> io::Result<u64> {
    unpack(&mut tar, destination, Rules::Confined { top: top.as_ref() })
}

/// Empty entries with any names, each a kind, a path and a link's target.
fn forged<'a>(entries: impl IntoIterator<Item = (EntryType, &'a str, &'a str)>) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (kind, path, target) in entries {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o6777);
        header.set_size(0);
        header.set_cksum();
        tar.append(&header, io::empty()).unwrap();
    }
    tar.into_inner().unwrap()
}

#[test]
fn trees_survive_both_directions_with_gnu_tar() {
    let (source, theirs) = (directory(TREE), tempdir().unwrap());
    let expected = listing(source.path());
    let ours = packed(&source.path().join("tree"), "./tree");
    std::fs::write(theirs.path().join("ours.tar"), &ours).unwrap();
    shell(theirs.path(), "tar -xpf ours.tar; rm ours.tar");
    assert_eq!(listing(theirs.path()), expected);

    let [gnu, pax] = ["gnu", "posix"].map(|format| shell(source.path(), &format!("tar -c --format={format} tree")));
    for tar in [ours, gnu, pax] {
        let copy = tempdir().unwrap();
        // The second time, everything is in the way.
        confined(&tar, copy.path(), "tree").unwrap();
        assert_eq!(listing(copy.path()), expected);
        trusted(&tar, copy.path()).unwrap();
        assert_eq!(listing(copy.path()), expected);
        shell(copy.path(), "chmod -R u+w .");
    }
    shell(source.path(), &format!("chmod -R u+w . {}", theirs.path().display()));
}

#[test]
fn directories_merge_and_the_rest_is_replaced() {
    let source = directory("mkdir lib etc; echo new > lib/a; echo new > etc/linked; echo new > etc/shared");
    let script =
        "mkdir -p usr/lib etc; ln -s usr/lib lib; echo old > etc/kept; ln -s kept etc/linked; ln etc/kept etc/shared";
    let (destination, tar) = (directory(script), packed(source.path(), "."));
    trusted(&tar, destination.path()).unwrap();
    assert_eq!(shell(destination.path(), "test -L lib; cat usr/lib/a etc/*"), b"new\nold\nnew\nnew\n");

    for (obstacle, cause) in [("touch etc", "not a directory"), ("mkdir -p etc/linked", "Is a directory")] {
        let destination = directory(obstacle);
        let error = trusted(&tar, destination.path()).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("etc"), "{error}");
        assert!(!listing(destination.path()).contains("partial"));
    }
}

#[test]
fn a_short_archive_fails_and_spares_the_old_file() {
    let (source, destination) = (directory("seq 300 > file"), directory("echo old > file"));
    let (tar, before) = (packed(&source.path().join("file"), "file"), listing(destination.path()));
    let data_end = 512 + source.path().join("file").metadata().unwrap().len() as usize;
    for length in (0..tar.len() - 512).step_by(64) {
        let error = confined(&tar[..length], destination.path(), "file").unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof, "{length}");
        assert!(length >= data_end || listing(destination.path()) == before, "{length}");
    }
}

#[test]
fn a_failed_packing_has_no_end_marker() {
    // Its length is given as a page, and it has less.
    let (mut tar, destination) = (Vec::new(), tempdir().unwrap());
    let error = pack("/sys/devices/system/cpu/online".as_ref(), "a".as_ref(), &[], &mut tar).unwrap_err();
    assert!(error.to_string().contains("shrank"), "{error}");
    assert!(!tar.ends_with(&[0; 1024]) && confined(&tar, destination.path(), "").is_err());
}

#[test]
fn a_huge_header_is_not_buffered() {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(1 << 32);
    header.set_cksum();
    let mut endless = io::Read::chain(&header.as_bytes()[..], io::repeat(b'a'));
    let error = unpack(&mut endless, tempdir().unwrap().path(), Rules::Confined { top: "".as_ref() }).unwrap_err();
    assert!(error.to_string().contains("too large"), "{error}");
}

#[test]
fn a_confined_archive_gets_no_privileges() {
    let destination = tempdir().unwrap();
    let tar = forged([(EntryType::Regular, "a", ""), (EntryType::Char, "b", ""), (EntryType::Fifo, "c", "")]);
    assert_eq!(confined(&tar, destination.path(), "").unwrap(), 2);
    assert_eq!(shell(destination.path(), "stat -c '%n %a' *"), b"a 777\n");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 32, ..Default::default() })]

    #[test]
    fn a_confined_archive_changes_nothing_outside(
        archives in prop::collection::vec(prop::collection::vec((
            prop::sample::select(&[EntryType::Regular, EntryType::Directory, EntryType::Symlink, EntryType::Link][..]),
            "(/?top/|top/|top/|)((a|out|file|\\.\\.)/){0,2}(a|out|file|\\.)",
            "(top/|\\.\\./|\\.\\./\\.\\./|)(a|out|out/file|a/file|\\.\\.)",
        ), 1..4), 40),
    ) {
        // Deep enough that an escape would stay within the temporary directory.
        let world = directory("mkdir -p 1/2/3/out 1/2/3/top; cd 1/2/3; echo x > out/file; ln -s ../out top/out");
        // Replacing `top` itself may move the time of the directory that holds it.
        let script = "find . -path ./1/2/3/top -prune -o -printf '%p %m %n %s\n' ! -path ./1/2/3 -printf '%T@\n'";
        let outside = || shell(world.path(), script);
        let before = outside();
        for entries in &archives {
            let tar = forged(entries.iter().map(|(kind, path, target)| (*kind, &path[..], &target[..])));
            let _ = confined(&tar, &world.path().join("1/2/3"), "top");
        }
        prop_assert_eq!(outside().escape_ascii().to_string(), before.escape_ascii().to_string());
    }
}

#[test]
fn attempts_that_were_cut_off_leave_no_trace_in_the_result() {
    let source = directory(TREE);
    let tar = packed(&source.path().join("tree"), "tree");
    let us = (geteuid().as_raw(), getegid().as_raw());
    let rules = Rules::Trusted { implied_owner: us, owner: &|_, _| us, restore_top: false, restore_existing: false };
    let destination = directory("");
    let mut directories = Directories::default();
    for length in [700, 2000, tar.len() / 2, tar.len() - 1500] {
        unpack_continuing(&mut &tar[..length], destination.path(), rules, &mut directories).unwrap_err();
        assert_eq!(shell(destination.path(), "stat -c %a tree"), shell(source.path(), "stat -c %a tree"));
    }
    unpack_continuing(&mut &tar[..], destination.path(), rules, &mut directories).unwrap();
    assert_eq!(listing(destination.path()), listing(source.path()));
}
