//! Vector code on slices and numbers: one source, compiled for each instruction set.
//!
//! Every kernel vectorizes across outputs and never along a sum, so all sets give the same bits.

mod exp;
mod masks;
mod multiply;
mod simd;
mod transpose;

pub use exp::{exp, sigmoid, tanh};
pub use masks::{MASK_BITS, map_row};
pub use multiply::{Layout, PANEL_LINES, Product, Sparse, Start};
pub use simd::{Kernels, flush, load, prefetch, store};
