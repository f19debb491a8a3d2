//! Memory images and sinks, which are always FUSE files.

use std::{fs, os::unix::fs::FileExt};

use aenv_block::{Kind, Transport};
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
