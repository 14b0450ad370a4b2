//! Weights in the forms that other libraries read and write.

mod arrangements;
pub mod export;
pub mod import;
mod names;
mod onnx;
mod state_dict;
