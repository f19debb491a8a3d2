//! Disks over local layers.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use aenv_block::{Storage, Transport};
use rustix::fs::{FallocateFlags, fallocate};
use uuid::Uuid;

use crate::{
    Random, on_both_transports,
    server::{Disk, SIZE, Server},
    wait_until,
};

on_both_transports!(
    a_disk_matches_a_model,
    requests_and_their_bytes_are_counted,
    attaching_replaces_what_was_read_while_blank,
    a_new_disk_shows_nothing_of_a_released_one,
    killing_the_worker_loses_no_write,
    a_new_keeper_cleans_up_after_a_killed_one,
    a_missing_layer_is_named_and_leaves_nothing,
    stopping_removes_disks_that_are_in_use,
    what_a_disk_has_read_is_not_cached_again,
    writes_stop_short_of_a_full_disk_and_wait_for_room,
    a_write_that_waits_for_room_leaves_no_file_after_a_release,
);

async fn requests_and_their_bytes_are_counted(server: &Server) {
    let disk = server.disk("a", Some(Vec::new())).await;
    let before = server.client.counters().await.unwrap().unwrap();
    disk.file.write_all_at(&[1; 8192], 0).unwrap();
    disk.file.sync_all().unwrap();
    disk.file.read_exact_at(&mut [0; 4096], 1 << 20).unwrap();
    let after = server.client.counters().await.unwrap().unwrap();

    assert_eq!(after.bytes_written - before.bytes_written, 8192);
    let bytes_read = after.bytes_read - before.bytes_read;
    let fuse_requests = after.fuse_requests - before.fuse_requests;
    let ublk_requests = after.ublk_requests - before.ublk_requests;
    if server.transport == Transport::Fuse {
        assert_eq!((fuse_requests, ublk_requests, bytes_read), (3, 0, 4096));
    } else {
        // The kernel may split a device's requests, and read ahead.
        assert!(fuse_requests == 0 && ublk_requests >= 2 && bytes_read >= 4096, "{before:?}, then {after:?}");
    }
}

async fn a_disk_matches_a_model(server: &Server) {
    let mut random = Random(1);
    let mut model = random.bytes(SIZE);
    let mut layers = vec![server.layer(0, &model)];
    let disk = server.disk("a", Some(layers.clone())).await;
    assert!(!server.client.seal(disk.id, Uuid::new_v4()).await.unwrap());
    for round in 0..6 {
        for _ in 0..40 {
            let longest = [100, 10_000, 1 << 20][random.below(3)];
            let (start, length) = (random.below(SIZE - longest - 1024), 1 + random.below(longest));
            if random.below(5) == 0 {
                let (start, length) = (start.next_multiple_of(512), length.next_multiple_of(512));
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fallocate(&disk.file, flags, start as u64, length as u64).unwrap();
                model[start..][..length].fill(0);
            } else {
                model[start..][..length].copy_from_slice(&random.bytes(length));
                disk.file.write_all_at(&model[start..][..length], start as u64).unwrap();
            }
        }
        // Nothing has been synced.
        layers.push(Uuid::new_v4());
        assert!(server.client.seal(disk.id, layers[layers.len() - 1]).await.unwrap());
        assert!(server.flattened(&layers).await == model, "round {round}");
        if round % 2 == 1 {
            let merged = Uuid::new_v4();
            server.client.merge(layers.split_off(1), SIZE as u64, merged).await.unwrap();
            layers.push(merged);
            model[7..10].copy_from_slice(&[round; 3]);
            disk.file.write_all_at(&[round; 3], 7).unwrap();
            server.client.attach(vec![(disk.id, layers.clone())]).await.unwrap();
        }
        disk.assert_holds(&model);
    }
}

async fn attaching_replaces_what_was_read_while_blank(server: &Server) {
    let (disk, bytes) = (server.disk("a", None).await, Random(2).bytes(SIZE));
    let layer = server.layer(0, &bytes);
    let mut start = [1; 8192];
    disk.file.read_exact_at(&mut start, 0).unwrap();
    assert_eq!(start, [0; 8192]);
    server.client.attach(vec![(disk.id, vec![layer])]).await.unwrap();
    disk.assert_holds(&bytes);
}

async fn a_new_disk_shows_nothing_of_a_released_one(server: &Server) {
    for seed in 0..3 {
        let bytes = Random(seed).bytes(SIZE);
        let disk = server.disk("a", Some(vec![server.layer(0, &bytes)])).await;
        disk.assert_holds(&bytes);
        disk.file.write_all_at(b"private", 0).unwrap();
        drop(disk);
        server.client.release("a").await.unwrap();
        assert_eq!(server.device_count(), 0);
        assert_eq!(std::fs::read_dir(server.path("local/writable")).unwrap().count(), 0);
    }
}

