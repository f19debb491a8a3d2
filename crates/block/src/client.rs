//! The node's side of the control socket.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    num::NonZeroU64,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net::UnixListener,
    },
    path::PathBuf,
    process::Stdio,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use aenv_api::template::RegistryCredentials;
use aenv_store::{CacheStatus, Location};
use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    process::{Pid, PidfdFlags, pidfd_open},
};
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    process::Command,
};
use uuid::Uuid;

use crate::{
    Counters, Error, ErrorKind, ExportId, Kind, Paths, Storage,
    liveness::Liveness,
    mount_guard::MountGuard,
    protocol::{Device, Request, Response, VERSION, WITH_COUNTERS, WITH_KINDS, WITH_WINDOWS},
    ublk,
};

const REPLY_TIMEOUT: Duration = Duration::from_secs(120);
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const IDLE_CONNECTIONS: usize = 8;

type Connection = BufReader<UnixStream>;

/// Each of its errors can be downcast to an [`Error`].
pub struct Client {
    paths: Paths,
    /// The socket is named through this descriptor, since its real path may be too long for an address.
    directory: File,
    keeper: tokio::sync::Mutex<Command>,
    idle: Mutex<Vec<Connection>>,
    /// That of the running block server, which may be of an earlier release.
    version: AtomicU32,
    liveness: Liveness,
    guards: Mutex<Guards>,
}

#[derive(Default)]
struct Guards {
    /// Whether a guard has been taken, or tried for, since the keeper started.
    is_current: bool,
    live: Option<MountGuard>,
    /// Those of mounts whose block servers have died. They are kept until no guest is left on them.
    dead: Vec<MountGuard>,
}

impl Client {
    /// Joins the running block server. Whenever there is none, it runs `keeper`, which calls [`crate::run_keeper`].
    pub async fn start(paths: Paths, keeper: Command) -> Result<Self> {
        fs_err::create_dir_all(&paths.run).map_err(Error::of)?;
        let client = Self {
            directory: fs_err::File::open(&paths.run).map_err(Error::of)?.into_file(),
            paths,
            keeper: keeper.into(),
            idle: Mutex::default(),
            version: AtomicU32::new(0),
            liveness: Liveness::default(),
            guards: Mutex::default(),
        };
        let version: u32 = client.call(&Request::Version).await?;
        let newer = "the running block server is newer than this aenv; run the newer `aenv stop` first";
        ensure!(version <= VERSION, Error::new(ErrorKind::Other, newer));
        client.version.store(version, Relaxed);
        // An earlier server may have died while it had read-ahead off.
        drop(client.without_read_ahead());
        Ok(client)
    }

    /// Says within two seconds whether the block server answers.
    pub async fn check(&self) -> Result<()> {
        let answer = tokio::time::timeout(CHECK_TIMEOUT, self.send(&Request::Version)).await;
        answer.map_err(|_| self.silent())?.map_err(|error| self.no_answer(error))??;
        Ok(())
    }

    /// Returns once the block server has answered nobody for ten seconds. It is for work that waits on exports' files.
    pub async fn until_unavailable(&self) -> anyhow::Error {
        self.liveness.until_silent(|| self.send(&Request::Version)).await;
        self.silent().into()
    }

    /// Files that are opened while the result lives are never read ahead, so the pages of theirs that get mapped are
    /// exactly those that were touched. It has no effect where `/sys` cannot be written. It affects every export,
    /// so prefer [`open_without_read_ahead`](Self::open_without_read_ahead).
    pub fn without_read_ahead(&self) -> impl Send + use<> {
        struct Setting(PathBuf);
        impl Drop for Setting {
            fn drop(&mut self) {
                let _ = std::fs::write(&self.0, "128");
            }
        }
        let device = rustix::fs::stat(self.paths.mount()).map_or(0, |mount| mount.st_dev);
        let setting = Setting(format!("/sys/class/bdi/0:{}/read_ahead_kb", rustix::fs::minor(device)).into());
        let _ = std::fs::write(&setting.0, "0");
        setting
    }

    /// The file that shows an export.
    pub fn path(&self, export: ExportId) -> PathBuf {
        self.paths.mount().join(export.to_string())
    }

    /// Serves `layers`, bottom first, until `owner` is released. Without layers, the file is blank until attached.
    pub async fn open(&self, owner: &str, kind: Kind, size: u64, layers: Option<Vec<Uuid>>) -> Result<ExportId> {
        self.call(&Request::Open { owner: owner.to_owned(), kind, size, layers }).await
    }

