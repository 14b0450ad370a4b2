//! The window that a convolution or a pooling slides over a map.

use std::ops::Range;

use crate::data::image::Shape;

/// Each size is a height and a width.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
}

impl Window {
    /// The window that covers a whole map.
    pub fn whole(map: Shape) -> Self {
        Self { kernel: [map.height, map.width], stride: [1; 2], padding: [0; 2] }
    }

    /// A map with the padding on all four sides.
    pub fn padded(self, map: Shape) -> Shape {
        let [down, across] = self.padding;
        Shape { height: map.height + 2 * down, width: map.width + 2 * across, ..map }
    }

    /// The map of the places at which the window fits. `None` if there is no such place.
    pub fn slide(self, map: Shape) -> Option<Shape> {
        let count = |size: usize, axis: usize| {
            Some(size.checked_sub(self.kernel[axis])? / self.stride[axis] + 1)
        };
        let Shape { height, width, channels } = self.padded(map);
        Some(Shape { height: count(height, 0)?, width: count(width, 1)?, channels })
    }

    /// Along an axis of this size, what the window covers at one of its places, without the padding.
    #[inline(always)]
    pub fn covers(self, axis: usize, place: usize, size: usize) -> Range<usize> {
        let (first, padding) = (place * self.stride[axis], self.padding[axis]);
        first.saturating_sub(padding)..size.min((first + self.kernel[axis]).saturating_sub(padding))
    }
}
