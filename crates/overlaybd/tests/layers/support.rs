//! What the tests share.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_overlaybd::{Disk, Layer, LayerWriter, Stack, wrapper, zfile};
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;
use uuid::Uuid;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// Bytes that do not compress.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut bytes = Vec::with_capacity(length + 8);
    while bytes.len() < length {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

/// A directory for one disk's files.
pub struct Home(pub TempDir);

impl Home {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn create(&self, lower: &[Arc<Layer>], size: u64) -> Disk {
        Disk::create(lower.to_vec(), size, &self.path("data"), &self.path("journal")).unwrap()
    }

    pub fn recover(&self, lower: &[Arc<Layer>], size: u64) -> Disk {
        Disk::recover(lower.to_vec(), size, &self.path("data"), &self.path("journal")).unwrap()
    }
}

/// The bytes of the layer that `write` makes.
pub fn build(size: u64, write: impl FnOnce(&mut LayerWriter)) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = LayerWriter::create(File::create(&file).unwrap(), Uuid::from_u128(1), size).unwrap();
    write(&mut writer);
    writer.finish().unwrap();
    fs::read(file).unwrap()
}

pub fn compressed(bytes: &[u8], options: zfile::Options) -> Vec<u8> {
    let mut out = Vec::new();
    assert_eq!(zfile::compress(&bytes.to_vec(), &mut out, options).unwrap(), out.len() as u64);
    out
}

pub fn wrapped(bytes: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    wrapper::wrap(&bytes.to_vec(), &mut out).unwrap();
    out
}

pub fn open(bytes: Vec<u8>) -> Arc<Layer> {
    Arc::new(Layer::open(Arc::new(bytes)).unwrap())
}

pub fn open_file(path: &Path) -> Arc<Layer> {
    Arc::new(Layer::open_file(path).unwrap())
}

pub fn read_disk(disk: &Disk) -> Vec<u8> {
    let mut bytes = vec![0xee; disk.size() as usize];
    disk.read_at(&mut bytes, 0).unwrap();
    bytes
}

pub fn read_stack(layers: &[Arc<Layer>]) -> Vec<u8> {
    let stack = Stack::new(layers.to_vec()).unwrap();
    let mut bytes = vec![0xee; stack.size() as usize];
    stack.read_at(&mut bytes, 0).unwrap();
    bytes
}

pub fn word(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(bytes[offset..offset + 8].try_into().unwrap())
}

/// Checks the rules by which other overlaybd readers refuse a layer, with none of the crate's code. Returns each
/// entry that holds data as its sector on the disk and its sector in the file.
pub fn check_format(layer: &[u8]) -> Vec<(u64, u64)> {
    let trailer = &layer[layer.len() - 4096..];
    assert_eq!(layer[..28], trailer[..28]);
    assert!(matches!(word(layer, 28), 3 | 7));
    assert_eq!(trailer[28..32], [6, 0, 0, 0]);
    let (position, count) = (word(trailer, 32), word(trailer, 40));
    assert_eq!(position + count * 16 + 4096, layer.len() as u64);
    let mut data = Vec::new();
    let mut reached = 0;
    for entry in layer[position as usize..layer.len() - 4096].chunks(16) {
        let (sector, length, target) = (word(entry, 0) % (1 << 50), word(entry, 0) >> 50, word(entry, 8));
        if sector == (1 << 50) - 1 {
            assert_eq!((length, target), (0, 0));
            continue;
        }
        assert!(sector >= reached && length > 0);
        reached = sector + length;
        if target >> 55 == 1 {
            assert!((8..=position / 512).contains(&(target % (1 << 55))));
        } else {
            assert!(target >= 8 && target + length <= position / 512);
            data.push((sector, target));
        }
    }
    data
}
