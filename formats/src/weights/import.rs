//! Turns weights that other code has saved into a model.
//!
//! Such files name their arrays as they please and store them either way round. The names decide
//! what they can, and the sizes the rest. A file that can still be read in two ways is refused.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use lockstep_common::recipe::LayerSpec;
use lockstep_common::{Functions, Model, Network, Recipe, Shape, limits, natural_order};
use lockstep_files as files;

use super::arrangements::{self, Arrangement, Arrays, NamedArray};
use super::names::{Name, Role};
use super::state_dict;
use crate::data::{archive::Archive, gzip, pixels};

/// How to save weights so that they can be read in only one way.
const ADVICE: &str = "name the arrays layers.0.weight, layers.0.bias, layers.1.weight and so on, \
    from the first layer to the last, and store the weights as (outputs, inputs)";
const LAYERS_ADVICE: &str =
    "for a PyTorch network with other layers, list them with --set layers=[...]";

/// Reads safetensors, npz or a pickled dict. The file does not say what its network computes, so
/// the recipe must: its `pixel_range`, its `output`, and its `layers` or else its `activation`.
/// `shape` is needed for `layers`, and otherwise unless the inputs are a grey square.
pub fn import(path: &Path, recipe: &Recipe, shape: Option<Shape>) -> Result<Model> {
    let stored = files::read(path, limits::FILE_BYTES)?;
    let import = || {
        let arrays = read_arrays(&gzip::unpack(&stored)?)?;
        let (network, parameters) = match recipe.layers.is_empty() {
            true => perceptron(arrays, recipe, shape)?,
            false => {
                let shape = shape.context("with `layers`, give the images' size with --shape")?;
                state_dict::read(arrays, recipe, shape)?
            }
        };
        let (shape, classes) = (network.image(), network.classes());
        let centred_digits = shape == Shape::MNIST && classes == 10;
        let classes = (0..classes).map(|class| class.to_string()).collect();
        let model = Model { network, shape, classes, centred_digits, parameters };
        model.check().map(|()| model)
    };
    import().with_context(|| format!("cannot import {}", path.display()))
}

/// Works out the layers from the arrays.
fn perceptron(
    arrays: Vec<NamedArray>,
    recipe: &Recipe,
    shape: Option<Shape>,
) -> Result<(Network, Vec<f32>)> {
    let is_other = |named: &&NamedArray| !matches!(named.array.sizes.len(), 1 | 2);
    if let Some(NamedArray { name, array }) = arrays.iter().find(is_other) {
        let (name, sizes) = (&name.text, &array.sizes);
        bail!(
            "{name:?} has the sizes {sizes:?}, which no fully connected layer has; {LAYERS_ADVICE}"
        );
    }
    let arrays = weights_and_biases(arrays)?;
    let Arrangement { layers, is_transposed, widths } = choose(&arrays, shape)?;
    let specs = LayerSpec::perceptron(&widths[1..layers.len()], recipe.activation, 0.0);
    let shape = pixels::unflatten(widths[0], shape)?;
    let network = Network::new(shape, &specs, widths[layers.len()], Functions::of(recipe))?;

    let mut matrices = arrays.weights.into_iter().map(Some).collect_vec();
    let mut parameters = Vec::with_capacity(network.parameters());
    for (layer, &outputs) in layers.into_iter().zip(&widths[1..]) {
        let matrix = matrices[layer.weights].take().expect("a layer comes once").array;
        let matrix = if is_transposed { matrix.permuted(&[1, 0]) } else { matrix };
        parameters.extend(matrix.values().map(|value| value as f32));
        match layer.biases.map(|index| &arrays.biases[index].array) {
            Some(biases) => parameters.extend(biases.values().map(|value| value as f32)),
            None => parameters.extend(std::iter::repeat_n(0.0, outputs)),
        }
    }
    Ok((network, parameters))
}

