//! A block server in a temporary directory.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::{
        fd::{BorrowedFd, FromRawFd, OwnedFd},
        unix::fs::{FileExt, FileTypeExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use aenv_block::{Client, ExportId, Paths, Storage, Transport};
use aenv_overlaybd::LayerWriter;
use aenv_store::LocalBlobs;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use tempfile::TempDir;
use uuid::Uuid;

use crate::wait_until;

pub const SIZE: usize = 8 << 20;

pub struct Server {
    pub client: Client,
    pub blobs: LocalBlobs,
    pub transport: Transport,
    directory: TempDir,
    /// The directories in `/sys` of the devices that it has made. They stay empty once a number is reused.
    devices: Mutex<Vec<File>>,
}

fn paths(directory: &Path) -> Paths {
    Paths { run: directory.join("run"), local: directory.join("local") }
}

/// The test harness writes to standard output, which in a worker is `/dev/fuse`. So that goes by descriptor 3.
fn command(directory: &Path, role: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", r#"trap '' XFSZ; exec "$0" block_server --exact --ignored --nocapture 3>&1 >/dev/null"#]);
    command.arg(std::env::current_exe().unwrap()).env("BLOCK_ROLE", role).env("BLOCK_DIRECTORY", directory);
    command
}

pub fn play_role() {
    let (Ok(role), Some(directory)) = (std::env::var("BLOCK_ROLE"), std::env::var_os("BLOCK_DIRECTORY")) else {
        return;
    };
    let directory = Path::new(&directory);
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(tracing::Level::WARN).init();
    // SAFETY: `command` has opened descriptor 3 for this function alone.
    rustix::stdio::dup2_stdout(unsafe { OwnedFd::from_raw_fd(3) }).unwrap();
    let result = if role == "keeper" {
        aenv_block::run_keeper(&paths(directory), |takeover| {
            command(directory, if takeover { "next" } else { "first" })
        })
    } else {
        fs::write(directory.join("worker"), std::process::id().to_string()).unwrap();
        aenv_block::run_worker(paths(directory), role == "next")
    };
    std::process::exit(result.inspect_err(|error| eprintln!("{error:#}")).is_err().into());
}

impl Server {
    /// Returns nothing, and says why, if this host cannot run it.
    pub async fn start(transport: Transport) -> Option<Self> {
        if !rustix::process::geteuid().is_root() {
            eprintln!("skipped: needs root");
            return None;
        }
        if transport != Transport::Fuse && !Path::new("/dev/ublk-control").exists() {
            assert!(std::env::var_os("AENV_TEST_LAB").is_none(), "the lab has no ublk");
            eprintln!("skipped: this kernel has no ublk; `scripts/test lab` runs this test");
            return None;
        }
        let directory = tempfile::tempdir().unwrap();
        let client = Client::start(paths(directory.path()), command(directory.path(), "keeper").into()).await.unwrap();
        let blobs = LocalBlobs::open(&directory.path().join("local")).unwrap();
        let server = Self { client, blobs, transport, directory, devices: Mutex::default() };
        server.client.configure(server.storage()).await.unwrap();
        Some(server)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn storage(&self) -> Storage {
        let (store, cache) = (self.path("store").display().to_string(), self.path("cache"));
        Storage { store, cache, cache_size: 64 << 20, environment: BTreeMap::new(), transport: self.transport }
    }

    /// Makes a local layer that holds `bytes` at `offset`.
    pub fn layer(&self, offset: usize, bytes: &[u8]) -> Uuid {
        let id = Uuid::new_v4();
        let write = |file| {
            let mut writer = LayerWriter::create(file, id, SIZE as u64)?;
            writer.write(offset as u64, bytes)?;
            writer.finish()
        };
        self.blobs.create(id, write).unwrap();
        id
    }

    pub async fn disk(&self, owner: &str, layers: Option<Vec<Uuid>>) -> Disk {
        let (id, path) = self.client.open_device(owner, SIZE as u64, layers).await.unwrap();
        let is_device = fs::metadata(&path).unwrap().file_type().is_block_device();
        assert!(self.transport == Transport::Auto || is_device == (self.transport == Transport::Ublk), "{path:?}");
        let sys = is_device.then(|| File::open(Path::new("/sys/block").join(path.file_name().unwrap())).unwrap());
        self.devices.lock().unwrap().extend(sys);
        Disk { id, file: File::options().read(true).write(true).open(&path).unwrap(), path }
    }

    pub fn device_count(&self) -> usize {
        let exists = |directory: &&File| rustix::fs::statat(*directory, "size", rustix::fs::AtFlags::empty()).is_ok();
        self.devices.lock().unwrap().iter().filter(exists).count()
    }

    /// What `layers` show.
    pub async fn flattened(&self, layers: &[Uuid]) -> Vec<u8> {
        self.client.flatten(layers.to_vec(), SIZE as u64, self.path("flat")).await.unwrap();
        fs::read(self.path("flat")).unwrap()
    }

    fn pid(&self, name: &str) -> Option<Pid> {
        Pid::from_raw(fs::read_to_string(self.path(name)).ok()?.parse().ok()?)
    }

    /// The worker's resident anonymous memory.
    pub fn worker_kib(&self) -> u64 {
        let worker = self.pid("worker").unwrap().as_raw_nonzero();
        let sums = fs::read_to_string(format!("/proc/{worker}/smaps_rollup")).unwrap();
        sums.split_whitespace().skip_while(|word| *word != "Anonymous:").nth(1).unwrap().parse().unwrap()
    }

    /// Returns once the next worker answers.
    pub async fn kill_worker(&self) {
        let worker = self.pid("worker").unwrap();
        kill_process(worker, Signal::KILL).unwrap();
        wait_until("a new worker has started", || self.pid("worker").is_some_and(|pid| pid != worker));
        self.client.owners().await.unwrap();
    }

    /// Returns once none of its threads runs.
    pub fn stop_worker(&self) {
        let worker = self.pid("worker").unwrap();
        kill_process(worker, Signal::STOP).unwrap();
        let threads = || fs::read_dir(format!("/proc/{}/task", worker.as_raw_nonzero())).unwrap().flatten();
        let is_stopped = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
        };
        wait_until("the worker has stopped", || threads().all(is_stopped));
    }

    pub fn continue_worker(&self) {
        kill_process(self.pid("worker").unwrap(), Signal::CONT).unwrap();
    }

    pub fn limit_file_size(&self, bytes: u64) {
        self.limit_worker(Resource::Fsize, bytes);
    }

    /// Returns the limit that it replaces.
    pub fn limit_descriptors(&self, count: u64) -> u64 {
        self.limit_worker(Resource::Nofile, count).unwrap()
    }

    fn limit_worker(&self, resource: Resource, limit: u64) -> Option<u64> {
        prlimit(self.pid("worker"), resource, Rlimit { current: Some(limit), ..getrlimit(resource) }).unwrap().current
    }

    pub fn kill_keeper_and_worker(&self) {
        for pid in ["run/keeper", "worker"].map(|name| self.pid(name).unwrap()) {
            let process = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).unwrap();
            kill_process(pid, Signal::KILL).unwrap();
            wait_for_end(std::os::fd::AsFd::as_fd(&process));
        }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("run/log")).unwrap_or_default()
    }

    /// Stops the server, and checks that nothing of it is left.
    pub async fn stop(self) {
        self.client.stop().await.unwrap();
        assert_eq!(self.device_count(), 0);
        assert!(!fs::read_to_string("/proc/self/mounts").unwrap().contains(self.directory.path().to_str().unwrap()));
        assert!(rustix::process::test_kill_process(self.pid("worker").unwrap()).is_err());
        for name in ["run/exports", "run/locations", "local/writable"] {
            assert_eq!(fs::read_dir(self.path(name)).into_iter().flatten().count(), 0, "{name}");
        }
        assert!(!self.path("run/storage").exists());
    }
}

fn wait_for_end(process: BorrowedFd) {
    rustix::event::poll(&mut [rustix::event::PollFd::new(&process, rustix::event::PollFlags::IN)], None).unwrap();
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the block server's log:\n{}", self.log());
            let _ = tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(self.client.stop()));
        }
    }
}

/// A disk, opened as hypervisors do.
pub struct Disk {
    pub id: ExportId,
    pub path: PathBuf,
    pub file: File,
}

impl Disk {
    /// Checks both buffered and direct reads.
    #[track_caller]
    pub fn assert_holds(&self, expected: &[u8]) {
        let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(&self.path).unwrap();
        for (name, file) in [("buffered", &self.file), ("direct", &direct)] {
            let mut storage = vec![0; expected.len() + 4096];
            let skip = storage.as_ptr().addr().wrapping_neg() % 4096;
            let buffer = &mut storage[skip..][..expected.len()];
            file.read_exact_at(buffer, 0).unwrap();
            let difference = || buffer.iter().zip(expected).position(|(found, expected)| found != expected);
            assert!(buffer == expected, "a {name} read differs at {:?}", difference());
        }
    }
}
