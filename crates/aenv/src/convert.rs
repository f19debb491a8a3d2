//! `aenv convert-layer`: the child process that applies one image layer to a disk.

use std::path::PathBuf;
use std::process::ExitCode;

/// Applies the layer on standard input to the filesystem in a disk file.
#[derive(clap::Args)]
pub struct Arguments {
    /// The disk file, holding the layers below.
    disk: PathBuf,
    /// The digest that the uncompressed layer must have.
    diff_id: String,
}

/// Runs the conversion. The exit code tells the parent whether the layer or the host is at fault.
pub fn run(arguments: Arguments) -> ExitCode {
    aenv_image::run_converter(&arguments.disk, &arguments.diff_id)
}
