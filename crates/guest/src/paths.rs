//! Resolving the paths in requests, and making directories.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::lchown;
use std::path::{Component, Path, PathBuf};

use crate::users::User;

/// Makes `path` absolute: `~` and relative paths start at `home`.
///
/// Only a leading `..` is folded. One further on may follow a link, so it is left to the kernel.
pub fn resolve(path: &str, home: &Path) -> PathBuf {
    let mut resolved = Path::new("/").join(home);
    let mut components = Path::new(path).components().peekable();
    components.next_if(|first| matches!(first, Component::CurDir) || first.as_os_str() == "~");
    while components.next_if_eq(&Component::ParentDir).is_some() {
        resolved.pop();
    }
    resolved.extend(components);
    resolved
}

/// Makes a directory and its missing parents, which go to `owner`. A dangling link gets its target made.
pub fn make_directories(path: &Path, owner: Option<&User>) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_dir() => return Ok(()),
        Ok(_) => return Err(rustix::io::Errno::NOTDIR.into()),
        // A cycle of links is reported here, so the recursion below ends.
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        Err(_) => {}
    }
    let parent = path.parent().ok_or(ErrorKind::NotFound)?;
    make_directories(parent, owner)?;
    match fs::create_dir(path) {
        Ok(()) => owner.map_or(Ok(()), |user| lchown(path, Some(user.uid), Some(user.gid))),
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        Err(error) => match fs::metadata(path) {
            Ok(metadata) if metadata.is_dir() => Ok(()),
            Err(missing) if missing.kind() == ErrorKind::NotFound => {
                let target: PathBuf = parent.join(fs::read_link(path)?).components().collect();
                make_directories(&target, owner)
            }
            _ => Err(error),
        },
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn paths_start_at_home() {
        for (path, expected) in [
            ("", "/home/u"),
            ("~", "/home/u"),
            ("~/a//b/", "/home/u/a/b"),
            ("./~", "/home/u/~"),
            ("~x", "/home/u/~x"),
            ("../../../a", "/a"),
            ("/a/./b/../c", "/a/b/../c"),
        ] {
            assert_eq!(resolve(path, Path::new("/home/u")).as_os_str(), expected, "{path}");
        }
    }

    #[test]
    fn dangling_links_are_followed_and_cycles_refused() {
        let root = tempfile::tempdir().unwrap();
        symlink("usr/lib", root.path().join("lib")).unwrap();
        make_directories(&root.path().join("lib/modules"), None).unwrap();
        assert!(root.path().join("usr/lib/modules").is_dir());
        symlink("cycle", root.path().join("cycle")).unwrap();
        symlink("missing/../hidden", root.path().join("hidden")).unwrap();
        fs::write(root.path().join("file"), "").unwrap();
        for path in ["cycle/a", "hidden/a", "file", "file/a"] {
            assert!(make_directories(&root.path().join(path), None).is_err(), "{path}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn resolving_is_absolute_and_final(path in "[ab~./]{0,12}", home in "[ab/]{0,5}") {
            let resolved = resolve(&path, Path::new(&home));
            prop_assert!(resolved.is_absolute());
            prop_assert_eq!(resolve(resolved.to_str().unwrap(), Path::new("/other")), resolved);
        }
    }
}
