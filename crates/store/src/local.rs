//! The blobs on this host's disk.

use std::{
    io,
    path::{Path, PathBuf},
};

use uuid::Uuid;

use crate::error::not_created;

/// The directory `local/blobs`. A blob's file is complete from the moment that it has its name.
#[derive(Debug, Clone)]
pub struct LocalBlobs {
    directory: PathBuf,
}

impl LocalBlobs {
    pub fn open(local: &Path) -> io::Result<Self> {
        let directory = local.join("blobs");
        fs_err::create_dir_all(&directory)?;
        Ok(Self { directory })
    }

    pub fn path(&self, id: Uuid) -> PathBuf {
        self.directory.join(id.to_string())
    }

    /// Makes a blob of what `write` puts in the file. Nothing is synced, and nothing is left on failure.
    pub fn create<T>(&self, id: Uuid, write: impl FnOnce(std::fs::File) -> io::Result<T>) -> io::Result<T> {
        let partial = self.path(id).with_extension("partial");
        let file = std::fs::File::create(&partial).map_err(|error| not_created(&partial, error))?;
        let result = write(file).and_then(|value| fs_err::rename(&partial, self.path(id)).map(|()| value));
        if result.is_err() {
            let _ = std::fs::remove_file(&partial);
        }
        result
    }

    /// Makes a blob's contents durable.
    pub fn sync(&self, id: Uuid) -> io::Result<()> {
        std::fs::File::open(self.path(id))?.sync_data()
    }

    /// Makes the names of all blobs durable.
    pub fn sync_names(&self) -> io::Result<()> {
        std::fs::File::open(&self.directory)?.sync_all()
    }

    pub fn list(&self) -> io::Result<Vec<Uuid>> {
        let id = |entry: fs_err::DirEntry| entry.file_name().to_str()?.parse().ok();
        fs_err::read_dir(&self.directory)?.filter_map(|entry| entry.map(id).transpose()).collect()
    }

    /// Removes the unfinished blobs. Only for start-up, when none is being written.
    pub fn sweep(&self) -> io::Result<()> {
        for entry in fs_err::read_dir(&self.directory)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "partial") {
                fs_err::remove_file(&path)?;
            }
        }
        Ok(())
    }
}
