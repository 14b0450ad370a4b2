//! PNG, JPEG and BMP files, as samples of a data set and as what a model is asked about.

use std::io::Cursor;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, Pixel, Rgb, RgbImage};
use lockstep_common::{Dataset, Model, Shape, limits};
use lockstep_files as files;
use rayon::prelude::*;

use crate::budget::Budget;
use crate::{digit, folders, pixels};

pub const FILE_BYTES: u64 = 4 * limits::PICTURE_PIXELS;

/// No model's image has a longer side. Decoding and resizing keep several copies of a row.
const LONGEST_SIDE: u32 = limits::IMAGE_PIXELS as u32;
/// For the file of one sample, and for what a decoder holds besides the pixels, such as a colour
/// profile that it unpacks.
const SMALL_BYTES: u64 = 64 << 20;
/// Up to this many pixels between the two passes of a resize, their order does not matter.
const FEW_PIXELS: u64 = 1 << 20;

// For all the pictures that are being prepared. A larger one is prepared alone.
static OPEN_FILE_BYTES: Budget = Budget::new(200_000_000);
static OPEN_PIXELS: Budget = Budget::new(50_000_000);

/// Whether its name is a picture's. Those of kinds that cannot be read get a message, not silence.
pub fn is_picture(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    ["png", "jpg", "jpeg", "bmp", "gif", "webp", "heic", "tif", "tiff"]
        .iter()
        .any(|known| extension == *known)
}

/// At any depth, sorted.
pub fn in_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(folders::visible_files(folder, usize::MAX)?
        .into_iter()
        .filter(|file| is_picture(file))
        .collect())
}

/// The image that the model should see for a picture. A digit is prepared as MNIST's were, if the
/// model was trained on such; any other picture is resized.
///
/// Any number of threads may call this: large pictures wait for their turn.
pub fn prepare(path: &Path, model: &Model) -> Result<Vec<u8>> {
    let _share = OPEN_FILE_BYTES.take(path.metadata().map_or(0, |file| file.len()));
    prepare_bytes(&files::read(path, FILE_BYTES)?, model)
        .with_context(|| format!("cannot use {}", path.display()))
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

/// The file of one sample of a data set.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    files::read(path, SMALL_BYTES)
}

/// Pictures of one size as a data set. It is grey unless one of them has colour in it.
pub(crate) fn gather(
    count: usize,
    name: impl Fn(usize) -> String + Sync,
    file: impl Fn(usize) -> Result<Vec<u8>> + Sync,
) -> Result<Dataset> {
    ensure!(count > 0, "it has no pictures");
    let open = |index| {
        read_header(&file(index)?, limits::IMAGE_PIXELS as u64)
            .and_then(decode)
            .with_context(|| format!("cannot read {}", name(index)))
    };
    let size =
        |picture: &DynamicImage| Shape::grey(picture.height() as usize, picture.width() as usize);
    let shape = size(&open(0)?);
    shape.check(count)?;
    let load = |index| {
        let picture = open(index)?;
        let found = size(&picture);
        ensure!(
            found == shape,
            "{} is {found}, but {} is {shape}; they must be of one size",
            name(index),
            name(0)
        );
        let is_grey = |rgb: &RgbImage| {
            rgb.pixels().all(|Rgb([red, green, blue])| red == green && green == blue)
        };
        Ok(match picture.as_rgb8().is_none_or(is_grey) {
            true => picture.into_luma8().into_raw(),
            false => Shape { channels: 3, ..shape }.check(count).map(|()| picture.into_bytes())?,
        })
    };
    let pictures = (0..count).into_par_iter().map(load).collect::<Result<Vec<Vec<u8>>>>()?;
    let length = pictures.iter().map(Vec::len).max().unwrap_or_default();
    let mut bytes = Vec::with_capacity(count * length);
    for picture in pictures {
        match picture.len() == length {
            true => bytes.extend(picture),
            false => bytes.extend(picture.into_iter().flat_map(|grey| [grey; 3])),
        }
    }
    pixels::images(Shape { channels: length / shape.pixels(), ..shape }, bytes)
}

/// Refuses a picture that is too large before any of it is decoded.
fn read_header(bytes: &[u8], most_pixels: u64) -> Result<impl ImageDecoder> {
    let mut reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(SMALL_BYTES);
    reader.limits(limits);
    let decoder = match reader.into_decoder() {
        Err(ImageError::Limits(_)) => {
            bail!("its rows or its metadata are past the limit of {SMALL_BYTES} bytes")
        }
        other => other.context("it is not a whole PNG, JPEG or BMP picture")?,
    };
    let (width, height) = decoder.dimensions();
    let is_within = (1..=most_pixels).contains(&area((width, height)));
    ensure!(is_within, "its {width} x {height} pixels are past the limit of {most_pixels}");
    ensure!(
        width.max(height) <= LONGEST_SIDE,
        "its {width} x {height} pixels are past the limit of {LONGEST_SIDE} a side"
    );
    Ok(decoder)
}

/// Upright and opaque, in 8-bit grey or RGB.
fn decode(mut decoder: impl ImageDecoder) -> Result<DynamicImage> {
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder).context("it is damaged or cut off")?;
    picture.apply_orientation(orientation);
    Ok(match picture.color() {
        colour if colour.has_alpha() => flatten(picture).into(),
        colour if colour.has_color() => picture.into_rgb8().into(),
        _ => picture.into_luma8().into(),
    })
}

/// The library resizes the height first, into 16 bytes a pixel at the picture's full width. For a
/// wide picture that can be far more than the picture itself, so it is resized lying on its side.
fn resize(picture: &DynamicImage, width: u32, height: u32) -> DynamicImage {
    let (upright, turned) = (area((picture.width(), height)), area((picture.height(), width)));
    if upright > FEW_PIXELS.max(4 * turned) {
        picture.rotate90().resize_exact(height, width, FilterType::Triangle).rotate270()
    } else {
        picture.resize_exact(width, height, FilterType::Triangle)
    }
}

fn area((width, height): (u32, u32)) -> u64 {
    u64::from(width) * u64::from(height)
}

/// What is mostly transparent is ink, and gets a background that contrasts with it. What is mostly
/// opaque is paper, and its own shade fills the gaps.
fn flatten(picture: DynamicImage) -> RgbImage {
    let picture = picture.into_rgba8();
    let mut shades: Vec<u8> =
        picture.pixels().filter(|pixel| pixel[3] >= 128).map(|pixel| pixel.to_luma()[0]).collect();
    let middle = shades.len() / 2;
    let usual = if shades.is_empty() { 0 } else { *shades.select_nth_unstable(middle).1 };
    let is_paper = 2 * shades.len() > picture.pixels().len();
    let background = u32::from(if is_paper {
        usual
    } else if usual < 160 {
        255
    } else {
        0
    });
    RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let (pixel, alpha) = (picture[(x, y)], u32::from(picture[(x, y)][3]));
        pixel.to_rgb().map(|value| {
            ((u32::from(value) * alpha + background * (255 - alpha) + 127) / 255) as u8
        })
    })
}
