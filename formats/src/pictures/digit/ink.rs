//! Tells ink from paper, whatever their shades, the lighting and the grain (the paper's noise).

use image::imageops::{self, FilterType};
use image::{GrayImage, Luma};
use ndarray::{Array2, Axis};

/// A larger picture is shrunk first. A hairline survives that, only fainter.
const MAX_SIDE: u32 = 2000;
/// The paper's shade is estimated on a grid of at most this many cells a side.
const CELLS: u32 = 96;
/// Ink must stand out from the paper by this share, in addition to the grain.
const MIN_CONTRAST: f32 = 0.04;
/// A line through the whole picture that is darker than this is a stroke, and not a ruled line.
const MAX_RULED_LINE_INK: f32 = 0.35;

/// How much ink each pixel has, from 0 for paper to 255. `None` if nothing stands out.
pub(super) fn find(picture: GrayImage) -> Option<GrayImage> {
    let mut picture = shrink_to(&picture, MAX_SIDE);
    let mut cells = shrink_to(&picture, CELLS);
    let light = estimate_paper(&cells);
    let light_misfit = misfit(&light, &cells);
    imageops::invert(&mut cells);
    let dark = estimate_paper(&cells);
    let is_dark = misfit(&dark, &cells) < light_misfit;
    if is_dark {
        imageops::invert(&mut picture);
    }
    let paper = if is_dark { dark } else { light };

    let (width, height) = picture.dimensions();
    let paper = imageops::resize(&paper, width, height, FilterType::Triangle);
    let mut ink = Array2::from_shape_fn((height as usize, width as usize), |(y, x)| {
        let [paper, shade] =
            [&paper, &picture].map(|image| f32::from(image[(x as u32, y as u32)][0]));
        // A shadow darkens paper and ink by the same factor.
        (paper - shade) / paper.max(64.0)
    });
    if width.max(height) >= 150 {
        ink = smooth(&ink);
    }
    remove_ruled_lines(&mut ink);

    // `grain` is the deviation of the paper's noise, and `level` its mean. Both come from low
    // quantiles, because ink may cover most of a tight crop. The factors hold for normal noise.
    let three_rows_down = ink.iter().skip(3 * width as usize);
    let steps = ink.iter().zip(three_rows_down).map(|(above, below)| (above - below).abs());
    let grain = 2.2 * quantile(steps.chain([0.0]), 0.25);
    let level = quantile(ink.iter().copied(), 0.1) + 1.3 * grain;
    // A few specks must not decide how strong the ink is.
    let speck_share = (30.0 / ink.len() as f32).min(0.01);
    let strongest = quantile(ink.iter().copied(), 1.0 - speck_share) - level;
    (strongest > MIN_CONTRAST + 6.0 * grain).then(|| {
        let (none, full) = (level + (0.2 * strongest).max(2.0 * grain), level + 0.8 * strongest);
        GrayImage::from_fn(width, height, |x, y| {
            Luma([((ink[(y as usize, x as usize)] - none) / (full - none) * 255.0) as u8])
        })
    })
}

fn shrink_to(picture: &GrayImage, side: u32) -> GrayImage {
    let factor = picture.width().max(picture.height()).div_ceil(side);
    let (width, height) = picture.dimensions();
    imageops::thumbnail(picture, width.div_ceil(factor), height.div_ceil(factor))
}

/// Estimates the paper by a morphological closing: each cell takes its lightest neighbour, and then
/// its darkest. That removes narrow dark strokes, and keeps gradients and the edges of shadows.
fn estimate_paper(cells: &GrayImage) -> GrayImage {
    let mut cells = cells.clone();
    let (width, height) = cells.dimensions();
    let reach = width.max(height).div_ceil(7);
    let around = |at: u32, size: u32| at.saturating_sub(reach)..size.min(at + reach + 1);
    for pick in [u8::max, u8::min] {
        let picked =
            |shades: &mut dyn Iterator<Item = u8>| Luma([shades.reduce(pick).unwrap_or_default()]);
        let rows = GrayImage::from_fn(width, height, |x, y| {
            picked(&mut around(x, width).map(|x| cells[(x, y)][0]))
        });
        cells = GrayImage::from_fn(width, height, |x, y| {
            picked(&mut around(y, height).map(|y| rows[(x, y)][0]))
        });
    }
    cells
}

/// Scores a guess that the paper is light, or dark; lower is better. The right guess removes the
/// strokes, so its paper is smoother. In a tight crop both are smooth, but the right one matches
/// the picture's edge.
fn misfit(paper: &GrayImage, cells: &GrayImage) -> u64 {
    let (width, height) = paper.dimensions();
    let at = |(x, y, here): (u32, u32, &Luma<u8>)| {
        let gap = |other: &Luma<u8>| u64::from(here[0].abs_diff(other[0])).pow(2);
        let neighbours = [(x + 1, y), (x, y + 1)].map(|(x, y)| paper.get_pixel_checked(x, y));
        let is_edge = x == 0 || y == 0 || x + 1 == width || y + 1 == height;
        neighbours.into_iter().flatten().map(gap).sum::<u64>()
            + u64::from(is_edge) * gap(&cells[(x, y)]) / 2
    };
    paper.enumerate_pixels().map(at).sum()
}

/// The mean of each pixel and its neighbours, which evens out grain.
fn smooth(ink: &Array2<f32>) -> Array2<f32> {
    let (height, width) = ink.dim();
    let around = |at: usize, size: usize| [at.saturating_sub(1), at, (at + 1).min(size - 1)];
    let rows = Array2::from_shape_fn(ink.dim(), |(y, x)| {
        around(x, width).map(|x| ink[(y, x)]).iter().sum::<f32>()
    });
    Array2::from_shape_fn(ink.dim(), |(y, x)| {
        around(y, height).map(|y| rows[(y, x)]).iter().sum::<f32>() / 9.0
    })
}

/// A ruled line runs through the whole picture. So may a stroke in a tight crop, but it is darker.
fn remove_ruled_lines(ink: &mut Array2<f32>) {
    let [rows, columns] = [0, 1].map(|axis| {
        let lines = ink.axis_iter(Axis(axis)).map(|line| quantile(line.iter().copied(), 0.2));
        lines.map(|line| if line < MAX_RULED_LINE_INK { line } else { 0.0 }).collect::<Vec<_>>()
    });
    for ((y, x), value) in ink.indexed_iter_mut() {
        *value -= rows[y].max(columns[x]);
    }
}

fn quantile(values: impl Iterator<Item = f32>, share: f32) -> f32 {
    let mut values: Vec<f32> = values.collect();
    let index = ((values.len() as f32 * share) as usize).min(values.len() - 1);
    *values.select_nth_unstable_by(index, f32::total_cmp).1
}
