//! A hypervisor's process, held by a descriptor so that its ID can never come to mean another.

use std::{
    collections::HashMap,
    fmt,
    io::{self, BufRead},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid};
use tokio::io::unix::AsyncFd;

use crate::PAGE_SIZE;

pub(crate) fn register(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, as the same descriptor, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

/// What a process takes of the host. Sizes are in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    /// Of all its threads, since it started.
    pub cpu: Duration,
    /// Memory that is its alone, and that the host cannot evict.
    pub private: u64,
    /// Mapped pages of files, which others may share and the host can evict.
    pub shared: u64,
}

impl Usage {
    /// Takes a few microseconds, whatever the process's size. All is zero once it has ended.
    pub fn of(process: Pid) -> Self {
        let id = process.as_raw_nonzero().get();
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes one value of the type that its pointer is to.
        unsafe {
            if libc::clock_getcpuclockid(id, &mut clock) == 0 {
                libc::clock_gettime(clock, &mut time);
            }
        }
        let pages = std::fs::read_to_string(format!("/proc/{id}/statm")).unwrap_or_default();
        let bytes = |index| pages.split(' ').nth(index).and_then(|count| count.parse().ok()).unwrap_or(0) * PAGE_SIZE;
        let cpu = Duration::new(time.tv_sec as u64, time.tv_nsec as u32);
        Self { cpu, private: u64::saturating_sub(bytes(1), bytes(2)), shared: bytes(2) }
    }

    /// By how much [`Self::of`] overstates a process's private memory now. This walks its page tables.
    ///
    /// From Linux 6.2 to 6.15 those figures leave out what each CPU has yet to report, which on a host with a hundred
    /// CPUs can be more than an idle guest has in all.
    pub fn overcount(process: Pid) -> u64 {
        // Memory that is freed during the walk must not count as an error.
        let before = Self::of(process).private;
        let Some(exact) = rollup(process, "Anonymous:") else { return 0 };
        before.min(Self::of(process).private).saturating_sub(exact)
    }

    /// How many more mappings the kernel lets a process have. This reads them all.
    pub fn spare_mappings(process: Pid) -> Option<u64> {
        let limit: u64 = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()?;
        let mappings = std::fs::File::open(format!("/proc/{}/maps", process.as_raw_nonzero())).ok()?;
        Some(limit.saturating_sub(io::BufReader::new(mappings).split(b'\n').map_while(Result::ok).count() as u64))
    }

    /// A process's private memory, and its part of each page that it shares. This walks its page tables.
    pub fn proportional(process: Pid) -> u64 {
        rollup(process, "Pss:").unwrap_or(0)
    }
}

/// One of the totals over all of a process's mappings, in bytes.
fn rollup(process: Pid, name: &str) -> Option<u64> {
    let totals = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", process.as_raw_nonzero())).ok()?;
    Some(counter(&totals, name)? << 10)
}

/// The number after `name` in one of the kernel's tables.
pub fn counter(table: &str, name: &str) -> Option<u64> {
    table.split_whitespace().skip_while(|word| *word != name).nth(1)?.parse().ok()
}

/// How a process ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Status {
    Code(i32),
    Signal(i32),
    /// Only the server that started the process can learn its status.
    Unknown,
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(formatter, "exited with status {code}"),
            Self::Signal(signal) => write!(formatter, "was killed by signal {signal}"),
            Self::Unknown => formatter.write_str("ended"),
        }
    }
}

/// Dropping it kills a process that this server started.
pub struct Process {
    id: Pid,
    handle: AsyncFd<OwnedFd>,
    /// With its description.
    status: OnceLock<(Status, String)>,
    is_child: bool,
}

impl Process {
    pub(crate) fn open(id: Pid, is_child: bool) -> io::Result<Self> {
        let handle = register(pidfd_open(id, PidfdFlags::empty())?)?;
        Ok(Self { id, handle, status: OnceLock::new(), is_child })
    }

    /// Finds the processes whose root is a directory in `parent`. Nothing has to be recorded for this, so a server that
    /// dies while launching one cannot lose it.
    pub fn find_rooted_in(parent: &Path) -> io::Result<HashMap<PathBuf, Self>> {
        let identity = |path: &Path| std::fs::metadata(path).map(|metadata| (metadata.dev(), metadata.ino()));
        let mut roots = HashMap::new();
        for entry in fs_err::read_dir(parent)? {
            let path = entry?.path();
            roots.insert(identity(&path)?, path);
        }
        let mut found = HashMap::new();
        for entry in fs_err::read_dir("/proc")?.flatten() {
            let Some(id) = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?)) else {
                continue;
            };
            let root = || roots.get(&identity(&entry.path().join("root")).ok()?);
            if root().is_some()
                && let Ok(process) = Self::open(id, false)
            {
                // Asked again, as the ID may have passed to another process before it was opened.
                found.extend(root().map(|root| (root.clone(), process)));
            }
        }
        Ok(found)
    }

    pub fn id(&self) -> Pid {
        self.id
    }

    pub(crate) fn descriptor(&self) -> io::Result<OwnedFd> {
        self.handle.get_ref().try_clone()
    }

    /// The network namespace that it runs in.
    pub fn network(&self) -> io::Result<OwnedFd> {
        Ok(fs_err::File::open(format!("/proc/{}/ns/net", self.id.as_raw_nonzero()))?.into_file().into())
    }

    /// Makes the OOM killer end the largest guest, where it might have ended the server or the block server.
    pub(crate) fn offer_to_oom_killer(&self) {
        // Raising a score needs no privilege, so this fails only if the process has ended.
        let _ = std::fs::write(format!("/proc/{}/oom_score_adj", self.id.as_raw_nonzero()), "1000");
    }

    pub fn kill(&self) {
        // It fails only if the process has ended.
        let _ = pidfd_send_signal(&self.handle, Signal::KILL);
    }

    /// Waits for the end, and describes it.
    pub async fn ended(&self) -> &str {
        &self.wait().await.1
    }

    pub(crate) async fn status(&self) -> Status {
        self.wait().await.0
    }

    async fn wait(&self) -> &(Status, String) {
        let _ = self.handle.readable().await;
        self.status.get_or_init(|| {
            let waited = waitid(WaitId::PidFd(self.handle.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
            let status = match waited.ok().flatten().map(|waited| (waited.exit_status(), waited.terminating_signal())) {
                Some((Some(code), _)) => Status::Code(code),
                Some((_, Some(signal))) => Status::Signal(signal),
                _ => Status::Unknown,
            };
            (status, status.to_string())
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.status.get().is_some() || !self.is_child {
            return;
        }
        self.kill();
        if let Ok(handle) = self.handle.get_ref().try_clone() {
            let reap = move || waitid(WaitId::PidFd(handle.as_fd()), WaitIdOptions::EXITED).map(drop);
            let _ = std::thread::Builder::new().spawn(reap);
        }
    }
}
