//! What written layers look like.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::Arc;

use aenv_overlaybd::zfile::{self, Codec, Options};
use aenv_overlaybd::{Error, LayerWriter, MAX_LAYERS, Stack};
use uuid::Uuid;

use crate::support::*;

#[test]
fn sparse_writes_store_only_pages_with_content() {
    // More runs than one vectored write takes.
    let pages = 2400;
    let mut memory = vec![0; pages * 4096];
    (0..pages).step_by(2).for_each(|page| memory[page * 4096 + 4095] = page as u8 | 1);
    let size = memory.len() as u64;
    let below = open(build(size, |writer| writer.write(0, &vec![9; memory.len()]).unwrap()));
    let layer = build(size, |writer| {
        writer.write_sparse(0, &memory).unwrap();
    });
    assert!(check_format(&layer).iter().all(|(_, position)| position % 8 == 0));
    assert!((layer.len() as u64) < size * 3 / 4);
    let layer = open(layer);
    assert_eq!((layer.data_bytes(), layer.info().zeroed_bytes), (size / 2, size / 2));
    assert!(read_stack(&[below, layer]) == memory);
}

#[test]
fn runs_longer_than_an_entry_survive_sealing_and_compression() {
    let (home, size) = (Home::new(), 20 << 20);
    let mut model = [noise(1, 1 << 16).repeat(300), vec![0; size - (300 << 16)]].concat();
    let disk = home.create(&[], size as u64);
    disk.write_at(&model, 0).unwrap();
    disk.discard(512..9 << 20).unwrap();
    model[512..9 << 20].fill(0);
    assert!(disk.seal(Uuid::nil(), &home.path("sealed")).unwrap());
    assert!(fs::metadata(home.path("sealed")).unwrap().blocks() * 512 < 12 << 20, "discarded data is freed");
    let layer = fs::read(home.path("sealed")).unwrap();
    check_format(&layer);
    assert!(read_stack(&[open(compressed(&layer, Options::default()))]) == model);
}

#[test]
fn an_index_may_exceed_a_million_entries() {
    let entries = 1_000_100;
    let layer = open(build(1 << 30, |writer| {
        (0..entries).for_each(|entry| writer.write_zeros(entry * 1024..entry * 1024 + 512).unwrap());
    }));
    assert_eq!(layer.info().entries, entries);
    let offsets = (0..entries).step_by(997).chain([entries - 1]).map(|entry| entry * 1024);
    let below = open(build(1 << 30, |writer| offsets.clone().for_each(|at| writer.write(at, &[9; 1024]).unwrap())));
    let (stack, mut edge) = (Stack::new(vec![below, layer]).unwrap(), [1; 2]);
    for offset in offsets {
        stack.read_at(&mut edge, offset + 511).unwrap();
        assert_eq!(edge, [0, 9]);
    }
}

#[test]
fn overwriting_takes_no_space_and_pages_stay_aligned() {
    let home = Home::new();
    let disk = home.create(&[], 1 << 20);
    let lengths = || ["data", "journal"].map(|name| fs::metadata(home.path(name)).unwrap().len());
    disk.write_at(&[1; 512], 512).unwrap();
    disk.write_at(&[2; 8192], 8192).unwrap();
    let before = lengths();
    disk.write_at(&[3; 4096], 12288).unwrap();
    assert_eq!(lengths(), before);
    assert_eq!(disk.unsynced_bytes(), 512 + 8192 + 4096);
    disk.sync().unwrap();
    assert_eq!(disk.unsynced_bytes(), 0);

    let inode = fs::metadata(home.path("data")).unwrap().ino();
    disk.seal(Uuid::nil(), &home.path("sealed")).unwrap();
    assert_eq!(fs::metadata(home.path("sealed")).unwrap().ino(), inode);
    assert_eq!(check_format(&fs::read(home.path("sealed")).unwrap()), [(1, 8), (16, 16)]);
    assert_eq!(lengths(), [4096, 4096]);
}

