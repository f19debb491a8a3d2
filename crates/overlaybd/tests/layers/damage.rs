//! Damaged and hostile files give errors.

use std::io;
use std::sync::{Arc, LazyLock};

use aenv_overlaybd::zfile::{Codec, Options};
use aenv_overlaybd::{Error, Layer, MAX_ENTRIES, ReadAt, Stack};
use proptest::prelude::*;

use crate::support::*;

const SIZE: usize = 32 << 10;

static PLAIN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    build(SIZE as u64, |writer| {
        writer.write(0, &noise(1, 512)).unwrap();
        writer.write_zeros(1024..2048).unwrap();
        writer.write(8192, &noise(2, 64).repeat(128)).unwrap();
    })
});

fn packed(codec: Codec, checksums: bool) -> Vec<u8> {
    compressed(&PLAIN, Options { codec, checksums, ..Options::default() })
}

fn read(bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    let stack = Stack::new(vec![Arc::new(Layer::open(Arc::new(bytes))?)])?;
    let mut disk = vec![0xee; SIZE];
    for range in stack.data_ranges() {
        stack.read_at(&mut disk[..512], range.start)?;
    }
    stack.read_at(&mut disk, 0)?;
    Ok(disk)
}

#[test]
fn truncation_is_noticed() {
    let mut wrapped = wrapped(&PLAIN);
    // The two blocks that end a tar archive carry nothing.
    wrapped.truncate(wrapped.len() - 1024);
    for file in [PLAIN.clone(), packed(Codec::Lz4, true), packed(Codec::Zstd, false), wrapped] {
        read(file.clone()).unwrap();
        for length in (0..file.len()).filter(|length| length % 61 == 0 || length % 512 == 0) {
            assert!(read(file[..length].to_vec()).is_err(), "{length} of {} bytes", file.len());
        }
    }
}

#[test]
fn checksums_catch_a_change_to_any_byte() {
    let expected = read(PLAIN.clone()).unwrap();
    for file in [packed(Codec::Lz4, true), wrapped(&packed(Codec::Zstd, true))] {
        for position in 0..file.len() {
            let mut damaged = file.clone();
            damaged[position] ^= 1 << (position % 8);
            assert!(read(damaged).ok().is_none_or(|disk| disk == expected), "byte {position}");
        }
    }
}

#[test]
fn extreme_values_in_a_layers_fields_are_refused_or_harmless() {
    let trailer = PLAIN.len() - 4096;
    let index = word(&PLAIN, trailer + 32) as usize;
    let with = |position: usize, value: u64| {
        let mut layer = PLAIN.clone();
        layer[position..][..8].copy_from_slice(&value.to_le_bytes());
        read(layer)
    };
    for value in [1 << 60, (1 << 63) + 1, u64::MAX] {
        assert!([32, 40, 48].iter().all(|field| with(trailer + field, value).is_err()));
    }
    // Data in the header, in the index and far beyond the file; then an entry that overlaps the one before.
    assert!([0, 7, index as u64 / 512, (1 << 55) - 1].iter().all(|&sector| with(index + 8, sector).is_err()));
    assert!(with(index + 16, 1 << 50).is_err());
    // The last entry, moved to the very end of what can be addressed.
    assert_eq!(with(index + 32, (16 << 50) | ((1 << 50) - 2)).unwrap()[8192..], [0; SIZE - 8192]);
}

/// A terabyte of zeros between a header and a trailer.
struct Vast(Vec<u8>);

impl ReadAt for Vast {
    fn size(&self) -> u64 {
        1 << 40
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        assert!(offset == 0 || offset == self.size() - 4096, "the index must not be read");
        self.0.read_exact_at(buf, if offset == 0 { 0 } else { self.0.size() - 4096 })
    }
}

#[test]
fn an_oversized_index_is_refused_unread() {
    let mut layer = PLAIN.clone();
    layer[PLAIN.len() - 4096 + 40..][..8].copy_from_slice(&(MAX_ENTRIES + 1).to_le_bytes());
    assert!(matches!(Layer::open(Arc::new(Vast(layer))), Err(Error::Unsupported(_))));
}

/// Files with no checksum to stop damage before it reaches the parsers and decompressors.
static UNCHECKED: LazyLock<[Vec<u8>; 4]> = LazyLock::new(|| {
    let unchecked = |codec| {
        let mut file = packed(codec, false);
        for flags in [32, file.len() - 512 + 32] {
            file[flags] &= !(1 << 4);
        }
        file
    };
    [PLAIN.clone(), unchecked(Codec::Lz4), unchecked(Codec::Zstd), wrapped(&unchecked(Codec::Lz4))]
});

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn corruption_is_reported_as_such(
        file in 0..4usize,
        changes in prop::collection::vec((any::<prop::sample::Index>(), 0..3usize, any::<u8>(), 1..9usize), 1..4),
    ) {
        let mut file = UNCHECKED[file].clone();
        // Most bytes are padding, so aim near the ones that are not.
        let targets: Vec<usize> = (0..file.len()).filter(|&position| file[position] != 0).collect();
        for (target, skip, value, length) in changes {
            file.iter_mut().skip(target.get(&targets) + skip).take(length).for_each(|byte| *byte = value);
        }
        if let Err(error) = read(file) {
            prop_assert!(matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Unsupported), "{error}");
        }
    }
}
