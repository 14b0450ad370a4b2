//! Turns weights that other code has saved into a model.
//!
//! Such files name their arrays as they please and store them either way round. The names decide
//! what they can, and the sizes the rest. A file that can still be read in two ways is refused.

mod names;
mod readings;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Functions, Model, Network, Shape, limits, natural_order};
use lockstep_files as files;

use self::names::{Name, Role};
use self::readings::Reading;
use crate::archive::Archive;
use crate::array::Array;
use crate::{pixels, source};

/// A file that follows this has only one reading.
const ADVICE: &str = "name the arrays layers.0.weight, layers.0.bias, layers.1.weight and so on, \
    from the first layer to the last, and store the weights as (outputs, inputs)";

struct Named {
    name: Name,
    array: Array,
}

/// Reads safetensors, npz or a pickled dict. The file does not say what its network computes, so
/// `functions` must. `shape` is needed unless the inputs are a grey square.
pub fn import(path: &Path, functions: Functions, shape: Option<Shape>) -> Result<Model> {
    let stored = files::read(path, limits::FILE_BYTES)?;
    let import = || {
        let unpacked = source::unpack(&stored)?;
        let (weights, biases) = sort_out(read_arrays(unpacked.as_deref().unwrap_or(&stored))?)?;
        let Reading { layers, is_transposed, widths } = choose(&weights, &biases, shape)?;
        let network = Network::new(&widths, functions)?;

        let mut matrices: Vec<_> = weights.into_iter().map(|named| Some(named.array)).collect();
        let mut parameters = Vec::with_capacity(network.parameters());
        for (layer, &outputs) in layers.into_iter().zip(&widths[1..]) {
            let matrix = matrices[layer.weights].take().expect("a layer comes once");
            let matrix = if is_transposed { matrix.permuted(&[1, 0]) } else { matrix };
            parameters.extend(matrix.values().map(|value| value as f32));
            match layer.biases.map(|index| &biases[index].array) {
                Some(biases) => parameters.extend(biases.values().map(|value| value as f32)),
                None => parameters.extend(std::iter::repeat_n(0.0, outputs)),
            }
        }
        ensure!(parameters.iter().all(|value| value.is_finite()), "a parameter is not finite");
        let (shape, classes) = (pixels::unflatten(widths[0], shape)?, widths[widths.len() - 1]);
        ensure!(
            classes <= limits::CLASSES,
            "{classes} classes are past the limit of {}",
            limits::CLASSES
        );
        let centred_digits = shape == Shape::MNIST && classes == 10;
        let classes = (0..classes).map(|class| class.to_string()).collect();
        Ok(Model { network, shape, classes, centred_digits, parameters })
    };
    import().with_context(|| format!("cannot import {}", path.display()))
}

/// In the natural order of their names.
fn read_arrays(bytes: &[u8]) -> Result<Vec<Named>> {
    let mut archive = Archive::open(bytes)?;
    let mut indices: Vec<usize> = (0..archive.names.len()).collect();
    indices.sort_by_cached_key(|&index| natural_order(&archive.names[index]));
    let (mut arrays, mut room) = (Vec::new(), limits::PARAMETERS);
    for index in indices {
        let (array, name) = (archive.read(index, 8 * room as u64)?, &archive.names[index]);
        let left = room.checked_sub(array.sizes.iter().product());
        room = left.with_context(|| {
            format!("it is past the limit of {} parameters", limits::PARAMETERS)
        })?;
        ensure!(
            matches!(array.sizes.len(), 1 | 2),
            "{name:?} has the sizes {:?}, which no fully connected layer has",
            array.sizes
        );
        arrays.push(Named { name: Name::new(name)?, array });
    }
    Ok(arrays)
}

/// Tells the weights from the biases.
fn sort_out(arrays: Vec<Named>) -> Result<(Vec<Named>, Vec<Named>)> {
    let has_vectors = arrays.iter().any(|named| named.array.sizes.len() == 1);
    let has_named_weights = arrays.iter().any(|named| named.name.role == Some(Role::Weights));
    let is_weights = |named: &Named| match (&named.array.sizes[..], named.name.role) {
        ([_], _) => false,
        // One row or column is biases, or the weights beside a layer of width 1.
        ([1, _] | [_, 1], Some(role)) => role == Role::Weights,
        ([1, _] | [_, 1], None) => has_vectors,
        _ => true,
    };
    let (weights, biases): (Vec<_>, Vec<_>) = arrays.into_iter().partition(is_weights);
    ensure!(weights.len() <= limits::HIDDEN_LAYERS + 1, "it has too many layers");
    // The scales of a normalization have the size of biases too.
    let has_strays =
        has_named_weights && biases.iter().any(|named| named.name.role != Some(Role::Biases));
    if has_strays || weights.is_empty() || biases.len() > weights.len() {
        bail!("{}", no_layers(&weights, &biases));
    }
    Ok((weights, biases))
}

/// The one reading that the arrays allow.
fn choose(weights: &[Named], biases: &[Named], shape: Option<Shape>) -> Result<Reading> {
    let mut found = readings::all(weights, biases)
        .with_context(|| format!("its arrays can be put in order in too many ways; {ADVICE}"))?;
    ensure!(!found.is_empty(), no_layers(weights, biases));

    let is_square = |reading: &Reading| reading.inputs().isqrt().pow(2) == reading.inputs();
    match shape {
        Some(shape) => prefer(&mut found, |reading| reading.inputs() == shape.pixels()),
        // A few classes that happen to be a square must not pass for the image.
        None if found.iter().any(|one| is_square(one) && one.inputs() < one.outputs()) => {}
        None => prefer(&mut found, is_square),
    }
    // No size tells which way round square matrices are stored, but a library's names do.
    if found.iter().all(|reading| reading.widths == found[0].widths) {
        prefer(&mut found, |reading| {
            weights.iter().all(|named| named.name.is_transposed() == Some(reading.is_transposed))
        });
    }

    if let [first, second, ..] = &found[..] {
        let does_shape_help = found.iter().any(|other| other.inputs() != first.inputs());
        bail!(
            "it can be read as {}, or as {}; {}{ADVICE}",
            first.describe(weights, biases),
            second.describe(weights, biases),
            if does_shape_help { "give the images' size with --shape, or " } else { "" }
        );
    }
    Ok(found.swap_remove(0))
}

/// Keeps the readings that pass, unless none does.
fn prefer(readings: &mut Vec<Reading>, passes: impl Fn(&Reading) -> bool) {
    if readings.iter().any(&passes) {
        readings.retain(passes);
    }
}

fn no_layers(weights: &[Named], biases: &[Named]) -> String {
    let describe = |named: &Named| format!("{:?} {:?}", named.name.text, named.array.sizes);
    format!(
        "its arrays are not just the weights and biases of fully connected layers, in the order \
         of their names: {}; leave out any others, {ADVICE}",
        weights.iter().chain(biases).map(describe).collect::<Vec<_>>().join(", ")
    )
}