    /// Opens memory that is not shared, and of which the kernel caches only the pages that are touched. A block server
    /// of an earlier release opens plain memory instead.
    pub async fn open_without_read_ahead(&self, owner: &str, size: u64, layers: Vec<Uuid>) -> Result<ExportId> {
        if self.version.load(Relaxed) < WITH_KINDS {
            return self.open(owner, Kind::Memory, size, Some(layers)).await;
        }
        self.call(&Request::OpenWithoutReadAhead { owner: owner.to_owned(), size, layers }).await
    }

    /// Opens a guest's root disk, and returns the path to use: a ublk device, or else the export's file. Its writes
    /// may stay in the host's page cache until [`seal`](Self::seal), so never use both.
    pub async fn open_device(&self, owner: &str, size: u64, layers: Option<Vec<Uuid>>) -> Result<(ExportId, PathBuf)> {
        let (export, device): (_, Option<PathBuf>) =
            self.call(&Request::OpenDevice { owner: owner.to_owned(), size, layers }).await?;
        Ok((export, device.unwrap_or_else(|| self.path(export))))
    }

    /// Whether [`open_windows`](Self::open_windows) works. The block server of an earlier release lacks it.
    pub fn has_windows(&self) -> bool {
        self.version.load(Relaxed) >= WITH_WINDOWS
    }

    /// Opens a writable disk of each size and layers, and shows them in the file of `frame`, one every `stride` bytes.
    /// The frame must be a blank [`Kind::ReadOnlyDisk`], and gets its disks only once.
    pub async fn open_windows(
        &self,
        owner: &str,
        frame: ExportId,
        stride: NonZeroU64,
        disks: Vec<(u64, Vec<Uuid>)>,
    ) -> Result<Vec<ExportId>> {
        self.call(&Request::OpenWindows { owner: owner.to_owned(), frame, stride, disks }).await
    }

    /// Gives blank exports their layers, or replaces a disk's layers with others of the same contents.
    pub async fn attach(&self, exports: Vec<(ExportId, Vec<Uuid>)>) -> Result<()> {
        let devices = self.devices(exports.iter().map(|(export, _)| *export).collect()).await?;
        self.call::<()>(&Request::Attach { exports }).await?;
        for Device { path, .. } in devices.into_iter().filter(|device| device.blank) {
            blocking(move || ublk::page_cache::invalidate(&path)).await?;
        }
        Ok(())
    }

    /// Turns what was written to an export into the layer `blob`, unsynced. Returns false if nothing was.
    pub async fn seal(&self, export: ExportId, blob: Uuid) -> Result<bool> {
        // A seal cannot be given up on once it is sent.
        if self.liveness.is_in_doubt() {
            self.owners().await?;
        }
        for Device { path, .. } in self.devices(vec![export]).await? {
            blocking(move || ublk::page_cache::flush(&path)).await?;
        }
        self.call(&Request::Seal { export, blob }).await
    }

    pub async fn release(&self, owner: &str) -> Result<()> {
        self.call::<()>(&Request::Release { owner: owner.to_owned() }).await?;
        self.close_dead_mounts().await
    }

    /// Lets `owner`'s requests fail, now and later: those that were withheld, and writes that wait for room on the host's
    /// disk. Kill its hypervisor first, which cannot end until then.
    pub async fn abandon(&self, owner: &str) -> Result<()> {
        self.call::<()>(&Request::Abandon { owner: owner.to_owned() }).await?;
        self.close_dead_mounts().await
    }

    /// Like [`release`](Self::release), for one export.
    pub async fn close(&self, owner: &str, export: ExportId) -> Result<()> {
        self.call(&Request::Close { owner: owner.to_owned(), export }).await
    }

    pub async fn owners(&self) -> Result<BTreeSet<String>> {
        self.call(&Request::Owners).await
    }

    /// The owners whose disks or memory have failed for good. A failed request to a device, or to a file that any user
    /// but root has opened, gets no answer until its owner is [abandoned](Self::abandon) or released.
    pub async fn failed_disks(&self) -> Result<BTreeSet<String>> {
        let failed = self.call(&Request::FailedDisks).await?;
        self.close_dead_mounts().await?;
        Ok(failed)
    }

    /// Why a request to one of `owner`'s exports failed for good, if one did.
    pub async fn failure(&self, owner: &str) -> Result<Option<String>> {
        self.call(&Request::Failure { owner: owner.to_owned() }).await
    }

