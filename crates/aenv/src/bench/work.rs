//! Work in a guest, against the same hypervisor booted on anonymous memory and a flat disk.
//!
//! Each sample is a new guest that does every workload once, so that its memory and its file cache start out unused.

use std::{path::PathBuf, time::Duration};

use aenv_api::sandbox::Sandbox;
use anyhow::Result;
use clap::{Args, value_parser};

use super::{
    archives::{self, BaseLayers, Filler, Layer},
    bare::Bare,
    counts::Meter,
    report::Report,
    testbed::{TEMPLATE, Testbed},
    timing::{Timing, profile, totals},
};

/// The first of these that the image has is imported.
const PYTHON_MODULES: [&str; 3] = ["pandas", "numpy", "pip._internal.commands.install"];
const FILE_BYTES: usize = 16 << 10;
const C_FUNCTIONS: usize = 50;
/// For a guest to finish booting or waking, and to report its free pages.
const QUIET: Duration = Duration::from_secs(3);

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// The memory that the guest touches for the first time
    #[arg(long, default_value_t = 1024, value_name = "MIB", value_parser = value_parser!(u32).range(1..=8192))]
    touched: u32,
    /// How many files of 16 KiB the tar holds
    #[arg(long, default_value_t = 4000, value_name = "COUNT", value_parser = value_parser!(u16).range(1..))]
    files: u16,
}

struct Workload {
    name: String,
    command: String,
    ours: Vec<Timing>,
    theirs: Vec<Timing>,
}

impl Workload {
    fn new(name: String, command: String) -> Self {
        Self { name, command, ours: Vec::new(), theirs: Vec::new() }
    }
}

pub async fn work(bed: &Testbed, options: Options) -> Result<Report> {
    let memory_mib = options.touched.next_multiple_of(256) + 512;
    bed.serve(&[]).await?;
    bed.pull(TEMPLATE, &image_with_inputs(bed, options.files)?, memory_mib).await?;
    let mut report = bed.report_on("work", &format!("{memory_mib} MiB"));
    let mut workloads = workloads(bed, &options, &mut report).await?;

    let bare = Bare::of(bed, TEMPLATE, None).await?;
    for _ in 0..bed.samples {
        let guest = bare.boot().await?;
        tokio::time::sleep(QUIET).await;
        for workload in &mut workloads {
            workload.theirs.push(measure(bed, guest.shell(&workload.command)).await?);
        }
        guest.end().await;

        bed.settle().await?;
        let (sandbox, _) = bed.start(TEMPLATE).await?;
        tokio::time::sleep(QUIET).await;
        for workload in &mut workloads {
            workload.ours.push(measure(bed, bed.shell(&sandbox, &workload.command)).await?);
        }
        bed.delete([sandbox]).await?;
    }
    for Workload { name, ours, theirs, .. } in &workloads {
        report.compare(name, "ms", totals(ours), ("booted bare", totals(theirs)), 1.15);
        profile(&mut report, name, ours);
        profile(&mut report, &format!("{name}, bare"), theirs);
    }
    Ok(report)
}

async fn measure(bed: &Testbed, command: impl Future<Output = Result<()>>) -> Result<Timing> {
    bed.settle().await?;
    let meter = Meter::start(bed).await?;
    let mut timing = Timing::start();
    command.await?;
    timing.mark("command");
    Ok(timing.with(meter.stop().await?))
}

/// Those that the image has the tools for. The others are reported as not run.
async fn workloads(bed: &Testbed, options: &Options, report: &mut Report) -> Result<Vec<Workload>> {
    let (probe, _) = bed.start(TEMPLATE).await?;
    let mut workloads = Vec::new();

    match python_module(bed, &probe).await? {
        Some(module) => {
            workloads.push(Workload::new(format!("importing {module}"), format!("python3 -c 'import {module}'")));
        }
        None => report.not_run("importing a large Python package", "the image has none of pandas, NumPy and pip"),
    }

    let name = "compiling a small C program";
    if succeeds(bed, &probe, "command -v cc && test -f /usr/include/stdio.h").await? {
        let command = "cc -O2 -o /var/tmp/program /opt/bench/program.c && /var/tmp/program >/dev/null";
        workloads.push(Workload::new(name.to_owned(), command.to_owned()));
    } else {
        report.not_run(name, "the image lacks cc or the C library's headers");
    }

    let name = format!("unpacking a tar of {} files", options.files);
    if succeeds(bed, &probe, "command -v tar").await? {
        // Without the sync the files would stay in the guest's cache, and the disk would have no part in this.
        workloads.push(Workload::new(name, "tar -xf /opt/bench/files.tar -C /var/tmp && sync".to_owned()));
    } else {
        report.not_run(&name, "the image lacks tar");
    }

    // This comes last, since the others would reuse its pages. dd fills one buffer of that size.
    let mib = options.touched;
    let command = format!("dd if=/dev/zero of=/dev/null bs={mib}M count=1 iflag=fullblock status=none");
    workloads.push(Workload::new(format!("first touch of {mib} MiB"), command));

    bed.delete([probe]).await?;
    Ok(workloads)
}

async fn python_module(bed: &Testbed, probe: &Sandbox) -> Result<Option<&'static str>> {
    for module in PYTHON_MODULES {
        if succeeds(bed, probe, &format!("python3 -c 'import {module}'")).await? {
            return Ok(Some(module));
        }
    }
    Ok(None)
}

async fn succeeds(bed: &Testbed, sandbox: &Sandbox, command: &str) -> Result<bool> {
    Ok(bed.client.agent(sandbox)?.run("/bin/bash", &["-l", "-c", command]).await?.exit_code == 0)
}

/// The given image with the tar and the C program, so that both sides read them from their disks.
fn image_with_inputs(bed: &Testbed, files: u16) -> Result<PathBuf> {
    let mut tar = tar::Builder::new(Vec::new());
    let mut filler = Filler(1);
    for number in 0..files {
        let name = format!("unpacked/{}/{number}", number / 50);
        archives::append(&mut tar, &name, FILE_BYTES as u64, filler.bytes(FILE_BYTES).as_slice())?;
    }
    let mut layer = Layer::new(bed.home())?;
    layer.add("opt/bench/files.tar", &tar.into_inner()?)?;
    layer.add("opt/bench/program.c", c_program().as_bytes())?;
    let path = bed.home().join("work.tar");
    layer.write_image(&bed.image, BaseLayers::Included, &path)?;
    Ok(path)
}

fn c_program() -> String {
    let mut functions = String::new();
    let mut calls = String::new();
    for number in 0..C_FUNCTIONS {
        functions += &format!(
            "unsigned hash{number}(const char *text) {{
                unsigned hash = {number};
                for (size_t i = 0; i < strlen(text); i++) hash = hash * (31 + {number}) + text[i];
                return hash;
            }}\n"
        );
        calls += &format!("printf(\"%u\\n\", hash{number}(argv[argc - 1]));\n");
    }
    format!("#include <stdio.h>\n#include <string.h>\n{functions}int main(int argc, char **argv) {{\n{calls}}}\n")
}
