//! Writes a model for other libraries to read.

use std::path::Path;

use anyhow::{Result, bail};
use lockstep_common::Model;

use super::onnx;
use crate::data::numpy::NpzWriter;

/// The model's file in the format that `path`'s extension names. Nothing is written.
pub fn export(model: &Model, path: &Path) -> Result<Vec<u8>> {
    model.check()?;
    match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("onnx") => Ok(onnx::encode(model)),
        Some("npz") => npz(model),
        _ => bail!("{} must end in .onnx or .npz", path.display()),
    }
}

fn npz(model: &Model) -> Result<Vec<u8>> {
    let mut npz = NpzWriter::new();
    for (name, tensor) in model.tensors() {
        npz.add(&name, tensor)?;
    }
    npz.finish()
}