    /// Like [`failure`](Self::failure), with the kind.
    pub async fn fault(&self, owner: &str) -> Result<Option<Error>> {
        if self.version.load(Relaxed) < WITH_KINDS {
            return Ok(self.failure(owner).await?.map(|message| Error::new(ErrorKind::Other, message)));
        }
        self.call(&Request::Fault { owner: owner.to_owned() }).await
    }

    /// Takes effect, also for open exports, or says why it cannot. A change to anything but the transport replaces the
    /// worker, which delays all requests for a moment. Open disks keep their transport.
    pub async fn configure(&self, storage: Storage) -> Result<()> {
        self.call::<()>(&Request::Configure(storage)).await?;
        // A keeper starts its workers from the binary that is installed now.
        self.version.store(self.call(&Request::Version).await?, Relaxed);
        Ok(())
    }

    /// Says where to open blobs whose local files are missing, until the block server stops.
    pub async fn locate(&self, blobs: Vec<(Uuid, Location, Option<RegistryCredentials>)>) -> Result<()> {
        self.call(&Request::Locate(blobs)).await
    }

    /// Undoes [`locate`](Self::locate). Open exports are unaffected.
    pub async fn forget(&self, blobs: Vec<Uuid>) -> Result<()> {
        self.call(&Request::Forget(blobs)).await
    }

    /// Copies a local blob to the store, however long that takes.
    pub async fn upload(&self, blob: Uuid) -> Result<Location> {
        self.call(&Request::Upload(blob)).await
    }

    /// The bytes of a small blob, local or remote.
    pub async fn read(&self, blob: Uuid) -> Result<Vec<u8>> {
        Ok(BASE64_STANDARD.decode(self.call::<String>(&Request::Read(blob)).await?).map_err(Error::of)?)
    }

    /// Starts bringing whole blobs into the cache, and returns at once.
    pub async fn fetch(&self, blobs: Vec<Uuid>) -> Result<()> {
        self.call(&Request::Fetch(blobs)).await
    }

    /// Writes and syncs the local layer `into`, which equals `layers` stacked, at low priority.
    pub async fn merge(&self, layers: Vec<Uuid>, size: u64, into: Uuid) -> Result<()> {
        self.call(&Request::Merge { layers, size, into }).await
    }

    /// Writes the first `size` bytes that `layers` show to the sparse file `out`.
    pub async fn flatten(&self, layers: Vec<Uuid>, size: u64, out: PathBuf) -> Result<()> {
        self.call(&Request::Flatten { layers, size, out: std::path::absolute(out).map_err(Error::of)? }).await
    }

    pub async fn cache_status(&self) -> Result<CacheStatus> {
        self.call(&Request::CacheStatus).await
    }

    /// What the running worker has been asked so far. A block server of an earlier release does not count.
    pub async fn counters(&self) -> Result<Option<Counters>> {
        if self.version.load(Relaxed) < WITH_COUNTERS {
            return Ok(None);
        }
        self.call(&Request::Counters).await
    }

    /// Closes all exports, ends the block server and waits until it is gone.
    pub async fn stop(&self) -> Result<()> {
        let mut connection = self.connect().await.map_err(|error| self.no_answer(error))?;
        let keeper = pidfd_open(self.keeper_id().map_err(Error::of)?, PidfdFlags::empty());
        *self.guards.lock() = Guards { is_current: true, ..Guards::default() };
        // The worker may be gone before it has replied.
        let _ = exchange(&mut connection, &Request::Stop).await;
        let Ok(keeper) = keeper else { return Ok(()) };
        let wait = move || {
            let timeout = Timespec::try_from(REPLY_TIMEOUT)?;
            let ended = retry_on_intr(|| poll(&mut [PollFd::new(&keeper, PollFlags::IN)], Some(&timeout)))?;
            ensure!(ended > 0, Error::new(ErrorKind::Unavailable, "the block server does not stop"));
            Ok(())
        };
        blocking(wait).await
    }

    fn keeper_id(&self) -> Result<Pid> {
        let id = fs_err::read_to_string(self.paths.run.join("keeper"))?;
        id.parse().ok().and_then(Pid::from_raw).context("the keeper's ID is lost")
    }

    /// Call it only once a worker has answered, since the keeper has mounted the filesystem by then.
    fn guard_mount(&self) {
        let mut guards = self.guards.lock();
        if std::mem::replace(&mut guards.is_current, true) {
            return;
        }
        match self.keeper_id().and_then(|keeper| Ok(MountGuard::take_from(keeper)?)) {
            Ok(guard) => guards.live = Some(guard),
            Err(error) => tracing::warn!("if the block server is killed, guests will see I/O errors: {error:#}"),
        }
    }

