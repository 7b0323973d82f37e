//! Anonymous mappings, which cost memory only where they have been written.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use zerocopy::FromZeros;

use super::NumaNode;

pub(super) const HUGE_PAGE: usize = 2 << 20;
const GIANT_PAGE: usize = 1 << 30;
/// The most NUMA nodes that Linux can be built for.
const NODES: usize = 1024;

/// Zeroed, page-aligned memory. Whoever hands out references into it keeps them from aliasing.
#[derive(Debug)]
pub struct Region {
    mapping: Arc<Mapping>,
    start: NonNull<u8>,
    len: usize,
}

#[derive(Debug)]
struct Mapping {
    start: NonNull<u8>,
    len: usize,
    huge_page: Option<usize>,
    node: Option<NumaNode>,
}

// SAFETY: a region is only an address range; it never touches its own contents.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}
// SAFETY: as for `Region`.
unsafe impl Send for Mapping {}
// SAFETY: as for `Region`.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize, flags: MapFlags) -> io::Result<Self> {
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | flags,
        );
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags) }?;
        Ok(Self {
            start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?,
            len,
            huge_page: None,
            node: None,
        })
    }

    /// Ordinary pages, with room to start `len` bytes on a huge page's boundary.
    fn ordinary(len: usize, advice: Advice) -> io::Result<Self> {
        let mapping = Self::new(len.saturating_add(HUGE_PAGE), MapFlags::NORESERVE)?;
        // Only advice: a kernel without transparent huge pages refuses it.
        let _ = mapping.advise(advice);
        Ok(mapping)
    }

    /// Pages from the kernel's pool of this size. They are all taken now, because a reservation
    /// heeds neither nodes nor cgroups, and a later fault that found none would be a SIGBUS.
    fn huge(len: usize, page: usize, node: Option<NumaNode>) -> Option<Self> {
        let flags = MapFlags::hugetlb_with_size_log2(page.ilog2())?;
        let mut mapping = Self::new(len.checked_next_multiple_of(page)?, flags).ok()?;
        mapping.huge_page = Some(page);
        mapping.bind(node, libc::MPOL_BIND);
        mapping.advise(Advice::LinuxPopulateWrite).ok()?;
        Some(mapping)
    }

    fn advise(&self, advice: Advice) -> io::Result<()> {
        // SAFETY: the range is ours, and none of this file's advice changes its contents.
        Ok(unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, advice) }?)
    }

    /// Leaves `self.node` empty if the kernel refuses, as it does in most containers.
    fn bind(&mut self, node: Option<NumaNode>, mode: libc::c_int) {
        let Some(NumaNode(number)) = node.filter(|node| (node.0 as usize) < NODES) else {
            return;
        };
        let mut mask = [0u64; NODES / 64];
        mask[number as usize / 64] = 1 << (number % 64);
        let (start, mask) = (self.start.as_ptr(), mask.as_ptr());
        // SAFETY: the range is ours, and the kernel reads one bit fewer than it is told to.
        if unsafe { libc::syscall(libc::SYS_mbind, start, self.len, mode, mask, NODES + 1, 0) } == 0
        {
            self.node = node;
        }
    }

    fn into_region(self, len: usize) -> Region {
        let offset = self.start.align_offset(HUGE_PAGE);
        assert!(offset + len <= self.len);
        Region {
            // SAFETY: the offset was just checked.
            start: unsafe { self.start.add(offset) },
            len,
            mapping: Arc::new(self),
        }
    }
}

impl Region {
    /// Memory that is filled from one end, and so is worth backing with transparent huge pages.
    pub fn dense(len: usize) -> io::Result<Self> {
        Ok(Mapping::ordinary(len, Advice::LinuxHugepage)?.into_region(len))
    }

    /// Memory that is touched here and there, where huge pages would make all of it resident.
    pub fn sparse(len: usize) -> io::Result<Self> {
        Ok(Mapping::ordinary(len, Advice::LinuxNoHugepage)?.into_region(len))
    }

    /// Memory on the largest pages that the node has enough of.
    pub(super) fn on_node(len: usize, node: Option<NumaNode>) -> io::Result<Self> {
        let huge = [GIANT_PAGE, HUGE_PAGE]
            .into_iter()
            .filter(|&page| Self::suits(len, page))
            .find_map(|page| Mapping::huge(len, page, node));
        if let Some(mapping) = huge {
            return Ok(mapping.into_region(len));
        }
        let mut mapping = Mapping::ordinary(len, Advice::LinuxHugepage)?;
        // If the node fills up, a far page is better than a visit from the OOM killer.
        mapping.bind(node, libc::MPOL_PREFERRED);
        Ok(mapping.into_region(len))
    }

    /// Whether pages of this size would waste little of a region.
    pub fn suits(len: usize, page: usize) -> bool {
        (page - len % page) % page <= len / 16
    }

    /// Another handle on `len` bytes of this region. Panics if they do not lie inside it.
    pub(super) fn part(&self, offset: usize, len: usize) -> Self {
        Self {
            mapping: Arc::clone(&self.mapping),
            start: self.range(offset, len).cast(),
            len,
        }
    }

    /// The size of its pages, if they come from the kernel's huge-page pool.
    pub fn huge_page(&self) -> Option<usize> {
        self.mapping.huge_page
    }

    /// The node that the kernel has agreed to put it on.
    pub fn node(&self) -> Option<NumaNode> {
        self.mapping.node
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// The address of `len` bytes at `offset`. Panics if they do not lie inside the region.
    #[inline]
    pub(super) fn range(&self, offset: usize, len: usize) -> NonNull<[u8]> {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the offset was just checked.
        NonNull::slice_from_raw_parts(unsafe { self.start.add(offset) }, len)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and every handle into it keeps it alive.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// An empty vector with room for a table that will be filled, and then read at random. On huge
/// pages, such a read need not wait for the page tables too.
pub fn dense_vec<T>(len: usize) -> Vec<T> {
    let mut table = Vec::<T>::with_capacity(len);
    let start = table.as_mut_ptr().cast::<u8>();
    let skipped = start.align_offset(HUGE_PAGE);
    let whole = (len * size_of::<T>()).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        // SAFETY: the range lies inside the vector's memory, and the advice leaves its contents.
        let _ = unsafe { mm::madvise(start.add(skipped).cast(), whole, Advice::LinuxHugepage) };
    }
    table
}

/// An array of atomics that starts as zeros and becomes resident page by page.
#[derive(Debug)]
pub struct Table<T> {
    region: Region,
    entries: PhantomData<T>,
}

impl<T: FromZeros> Table<T> {
    pub fn new(len: usize) -> io::Result<Self> {
        let region = Region::sparse(len.saturating_mul(size_of::<T>()))?;
        Ok(Self {
            region,
            entries: PhantomData,
        })
    }
}

impl<T: FromZeros> Deref for Table<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        let start = self.region.start.as_ptr().cast();
        // SAFETY: the region is aligned, began as zeros, which are a valid `T`, and is only ever
        // reached through this shared slice.
        unsafe { std::slice::from_raw_parts(start, self.region.len / size_of::<T>()) }
    }
}
