//! `aenv template default`: `scripts/template`, for a machine that has no checkout.

use std::{
    env,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use clap::Args;

use super::{auth::Server, values};

macro_rules! files {
    ($($path:literal)*) => { &[$(($path, include_str!(concat!("../../../../", $path)))),*] };
}

const FILES: &[(&str, &str)] = files! {
    "scripts/base-image"
    "scripts/common.sh"
    "scripts/template"
    "templates/code-interpreter/interpreter/__main__.py"
    "templates/code-interpreter/interpreter/charts.py"
    "templates/code-interpreter/interpreter/compile.cjs"
    "templates/code-interpreter/interpreter/contexts.py"
    "templates/code-interpreter/interpreter/kernel.bash"
    "templates/code-interpreter/interpreter/kernel.cjs"
    "templates/code-interpreter/interpreter/kernel.py"
    "templates/code-interpreter/interpreter/kernels.py"
    "templates/code-interpreter/interpreter/outputs.py"
    "templates/code-interpreter/interpreter/piped_kernels.py"
    "templates/code-interpreter/interpreter/python_kernel.py"
};

#[derive(Args)]
pub struct Make {
    #[arg(value_parser = ["base", "code-interpreter-v1", "docker"])]
    name: String,
    /// Virtual CPUs of its sandboxes
    #[arg(long, aliases = ["cpus", "cpu-count"], value_parser = values::cpus, value_name = "COUNT")]
    cpu: Option<u32>,
    /// Memory of its sandboxes, in MiB or with a unit, such as 2G
    #[arg(short, long, aliases = ["mem", "memory-mb"], value_parser = values::size::<u32>, value_name = "SIZE")]
    memory: Option<u32>,
    /// Where images are kept for the next time [default: nowhere]
    #[arg(long, env = "AENV_IMAGES", value_name = "DIR")]
    images: Option<PathBuf>,
    #[command(flatten)]
    server: Server,
}

impl Make {
    pub fn run(self) -> Result<ExitCode> {
        let directory = tempfile::tempdir_in("/var/tmp")?;
        for (path, text) in FILES {
            let path = directory.path().join(path);
            fs_err::create_dir_all(path.parent().unwrap_or(&path))?;
            // The scripts' bits only, so that the image's layer is the same as from a checkout.
            let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
            std::fs::File::options().write(true).create_new(true).mode(mode).open(path)?.write_all(text.as_bytes())?;
        }
        let mut script = Command::new(directory.path().join("scripts/template"));
        script.arg(&self.name).env("AENV_BINARY", env::current_exe()?).envs(self.server.variables());
        script.env("AENV_IMAGES", self.images.unwrap_or(directory.path().join("images")));
        for (flag, value) in [("--cpu", self.cpu), ("--memory", self.memory)] {
            script.args(value.iter().flat_map(|value| [flag.to_owned(), value.to_string()]));
        }
        let status = script.status().context("cannot run the script that makes the image; it needs bash")?;
        Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