    async fn close_dead_mounts(&self) -> Result<()> {
        let dead = self.guards.lock().dead.len();
        if dead > 0 && !self.call::<bool>(&Request::IsDeadMountInUse).await? {
            let mut guards = self.guards.lock();
            // The answer says nothing of a mount that has died since.
            if guards.dead.len() == dead {
                guards.dead.clear();
            }
        }
        Ok(())
    }

    async fn devices(&self, exports: Vec<ExportId>) -> Result<Vec<Device>> {
        if ublk::is_loaded() { self.call(&Request::Devices(exports)).await } else { Ok(Vec::new()) }
    }

    async fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let response = tokio::select! {
            biased;
            response = self.send(request) => response.map_err(|error| self.no_answer(error))?,
            // The box keeps callers' futures small.
            error = Box::pin(self.until_unavailable()), if gives_up_on_silence(request) => return Err(error),
        };
        Ok(serde_json::from_value(response?).map_err(Error::of)?)
    }

    async fn send(&self, request: &Request) -> io::Result<Response> {
        let attempt = async |connection: Option<Connection>| {
            let mut connection = match connection {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let response = exchange(&mut connection, request).await?;
            self.liveness.note_answer();
            self.guard_mount();
            let mut idle = self.idle.lock();
            if idle.len() < IDLE_CONNECTIONS {
                idle.push(connection);
            }
            io::Result::Ok(response)
        };
        let idle = self.idle.lock().pop();
        let mut response = attempt(idle).await;
        // The worker died, before or during the request. The next one accepts the new connection.
        for _ in 0..2 {
            if response.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::TimedOut) {
                response = attempt(None).await;
            }
        }
        response
    }

    fn silent(&self) -> Error {
        Error::new(ErrorKind::Unavailable, "the block server does not answer, as it is stopped or stuck")
    }

    fn no_answer(&self, cause: impl std::fmt::Display) -> Error {
        let log = std::fs::read_to_string(self.paths.log()).unwrap_or_default();
        let last = log.lines().last().unwrap_or("nothing");
        Error::new(ErrorKind::Unavailable, format!("the block server does not answer ({cause}); it last said: {last}"))
    }

    async fn connect(&self) -> io::Result<Connection> {
        let socket = format!("/proc/self/fd/{}/control", self.directory.as_raw_fd());
        let mut keeper = self.keeper.lock().await;
        match UnixStream::connect(&socket).await {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {}
            result => return result.map(BufReader::new),
        }
        {
            let mut guards = self.guards.lock();
            let guard = guards.live.take();
            guards.dead.extend(guard);
            guards.is_current = false;
        }
        self.version.store(VERSION, Relaxed);
        // Listening before the keeper starts leaves nothing to poll for.
        let _ = std::fs::remove_file(&socket);
        let listener = OwnedFd::from(UnixListener::bind(&socket)?);
        let log = File::options().create(true).append(true).open(self.paths.log())?;
        let child = keeper.stdin(listener).stdout(Stdio::null()).stderr(log).current_dir("/").process_group(0).spawn();
        keeper.stdin(Stdio::null());
        fs_err::write(self.paths.run.join("keeper"), child?.id().unwrap_or_default().to_string())?;
        UnixStream::connect(&socket).await.map(BufReader::new)
    }
}

/// Whether a request fails once the block server has stopped answering anyone.
fn gives_up_on_silence(request: &Request) -> bool {
    match request {
        // These would leave a layer or a file behind if they went on later.
        Request::Seal { .. } | Request::Merge { .. } | Request::Flatten { .. } => false,
        // No client waits for these, and a worker that is taking over many exports may be silent for a while.
        Request::Version | Request::Configure(_) | Request::Upload(_) => false,
        _ => true,
    }
}

async fn blocking(work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(Error::of)?.map_err(Error::of)?)
}

async fn exchange(connection: &mut Connection, request: &Request) -> io::Result<Response> {
    let mut line = serde_json::to_string(request)? + "\n";
    connection.write_all(line.as_bytes()).await?;
    line.clear();
    // A seal that was given up on could still happen, and its layer would be missing from later snapshots.
    let patience =
        if request.is_transfer() || matches!(request, Request::Seal { .. }) { Duration::MAX } else { REPLY_TIMEOUT };
    tokio::time::timeout(patience, connection.read_line(&mut line)).await??;
    Ok(serde_json::from_str(&line)?)
}
