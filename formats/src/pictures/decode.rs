//! Decodes PNG, JPEG and BMP files, within limits on their memory.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, Pixel, RgbImage};
use lockstep_common::limits;

/// No model's image has a longer side. Decoding and resizing keep several copies of a row.
const MAX_SIDE: u32 = limits::IMAGE_PIXELS as u32;
/// What a decoder may hold besides the pixels, such as a colour profile that it unpacks.
const METADATA_BYTES: u64 = 64 << 20;

/// Refuses a picture that is too large before any of it is decoded.
pub fn read_header(bytes: &[u8], max_pixels: u64) -> Result<impl ImageDecoder> {
    let mut reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(METADATA_BYTES);
    reader.limits(limits);
    let decoder = match reader.into_decoder() {
        Err(ImageError::Limits(_)) => {
            bail!("its rows or its metadata are past the limit of {METADATA_BYTES} bytes")
        }
        other => other.context("it is not a whole PNG, JPEG or BMP picture")?,
    };
    let (width, height) = decoder.dimensions();
    let is_within = (1..=max_pixels).contains(&area((width, height)));
    ensure!(is_within, "its {width} x {height} pixels are past the limit of {max_pixels}");
    let is_within = width.max(height) <= MAX_SIDE;
    ensure!(is_within, "its {width} x {height} pixels are past the limit of {MAX_SIDE} a side");
    Ok(decoder)
}

/// The picture, upright and opaque, in 8-bit grey or RGB.
pub fn decode(mut decoder: impl ImageDecoder) -> Result<DynamicImage> {
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder).context("it is damaged or cut off")?;
    picture.apply_orientation(orientation);
    Ok(match picture.color() {
        colour if colour.has_alpha() => remove_transparency(picture).into(),
        colour if colour.has_color() => picture.into_rgb8().into(),
        _ => picture.into_luma8().into(),
    })
}

pub fn area((width, height): (u32, u32)) -> u64 {
    u64::from(width) * u64::from(height)
}

/// A mostly transparent picture is taken for ink alone, and gets a background that contrasts with
/// it. A mostly opaque one includes its paper, whose shade then fills the transparent parts.
fn remove_transparency(picture: DynamicImage) -> RgbImage {
    let picture = picture.into_rgba8();
    let opaque = picture.pixels().filter(|pixel| pixel[3] >= 128);
    let mut shades: Vec<u8> = opaque.map(|pixel| pixel.to_luma()[0]).collect();
    let middle = shades.len() / 2;
    let median = if shades.is_empty() { 0 } else { *shades.select_nth_unstable(middle).1 };
    let is_paper = 2 * shades.len() > picture.pixels().len();
    let contrasting = if median < 160 { 255 } else { 0 };
    let background = u32::from(if is_paper { median } else { contrasting });
    RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let (pixel, alpha) = (picture[(x, y)], u32::from(picture[(x, y)][3]));
        let blend = |value: u8| (u32::from(value) * alpha + background * (255 - alpha) + 127) / 255;
        pixel.to_rgb().map(|value| blend(value) as u8)
    })
}
