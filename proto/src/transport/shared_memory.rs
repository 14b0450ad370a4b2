//! Shared memory between the coordinator and one worker on its host.
//!
//! A region is 64 bytes of flags, then slots of one model's size. Each slot has one writer, and its
//! flag says who may touch it: the writer claims the slot, fills it and names it over gRPC; the
//! reader frees it when it drops the tensor. So nothing is overwritten while it is read, however
//! late a worker is, and a tensor that finds no free slot simply goes over gRPC.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use lockstep_common::{Line, Tensor};
use memmap2::MmapRaw;

const TO_WORKER: Range<usize> = 0..1;
/// Room for three sums, or for the parameters and two moments.
const TO_COORDINATOR: Range<usize> = 1..4;

/// The values of a slot's flag, in the order in which it goes through them.
const FREE: u32 = 0;
const CLAIMED: u32 = 1;
const FILLED: u32 = 2;

/// The slots of one direction.
#[derive(Clone)]
pub(crate) struct Slots {
    region: Arc<Region>,
    slots: Range<usize>,
}

/// Slots that this process has reserved, to write a tensor into.
pub(crate) struct Claim(Span);

/// Slots that the peer has filled. Dropping them lets the peer use them again.
struct Filled(Span);

/// The neighbouring slots that hold one tensor.
struct Span {
    region: Arc<Region>,
    first: usize,
    lines: usize,
}

pub(crate) struct Region {
    memory: MmapRaw,
    pub slot_lines: usize,
}

impl Slots {
    pub fn claim(&self, lines: usize) -> Option<Claim> {
        let is_free =
            |span: &Span| span.flags().iter().all(|flag| flag.load(Ordering::Acquire) == FREE);
        let span = self.slots.clone().filter_map(|first| self.span(first, lines)).find(is_free)?;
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
        let count = lines.div_ceil(self.region.slot_lines);
        let inside = self.slots.contains(&first) && count <= self.slots.end - first;
        inside.then(|| Span { region: self.region.clone(), first, lines })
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
        let first = start.wrapping_add(1 + self.first * self.region.slot_lines);
        std::ptr::slice_from_raw_parts_mut(first, self.lines)
    }

    fn flags(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned, and its first line is only ever used as atomics.
        let all =
            unsafe { &*self.region.memory.as_ptr().cast::<[AtomicU32; TO_COORDINATOR.end]>() };
        &all[self.first..][..self.lines.div_ceil(self.region.slot_lines)]
    }

    fn set_flags(&self, value: u32) {
        self.flags().iter().for_each(|flag| flag.store(value, Ordering::Release));
    }
}

impl Region {
    pub fn map(file: &File, slot_lines: usize) -> Result<Arc<Self>> {
        let memory = MmapRaw::map_raw(file)?;
        let fits = slot_lines > 0 && memory.len() as u64 == region_bytes(slot_lines);
        ensure!(fits, "the region has not the size that was offered");
        Ok(Arc::new(Self { memory, slot_lines }))
    }

    pub fn to_worker(self: &Arc<Self>) -> Slots {
        Slots { region: self.clone(), slots: TO_WORKER }
    }

    pub fn to_coordinator(self: &Arc<Self>) -> Slots {
        Slots { region: self.clone(), slots: TO_COORDINATOR }
    }
}

pub(crate) fn region_bytes(slot_lines: usize) -> u64 {
    let slot_bytes = (slot_lines as u64).saturating_mul(Line::BYTES as u64);
    slot_bytes.saturating_mul(TO_COORDINATOR.end as u64).saturating_add(Line::BYTES as u64)
}
