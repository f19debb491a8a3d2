//! The real keeper and worker. Tests of disks run on FUSE, and again on ublk where the kernel has it.

#![allow(clippy::unwrap_used, reason = "helpers fail their test by panicking")]

mod bucket;
mod disks;
mod failures;
mod memory;
mod remote;
mod server;
mod slow_disk;
mod windows;

use std::time::{Duration, Instant};

/// Not a test: [`server::Server`] starts this binary again with only this selected.
#[test]
#[ignore = "the block server's entry point"]
fn block_server() {
    server::play_role();
}

/// Declares a test for each transport. The function of the same name does the work.
#[macro_export]
macro_rules! on_both_transports {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use aenv_block::Transport;

            #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
            async fn fuse() {
                let Some(server) = $crate::server::Server::start(Transport::Fuse).await else { return };
                super::$name(&server).await;
                server.stop().await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
            async fn ublk() {
                let Some(server) = $crate::server::Server::start(Transport::Ublk).await else { return };
                super::$name(&server).await;
                server.stop().await;
            }
        }
    )*};
}

#[track_caller]
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    /// Bytes in which no two sectors are alike.
    fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![self.below(256) as u8; length.next_multiple_of(512)];
        bytes.chunks_mut(512).for_each(|sector| sector[..8].copy_from_slice(&self.below(1 << 31).to_le_bytes()));
        bytes.truncate(length);
        bytes
    }
}
