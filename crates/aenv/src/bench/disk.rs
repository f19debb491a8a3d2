//! I/O through a served disk, against `qemu-storage-daemon`, and the page cache that several readers hold.

use std::{
    fs::File,
    os::unix::{
        fs::{FileExt, OpenOptionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use aenv_block::{Client, Paths, Storage, Transport};
use aenv_store::LocalBlobs;
use anyhow::{Context, Result, anyhow, ensure};
use rustix::{
    fs::{Advice, fadvise},
    mm::{MapFlags, ProtFlags, mmap, munmap},
};
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    qcow2::{self, Peer},
    report::{Report, Spread},
    sample::{LARGE, LAYERS, Options, Pattern, SMALL, Sample},
    testbed::isolate,
};
use crate::{
    host,
    process::{own_program, runtime, stop_on_signal},
};

const READERS: usize = 4;

/// Writes have one job, as the peer's FUSE export corrupts parallel ones.
const PATTERNS: [Pattern; 5] = [
    Pattern { name: "4 KiB random read", length: SMALL, count: 1000, jobs: 1, writes: false },
    Pattern { name: "4 KiB random read, 4 jobs", length: SMALL, count: 500, jobs: 4, writes: false },
    Pattern { name: "1 MiB sequential read", length: LARGE, count: 32, jobs: 1, writes: false },
    Pattern { name: "4 KiB random write", length: SMALL, count: 1000, jobs: 1, writes: true },
    Pattern { name: "1 MiB sequential write", length: LARGE, count: 32, jobs: 1, writes: true },
];

struct Server<'a> {
    sample: &'a Sample,
    runtime: Runtime,
    client: Client,
    blobs: LocalBlobs,
    layers: Vec<Uuid>,
    interrupted: CancellationToken,
}

/// A disk that bypasses the page cache, and what it should hold.
struct Side {
    name: &'static str,
    file: File,
    expected: Vec<u8>,
}

pub fn disk(options: &Options) -> Result<Report> {
    host::require_root("this benchmark")?;
    isolate().context("cannot make namespaces for the benchmark")?;
    let sample = Sample::new(options)?;
    let paths = Paths { run: sample.path("run"), local: sample.path("local") };
    let (blobs, layers) = (LocalBlobs::open(&paths.local)?, Vec::from_iter((0..LAYERS).map(|_| Uuid::new_v4())));
    for (layer, &id) in layers.iter().enumerate() {
        blobs.create(id, |file| sample.write_layer(layer, id, file))?;
    }
    let runtime = runtime()?;
    let interrupted = runtime.block_on(async { stop_on_signal() })?;
    let mut keeper = std::process::Command::new(own_program());
    keeper.arg0("aenv").arg("block-server").args([&paths.run, &paths.local]);
    let client = runtime.block_on(Client::start(paths, keeper.into()))?;
    let server = Server { sample: &sample, runtime, client, blobs, layers, interrupted };
    let report = server.measure();
    server.runtime.block_on(server.client.stop())?;
    report
}

impl Server<'_> {
    fn measure(&self) -> Result<Report> {
        let (sample, peer) = (self.sample, Peer::start(self.sample)?);
        let mut transports = vec![("FUSE", Transport::Fuse)];
        let mut setting = format!("{}, direct I/O, qemu-storage-daemon {}", sample.describe(), peer.version);
        match self.choose(Transport::Ublk) {
            Ok(()) => transports.push(("ublk", Transport::Ublk)),
            Err(_) => setting += ", no ublk",
        }
        let mut report = Report::new("disk", setting);
        let mut sides = vec![Side::open("qcow2", &peer.path, sample)?];
        for &(name, transport) in &transports {
            sides.push(Side::open(name, &self.open(transport, &self.layers)?, sample)?);
        }
        for pattern in &PATTERNS {
            let times = sample.in_turns(&mut sides, |side, round| {
                ensure!(!self.interrupted.is_cancelled(), "interrupted");
                side.run(sample, pattern, round)
            })?;
            for (side, time) in sides.iter().zip(&times).skip(1) {
                let measure = format!("{}, {}", pattern.name, side.name);
                report.compare(&measure, "µs", *time, ("qcow2 over FUSE", times[0]), 1.0);
            }
            if pattern.writes {
                sides.iter().try_for_each(|side| side.verify(sample))?;
            }
        }
        drop(sides);
        drop(peer);
        self.measure_unserved(&mut report)?;
        for (name, transport) in transports {
            let [busy, idle] = self.cached_copies(transport)?;
            let one = ("one copy", Spread::of([1.0]));
            let measure = format!("page cache of a block that {READERS} disks read, {name}");
            report.compare(&format!("{measure}, as the last read ends"), "copies", Spread::of([busy]), one, 1.05);
            report.compare(&format!("{measure}, a second later"), "copies", Spread::of([idle]), one, 1.05);
        }
        Ok(report)
    }

    /// QEMU's users open qcow2 in the hypervisor's own process, which costs no round trip to another.
    fn measure_unserved(&self, report: &mut Report) -> Result<()> {
        if host::find_program("qemu-img").is_none() {
            report.not_run("qcow2 in the process", "qemu-img is not installed");
            return Ok(());
        }
        for pattern in &PATTERNS {
            let times = self.sample.in_turns(&mut [pattern], |pattern, _| {
                ensure!(!self.interrupted.is_cancelled(), "interrupted");
                qcow2::time_in_process(self.sample, pattern)
            })?;
            report.figure(format!("{}, qcow2 in the process", pattern.name), times[0].p50, "µs");
        }
        Ok(())
    }

    fn choose(&self, transport: Transport) -> Result<()> {
        let (store, cache) = (self.sample.path("store").display().to_string(), self.sample.path("cache"));
        let storage = Storage { store, cache, cache_size: 1 << 30, environment: Default::default(), transport };
        self.runtime.block_on(self.client.configure(storage))
    }

    fn open(&self, transport: Transport, layers: &[Uuid]) -> Result<PathBuf> {
        self.choose(transport)?;
        Ok(self.runtime.block_on(self.client.open_device("bench", self.sample.size(), Some(layers.to_vec())))?.1)
    }

    /// The pages cached for the base layer and for disks that have each read all of it as a hypervisor does, per page
    /// of the layer: at once, and a second later.
    fn cached_copies(&self, transport: Transport) -> Result<[f64; 2]> {
        let layer = fs_err::File::open(self.blobs.path(self.layers[0]))?.into_file();
        fadvise(&layer, 0, None, Advice::DontNeed)?;
        let open = |_| Ok(fs_err::File::open(self.open(transport, &self.layers[..1])?)?.into_file());
        let disks = (0..READERS).map(open).collect::<Result<Vec<_>>>()?;
        let mut buffer = vec![0; 128 << 10];
        for offset in (0..self.sample.size()).step_by(buffer.len()) {
            disks.iter().try_for_each(|disk| disk.read_exact_at(&mut buffer, offset))?;
        }
        let copies = || {
            let pages = disks.iter().chain([&layer]).map(|file| cached_pages(file, self.sample.flat.len()));
            anyhow::Ok(pages.sum::<Result<usize>>()? as f64 / (self.sample.flat.len() / SMALL) as f64)
        };
        let busy = copies()?;
        std::thread::sleep(Duration::from_secs(1));
        Ok([busy, copies()?])
    }
}