async fn killing_the_worker_loses_no_write(server: &Server) {
    const WRITERS: usize = 4;
    let base = Random(3).bytes(SIZE);
    let mut layers = vec![server.layer(0, &base)];
    let disk = Arc::new(server.disk("a", Some(layers.clone())).await);
    let (stop, writes) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let writers = base.chunks(SIZE / WRITERS).enumerate().map(|(index, part)| {
        let (disk, stop, writes, mut part) = (disk.clone(), stop.clone(), writes.clone(), part.to_vec());
        std::thread::spawn(move || {
            let (mut random, origin) = (Random(index as u64), index * part.len());
            while !stop.load(SeqCst) {
                let (start, length) = (random.below(part.len() - (64 << 10)), 1 + random.below(64 << 10));
                // Checked before it is overwritten, so that no loss can be covered up.
                let mut old = vec![0; length];
                disk.file.read_exact_at(&mut old, (origin + start) as u64).unwrap();
                assert!(old == part[start..][..length]);
                part[start..][..length].copy_from_slice(&random.bytes(length));
                disk.file.write_all_at(&part[start..][..length], (origin + start) as u64).unwrap();
                // Sends it past a device's page cache.
                disk.file.sync_data().unwrap();
                rustix::fs::fadvise(&disk.file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
                writes.fetch_add(1, SeqCst);
            }
            part
        })
    });
    let writers = Vec::from_iter(writers);
    let progress = || {
        let goal = writes.load(SeqCst) + 60;
        wait_until("the writers go on", || writes.load(SeqCst) >= goal || writers.iter().any(|it| it.is_finished()));
    };
    let mut seal = async || {
        let blob = Uuid::new_v4();
        layers.extend(server.client.seal(disk.id, blob).await.unwrap().then_some(blob));
    };
    for round in 0..6 {
        progress();
        server.kill_worker().await;
        if round % 2 == 1 {
            seal().await;
        }
    }
    progress();
    stop.store(true, SeqCst);
    let model = Vec::from_iter(writers.into_iter().flat_map(|writer| writer.join().unwrap()));
    seal().await;
    disk.assert_holds(&model);
    assert!(server.flattened(&layers).await == model);
}

async fn a_new_keeper_cleans_up_after_a_killed_one(server: &Server) {
    drop(server.disk("a", Some(Vec::new())).await);
    server.kill_keeper_and_worker();
    assert_eq!(Vec::from_iter(server.client.owners().await.unwrap()), ["a"]);
    assert_eq!(Vec::from_iter(server.client.failed_disks().await.unwrap()), ["a"]);
    server.client.release("a").await.unwrap();
    assert_eq!(server.device_count(), 0);
}

async fn a_missing_layer_is_named_and_leaves_nothing(server: &Server) {
    let layer = Uuid::new_v4();
    let error = server.client.open_device("a", SIZE as u64, Some(vec![layer])).await.unwrap_err();
    assert!(error.to_string().contains(&layer.to_string()), "{error}");
    assert!(server.client.open_device("a", 100, Some(Vec::new())).await.is_err());
    assert!(server.client.owners().await.unwrap().is_empty());
}

async fn stopping_removes_disks_that_are_in_use(server: &Server) {
    let disk = server.disk("a", Some(Vec::new())).await;
    disk.file.write_all_at(b"unsynced", 0).unwrap();
    std::mem::forget(disk);
}

async fn writes_stop_short_of_a_full_disk_and_wait_for_room(server: &Server) {
    let writable = server.path("local/writable");
    rustix::mount::mount("tmpfs", &writable, "tmpfs", rustix::mount::MountFlags::empty(), c"size=16M").unwrap();
    std::fs::write(writable.join("filler"), vec![0; 12 << 20]).unwrap();
    let disk = server.disk("a", Some(Vec::new())).await;
    let bytes = Random(6).bytes(SIZE);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| disk.file.write_all_at(&bytes, 0).and_then(|()| disk.file.sync_data()));
        wait_until("a write finds no room", || server.log().contains("No space left"));
        let free = rustix::fs::statvfs(&writable).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
        let has_waited = !writer.is_finished();
        std::fs::remove_file(writable.join("filler")).unwrap();
        writer.join().unwrap().unwrap();
        assert!(has_waited && free > 512 << 10, "{free}");
    });
    disk.assert_holds(&bytes);
    assert!(server.client.failed_disks().await.unwrap().is_empty());
    rustix::mount::unmount(&writable, rustix::mount::UnmountFlags::DETACH).unwrap();
}

async fn a_write_that_waits_for_room_leaves_no_file_after_a_release(server: &Server) {
    let writable = server.path("local/writable");
    rustix::mount::mount("tmpfs", &writable, "tmpfs", rustix::mount::MountFlags::empty(), c"size=1M").unwrap();
    let Disk { file, .. } = server.disk("a", Some(Vec::new())).await;
    let writer = std::thread::spawn(move || file.write_all_at(&vec![1; 2 << 20], 0).and_then(|()| file.sync_data()));
    wait_until("a write finds no room", || server.log().contains("No space left"));
    server.client.release("a").await.unwrap();
    assert!(writer.join().unwrap().is_err());
    let left = std::fs::read_dir(&writable).unwrap().count();
    rustix::mount::unmount(&writable, rustix::mount::UnmountFlags::DETACH).unwrap();
    assert_eq!(left, 0);
}

