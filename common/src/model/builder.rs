//! Turns the layers that a recipe names into those that run, and refuses a list that cannot work.

use anyhow::{Context, Result, bail, ensure};

use crate::data::image::Shape;
use crate::layers::activation::{Activation, ActivationLayer};
use crate::layers::batch_norm::BatchNorm;
use crate::layers::block::{Form, Place};
use crate::layers::convolution::Convolution;
use crate::layers::dense::Dense;
use crate::layers::dropout::Dropout;
use crate::layers::layer::Layer;
use crate::layers::max_pool::{MaxPool, Pooling};
use crate::layers::reshape::Reshape;
use crate::layers::spec::LayerSpec;
use crate::layers::window::Window;
use crate::limits;
use crate::tensor::Line;

/// A layer as the user knows it, with its sizes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stage {
    pub spec: LayerSpec,
    pub output: Form,
    /// With any running statistics.
    pub parameters: usize,
    /// In one sample's forward pass. A bias counts as one.
    pub multiply_adds: u64,
}

pub struct Builder {
    pub stages: Vec<Stage>,
    pub layers: Vec<Layer>,
    /// Of a block's matrices.
    pub forms: Vec<Form>,
    /// What the layers save for their backward passes, for one sample.
    pub saved_lines: usize,
    image: Shape,
    is_perceptron: bool,
    /// Of one sample, including those that are never stored whole.
    values: usize,
}

impl Builder {
    /// The last of `specs` is the layer that gives the logits.
    pub fn build(image: Shape, specs: &[LayerSpec], is_perceptron: bool) -> Result<Self> {
        let (stages, layers, forms) = (Vec::new(), Vec::new(), vec![Form::Flat(image.pixels())]);
        let mut builder =
            Self { stages, layers, forms, saved_lines: 0, image, is_perceptron, values: 0 };
        for (number, &spec) in (1..).zip(specs) {
            let input = builder.stages.last().map_or(Form::Map(image), |stage| stage.output);
            let stage = builder.add(spec, input);
            let name = match number == specs.len() {
                true => format!("the last layer, {spec},"),
                false => format!("layer {number}, {spec},"),
            };
            builder
                .stages
                .push(stage.with_context(|| format!("{name} cannot take {input} values"))?);
        }
        Ok(builder)
    }

    fn add(&mut self, spec: LayerSpec, input: Form) -> Result<Stage> {
        spec.check()?;
        let (output, parameters) = self.measure(spec, input)?;
        let is_product = matches!(spec, LayerSpec::Convolution { .. } | LayerSpec::Dense(_));
        let positions = if is_product { output.shape().positions() } else { 0 };
        let (shape, offset) = (input.shape(), self.lines());
        match spec {
            LayerSpec::Convolution { window, .. } => {
                let layer = Convolution::new(self.place(), shape, window, output.shape(), offset);
                self.push(Layer::Convolution(layer.into()), output);
            }
            LayerSpec::MaxPool(window) => self.add_pooling(shape, window, output),
            LayerSpec::GlobalMaxPool => self.add_pooling(shape, Window::whole(shape), output),
            LayerSpec::BatchNorm => {
                self.make_map();
                self.keep_activations_outputs();
                self.layers.push(Layer::BatchNorm(BatchNorm::new(self.place(), input, offset)));
                self.saved_lines += input.lines();
            }
            LayerSpec::Dense(units) => {
                self.make_flat();
                let layer = Dense::new(self.place().matrix, shape.pixels(), units, offset);
                self.push(Layer::Dense(layer), output);
            }
            LayerSpec::Dropout(rate) => {
                match self.layers.last_mut() {
                    Some(Layer::Activation(layer)) => layer.kept_share = (1.0 - rate) as f32,
                    _ => self.keep_activations_outputs(),
                }
                self.layers.push(Layer::Dropout(Dropout {
                    rate,
                    place: self.place(),
                    form: self.form(),
                }));
                self.saved_lines += self.form().lines();
            }
            LayerSpec::Activation(function) => match (function, self.layers.last_mut()) {
                (Activation::Relu, Some(Layer::BatchNorm(layer))) => layer.rectifies = true,
                _ => {
                    self.keep_activations_outputs();
                    let matrix = self.place().matrix;
                    self.layers.push(Layer::Activation(ActivationLayer {
                        function,
                        matrix,
                        kept_share: 1.0,
                    }));
                }
            },
        }
        Ok(Stage { spec, output, parameters, multiply_adds: parameters as u64 * positions as u64 })
    }

