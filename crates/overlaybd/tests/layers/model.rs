//! A disk must equal a plain array of bytes, whatever is done to it.

use std::fs::{self, File};

use aenv_overlaybd::zfile::{self, Codec, Options};
use aenv_overlaybd::{LayerWriter, Stack, merge};
use proptest::prelude::*;
use uuid::Uuid;

use crate::support::*;

const SIZE: usize = 192 << 10;

#[derive(Clone, Debug)]
enum Step {
    Write(usize, usize, u64),
    Discard(usize, usize),
    Read(usize, usize),
    Seal,
    Recover,
    /// Merges the layers from this fraction (of 256) of the stack upwards.
    Merge(u8),
    /// Compresses the top sealed layer, and perhaps wraps it.
    Compress(Options, bool),
}

/// An offset and a length, aligned to bytes, sectors or pages.
fn span() -> impl Strategy<Value = (usize, usize)> {
    (prop::sample::select(vec![1, 512, 4096]), 0..SIZE, prop_oneof![0..1500usize, 0..40_000usize])
        .prop_map(|(unit, offset, length)| (offset / unit * unit, length.next_multiple_of(unit)))
        .prop_map(|(offset, length)| (offset, length.min(SIZE - offset)))
}

fn options() -> impl Strategy<Value = Options> {
    (prop::sample::select(vec![Codec::Lz4, Codec::Zstd]), 12..=15u32, any::<bool>())
        .prop_map(|(codec, bits, checksums)| Options { codec, block_size: 1 << bits, checksums })
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (span(), any::<u64>()).prop_map(|((offset, length), seed)| Step::Write(offset, length, seed)),
        3 => span().prop_map(|(offset, length)| Step::Discard(offset, length)),
        3 => span().prop_map(|(offset, length)| Step::Read(offset, length)),
        4 => Just(Step::Seal),
        1 => Just(Step::Recover),
        1 => any::<u8>().prop_map(Step::Merge),
        1 => (options(), any::<bool>()).prop_map(|(options, wrap)| Step::Compress(options, wrap)),
    ]
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn a_disk_equals_an_array(steps in prop::collection::vec(step(), 1..70)) {
        let home = Home::new();
        let mut model = vec![0; SIZE];
        let mut changed = false;
        let mut files: Vec<Vec<u8>> = Vec::new();
        let mut layers = Vec::new();
        let mut disk = home.create(&layers, SIZE as u64);
        for (number, step) in steps.into_iter().enumerate() {
            let (id, path) = (Uuid::from_u128(number as u128 + 1), home.path(&number.to_string()));
            match step {
                Step::Write(offset, length, seed) => {
                    let bytes = noise(seed, length);
                    disk.write_at(&bytes, offset as u64).unwrap();
                    model[offset..][..length].copy_from_slice(&bytes);
                    changed |= length > 0;
                }
                Step::Discard(offset, length) => {
                    disk.discard(offset as u64..(offset + length) as u64).unwrap();
                    model[offset..][..length].fill(0);
                    changed |= length > 0;
                }
                Step::Read(offset, length) => {
                    let mut bytes = vec![0xee; length];
                    disk.read_at(&mut bytes, offset as u64).unwrap();
                    prop_assert!(bytes == model[offset..][..length]);
                }
                Step::Seal => {
                    prop_assert_eq!((disk.seal(id, &path).unwrap(), path.exists()), (changed, changed));
                    if std::mem::take(&mut changed) {
                        files.push(fs::read(&path).unwrap());
                        check_format(&files[layers.len()]);
                        layers.push(open_file(&path));
                        prop_assert_eq!(layers[layers.len() - 1].info().id, Some(id));
                        prop_assert!(read_stack(&layers) == model);
                    }
                }
                Step::Recover => disk = home.recover(&layers, SIZE as u64),
                Step::Merge(fraction) => {
                    let first = layers.len() * usize::from(fraction) / 256;
                    let writer = LayerWriter::create(File::create(&path).unwrap(), id, SIZE as u64).unwrap();
                    merge(&layers.split_off(first), writer).unwrap();
                    files.splice(first.., [fs::read(&path).unwrap()]);
                    check_format(&files[first]);
                    layers.push(open_file(&path));
                    disk = home.recover(&layers, SIZE as u64);
                }
                Step::Compress(options, wrap) => {
                    let Some(bytes) = files.last().map(|file| compressed(file, options)) else { continue };
                    let layer = open(if wrap { wrapped(&bytes) } else { bytes });
                    prop_assert_eq!((layer.info().compression, layer.info().tar), (Some(options), wrap));
                    layers[files.len() - 1] = layer;
                    disk = home.recover(&layers, SIZE as u64);
                }
            }
            prop_assert!(read_disk(&disk) == model);
        }
    }

    /// Each sector of each layer is left out (0 to 3), zeroed (4), written as zeros (5) or written with noise.
    #[test]
    fn a_stack_knows_what_it_covers(
        plans in prop::collection::vec(prop::collection::vec(0..8u8, 200), 0..7),
        probes in prop::collection::vec((0..210 * 512u64, 0..3000u64), 50),
    ) {
        let mut top = [None; 220];
        let mut model = vec![0; 220 * 512];
        let mut layers = Vec::new();
        for (number, plan) in plans.iter().enumerate() {
            layers.push(open(build(200 * 512, |writer| {
                for (sector, &kind) in plan.iter().enumerate().filter(|(_, kind)| **kind >= 4) {
                    let offset = sector as u64 * 512;
                    let bytes = if kind < 6 { vec![0; 512] } else { noise(offset + number as u64, 512) };
                    let sparse = kind % 2 == 0;
                    if sparse { writer.write_sparse(offset, &bytes) } else { writer.write(offset, &bytes) }.unwrap();
                    model[sector * 512..][..512].copy_from_slice(&bytes);
                    top[sector] = Some(kind != 4);
                }
            })));
        }
        let stack = Stack::new(layers).unwrap();
        let data: Vec<u64> = stack.data_ranges().flat_map(|range| range.start / 512..range.end / 512).collect();
        prop_assert_eq!(data, (0..220).filter(|&sector| top[sector as usize] == Some(true)).collect::<Vec<_>>());
        for (offset, length) in probes {
            let mut bytes = vec![0xee; length as usize];
            stack.read_at(&mut bytes, offset).unwrap();
            prop_assert!(bytes == model[offset as usize..][..bytes.len()]);
        }
    }

    #[test]
    fn a_zfile_equals_its_input(options in options(), size in 1..SIZE, spans in prop::collection::vec(span(), 8)) {
        let mut input = noise(size as u64, size);
        input[..size / 2].iter_mut().for_each(|byte| *byte &= 1);
        let file = zfile::open(std::sync::Arc::new(compressed(&input, options))).unwrap();
        prop_assert_eq!(file.size(), size as u64);
        for (offset, length) in spans.into_iter().chain([(0, size), (size - 1, 1), (size, 1)]) {
            let mut bytes = vec![0xee; length];
            let read = file.read_exact_at(&mut bytes, offset as u64).ok().map(|()| &bytes[..]);
            prop_assert!(read == input.get(offset..offset + length));
        }
    }
}
