//! Several disks in the windows of one file.

use std::{fs::File, num::NonZeroU64, os::unix::fs::FileExt};

use aenv_block::{Kind, Transport};
use uuid::Uuid;

use crate::{
    Random,
    server::{SIZE, Server},
};

const STRIDE: NonZeroU64 = NonZeroU64::new(1 << 40).unwrap();

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn each_window_is_a_disk_of_its_own_whichever_worker_serves_it() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let client = &server.client;
    let mut random = Random(1);
    let mut models = [random.bytes(SIZE), random.bytes(SIZE)];
    let bottoms = models.each_ref().map(|model| server.layer(0, model));
    let frame = client.open("a", Kind::ReadOnlyDisk, 3 * STRIDE.get(), None).await.unwrap();
    let open = || client.open_windows("a", frame, STRIDE, bottoms.map(|layer| (SIZE as u64, vec![layer])).into());
    let disks = open().await.unwrap();
    let file = File::options().read(true).write(true).open(client.path(frame)).unwrap();

    for round in 0..40 {
        if round == 20 {
            server.kill_worker().await;
            assert_eq!(open().await.unwrap(), disks);
        }
        let window = random.below(2);
        let offset = random.below(SIZE - 4096);
        let bytes = random.bytes(4096);
        file.write_all_at(&bytes, window as u64 * STRIDE.get() + offset as u64).unwrap();
        models[window][offset..][..4096].copy_from_slice(&bytes);
    }
    // Past the end of a disk, and in a window that has none.
    for offset in [SIZE as u64, 2 * STRIDE.get()] {
        assert!(file.write_all_at(&[1; 512], offset).is_err());
        let mut gap = [1; 512];
        file.read_exact_at(&mut gap, offset).unwrap();
        assert_eq!(gap, [0; 512]);
    }
    assert!(client.failed_disks().await.unwrap().is_empty());

    for (window, model) in models.iter().enumerate() {
        let mut shown = vec![0; SIZE];
        file.read_exact_at(&mut shown, window as u64 * STRIDE.get()).unwrap();
        assert!(shown == *model);
        let top = Uuid::new_v4();
        assert!(client.seal(disks[window], top).await.unwrap());
        assert!(server.flattened(&[bottoms[window], top]).await == *model);
    }
    drop(file);
    client.release("a").await.unwrap();
    assert!(client.owners().await.unwrap().is_empty());
    server.stop().await;
}
