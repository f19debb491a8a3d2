//! A SQLite catalog on a disk that something else fills.

use std::{fs::File, io::Write, path::PathBuf};

use aenv_api::key::Key;
use aenv_catalog::{Catalog, Database, Reference};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::fixture;

struct SmallDisk(tempfile::TempDir);

impl SmallDisk {
    fn mount() -> Option<Self> {
        if !rustix::process::geteuid().is_root() {
            eprintln!("skipped: needs root");
            return None;
        }
        let directory = tempfile::tempdir().unwrap();
        mount("tmpfs", directory.path(), "tmpfs", MountFlags::empty(), c"size=64M,nr_inodes=100").unwrap();
        Some(Self(directory))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    async fn open(&self) -> Catalog {
        Catalog::open(&Database::Sqlite(self.path("catalog"))).await.unwrap()
    }

    fn fill(&self) {
        let mut file = File::options().create(true).append(true).open(self.path("filler")).unwrap();
        while file.write_all(&[0; 4096]).is_ok() {}
    }

    fn reserved_pieces(&self) -> usize {
        std::fs::read_dir(self.path("catalog-reserve")).unwrap().count()
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        unmount(self.0.path(), UnmountFlags::DETACH).unwrap();
    }
}

async fn put_key(catalog: &Catalog, id: &str, name: String, digest: usize) -> aenv_catalog::Result<()> {
    catalog.put_key(&Key { id: id.to_owned(), name, created_at: jiff::Timestamp::now() }, &digest.to_string()).await
}

#[tokio::test]
async fn changes_that_add_nothing_go_on_and_the_catalog_opens_again() {
    let Some(disk) = SmallDisk::mount() else { return };
    disk.open().await.close().await;
    disk.fill();
    (0..).take_while(|name| File::create(disk.path(&name.to_string())).is_ok()).count();
    let catalog = disk.open().await;
    for round in 0..300 {
        disk.fill();
        put_key(&catalog, "key", String::new(), round).await.unwrap();
    }
    assert!((28..32).contains(&disk.reserved_pieces()));
    catalog.close().await;
    disk.fill();
    assert_eq!(disk.open().await.keys().await.unwrap()[0].1, "299");
}

#[tokio::test]
async fn a_catalog_that_is_full_says_so_still_deletes_and_refills_its_reserve() {
    let Some(disk) = SmallDisk::mount() else { return };
    let catalog = disk.open().await;
    let (snapshot, entry) = fixture();
    assert!(catalog.import(&snapshot, &entry).await.unwrap());
    let mut added = 0;
    let error = loop {
        disk.fill();
        match put_key(&catalog, &added.to_string(), "x".repeat(100_000), added).await {
            Ok(()) => added += 1,
            Err(error) => break error,
        }
    };
    assert!(error.is_disk_full() && error.is_transient(), "{error}");
    assert_eq!(catalog.keys().await.unwrap().len(), added);

    catalog.close().await;
    disk.fill();
    let catalog = disk.open().await;
    disk.fill();
    assert_eq!(catalog.delete_builds(Reference::Build(snapshot.id)).await.unwrap().builds, [snapshot.id]);

    // Removing it would free nothing while another test's child, between its fork and its exec, has it open.
    std::fs::write(disk.path("filler"), []).unwrap();
    put_key(&catalog, "last", String::new(), added).await.unwrap();
    assert_eq!(disk.reserved_pieces(), 32);
}
