//! Shared memory through which one worker sends tensors to the coordinator on its host.
//!
//! A region is the slots' flags, and then the slots. A flag says who may touch its slot: the worker
//! claims some slots, fills them and names them over gRPC; the coordinator frees them when it drops
//! the tensor. So nothing is overwritten while it is read, and a tensor that finds no free slots
//! simply goes over gRPC.

#![allow(unsafe_code)]

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use lockstep_common::{Line, Tensor};
use memmap2::MmapRaw;

pub(super) const SLOTS_PER_MODEL: usize = 16;
/// Room for the parameters and two moments, or for three sums whose parts each end inside a slot.
const SLOTS: usize = 4 * SLOTS_PER_MODEL;
const FLAG_LINES: usize = SLOTS * size_of::<AtomicU32>() / Line::BYTES;

/// The values of a slot's flag, in the order in which it goes through them.
const FREE: u32 = 0;
const CLAIMED: u32 = 1;
const FILLED: u32 = 2;

#[derive(Clone)]
pub(super) struct Slots(Arc<Region>);

/// Slots that this process has reserved, to write a tensor into.
pub(super) struct Claim(Span);

/// Slots that the peer has filled. Dropping them lets the peer use them again.
struct Filled(Span);

/// The neighbouring slots that hold one tensor.
struct Span {
    region: Arc<Region>,
    first: usize,
    lines: usize,
}

struct Region {
    memory: MmapRaw,
    slot_lines: usize,
}

impl Slots {
    pub fn map(file: &File, slot_lines: usize) -> Result<Self> {
        let memory = MmapRaw::map_raw(file)?;
        let fits = slot_lines > 0 && memory.len() as u64 == region_bytes(slot_lines);
        ensure!(fits, "the region has not the size that was offered");
        Ok(Self(Arc::new(Region { memory, slot_lines })))
    }

    pub fn slot_lines(&self) -> usize {
        self.0.slot_lines
    }

    pub fn claim(&self, lines: usize) -> Option<Claim> {
        let is_free =
            |span: &Span| span.flags().iter().all(|flag| flag.load(Ordering::Acquire) == FREE);
        let span = (0..SLOTS).filter_map(|first| self.span(first, lines)).find(is_free)?;
        let claim = |flag: &AtomicU32| flag.swap(CLAIMED, Ordering::Acquire) == FREE;
        span.flags().iter().all(claim).then_some(Claim(span))
    }

    /// The tensor that the peer has written from slot `first` on. It is not copied.
    pub fn read(&self, first: usize, lines: usize) -> Option<Tensor> {
        let span = self.span(first, lines)?;
        let is_filled = span.flags().iter().all(|flag| flag.load(Ordering::Acquire) == FILLED);
        is_filled.then(|| Tensor::lent(Filled(span)))
    }

    fn span(&self, first: usize, lines: usize) -> Option<Span> {
        let inside = first < SLOTS && lines.div_ceil(self.0.slot_lines) <= SLOTS - first;
        inside.then(|| Span { region: self.0.clone(), first, lines })
    }
}

impl Claim {
    /// Returns the first slot.
    pub fn fill(self, write: impl FnOnce(&mut [Line])) -> u32 {
        // SAFETY: the span is inside the mapping, any bits are valid floats, and the flags that
        // `claim` set keep every other writer and reader away.
        write(unsafe { &mut *self.0.memory() });
        self.0.set_flags(FILLED);
        self.0.first as u32
    }
}

impl AsRef<[Line]> for Filled {
    fn as_ref(&self) -> &[Line] {
        // SAFETY: the span is inside the mapping, any bits are valid floats, and the peer does not
        // write to it until `drop` frees the slots.
        unsafe { &*self.0.memory() }
    }
}

impl Drop for Filled {
    fn drop(&mut self) {
        self.0.set_flags(FREE);
    }
}

impl Span {
    fn memory(&self) -> *mut [Line] {
        let start = self.region.memory.as_mut_ptr().cast::<Line>();
        let first = start.wrapping_add(FLAG_LINES + self.first * self.region.slot_lines);
        std::ptr::slice_from_raw_parts_mut(first, self.lines)
    }

    fn flags(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned, and its first lines are only ever used as atomics.
        let all = unsafe { &*self.region.memory.as_ptr().cast::<[AtomicU32; SLOTS]>() };
        &all[self.first..][..self.lines.div_ceil(self.region.slot_lines)]
    }

    fn set_flags(&self, value: u32) {
        self.flags().iter().for_each(|flag| flag.store(value, Ordering::Release));
    }
}

pub(super) fn region_bytes(slot_lines: usize) -> u64 {
    let lines = (slot_lines as u64).saturating_mul(SLOTS as u64).saturating_add(FLAG_LINES as u64);
    lines.saturating_mul(Line::BYTES as u64)
}
