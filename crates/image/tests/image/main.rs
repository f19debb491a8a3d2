//! Images from real registries and archives, converted by a real child process and compared with `umoci unpack`.

#![allow(clippy::unwrap_used, reason = "helpers fail their test by panicking")]

mod archives;
mod disk;
mod downloads;
mod failures;
mod fixture;
mod layers;
mod logins;
mod overlaybd;
#[allow(dead_code, reason = "the store's tests use the other faults")]
#[path = "../../../store/tests/store/proxy.rs"]
mod proxy;
mod referrers;
mod registries;
mod resolver;
mod search;
mod transport;

use std::process::{Command, ExitCode};

/// Not a test: [`disk::converter`] starts this binary again with only this selected.
#[test]
#[ignore = "the converter's entry point"]
fn converter() {
    let arguments = Vec::from_iter(std::env::args());
    if let [.., disk, diff_id] = &arguments[..]
        && diff_id.starts_with("sha256:")
    {
        let status = aenv_image::run_converter(disk.as_ref(), diff_id);
        std::process::exit((0..=u8::MAX).find(|code| ExitCode::from(*code) == status).unwrap().into());
    }
}

/// Whether this host can run a test that needs root and `tools`. Says why if it cannot.
fn can_run(tools: &[&str]) -> bool {
    if !rustix::process::geteuid().is_root() {
        eprintln!("skipped: needs root");
        return false;
    }
    let paths = Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
    let Some(missing) = tools.iter().find(|tool| !paths.iter().any(|path| path.join(tool).exists())) else {
        return true;
    };
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{missing} is not installed");
    eprintln!("skipped: {missing} is not installed");
    false
}

/// Runs a shell script in `directory`, and returns its output. It must succeed.
#[track_caller]
fn shell(directory: &std::path::Path, script: &str) -> Vec<u8> {
    let output = Command::new("sh").args(["-ec", script]).current_dir(directory).output().expect("sh runs");
    let text = String::from_utf8_lossy;
    assert!(output.status.success(), "{script}: {}{}", text(&output.stdout), text(&output.stderr));
    output.stdout
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, aenv_image::Error>, kind: aenv_image::ErrorKind, text: &str) {
    let error = result.expect_err(text);
    assert!(error.kind() == kind && error.to_string().contains(text), "expected {kind:?} with {text:?}, got {error:?}");
}
