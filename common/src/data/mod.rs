//! Labelled images, kept as bytes.

pub mod idx;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::kernels::{Kernels, prefetch};
use crate::limits;
use crate::random::{Purpose, Random};
use crate::tensor::{Line, floats_mut};

/// A pixel's byte becomes the input `byte * scale + offset`.
#[derive(Clone, Copy)]
pub(crate) struct PixelMap {
    pub scale: f32,
    pub offset: f32,
}

pub struct Data {
    pub train: Dataset,
    pub test: Dataset,
}

#[derive(Clone, PartialEq)]
pub struct Dataset {
    shape: Shape,
    images: Vec<u8>,
    labels: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub height: usize,
    pub width: usize,
}

impl Dataset {
    /// `images` holds one image per label, row by row.
    pub fn new(shape: Shape, images: Vec<u8>, labels: Vec<u16>) -> Result<Self> {
        let (count, expected) = (labels.len(), labels.len().saturating_mul(shape.pixels()));
        ensure!(
            images.len() == expected,
            "expected {expected} pixels for {count} images of {shape}, found {}",
            images.len()
        );
        let set = Self { shape, images, labels };
        let (classes, limit) = (set.classes(), limits::CLASSES);
        ensure!(classes <= limit, "{classes} classes are past the limit of {limit}");
        Ok(set)
    }

    /// Speckled 5 x 7 images of three classes, each with one bright row. For tests and self-checks.
    pub fn synthetic(count: usize, seed: u64) -> Self {
        let shape = Shape { height: 5, width: 7 };
        let mut random = Random::new(seed, Purpose::Testing, 0, 0);
        let labels: Vec<u16> = (0..count).map(|index| (index % 3) as u16).collect();
        let mut images = Vec::new();
        for &label in &labels {
            images.extend((0..shape.pixels()).map(|pixel| {
                let lit = pixel / shape.width == usize::from(label) || random.below(4) == 0;
                if lit { random.below(256) as u8 } else { 0 }
            }));
        }
        Self { shape, images, labels }
    }

    /// The labels as little-endian 16-bit numbers, after the images.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.images[..], bytemuck::cast_slice(&self.labels)].concat()
    }

    pub fn with_capacity(shape: Shape, count: usize) -> Self {
        let images = Vec::with_capacity(count * shape.pixels());
        Self { shape, images, labels: Vec::with_capacity(count) }
    }

    /// Appends samples as [`Dataset::to_bytes`] wrote them.
    pub fn extend_from_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let sample_bytes = self.shape.pixels() + size_of::<u16>();
        ensure!(bytes.len().is_multiple_of(sample_bytes), "the last sample is cut off");
        let (images, labels) = bytes.split_at(bytes.len() / sample_bytes * self.shape.pixels());
        self.images.extend_from_slice(images);
        self.labels.extend(labels.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)));
        Ok(())
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn len(&self) -> usize {
        self.labels.len()
    }

    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }

    /// One more than the highest label.
    pub fn classes(&self) -> usize {
        self.labels.iter().max().map_or(0, |&label| usize::from(label) + 1)
    }

    pub fn labels(&self) -> &[u16] {
        &self.labels
    }

    pub fn images(&self) -> &[u8] {
        &self.images
    }

    pub fn image(&self, index: usize) -> &[u8] {
        &self.images[index * self.shape.pixels()..][..self.shape.pixels()]
    }

    pub fn select(&self, indices: impl ExactSizeIterator<Item = usize>) -> Self {
        let mut selection = Self::with_capacity(self.shape, indices.len());
        for index in indices {
            selection.images.extend_from_slice(self.image(index));
            selection.labels.push(self.labels[index]);
        }
        selection
    }

    /// Writes an image as a network's inputs.
    pub(crate) fn write_inputs(
        &self,
        kernels: Kernels,
        map: PixelMap,
        index: usize,
        inputs: &mut [Line],
    ) {
        fearless_simd::dispatch!(kernels.0, _ => {
            for (input, &pixel) in floats_mut(inputs).iter_mut().zip(self.image(index)) {
                *input = f32::from(pixel) * map.scale + map.offset;
            }
        });
    }

    pub(crate) fn prefetch(&self, index: usize) {
        self.image(index).chunks(Line::BYTES).take(64).for_each(|line| prefetch(line.as_ptr()));
        prefetch(&self.labels[index]);
    }
}

impl Shape {
    pub fn pixels(self) -> usize {
        self.height.saturating_mul(self.width)
    }

    /// Checks that `count` such images are at least one, and within the limits.
    pub(crate) fn check(self, count: usize) -> Result<()> {
        ensure!(count > 0 && self.pixels() > 0, "{count} images of {self} are no data");
        let limit = limits::IMAGE_PIXELS;
        ensure!(self.pixels() <= limit, "images of {self} are past the limit of {limit} pixels");
        ensure!(
            count <= limits::SAMPLES && count * self.pixels() <= limits::DATA_BYTES,
            "{count} images of {self} are past the limit of {} images and {} GiB",
            limits::SAMPLES,
            limits::DATA_BYTES >> 30
        );
        Ok(())
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} x {}", self.height, self.width)
    }
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Dataset({} images of {})", self.len(), self.shape)
    }
}
