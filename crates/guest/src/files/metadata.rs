//! Users' labels on files, kept as extended attributes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use hyper::HeaderMap;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};

use crate::error::{Result, invalid};

const HEADER_PREFIX: &str = "x-metadata-";
const ATTRIBUTE_PREFIX: &str = "user.e2b.";
const MAX_NAME_SIZE: usize = 255;
const MAX_TOTAL_SIZE: usize = 4096;
/// The kernel's bound on one value, and on the list of names.
const MAX_READ_SIZE: usize = 64 << 10;

/// Keys and their values.
pub type Metadata = BTreeMap<String, String>;

/// The metadata that an upload asks for.
pub fn from_headers(headers: &HeaderMap) -> Result<Metadata> {
    let pairs = headers.iter().filter_map(|(name, value)| {
        Some((name.as_str().strip_prefix(HEADER_PREFIX)?.to_owned(), String::from_utf8_lossy(value.as_bytes()).into()))
    });
    let metadata: Metadata = pairs.collect();
    let longest = MAX_NAME_SIZE - ATTRIBUTE_PREFIX.len();
    if metadata.keys().any(|key| key.is_empty() || key.len() > longest) {
        return Err(invalid(format!("a metadata key must have 1 to {longest} bytes")));
    }
    if metadata.iter().map(|(key, value)| ATTRIBUTE_PREFIX.len() + key.len() + value.len()).sum::<usize>()
        > MAX_TOTAL_SIZE
    {
        return Err(invalid(format!("a file's metadata must fit in {MAX_TOTAL_SIZE} bytes")));
    }
    Ok(metadata)
}

/// A file's metadata, which is empty where the filesystem has none.
pub fn read(path: &Path) -> Metadata {
    let value = |key: &str| {
        let mut bytes = Vec::with_capacity(MAX_READ_SIZE);
        getxattr(path, format!("{ATTRIBUTE_PREFIX}{key}"), spare_capacity(&mut bytes)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    keys(path).into_iter().filter_map(|key| value(&key).map(|value| (key, value))).collect()
}

/// Replaces all the metadata of `file`, which is open at `path`.
pub fn replace(file: &File, path: &Path, metadata: &Metadata) -> io::Result<()> {
    for key in keys(path) {
        fremovexattr(file, format!("{ATTRIBUTE_PREFIX}{key}"))?;
    }
    for (key, value) in metadata {
        fsetxattr(file, format!("{ATTRIBUTE_PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

fn keys(path: &Path) -> Vec<String> {
    let mut names = Vec::with_capacity(MAX_READ_SIZE);
    let _ = listxattr(path, spare_capacity(&mut names));
    let names = names.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter_map(|name| name.strip_prefix(ATTRIBUTE_PREFIX)).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_upload_replaces_the_whole_set() {
        let file = tempfile::NamedTempFile::new().unwrap();
        if let Err(error) = fsetxattr(&file, "user.other", b"kept", XattrFlags::empty()) {
            return eprintln!("skipped: the temporary directory has no extended attributes ({error})");
        }
        for (key, value) in [("first", "1"), ("second", "")] {
            let metadata = Metadata::from([(key.to_owned(), value.to_owned())]);
            replace(file.as_file(), file.path(), &metadata).unwrap();
            assert_eq!(read(file.path()), metadata);
        }
        assert_eq!(getxattr(file.path(), "user.other", &mut [0u8; 8]), Ok(4));
    }
}
