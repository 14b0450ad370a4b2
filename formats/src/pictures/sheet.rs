//! Images for people to look at: as a PNG sheet with captions, or as text.

use std::io::Cursor;

use anyhow::Result;
use font8x8::legacy::BASIC_LEGACY;
use image::imageops::{self, FilterType};
use image::{DynamicImage, GrayImage, ImageFormat, Rgb, RgbImage};
use itertools::Itertools;
use lockstep_common::Shape;

/// A sheet has no room for more.
pub const MOST_IMAGES: usize = 1000;

// Sizes on the sheet, in pixels.
const IMAGE_SIDE: u32 = 112;
const GAP: u32 = 8;
const GLYPH_WIDTH: u32 = 8;
const LINE_HEIGHT: u32 = 11;
/// As text, a larger image is shrunk to this many pixels a side.
const WIDEST_TEXT: u32 = 40;

/// An image, and two lines about it.
pub type Captioned<'a> = (&'a [u8], [String; 2]);

pub fn png(shape: Shape, images: &[Captioned]) -> Result<Vec<u8>> {
    let images = &images[..images.len().min(MOST_IMAGES)];
    let columns =
        (images.len() as f32 * 1.5).sqrt().ceil().clamp(1.0, images.len().max(1) as f32) as u32;
    let (across, down) = (IMAGE_SIDE + GAP, IMAGE_SIDE + 2 * LINE_HEIGHT + GAP);
    let size = (GAP + columns * across, GAP + (images.len() as u32).div_ceil(columns) * down);
    let mut sheet = RgbImage::from_pixel(size.0, size.1, Rgb([255; 3]));
    for (index, (pixels, caption)) in (0..).zip(images) {
        let (left, top) = (GAP + index % columns * across, GAP + index / columns * down);
        let enlarged =
            picture(shape, pixels).resize(IMAGE_SIDE, IMAGE_SIDE, FilterType::Nearest).into_rgb8();
        imageops::replace(&mut sheet, &enlarged, left.into(), top.into());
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
    if picture.width().max(picture.height()) > WIDEST_TEXT {
        picture = picture.thumbnail(WIDEST_TEXT, WIDEST_TEXT);
    }
    let shade =
        |pixel: &image::Luma<u8>| ["  ", "░░", "▒▒", "▓▓", "██"][(usize::from(pixel[0]) + 32) / 64];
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
    for (place, character) in (0..IMAGE_SIDE / GLYPH_WIDTH).zip(text.chars()) {
        let glyph =
            BASIC_LEGACY.get(character as usize).unwrap_or(&BASIC_LEGACY[usize::from(b'?')]);
        for (y, bits) in (top..).zip(glyph) {
            for x in (0..GLYPH_WIDTH).filter(|x| bits >> x & 1 == 1) {
                sheet[(left + place * GLYPH_WIDTH + x, y)] = Rgb([0; 3]);
            }
        }
    }
}
