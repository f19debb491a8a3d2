//! Where the kernel keeps its record of each page, so that the host can leave free pages out of a snapshot.
//!
//! The kernel describes this for crash dumps, in the VMCOREINFO note of `/proc/kcore`.

use std::fs::{self, File};
use std::io::Read;

use aenv_api::control::{HIGH_MEMORY, PageRecords};

/// The notes follow the headers of `/proc/kcore`, and end within a few pages.
const NOTES: u64 = 32 << 10;
/// The virtual address of the kernel's image, from which `phys_base` counts.
const KERNEL_MAP: u64 = 0xffff_ffff_8000_0000;

/// Gives none for a kernel that does not say all of it, such as one before 6.9, and for one that needs its free pages.
pub fn find() -> Option<PageRecords> {
    if !ignores_free_pages(&fs::read_to_string("/proc/cmdline").ok()?) {
        return None;
    }
    let mut notes = Vec::new();
    File::open("/proc/kcore").ok()?.take(NOTES).read_to_end(&mut notes).ok()?;
    parse(&String::from_utf8_lossy(&notes), &fs::read_to_string("/proc/iomem").ok()?)
}

/// A client may add arguments that have the kernel fill a page as it is freed, and count on finding it so later.
fn ignores_free_pages(arguments: &str) -> bool {
    let fills = |word: &str| ["init_on_free", "page_poison", "debug_pagealloc"].iter().any(|name| word.contains(name));
    // The kernel takes a hyphen for an underscore.
    arguments.replace('-', "_").split_whitespace().all(|word| word == "init_on_free=0" || !fills(word))
}

fn parse(notes: &str, iomem: &str) -> Option<PageRecords> {
    let (_, info) = notes.split_once("VMCOREINFO\0")?;
    let value = |key: &str| info.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    let number = |key| value(key)?.parse::<i64>().ok();
    let size = |key| value(key)?.parse::<u16>().ok();
    let address = |key| u64::from_str_radix(value(key)?, 16).ok();

    let ends: Vec<_> = iomem.lines().filter_map(end_of_ram).collect();
    let low_bytes = ends.iter().copied().filter(|end| *end <= HIGH_MEMORY).max()?;
    let high_bytes = ends.iter().max()?.saturating_sub(HIGH_MEMORY);
    let in_image = address("SYMBOL(init_top_pgt)")?.checked_sub(KERNEL_MAP)?;
    Some(PageRecords {
        low_bytes,
        high_bytes,
        top_table: in_image.checked_add_signed(number("NUMBER(phys_base)")?)?,
        has_five_levels: number("NUMBER(pgtable_l5_enabled)")? != 0,
        address: address("SYMBOL(vmemmap)")?,
        record_size: size("SIZE(page)")?,
        type_offset: size("OFFSET(page._mapcount)")?,
        order_offset: size("OFFSET(page.private)")?,
        references_offset: size("OFFSET(page._refcount)")?,
        head_offset: size("OFFSET(page.compound_head)")?,
        // The field has 32 bits, and the kernel prints it with its sign.
        free_type: number("NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)")? as u32,
    })
}

fn end_of_ram(line: &str) -> Option<u64> {
    let (_, last) = line.strip_suffix(" : System RAM")?.split_once('-')?;
    u64::from_str_radix(last, 16).ok()?.checked_add(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTES: &str = "\x7fELF\0VMCOREINFO\0\0OSRELEASE=6.12.0\nSYMBOL(vmemmap)=ffffea0000000000\nSIZE(page)=64\n\
        OFFSET(page._refcount)=52\nOFFSET(page._mapcount)=48\nOFFSET(page.private)=40\nOFFSET(page.compound_head)=8\n\
        NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)=-268435456\nNUMBER(phys_base)=-16777216\n\
        SYMBOL(init_top_pgt)=ffffffff83c22000\nNUMBER(pgtable_l5_enabled)=0\n\0\0";
    const IOMEM: &str = "00001000-0009fbff : System RAM\n00100000-bfffffff : System RAM\n  01000000-01ffffff : Kernel code\n\
        fec00000-fec003ff : IOAPIC 0\n100000000-13fffffff : System RAM\n";

    #[test]
    fn a_guest_of_4_gib_is_described() {
        let expected = PageRecords {
            low_bytes: 3 << 30,
            high_bytes: 1 << 30,
            top_table: 0x2c2_2000,
            has_five_levels: false,
            address: 0xffff_ea00_0000_0000,
            record_size: 64,
            type_offset: 48,
            order_offset: 40,
            references_offset: 52,
            head_offset: 8,
            free_type: 0xf000_0000,
        };
        assert_eq!(parse(NOTES, IOMEM), Some(expected));
    }

    #[test]
    fn any_argument_that_fills_freed_pages_is_noticed() {
        let usual = "console=ttyS0 init_on_alloc=0 init_on_free=0";
        assert!(ignores_free_pages(usual));
        for added in
            ["init_on_free=1", "init-on-free=y --", "\"init_on_free=on\"", "page_poison=1", "debug_pagealloc=on"]
        {
            assert!(!ignores_free_pages(&format!("{usual} {added} init_on_free=0\n")), "{added}");
        }
    }

    #[test]
    fn a_kernel_that_leaves_out_any_fact_is_not_described() {
        for line in NOTES.lines().filter(|line| line.contains('(')) {
            assert_eq!(parse(&NOTES.replace(line, ""), IOMEM), None, "{line}");
        }
        assert_eq!(parse(NOTES, ""), None);
    }
}
