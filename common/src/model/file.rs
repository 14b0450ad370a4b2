//! A trained model, and its safetensors file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use lockstep_files::{self as files, Access};
use ndarray::ArrayViewD;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::network::{Functions, Network};
use crate::data::image::Shape;
use crate::limits;

const FORMAT_VERSION: u32 = 1;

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
    format: u32,
    #[serde(flatten)]
    functions: Functions,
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

    /// The first 16 hex digits of the SHA-256 of each layer's weights and biases in turn.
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
        let metadata = serde_json::to_string(&Metadata {
            format: FORMAT_VERSION,
            functions: self.network.functions,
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
        let (format, own) = (&metadata["format"], FORMAT_VERSION);
        ensure!(*format == own, "it has format {format}, and this release reads format {own}");
        let Metadata { functions, image, centred_digits, classes, .. } =
            serde_json::from_value(metadata)?;
        image.check(1)?;

        let mut widths = vec![image.pixels()];
        for number in 0..file.len().div_ceil(2) {
            widths.push(file.tensor(&format!("layers.{number}.bias"))?.shape().iter().product());
        }
        let (network, mut parameters) = (Network::new(&widths, functions)?, Vec::new());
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
        let widths = self.network.widths();
        let (shape, inputs) = (self.shape, widths[0]);
        ensure!(shape.pixels() == inputs, "it takes images of {shape}, but has {inputs} inputs");
        let (names, outputs) = (self.classes.len(), widths[widths.len() - 1]);
        ensure!(names == outputs, "it names {names} classes, but has {outputs} outputs");
        let limit = limits::CLASSES;
        ensure!(names <= limit, "{names} classes are past the limit of {limit}");
        let (expected, found) = (self.network.parameters(), self.parameters.len());
        ensure!(found == expected, "its layers have {expected} parameters, but it has {found}");
        let is_finite = self.parameters.iter().fold(true, |all, value| all & value.is_finite());
        ensure!(is_finite, "a parameter is not finite");
        Ok(())
    }
}
