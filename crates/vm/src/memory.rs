//! A guest's memory, seen from outside its hypervisor through the private mapping of its memory file.

use std::{
    fs::File,
    io::{self, Read},
    ops::Range,
    os::{fd::AsRawFd, unix::fs::FileExt},
};

use aenv_api::control::PageRecords;
use rustix::process::Pid;

use crate::{free_pages, root};

pub const PAGE_SIZE: u64 = 4096;

/// Names the memory of one hypervisor. Its methods block.
#[derive(Clone, Copy)]
pub struct MappedMemory {
    process: Pid,
}

/// The same, by where it was mapped when a snapshot was loaded. Its methods block.
///
/// Firecracker frees a guest's pages by mapping anonymous memory over them. What the guest later writes there is in no
/// mapping of the file, so [`MappedMemory`] would miss it.
#[derive(Clone)]
pub struct LoadedMemory {
    process: Pid,
    mappings: Vec<Mapping>,
}

/// Some of a guest's pages.
pub struct Pages {
    process: Pid,
    mappings: Vec<Mapping>,
    /// Offsets in the memory file, ascending. None spans two mappings.
    pub ranges: Vec<Range<u64>>,
}

#[derive(Clone)]
struct Mapping {
    addresses: Range<u64>,
    offset: u64,
}

impl MappedMemory {
    pub fn of(process: Pid) -> Self {
        Self { process }
    }

    /// The pages that the guest has written since the file was mapped, swapped out ones included.
    pub fn written(self) -> io::Result<Pages> {
        self.locate()?.written()
    }

    /// The pages that the guest has read or written, and neighbours that the kernel mapped with them.
    pub fn touched(self) -> io::Result<Pages> {
        self.locate()?.touched()
    }

    pub(crate) fn locate(self) -> io::Result<LoadedMemory> {
        let maps = fs_err::read_to_string(format!("/proc/{}/maps", self.process.as_raw_nonzero()))?;
        let mut mappings: Vec<_> = maps.lines().filter_map(mapping).collect();
        if mappings.is_empty() {
            return Err(io::Error::other("the hypervisor does not map the guest's memory"));
        }
        mappings.sort_by_key(|mapping| mapping.offset);
        Ok(LoadedMemory { process: self.process, mappings })
    }
}

impl LoadedMemory {
    /// The pages that the guest has written since the load and has not given back, swapped out ones included.
    pub fn written(self) -> io::Result<Pages> {
        self.find(true)
    }

    /// Like [`MappedMemory::touched`].
    pub fn touched(self) -> io::Result<Pages> {
        self.find(false)
    }

    /// Returns `ranges`, which are ascending offsets of whole pages, without what the guest's kernel holds free. The guest
    /// must be frozen, and have `size` bytes of memory.
    pub fn in_use(&self, ranges: Vec<Range<u64>>, records: &PageRecords, size: u64) -> Vec<Range<u64>> {
        let Ok(pagemap) = open_pagemap(self.process) else { return ranges };
        free_pages::leave_out(ranges, records, size, |offset, buffer| self.read_in_place(&pagemap, offset, buffer))
    }

    /// Does not read pages that the hypervisor has not mapped, since that might have to wait for the store.
    fn read_in_place(&self, pagemap: &File, offset: u64, buffer: &mut [u8]) -> Option<()> {
        let mapping = self.mappings.iter().rfind(|mapping| mapping.offset <= offset)?;
        let start = mapping.addresses.start + offset - mapping.offset;
        let end = Some(start + buffer.len() as u64).filter(|end| *end <= mapping.addresses.end)?;
        buffer.fill(free_pages::UNREAD);
        for present in walk(pagemap, start - start % PAGE_SIZE..end.next_multiple_of(PAGE_SIZE), false).ok()? {
            let addresses = present.start.max(start)..present.end.min(end);
            let piece = &mut buffer[(addresses.start - start) as usize..(addresses.end - start) as usize];
            copy_from(self.process, [addresses], piece).ok()?;
        }
        Some(())
    }

    /// Whether its mappings show each of the first `size` bytes of the file exactly once.
    pub(crate) fn covers(&self, size: u64) -> bool {
        let next = |end: u64, mapping: &Mapping| {
            (mapping.offset == end).then(|| end + (mapping.addresses.end - mapping.addresses.start))
        };
        self.mappings.iter().try_fold(0, next) == Some(size)
    }

