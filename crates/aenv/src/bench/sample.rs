//! The disk that the storage benchmarks read: a full base under layers of scattered changes.

use std::{
    fs::File,
    io,
    ops::Range,
    path::PathBuf,
    time::{Duration, Instant},
};

use aenv_overlaybd::{LayerWriter, PAGE};
use anyhow::{Context, Result};
use clap::Args;
use tempfile::TempDir;
use uuid::Uuid;

use super::report::Spread;
use crate::process::own_program;

pub const LAYERS: usize = 8;
pub const SMALL: usize = PAGE as usize;
pub const LARGE: usize = 1 << 20;

#[derive(Args)]
pub struct Options {
    /// Where to keep the benchmark's files, which take about six times --size
    #[arg(long, default_value = "/var/tmp")]
    directory: PathBuf,
    /// The size of the disk in MiB
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(16..=4096))]
    size: u16,
    /// How many times to measure each thing
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    /// Fill each page half with noise and half with zeros, which is far quicker to decompress than real files
    #[arg(long)]
    synthetic: bool,
}

/// A kind of I/O on a disk.
pub struct Pattern {
    pub name: &'static str,
    pub length: usize,
    /// Operations of one job in one round.
    pub count: usize,
    pub jobs: usize,
    pub writes: bool,
}

pub struct Sample {
    pub directory: TempDir,
    /// Bottom first, what each layer writes and where.
    pub layers: Vec<Vec<(u64, Vec<u8>)>>,
    /// What the layers show together.
    pub flat: Vec<u8>,
    contents: &'static str,
    samples: u16,
}

impl Sample {
    /// By default the bytes are pieces of this program, so they compress as an image's programs do.
    pub fn new(options: &Options) -> Result<Self> {
        let directory =
            tempfile::Builder::new().prefix("aenv-bench-").tempdir_in(std::path::absolute(&options.directory)?);
        let directory = directory.context("cannot make the benchmark's directory; name another with --directory")?;
        let size = usize::from(options.size) << 20;
        let (mut random, mut flat) = (Random(1), vec![0; size]);
        let half_noise = |index| if index % SMALL < SMALL / 2 { random.below(256) as u8 } else { 0 };
        let (contents, source) = match options.synthetic {
            true => ("synthetic data", (0..4 * LARGE).map(half_noise).collect()),
            false => ("program code", fs_err::read(own_program())?),
        };
        let layers = (0..LAYERS).map(|layer| {
            let (mut writes, mut end) = (Vec::new(), 0);
            while end < size {
                // Runs of 4 to 256 KiB. Each upper layer changes about a sixteenth of the disk.
                let gap = if layer == 0 { 0 } else { random.below(1000) * SMALL };
                let start = size.min(end + gap);
                end = size.min(start + (1 + random.below(64)) * SMALL);
                let bytes = &source[random.below((source.len() - LARGE) / SMALL) * SMALL..][..end - start];
                flat[start..end].copy_from_slice(bytes);
                writes.extend((start < end).then(|| (start as u64, bytes.to_vec())));
            }
            writes
        });
        Ok(Self { directory, layers: layers.collect(), flat, contents, samples: options.samples })
    }

    pub fn size(&self) -> u64 {
        self.flat.len() as u64
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn describe(&self) -> String {
        format!("{LAYERS} layers, {} MiB of {}, warm", self.size() >> 20, self.contents)
    }

    /// Writes one of the layers, uncompressed, and syncs it so that no write-back runs beside a measurement.
    pub fn write_layer(&self, layer: usize, id: Uuid, file: File) -> io::Result<()> {
        let mut writer = LayerWriter::create(file, id, self.size())?;
        self.layers[layer].iter().try_for_each(|(offset, bytes)| writer.write(*offset, bytes))?;
        writer.finish()?.sync_data()
    }

    /// `count` ranges of `length` bytes: at random if they are small, else one after the other.
    pub fn ranges(&self, length: usize, count: usize, round: usize) -> Vec<Range<usize>> {
        let (slots, mut random) = (self.flat.len() / length, Random(round as u64));
        let slot = |index| if length == SMALL { random.below(slots) } else { (round * count + index) % slots };
        (0..count).map(slot).map(|slot| slot * length..(slot + 1) * length).collect()
    }

    /// Has `sides` take turns, so that whatever else the host does slows them alike. `measure(side, round)` returns
    /// the time of one operation, and the result is in microseconds. The first round only warms up.
    pub fn in_turns<T>(
        &self,
        sides: &mut [T],
        mut measure: impl FnMut(&mut T, usize) -> Result<Duration>,
    ) -> Result<Vec<Spread>> {
        let mut times = vec![Vec::new(); sides.len()];
        for round in 0..=usize::from(self.samples) {
            for (side, times) in sides.iter_mut().zip(&mut times) {
                times.push(measure(side, round)?.as_secs_f64() * 1e6);
            }
        }
        Ok(times.into_iter().map(|times| Spread::of(times.into_iter().skip(1))).collect())
    }
}

/// The mean time that `operation` takes on each of `ranges`.
pub fn mean_time(
    ranges: &[Range<usize>],
    mut operation: impl FnMut(Range<usize>) -> io::Result<()>,
) -> Result<Duration> {
    let start = Instant::now();
    ranges.iter().try_for_each(|range| operation(range.clone()))?;
    Ok(start.elapsed() / u32::try_from(ranges.len())?)
}

/// A linear congruential generator, of which the high bits are used.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }
}
