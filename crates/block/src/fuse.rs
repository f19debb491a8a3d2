//! Exports as the files of a flat FUSE filesystem.
//!
//! A file's handle is the user that opened it. It comes with every request, also with a page fault that another process
//! or the kernel takes on a hypervisor's behalf, and it means the same to the next worker.

use std::{
    cell::Cell,
    ffi::OsStr,
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite, Request,
    TimeOrNow, WriteFlags,
};
use rustix::mm::{Advice, madvise};

use crate::{Kind, counters::count_fuse_request, export::Export, exports::Exports, owners::Requester};

/// Names and attributes never change, so the kernel may keep them.
const FOREVER: Duration = Duration::from_secs(u32::MAX as u64);
const LONGEST_WRITE: u32 = 1 << 20;

pub struct Files {
    exports: Arc<Exports>,
    /// How many more threads may be inside a write.
    spare_writers: AtomicUsize,
}

/// A thread's leave to write.
struct Writing<'a>(&'a AtomicUsize);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Files {
    pub fn new(exports: Arc<Exports>, threads: usize) -> Self {
        Self { exports, spare_writers: AtomicUsize::new(threads / 2) }
    }

    /// Any write may wait for the host's disk, and ext4 cannot say so beforehand. So at most half of the threads write,
    /// which leaves the others for page faults. Further writes go to a pool, at the cost of a copy.
    fn try_writing(&self) -> Option<Writing<'_>> {
        let taken = self.spare_writers.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(1));
        taken.ok().map(|_| Writing(&self.spare_writers))
    }

    fn attributes(&self, ino: INodeNo) -> Option<FileAttr> {
        let (kind, perm, size) = match ino {
            INodeNo::ROOT => (FileType::Directory, 0o700, 0),
            _ => (FileType::RegularFile, 0o600, self.exports.get(ino.0)?.size),
        };
        let (atime, mtime, ctime, crtime) = (UNIX_EPOCH, UNIX_EPOCH, UNIX_EPOCH, UNIX_EPOCH);
        let (blocks, blksize, nlink, uid, gid, rdev, flags) = (size / 512, 4096, 1, 0, 0, 0, 0);
        Some(FileAttr {
            ino,
            size,
            blocks,
            atime,
            mtime,
            ctime,
            crtime,
            kind,
            perm,
            nlink,
            uid,
            gid,
            rdev,
            blksize,
            flags,
        })
    }
}

/// The node and its tools run as root, and no hypervisor does.
fn requester(export: &Export, handle: FileHandle) -> Requester {
    match handle.0 as u32 {
        0 => Requester::Host,
        user if export.kind == Kind::Memory => Requester::User(user),
        _ => Requester::Hypervisor,
    }
}

fn errno(error: &io::Error) -> Errno {
    match error.kind() {
        io::ErrorKind::StorageFull => Errno::ENOSPC,
        io::ErrorKind::ReadOnlyFilesystem => Errno::EROFS,
        _ => Errno::EIO,
    }
}

/// Gives pages to as much of this thread's request buffer as the longest write needs.
///
/// A thread that has been killed can still take one more request, but can no longer fault a page in. The kernel then
/// fails that request, where it would otherwise keep it for the next worker, and a guest sees an I/O error.
fn populate_buffer(request: &Request) {
    thread_local!(static IS_POPULATED: Cell<bool> = const { Cell::new(false) });
    if IS_POPULATED.replace(true) {
        return;
    }
    // `fuser` lends a request from the start of its buffer, and has no other way to tell where that is.
    let page = rustix::param::page_size();
    let start = std::ptr::from_ref(request).cast_mut().map_addr(|address| address - address % page);
    // SAFETY: this advice changes no byte and no mapping, and fails if the range is not writable memory.
    let _ = unsafe { madvise(start.cast(), LONGEST_WRITE as usize + 2 * page, Advice::LinuxPopulateWrite) };
}

