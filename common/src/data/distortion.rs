//! Random affine and elastic distortion of an image, with one bilinear resampling.

use std::cell::RefCell;

use fearless_simd::{Select, Simd, SimdBase, SimdFloat, SimdInt, dispatch, f32x16, i32x16};
use serde::{Deserialize, Serialize};

use super::image::{PixelMap, Shape};
use crate::kernels::{Kernels, load, store};
use crate::random::Random;
use crate::tensor::{Line, floats, floats_mut};

/// The most that an image is distorted by. The fields are the recipe's keys of the same names.
#[derive(Clone, Copy, Default)]
pub struct Distortion {
    pub rotation: f64,
    pub scale: f64,
    pub stretch: f64,
    pub slant: f64,
    pub shift: f64,
    pub elastic_alpha: f64,
    pub elastic_sigma: f64,
    pub mirror: bool,
    pub edges: Edges,
}

/// What a distortion finds beyond an image's edges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edges {
    /// Pixels of 0, as around a digit.
    #[default]
    Blank,
    /// The image's own reflection, which leaves a photograph without black borders.
    Reflect,
}

pub struct Distorter {
    amounts: Distortion,
    shape: Shape,
    map: PixelMap,
    /// How much each row (or column) of elastic noise moves each row (or column) of pixels.
    row_weights: Vec<Vec<Line>>,
    column_weights: Vec<Vec<Line>>,
}

/// Each buffer has one entry per pixel, in rows padded to whole lines, unless it says otherwise.
#[derive(Default)]
struct Scratch {
    /// The image with a blank border: one pixel before each side and two after.
    bordered: Vec<u8>,
    /// A quad packs a bordered pixel and its neighbours right, below and below right into one word.
    quads: Vec<i32>,
    /// For both axes, each row of noise smoothed along the row.
    noise: Vec<[Line; 2]>,
    /// The index of the quad that each pixel is sampled from, and a copy of that quad.
    sources: Vec<[i32; Line::FLOATS]>,
    sampled: Vec<[i32; Line::FLOATS]>,
    /// Where in its quad each pixel is sampled, on both axes.
    fractions: Vec<[Line; 2]>,
    pixels: Vec<Line>,
}

impl Distorter {
    /// `None` if the amounts distort nothing.
    pub fn new(amounts: Distortion, shape: Shape, map: PixelMap) -> Option<Self> {
        let Distortion { rotation, scale, stretch, slant, shift, elastic_alpha, .. } = amounts;
        let weights = |pixels| match elastic_alpha > 0.0 {
            true => smoothing_weights(pixels, amounts.elastic_sigma),
            false => Vec::new(),
        };
        let (row_weights, column_weights) = (weights(shape.height), weights(shape.width));
        let distorts = [rotation, scale, stretch, slant, shift, elastic_alpha] != [0.0; 6];
        (distorts || amounts.mirror).then_some(Self {
            amounts,
            shape,
            map,
            row_weights,
            column_weights,
        })
    }

    /// Writes the distorted image as a network's inputs.
    pub fn distort(&self, kernels: Kernels, image: &[u8], mut random: Random, out: &mut [Line]) {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
        SCRATCH.with_borrow_mut(|scratch| {
            dispatch!(kernels.0, simd => {
                self.draw_noise(simd, &mut random, scratch);
                self.locate_sources(simd, &mut random, scratch);
            });
            let Shape { height, width, channels } = self.shape;
            for channel in 0..channels {
                dispatch!(kernels.0, simd => self.interpolate(simd, &image[channel..], scratch));
                let rows = floats_mut(out)[channel..].chunks_mut(width * channels).take(height);
                for (out, row) in rows.zip(scratch.pixels.chunks(Line::count(width))) {
                    copy_every(out, channels, &floats(row)[..width], 1);
                }
            }
        });
    }

    /// Draws the elastic distortion's noise, and smooths it along each row.
    #[inline(always)]
    fn draw_noise<S: Simd>(&self, simd: S, random: &mut Random, scratch: &mut Scratch) {
        let (row_lines, alpha) = (Line::count(self.shape.width), self.amounts.elastic_alpha as f32);
        scratch.noise.clear();
        scratch.noise.resize(self.row_weights.len() * row_lines, [Line::ZERO; 2]);
        for row in scratch.noise.chunks_mut(row_lines) {
            for weights in &self.column_weights {
                for axis in 0..2 {
                    let value = random.symmetric(alpha);
                    for (sums, weight) in row.iter_mut().zip(weights) {
                        sums[axis] = store(load(simd, &sums[axis]) + load(simd, weight) * value);
                    }
                }
            }
        }
    }

