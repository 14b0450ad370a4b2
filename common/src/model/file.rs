//! A trained model, and its safetensors file.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use lockstep_files::{self as files, Access};
use ndarray::{ArrayView3, ArrayViewD};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::network::{Functions, Network};
use crate::data::image::Shape;
use crate::layers::activation::Activation;
use crate::layers::output::Output;
use crate::layers::spec::LayerSpec;
use crate::limits;

/// Format 1 is a multilayer perceptron, whose widths follow from its tensors. Format 2 lists its
/// layers. A model is written in the first format that can hold it.
const LATEST_FORMAT: u64 = 2;

/// All metadata is under this one key, because safetensors writes several keys in no fixed order.
const METADATA_KEY: &str = "lockstep";

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub network: Network,
    pub shape: Shape,
    /// The name of each output.
    pub classes: Vec<String>,
    /// Whether it expects digits that are prepared as MNIST's are.
    pub centred_digits: bool,
    /// The values of [`Model::tensors`], one tensor after another.
    pub parameters: Vec<f32>,
}

/// What inference needs besides the tensors.
#[derive(Serialize, Deserialize)]
struct Metadata {
    format: u64,
    pixel_range: [f32; 2],
    #[serde(skip_serializing_if = "Option::is_none")]
    activation: Option<Activation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    layers: Option<Vec<LayerSpec>>,
    output: Output,
    image: Shape,
    centred_digits: bool,
    classes: Vec<String>,
}

impl Model {
    /// The parameters as named tensors, in the order of the layers and with PyTorch's shapes.
    pub fn tensors(&self) -> Vec<(String, ArrayViewD<'_, f32>)> {
        let mut rest = &self.parameters[..];
        let views = self.network.parameter_shapes().map_while(|(name, shape)| {
            let values = rest.split_off(..shape.iter().product())?;
            Some((name, ArrayViewD::from_shape(shape, values).ok()?))
        });
        views.collect()
    }

    /// The weights of the first dense or convolutional layer as pictures of one size: one for each
    /// unit or filter, with the axes (height, width, channels).
    pub fn first_weights(&self) -> (Shape, Vec<ArrayView3<'_, f32>>) {
        let mut tensors = self.tensors().into_iter().map(|(_, tensor)| tensor);
        let weights = tensors.find(|tensor| tensor.ndim() > 1).expect("the last layer has weights");
        let stages = self.network.stages().iter().take_while(|stage| stage.multiply_adds == 0);
        let mut shape = stages.last().map_or(self.shape, |before| before.output.shape());
        if let [_, _, height, width] = *weights.shape() {
            shape = Shape { height, width, ..shape };
        }
        let Shape { height, width, channels } = shape;
        let units = weights.to_slice().expect("tensors have no gaps").chunks(shape.pixels());
        let is_channels_first = !self.network.is_perceptron();
        let picture = |unit| match is_channels_first {
            true => ArrayView3::from_shape((channels, height, width), unit)
                .map(|view| view.permuted_axes([1, 2, 0])),
            false => ArrayView3::from_shape((height, width, channels), unit),
        };
        (shape, units.map(|unit| picture(unit).expect("it has that size")).collect())
    }

    /// The first 16 hex digits of the SHA-256 of its tensors, one after another.
    pub fn fingerprint(&self) -> String {
        format!("{:.16x}", Sha256::digest(bytemuck::cast_slice::<f32, u8>(&self.parameters)))
    }

    pub fn check_shape(&self, shape: Shape) -> Result<()> {
        let (own, fits) = (self.shape, shape == self.shape);
        ensure!(fits, "the model takes images of {own}, but the data has images of {shape}");
        Ok(())
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        files::write(path, &self.encode()?, Access::Usual)
    }

