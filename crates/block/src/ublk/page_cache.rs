//! The host's page cache of a device, which hypervisors fill because they do not use `O_DIRECT`.
//!
//! The worker never opens its own devices. Killed while it waited for one, it could not end, and the kernel would not
//! let another take over. So clients flush and invalidate, and the keeper trims.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Write},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{Advice, CWD, FileType, Mode, fadvise, mknodat},
};

use crate::Paths;

/// How often the pages of a busy device are dropped.
const TRIM_INTERVAL: Duration = Duration::from_millis(100);
const DIRTY_BYTES: u64 = 32 << 20;
/// The guest reads ahead too, and so does the host in the layers' files.
const READ_AHEAD_KIB: u64 = 16;

pub fn device_path(number: u32) -> PathBuf {
    format!("/dev/ublkb{number}").into()
}

/// Bounds a new device's dirty pages and read-ahead. Where `/sys` is read-only, trimming alone keeps them down.
pub fn limit(number: u32) {
    for (setting, value) in [("read_ahead_kb", READ_AHEAD_KIB), ("max_bytes", DIRTY_BYTES), ("strict_limit", 1)] {
        let _ = std::fs::write(format!("/sys/block/ublkb{number}/bdi/{setting}"), value.to_string());
    }
}

/// Hands the worker all that has been written to a device.
pub fn flush(device: &Path) -> Result<()> {
    fs_err::File::open(device)?.sync_data().context("cannot write back the disk's changes")
}

/// Drops all of an idle device's pages. The kernel skips those in use, as by udev, so this checks.
pub fn invalidate(device: &Path) -> Result<()> {
    let (device, start) = (fs_err::File::open(device)?.into_file(), Instant::now());
    while cached_pages(&device)? > 0 {
        ensure!(start.elapsed() < Duration::from_secs(10), "another process keeps reading the disk's device");
        fadvise(&device, 0, None, Advice::DontNeed)?;
        thread::sleep(start.elapsed() / 8);
    }
    Ok(())
}

fn cached_pages(file: &File) -> io::Result<u64> {
    const CACHESTAT: libc::c_long = 451;
    let (everything, mut counts) = ([0u64; 2], [0u64; 5]);
    // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`, and outlive the call.
    match unsafe { libc::syscall(CACHESTAT, file.as_raw_fd(), everything.as_ptr(), counts.as_mut_ptr(), 0) } {
        0 => Ok(counts[0]),
        _ => Err(io::Error::last_os_error()),
    }
}

fn pipe_path(paths: &Paths) -> PathBuf {
    paths.run.join("busy-devices")
}

/// The pipe that takes the numbers of busy devices to the keeper. A keeper from before ublk has none.
pub fn trimmer(paths: &Paths) -> Option<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(pipe_path(paths)).ok()
}

/// Tells the keeper when a device is busy, so that idle ones cost nothing.
pub struct Activity {
    trimmer: Option<File>,
    number: u32,
    reported: Option<Instant>,
}

impl Activity {
    pub fn new(trimmer: Option<File>, number: u32) -> Self {
        Self { trimmer, number, reported: None }
    }

    pub fn report(&mut self) {
        if self.reported.is_none_or(|time| time.elapsed() >= TRIM_INTERVAL / 2) {
            self.reported = Some(Instant::now());
            let _ = self.trimmer.as_ref().map(|mut pipe| pipe.write(&self.number.to_ne_bytes()));
        }
    }
}

/// Drops busy devices' clean pages, which only repeat what the layers' files have cached, and starts writing back
/// their dirty ones.
pub fn start_trimming(paths: &Paths) -> Result<()> {
    let _ = std::fs::remove_file(pipe_path(paths));
    mknodat(CWD, pipe_path(paths), FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
    let pipe = trimmer(paths).context("cannot open the pipe for busy devices")?;
    thread::Builder::new().name("trim".into()).spawn(move || {
        let (mut previous, mut buffer) = (HashSet::new(), vec![0; 64 << 10]);
        loop {
            if previous.is_empty() {
                let _ = poll(&mut [PollFd::new(&pipe, PollFlags::IN)], None);
            }
            thread::sleep(TRIM_INTERVAL);
            let length = rustix::io::read(&pipe, &mut buffer).unwrap_or(0);
            let busy: HashSet<_> = buffer[..length].as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect();
            // A second time, for the requests that followed a device's last report.
            for device in busy.union(&previous).filter_map(|number| File::open(device_path(*number)).ok()) {
                let _ = fadvise(&device, 0, None, Advice::DontNeed);
            }
            previous = busy;
        }
    })?;
    Ok(())
}