    fn find(self, private_only: bool) -> io::Result<Pages> {
        let Self { process, mappings } = self;
        let pagemap = open_pagemap(process)?;
        // Some kernels crash on a scan of a process that had ended before this file was opened.
        ensure_running(process)?;
        let mut ranges = Vec::new();
        for Mapping { addresses, offset } in &mappings {
            let found = match scan(&pagemap, addresses.clone(), private_only) {
                Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => {
                    walk(&pagemap, addresses.clone(), private_only)
                }
                result => result,
            };
            let to_offset = |address| address - addresses.start + offset;
            ranges.extend(found?.into_iter().map(|range| to_offset(range.start)..to_offset(range.end)));
        }
        // The scan of a process that has ended since finds nothing, which would pass for unchanged memory.
        ensure_running(process)?;
        Ok(Pages { process, mappings, ranges })
    }

    /// Whether the host lets this process read the other's memory, which a security module may forbid.
    pub(crate) fn is_readable(&self) -> bool {
        let mut byte = 0_u8;
        let local = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        // Nothing is mapped at this address, so the read waits for no page.
        let remote = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 1 };
        // SAFETY: the kernel writes only to `byte`. The other address is in another process, and it checks that.
        let status = unsafe { libc::process_vm_readv(self.process.as_raw_nonzero().get(), &local, 1, &remote, 1, 0) };
        status < 0 && io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
    }
}

fn open_pagemap(process: Pid) -> io::Result<File> {
    Ok(fs_err::File::open(format!("/proc/{}/pagemap", process.as_raw_nonzero()))?.into_file())
}

fn ensure_running(process: Pid) -> io::Result<()> {
    match fs_err::File::open(format!("/proc/{}/maps", process.as_raw_nonzero()))?.read(&mut [0])? {
        0 => Err(io::Error::other("the hypervisor has ended")),
        _ => Ok(()),
    }
}

fn mapping(line: &str) -> Option<Mapping> {
    let [addresses, _, offset, _, _, path] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (start, end) = addresses.split_once('-')?;
    let number = |text| u64::from_str_radix(text, 16).ok();
    (path.rsplit('/').next()? == root::MEMORY)
        .then_some(Mapping { addresses: number(start)?..number(end)?, offset: number(offset)? })
}

impl Pages {
    /// Keeps those that are [in use](LoadedMemory::in_use).
    pub fn in_use(self, records: &PageRecords, size: u64) -> Self {
        let memory = LoadedMemory { process: self.process, mappings: self.mappings };
        let ranges = memory.in_use(self.ranges, records, size);
        Self { process: memory.process, mappings: memory.mappings, ranges }
    }

    /// Passes the pages to `consume` in ascending order, a few MiB at a time: some ranges, and their bytes end to end.
    pub fn read(&self, consume: impl FnMut(&[Range<u64>], &[u8]) -> io::Result<()>) -> io::Result<()> {
        in_batches(&self.ranges, |ranges, buffer| self.copy(ranges, buffer), consume)
    }

    fn copy(&self, ranges: &[Range<u64>], buffer: &mut [u8]) -> io::Result<()> {
        let addresses = |range: &Range<u64>| {
            let mapping = &self.mappings[self.mappings.partition_point(|mapping| mapping.offset <= range.start) - 1];
            let start = mapping.addresses.start + range.start - mapping.offset;
            start..start + (range.end - range.start)
        };
        copy_from(self.process, ranges.iter().map(addresses), buffer)
    }
}

/// Fills `buffer` with ranges of another process's addresses, end to end.
fn copy_from(process: Pid, addresses: impl IntoIterator<Item = Range<u64>>, buffer: &mut [u8]) -> io::Result<()> {
    let vector = |range: Range<u64>| libc::iovec {
        iov_base: range.start as *mut _,
        iov_len: (range.end - range.start) as usize,
    };
    let remote: Vec<_> = addresses.into_iter().map(vector).collect();
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let process = process.as_raw_nonzero().get();
    // SAFETY: the kernel writes only to `buffer`, which is borrowed exclusively. The other addresses are in another
    // process, and it checks them.
    match unsafe { libc::process_vm_readv(process, &local, 1, remote.as_ptr(), remote.len() as _, 0) } {
        ..0 => Err(io::Error::last_os_error()),
        length if length as usize == buffer.len() => Ok(()),
        _ => Err(io::Error::other("part of the guest's memory cannot be read")),
    }
}

