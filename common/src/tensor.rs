//! Flat buffers of floats, aligned for the kernels and cheap to share.

use std::ops::{Deref, Range};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

/// One cache line of floats: the unit of every buffer, on every instruction set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [f32; Line::FLOATS]);

impl Line {
    pub const FLOATS: usize = 16;
    pub const BYTES: usize = size_of::<Line>();
    pub const ZERO: Line = Line([0.0; Line::FLOATS]);

    /// The number of lines that hold `floats` values.
    pub fn count(floats: usize) -> usize {
        floats.div_ceil(Line::FLOATS)
    }

    /// It looks at all the values instead of stopping early, so that the compiler vectorizes it.
    pub fn is_finite(&self) -> bool {
        self.0.iter().fold(true, |all, value| all & value.is_finite())
    }
}

/// A pass over fewer lines than this takes less time than waking another thread to share it.
pub const PARALLEL_LINES: usize = 16 << 10;

/// A shared buffer. Cloning copies nothing; writing copies only while a clone lives.
#[derive(Clone)]
pub struct Tensor {
    storage: Arc<Storage>,
    lines: Range<usize>,
}

enum Storage {
    Owned(Vec<Line>),
    Lent(Box<dyn AsRef<[Line]> + Send + Sync>),
}

impl Tensor {
    /// A view of memory that `lender` owns. `lender` is dropped with the last clone.
    pub fn lent(lender: impl AsRef<[Line]> + Send + Sync + 'static) -> Self {
        let lines = 0..lender.as_ref().len();
        Self { storage: Arc::new(Storage::Lent(Box::new(lender))), lines }
    }

    /// Some of its lines, shared with `self`.
    pub fn slice(&self, lines: Range<usize>) -> Self {
        let start = self.lines.start + lines.start;
        Self { storage: self.storage.clone(), lines: start..start + self[lines].len() }
    }

    /// Whether no clone or slice of it lives.
    pub fn is_unique(&mut self) -> bool {
        Arc::get_mut(&mut self.storage).is_some()
    }

    /// Makes the memory this tensor's own, by copying it if it is shared or lent.
    pub fn make_mut(&mut self) -> &mut [Line] {
        if !matches!(Arc::get_mut(&mut self.storage), Some(Storage::Owned(_))) {
            *self = self.to_vec().into();
        }
        match Arc::get_mut(&mut self.storage) {
            Some(Storage::Owned(lines)) => &mut lines[self.lines.clone()],
            _ => unreachable!("a new tensor owns its memory"),
        }
    }
}

impl Default for Tensor {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl From<Vec<Line>> for Tensor {
    fn from(lines: Vec<Line>) -> Self {
        Self { lines: 0..lines.len(), storage: Arc::new(Storage::Owned(lines)) }
    }
}

impl Deref for Tensor {
    type Target = [Line];

    fn deref(&self) -> &[Line] {
        match &*self.storage {
            Storage::Owned(lines) => &lines[self.lines.clone()],
            Storage::Lent(lender) => &(**lender).as_ref()[self.lines.clone()],
        }
    }
}

impl AsRef<[u8]> for Tensor {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tensor({} lines)", self.len())
    }
}

pub(crate) fn floats(lines: &[Line]) -> &[f32] {
    bytemuck::cast_slice(lines)
}

pub(crate) fn floats_mut(lines: &mut [Line]) -> &mut [f32] {
    bytemuck::cast_slice_mut(lines)
}
