//! Images for people to look at: as a PNG sheet with captions, or as text.

use std::io::Cursor;

use anyhow::Result;
use font8x8::legacy::BASIC_LEGACY;
use image::imageops::{self, FilterType};
use image::{DynamicImage, GrayImage, ImageFormat, Luma, Rgb, RgbImage};
use itertools::Itertools;
use lockstep_common::Shape;

/// The most images on one sheet.
pub const MAX_IMAGES: usize = 1000;

// Sizes on the sheet, in pixels.
const IMAGE_SIDE: u32 = 112;
const GAP: u32 = 8;
const GLYPH_WIDTH: u32 = 8;
const LINE_HEIGHT: u32 = 11;
/// As text, a larger image is shrunk to this many pixels a side.
const MAX_TEXT_SIDE: u32 = 40;
const SHADES: [&str; 5] = ["  ", "░░", "▒▒", "▓▓", "██"];

/// An image, and two lines about it.
pub type Captioned<'a> = (&'a [u8], [String; 2]);

pub fn png(shape: Shape, images: &[Captioned]) -> Result<Vec<u8>> {
    let images = &images[..images.len().min(MAX_IMAGES)];
    let count = images.len() as u32;
    let columns = ((count as f32 * 1.5).sqrt().ceil() as u32).clamp(1, count.max(1));
    let (across, down) = (IMAGE_SIDE + GAP, IMAGE_SIDE + 2 * LINE_HEIGHT + GAP);
    let (width, height) = (GAP + columns * across, GAP + count.div_ceil(columns) * down);
    let mut sheet = RgbImage::from_pixel(width, height, Rgb([255; 3]));
    for (index, (pixels, caption)) in (0..).zip(images) {
        let (left, top) = (GAP + index % columns * across, GAP + index / columns * down);
        let enlarged = picture(shape, pixels).resize(IMAGE_SIDE, IMAGE_SIDE, FilterType::Nearest);
        imageops::replace(&mut sheet, &enlarged.into_rgb8(), left.into(), top.into());
        for (line, text) in (0..).zip(caption) {
            draw_text(&mut sheet, (left, top + IMAGE_SIDE + 3 + line * LINE_HEIGHT), text);
        }
    }
    let mut bytes = Cursor::new(Vec::new());
    sheet.write_to(&mut bytes, ImageFormat::Png)?;
    Ok(bytes.into_inner())
}

/// Draws an image in shades of block characters, two to a pixel, so that it keeps its shape.
pub fn as_text(shape: Shape, pixels: &[u8]) -> String {
    let mut picture = picture(shape, pixels);
    if picture.width().max(picture.height()) > MAX_TEXT_SIDE {
        picture = picture.thumbnail(MAX_TEXT_SIDE, MAX_TEXT_SIDE);
    }
    let shade = |pixel: &Luma<u8>| SHADES[(usize::from(pixel[0]) + 32) / 64];
    let grey = picture.into_luma8();
    grey.rows().map(|row| row.map(shade).collect::<String>().trim_end().to_owned()).join("\n")
}

fn picture(Shape { height, width, channels }: Shape, pixels: &[u8]) -> DynamicImage {
    let (width, height, pixels) = (width as u32, height as u32, pixels.to_vec());
    let picture = match channels {
        1 => GrayImage::from_raw(width, height, pixels).map(DynamicImage::from),
        _ => RgbImage::from_raw(width, height, pixels).map(DynamicImage::from),
    };
    picture.expect("an image has its shape")
}

fn draw_text(sheet: &mut RgbImage, (left, top): (u32, u32), text: &str) {
    for (column, character) in (0..IMAGE_SIDE / GLYPH_WIDTH).zip(text.chars()) {
        let glyph = BASIC_LEGACY[if character.is_ascii() { character } else { '?' } as usize];
        for (y, bits) in (top..).zip(glyph) {
            for x in (0..GLYPH_WIDTH).filter(|x| bits >> x & 1 == 1) {
                sheet[(left + column * GLYPH_WIDTH + x, y)] = Rgb([0; 3]);
            }
        }
    }
}