/// Has `copy` fill a buffer with some of the ranges end to end, and `consume` take it, until all have passed.
pub(crate) fn in_batches(
    ranges: &[Range<u64>],
    copy: impl Fn(&[Range<u64>], &mut [u8]) -> io::Result<()>,
    mut consume: impl FnMut(&[Range<u64>], &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    const BATCH: u64 = 256 * PAGE_SIZE;
    let mut buffer = vec![0; BATCH as usize];
    let mut flush = |batch: &mut Vec<Range<u64>>, length: u64| {
        let bytes = &mut buffer[..length as usize];
        copy(batch, bytes)?;
        consume(&std::mem::take(batch), bytes)
    };
    let (mut batch, mut length) = (Vec::new(), 0);
    for mut range in ranges.iter().cloned() {
        while !range.is_empty() {
            let taken = (range.end - range.start).min(BATCH - length);
            batch.push(range.start..range.start + taken);
            (range.start, length) = (range.start + taken, length + taken);
            if length == BATCH {
                flush(&mut batch, std::mem::take(&mut length))?;
            }
        }
    }
    flush(&mut batch, length)
}

/// Asks with `PAGEMAP_SCAN` (Linux 6.7), whose cost follows the pages in use and not the size of the guest.
fn scan(pagemap: &File, addresses: Range<u64>, private_only: bool) -> io::Result<Vec<Range<u64>>> {
    const PAGEMAP_SCAN: libc::Ioctl = 0xc060_6610;
    const FILE: u64 = 1 << 2;
    const PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;
    #[repr(C)]
    #[derive(Default)]
    struct Arguments {
        size: u64,
        flags: u64,
        start: u64,
        end: u64,
        walk_end: u64,
        regions: u64,
        region_count: u64,
        max_pages: u64,
        inverted: u64,
        required: u64,
        any_of: u64,
        returned: u64,
    }
    // Each is a start, an end and categories.
    let mut regions = vec![[0_u64; 3]; 4096];
    let not_file = if private_only { FILE } else { 0 };
    let mut arguments = Arguments {
        size: size_of::<Arguments>() as u64,
        start: addresses.start,
        end: addresses.end,
        regions: regions.as_mut_ptr() as u64,
        region_count: regions.len() as u64,
        inverted: not_file,
        required: not_file,
        any_of: PRESENT_OR_SWAPPED,
        ..Arguments::default()
    };
    let mut found: Vec<Range<u64>> = Vec::new();
    while arguments.start < arguments.end {
        // SAFETY: `arguments` has the layout of `pm_scan_arg`, and points to `region_count` values of `page_region`'s
        // layout that outlive the call.
        let count = unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN, &raw mut arguments) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        found.extend(regions[..count].iter().map(|&[start, end, _]| start..end));
        // Some kernels report a `walk_end` from before the last regions that they returned.
        arguments.start = arguments.walk_end.max(found.last().map_or(0, |range| range.end));
    }
    Ok(found)
}

