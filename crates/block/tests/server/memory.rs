//! Memory images and sinks, which are always FUSE files.

use std::{collections::BTreeSet, fs, os::unix::fs::FileExt, path::Path};

use aenv_block::{Kind, Transport};
use rustix::mm::{MapFlags, ProtFlags};
use uuid::Uuid;

use crate::{
    Random,
    server::{SIZE, Server},
};

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn owners_of_the_same_memory_share_one_file_until_the_last_is_released() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let (client, bytes) = (&server.client, Random(1).bytes(SIZE));
    let layer = server.layer(0, &bytes);
    let open = |owner, layers| client.open(owner, Kind::Memory, SIZE as u64, layers);
    let (first, second) = tokio::try_join!(open("a", Some(vec![layer])), open("b", Some(vec![layer]))).unwrap();
    assert_eq!(first, second);
    let blank = open("c", None).await.unwrap();
    assert_ne!(blank, open("c", None).await.unwrap());
    assert!(fs::read(client.path(blank)).is_err());

    client.release("a").await.unwrap();
    server.kill_worker().await;
    assert!(fs::read(client.path(first)).unwrap() == bytes);
    client.release("b").await.unwrap();
    assert!(!client.path(first).exists());
    client.attach(vec![(blank, vec![layer])]).await.unwrap();
    assert!(fs::read(client.path(blank)).unwrap() == bytes);
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn owners_that_come_and_go_together_are_all_recorded() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let client = &server.client;
    let layers = vec![server.layer(0, &[1; 4096])];
    let come_and_go = async |group: &str| {
        for number in 0..20 {
            let owner = format!("{group}{number}");
            client.open(&owner, Kind::Memory, SIZE as u64, Some(layers.clone())).await.unwrap();
            if number < 19 {
                client.release(&owner).await.unwrap();
            }
        }
    };
    tokio::join!(come_and_go("a"), come_and_go("b"), come_and_go("c"), come_and_go("d"));
    server.kill_worker().await;
    assert_eq!(Vec::from_iter(client.owners().await.unwrap()), ["a19", "b19", "c19", "d19"]);
    assert_eq!(fs::read_dir(server.path("run/exports")).unwrap().count(), 1);
    let record = fs::read_dir(server.path("run/exports")).unwrap().next().unwrap().unwrap();
    assert!(record.metadata().unwrap().len() < 1500, "the file keeps every change");
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_change_of_owners_that_was_cut_short_spoils_no_other() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let client = &server.client;
    let layers = vec![server.layer(0, &[1; 4096])];
    let open = |owner| client.open(owner, Kind::Memory, SIZE as u64, Some(layers.clone()));
    let shared = open("a").await.unwrap();
    open("b").await.unwrap();
    open("torn").await.unwrap();
    let record = fs::File::options().write(true).open(server.path(&format!("run/exports/{shared}"))).unwrap();
    record.set_len(record.metadata().unwrap().len() - 3).unwrap();

    server.kill_worker().await;
    open("c").await.unwrap();
    client.release("a").await.unwrap();
    server.kill_worker().await;
    assert_eq!(Vec::from_iter(client.owners().await.unwrap()), ["b", "c"]);
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_record_that_cannot_be_written_yet_holds_up_no_other_export() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let client = &server.client;
    let layers = vec![server.layer(0, &[1; 4096])];
    let open = |owner| client.open(owner, Kind::Memory, SIZE as u64, Some(layers.clone()));
    let shared = open("first").await.unwrap();
    // Opening a pipe waits for its other end.
    let pipe = server.path(&format!("run/exports/{shared}"));
    fs::rename(&pipe, server.path("record")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();

    let others = async {
        while !client.owners().await.unwrap().contains("held") {}
        client.open("other", Kind::Disk, SIZE as u64, Some(layers.clone())).await.unwrap();
        client.release("other").await.unwrap();
        fs::read_to_string(&pipe).unwrap()
    };
    let (held, record) = tokio::join!(open("held"), others);
    fs::rename(server.path("record"), &pipe).unwrap();
    assert_eq!(held.unwrap(), shared);
    assert!(record.contains("held"));
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn closing_memory_frees_its_cached_pages_without_the_help_of_its_name() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let layers = vec![server.layer(0, &[1; 4096])];
    let memory = server.client.open("a", Kind::Memory, SIZE as u64, Some(layers)).await.unwrap();
    // While it is open, dropping its name frees nothing.
    let file = fs::File::open(server.client.path(memory)).unwrap();
    file.read_exact_at(&mut vec![0; SIZE], 0).unwrap();
    // The thread that has answered the last read may hold the export a moment longer.
    server.kill_worker().await;
    server.client.release("a").await.unwrap();
    assert!(file.read_exact_at(&mut [0; 4096], 0).is_err());
    drop(file);
    server.stop().await;
}

/// Touches `pages` through a private mapping, checks their bytes, and returns the pages that the kernel then has cached.
fn cached_after_touching(path: &Path, pages: &BTreeSet<usize>, expected: &[u8]) -> BTreeSet<usize> {
    let file = fs::File::open(path).unwrap();
    let mut resident = [0u8; SIZE / 4096];
    // SAFETY: the mapping is new and ends here, its file never changes, and `resident` has a byte for each of its pages.
    unsafe {
        let mapping =
            rustix::mm::mmap(std::ptr::null_mut(), SIZE, ProtFlags::READ, MapFlags::PRIVATE, &file, 0).unwrap();
        let bytes = std::slice::from_raw_parts(mapping.cast::<u8>(), SIZE);
        for page in pages {
            assert!(bytes[page * 4096..][..4096] == expected[page * 4096..][..4096], "page {page}");
        }
        assert_eq!(libc::mincore(mapping, SIZE, resident.as_mut_ptr()), 0);
        rustix::mm::munmap(mapping, SIZE).unwrap();
    }
    (0..resident.len()).filter(|page| resident[*page] & 1 != 0).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn memory_without_read_ahead_caches_only_what_is_touched_and_affects_no_other() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let client = &server.client;
    let bytes = Random(3).bytes(SIZE);
    let layers = vec![server.layer(0, &bytes)];
    let exact = client.open_without_read_ahead("a", SIZE as u64, layers.clone()).await.unwrap();
    server.kill_worker().await;
    let plain = client.open("b", Kind::Memory, SIZE as u64, Some(layers)).await.unwrap();

    // Scattered pages, and a run that would start a sequential read-ahead.
    let touched: BTreeSet<_> = (50..1000).step_by(100).chain(1200..1400).collect();
    assert_eq!(cached_after_touching(&client.path(exact), &touched, &bytes), touched);
    assert!(cached_after_touching(&client.path(plain), &touched, &bytes).len() > touched.len() + 200);
    assert!(fs::read(client.path(exact)).unwrap() == bytes);
    assert_eq!(client.failure("a").await.unwrap(), None);
    server.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_sink_records_exactly_what_was_written_including_zeros() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let mut model = Random(2).bytes(SIZE);
    let layers = [server.layer(0, &model), Uuid::new_v4()];
    let sink = server.client.open("a", Kind::Sink, SIZE as u64, Some(Vec::new())).await.unwrap();
    fs::File::options().write(true).open(server.client.path(sink)).unwrap().write_all_at(&[0; 4096], 8192).unwrap();
    model[8192..][..4096].fill(0);
    assert!(server.client.seal(sink, layers[1]).await.unwrap());
    assert!(server.flattened(&layers).await == model);
    server.stop().await;
}
