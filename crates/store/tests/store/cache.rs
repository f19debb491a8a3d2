//! The cache, in front of a directory store on another filesystem.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use aenv_overlaybd::{ReadAt, page_cache};
use aenv_store::{Cache, without_waiting};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::stage::{KIB, MIB, Stage, assert_fails, assert_reads, noise, read, shell, wait_until};

const FILES: [&str; 3] = ["cache/data", "cache/index", "cache/checksums"];

fn disk_space(directory: &Path) -> usize {
    let files = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().metadata().unwrap());
    files.chain([directory.metadata().unwrap()]).map(|file| file.blocks() as usize * 512).sum()
}

#[derive(Clone, Debug)]
enum Step {
    Read(usize, usize, usize),
    Prefetch(usize, usize, usize),
    /// Overwrites part of one of the cache's files.
    Damage(usize, usize),
    /// Restarts with this bound.
    Restart(usize),
    /// Restarts with one file as it was at the previous start, as if no write to it had reached the disk.
    Crash(usize),
}

#[test]
fn reads_equal_the_original_and_the_bound_holds() {
    let Some(stage) = Stage::enter(&[]) else { return };
    let store = stage.store(stage.tmpfs("store", "64m"));
    let half = noise(2, MIB).chunks(64).flat_map(|run| [run, &[0; 64]].concat()).collect();
    let originals = [noise(1, MIB + 17), half, noise(3, 5000)];
    let locations = originals.each_ref().map(|bytes| stage.publish(&store, bytes));
    let range = || (0..3usize, 0..2 * MIB, prop_oneof![0..9000usize, 0..400 * KIB]);
    let bound = || prop_oneof![1 => Just(16 * KIB), 4 => 100 * KIB..MIB, 2 => Just(4 * MIB)];
    let step = prop_oneof![
        12 => range().prop_map(|(blob, offset, length)| Step::Read(blob, offset, length)),
        2 => range().prop_map(|(blob, offset, length)| Step::Prefetch(blob, offset, length)),
        2 => (0..3usize, 0..MIB).prop_map(|(file, offset)| Step::Damage(file, offset)),
        1 => bound().prop_map(Step::Restart),
        1 => (0..3usize).prop_map(Step::Crash),
    ];
    let config = Config { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let result = TestRunner::new(config).run(&(bound(), prop::collection::vec(step, 60)), |(mut bound, steps)| {
        let mut steps = steps.into_iter();
        loop {
            let (remote, cache) = stage.node(&store, "cache", bound);
            let earlier = FILES.map(|file| std::fs::read(file).unwrap());
            let blobs = locations.each_ref().map(|location| remote.open(location, None).unwrap());
            let last = loop {
                match steps.next() {
                    Some(Step::Read(blob, offset, length)) => {
                        let offset = offset % originals[blob].len();
                        assert_reads(
                            &blobs[blob],
                            &originals[blob],
                            offset,
                            length.min(originals[blob].len() - offset),
                        );
                    }
                    Some(Step::Prefetch(blob, offset, length)) => {
                        blobs[blob].prefetch(Some(offset as u64..(offset + length) as u64));
                    }
                    Some(Step::Damage(file, offset)) => {
                        let file = OpenOptions::new().write(true).open(FILES[file]).unwrap();
                        let (size, junk) = (file.metadata().unwrap().len() as usize, noise(offset as u64, 5000));
                        let offset = offset % size.max(1);
                        file.write_all_at(&junk[..junk.len().min(size - offset)], offset as u64).unwrap();
                    }
                    last => break last,
                }
                prop_assert!(disk_space("cache".as_ref()) <= bound && cache.status().used <= bound as u64);
            };
            drop((blobs, remote, cache));
            match last {
                Some(Step::Restart(new)) => bound = new,
                Some(Step::Crash(file)) => {
                    drop(stage.node(&store, "cache", bound));
                    let mut out = OpenOptions::new().write(true).open(FILES[file]).unwrap();
                    out.write_all(&earlier[file]).and(out.set_len(earlier[file].len() as u64)).unwrap();
                }
                _ => return Ok(()),
            }
        }
    });
    result.unwrap();
}

#[test]
fn parallel_readers_share_a_cache_far_smaller_than_their_data() {
    let Some(stage) = Stage::enter(&[]) else { return };
    let (store, original) = (stage.store(stage.tmpfs("store", "64m")), noise(1, 8 * MIB));
    let location = stage.publish(&store, &original);
    let blob = stage.node(&store, "cache", 400 * KIB).0.open(&location, None).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..6 {
            let (blob, original) = (&blob, &original);
            scope.spawn(move || {
                for pair in noise(thread % 3, 400).chunks(2) {
                    assert_reads(blob, original, usize::from(pair[0]) * 30_001, usize::from(pair[1]) * 500);
                    assert!(disk_space("cache".as_ref()) <= 400 * KIB);
                }
            });
        }
    });
}

#[test]
fn the_hot_set_outlasts_a_scan_an_upload_and_a_restart() {
    let Some(stage) = Stage::enter(&[]) else { return };
    let store = stage.store(stage.tmpfs("store", "64m"));
    let (hot, cold) = (noise(1, 2 * MIB), noise(2, 12 * MIB));
    let (hot_location, cold_location) = (stage.publish(&store, &hot), stage.publish(&store, &cold));
    let scan = |blob: &_, bytes: &[u8]| {
        (0..bytes.len()).step_by(16 * KIB).for_each(|offset| assert_reads(blob, bytes, offset, 16 * KIB));
    };
    for restarted in [false, true] {
        let (remote, cache) = stage.node(&store, "cache", 4 * MIB);
        if !restarted {
            let blob = remote.open(&hot_location, None).unwrap();
            (0..2).for_each(|_| scan(&blob, &hot));
        }
        scan(&remote.open(&cold_location, None).unwrap(), &cold);
        stage.upload(&remote, &noise(3 + u64::from(restarted), 5 * MIB));
        let misses = cache.status().misses;
        without_waiting(|| scan(&remote.open(&hot_location, None).unwrap(), &hot));
        assert_eq!(cache.status().misses, misses);
    }
}

