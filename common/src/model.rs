//! Trained weights, and their safetensors file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use ndarray::{ArrayView1, ArrayView2};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::data::Shape;
use crate::files::{self, Access};
use crate::limits;
use crate::network::{Functions, Network};

const FORMAT_VERSION: u32 = 1;

/// There is one key because safetensors writes several in no fixed order.
const METADATA_KEY: &str = "lockstep";

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub network: Network,
    pub shape: Shape,
    /// The name of each output.
    pub classes: Vec<String>,
    /// Whether it expects digits that are prepared as MNIST's are.
    pub centred_digits: bool,
    /// In plain order; see [`Network`].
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
    /// Each layer's weights as (outputs, inputs), and its biases.
    pub fn layers(&self) -> Vec<(ArrayView2<'_, f32>, ArrayView1<'_, f32>)> {
        let mut rest = &self.parameters[..];
        let views = self.network.layers.iter().map_while(|layer| {
            let weights = rest.split_off(..layer.outputs * layer.inputs)?;
            let weights = ArrayView2::from_shape((layer.outputs, layer.inputs), weights).ok()?;
            Some((weights, rest.split_off(..layer.outputs)?.into()))
        });
        views.collect()
    }

    /// The first 16 hex digits of the SHA-256 of each layer's weights and biases in turn.
    pub fn fingerprint(&self) -> String {
        hex(&Sha256::digest(bytemuck::cast_slice::<f32, u8>(&self.parameters))[..8])
    }

    pub fn check_shape(&self, shape: Shape) -> Result<()> {
        let own = self.shape;
        ensure!(
            shape == own,
            "the model takes images of {own}, but the data has images of {shape}"
        );
        Ok(())
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        files::write(path, &self.encode()?, Access::Usual)
    }

    /// The content of its file.
    pub fn encode(&self) -> Result<Vec<u8>> {
        self.check()?;
        let mut tensors = Vec::new();
        for (index, (weights, biases)) in self.layers().into_iter().enumerate() {
            for (kind, array) in [("weight", weights.into_dyn()), ("bias", biases.into_dyn())] {
                let bytes = bytemuck::cast_slice(array.to_slice().expect("layers have no gaps"));
                let view = TensorView::new(Dtype::F32, array.shape().to_vec(), bytes)?;
                tensors.push((format!("layers.{index}.{kind}"), view));
            }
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
        let metadata: serde_json::Value =
            serde_json::from_str(metadata.context(
                "it has no `lockstep` metadata; `lockstep import` reads others' weights",
            )?)?;
        ensure!(
            metadata["format"] == FORMAT_VERSION,
            "it has format {}, and this release reads format {FORMAT_VERSION}",
            metadata["format"]
        );
        let Metadata { functions, image, centred_digits, classes, .. } =
            serde_json::from_value(metadata)?;
        image.check(1)?;

        let (mut widths, mut parameters) = (vec![image.pixels()], Vec::new());
        for index in 0..file.len().div_ceil(2) {
            let tensor = |kind| file.tensor(&format!("layers.{index}.{kind}"));
            let outputs = tensor("bias")?.shape().iter().product();
            for (kind, shape) in [("weight", &[outputs, widths[index]][..]), ("bias", &[outputs])] {
                let tensor = tensor(kind)?;
                ensure!(
                    tensor.dtype() == Dtype::F32 && tensor.shape() == shape,
                    "expected layers.{index}.{kind} as F32 {shape:?}, found {:?} {:?}",
                    tensor.dtype(),
                    tensor.shape()
                );
                parameters
                    .extend(tensor.data().as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)));
            }
            widths.push(outputs);
        }
        let network = Network::new(&widths, functions)?;
        let model = Self { network, shape: image, classes, centred_digits, parameters };
        model.check().map(|()| model)
    }

    /// Checks that the fields fit one another. They are public, so a caller may have changed them.
    pub(crate) fn check(&self) -> Result<()> {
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

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