    /// A layer's outputs and parameters, checked against the limits before anything is allocated.
    fn measure(&mut self, spec: LayerSpec, input: Form) -> Result<(Form, usize)> {
        let slide = |window: Window| {
            let Form::Map(map) = input else {
                bail!("a dense layer has flattened them, so it must come before every dense layer")
            };
            let ([height, width], padded) = (window.kernel, window.padded(map));
            let (rows, columns) = (padded.height, padded.width);
            let with_padding = if padded == map { "" } else { " with the padding" };
            window.slide(map).with_context(|| {
                format!("its kernel of {height} x {width} is larger than their {rows} x {columns}{with_padding}")
            })
        };
        let (output, parameters) = match spec {
            LayerSpec::Convolution { channels, window } => {
                let output = Form::Map(Shape { channels, ..slide(window)? });
                let patch = window.kernel[0] * window.kernel[1] * input.shape().channels;
                let limit = limits::IMAGE_PIXELS;
                ensure!(
                    patch <= limit,
                    "{patch} values under its kernel are past the limit of {limit}"
                );
                self.values = self.values.saturating_add(window.padded(input.shape()).pixels());
                (output, (patch + 1) * channels)
            }
            LayerSpec::MaxPool(window) => (Form::Map(slide(window)?), 0),
            LayerSpec::GlobalMaxPool => (Form::Map(slide(Window::whole(input.shape()))?), 0),
            LayerSpec::BatchNorm => (input, 4 * input.shape().channels),
            LayerSpec::Dense(units) => (Form::Flat(units), (input.shape().pixels() + 1) * units),
            LayerSpec::Dropout(_) | LayerSpec::Activation(_) => (input, 0),
        };
        let before: usize = self.stages.iter().map(|stage| stage.parameters).sum();
        let (count, limit) = (before + parameters, limits::PARAMETERS);
        ensure!(
            count <= limit,
            "the network would have {count} parameters, past the limit of {limit}"
        );
        self.values = self.values.saturating_add(output.lines().saturating_mul(Line::FLOATS));
        let (count, limit) = (self.values, limits::SAMPLE_ACTIVATIONS);
        ensure!(
            count <= limit,
            "one sample would have {count} activations, past the limit of {limit}"
        );
        Ok((output, parameters))
    }

    fn add_pooling(&mut self, input: Shape, window: Window, output: Form) {
        self.make_map();
        // ReLU keeps the order of values, so it gives the same after the pooling, on fewer of them.
        let is_relu = |layer: &mut Layer| {
            matches!(layer, Layer::Activation(ActivationLayer { function: Activation::Relu, .. }))
        };
        let relu = self.layers.pop_if(is_relu);
        let (place, pooling) = (self.place(), Pooling { input, window, output: output.shape() });
        match self.layers.last_mut() {
            Some(Layer::Convolution(layer)) if layer.pooling.is_none() => {
                layer.pooling = Some(pooling);
                self.forms[place.matrix] = output;
            }
            _ => self.push(Layer::MaxPool(MaxPool { place, pooling }), output),
        }
        self.saved_lines += output.lines();
        if let Some(Layer::Activation(layer)) = relu {
            let layer = ActivationLayer { matrix: self.place().matrix, ..layer };
            self.layers.push(Layer::Activation(layer));
        }
    }

    /// Only a convolution reads the network's inputs as a map where they lie.
    fn make_map(&mut self) {
        if self.place().matrix == 0 {
            self.push(Layer::Reshape(Reshape::to_map(self.image)), Form::Map(self.image));
        }
    }

    /// A dense layer needs a flat matrix with current masks, and leaves none with its outputs.
    fn make_flat(&mut self) {
        // Outside training, dropout does not even record the masks.
        let writer = self.layers.iter().rfind(|layer| !matches!(layer, Layer::Dropout(_)));
        match (self.form(), writer) {
            (Form::Map(shape), _) => {
                let layer = Reshape::flatten(self.place().matrix, shape);
                self.push(Layer::Reshape(layer), Form::Flat(shape.pixels()));
            }
            (_, Some(Layer::Dense(_))) => self.copy(),
            // Only a perceptron takes a pixel's channels side by side.
            (form, _)
                if self.place().matrix == 0 && self.image.channels > 1 && !self.is_perceptron =>
            {
                self.push(Layer::Reshape(Reshape::flatten_inputs(self.image)), form);
            }
            _ => {}
        }
    }

    /// An activation's backward pass reads its outputs, so what would change them gets a copy.
    fn keep_activations_outputs(&mut self) {
        let matrix = self.place().matrix;
        let is_here =
            |layer: &Layer| matches!(layer, Layer::Activation(own) if own.matrix == matrix);
        // No backward pass reaches the network's inputs.
        if matrix > 0 && self.layers.iter().any(is_here) {
            self.copy();
        }
    }

    fn copy(&mut self) {
        self.push(Layer::Reshape(Reshape::copy(self.place().matrix, self.form())), self.form());
    }

    /// Adds a layer that writes a new matrix.
    fn push(&mut self, layer: Layer, output: Form) {
        self.layers.push(layer);
        self.forms.push(output);
    }

    /// Of the next layer.
    fn place(&self) -> Place {
        Place { layer: self.layers.len(), matrix: self.forms.len() - 1 }
    }

    fn form(&self) -> Form {
        self.forms[self.forms.len() - 1]
    }

    /// The length of the packed parameters so far.
    fn lines(&self) -> usize {
        self.layers.iter().rev().find_map(Layer::packing).map_or(0, |packing| packing.lines().end)
    }
}