impl Side {
    fn open(name: &'static str, path: &Path, sample: &Sample) -> Result<Self> {
        let file = File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(path)?;
        let side = Self { name, file, expected: sample.flat.clone() };
        side.verify(sample).map(|()| side)
    }

    /// Returns the time that the disk takes for one operation, with that of parallel jobs shared among them.
    fn run(&mut self, sample: &Sample, pattern: &Pattern, round: usize) -> Result<Duration> {
        let ranges = sample.ranges(pattern.length, pattern.count * pattern.jobs, round);
        let total = match pattern.writes {
            true => self.write(&ranges, round as u8)?,
            false => std::thread::scope(|scope| {
                let jobs = Vec::from_iter(ranges.chunks(pattern.count).map(|ranges| scope.spawn(|| self.read(ranges))));
                let times = jobs.into_iter().map(|job| job.join().map_err(|_| anyhow!("a reader panicked"))?);
                anyhow::Ok(times.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or_default())
            })?,
        };
        Ok(total / u32::try_from(ranges.len())?)
    }

    /// Returns the time spent reading, which leaves out checking the bytes.
    fn read(&self, ranges: &[std::ops::Range<usize>]) -> Result<Duration> {
        let (mut storage, mut total) = (vec![0; LARGE + SMALL], Duration::ZERO);
        for range in ranges {
            let (buffer, start) = (aligned(&mut storage, range.len()), Instant::now());
            self.file.read_exact_at(buffer, range.start as u64)?;
            total += start.elapsed();
            ensure!(*buffer == self.expected[range.clone()], "the {} disk gives wrong bytes at {range:?}", self.name);
        }
        Ok(total)
    }

    fn write(&mut self, ranges: &[std::ops::Range<usize>], byte: u8) -> Result<Duration> {
        let (mut storage, start) = (vec![byte; LARGE + SMALL], Instant::now());
        for range in ranges {
            self.file.write_all_at(aligned(&mut storage, range.len()), range.start as u64)?;
        }
        let total = start.elapsed();
        ranges.iter().for_each(|range| self.expected[range.clone()].fill(byte));
        Ok(total)
    }

    fn verify(&self, sample: &Sample) -> Result<()> {
        self.read(&sample.ranges(LARGE, sample.flat.len() / LARGE, 0)).map(drop)
    }
}

/// Direct I/O needs a buffer that starts on a page.
fn aligned(storage: &mut [u8], length: usize) -> &mut [u8] {
    let skip = storage.as_ptr().addr().wrapping_neg() % SMALL;
    &mut storage[skip..][..length]
}

/// How many pages of the first `length` bytes of `file` the host has cached.
fn cached_pages(file: &File, length: usize) -> Result<usize> {
    let mut resident = vec![0u8; length.div_ceil(SMALL)];
    // SAFETY: the mapping is new, is never touched and ends here, and `resident` has a byte for each of its pages.
    let status = unsafe {
        let mapping = mmap(std::ptr::null_mut(), length, ProtFlags::READ, MapFlags::PRIVATE, file, 0)?;
        let status = libc::mincore(mapping, length, resident.as_mut_ptr());
        munmap(mapping, length)?;
        status
    };
    ensure!(status == 0, std::io::Error::last_os_error());
    Ok(resident.iter().filter(|flags| *flags & 1 == 1).count())
}
