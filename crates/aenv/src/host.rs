//! What this host can run, and the choice of engine that follows from it.

use std::{
    env,
    fs::OpenOptions,
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use aenv_vm::Engine;
use anyhow::{Context, Result, bail, ensure};

use crate::settings::{HypervisorChoice, Settings};

const QEMU: &str = "qemu-system-x86_64";

/// The engine that runs this host's guests.
#[derive(Debug)]
pub struct Choice {
    pub engine: Engine,
    pub binary: PathBuf,
    /// One line for the user, when `auto` had to settle for emulation.
    pub notice: Option<String>,
}

/// Fails unless this process is root. `action` is the subject of "… needs root".
pub fn require_root(action: &str) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "{action} needs root; run it again with sudo");
    Ok(())
}

/// Picks the engine that the settings ask for and the host allows.
pub fn choose(settings: &Settings) -> Result<Choice> {
    let (engine, notice) = engine(settings.hypervisor, || check_kvm(settings))?;
    let binary = match engine {
        Engine::Firecracker => firecracker(settings)?,
        Engine::Qemu | Engine::Emulated => find_program(QEMU)
            .with_context(|| format!("{QEMU} is not installed; run `sudo apt-get install qemu-system-x86`"))?,
    };
    Ok(Choice { engine, binary, notice })
}

/// Fails, with the reason, unless KVM can run the configured guest kernel.
pub fn check_kvm(settings: &Settings) -> Result<()> {
    check_kvm_under(Path::new("/"), settings.kernel.as_deref())
}

/// Where `aenv setup` puts Firecracker.
pub fn installed_firecracker(home: &Path) -> PathBuf {
    home.join("bin/firecracker")
}

/// Looks on `PATH`, and then where Debian keeps the programs that it leaves off an ordinary user's.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .filter(|directory| directory.is_absolute())
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|directory| directory.join(name))
        .find(|candidate| is_executable(candidate))
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}

fn engine(wanted: HypervisorChoice, check_kvm: impl FnOnce() -> Result<()>) -> Result<(Engine, Option<String>)> {
    let engine = match wanted {
        HypervisorChoice::Emulated => return Ok((Engine::Emulated, None)),
        HypervisorChoice::Auto | HypervisorChoice::Firecracker => Engine::Firecracker,
        HypervisorChoice::Qemu => Engine::Qemu,
    };
    match check_kvm() {
        Ok(()) => Ok((engine, None)),
        Err(reason) if wanted == HypervisorChoice::Auto => {
            let notice = format!("Guests are emulated, which is slow and not for untrusted code: {reason:#}");
            Ok((Engine::Emulated, Some(notice)))
        }
        Err(reason) => bail!("{engine} needs KVM, but {reason:#}; set AENV_HYPERVISOR=emulated to run without it"),
    }
}

fn firecracker(settings: &Settings) -> Result<PathBuf> {
    let binary = settings.firecracker.clone().unwrap_or_else(|| installed_firecracker(&settings.home));
    match (is_executable(&binary), &settings.firecracker) {
        (true, _) => Ok(binary),
        (false, Some(_)) => bail!(
            "AENV_FIRECRACKER names {}, which is not an executable file; correct it, or unset it and run `aenv setup`",
            binary.display()
        ),
        (false, None) => {
            bail!("Firecracker is not at {}; run `sudo aenv setup`, or set AENV_FIRECRACKER", binary.display())
        }
    }
}

/// An ordinary guest on PVM can bring the host down, so the device is opened only once its back end is known.
fn check_kvm_under(root: &Path, kernel: Option<&Path>) -> Result<()> {
    let device = root.join("dev/kvm");
    ensure!(device.exists(), "this host has no /dev/kvm");
    if aenv_vm::is_pvm(root) {
        ensure!(
            kernel.is_some_and(is_pvm_guest),
            "/dev/kvm is PVM, and AENV_KERNEL names no kernel whose embedded configuration has CONFIG_PVM_GUEST=y"
        );
    } else {
        let is_known = ["kvm_intel", "kvm_amd"].iter().any(|name| root.join("sys/module").join(name).exists());
        ensure!(is_known, "/sys/module shows neither kvm_intel nor kvm_amd");
    }
    OpenOptions::new().read(true).write(true).open(device).context("/dev/kvm cannot be opened")?;
    Ok(())
}

