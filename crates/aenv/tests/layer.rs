//! `aenv layer`, run as a user runs it.

#![cfg(test)]

use std::fs::{self, File};
use std::io::Read;
use std::process::{Command, Stdio};

use aenv_overlaybd::{LayerWriter, wrapper, zfile};
use rustix::pty::{self, OpenptFlags};
use serde_json::Value;
use tempfile::TempDir;

const SIZE: usize = (3 << 20) + 512;
const ID: &str = "01234567-89ab-cdef-0123-456789abcdef";

/// A directory with a plain layer `bottom`, and a compressed and wrapped layer `top`.
fn layers() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    let start =
        |name| LayerWriter::create(File::create(path(name)).unwrap(), ID.parse().unwrap(), SIZE as u64).unwrap();
    let (mut bottom, mut top) = (start("bottom"), start("top"));
    bottom.write(0, &[1; 2048]).unwrap();
    top.write(512, &[2; 512]).unwrap();
    top.write_zeros(1024..1536).unwrap();
    bottom.finish().unwrap();
    top.finish().unwrap();
    let mut compressed = Vec::new();
    zfile::compress(&fs::read(path("top")).unwrap(), &mut compressed, zfile::Options::default()).unwrap();
    wrapper::wrap(&compressed, File::create(path("top")).unwrap()).unwrap();
    directory
}

fn layer(directory: &TempDir, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aenv"));
    command.current_dir(directory).arg("layer").args(arguments);
    command
}

fn stdout(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn error(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn info_is_json_in_a_pipe_and_a_table_on_request() {
    let directory = layers();
    let info: Value = serde_json::from_slice(&stdout(&mut layer(&directory, &["info", "top"]))).unwrap();
    assert_eq!(info["id"], ID);
    assert_eq!(info["virtualSize"], SIZE);
    assert_eq!(info["dataBytes"], 512);
    assert_eq!(info["compression"]["codec"], "lz4");
    assert_eq!(info["tar"], true);

    let table = String::from_utf8(stdout(&mut layer(&directory, &["info", "top", "--output", "table"]))).unwrap();
    assert!(table.contains("Compression   lz4, 4 KiB blocks, with checksums\n"), "{table}");
}

#[test]
fn cat_writes_the_merged_disk() {
    let mut expected = [[1; 512], [2; 512], [0; 512], [1; 512]].concat();
    expected.resize(SIZE, 0);
    assert!(stdout(&mut layer(&layers(), &["cat", "bottom", "top"])) == expected);
}

#[test]
fn cat_is_quiet_when_its_reader_leaves() {
    let directory = layers();
    let mut cat = layer(&directory, &["cat", "bottom"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    cat.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = cat.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn cat_refuses_a_terminal() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let controller = pty::openpt(flags).unwrap();
    pty::unlockpt(&controller).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&controller, flags).unwrap();
    // With no such file, a lapse would fail this test instead of filling the terminal and hanging.
    assert!(error(layer(&layers(), &["cat", "missing"]).stdout(terminal)).contains("redirect it"));
}

#[test]
fn bad_files_are_named_with_the_cause() {
    let directory = layers();
    fs::write(directory.path().join("text"), "hello").unwrap();
    fs::write(directory.path().join("short"), &fs::read(directory.path().join("bottom")).unwrap()[..9000]).unwrap();
    let cases = [
        ("missing", "No such file"),
        (".", "not a regular file"),
        ("text", "not an overlaybd"),
        ("short", "cut short"),
    ];
    for (file, cause) in cases {
        for arguments in [&["info", file][..], &["cat", "bottom", file]] {
            let message = error(&mut layer(&directory, arguments));
            assert!(message.contains(&format!("cannot read {file}: ")) && message.contains(cause), "{message}");
        }
    }
}
