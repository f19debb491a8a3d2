//! What guests and the node are told when something fails.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    thread::{self, JoinHandle},
    time::Duration,
};

use aenv_block::{Error, ErrorKind, Kind, Transport};
use rustix::{
    fs::{FallocateFlags, fallocate},
    process::Uid,
};
use uuid::Uuid;

use crate::{
    on_both_transports,
    remote::{move_to_store, noise},
    server::{SIZE, Server},
    wait_until,
};

on_both_transports!(
    a_failed_read_waits_until_its_owner_is_abandoned,
    a_failed_write_or_discard_waits_until_its_owner_is_abandoned,
    a_disk_that_the_next_worker_cannot_open_is_reported,
);

/// Where [`damaged_layer`] cannot be read.
const DAMAGE: u64 = 4 << 20;

#[track_caller]
fn kind<T>(result: anyhow::Result<T>) -> ErrorKind {
    result.err().unwrap().downcast_ref::<Error>().unwrap().kind()
}

/// Opens a file as a hypervisor does, under a user of its own. A device is the same for every user.
fn open_as(user: u32, path: PathBuf) -> File {
    let open = move || {
        if !path.starts_with("/dev") {
            rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
        }
        File::options().read(true).write(true).open(path).unwrap()
    };
    thread::spawn(open).join().unwrap()
}

fn read_in_background(file: &File, offset: u64) -> JoinHandle<io::Result<()>> {
    let file = file.try_clone().unwrap();
    thread::spawn(move || file.read_exact_at(&mut [0; 512], offset))
}

/// A stored layer with one flipped bit, in the page at [`DAMAGE`].
async fn damaged_layer(server: &Server) -> Uuid {
    let mut bytes = noise(1);
    let mark = b"the page to damage";
    bytes[DAMAGE as usize + 100..][..mark.len()].copy_from_slice(mark);
    let layer = server.layer(0, &bytes);
    move_to_store(server, &[layer]).await;
    let only_entry = |directory| fs::read_dir(directory).unwrap().next().unwrap().unwrap().path();
    let path = only_entry(only_entry(server.path("store/blobs")));
    let mut stored = fs::read(&path).unwrap();
    let position = stored.windows(mark.len()).position(|window| window == mark).unwrap();
    stored[position] ^= 1;
    fs::write(path, stored).unwrap();
    layer
}

async fn wait_for_failed(server: &Server, expected: &[&str]) {
    let failed = || tokio::runtime::Handle::current().block_on(server.client.failed_disks()).unwrap();
    wait_until("the owners are reported", || tokio::task::block_in_place(failed).len() >= expected.len());
    assert_eq!(Vec::from_iter(server.client.failed_disks().await.unwrap()), expected);
}

async fn assert_unanswered<T>(request: &JoinHandle<T>) {
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert!(!request.is_finished());
}

async fn a_failed_read_waits_until_its_owner_is_abandoned(server: &Server) {
    let client = &server.client;
    let layers = vec![damaged_layer(server).await];
    let disk = open_as(1001, server.disk("a", Some(layers.clone())).await.path);
    let mut modules = Vec::new();
    for (owner, user) in [("b", 1002), ("c", 1003)] {
        let export = client.open(owner, Kind::ReadOnlyDisk, SIZE as u64, Some(layers.clone())).await.unwrap();
        modules.push(open_as(user, client.path(export)));
    }
    let readers = [read_in_background(&disk, DAMAGE), read_in_background(&modules[0], DAMAGE)];
    wait_for_failed(server, &["a", "b"]).await;
    server.kill_worker().await;
    wait_for_failed(server, &["a", "b"]).await;
    modules[1].read_exact_at(&mut [0; 512], 0).unwrap();

    for (owner, reader) in ["a", "b"].into_iter().zip(readers) {
        assert_unanswered(&reader).await;
        client.abandon(owner).await.unwrap();
        assert!(reader.join().unwrap().is_err());
        let cause = client.fault(owner).await.unwrap().unwrap();
        assert_eq!(cause.kind(), ErrorKind::Damaged);
        assert!(cause.to_string().contains("checksum"), "{cause}");
    }
    assert_eq!(client.failure("c").await.unwrap(), None);
}

async fn a_failed_write_or_discard_waits_until_its_owner_is_abandoned(server: &Server) {
    let mut writers = Vec::new();
    for owner in ["discards", "writes"] {
        let disk = server.disk(owner, Some(Vec::new())).await;
        writers.push(open_as(1001, disk.path));
    }
    // Every write to the layers' files now fails, and not for want of room.
    server.limit_file_size(4096);
    let [discards, writes] = writers.try_into().unwrap();
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let discard = thread::spawn(move || fallocate(&discards, flags, 0, 4096).map_err(io::Error::from));
    let write = thread::spawn(move || writes.write_all_at(&[1; 4096], 0).and_then(|()| writes.sync_data()));
    wait_for_failed(server, &["discards", "writes"]).await;
    for (owner, request) in [("discards", discard), ("writes", write)] {
        assert_unanswered(&request).await;
        assert!(server.client.failure(owner).await.unwrap().unwrap().contains("File too large"));
        server.client.release(owner).await.unwrap();
        assert!(request.join().unwrap().is_err());
    }
}