    /// Finds where in the bordered image each pixel of the result comes from.
    #[inline(always)]
    fn locate_sources<S: Simd>(&self, simd: S, random: &mut Random, scratch: &mut Scratch) {
        let Distortion { rotation, scale, stretch, slant, shift, .. } = self.amounts;
        let mut draw = |amount: f64| random.symmetric(amount as f32);
        let (sin, cos) = libm::sincosf(draw(rotation * std::f64::consts::PI / 180.0));
        let zoom = 1.0 + draw(scale);
        let (sin, cos) = (sin / zoom, cos / zoom);
        let (shift, widening, slant) =
            ([draw(shift), draw(shift)], 1.0 + draw(stretch), draw(slant));
        let is_mirrored = self.amounts.mirror && draw(1.0) < 0.0;
        let widening = if is_mirrored { -widening } else { widening };
        // How far the source moves, on both axes, for one pixel to the right and for one down.
        let by_right = [cos / widening, -sin / widening];
        let by_down = [sin + cos * slant, cos - sin * slant];

        let Shape { height, width, .. } = self.shape;
        let row_lines = Line::count(width);
        let centre = [(width - 1) as f32 / 2.0, (height - 1) as f32 / 2.0];
        let lanes = load(simd, &Line(std::array::from_fn(|lane| lane as f32)));
        scratch.sources.resize(height * row_lines, [0; Line::FLOATS]);
        scratch.fractions.resize(height * row_lines, [Line::ZERO; 2]);
        for row in 0..height {
            let down = row as f32 - centre[1] - shift[1];
            for line in 0..row_lines {
                let right = lanes + ((line * Line::FLOATS) as f32 - centre[0] - shift[0]);
                let mut x = right * by_right[0] + (by_down[0] * down + centre[0] + 1.0);
                let mut y = right * by_right[1] + (by_down[1] * down + centre[1] + 1.0);
                for (noise_row, weights) in self.row_weights.iter().enumerate() {
                    let noise = &scratch.noise[noise_row * row_lines + line];
                    x += load(simd, &noise[0]) * floats(weights)[row];
                    y += load(simd, &noise[1]) * floats(weights)[row];
                }
                if self.amounts.edges == Edges::Reflect {
                    (x, y) = (reflect(simd, x, width), reflect(simd, y, height));
                }
                let (x, y) = (clamp(simd, x, width + 1), clamp(simd, y, height + 1));
                let (left, top) = (x.floor(), y.floor());
                let source: i32x16<S> = (top * (width + 3) as f32 + left).to_int();
                scratch.sources[row * row_lines + line] = source.to_array();
                scratch.fractions[row * row_lines + line] = [store(x - left), store(y - top)];
            }
        }
    }

    #[inline(always)]
    fn interpolate<S: Simd>(&self, simd: S, image: &[u8], scratch: &mut Scratch) {
        let Scratch { bordered, quads, sources, sampled, fractions, pixels, .. } = scratch;
        let Shape { height, width, channels } = self.shape;
        let stride = width + 3;
        bordered.clear();
        bordered.resize((height + 3) * stride, 0);
        for (row, pixels) in
            bordered[stride + 1..].chunks_mut(stride).zip(image.chunks(width * channels))
        {
            copy_every(&mut row[..width], 1, pixels, channels);
        }
        // With the four neighbours in one word, a pixel costs one scattered load, not four.
        let count = bordered.len() - stride - 1;
        quads.resize(count, 0);
        let [a, b, c, d] = [0, 1, stride, stride + 1].map(|offset| &bordered[offset..][..count]);
        for (index, quad) in quads[..count].iter_mut().enumerate() {
            let (a, b, c, d) = (a[index] as i32, b[index] as i32, c[index] as i32, d[index] as i32);
            *quad = a | b << 8 | c << 16 | d << 24;
        }
        sampled.resize(sources.len(), [0; Line::FLOATS]);
        for (quad, &source) in sampled.as_flattened_mut().iter_mut().zip(sources.as_flattened()) {
            *quad = quads[(source as usize).min(count - 1)];
        }

        pixels.resize(sources.len(), Line::ZERO);
        for ((pixel, quad), [x, y]) in pixels.iter_mut().zip(sampled.iter()).zip(fractions.iter()) {
            let (quad, x, y) = (i32x16::load_array_ref(simd, quad), load(simd, x), load(simd, y));
            let top = blend((quad & 255).to_float(), (quad >> 8 & 255).to_float(), x);
            let bottom = blend((quad >> 16 & 255).to_float(), (quad >> 24 & 255).to_float(), x);
            *pixel = store(blend(top, bottom, y) * self.map.scale + self.map.offset);
        }
    }
}

