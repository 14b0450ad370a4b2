//! The types that the layers' plain float64 references share. Only tests use them.

use crate::data::image::Shape;

/// One row per sample. A map lies in it as in PyTorch, channel by channel.
pub type Values = ndarray::Array2<f64>;

/// A layer's backward pass. It takes the deltas of the layer's outputs, and returns the deltas of
/// its inputs and the gradient of its parameters, in plain order.
pub type Backward<'a> = Box<dyn FnOnce(Values) -> (Values, Vec<f64>) + 'a>;

/// Reorders images, which have a pixel's channels side by side.
pub fn channels_first(images: Values, shape: Shape) -> Values {
    Values::from_shape_fn(images.dim(), |(sample, index)| {
        images[[sample, index % shape.positions() * shape.channels + index / shape.positions()]]
    })
}
