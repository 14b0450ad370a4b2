//! The size of an image, and how its bytes become a network's inputs.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::kernels::Kernels;
use crate::limits;
use crate::tensor::{Line, floats_mut};

/// A pixel's byte becomes the input `byte * scale + offset`.
#[derive(Clone, Copy)]
pub struct PixelMap {
    pub scale: f32,
    pub offset: f32,
}

/// An image is stored row by row, with a pixel's channels side by side.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub height: usize,
    pub width: usize,
    /// 1 for grey, 3 for colour. A map inside a network may have any number.
    pub channels: usize,
}

impl PixelMap {
    pub(crate) fn write_inputs(self, kernels: Kernels, image: &[u8], inputs: &mut [Line]) {
        fearless_simd::dispatch!(kernels.0, _ => {
            for (input, &pixel) in floats_mut(inputs).iter_mut().zip(image) {
                *input = f32::from(pixel) * self.scale + self.offset;
            }
        });
    }
}

impl Shape {
    pub const MNIST: Self = Self::grey(28, 28);

    pub const fn grey(height: usize, width: usize) -> Self {
        Self { height, width, channels: 1 }
    }

    pub fn positions(self) -> usize {
        self.height.saturating_mul(self.width)
    }

    /// The bytes of an image, and so a network's inputs.
    pub fn pixels(self) -> usize {
        self.positions().saturating_mul(self.channels)
    }

    /// Checks that `count` such images are neither empty nor past the limits.
    pub fn check(self, count: usize) -> Result<()> {
        let channels = self.channels;
        ensure!(matches!(channels, 1 | 3), "an image has 1 or 3 channels, not {channels}");
        ensure!(count > 0 && self.pixels() > 0, "{count} images of {self} are no data");
        let limit = limits::IMAGE_PIXELS;
        ensure!(self.pixels() <= limit, "images of {self} are past the limit of {limit} pixels");
        let (max, gib) = (limits::SAMPLES, limits::DATA_BYTES >> 30);
        let fits = count <= max && count * self.pixels() <= limits::DATA_BYTES;
        ensure!(fits, "{count} images of {self} are past the limit of {max} images and {gib} GiB");
        Ok(())
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let colour = if self.channels == 1 { "" } else { " in colour" };
        write!(f, "{} x {}{colour}", self.height, self.width)
    }
}

impl std::str::FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split(['x', 'X']).map(|size| size.trim().parse()).collect::<Vec<_>>()[..] {
            [Ok(height), Ok(width)] => Ok(Self::grey(height, width)),
            [Ok(height), Ok(width), Ok(channels @ (1 | 3))] => Ok(Self { height, width, channels }),
            _ => Err("expected HEIGHTxWIDTH, or HEIGHTxWIDTHx3 for colour"),
        }
    }
}