async fn a_disk_that_the_next_worker_cannot_open_is_reported(server: &Server) {
    let layer = server.layer(0, &noise(2));
    let disk = open_as(1001, server.disk("a", Some(vec![layer])).await.path);
    fs::remove_file(server.blobs.path(layer)).unwrap();
    server.kill_worker().await;
    let reader = read_in_background(&disk, DAMAGE);
    wait_for_failed(server, &["a"]).await;
    assert_unanswered(&reader).await;
    server.client.abandon("a").await.unwrap();
    assert!(reader.join().unwrap().is_err());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn of_those_who_share_memory_only_those_who_touch_the_damage_fail() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let client = &server.client;
    let layer = damaged_layer(&server).await;
    let mut memories = Vec::new();
    for (owner, user) in [("a", 1001), ("b", 1002), ("c", 1003)] {
        let memory = client.open(owner, Kind::Memory, SIZE as u64, Some(vec![layer])).await.unwrap();
        memories.push(open_as(user, client.path(memory)));
        open_as(user, server.disk(owner, None).await.path);
    }
    server.kill_worker().await;
    // The kernel reads ahead into the damage.
    memories[2].read_exact_at(&mut vec![0; DAMAGE as usize], 0).unwrap();
    assert!(client.failed_disks().await.unwrap().is_empty());

    let first = read_in_background(&memories[0], DAMAGE);
    wait_for_failed(&server, &["a"]).await;
    let second = read_in_background(&memories[1], DAMAGE);
    assert_unanswered(&first).await;
    client.abandon("a").await.unwrap();
    assert!(first.join().unwrap().is_err());
    wait_for_failed(&server, &["a", "b"]).await;
    assert_unanswered(&second).await;
    client.release("b").await.unwrap();
    assert!(second.join().unwrap().is_err());

    memories[2].read_exact_at(&mut [0; 4096], DAMAGE + 4096).unwrap();
    assert_eq!(client.failure("c").await.unwrap(), None);
    drop(memories);
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn requests_wait_when_both_processes_die() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let disk = open_as(1001, server.disk("a", Some(Vec::new())).await.path);
    server.kill_keeper_and_worker();
    let reader = read_in_background(&disk, 0);
    wait_for_failed(&server, &["a"]).await;
    assert_unanswered(&reader).await;
    server.client.abandon("a").await.unwrap();
    assert!(reader.join().unwrap().is_err());
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn only_missing_or_corrupt_data_is_damage() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let client = &server.client;
    let layer = damaged_layer(&server).await;
    let open = |layer| client.open("a", Kind::Memory, SIZE as u64, Some(vec![layer]));
    assert_eq!(kind(client.read(layer).await), ErrorKind::Damaged);
    assert_eq!(kind(open(Uuid::new_v4()).await), ErrorKind::Damaged);
    assert_eq!(kind(client.open_device("a", 100, Some(Vec::new())).await), ErrorKind::Other);

    fs::rename(server.path("store"), server.path("away")).unwrap();
    assert_eq!(kind(open(layer).await), ErrorKind::Unavailable);
    server.kill_worker().await;
    assert_eq!(kind(open(layer).await), ErrorKind::Unavailable);
    fs::rename(server.path("away"), server.path("store")).unwrap();
    fs::rename(server.path("store/blobs"), server.path("away")).unwrap();
    assert_eq!(kind(open(layer).await), ErrorKind::Damaged);
    fs::rename(server.path("away"), server.path("store/blobs")).unwrap();

    let descriptors = server.limit_descriptors(3);
    assert_eq!(kind(open(layer).await), ErrorKind::Unavailable);
    assert_eq!(kind(client.open("a", Kind::Memory, SIZE as u64, None).await), ErrorKind::Unavailable);
    server.limit_descriptors(descriptors);
    open(layer).await.unwrap();
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_mount_point_of_a_store_is_not_taken_for_a_new_store() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let client = &server.client;
    client.upload(server.layer(0, &[1; 512])).await.unwrap();
    fs::rename(server.path("store"), server.path("away")).unwrap();
    fs::create_dir(server.path("store")).unwrap();

    let layer = server.layer(0, &[2; 512]);
    assert_eq!(kind(client.upload(layer).await), ErrorKind::Unavailable);
    server.kill_worker().await;
    let refusal = client.upload(layer).await.unwrap_err().to_string();
    assert_eq!(fs::read_dir(server.path("store")).unwrap().count(), 0);

    let (_, note) = refusal.split_once("if it is lost for good, delete ").unwrap();
    fs::remove_file(note).unwrap();
    client.upload(layer).await.unwrap();
    assert!(server.path("store/version").exists());
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_stopped_server_is_unavailable_and_afterwards_only_cleans_up() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let client = &server.client;
    server.disk("old", None).await;
    server.stop_worker();
    let (checked, opened, released) =
        tokio::join!(client.check(), client.open("new", Kind::Memory, SIZE as u64, None), client.release("old"));
    let sealed = client.seal(1, Uuid::new_v4()).await;
    server.continue_worker();
    assert_eq!([kind(checked), kind(opened), kind(released), kind(sealed)], [ErrorKind::Unavailable; 4]);

    let owners = || tokio::runtime::Handle::current().block_on(client.owners()).unwrap();
    wait_until("the release has been carried out", || !tokio::task::block_in_place(owners).contains("old"));
    assert!(client.owners().await.unwrap().is_empty());
    server.stop().await;
}
