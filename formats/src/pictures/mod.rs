//! Picture files: reading them as a model's inputs, and drawing images for people to look at.

mod budget;
pub(crate) mod decode;
mod digit;
pub mod picture;
pub mod sheet;