    /// The content of its file.
    pub fn encode(&self) -> Result<Vec<u8>> {
        self.check()?;
        let mut tensors = Vec::new();
        for (name, array) in self.tensors() {
            let bytes = bytemuck::cast_slice(array.to_slice().expect("tensors have no gaps"));
            tensors.push((name, TensorView::new(Dtype::F32, array.shape().to_vec(), bytes)?));
        }
        let (specs, Functions { pixel_range, output }) =
            (self.network.specs(), self.network.functions);
        let perceptron = LayerSpec::as_perceptron(&specs);
        let activation = perceptron.map(|(_, activation)| activation.unwrap_or(Activation::Relu));
        let metadata = serde_json::to_string(&Metadata {
            format: if activation.is_some() { 1 } else { LATEST_FORMAT },
            pixel_range,
            activation,
            layers: activation.is_none().then_some(specs),
            output,
            centred_digits: self.centred_digits,
            image: self.shape,
            classes: self.classes.clone(),
        })?;
        Ok(safetensors::serialize(tensors, Some([(METADATA_KEY.into(), metadata)].into()))?)
    }

    pub fn load(path: &Path) -> Result<Self> {
        Self::decode(&files::read(path, limits::MODEL_BYTES)?)
            .with_context(|| format!("{} is not a usable Lockstep model", path.display()))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let file = SafeTensors::deserialize(bytes).context("it is not a whole safetensors file")?;
        let (_, header) = SafeTensors::read_metadata(bytes)?;
        let metadata = header.metadata().as_ref().and_then(|keys| keys.get(METADATA_KEY));
        let absent = "it has no `lockstep` metadata; `lockstep import` reads others' weights";
        let metadata: serde_json::Value = serde_json::from_str(metadata.context(absent)?)?;
        let (format, latest) = (&metadata["format"], LATEST_FORMAT);
        let is_known = format.as_u64().is_some_and(|format| (1..=latest).contains(&format));
        ensure!(is_known, "it has format {format}, and this release reads formats 1 to {latest}");
        let Metadata {
            format,
            pixel_range,
            activation,
            layers,
            output,
            image,
            centred_digits,
            classes,
        } = serde_json::from_value(metadata)?;

        let specs = match (format, activation, layers) {
            (1, Some(activation), None) => {
                let biases = |number| file.tensor(&format!("layers.{number}.bias"));
                let hidden = 0..(file.len() / 2).saturating_sub(1);
                let widths = hidden.map(|number| Ok(biases(number)?.shape().iter().product()));
                LayerSpec::perceptron(&widths.collect::<Result<Vec<_>>>()?, activation, 0.0)
            }
            (2, None, Some(layers)) => layers,
            _ => bail!("its metadata does not say what its layers are"),
        };
        let network =
            Network::new(image, &specs, classes.len(), Functions { pixel_range, output })?;
        let (expected, found) = (network.parameter_shapes().count(), file.len());
        ensure!(found == expected, "its layers have {expected} tensors, but it has {found}");
        let mut parameters = Vec::new();
        for (name, expected) in network.parameter_shapes() {
            let tensor = file.tensor(&name)?;
            let (dtype, shape) = (tensor.dtype(), tensor.shape());
            let fits = dtype == Dtype::F32 && shape == expected;
            ensure!(fits, "expected {name} as F32 {expected:?}, found {dtype:?} {shape:?}");
            parameters.extend(tensor.data().as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)));
        }
        let model = Self { network, shape: image, classes, centred_digits, parameters };
        model.check().map(|()| model)
    }

    /// Checks that the fields fit one another. They are public, so a caller may have changed them.
    pub fn check(&self) -> Result<()> {
        let (shape, own) = (self.shape, self.network.image());
        ensure!(shape == own, "it takes images of {shape}, but its network takes {own}");
        let (names, outputs) = (self.classes.len(), self.network.classes());
        ensure!(names == outputs, "it names {names} classes, but has {outputs} outputs");
        let limit = limits::CLASSES;
        ensure!(names <= limit, "{names} classes are past the limit of {limit}");
        let (expected, found) = (self.network.parameters(), self.parameters.len());
        ensure!(found == expected, "its layers have {expected} parameters, but it has {found}");
        let is_finite = self.parameters.iter().fold(true, |all, value| all & value.is_finite());
        ensure!(is_finite, "a parameter is not finite");
        for (name, tensor) in
            self.tensors().iter().filter(|(name, _)| name.ends_with("running_var"))
        {
            ensure!(
                tensor.iter().all(|&variance| variance >= 0.0),
                "{name} has a negative variance"
            );
        }
        Ok(())
    }
}
