//! Flat buffers of floats, aligned for the kernels and cheap to share.

use std::ops::Deref;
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
}

/// A shared buffer. Cloning copies nothing; writing copies only while a clone lives.
#[derive(Clone, Default)]
pub struct Tensor {
    lines: Arc<Vec<Line>>,
    len: usize,
}

impl Tensor {
    pub fn zeros(lines: usize) -> Self {
        vec![Line::ZERO; lines].into()
    }

    /// The first `lines` lines, shared with `self`.
    pub fn prefix(&self, lines: usize) -> Self {
        Self { lines: self.lines.clone(), len: self[..lines].len() }
    }

    pub fn make_mut(&mut self) -> &mut [Line] {
        &mut Arc::make_mut(&mut self.lines)[..self.len]
    }
}

impl From<Vec<Line>> for Tensor {
    fn from(lines: Vec<Line>) -> Self {
        Self { len: lines.len(), lines: Arc::new(lines) }
    }
}

impl Deref for Tensor {
    type Target = [Line];

    fn deref(&self) -> &[Line] {
        &self.lines[..self.len]
    }
}

impl AsRef<[u8]> for Tensor {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tensor({} lines)", self.len)
    }
}

pub(crate) fn floats(lines: &[Line]) -> &[f32] {
    bytemuck::cast_slice(lines)
}

pub(crate) fn floats_mut(lines: &mut [Line]) -> &mut [f32] {
    bytemuck::cast_slice_mut(lines)
}
