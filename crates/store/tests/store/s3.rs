//! A real S3 server behind an unreliable network.

use std::io::ErrorKind;
use std::time::Duration;

use aenv_overlaybd::Layer;
use aenv_store::{Location, Remote, without_waiting};

use crate::proxy::{Fault, Proxy};
use crate::stage::{BUCKET, KIB, MIB, Stage, assert_fails, assert_reads, noise, read, shell, wait_until};

#[test]
fn uploads_are_whole_or_absent_and_open_in_one_round_trip() {
    let Some((stage, proxy)) = Stage::with_s3() else { return };
    let (store, original) = (stage.store(BUCKET), stage.layer(20_000, &noise(1, 17 * MIB)));
    let (remote, cache) = stage.node(&store, "cache", 64 * MIB);
    proxy.spoil("partNumber=2", usize::MAX, Fault::status("500 Broken"));
    assert_fails(stage.run(remote.upload("layer".as_ref())), "cannot use the store s3://bucket");
    assert_eq!((proxy.count("DELETE "), shell("find s3/bucket -path '*blobs*'")), (1, String::new()));

    proxy.spoil("partNumber=2", 1, Fault::status("500 Broken"));
    let location = stage.upload(&remote, &original);
    // Part 3 is not counted, since that of the failed upload may arrive late.
    assert_eq!([proxy.count("partNumber=1"), proxy.count("partNumber=2"), proxy.count("partNumber=4")], [1, 2, 0]);
    assert!(location.size() < 18 * MIB as u64, "{location:?}");
    without_waiting(|| assert_reads(&remote.open(&location, None).unwrap(), &original, 0, original.len()));
    assert_eq!(cache.status().requests, 0);
    proxy.heal();
    assert_eq!(stage.upload(&remote, &original), location);
    assert_eq!(proxy.count("/blobs/"), 2, "only tests of its existence, before and after its pin");

    // Nothing is answered until the marker and both ends have been asked for.
    let (remote, cache) = stage.node(&stage.store(BUCKET), "other", 64 * MIB);
    let hold = proxy.hold(|_| true);
    let blob = std::thread::scope(|scope| {
        let opening = scope.spawn(|| remote.open(&location, None).unwrap());
        wait_until(|| proxy.count("GET ") == 3);
        drop(hold);
        opening.join().unwrap()
    });
    assert!(Layer::open(blob.clone()).unwrap().info().entries > 20_000);
    assert!(proxy.count("GET ") == 3 && cache.status().fetched_bytes < 400 * KIB as u64, "{:?}", cache.status());
    assert_reads(&blob, &original, 0, original.len());
}

#[test]
fn fetches_are_merged_and_guests_go_first() {
    let Some((stage, proxy)) = Stage::with_s3() else { return };
    let (store, original) = (stage.store(BUCKET), stage.layer(0, &noise(1, 20 * MIB)));
    let location = stage.publish(&store, &original);
    let (remote, cache) = stage.node(&store, "cache", 64 * MIB);
    let blobs = [(); 8].map(|()| remote.open(&location, None).unwrap());
    let (hold, misses) = (proxy.hold(|_| true), cache.status().misses);
    std::thread::scope(|scope| {
        for blob in &blobs {
            scope.spawn(|| assert_reads(blob, &original, 100 * KIB, 4 * KIB));
        }
        wait_until(|| cache.status().misses == misses + 8);
        drop(hold);
    });
    assert_eq!(proxy.count("GET "), 1);

    // One prefetch is stuck, another is queued behind it, and a guest wants part of that.
    let start = |head: &str| head.split_once("bytes=")?.1.split_once('-')?.0.parse::<usize>().ok();
    let _hold = proxy.hold(move |head| start(head).is_some_and(|start| start < 18 * MIB));
    blobs[0].prefetch(Some(MIB as u64..17 * MIB as u64));
    wait_until(|| proxy.count("GET ") == 16);
    blobs[0].prefetch(Some(18 * MIB as u64..20 * MIB as u64));
    assert_reads(&blobs[1], &original, 19 * MIB + 500 * KIB, 4 * KIB);
    assert_eq!(proxy.count("GET "), 17);
    // Uploads give way, but not for ever.
    stage.upload(&remote, b"state");
}

/// Reads at least 5 MiB of incompressible `original` through each fault, first a passing and then a lasting one.
pub fn survives_faults(proxy: &Proxy, remote: Remote, location: &Location, original: &[u8]) {
    proxy.spoil("/blobs/", 2, Fault::Corrupt);
    let patient = remote.clone().with_patience(Duration::from_secs(6)).open(location, None).unwrap();
    let hasty = remote.with_patience(Duration::from_millis(400)).open(location, None).unwrap();
    for (index, fault) in Fault::passing().into_iter().enumerate() {
        let offset = 5 * MIB - (index + 1) * 400 * KIB;
        proxy.spoil("/blobs/", 1, fault.clone());
        assert_reads(&patient, original, offset, 64 * KIB);
        assert!(proxy.count("/blobs/") > usize::from(!matches!(fault, Fault::IgnoreRange)), "{fault:?} was not met");

        let offset = offset - 200 * KIB;
        proxy.spoil("/blobs/", usize::MAX, fault.clone());
        // Only a fault that ends in a timeout needs a reader with little patience.
        let reader = if matches!(fault, Fault::Corrupt) { &patient } else { &hasty };
        match (read(reader, offset, 64 * KIB), &fault) {
            (Ok(bytes), Fault::IgnoreRange) => assert!(bytes == original[offset..][..64 * KIB]),
            (result, Fault::Corrupt) => assert_fails(result, "fails its checksum"),
            (result, _) => assert_eq!(result.map(drop).unwrap_err().kind(), ErrorKind::TimedOut, "{fault:?}"),
        }
        proxy.heal();
        assert_reads(&patient, original, offset, 64 * KIB);
    }
}

#[test]
fn bad_replies_give_right_bytes_or_an_error() {
    let Some((stage, proxy)) = Stage::with_s3() else { return };
    let (store, original) = (stage.store(BUCKET), stage.layer(0, &noise(1, 5 * MIB)));
    let location = stage.publish(&store, &original);
    let remote = stage.node(&store, "cache", 64 * MIB).0;
    survives_faults(&proxy, remote.clone(), &location, &original);

    let absent = Location::Stored { digest: format!("sha256:{:064}", 0), size: 9000, head: 1, tail: 1 };
    assert_eq!(remote.open(&absent, None).unwrap_err().kind(), ErrorKind::NotFound);
    assert_fails(stage.run(stage.store("s3://absent").check()), "create the bucket");
    proxy.spoil("", usize::MAX, Fault::status("403 Forbidden"));
    assert_fails(stage.run(store.check()), "check AWS_ACCESS_KEY_ID");
}

#[test]
fn a_store_opens_while_it_is_unreachable() {
    let Some(stage) = Stage::enter(&[]) else { return };
    assert_fails(stage.run(stage.store(BUCKET).check()), "Connection refused");
    for location in ["", "s3://", "s3://a?b/c", "s3://bucket/../x", "gs://bucket"] {
        assert_fails(stage.run(aenv_store::Store::open(location)), "set AENV_STORE to");
    }
}
