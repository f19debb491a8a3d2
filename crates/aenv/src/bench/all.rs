//! `aenv bench all`: every benchmark, in one report.
//!
//! Each runs as a child process, since it moves into namespaces and cgroups that it cannot leave.

use std::{
    fs::File,
    io::{Read, Seek},
    path::{Path, PathBuf},
    process::Stdio,
};

use aenv_vm::Hypervisor;
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

use super::{
    compose,
    enclosure::Enclosure,
    layout::Page,
    platform::{Guests, Platform},
    report::Report,
    testbed::ServerArgs,
};
use crate::{
    host,
    output::note,
    process::{own_program, stop_on_signal},
    settings::Settings,
};

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// The benchmarks to run [default: all of them]
    #[arg(value_name = "BENCHMARK")]
    names: Vec<Name>,
    #[command(flatten)]
    server: ServerArgs,
    /// How many times to measure each thing [default: each benchmark's own]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    samples: Option<u16>,
    /// The binary of MinIO, which `cold` starts for itself
    #[arg(long, default_value = "minio", value_name = "FILE")]
    minio: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Name {
    Start,
    Resume,
    Pause,
    Fork,
    Images,
    Dataset,
    Checkpoint,
    Compose,
    Volumes,
    Work,
    Density,
    Idle,
    Burst,
    Cold,
    Convert,
    Catalog,
    Cluster,
    Layers,
    Disk,
}

#[derive(Serialize)]
pub struct Summary {
    host: Platform,
    benchmarks: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    benchmark: String,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
#[serde(tag = "status", rename_all = "camelCase")]
enum Outcome {
    Ran { report: Box<Report> },
    NotRun { reason: String },
    Failed { reason: String },
}

/// What every child is given.
struct Runner {
    settings: Settings,
    image: Option<PathBuf>,
    samples: Option<u16>,
    minio: PathBuf,
    interrupted: CancellationToken,
}

pub fn all(Options { names, server, samples, minio }: Options) -> Result<Summary> {
    host::require_root("running the benchmarks")?;
    let settings = server.settings.resolve()?;
    let names = if names.is_empty() { Name::value_variants() } else { &names };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let runner = Runner { settings, image: server.image, samples, minio, interrupted: stop_on_signal()? };
        let host = Platform::of_this_host();
        let mut benchmarks = Vec::new();
        for (index, &name) in names.iter().enumerate() {
            let benchmark = spelling(&name);
            note(&format!("Benchmark {} of {}: {benchmark}", index + 1, names.len()));
            let outcome = runner.outcome(name).await;
            note(&format!("  {}", outcome.describe()));
            benchmarks.push(Entry { benchmark, outcome });
        }
        let mut summary = Summary { host, benchmarks };
        summary.host.guests = summary.guests(&runner.settings);
        Ok(summary)
    })
}

impl Runner {
    async fn outcome(&self, name: Name) -> Outcome {
        if let Err(obstacle) = self.check_needs(name) {
            return Outcome::NotRun { reason: format!("{obstacle:#}") };
        }
        match self.run(name).await {
            Ok(report) => Outcome::Ran { report: Box::new(report) },
            Err(error) => Outcome::Failed { reason: format!("{error:#}") },
        }
    }

    /// Fails if the host lacks something that only this benchmark needs.
    fn check_needs(&self, name: Name) -> Result<()> {
        ensure!(!self.interrupted.is_cancelled(), "the run was interrupted");
        let is_installed = |program: &str| host::find_program(program).is_some();
        match name {
            Name::Density | Name::Idle | Name::Volumes => drop(Enclosure::parent()?),
            Name::Compose => drop(compose::find_archives(&self.settings.home.join("images"))?),
            Name::Cold => {
                let is_found = self.minio.is_file() || self.minio.to_str().is_some_and(is_installed);
                ensure!(is_found, "MinIO is not installed; name its binary with --minio");
            }
            Name::Convert => {
                for program in ["skopeo", "umoci"] {
                    ensure!(is_installed(program), "{program} is not installed");
                }
            }
            Name::Cluster => {
                let mut versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
                let has_package = versions.any(|version| version.path().join("bin/initdb").exists());
                ensure!(has_package || is_installed("initdb"), "PostgreSQL's server is not installed");
            }
            Name::Disk => ensure!(is_installed("qemu-storage-daemon"), "qemu-storage-daemon is not installed"),
            _ => {}
        }
        Ok(())
    }

