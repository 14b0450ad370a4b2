//! Makes a picture of a handwritten digit look like one of MNIST's: light on dark, with strokes an
//! eighth of its size, fitted into 20 x 20 pixels and centred by its mass in 28 x 28.

mod ink;
mod strokes;

use anyhow::{Context, Result};
use image::imageops::{self, FilterType};
use image::{GrayImage, Luma};

const SIDE: u32 = 28;
const BOX: u32 = 20;
/// The strokes are thickened at this many times the final size.
const ZOOM: u32 = 8;
/// A stroke's width, as a share of the box.
const STROKE_SHARE: f32 = 1.0 / 8.0;

pub(crate) fn prepare(picture: GrayImage) -> Result<Vec<u8>> {
    if is_prepared(&picture) {
        return Ok(picture.into_raw());
    }
    let digit = ink::find(picture).and_then(strokes::cut_out);
    let digit = digit.context("it looks blank: there is no digit in it")?;
    Ok(centre(&shrink(&thicken(&enlarge(&digit)))))
}

/// Whether it is like MNIST's already. An image that was saved from that set must stay as it is.
fn is_prepared(picture: &GrayImage) -> bool {
    let span = |axis: fn((u32, u32)) -> u32| {
        Some(lit(picture).map(axis).max()? - lit(picture).map(axis).min()? + 1)
    };
    let is_central = |&centre: &f32| (centre - SIDE as f32 / 2.0).abs() < 1.0;
    let fills_box = |side| (BOX - 4..=BOX + 1).contains(&side);
    picture.dimensions() == (SIDE, SIDE)
        && span(|(x, _)| x).max(span(|(_, y)| y)).is_some_and(fills_box)
        && mass_centre(picture).iter().all(is_central)
}

/// Black and white, with its longer side at `BOX * ZOOM`.
fn enlarge(digit: &GrayImage) -> GrayImage {
    let (width, height) = fit(digit, BOX * ZOOM);
    let resized = imageops::resize(digit, width, height, FilterType::Triangle);
    // Shrinking leaves a hairline faint.
    let brightest = resized.iter().max().copied().unwrap_or_default();
    let threshold = if brightest < 200 { brightest / 4 } else { 110 };
    GrayImage::from_fn(width, height, |x, y| {
        Luma([if resized[(x, y)][0] > threshold { 255 } else { 0 }])
    })
}

fn thicken(digit: &GrayImage) -> GrayImage {
    let is_lit = |x: u32, y: u32| digit.get_pixel_checked(x, y).is_some_and(|pixel| pixel[0] > 0);
    let edges = |(x, y): (u32, u32)| {
        let neighbours = [(x + 1, y), (x.wrapping_sub(1), y), (x, y + 1), (x, y.wrapping_sub(1))];
        neighbours.into_iter().filter(|&(x, y)| !is_lit(x, y)).count()
    };
    // A stroke's area is its width times half its outline. Pixel edges overstate that by 4/pi.
    let outline = lit(digit).map(edges).sum::<usize>() as f32 * std::f32::consts::FRAC_PI_4;
    let width = 2.0 * lit(digit).count() as f32 / outline;
    let radius = (((BOX * ZOOM) as f32 * STROKE_SHARE - width) / 2.0).max(0.0) as u32;

    let mut thick = GrayImage::new(digit.width() + 2 * radius, digit.height() + 2 * radius);
    let square = (0..=2 * radius).flat_map(|dx| (0..=2 * radius).map(move |dy| (dx, dy)));
    let is_inside = |&(dx, dy): &(u32, u32)| {
        dx.abs_diff(radius).pow(2) + dy.abs_diff(radius).pow(2) <= radius.pow(2)
    };
    let disc: Vec<_> = square.filter(is_inside).collect();
    for (x, y) in lit(digit) {
        disc.iter().for_each(|&(dx, dy)| thick[(x + dx, y + dy)] = Luma([255]));
    }
    thick
}

/// Each pixel becomes the mean of the area that it covers.
fn shrink(digit: &GrayImage) -> GrayImage {
    let (width, height) = fit(digit, BOX);
    imageops::thumbnail(digit, width, height)
}

fn centre(digit: &GrayImage) -> Vec<u8> {
    let [x, y] = mass_centre(digit).map(|centre| (SIDE as f32 / 2.0 - centre).round() as i64);
    let inside = |offset: i64, size: u32| offset.clamp(0, i64::from(SIDE - size));
    let mut frame = GrayImage::new(SIDE, SIDE);
    imageops::replace(&mut frame, digit, inside(x, digit.width()), inside(y, digit.height()));
    frame.into_raw()
}

fn mass_centre(picture: &GrayImage) -> [f32; 2] {
    let moment = |weight: fn(u32, u32) -> u32| {
        let pixels = picture.enumerate_pixels();
        pixels.map(|(x, y, pixel)| weight(x, y) * u32::from(pixel[0])).sum::<u32>() as f32
    };
    [moment(|x, _| x), moment(|_, y| y)].map(|sum| sum / moment(|_, _| 1))
}

/// The coordinates of the pixels that are not black.
fn lit(picture: &GrayImage) -> impl Iterator<Item = (u32, u32)> {
    picture.enumerate_pixels().filter(|(.., pixel)| pixel[0] > 0).map(|(x, y, _)| (x, y))
}

/// The picture's size, scaled so that its longer side is `side`.
fn fit(picture: &GrayImage, side: u32) -> (u32, u32) {
    let longer = picture.width().max(picture.height());
    let scaled = |size: u32| ((size * side + longer / 2) / longer).max(1);
    (scaled(picture.width()), scaled(picture.height()))
}
