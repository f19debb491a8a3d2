//! Putting the pages that the boot has freed back in order.
//!
//! Each CPU keeps some thousands of them, and hands the last one out first, so neighbours in a file would not be
//! neighbours in memory. Firecracker's disks take one stretch of memory for each request, and a new guest would therefore
//! read its first programs 4 KiB at a time.

use std::{fs, io};

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Bounds the CPUs' lists to this fraction of the memory.
const FRACTION: &str = "/proc/sys/vm/percpu_pagelist_high_fraction";
/// Freeing one page takes a few dozen off a list that is too long, so this is enough for tens of thousands.
const FREED_BYTES: u64 = 2 << 20;

/// Has each CPU return its pages to the kernel's allocator, which joins them up.
pub fn gather() -> io::Result<()> {
    let all = sched_getaffinity(None)?;
    let usual = fs::read(FRACTION)?;
    fs::write(FRACTION, i32::MAX.to_string())?;
    let freed = (0..CpuSet::MAX_CPU).filter(|cpu| all.is_set(*cpu)).try_for_each(free_some_on);
    sched_setaffinity(None, &all)?;
    fs::write(FRACTION, usual)?;
    freed
}

fn free_some_on(cpu: usize) -> io::Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only)?;
    let pages = memfd_create("pages", MemfdFlags::CLOEXEC)?;
    Ok(fallocate(pages, FallocateFlags::empty(), 0, FREED_BYTES)?)
}