/// The Gaussian weights by which each point of noise reaches the pixels of one axis.
///
/// Elastic distortion smooths uniform noise at every pixel. Smoothing leaves no detail finer than
/// `sigma`, so fewer points, scaled to the same variance, give a similar field with less work.
fn smoothing_weights(pixels: usize, sigma: f64) -> Vec<Vec<Line>> {
    let points = (libm::ceil(pixels as f64 / (0.8 * sigma)) as usize).clamp(1, pixels.min(1024));
    let spacing = pixels as f64 / points as f64;
    let height = (spacing / std::f64::consts::TAU).sqrt() / sigma;
    let weights = |point: usize| {
        let mut lines = vec![Line::ZERO; Line::count(pixels)];
        for (pixel, weight) in floats_mut(&mut lines)[..pixels].iter_mut().enumerate() {
            let distance = (pixel as f64 + 0.5 - (point as f64 + 0.5) * spacing) / sigma;
            if distance.abs() < 6.0 {
                *weight = (height * libm::exp(-distance * distance / 2.0)) as f32;
            }
        }
        lines
    };
    (0..points).map(weights).collect()
}

/// Copies every `from_step`th value to every `to_step`th place: one channel of an image.
#[inline(always)]
fn copy_every<T: Copy>(to: &mut [T], to_step: usize, from: &[T], from_step: usize) {
    match (to_step, from_step) {
        (1, 1) => to.copy_from_slice(from),
        _ => std::iter::zip(to.iter_mut().step_by(to_step), from.iter().step_by(from_step))
            .for_each(|(to, from)| *to = *from),
    }
}

#[inline(always)]
fn clamp<S: Simd>(simd: S, value: f32x16<S>, max: usize) -> f32x16<S> {
    let value = value.simd_gt(0.0).select(value, f32x16::splat(simd, 0.0));
    value.simd_lt(max as f32).select(value, f32x16::splat(simd, max as f32))
}

/// Folds a place in the bordered image back between the first pixel and the last. One that is still
/// outside after a fold at each end takes the first pixel.
#[inline(always)]
fn reflect<S: Simd>(simd: S, place: f32x16<S>, pixels: usize) -> f32x16<S> {
    let last = f32x16::splat(simd, (pixels - 1) as f32);
    clamp(simd, last - (last - (place - 1.0).abs()).abs(), pixels - 1) + 1.0
}