/// Reads the configuration that `CONFIG_IKCONFIG` embeds in a kernel: a marker, then gzip.
fn is_pvm_guest(kernel: &Path) -> bool {
    const MARKER: &[u8] = b"IKCFG_ST";
    let Some(image) = kernel.is_file().then(|| std::fs::read(kernel).ok()).flatten() else { return false };
    let Some(start) = memchr::memmem::find(&image, MARKER) else { return false };
    let mut config = String::new();
    flate2::read::GzDecoder::new(&image[start + MARKER.len()..]).take(4 << 20).read_to_string(&mut config).is_ok()
        && config.lines().any(|line| line == "CONFIG_PVM_GUEST=y")
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write};

    use super::*;

    /// A root whose "device" is a plain file.
    fn host(modules: &[&str]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("dev")).unwrap();
        fs::write(root.path().join("dev/kvm"), "").unwrap();
        for module in modules {
            fs::create_dir_all(root.path().join("sys/module").join(module)).unwrap();
        }
        root
    }

    fn kernel_with(directory: &Path, config: &str) -> PathBuf {
        let mut image = flate2::write::GzEncoder::new(b"\x7fELF IKCFG_ST".to_vec(), flate2::Compression::fast());
        image.write_all(config.as_bytes()).unwrap();
        let path = directory.join("vmlinux");
        fs::write(&path, [&image.finish().unwrap()[..], b"IKCFG_ED"].concat()).unwrap();
        path
    }

    #[test]
    fn kvm_needs_a_device_and_a_known_back_end() {
        let root = host(&["kvm", "kvm_amd"]);
        check_kvm_under(root.path(), None).unwrap();
        fs::remove_file(root.path().join("dev/kvm")).unwrap();
        assert!(check_kvm_under(root.path(), None).unwrap_err().to_string().contains("no /dev/kvm"));
        assert!(check_kvm_under(host(&["kvm"]).path(), None).unwrap_err().to_string().contains("neither"));
    }

    #[test]
    fn pvm_needs_a_kernel_built_for_it() {
        for module in ["kvm_pvm", "pvm"] {
            let root = host(&[module, "kvm_intel"]);
            let root = root.path();
            let refused =
                |kernel: Option<&Path>| check_kvm_under(root, kernel).unwrap_err().to_string().contains("PVM");
            assert!(refused(None));
            assert!(refused(Some(&root.join("missing"))));
            assert!(refused(Some(&root.join("dev/kvm"))));
            assert!(refused(Some(&kernel_with(root, "# CONFIG_PVM_GUEST is not set\n"))));
            check_kvm_under(root, Some(&kernel_with(root, "CONFIG_X86=y\nCONFIG_PVM_GUEST=y\n"))).unwrap();
        }
    }

    #[test]
    fn only_auto_settles_for_emulation() {
        let absent = || bail!("no device");
        assert_eq!(engine(HypervisorChoice::Auto, || Ok(())).unwrap(), (Engine::Firecracker, None));
        assert_eq!(engine(HypervisorChoice::Qemu, || Ok(())).unwrap(), (Engine::Qemu, None));
        assert_eq!(engine(HypervisorChoice::Emulated, || unreachable!()).unwrap(), (Engine::Emulated, None));
        let (fallback, notice) = engine(HypervisorChoice::Auto, absent).unwrap();
        assert_eq!(fallback, Engine::Emulated);
        assert!(notice.unwrap().ends_with("no device"));
        for wanted in [HypervisorChoice::Firecracker, HypervisorChoice::Qemu] {
            assert!(engine(wanted, absent).unwrap_err().to_string().contains("AENV_HYPERVISOR=emulated"));
        }
    }
}
