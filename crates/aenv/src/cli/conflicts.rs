//! Refusing a download that would replace files on this machine.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek},
    path::{Component, Path, PathBuf},
};

use aenv_archive::{Allowance, Input};
use anyhow::{Result, bail};

/// Whether a directory is to be merged into one that exists at `path`. Anything else that exists there is a conflict.
pub fn can_merge(path: &Path, is_directory: bool) -> Result<bool> {
    match fs_err::symlink_metadata(path) {
        Ok(found) if found.is_dir() && is_directory => Ok(true),
        Ok(_) => bail!("{path:?} exists, so nothing was downloaded; choose another path, or replace it with --force"),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Gives a copy of the tar in `stream`, unless unpacking it into `directory` would replace something.
pub fn checked(stream: &mut dyn Read, directory: &Path) -> Result<BufReader<File>> {
    // The temporary directory may be far smaller than the filesystem that the user has chosen.
    let mut copy = tempfile::tempfile_in(directory)?;
    io::copy(stream, &mut copy)?;
    let mut copy = BufReader::new(copy);
    copy.rewind()?;

    let allowance = Allowance::default();
    allowance.expect_headers();
    for entry in tar::Archive::new(Input { stream: &mut copy, allowance: &allowance }).entries()? {
        let mut entry = entry?;
        let path: PathBuf = entry.path()?.components().filter(|part| matches!(part, Component::Normal(_))).collect();
        can_merge(&directory.join(path), entry.header().entry_type().is_dir())?;
        allowance.expect_data(u64::MAX);
        io::copy(&mut entry, &mut io::sink())?;
        allowance.expect_headers();
    }
    copy.rewind()?;
    Ok(copy)
}