#[inline(always)]
fn blend<S: Simd>(from: f32x16<S>, to: f32x16<S>, fraction: f32x16<S>) -> f32x16<S> {
    from + (to - from) * fraction
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Purpose;

    const SHAPE: Shape = Shape::grey(41, 45);

    fn none() -> Distortion {
        Distortion::default()
    }

    /// Where a dot 10 pixels right of the centre lands, from the centre, in 500 draws.
    fn landings(amounts: Distortion) -> Vec<(f32, f32)> {
        landings_of(amounts, (10, 0))
    }

    fn landings_of(amounts: Distortion, (right, down): (usize, usize)) -> Vec<(f32, f32)> {
        let distorter =
            Distorter::new(amounts, SHAPE, PixelMap { scale: 1.0, offset: 0.0 }).unwrap();
        let mut image = vec![0; SHAPE.pixels()];
        image[(20 + down) * 45 + 22 + right] = 255;
        let land = |draw| {
            let mut out = vec![Line::ZERO; Line::count(SHAPE.pixels())];
            let random = Random::new(0, Purpose::Testing, 0, draw);
            distorter.distort(Kernels::vector(), &image, random, &mut out);
            let mean = |place: &dyn Fn(usize) -> usize| {
                let pixels = floats(&out).iter().enumerate();
                pixels.map(|(i, v)| place(i) as f32 * v).sum::<f32>()
                    / floats(&out).iter().sum::<f32>()
            };
            (mean(&|i| i % 45) - 22.0, mean(&|i| i / 45) - 20.0)
        };
        (0..500).map(land).collect()
    }

    fn assert_spans(values: impl Iterator<Item = f32> + Clone, from: f32, to: f32) {
        let (low, high) =
            (values.clone().fold(f32::MAX, f32::min), values.fold(f32::MIN, f32::max));
        let slack = (to - from) * 0.04;
        assert!((low - from).abs() < slack && (high - to).abs() < slack, "{low} to {high}");
    }

    #[test]
    fn each_amount_means_what_the_manual_says() {
        let shifted = landings(Distortion { shift: 3.0, ..none() });
        assert_spans(shifted.iter().map(|dot| dot.0), 7.0, 13.0);
        assert_spans(shifted.iter().map(|dot| dot.1), -3.0, 3.0);
        assert_spans(
            landings(Distortion { scale: 0.2, ..none() }).iter().map(|dot| dot.0),
            8.0,
            12.0,
        );
        assert_spans(
            landings(Distortion { stretch: 0.2, ..none() }).iter().map(|dot| dot.0),
            8.0,
            12.0,
        );
        assert_spans(
            landings_of(Distortion { slant: 0.3, ..none() }, (0, 10)).iter().map(|dot| dot.0),
            -3.0,
            3.0,
        );
        let degrees = |dot: &(f32, f32)| dot.1.atan2(dot.0).to_degrees();
        assert_spans(
            landings(Distortion { rotation: 30.0, ..none() }).iter().map(degrees),
            -30.0,
            30.0,
        );
    }

    #[test]
    fn half_the_images_are_mirrored_and_the_others_stay() {
        let dots = landings_of(Distortion { mirror: true, ..none() }, (10, 3));
        let count = |place| dots.iter().filter(|&&dot| dot == place).count();
        assert!((220..280).contains(&count((-10.0, 3.0))));
        assert_eq!(count((-10.0, 3.0)) + count((10.0, 3.0)), dots.len());
    }

    #[test]
    fn reflected_edges_go_on_with_the_image() {
        let amounts = Distortion { shift: 9.0, edges: Edges::Reflect, ..none() };
        let distorter =
            Distorter::new(amounts, SHAPE, PixelMap { scale: 1.0, offset: 0.0 }).unwrap();
        let ramp: Vec<u8> = (0..SHAPE.pixels()).map(|index| (100 + index % 45) as u8).collect();
        for draw in 0..20 {
            let mut out = vec![Line::ZERO; Line::count(SHAPE.pixels())];
            let random = Random::new(0, Purpose::Testing, 0, draw);
            distorter.distort(Kernels::vector(), &ramp, random, &mut out);
            let shift = 122.0 - floats(&out)[22];
            for (index, found) in floats(&out)[..SHAPE.pixels()].iter().enumerate() {
                let source = ((index % 45) as f32 - shift).abs();
                assert!(
                    (found - 100.0 - source.min(88.0 - source)).abs() < 1e-3,
                    "{draw}, {index}"
                );
            }
        }
    }

    #[test]
    fn the_channels_of_a_colour_image_move_together() {
        let amounts =
            Distortion { rotation: 30.0, elastic_alpha: 9.0, elastic_sigma: 5.0, ..none() };
        let distort = |shape: Shape, image: &[u8]| {
            let distorter = Distorter::new(amounts, shape, PixelMap { scale: 1.0, offset: 0.0 });
            let mut out = vec![Line::ZERO; Line::count(shape.pixels())];
            let random = Random::new(0, Purpose::Testing, 0, 0);
            distorter.unwrap().distort(Kernels::vector(), image, random, &mut out);
            floats(&out)[..shape.pixels()].to_vec()
        };
        let image: Vec<u8> = (0..3 * SHAPE.pixels()).map(|index| (index * 7) as u8).collect();
        let colour = distort(Shape { channels: 3, ..SHAPE }, &image);
        for channel in 0..3 {
            let plane: Vec<u8> = image[channel..].iter().step_by(3).copied().collect();
            assert!(distort(SHAPE, &plane).iter().eq(colour[channel..].iter().step_by(3)));
        }
    }

    #[test]
    fn elastic_distortion_is_as_strong_as_smoothed_noise_at_every_pixel() {
        let (alpha, sigma) = (30.0, 5.0);
        let expected = alpha / 3f32.sqrt() / (2.0 * sigma * std::f32::consts::PI.sqrt());
        let dots = landings(Distortion { elastic_alpha: 30.0, elastic_sigma: 5.0, ..none() });
        let squares = dots.iter().map(|dot| (dot.0 - 10.0).powi(2) + dot.1.powi(2));
        let deviation = (squares.sum::<f32>() / 1000.0).sqrt();
        assert!((deviation / expected - 1.0).abs() < 0.08, "{deviation} against {expected}");
    }
}
