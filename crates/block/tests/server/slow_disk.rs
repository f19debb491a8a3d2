//! A host's disk that does not answer, which must hold up no page fault.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use aenv_block::{Kind, Transport};
use rustix::fs::{Advice, fadvise};

use crate::{
    Random,
    server::{SIZE, Server},
    wait_until,
};

/// An ext4 on another block server's disk, so that stopping that server's worker stalls it.
struct SlowDisk<'a> {
    below: &'a Server,
    path: PathBuf,
}

fn run(program: &str, arguments: &[&str], path: &Path) -> bool {
    Command::new(program).args(arguments).arg(path).output().unwrap().status.success()
}

impl<'a> SlowDisk<'a> {
    async fn mount(below: &'a Server, path: PathBuf) -> Self {
        let device = below.disk("host", Some(Vec::new())).await.path;
        fs::create_dir_all(&path).unwrap();
        assert!(run("mkfs.ext4", &["-qF", "-b4096", "-O^has_journal"], &device));
        assert!(run("mount", &["-oloop,noatime", device.to_str().unwrap()], &path));
        Self { below, path }
    }

    fn recover(&self) {
        self.below.continue_worker();
        run("fsfreeze", &["--unfreeze"], &self.path);
    }
}

impl Drop for SlowDisk<'_> {
    fn drop(&mut self) {
        self.recover();
        run("umount", &["--lazy"], &self.path);
    }
}

/// Makes more requests than FUSE has threads, and returns once the worker has taken them all.
async fn crowd(server: &Server, request: impl Fn(u64) + Send + Sync + 'static) -> Vec<JoinHandle<()>> {
    let taken = async || server.client.counters().await.unwrap().unwrap().fuse_requests;
    let count = thread::available_parallelism().unwrap().get() as u64 * 2 + 8;
    let wanted = taken().await + count;
    let request = Arc::new(request);
    let threads = Vec::from_iter((0..count).map(|number| {
        let request = request.clone();
        thread::spawn(move || request(number))
    }));
    let start = Instant::now();
    while taken().await < wanted {
        assert!(start.elapsed() < Duration::from_secs(60), "every FUSE thread waits for the disk");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    threads
}

async fn assert_memory_is_served(server: &Server) {
    let bytes = Random(1).bytes(1 << 20);
    let layers = vec![server.layer(0, &bytes)];
    let memory = server.client.open("other", Kind::Memory, bytes.len() as u64, Some(layers)).await.unwrap();
    let path = server.client.path(memory);
    let reader = thread::spawn(move || fs::read(path).unwrap());
    wait_until("the memory has been read", || reader.is_finished());
    assert!(reader.join().unwrap() == bytes);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn fuse_threads_stay_free_while_reads_wait() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let Some(below) = Server::start(Transport::Fuse).await else { return };
    let slow = SlowDisk::mount(&below, below.path("slow")).await;
    let layer = server.layer(0, &[7; 1 << 20]);
    let moved = slow.path.join("layer");
    fs::copy(server.blobs.path(layer), &moved).unwrap();
    fs::remove_file(server.blobs.path(layer)).unwrap();
    symlink(&moved, server.blobs.path(layer)).unwrap();
    let disk = server.disk("a", Some(vec![layer])).await;
    let moved = File::open(moved).unwrap();
    moved.sync_all().unwrap();
    fadvise(&moved, 0, None, Advice::DontNeed).unwrap();
    drop(moved);

    below.stop_worker();
    let read = move |_| {
        let mut page = [0; 4096];
        disk.file.read_exact_at(&mut page, 512 << 10).unwrap();
        assert!(page == [7; 4096]);
    };
    let readers = crowd(&server, read).await;
    assert_memory_is_served(&server).await;
    assert!(!readers.iter().any(JoinHandle::is_finished));
    slow.recover();
    readers.into_iter().for_each(|reader| reader.join().unwrap());
    server.stop().await;
    drop(slow);
    below.stop().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn fuse_threads_stay_free_while_writes_wait() {
    let Some(server) = Server::start(Transport::Fuse).await else { return };
    let Some(below) = Server::start(Transport::Fuse).await else { return };
    let slow = SlowDisk::mount(&below, server.path("local/writable")).await;
    let disk = Arc::new(server.disk("a", Some(Vec::new())).await);
    // Before the first write, the kernel asks for the file's capabilities.
    disk.file.write_all_at(&[0], 0).unwrap();

    assert!(run("fsfreeze", &["--freeze"], &slow.path));
    let target = disk.clone();
    let writers = crowd(&server, move |number| target.file.write_all_at(&[7; 512], number * 512).unwrap()).await;
    assert_memory_is_served(&server).await;
    assert!(!writers.iter().any(JoinHandle::is_finished));
    slow.recover();
    let mut expected = vec![7; writers.len() * 512];
    expected.resize(SIZE, 0);
    writers.into_iter().for_each(|writer| writer.join().unwrap());
    disk.assert_holds(&expected);
    server.client.release("a").await.unwrap();
    drop((disk, slow));
    server.stop().await;
    below.stop().await;
}
