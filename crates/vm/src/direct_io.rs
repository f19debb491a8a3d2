//! Making a hypervisor's reads of FUSE disks asynchronous.
//!
//! io_uring takes a FUSE file for one that never blocks, and so reads it on the thread that submits, which in Firecracker
//! also serves the network. Only with `O_DIRECT` does the kernel queue the request and return. Firecracker has no option
//! for that, but the flag belongs to the open file, so it can be set through a copy of the descriptor.

use std::{io, os::fd::RawFd, path::Path};

use rustix::{
    fs::{FileType, OFlags, fcntl_getfl, fcntl_setfl, fstat},
    process::{PidfdGetfdFlags, pidfd_getfd},
};

use crate::Process;

/// Sets `O_DIRECT` on the regular files that `process` has open under one of `names`. A ublk device needs none.
pub fn enable(process: &Process, names: &[String]) -> io::Result<()> {
    let handle = process.descriptor()?;
    let is_wanted = |path: &Path| names.iter().any(|name| path.ends_with(name));
    for entry in fs_err::read_dir(format!("/proc/{}/fd", process.id().as_raw_nonzero()))? {
        let entry = entry?;
        let Ok(number) = entry.file_name().to_string_lossy().parse::<RawFd>() else { continue };
        match fs_err::read_link(entry.path()) {
            Ok(path) if is_wanted(&path) => {}
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => continue,
        }
        let file = pidfd_getfd(&handle, number, PidfdGetfdFlags::empty())?;
        if FileType::from_raw_mode(fstat(&file)?.st_mode) == FileType::RegularFile {
            fcntl_setfl(&file, fcntl_getfl(&file)? | OFlags::DIRECT)?;
        }
    }
    Ok(())
}
