//! Layers and blobs that are in a store.

use std::{
    fs,
    io::Write,
    os::unix::fs::{FileExt, MetadataExt},
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
};

use aenv_block::{Kind, Storage, Transport};
use uuid::Uuid;

use crate::{
    Random,
    bucket::Bucket,
    on_both_transports,
    server::{SIZE, Server},
    wait_until,
};

on_both_transports!(
    a_stalled_store_holds_up_only_those_who_need_it,
    forgotten_layers_outlast_a_takeover,
    releasing_does_not_wait_for_a_stalled_store,
    layers_that_open_after_a_release_leave_no_file,
);

pub async fn move_to_store(server: &Server, blobs: &[Uuid]) {
    for &blob in blobs {
        let location = server.client.upload(blob).await.unwrap();
        server.client.locate(vec![(blob, location, None)]).await.unwrap();
        fs::remove_file(server.blobs.path(blob)).unwrap();
    }
}

/// Leaves `blobs` only in a bucket.
async fn move_to_bucket(server: &Server, blobs: &[Uuid]) -> (Arc<Bucket>, Storage) {
    move_to_store(server, blobs).await;
    let (bucket, storage) = Bucket::serve(server.storage());
    server.client.configure(storage.clone()).await.unwrap();
    (bucket, storage)
}

/// Bytes that do not compress, so that opening their layer fetches little of them.
pub fn noise(seed: u64) -> Vec<u8> {
    let mut block = vec![0; 8192];
    let mut random = Random(seed);
    block.fill_with(|| random.below(256) as u8);
    let mut bytes = block.repeat(SIZE / block.len());
    bytes.chunks_mut(512).for_each(|sector| sector[..8].copy_from_slice(&random.below(1 << 31).to_le_bytes()));
    bytes
}

async fn a_stalled_store_holds_up_only_those_who_need_it(server: &Server) {
    let (mut model, remote_memory, local) = (noise(1), noise(2), Random(3).bytes(SIZE));
    let top = Random(4).bytes(8192);
    let layers = [server.layer(0, &model), server.layer(4096, &top), server.layer(0, &remote_memory)];
    model[4096..][..8192].copy_from_slice(&top);
    let (bucket, _) = move_to_bucket(server, &layers).await;
    let open_memory = |layer| server.client.open("a", Kind::Memory, SIZE as u64, Some(vec![layer]));
    let memory = Arc::new(fs::File::open(server.client.path(open_memory(layers[2]).await.unwrap())).unwrap());

    bucket.stalled.store(true, SeqCst);
    let disk = Arc::new(server.disk("a", Some(layers[..2].to_vec())).await);
    // Each layer asks for no more than its two ends.
    wait_until("both layers are being opened", || bucket.waiting.load(SeqCst) > 2);
    // More than there are threads to serve them, and than the kernel lets read ahead by default.
    let readers = (0..200).map(|index| {
        let (disk, memory, offset) = (disk.clone(), memory.clone(), (1 << 20) + index / 2 * (64 << 10));
        let expected = [&model, &remote_memory][index % 2][offset..][..4096].to_vec();
        thread::spawn(move || {
            let mut page = vec![0; 4096];
            [&disk.file, &*memory][index % 2].read_exact_at(&mut page, offset as u64).unwrap();
            page == expected
        })
    });
    let readers = Vec::from_iter(readers);
    let writer = disk.clone();
    let writer = thread::spawn(move || writer.file.write_all_at(b"across two sectors", 500_220).unwrap());
    model[500_220..][..18].copy_from_slice(b"across two sectors");

    let layer = server.layer(0, &local);
    server.disk("b", Some(vec![layer])).await.assert_holds(&local);
    assert!(fs::read(server.client.path(open_memory(layer).await.unwrap())).unwrap() == local);
    assert!(!writer.is_finished());

    bucket.stalled.store(false, SeqCst);
    assert!(readers.into_iter().all(|reader| reader.join().unwrap()));
    writer.join().unwrap();
    disk.assert_holds(&model);
    assert_eq!(server.client.failure("a").await.unwrap(), None);
}

async fn forgotten_layers_outlast_a_takeover(server: &Server) {
    let mut model = noise(5);
    let layer = server.layer(0, &model);
    move_to_bucket(server, &[layer]).await;
    let disk = server.disk("a", None).await;
    server.client.attach(vec![(disk.id, vec![layer])]).await.unwrap();
    disk.file.write_all_at(b"kept", 1 << 20).unwrap();
    model[1 << 20..][..4].copy_from_slice(b"kept");
    server.client.forget(vec![layer]).await.unwrap();
    server.kill_worker().await;
    disk.assert_holds(&model);
    assert!(server.client.read(layer).await.is_err());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_read_by_root_fails_at_once_and_is_explained() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let layer = server.layer(0, &noise(6));
    move_to_bucket(&server, &[layer]).await;
    fs::rename(server.path("store/blobs"), server.path("away")).unwrap();
    assert!(server.client.open("c", Kind::Memory, SIZE as u64, Some(vec![layer])).await.is_err());
    let (disk, _other) = (server.disk("a", Some(vec![layer])).await, server.disk("b", Some(Vec::new())).await);
    assert!(disk.file.read_exact_at(&mut [0; 512], 0).is_err());
    let reason = server.client.failure("a").await.unwrap().unwrap();
    assert!(reason.contains(&layer.to_string()) && reason.contains("s3://bucket"), "{reason}");
    assert_eq!(server.client.failure("b").await.unwrap(), None);
    assert_eq!(Vec::from_iter(server.client.owners().await.unwrap()), ["a", "b"]);
    fs::rename(server.path("away"), server.path("store/blobs")).unwrap();
    // A read may yet join a fetch that began before the blobs were back, and share its failure.
    wait_until("the layer is back", || disk.file.read_exact_at(&mut [0; 512], 0).is_ok());
    disk.assert_holds(&noise(6));
    server.stop().await;
}

