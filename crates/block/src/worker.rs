//! The process that answers FUSE and control requests.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::{UnixDatagram, UnixListener, UnixStream},
    },
    sync::{Arc, mpsc},
    thread,
};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use fuser::{Config, INodeNo, Notifier, Session, SessionACL};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};

use crate::{
    Error, ExportId, Paths, REPLACE_ME,
    blobs::Blobs,
    counters,
    exports::Exports,
    fuse::Files,
    protocol::{Device, Kind, Request, Response, VERSION},
    rewrite,
    storage::Effect,
    ublk::Devices,
};

/// Serves until told to stop. Standard input is the listening control socket, and standard output is `/dev/fuse`.
///
/// With `takeover`, an earlier worker has already used that connection.
pub fn run(paths: Paths, takeover: bool) -> Result<()> {
    // Lets this process allocate while the kernel waits for it to finish writes. It needs CAP_SYS_RESOURCE.
    let _ = rustix::process::configure_io_flusher_behavior(true);
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let device = io::stdout().as_fd().try_clone_to_owned()?;
    let blobs = Arc::new(Blobs::recover(&paths)?);
    let exports = Arc::new(Exports::recover(paths.clone(), blobs.clone())?);
    if !takeover {
        exports.disown()?;
    }
    let devices = Devices::recover(paths.clone(), &exports.all());

    let mut config = Config::default();
    // They share one descriptor, since the kernel would fail the requests of one that closed with its worker.
    let threads = thread::available_parallelism().map_or(2, |cores| cores.get().max(2)) * 2;
    config.n_threads = Some(threads);
    let files = Files::new(exports.clone(), threads);
    let session = match takeover {
        false => Session::from_fd(files, device, SessionACL::All, config)?,
        true => take_over(files, &device, config)?,
    };

    let (stop, stopped) = mpsc::channel();
    let control =
        Arc::new(Control { paths, exports, blobs, devices, notifier: session.notifier(), stop: stop.clone() });
    thread::spawn(move || stop.send(session.run().context("the FUSE connection failed")));
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let control = control.clone();
            let _ = thread::Builder::new().spawn(move || control.serve(&stream));
        }
    });
    stopped.recv()?
}

/// `fuser` insists on a handshake, which the kernel makes only once. So it gets a made-up one over a socket, and then
/// the real device takes that socket's descriptor.
fn take_over(files: Files, device: &OwnedFd, config: Config) -> Result<Session<Files>> {
    const INIT: u32 = 26;
    const NOTIFY_RESEND: u32 = 7;
    let bytes = |words: &[u32]| words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<u8>>();

    // A header of ten words (length, opcode, ID, …), then the protocol's version and the read-ahead size.
    let mut init = [0; 26];
    (init[0], init[1], init[2], init[10], init[11], init[12]) = (26 * 4, INIT, 2, 7, 40, 128 << 10);
    let (kernel, ours) = UnixDatagram::pair()?;
    kernel.send(&bytes(&init))?;
    let session = Session::from_fd(files, ours.into(), SessionACL::All, config)?;
    // SAFETY: both descriptors are open, and the session, which goes on owning its number, is not running yet.
    if unsafe { libc::dup3(device.as_raw_fd(), session.as_fd().as_raw_fd(), libc::O_CLOEXEC) } < 0 {
        return Err(io::Error::last_os_error().into());
    }
    rustix::io::write(device, &bytes(&[16, NOTIFY_RESEND, 0, 0]))
        .context("the kernel cannot resend the requests that the dead worker held; that needs Linux 6.9")?;
    Ok(session)
}

fn has_hung_up(client: &UnixStream) -> bool {
    let mut polled = [PollFd::new(client, PollFlags::empty())];
    poll(&mut polled, Some(&Timespec::default())).is_ok() && polled[0].revents().contains(PollFlags::HUP)
}

struct Control {
    paths: Paths,
    exports: Arc<Exports>,
    blobs: Arc<Blobs>,
    devices: Devices,
    notifier: Notifier,
    stop: mpsc::Sender<Result<()>>,
}

impl Control {
    fn serve(&self, mut stream: &UnixStream) -> io::Result<()> {
        for line in BufReader::new(stream).lines() {
            let request = serde_json::from_str::<Request>(&line?)
                .context("the block server is older than the node; run `aenv stop` and start the server again");
            if request.as_ref().is_ok_and(|request| !request.is_clean_up()) && has_hung_up(stream) {
                break;
            }
            let response: Response = request.and_then(|request| self.handle(request)).map_err(Error::of);
            stream.write_all(format!("{}\n", json!(response)).as_bytes())?;
        }
        Ok(())
    }