#[test]
fn bad_ranges_are_refused() {
    let home = Home::new();
    let disk = home.create(&[], 4096);
    let mut writer = LayerWriter::create(File::create(home.path("layer")).unwrap(), Uuid::nil(), 4096).unwrap();
    writer.write(1024, &[1; 512]).unwrap();
    let results = [
        writer.write(1024, &[1; 512]),
        writer.write(2049, &[1; 512]),
        writer.write_sparse(2048, &[1; 100]),
        writer.write_zeros(2048..8192),
        writer.write(u64::MAX - 511, &[1; 512]),
        disk.write_at(&[1; 2], 4095),
        disk.write_at(&[1; 2], u64::MAX),
        disk.discard(0..4097),
    ];
    assert_eq!(results.map(|result| result.unwrap_err().kind()), [ErrorKind::InvalidInput; 8]);
    writer.finish().unwrap();
    let layer = open_file(&home.path("layer"));
    assert_eq!(layer.data_bytes(), 512);

    let mut beyond = [0xee; 16];
    Stack::new(vec![layer.clone()]).unwrap().read_at(&mut beyond, u64::MAX - 3).unwrap();
    assert_eq!(beyond, [0; 16]);
    assert!(matches!(Stack::new(vec![layer; MAX_LAYERS + 1]), Err(Error::TooManyLayers)));
}

#[test]
fn incompressible_data_stays_within_other_readers_limits() {
    let input = noise(1, 256 << 10);
    for (codec, bits) in [Codec::Lz4, Codec::Zstd].into_iter().flat_map(|codec| (12..=15).map(move |b| (codec, b))) {
        let file = compressed(&input, Options { codec, block_size: 1 << bits, checksums: true });
        let table = &file[word(&file, file.len() - 512 + 40) as usize..file.len() - 512];
        let lengths: Vec<u32> = table.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        assert_eq!(lengths.len(), input.len() >> bits);
        assert!(lengths.chunks(65536 >> bits).all(|group| group[..group.len() - 1].iter().sum::<u32>() < 65535));
    }
    assert!(zfile::compress(&input, Vec::new(), Options { block_size: 65536, ..Options::default() }).is_err());
    assert!(zfile::compress(&Vec::new(), Vec::new(), Options::default()).is_err());
}

#[test]
fn a_zfile_may_hold_a_zfile() {
    let input = noise(2, 10_000);
    let twice = compressed(&compressed(&input, Options::default()), Options::default());
    let mut output = vec![0; input.len()];
    zfile::open(zfile::open(Arc::new(twice)).unwrap()).unwrap().read_exact_at(&mut output, 0).unwrap();
    assert_eq!(output, input);
}

#[test]
fn tar_extracts_what_we_wrap() {
    let home = Home::new();
    for payload in [9, 10, 512, 70_001].map(|length| noise(3, length)) {
        fs::write(home.path("blob"), wrapped(&payload)).unwrap();
        let output = Command::new("tar").arg("-xOf").arg(home.path("blob")).arg("overlaybd.commit").output().unwrap();
        assert!(output.status.success() && output.stdout == payload, "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn a_layer_of_the_first_release_opens_and_a_newer_one_is_refused() {
    let page: Vec<u8> = (0..4096).map(|index| (index % 251) as u8).collect();
    let write = |writer: &mut LayerWriter| {
        writer.write(4096, &page).unwrap();
        writer.write_zeros(8192..12288).unwrap();
    };
    let below = open(build(16384, |writer| writer.write(0, &[9; 16384]).unwrap()));
    let stored = open(fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/layers/layer-1.zfile")).unwrap());
    assert!(read_stack(&[below, stored]) == [&[9; 4096], &page[..], &[0; 4096], &[9; 4096]].concat());

    let mut newer = build(16384, write);
    let trailer = newer.len() - 4096;
    (newer[132], newer[trailer + 132]) = (2, 2);
    assert!(matches!(aenv_overlaybd::Layer::open(Arc::new(newer)), Err(Error::Unsupported(_))));
}