async fn releasing_does_not_wait_for_a_stalled_store(server: &Server) {
    let layer = server.layer(0, &noise(7));
    let (bucket, _) = move_to_bucket(server, &[layer]).await;
    let disk = server.disk("a", Some(vec![layer])).await;
    disk.file.read_exact_at(&mut [0; 512], 0).unwrap();
    bucket.stalled.store(true, SeqCst);
    let reader = thread::spawn(move || drop(disk.file.read_exact_at(&mut [0; 512], 4 << 20)));
    wait_until("the read has reached the store", || bucket.waiting.load(SeqCst) > 0);
    server.client.release("a").await.unwrap();
    assert_eq!(server.device_count(), 0);
    bucket.stalled.store(false, SeqCst);
    reader.join().unwrap();
}

async fn layers_that_open_after_a_release_leave_no_file(server: &Server) {
    let layer = server.layer(0, &noise(8));
    let (bucket, _) = move_to_bucket(server, &[layer]).await;
    bucket.stalled.store(true, SeqCst);
    let disk = server.disk("a", Some(vec![layer])).await;
    let reads = async || server.client.counters().await.unwrap().unwrap().bytes_read;
    let before = reads().await;
    let reader = thread::spawn(move || drop(disk.file.read_exact_at(&mut [0; 512], 0)));
    while reads().await == before {
        tokio::task::yield_now().await;
    }
    wait_until("the layer is being opened", || bucket.waiting.load(SeqCst) > 0);
    server.client.release("a").await.unwrap();
    bucket.stalled.store(false, SeqCst);
    reader.join().unwrap();
    assert_eq!(fs::read_dir(server.path("local/writable")).unwrap().count(), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn blobs_are_read_fetched_and_merged_wherever_they_are() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let (client, mut model, small, merged) = (&server.client, noise(8), Uuid::new_v4(), Uuid::new_v4());
    server.blobs.create(small, |mut file| file.write_all(b"small\0\xff\n")).unwrap();
    assert_eq!(client.read(small).await.unwrap(), b"small\0\xff\n");
    let layers = vec![server.layer(0, &model), server.layer(512, &[7; 512])];
    model[512..1024].fill(7);
    let (bucket, _) = move_to_bucket(&server, &[small, layers[0]]).await;
    assert_eq!(client.read(small).await.unwrap(), b"small\0\xff\n");
    for record in ["run/storage".to_owned(), format!("run/locations/{small}")] {
        assert_eq!(fs::metadata(server.path(&record)).unwrap().mode() & 0o777, 0o600);
    }

    bucket.stalled.store(true, SeqCst);
    client.fetch(layers.clone()).await.unwrap();
    bucket.stalled.store(false, SeqCst);
    let used = || tokio::runtime::Handle::current().block_on(client.cache_status()).unwrap().used;
    wait_until("the layer is cached", || tokio::task::block_in_place(used) >= SIZE as u64);
    client.merge(layers, SIZE as u64, merged).await.unwrap();
    assert!(server.flattened(&[merged]).await == model);
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_slow_request_is_not_given_up_on_while_the_server_answers_others() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let layer = server.layer(0, &noise(10));
    let (bucket, _) = move_to_bucket(&server, &[layer]).await;
    bucket.stalled.store(true, SeqCst);
    let stall = async {
        // Longer than the silence after which a request fails.
        tokio::time::sleep(std::time::Duration::from_secs(13)).await;
        bucket.stalled.store(false, SeqCst);
    };
    tokio::join!(server.client.open("a", Kind::Memory, SIZE as u64, Some(vec![layer])), stall).0.unwrap();
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn new_settings_reach_open_disks_or_are_refused() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let (client, model) = (&server.client, noise(9));
    let layer = server.layer(0, &model);
    let (old_bucket, _) = move_to_bucket(&server, &[layer]).await;
    let disk = server.disk("a", Some(vec![layer])).await;
    disk.file.read_exact_at(&mut [0; 512], 0).unwrap();

    let (_, storage) = Bucket::serve(Storage { cache_size: 32 << 20, ..server.storage() });
    client.configure(storage.clone()).await.unwrap();
    old_bucket.stalled.store(true, SeqCst);
    for (storage, complaint) in [
        (server.storage(), "aenv stop"),
        (Storage { cache: server.path("worker/cache"), ..storage.clone() }, "cannot open the cache"),
        (Storage { environment: [("AWS_A=B".into(), String::new())].into(), ..storage }, "AWS_A=B"),
    ] {
        let error = client.configure(storage).await.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    assert_eq!(client.cache_status().await.unwrap().bound, 32 << 20);
    disk.assert_holds(&model);
    drop(disk);
    server.stop().await;
}