    fn handle(&self, request: Request) -> Result<Value> {
        match request {
            Request::Version => return Ok(json!(VERSION)),
            Request::Owners => return Ok(json!(self.exports.owners())),
            Request::Seal { export, blob } => return Ok(json!(self.exports.seal(export, blob)?)),
            Request::Open { owner, kind, size, layers } => {
                return Ok(json!(self.exports.open(&owner, kind, size, layers)?));
            }
            Request::OpenWithoutReadAhead { owner, size, layers } => {
                return Ok(json!(self.exports.open_without_read_ahead(&owner, size, layers)?));
            }
            Request::OpenDevice { owner, size, layers } => {
                let id = self.exports.open(&owner, Kind::Disk, size, layers)?;
                let device = self.devices.add(&self.exports.expect(id)?, self.blobs.configuration.transport());
                return Ok(json!((id, device.inspect_err(|_| drop(self.exports.release(&owner, Some(id))))?)));
            }
            Request::OpenWindows { owner, frame, stride, disks } => {
                return Ok(json!(self.exports.open_windows(&owner, frame, stride, disks)?));
            }
            Request::Devices(exports) => {
                let describe =
                    |id| Some(Device { path: self.devices.path(id)?, blank: self.exports.get(id)?.is_blank() });
                return Ok(json!(exports.into_iter().filter_map(describe).collect::<Vec<_>>()));
            }
            Request::FailedDisks => return Ok(json!(self.exports.doomed_owners())),
            Request::Failure { owner } => {
                return Ok(json!(self.exports.failure(&owner).map(|cause| cause.to_string())));
            }
            Request::Fault { owner } => return Ok(json!(self.exports.failure(&owner))),
            Request::IsDeadMountInUse => return Ok(json!(self.exports.is_dead_mount_in_use())),
            Request::Counters => return Ok(json!(counters::total())),
            Request::Upload(blob) => return Ok(json!(self.blobs.upload(blob)?)),
            Request::Read(blob) => return Ok(json!(BASE64_STANDARD.encode(self.blobs.read(blob)?))),
            Request::CacheStatus => return Ok(json!(self.blobs.configuration.cache()?.status())),
            Request::Configure(storage) => {
                self.devices.check(storage.transport)?;
                if self.blobs.configuration.set(storage, self.exports.have_remote_layers())? == Effect::InNextWorker {
                    // The client repeats its request, and the next worker answers it.
                    std::process::exit(REPLACE_ME);
                }
            }
            Request::Locate(blobs) => self.blobs.locate(blobs)?,
            Request::Forget(blobs) => self.exports.forget(&blobs)?,
            Request::Fetch(blobs) => self.blobs.fetch(&blobs)?,
            Request::Merge { layers, size, into } => rewrite::merge(&self.blobs, &layers, size, into)?,
            Request::Flatten { layers, size, out } => rewrite::flatten(&self.blobs, &layers, size, &out)?,
            Request::Attach { exports } => self.exports.attach(exports)?,
            Request::Release { owner } => self.release(&owner, None)?,
            Request::Abandon { owner } => self.exports.abandon(&owner)?,
            Request::Close { owner, export } => self.release(&owner, Some(export))?,
            Request::Stop => {
                let released = self.exports.owners().iter().try_for_each(|owner| self.release(owner, None));
                // These may hold credentials.
                let _ = (std::fs::remove_file(self.paths.storage()), std::fs::remove_dir_all(self.paths.locations()));
                let _ = self.stop.send(released);
            }
        }
        Ok(Value::Null)
    }

    fn release(&self, owner: &str, only: Option<ExportId>) -> Result<()> {
        for export in self.exports.release(owner, only)? {
            self.devices.remove(export.id);
            // Dropping the name would free the cached pages too, but under the lock that every lookup needs. This waits
            // for pages that are being read, so it is left out while a read, which may have stalled, holds the export.
            if export.kind == Kind::Memory && Arc::strong_count(&export) == 1 {
                let _ = self.notifier.inval_inode(INodeNo(export.id), 0, 0);
            }
            // Both fail if the kernel never looked the file up.
            let _ = self.notifier.inval_entry(INodeNo::ROOT, export.id.to_string().as_ref());
        }
        Ok(())
    }
}