#[test]
fn fetches_follow_what_is_touched() {
    let Some(stage) = Stage::enter(&[]) else { return };
    let store = stage.store(stage.tmpfs("store", "64m"));
    let original = stage.layer(0, &noise(1, 24 * MIB));
    let location = stage.publish(&store, &original);
    let (remote, cache) = stage.node(&store, "cache", 256 * MIB);
    let blob = remote.open(&location, None).unwrap();
    assert_eq!(without_waiting(|| read(&blob, MIB, 1)).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(read(&blob, original.len() - 1, 2).unwrap_err().kind(), ErrorKind::UnexpectedEof);

    let start = cache.status();
    (1..=50).rev().for_each(|index| assert_reads(&blob, &original, index * 160 * KIB, 16 * KIB));
    let scattered = cache.status();
    assert_eq!(scattered.requests - start.requests, 50);
    assert!(scattered.fetched_bytes - start.fetched_bytes <= 50 * 24 * KIB as u64, "{scattered:?}");

    (0..512).for_each(|index| assert_reads(&blob, &original, 9 * MIB + index * 8 * KIB, 8 * KIB));
    let sequential = cache.status();
    assert!(sequential.requests - scattered.requests < 100, "{sequential:?}");
    assert!(sequential.fetched_bytes - scattered.fetched_bytes < (6 * MIB + 64 * KIB) as u64, "{sequential:?}");

    let (remote, cache) = stage.node(&store, "other", 256 * MIB);
    let blob = remote.open(&location, None).unwrap();
    let pages = (0..400).rev().map(|page| 20 * MIB + page * 4 * KIB).chain([MIB]);
    blob.prefetch(pages.clone().map(|offset| offset as u64..(offset + 4 * KIB) as u64).chain(Some(1 << 40..u64::MAX)));
    wait_until(|| pages.clone().all(|offset| without_waiting(|| read(&blob, offset, 4 * KIB)).is_ok()));
    assert_eq!(cache.status().requests, 2 + 3, "two to open, two for the long run, and one for the lone page");
}

#[test]
fn a_read_that_will_not_wait_for_the_disk_drops_nothing() {
    let Some(stage) = Stage::enter(&[]) else { return };
    let store = stage.store(stage.tmpfs("store", "64m"));
    let original = noise(1, MIB);
    let location = stage.publish(&store, &original);
    let (remote, cache) = stage.node(&store, "cache", 16 * MIB);
    let blob = remote.open(&location, None).unwrap();
    assert_reads(&blob, &original, 0, MIB);
    wait_until(|| without_waiting(|| read(&blob, 0, MIB)).is_ok());
    let requests = cache.status().requests;

    let data = std::fs::File::open(FILES[0]).unwrap();
    data.sync_all().unwrap();
    rustix::fs::fadvise(&data, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    match page_cache::only(|| without_waiting(|| read(&blob, 0, MIB))) {
        Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
        Ok(bytes) => assert!(bytes == original),
    }
    assert_reads(&blob, &original, 0, MIB);
    assert_eq!(cache.status().requests, requests);
}

#[test]
fn reads_go_on_when_the_disk_is_full() {
    let Some(stage) = Stage::enter(&[]) else { return };
    let (store, original) = (stage.store("store"), noise(1, 3 * MIB));
    stage.tmpfs("small", "300k");
    let (remote, cache) = stage.node(&store, "small/cache", 64 * MIB);
    let blob = remote.open(&stage.upload(&remote, &original), None).unwrap();
    (0..30).for_each(|index| assert_reads(&blob, &original, index * 100 * KIB, 100 * KIB));
    assert!(cache.status().misses > 20 && cache.status().used < 300 * KIB as u64, "{:?}", cache.status());
}

#[test]
fn a_store_beside_the_cache_is_read_directly_and_still_checked() {
    let Some(stage) = Stage::enter(&[]) else { return };
    let (remote, cache) = stage.node(&stage.store("new/store"), "cache", 64 * MIB);
    assert_fails(Cache::open("cache", 0), "another process uses the cache");
    assert_fails(stage.run(remote.upload("absent".as_ref())), "cannot upload absent");
    let original = noise(1, 9 * MIB);
    let location = stage.upload(&remote, &original);
    assert_reads(&remote.open(&location, None).unwrap(), &original, 0, original.len());
    assert_eq!((cache.status().used, cache.status().requests), (0, 0));
    assert_eq!(format!("sha256:{}", &shell("sha256sum new/store/blobs/*/*")[..64]), location.digest());

    shell("printf damage | dd bs=1 seek=600 conv=notrunc of=$(echo new/store/blobs/*/*)");
    assert_fails(read(&remote.open(&location, None).unwrap(), 0, 1), "fails its checksum");
    shell("rm new/store/blobs/*/*");
    assert_eq!(remote.open(&location, None).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(remote.open(&stage.upload(&remote, &[]), None).unwrap().size(), 0);
}