async fn what_a_disk_has_read_is_not_cached_again(server: &Server) {
    let disk = server.disk("a", Some(vec![server.layer(0, &Random(4).bytes(SIZE))])).await;
    disk.file.read_exact_at(&mut vec![0; SIZE], 0).unwrap();
    wait_until("the disk has no cached page", || {
        let mut resident = [0u8; SIZE / 4096];
        let (protection, flags) = (rustix::mm::ProtFlags::READ, rustix::mm::MapFlags::PRIVATE);
        // SAFETY: the mapping is new, is never touched and ends here, and `resident` has a byte for each of its pages.
        unsafe {
            let mapping = rustix::mm::mmap(std::ptr::null_mut(), SIZE, protection, flags, &disk.file, 0).unwrap();
            assert_eq!(libc::mincore(mapping, SIZE, resident.as_mut_ptr()), 0);
            rustix::mm::munmap(mapping, SIZE).unwrap();
        }
        resident.iter().all(|flags| flags & 1 == 0)
    });
}

/// The kernel fails a request for which a worker that is being killed would have to fault a page in.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn one_short_request_readies_its_thread_for_the_longest() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    // With these, a thread's first page maps its whole buffer.
    let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    let has_huge_pages = setting.contains("[always]");
    let disk = server.disk("a", Some(Vec::new())).await;
    let before = server.worker_kib();
    disk.file.read_exact_at(&mut [0; 512], 0).unwrap();
    let after = server.worker_kib();
    assert!(has_huge_pages || after >= before + 512, "from {before} to {after} KiB");
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_host_does_not_parse_a_partition_table() {
    let Some(server) = Server::start(Transport::Ublk).await else { return };
    let mut table = [0; 512];
    // One Linux partition of 8 sectors at sector 8.
    (table[450], table[454], table[458], table[510], table[511]) = (0x83, 8, 8, 0x55, 0xaa);
    let Disk { path, .. } = server.disk("a", Some(vec![server.layer(0, &table)])).await;
    assert!(!Path::new(&format!("{}p1", path.display())).exists());
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_write_back_that_failed_prevents_sealing_even_if_another_heard_of_it() {
    let Some(server) = Server::start(Transport::Ublk).await else { return };
    let writable = server.path("local/writable");
    rustix::mount::mount("tmpfs", &writable, "tmpfs", rustix::mount::MountFlags::empty(), c"size=1M").unwrap();
    let disk = server.disk("a", Some(Vec::new())).await;
    disk.file.write_all_at(&vec![1; 2 << 20], 0).unwrap();
    server.client.abandon("a").await.unwrap();
    assert!(disk.file.sync_data().is_err());
    for _ in 0..2 {
        let error = server.client.seal(disk.id, Uuid::new_v4()).await.unwrap_err();
        assert!(error.to_string().contains("lost a write"), "{error}");
        server.kill_worker().await;
    }
    rustix::mount::unmount(&writable, rustix::mount::UnmountFlags::DETACH).unwrap();
    server.stop().await;
}

/// It takes all of the host's slots, so it is not for a host that has other uses, or beside other tests.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn disks_use_fuse_while_no_device_slot_is_free() {
    if std::env::var_os("AENV_TEST_LAB").is_none() {
        return eprintln!("skipped: `scripts/test lab` runs this test");
    }
    let Some(server) = Server::start(Transport::Auto).await else { return };
    let limit = "/sys/module/ublk_drv/parameters/ublks_max";
    let usual = std::fs::read(limit).unwrap();
    std::fs::write(limit, "2").unwrap();
    let bytes = Random(5).bytes(4096);
    let layers = Some(vec![server.layer(0, &bytes)]);
    for owner in 0..10 {
        server.disk(&owner.to_string(), layers.clone()).await.assert_holds(&bytes);
    }
    if server.device_count() == 10 {
        std::fs::write(limit, usual).unwrap();
        server.stop().await;
        return eprintln!("skipped: this kernel does not limit root's ublk devices");
    }
    assert_eq!(server.device_count(), 2);
    assert_eq!(server.log().matches("ublks_max").count(), 1);
    server.client.release("0").await.unwrap();
    wait_until("the slot is free", || File::open("/sys/class/ublk-char/ublkc0").is_err());
    server.disk("again", layers.clone()).await;
    assert_eq!(server.device_count(), 2);

    server.client.configure(Storage { transport: Transport::Ublk, ..server.storage() }).await.unwrap();
    let error = server.client.open_device("refused", SIZE as u64, layers).await.unwrap_err();
    assert!(error.to_string().contains("no slot is free"), "{error}");
    assert!(!server.client.owners().await.unwrap().contains("refused"));
    std::fs::write(limit, usual).unwrap();
    server.stop().await;
}