/// The arrays, in the natural order of their names.
fn read_arrays(bytes: &[u8]) -> Result<Vec<NamedArray>> {
    let mut archive = Archive::open(bytes)?;
    let mut indices: Vec<usize> = (0..archive.names.len()).collect();
    indices.sort_by_cached_key(|&index| natural_order(&archive.names[index]));
    let (mut arrays, mut parameters, limit) = (Vec::new(), 0, limits::PARAMETERS);
    // Batch normalization's count of steps is no part of what a network computes.
    indices.retain(|&index| !archive.names[index].ends_with("num_batches_tracked"));
    for index in indices {
        let array = archive.read(index, (size_of::<f64>() * (limit - parameters)) as u64)?;
        let (name, sizes) = (&archive.names[index], &array.sizes);
        parameters += sizes.iter().product::<usize>();
        ensure!(parameters <= limit, "it is past the limit of {limit} parameters");
        arrays.push(NamedArray { name: Name::new(name)?, array });
    }
    Ok(arrays)
}

/// Tells the weights from the biases.
fn weights_and_biases(arrays: Vec<NamedArray>) -> Result<Arrays> {
    let has_vectors = arrays.iter().any(|named| named.array.sizes.len() == 1);
    let has_named_weights = arrays.iter().any(|named| named.name.role == Some(Role::Weights));
    let is_weights = |named: &NamedArray| match (&named.array.sizes[..], named.name.role) {
        ([_], _) => false,
        // A single row or column may be biases, or the weights next to a layer of width 1.
        ([1, _] | [_, 1], Some(role)) => role == Role::Weights,
        ([1, _] | [_, 1], None) => has_vectors,
        _ => true,
    };
    let (weights, biases): (Vec<_>, Vec<_>) = arrays.into_iter().partition(is_weights);
    ensure!(weights.len() <= limits::HIDDEN_LAYERS + 1, "it has too many layers");
    // A normalization layer's scales are shaped like biases, so only their names give them away.
    let has_other_vectors =
        has_named_weights && biases.iter().any(|named| named.name.role != Some(Role::Biases));
    let fits = !has_other_vectors && !weights.is_empty() && biases.len() <= weights.len();
    let arrays = Arrays { weights, biases };
    ensure!(fits, not_layers_message(&arrays));
    Ok(arrays)
}

/// The one arrangement that the arrays allow. It is an error if there is none, or several.
fn choose(arrays: &Arrays, shape: Option<Shape>) -> Result<Arrangement> {
    let mut found = arrangements::all(arrays)
        .with_context(|| format!("its arrays can be put in order in too many ways; {ADVICE}"))?;
    ensure!(!found.is_empty(), not_layers_message(arrays));

    let is_square = |one: &Arrangement| one.inputs().isqrt().pow(2) == one.inputs();
    match shape {
        Some(shape) => prefer(&mut found, |one| one.inputs() == shape.pixels()),
        // With 9 or 16 classes, the network read backwards also has a square input, so prefer none.
        None if found.iter().any(|one| is_square(one) && one.inputs() < one.outputs()) => {}
        None => prefer(&mut found, is_square),
    }
    // No size tells which way round square matrices are stored, but a library's names do.
    if found.iter().all(|one| one.widths == found[0].widths) {
        prefer(&mut found, |one| {
            arrays.weights.iter().all(|named| named.name.is_transposed() == Some(one.is_transposed))
        });
    }

    if let [first, second, ..] = &found[..] {
        let does_shape_help = found.iter().any(|other| other.inputs() != first.inputs());
        let hint = if does_shape_help { "give the images' size with --shape, or " } else { "" };
        let (first, second) = (first.describe(arrays), second.describe(arrays));
        bail!("it can be read as {first}, or as {second}; {hint}{ADVICE}");
    }
    Ok(found.swap_remove(0))
}

/// Keeps the arrangements that pass, unless none does.
fn prefer(arrangements: &mut Vec<Arrangement>, passes: impl Fn(&Arrangement) -> bool) {
    if arrangements.iter().any(&passes) {
        arrangements.retain(passes);
    }
}

fn not_layers_message(Arrays { weights, biases }: &Arrays) -> String {
    let describe = |named: &NamedArray| format!("{:?} {:?}", named.name.text, named.array.sizes);
    format!(
        "its arrays are not just the weights and biases of fully connected layers, in the order \
         of their names: {}; leave out any others, {ADVICE}; {LAYERS_ADVICE}",
        weights.iter().chain(biases).map(describe).join(", ")
    )
}
