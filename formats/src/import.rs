//! Turns weights that other code has saved into a model.
//!
//! Such files name their arrays as they please and store them either way round, so the layers are
//! put in order by their sizes.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Functions, Model, Network, Shape, files, limits, natural_order};

use crate::archive::Archive;
use crate::array::Array;
use crate::{pixels, source};

type Named = (String, Array);

/// Reads safetensors, npz or a pickled dict. The file does not say what its network computes, so
/// `functions` must. `shape` is needed unless the inputs are a grey square.
pub fn import(path: &Path, functions: Functions, shape: Option<Shape>) -> Result<Model> {
    let stored = files::read(path, limits::FILE_BYTES)?;
    let import = || {
        let unpacked = source::unpack(&stored)?;
        let (mut weights, mut biases) = read_arrays(unpacked.as_deref().unwrap_or(&stored))?;
        let (order, is_transposed, widths) = find_layers(&weights, &biases)?;
        let network = Network::new(&widths, functions)?;

        let mut parameters = Vec::with_capacity(network.parameters());
        for (index, &outputs) in order.into_iter().zip(&widths[1..]) {
            let (name, matrix) = weights[index].take().expect("a layer comes once");
            let matrix = if is_transposed { matrix.permuted(&[1, 0]) } else { matrix };
            parameters.extend(matrix.values().map(|value| value as f32));
            match take_biases(&mut biases, &name, outputs) {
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

/// The matrices and the vectors, each in the natural order of their names.
fn read_arrays(bytes: &[u8]) -> Result<(Vec<Option<Named>>, Vec<Named>)> {
    let mut archive = Archive::open(bytes)?;
    let mut indices: Vec<usize> = (0..archive.names.len()).collect();
    indices.sort_by_cached_key(|&index| natural_order(&archive.names[index]));
    let (mut weights, mut biases, mut room) = (Vec::new(), Vec::new(), limits::PARAMETERS);
    for index in indices {
        let (array, name) = (archive.read(index, 8 * room as u64)?, archive.names[index].clone());
        let left = room.checked_sub(array.sizes.iter().product());
        room = left.with_context(|| {
            format!("it is past the limit of {} parameters", limits::PARAMETERS)
        })?;
        match array.sizes[..] {
            [_] | [1, _] | [_, 1] => biases.push((name, array)),
            [_, _] => weights.push(Some((name, array))),
            _ => bail!(
                "{name:?} has the sizes {:?}, which no fully connected layer has",
                array.sizes
            ),
        }
    }
    Ok((weights, biases))
}

/// The matrices from the first layer to the last, whether they are (inputs, outputs), and the widths.
fn find_layers(
    weights: &[Option<Named>],
    biases: &[Named],
) -> Result<(Vec<usize>, bool, Vec<usize>)> {
    let weights: Vec<&Named> = weights.iter().flatten().collect();
    let without_digits = |name: &str| name.replace(char::is_numeric, "");
    for (index, (name, array)) in weights.iter().enumerate() {
        let is_twin = |other: &&&Named| {
            other.1.sizes == array.sizes && without_digits(&other.0) != without_digits(name)
        };
        if let Some((twin, _)) = weights[..index].iter().find(is_twin) {
            bail!("{twin:?} and {name:?} have the same sizes; number them in the layers' order");
        }
    }

    let chain = |first: usize, is_transposed: bool| {
        let [inputs, outputs] = [!is_transposed, is_transposed].map(usize::from);
        let size = |index: usize, axis: usize| weights[index].1.sizes[axis];
        let (mut order, mut widths) =
            (vec![first], vec![size(first, inputs), size(first, outputs)]);
        while order.len() < weights.len() {
            let fitting = (0..weights.len())
                .filter(|next| !order.contains(next) && size(*next, inputs) == widths[order.len()]);
            // A square layer must come before the one that leaves its width.
            let next = fitting.min_by_key(|&next| size(next, inputs) != size(next, outputs))?;
            order.push(next);
            widths.push(size(next, outputs));
        }
        let mut lengths: Vec<usize> =
            biases.iter().map(|(_, array)| array.sizes.iter().product()).collect();
        for width in &widths[1..] {
            lengths
                .iter()
                .position(|length| length == width)
                .map(|place| lengths.swap_remove(place));
        }
        // Read backwards, every chain is a chain too.
        (lengths.is_empty() && widths[0] >= widths[order.len()]).then_some((
            order,
            is_transposed,
            widths,
        ))
    };
    ensure!(weights.len() <= limits::HIDDEN_LAYERS + 1, "it has too many layers");
    let found =
        (0..weights.len()).find_map(|first| chain(first, false).or_else(|| chain(first, true)));
    found.with_context(|| {
        let all = weights
            .iter()
            .copied()
            .chain(biases)
            .map(|(name, array)| format!("{name:?} {:?}", array.sizes));
        format!(
            "its arrays are not just the weights and biases of fully connected layers: {}",
            all.collect::<Vec<_>>().join(", ")
        )
    })
}

/// Of the vectors that are long enough, the one whose name is most like the weights'.
fn take_biases(biases: &mut Vec<Named>, weights: &str, outputs: usize) -> Option<Array> {
    let parts = |name: &str| -> (String, String) { name.chars().partition(|c| c.is_numeric()) };
    let (digits, letters) = parts(weights);
    let likeness = |name: &str| {
        let (other_digits, other_letters) = parts(name);
        let same = |(a, b): &(char, char)| a == b;
        let start = letters.chars().zip(other_letters.chars()).take_while(same).count();
        let end = letters.chars().rev().zip(other_letters.chars().rev()).take_while(same).count();
        (digits == other_digits, start + end)
    };
    let fitting = (0..biases.len())
        .filter(|&index| biases[index].1.sizes.iter().product::<usize>() == outputs);
    let best = fitting.rev().max_by_key(|&index| likeness(&biases[index].0))?;
    Some(biases.remove(best).1)
}