/// Reads an entry for every page, which all kernels can.
fn walk(pagemap: &File, addresses: Range<u64>, private_only: bool) -> io::Result<Vec<Range<u64>>> {
    const FILE: u64 = 1 << 61;
    const PRESENT_OR_SWAPPED: u64 = 1 << 63 | 1 << 62;
    const BATCH: u64 = 8192;
    let mut found: Vec<Range<u64>> = Vec::new();
    let mut entries = vec![0; BATCH as usize * 8];
    for start in addresses.clone().step_by((BATCH * PAGE_SIZE) as usize) {
        let entries = &mut entries[..((addresses.end - start) / PAGE_SIZE).min(BATCH) as usize * 8];
        pagemap.read_exact_at(entries, start / PAGE_SIZE * 8)?;
        for (address, entry) in (start..).step_by(PAGE_SIZE as usize).zip(entries.as_chunks().0) {
            let entry = u64::from_ne_bytes(*entry);
            match found.last_mut() {
                _ if entry & PRESENT_OR_SWAPPED == 0 || private_only && entry & FILE != 0 => {}
                Some(last) if last.end == address => last.end += PAGE_SIZE,
                _ => found.push(address..address + PAGE_SIZE),
            }
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use rustix::{
        mm::{MapFlags, ProtFlags, mmap, mmap_anonymous},
        process::{WaitId, WaitIdOptions, waitid},
    };

    use super::*;

    #[test]
    fn both_ways_find_exactly_the_written_pages() {
        const PAGES: u64 = 30_000;
        let file = tempfile::tempfile().unwrap();
        file.set_len(PAGES * PAGE_SIZE).unwrap();
        let (length, protection) = ((PAGES * PAGE_SIZE) as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address of the kernel's choice, which nothing else refers to and which stays.
        let bytes = unsafe {
            let start = mmap(std::ptr::null_mut(), length, protection, MapFlags::PRIVATE, &file, 0).unwrap();
            std::slice::from_raw_parts_mut(start.cast::<u8>(), length)
        };
        let start = bytes.as_ptr() as u64;
        let mut written = Vec::new();
        // More runs than one scan returns, with pages that were only read between them.
        for page in (0..PAGES).step_by(3) {
            bytes[(page * PAGE_SIZE) as usize] = 1 + std::hint::black_box(bytes[((page + 1) * PAGE_SIZE) as usize]);
            written.push(start + page * PAGE_SIZE..start + (page + 1) * PAGE_SIZE);
        }
        let (pagemap, addresses) = (File::open("/proc/self/pagemap").unwrap(), start..start + length as u64);
        assert_eq!(walk(&pagemap, addresses.clone(), true).unwrap(), written);
        match scan(&pagemap, addresses, true) {
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => eprintln!("skipped: no PAGEMAP_SCAN here"),
            result => assert_eq!(result.unwrap(), written),
        }
    }

    #[test]
    fn what_is_written_where_pages_were_freed_is_found_and_the_freed_are_not() {
        const PAGE: usize = PAGE_SIZE as usize;
        let directory = tempfile::tempdir().unwrap();
        let file = File::create_new(directory.path().join(root::MEMORY)).unwrap();
        file.set_len(8 * PAGE_SIZE).unwrap();
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice, which nothing else refers to and which stays.
        let start = unsafe { mmap(std::ptr::null_mut(), 8 * PAGE, protection, MapFlags::PRIVATE, &file, 0) }.unwrap();
        let memory = MappedMemory::of(rustix::process::getpid()).locate().unwrap();
        assert!(memory.is_readable());
        assert!(memory.covers(8 * PAGE_SIZE) && !memory.covers(9 * PAGE_SIZE));

        // SAFETY: every address is within that mapping, to which there is no reference.
        unsafe {
            let page = |number: usize| start.cast::<u8>().add(number * PAGE);
            [1, 4, 5].into_iter().for_each(|number| page(number).write_volatile(1));
            mmap_anonymous(page(4).cast(), 4 * PAGE, protection, MapFlags::PRIVATE | MapFlags::FIXED).unwrap();
            page(7).write_volatile(2);
        }
        let mut firsts = Vec::new();
        let written = memory.written().unwrap();
        written
            .read(|_, bytes| {
                firsts.extend(bytes.iter().step_by(PAGE).copied());
                Ok(())
            })
            .unwrap();
        assert_eq!(written.ranges, [PAGE_SIZE..2 * PAGE_SIZE, 7 * PAGE_SIZE..8 * PAGE_SIZE]);
        assert_eq!(firsts, [1, 2]);
    }

    #[test]
    fn a_read_in_place_brings_in_no_page() {
        const PAGE: usize = PAGE_SIZE as usize;
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[9; 4 * PAGE], 0).unwrap();
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice, which nothing else refers to and which stays. The
        // write is within it.
        let start = unsafe {
            let start = mmap(std::ptr::null_mut(), 4 * PAGE, protection, MapFlags::PRIVATE, &file, 0).unwrap();
            start.cast::<u8>().add(2 * PAGE).write_volatile(1);
            start as u64
        };
        let mappings = vec![Mapping { addresses: start..start + 4 * PAGE_SIZE, offset: 1 << 30 }];
        let memory = LoadedMemory { process: rustix::process::getpid(), mappings };
        let pagemap = open_pagemap(memory.process).unwrap();

        let mut bytes = [7; 4];
        assert_eq!(memory.read_in_place(&pagemap, (1 << 30) + 2 * PAGE_SIZE - 2, &mut bytes), Some(()));
        assert_eq!(bytes, [free_pages::UNREAD, free_pages::UNREAD, 1, 9]);
        assert_eq!(memory.read_in_place(&pagemap, (1 << 30) + 4 * PAGE_SIZE - 2, &mut bytes), None);
        assert_eq!(memory.read_in_place(&pagemap, 0, &mut bytes), None);
    }

    #[test]
    fn a_process_that_has_ended_is_not_taken_for_one_that_wrote_nothing() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        let process = Pid::from_child(&child);
        waitid(WaitId::Pid(process), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        let mappings = vec![Mapping { addresses: 1 << 30..2 << 30, offset: 0 }];
        assert!(LoadedMemory { process, mappings }.written().is_err());
        child.wait().unwrap();
    }
}
