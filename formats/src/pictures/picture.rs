//! Finds picture files, and prepares a picture as a model's input.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use image::{DynamicImage, ImageDecoder, imageops::FilterType};
use lockstep_common::{Model, Shape, limits};

use super::decode::{area, decode, read_header};
use super::{budget::Budget, digit};
use crate::listing::visible_files;

/// The largest file of a picture that a model is asked about.
pub const FILE_BYTES: u64 = 4 * limits::PICTURE_PIXELS;

/// The worst case is a 16-bit RGBA picture (8 bytes) while a converted or rotated copy is made.
const MAX_BYTES_PER_PIXEL: u64 = 16;

/// [`resize`] accepts an intermediate image of up to this size without looking for a smaller one.
const FEW_PIXELS: u64 = 1 << 20;

// Limits on all the pictures that are being prepared at once. A larger picture is prepared alone.
static OPEN_FILE_BYTES: Budget = Budget::new(200_000_000);
static OPEN_PIXELS: Budget = Budget::new(50_000_000);

/// Kinds that cannot be read are listed too, so that they get a message and are not skipped.
const EXTENSIONS: [&str; 9] = ["png", "jpg", "jpeg", "bmp", "gif", "webp", "heic", "tif", "tiff"];

/// Whether a file is named like a picture.
pub fn is_picture(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// The pictures at any depth in a folder, sorted.
pub fn in_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(visible_files(folder, usize::MAX)?.into_iter().filter(|file| is_picture(file)).collect())
}

/// The image that the model should see for a picture. A digit is prepared as MNIST's were, if the
/// model was trained on such; any other picture is resized.
///
/// Any number of threads may call this: large pictures wait for their turn.
pub fn prepare(path: &Path, model: &Model) -> Result<Vec<u8>> {
    let _share = OPEN_FILE_BYTES.take(path.metadata().map_or(0, |file| file.len()));
    prepare_bytes(&lockstep_files::read(path, FILE_BYTES)?, model)
        .with_context(|| format!("cannot use {}", path.display()))
}

/// Refuses a picture whose preparation may take more than `memory_bytes`.
pub fn check_memory(bytes: &[u8], memory_bytes: u64) -> Result<()> {
    read_header(bytes, limits::PICTURE_PIXELS.min(memory_bytes / MAX_BYTES_PER_PIXEL)).map(drop)
}

/// [`prepare`] for the content of a file.
pub fn prepare_bytes(bytes: &[u8], model: &Model) -> Result<Vec<u8>> {
    let decoder = read_header(bytes, limits::PICTURE_PIXELS)?;
    let _share = OPEN_PIXELS.take(area(decoder.dimensions()));
    let (picture, Shape { height, width, channels }) = (decode(decoder)?, model.shape);
    if model.centred_digits && model.shape == Shape::MNIST {
        return digit::prepare(picture.into_luma8());
    }
    let resized = resize(&picture, width as u32, height as u32);
    Ok(if channels == 1 { resized.into_luma8().into_raw() } else { resized.into_rgb8().into_raw() })
}

/// The library resizes the height first, into 16 bytes a pixel at the picture's full width. For a
/// wide picture that can be far more than the picture itself, so it is rotated for the resize.
fn resize(picture: &DynamicImage, width: u32, height: u32) -> DynamicImage {
    let (upright, turned) = (area((picture.width(), height)), area((picture.height(), width)));
    if upright > FEW_PIXELS.max(4 * turned) {
        picture.rotate90().resize_exact(height, width, FilterType::Triangle).rotate270()
    } else {
        picture.resize_exact(width, height, FilterType::Triangle)
    }
}
