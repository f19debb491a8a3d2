//! The layer library on one thread, against a flat file with the same bytes.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    sync::Arc,
};

use aenv_overlaybd::{
    Disk, FileSource, Layer, Stack,
    zfile::{self, Codec},
};
use anyhow::{Result, ensure};
use uuid::Uuid;

use super::{
    report::Report,
    sample::{LARGE, LAYERS, Options, SMALL, Sample, mean_time},
};

type Read<'a> = &'a dyn Fn(&mut [u8], u64) -> io::Result<()>;
type Overwrite<'a> = &'a dyn Fn(&[u8], u64) -> io::Result<()>;

pub fn layers(options: &Options) -> Result<Report> {
    let sample = Sample::new(options)?;
    let mut report = Report::new("layers", sample.describe());
    let flat = flat_file(&sample, "flat", LARGE)?;
    let formats = [
        ("raw", None, 1.25, Some(1.3)),
        ("lz4", Some(Codec::Lz4), 2.5, Some(6.0)),
        ("zstd", Some(Codec::Zstd), 4.0, None),
    ];
    for (name, codec, random_target, sequential_target) in formats {
        let stack = Stack::new((0..LAYERS).map(|layer| open_layer(&sample, layer, codec)).collect::<Result<_>>()?)?;
        verify(&sample.flat, &|buffer, offset| stack.read_at(buffer, offset))?;
        let mut sides: [Read; 2] =
            [&|buffer, offset| stack.read_at(buffer, offset), &|buffer, offset| flat.read_exact_at(buffer, offset)];
        for (measure, length, count, target) in [
            ("4 KiB random read", SMALL, 10_000, Some(random_target)),
            ("1 MiB sequential read", LARGE, 32, sequential_target),
        ] {
            let mut buffer = vec![0; length];
            let times = sample.in_turns(&mut sides, |read, round| {
                mean_time(&sample.ranges(length, count, round), |range| read(&mut buffer, range.start as u64))
            })?;
            let measure = format!("{measure}, {name}");
            match target {
                Some(target) => report.compare(&measure, "µs", times[0], ("pread", times[1]), target),
                None => report.figure(measure, times[0].p50 / times[1].p50, "× pread"),
            }
        }
        let total = |bytes: fn(&Arc<Layer>) -> u64| stack.layers().iter().map(bytes).sum::<u64>() as f64;
        let stored = total(|layer| layer.info().file_size) / total(|layer| layer.data_bytes());
        report.figure(format!("stored size, {name}"), stored, "× the data");
    }
    overwrite(&sample, &mut report)?;
    Ok(report)
}

fn overwrite(sample: &Sample, report: &mut Report) -> Result<()> {
    let lower = (0..LAYERS).map(|layer| Ok(Arc::new(Layer::open_file(&sample.path(&format!("raw{layer}")))?)));
    let disk =
        Disk::create(lower.collect::<Result<_>>()?, sample.size(), &sample.path("data"), &sample.path("journal"))?;
    // A page at a time and out of order, which leaves the writable layer's index as large as it can be.
    let pages = sample.flat.len() / SMALL;
    for start in (0..pages).map(|page| page * 7919 % pages * SMALL) {
        disk.write_at(&sample.flat[start..][..SMALL], start as u64)?;
    }
    disk.sync()?;
    // Filled in pages too, since the kernel caches larger writes in larger units, which cost more to change.
    let flat = flat_file(sample, "overwritten", SMALL)?;
    let mut sides: [Overwrite; 2] =
        [&|bytes, offset| disk.write_at(bytes, offset), &|bytes, offset| flat.write_all_at(bytes, offset)];
    let mut expected = sample.flat.clone();
    let times = sample.in_turns(&mut sides, |write, round| {
        let (ranges, page) = (sample.ranges(SMALL, 10_000, round), [round as u8; SMALL]);
        ranges.iter().for_each(|range| expected[range.clone()].copy_from_slice(&page));
        mean_time(&ranges, |range| write(&page, range.start as u64))
    })?;
    verify(&expected, &|buffer, offset| disk.read_at(buffer, offset))?;
    report.compare("4 KiB random overwrite", "µs", times[0], ("pwrite", times[1]), 1.3);
    Ok(())
}

fn flat_file(sample: &Sample, name: &str, piece: usize) -> Result<File> {
    let mut file = fs_err::File::options().read(true).write(true).create_new(true).open(sample.path(name))?;
    sample.flat.chunks(piece).try_for_each(|piece| file.write_all(piece))?;
    file.sync_data()?;
    Ok(file.into_file())
}

/// A compressed layer is made from the raw one, which must have been made first.
fn open_layer(sample: &Sample, layer: usize, codec: Option<Codec>) -> Result<Arc<Layer>> {
    let raw = sample.path(&format!("raw{layer}"));
    let path = codec.map_or(raw.clone(), |codec| sample.path(&format!("{codec}{layer}")));
    let file = fs_err::File::create(&path)?.into_file();
    match codec {
        None => sample.write_layer(layer, Uuid::new_v4(), file)?,
        Some(codec) => {
            zfile::compress(&FileSource::open(&raw)?, &file, zfile::Options { codec, ..Default::default() })?;
            file.sync_data()?;
        }
    }
    Ok(Arc::new(Layer::open_file(&path)?))
}

fn verify(expected: &[u8], read: Read) -> Result<()> {
    let mut buffer = vec![0; LARGE];
    for (index, expected) in expected.chunks(LARGE).enumerate() {
        read(&mut buffer, (index * LARGE) as u64)?;
        ensure!(buffer == expected, "the layers give wrong bytes in MiB {index}");
    }
    Ok(())
}