    async fn run(&self, name: Name) -> Result<Report> {
        // Files, since a pipe would stay open in any process that a failed benchmark left behind.
        let mut output = tempfile::tempfile()?;
        let mut errors = tempfile::tempfile()?;
        let mut child = self.command(name).stdout(output.try_clone()?).stderr(errors.try_clone()?).spawn()?;
        if self.interrupted.run_until_cancelled(child.wait()).await.is_none()
            && let Some(id) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?))
        {
            // It stops its server and removes its files.
            kill_process(id, Signal::TERM)?;
        }
        let status = child.wait().await?;
        if !status.success() {
            let errors = format!("\n{}", read_all(&mut errors)?);
            match errors.split_once("\nerror: ") {
                Some((_, error)) => bail!("{}", error.trim()),
                None => bail!("it ended with {status}: {}", errors.trim()),
            }
        }
        serde_json::from_str(&read_all(&mut output)?).context("cannot read its report")
    }

    fn command(&self, name: Name) -> Command {
        let mut command = Command::new(own_program());
        command.arg0("aenv").args(["bench", &spelling(&name), "--json"]).stdin(Stdio::null());
        command.args(self.samples.map(|samples| format!("--samples={samples}")));
        if matches!(name, Name::Layers | Name::Disk) {
            return command;
        }
        let settings = &self.settings;
        command.arg(format!("--hypervisor={}", spelling(&settings.hypervisor)));
        command.arg(format!("--disk-transport={:?}", settings.disk_transport).to_lowercase());
        command.arg(format!("--pool-size={}", settings.pool_size));
        let paths: [(&str, Option<&Path>); 5] = [
            ("--home", Some(&settings.home)),
            ("--firecracker", settings.firecracker.as_deref()),
            ("--kernel", settings.kernel.as_deref()),
            ("--image", self.image.as_deref()),
            ("--minio", (name == Name::Cold).then_some(&self.minio)),
        ];
        for (flag, path) in paths {
            if let Some(path) = path {
                command.arg(flag).arg(path);
            }
        }
        command
    }
}

impl Outcome {
    fn describe(&self) -> String {
        match self {
            Self::Ran { report } => {
                let missed = report.verdicts().filter(|met| !met).count();
                let omitted = report.not_run.iter().map(|row| format!("; not run: {}", row.measure));
                format!("missed {missed} of {} targets{}", report.verdicts().count(), omitted.collect::<String>())
            }
            Self::NotRun { reason } => format!("not run: {reason}"),
            Self::Failed { reason } => format!("FAILED: {reason}"),
        }
    }
}

impl Summary {
    pub fn has_failure(&self) -> bool {
        self.benchmarks.iter().any(|entry| matches!(entry.outcome, Outcome::Failed { .. }))
    }

    pub fn met(&self) -> bool {
        self.reports().all(Report::met)
    }

    pub fn lay_out(&self, page: &mut Page) {
        page.heading("Benchmarks of aenv");
        page.platform(&self.host);
        let outcomes = self.benchmarks.iter().map(|entry| [entry.benchmark.clone(), entry.outcome.describe()]);
        page.table(["Benchmark", "Outcome"], outcomes);
        for report in self.reports() {
            page.report(report);
        }
    }

    fn reports(&self) -> impl Iterator<Item = &Report> {
        self.benchmarks.iter().filter_map(|entry| match &entry.outcome {
            Outcome::Ran { report } => Some(report.as_ref()),
            Outcome::NotRun { .. } | Outcome::Failed { .. } => None,
        })
    }

    /// As a benchmark saw them. If none got that far, the engine still helps to explain why.
    fn guests(&self, settings: &Settings) -> Option<Guests> {
        let mut seen = self.reports().filter_map(|report| report.host.guests.as_ref());
        if let Some(guests) = seen.find(|guests| guests.disk_transport.is_some()) {
            return Some(guests.clone());
        }
        let choice = host::choose(settings).ok()?;
        Some(Guests::new(&Hypervisor::new(choice.engine, &choice.binary).ok()?, None))
    }
}

/// A value as it is written on the command line.
fn spelling(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn read_all(file: &mut File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use clap::Subcommand;

    use super::*;

    #[test]
    fn every_benchmark_is_among_all() {
        let bench = crate::bench::Command::augment_subcommands(clap::Command::new("bench"));
        let commands: Vec<_> = bench.get_subcommands().map(clap::Command::get_name).filter(|it| *it != "all").collect();
        assert_eq!(commands, Name::value_variants().iter().map(spelling).collect::<Vec<_>>());
    }
}
