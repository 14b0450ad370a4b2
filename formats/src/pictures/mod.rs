//! Pictures: what a model is asked about, and what people are shown.

mod budget;
pub(crate) mod decode;
mod digit;
pub mod picture;
pub mod sheet;
