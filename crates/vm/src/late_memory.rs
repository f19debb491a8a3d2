//! Giving a hypervisor that runs already another memory file.
//!
//! Firecracker opens that file only as it loads a snapshot. So a process that was started for nobody in particular can
//! still map the very file that other guests of the snapshot map, and share its cached pages.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::CWD,
    mount::{MountFlags, MoveMountFlags, OpenTreeFlags, mount_remount, move_mount, open_tree},
    thread::{ThreadNameSpaceType, UnshareFlags, move_into_thread_name_spaces, unshare_unsafe},
};

use crate::{Process, root};

/// Mounts `file` over the memory file of a process that has a root of its own.
pub async fn replace(process: &Process, file: PathBuf) -> io::Result<()> {
    let process = process.descriptor()?;
    let (sender, receiver) = tokio::sync::oneshot::channel();
    // The thread cannot come back from the other namespace, so it is not one of the runtime's.
    std::thread::Builder::new().spawn(move || sender.send(mount_in(process, &file)))?;
    receiver.await.map_err(io::Error::other)?
}

fn mount_in(process: OwnedFd, file: &Path) -> io::Result<()> {
    let mount = open_tree(CWD, file, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    // SAFETY: the hazard of `unshare` is a descriptor table that differs between threads, and that stays shared.
    unsafe { unshare_unsafe(UnshareFlags::FS) }?;
    move_into_thread_name_spaces(process.as_fd(), ThreadNameSpaceType::MOUNT)?;
    move_mount(mount, "", CWD, root::MEMORY, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    Ok(mount_remount(root::MEMORY, MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID, "")?)
}
