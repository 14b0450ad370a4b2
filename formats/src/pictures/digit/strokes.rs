//! Finds the strokes that make up the digit, among specks and the paper's edges.

use image::{GrayImage, Luma};
use itertools::iproduct;

/// A pixel with at least this much ink belongs to a stroke.
const MIN_INK: u8 = 80;

/// A connected group of pixels with ink. Its `mass` is the sum of that ink.
struct Stroke {
    pixels: Vec<(u32, u32)>,
    mass: u64,
    /// The first and the last column, and the first and the last row.
    bounds: [[u32; 2]; 2],
}

/// The heaviest stroke and those near it, cropped.
pub(super) fn cut_out(ink: GrayImage) -> Option<GrayImage> {
    let mut strokes = all_strokes(ink.clone());
    let (width, height) = ink.dimensions();
    // What touches the frame is more likely a table or a finger, unless it is all there is.
    let weight = |stroke: &Stroke| {
        let [[left, right], [top, bottom]] = stroke.bounds;
        let touches = left == 0 || top == 0 || right + 1 == width || bottom + 1 == height;
        stroke.mass / if touches { 8 } else { 1 }
    };
    let heaviest = (0..strokes.len()).max_by_key(|&index| weight(&strokes[index]))?;
    let mut digit = strokes.swap_remove(heaviest);
    strokes.retain(|stroke| stroke.mass * 60 >= digit.mass); // Drops specks.
    // The digit grows, and so comes near to further strokes.
    loop {
        let near: Vec<_> = strokes.extract_if(.., |stroke| digit.is_near(stroke)).collect();
        if near.is_empty() {
            break;
        }
        near.into_iter().flat_map(|stroke| stroke.pixels).for_each(|pixel| digit.add(pixel, 0));
    }

    let [[left, right], [top, bottom]] = digit.bounds;
    let mut cut = GrayImage::new(right - left + 1, bottom - top + 1);
    digit.pixels.into_iter().for_each(|(x, y)| cut[(x - left, y - top)] = ink[(x, y)]);
    Some(cut)
}

fn all_strokes(mut ink: GrayImage) -> Vec<Stroke> {
    let (width, height) = ink.dimensions();
    let mut strokes = Vec::new();
    for (y, x) in iproduct!(0..height, 0..width) {
        if ink[(x, y)][0] < MIN_INK {
            continue;
        }
        let mut stroke = Stroke { pixels: Vec::new(), mass: 0, bounds: [[x, x], [y, y]] };
        stroke.add((x, y), std::mem::take(&mut ink[(x, y)][0]));
        // The stroke's own pixels are the queue of those whose neighbours are still to be seen.
        let mut seen = 0;
        while let Some(&(x, y)) = stroke.pixels.get(seen) {
            seen += 1;
            let around = |at: u32| [at.wrapping_sub(1), at, at + 1];
            for (x, y) in iproduct!(around(x), around(y)) {
                if let Some(Luma([shade @ MIN_INK..=255])) = ink.get_pixel_mut_checked(x, y) {
                    stroke.add((x, y), std::mem::take(shade));
                }
            }
        }
        strokes.push(stroke);
    }
    strokes
}

impl Stroke {
    fn add(&mut self, (x, y): (u32, u32), shade: u8) {
        self.pixels.push((x, y));
        self.mass += u64::from(shade);
        for ([first, last], at) in self.bounds.iter_mut().zip([x, y]) {
            (*first, *last) = (at.min(*first), at.max(*last));
        }
    }

    fn side(&self) -> u32 {
        self.bounds.iter().map(|[first, last]| last - first + 1).max().unwrap_or_default()
    }

    /// A far longer stroke is no part of this digit, however near.
    fn is_near(&self, other: &Stroke) -> bool {
        let gap = |(a, b): (&[u32; 2], [u32; 2])| a[0].max(b[0]).saturating_sub(a[1].min(b[1]));
        let gaps = self.bounds.iter().zip(other.bounds).map(gap);
        gaps.max().unwrap_or_default() * 3 <= self.side() && other.side() <= 2 * self.side()
    }
}
