//! The child's side of a conversion.
//!
//! [`mount`] makes the disk's filesystem this process's root, so that the kernel resolves every path inside the
//! image. [`stream`] decompresses and hashes on threads of their own, while [`unpack`] applies entries to the [`tree`].

mod mount;
mod stream;
mod tree;
mod unpack;

use std::path::Path;
use std::process::ExitCode;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use crate::{Error, ErrorKind, digest};

/// The exit code that blames the layer. Any other blames the host.
pub const EXIT_INVALID_INPUT: u8 = 65;

/// Applies the layer on standard input to `disk`, and reports a failure on standard error.
///
/// This changes the process's root, so it must be all that the process does. It needs root's privileges.
pub fn run_converter(disk: &Path, diff_id: &str) -> ExitCode {
    std::thread::spawn(exit_with_parent);
    let Err(error) = convert(disk, diff_id) else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    if error.kind() == ErrorKind::InvalidInput { EXIT_INVALID_INPUT.into() } else { ExitCode::FAILURE }
}

fn convert(disk: &Path, diff_id: &str) -> Result<(), Error> {
    let root = mount::Root::enter(disk)?;
    let mut tar = stream::Stream::start();
    unpack::unpack(&mut tar)?;
    digest::verify("the diff ID", diff_id, &tar.finish().map_err(Error::damaged)?)?;
    root.leave()
}

/// The parent holds the other end of standard error. A parent-death signal would follow one of its threads instead.
fn exit_with_parent() {
    let mut pipe = [PollFd::from_borrowed_fd(rustix::stdio::stderr(), PollFlags::empty())];
    while rustix::event::poll(&mut pipe, None) == Err(Errno::INTR) {}
    std::process::exit(1);
}