impl Filesystem for Files {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Each falls back on the kernel's default.
        let _ = config.set_max_write(LONGEST_WRITE);
        // Page faults count as background requests, and must not wait for a place behind reads of a stalled store.
        let _ = config.set_max_background(u16::MAX);
        // Lets a hypervisor that uses io_uring go on while its request waits.
        let _ = config.add_capabilities(InitFlags::FUSE_ASYNC_DIO);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        count_fuse_request();
        let id = name.to_str().and_then(|name| name.parse().ok()).filter(|id| *id != INodeNo::ROOT.0);
        match id.and_then(|id| self.attributes(INodeNo(id))) {
            Some(attributes) => reply.entry(&FOREVER, &attributes, Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        count_fuse_request();
        match self.attributes(ino) {
            Some(attributes) => reply.attr(&FOREVER, &attributes),
            None => reply.error(Errno::ENOENT),
        }
    }

    /// Firecracker sets a sink to the size that it has already.
    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        _: Option<u32>,
        _: Option<u32>,
        _: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        count_fuse_request();
        match self.attributes(ino).filter(|attributes| size.is_none_or(|size| size == attributes.size)) {
            Some(attributes) => reply.attr(&FOREVER, &attributes),
            None => reply.error(Errno::EPERM),
        }
    }

    fn open(&self, request: &Request, ino: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        count_fuse_request();
        let user = request.uid().unwrap_or(0);
        let caching = match self.exports.get(ino.0).map(|export| export.kind) {
            Some(Kind::Memory) => FopenFlags::FOPEN_KEEP_CACHE,
            Some(_) => {
                if user != 0
                    && let Err(error) = self.exports.identify(ino.0, user)
                {
                    tracing::warn!("cannot record the user of export {}: {error:#}", ino.0);
                }
                FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES
            }
            None => return reply.error(Errno::ENOENT),
        };
        reply.opened(FileHandle(user.into()), caching | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        count_fuse_request();
        populate_buffer(request);
        let Some((export, offset)) = self.exports.at(ino.0, offset) else { return reply.error(Errno::EIO) };
        let length = u64::from(size).min(export.size.saturating_sub(offset)) as usize;
        let offset = offset.min(export.size);
        let range = offset..offset + length as u64;
        if export.refuses_read_ahead && export.read_ahead.try_refuse(range.clone()) {
            return reply.error(Errno::EIO);
        }
        export.clone().read(length, offset, move |result| match result {
            Ok(bytes) => reply.data(bytes),
            // The bad page may be one that the guest never touches.
            Err(_) if export.kind == Kind::Memory && export.read_ahead.try_refuse(range) => reply.error(Errno::EIO),
            Err(error) => {
                let code = errno(&error);
                export.fail_read(requester(&export, handle), &error, move || reply.error(code));
            }
        });
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        count_fuse_request();
        populate_buffer(request);
        let Some((export, offset)) = self.exports.at(ino.0, offset) else { return reply.error(Errno::EIO) };
        let length = data.len() as u32;
        let target = export.clone();
        let done = move |result| match result {
            Ok(()) => reply.written(length),
            Err(error) => {
                // The guest's program may have been told long ago that this data was written.
                if export.kind == Kind::Disk {
                    export.lose_write(&error);
                }
                let code = errno(&error);
                export.fail_write(requester(&export, handle), &error, move || reply.error(code));
            }
        };
        match self.try_writing() {
            Some(_writing) => target.write(data, offset, done),
            None => target.write_later(data, offset, done),
        }
    }

    fn fallocate(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        count_fuse_request();
        if mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE) == 0 {
            return reply.ok();
        }
        let Some((export, offset)) = self.exports.at(ino.0, offset) else { return reply.error(Errno::EIO) };
        // QEMU punches holes in the file to free a guest's pages, and keeps the pages if that fails.
        if export.kind == Kind::Memory {
            return reply.ok();
        }
        let range = offset..offset.saturating_add(length);
        let target = export.clone();
        let done = move |result| match result {
            Ok(()) => reply.ok(),
            Err(error) => {
                let code = errno(&error);
                export.fail_write(requester(&export, handle), &error, move || reply.error(code));
            }
        };
        match self.try_writing() {
            Some(_writing) => target.discard(range, done),
            None => target.discard_later(range, done),
        }
    }

    /// A running sandbox does not outlive its host, so only sealed layers need to be durable. `ENOSYS` makes the kernel
    /// report success from now on without asking.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        count_fuse_request();
        reply.error(Errno::ENOSYS);
    }
}
