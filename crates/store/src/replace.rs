//! Small files that are replaced whole.

use std::{
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use crate::error::not_created;

/// What a file's new content must outlast.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outlast {
    Process,
    /// After a loss of power the file has its old content or its new one.
    Host,
}

/// Readers see all of `bytes` or none. Only the owner may read the file, since some hold secrets.
pub fn replace_file(path: &Path, bytes: impl AsRef<[u8]>, outlast: Outlast) -> io::Result<()> {
    let partial = path.with_extension("partial");
    let file = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial);
    let mut file = fs_err::File::from_parts(file.map_err(|error| not_created(&partial, error))?, &partial);
    file.write_all(bytes.as_ref())?;
    if outlast == Outlast::Host {
        file.sync_all()?;
    }
    fs_err::rename(partial, path)
}
