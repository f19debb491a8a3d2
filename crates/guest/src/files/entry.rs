//! Describing a file.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aenv_api::agent::filesystem::{EntryInfo, FileType};

use crate::users::Accounts;

/// Describes what is at `path`. A link takes its type and mode from its target.
pub fn describe(path: &Path, accounts: &Accounts) -> io::Result<EntryInfo> {
    let own = fs::symlink_metadata(path)?;
    let is_symlink = own.is_symlink();
    let target = if is_symlink { fs::metadata(path).unwrap_or_else(|_| own.clone()) } else { own.clone() };
    let resolved = is_symlink.then(|| fs::canonicalize(path).or_else(|_| fs::read_link(path))).transpose()?;
    Ok(EntryInfo {
        name: name(path),
        kind: match target.mode() & libc::S_IFMT {
            libc::S_IFDIR => FileType::Directory,
            libc::S_IFLNK => FileType::Symlink,
            // The SDKs drop entries of no type, so devices, FIFOs and sockets count as files.
            _ => FileType::File,
        },
        path: path.to_string_lossy().into_owned(),
        size: own.len().to_string(),
        mode: target.mode() & 0o777,
        permissions: permissions(own.mode()),
        owner: accounts.user_name(own.uid()),
        group: accounts.group_name(own.gid()),
        modified_time: jiff::Timestamp::new(own.mtime(), own.mtime_nsec() as i32).unwrap_or_default(),
        symlink_target: resolved.map(|path| path.to_string_lossy().into_owned()),
        metadata: super::metadata::read(path),
        is_symlink,
    })
}

/// A path's last component.
pub fn name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

fn permissions(mode: u32) -> String {
    let kind = match mode & libc::S_IFMT {
        libc::S_IFDIR => 'd',
        libc::S_IFLNK => 'l',
        libc::S_IFIFO => 'p',
        libc::S_IFSOCK => 's',
        libc::S_IFCHR => 'c',
        libc::S_IFBLK => 'b',
        _ => '-',
    };
    let bits = "rwxrwxrwx".chars().enumerate().map(|(at, letter)| if mode & (0o400 >> at) != 0 { letter } else { '-' });
    [kind].into_iter().chain(bits).collect()
}
