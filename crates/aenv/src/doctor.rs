//! `aenv doctor`: what this host offers, what a server would choose, and how to mend what is missing.

use std::{
    fs::{self, OpenOptions},
    io::{ErrorKind, Read},
    path::Path,
    process::{Command, ExitCode, Stdio},
};

use aenv_block::Transport;
use aenv_vm::{Cgroup, Engine};
use anyhow::Result;
use serde::Serialize;

use crate::{
    host::{self, Choice},
    output::Output,
    settings::Settings,
    setup,
};

const PRODUCTION_KERNEL: (u32, u32) = (6, 8);
const GIB: u64 = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// A server runs, but not as it should in production.
    Warning,
    /// A server cannot run.
    Error,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
}

#[derive(Serialize)]
struct Report {
    ready: bool,
    hypervisor: Option<Engine>,
    checks: Vec<Check>,
}

/// A status, and what was found. Anything but `Ok` goes on to say what to do.
type Finding = (Status, String);

/// Prints the report, and fails if a server could not run.
pub fn run(settings: &Settings, output: Output) -> Result<ExitCode> {
    let choice = host::choose(settings);
    let mut findings = vec![
        ("root", required(host::require_root("the server").map(|()| "running as root".into()))),
        ("host kernel", host_kernel(&rustix::system::uname().release().to_string_lossy())),
        ("kvm", kvm(settings)),
        ("hypervisor", choice.as_ref().map_or_else(|error| (Status::Error, format!("{error:#}")), hypervisor)),
    ];
    if let Ok(Choice { engine: Engine::Firecracker, binary, .. }) = &choice {
        findings.push(("seccomp", seccomp(binary)));
    }
    findings.extend([
        ("guest kernel", guest_kernel(settings)),
        ("fuse", device("/dev/fuse", "fuse")),
        ("tun", device("/dev/net/tun", "tun")),
        ("loop", device("/dev/loop-control", "loop")),
        ("mke2fs", program("mke2fs", "e2fsprogs")),
        ("nft", program("nft", "nftables")),
    ]);
    findings.extend(network().into_iter().map(|finding| ("network", finding)));
    findings.extend([
        ("cgroups", cgroups()),
        ("ublk", ublk(settings.disk_transport)),
        ("swap", swap()),
        ("disk", disk(&settings.home)),
    ]);

    let report = Report {
        ready: findings.iter().all(|(_, (status, _))| *status != Status::Error),
        hypervisor: choice.ok().map(|choice| choice.engine),
        checks: findings.into_iter().map(|(name, (status, detail))| Check { name, status, detail }).collect(),
    };
    output.print(&report, || describe(&report))?;
    Ok(if report.ready { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(report: &Report) -> String {
    let mut text = String::new();
    for Check { name, status, detail } in &report.checks {
        text += &format!("{:<9}{name:<14}{detail}\n", format!("{status:?}").to_lowercase());
    }
    let verdict = if !report.ready {
        "A server cannot run here until the errors above are mended."
    } else if report.checks.iter().any(|check| check.status == Status::Warning) {
        "A server can run here. Mend the warnings before using it in production."
    } else {
        "A server can run here."
    };
    format!("{text}\n{verdict}")
}

fn required(result: Result<String>) -> Finding {
    result.map_or_else(|error| (Status::Error, format!("{error:#}")), |detail| (Status::Ok, detail))
}

fn host_kernel(release: &str) -> Finding {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= PRODUCTION_KERNEL {
        return (Status::Ok, format!("Linux {release}"));
    }
    let (major, minor) = PRODUCTION_KERNEL;
    (Status::Warning, format!("Linux {release}; for production, install and boot Linux {major}.{minor} or later"))
}

fn kvm(settings: &Settings) -> Finding {
    match (host::check_kvm(settings), aenv_vm::is_pvm(Path::new("/"))) {
        (Ok(()), false) => (Status::Ok, "/dev/kvm is usable".into()),
        (Ok(()), true) => (Status::Ok, "/dev/kvm is PVM, and the guest kernel is built for it".into()),
        (Err(reason), true) => {
            let mend =
                "name one, and in AENV_FIRECRACKER a Firecracker with PVM support, both for this host's PVM version";
            (Status::Warning, format!("{reason:#}; {mend}"))
        }
        (Err(reason), false) => {
            let mend = "as root, enable virtualization (nested, in a VM) and run `modprobe kvm_intel` or `kvm_amd`";
            (Status::Warning, format!("{reason:#}; {mend}"))
        }
    }
}

fn hypervisor(Choice { engine, binary, .. }: &Choice) -> Finding {
    let version = Command::new(binary).arg("--version").stdin(Stdio::null()).output().ok();
    let version = version.filter(|output| output.status.success()).map(|output| output.stdout).unwrap_or_default();
    let binary = binary.display();
    match (String::from_utf8_lossy(&version).lines().next(), engine) {
        (None, _) => (Status::Error, format!("`{binary} --version` does not work; install that program again")),
        (Some(version), Engine::Emulated) => (
            Status::Warning,
            format!("emulated by {version}, which is slow and not for untrusted code; use KVM for that"),
        ),
        (Some(version), _) => (Status::Ok, format!("{engine}: {version} at {binary}")),
    }
}

/// Firecracker has built-in filters only for musl targets.
fn seccomp(binary: &Path) -> Finding {
    match fs_err::read(binary).map(|code| memchr::memmem::find(&code, b"GLIBC_").is_some()) {
        Ok(false) => (Status::Ok, "this Firecracker is not a glibc build, which would have no filter".into()),
        Ok(true) => {
            let mend = "for the official release, unset AENV_FIRECRACKER and run `aenv setup`";
            (Status::Warning, format!("this Firecracker is built against glibc, so it has no seccomp filter; {mend}"))
        }
        Err(error) => (Status::Warning, format!("{error}; make it readable to have it checked")),
    }
}

fn guest_kernel(settings: &Settings) -> Finding {
    match (&settings.kernel, setup::installed_release(&settings.home)) {
        (Some(kernel), _) if !is_elf(kernel) => {
            let kernel = kernel.display();
            (
                Status::Error,
                format!("AENV_KERNEL names {kernel}, which is not an uncompressed ELF kernel; correct or unset it"),
            )
        }
        (_, None) => (Status::Error, format!("{} has none; run `sudo aenv setup`", settings.home.display())),
        (Some(kernel), Some(_)) => (Status::Ok, kernel.display().to_string()),
        (None, Some(release)) => (Status::Ok, format!("Linux {release}")),
    }
}

fn is_elf(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file()
        && fs::File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"\x7fELF"
}

/// Opens the device, since its node can exist without the driver, or be closed to a container.
fn device(path: &str, module: &str) -> Finding {
    match OpenOptions::new().read(true).write(true).open(path) {
        Ok(_) => (Status::Ok, path.into()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            (Status::Error, format!("{path}: {error}; run as root, and in a container allow the device"))
        }
        Err(error) => (Status::Error, format!("{path}: {error}; run `sudo modprobe {module}`")),
    }
}

fn program(name: &str, package: &str) -> Finding {
    match host::find_program(name) {
        Some(path) => (Status::Ok, path.display().to_string()),
        None => (Status::Error, format!("not installed; run `sudo apt-get install {package}`")),
    }
}

fn network() -> Vec<Finding> {
    if host::require_root("reading the firewall").is_err() {
        return vec![(Status::Warning, "not checked; only root can read the firewall, so run this with sudo".into())];
    }
    match aenv_net::diagnose() {
        problems if problems.is_empty() => {
            vec![(Status::Ok, "no firewall chain drops forwarded traffic by default".into())]
        }
        problems => problems.into_iter().map(|problem| (Status::Warning, problem)).collect(),
    }
}

fn cgroups() -> Finding {
    let own = ["cpu", "pids"].map(|controller| Cgroup::own(controller).filter(|own| own.offers(controller)));
    match own {
        [Some(cpu), Some(_)] if cpu.is_v2 => (Status::Ok, "version 2, with the cpu and pids controllers".into()),
        [Some(_), Some(_)] => {
            let mend = "boot with systemd.unified_cgroup_hierarchy=1 for version 2";
            (Status::Warning, format!("version 1, which slows Firecracker's restores; {mend}"))
        }
        _ => {
            let mend = "run the server as root in a cgroup that has both, such as a systemd unit with Delegate=yes";
            (Status::Warning, format!("no cpu or no pids controller, so sandboxes are not bounded by it; {mend}"))
        }
    }
}

fn ublk(transport: Transport) -> Finding {
    match (Path::new("/dev/ublk-control").exists(), transport) {
        (_, Transport::Fuse) => (Status::Ok, "not used; disks are served through FUSE".into()),
        (true, _) => (Status::Ok, "available; disks are served through it".into()),
        (false, Transport::Auto) => (Status::Ok, "not available; disks are served through FUSE".into()),
        (false, Transport::Ublk) => (Status::Error, "not available; run `sudo modprobe ublk_drv`".into()),
    }
}

fn swap() -> Finding {
    let memory = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kib = memory.lines().find_map(|line| line.strip_prefix("SwapTotal:")?.split_whitespace().next()?.parse().ok());
    match kib.unwrap_or(0u64) {
        0 => (Status::Ok, "none".into()),
        kib => (Status::Ok, format!("{} MiB, to which guests' memory can be written", kib >> 10)),
    }
}

fn disk(home: &Path) -> Finding {
    let Some(usage) = home.ancestors().find_map(|directory| rustix::fs::statvfs(directory).ok()) else {
        return (Status::Warning, format!("cannot measure the free space of {}; check AENV_HOME", home.display()));
    };
    let free = usage.f_bavail.saturating_mul(usage.f_frsize);
    let found = format!("{:.1} GiB free for {}", free as f64 / GIB as f64, home.display());
    match free / GIB {
        10.. => (Status::Ok, found),
        0 => (Status::Error, format!("{found}, too little for a template; free some, or move AENV_HOME")),
        _ => (Status::Warning, format!("{found}, which snapshots soon fill; free some, or move AENV_HOME")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_releases_compare_as_numbers() {
        for release in ["6.8.0-45-generic", "6.12.122+deb12-cloud-amd64", "7.0-rc1"] {
            assert_eq!(host_kernel(release).0, Status::Ok, "{release}");
        }
        for release in ["6.1.0-37-amd64", "5.15.0-119-generic", "6", ""] {
            assert_eq!(host_kernel(release).0, Status::Warning, "{release}");
        }
    }
}
