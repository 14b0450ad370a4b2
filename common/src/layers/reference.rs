//! The types that the layers' plain float64 references share. Only tests use them.

/// One row per sample.
pub type Values = ndarray::Array2<f64>;

/// A layer's backward pass. It takes the deltas of the layer's outputs, and returns the deltas of
/// its inputs and the gradient of its parameters, in plain order.
pub type Backward<'a> = Box<dyn FnOnce(Values) -> (Values, Vec<f64>) + 'a>;
