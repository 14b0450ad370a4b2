//! Finds every way in which arrays make a network without contradicting their names.

use itertools::Itertools;

use super::names::Name;
use crate::data::array::Array;

/// Bounds the search: arrays of one size whose names have no order fit in countless ways.
const MAX_STEPS: usize = 20_000;

pub(super) struct NamedArray {
    pub name: Name,
    pub array: Array,
}

/// A file's arrays, told apart by their role.
pub(super) struct Arrays {
    pub weights: Vec<NamedArray>,
    pub biases: Vec<NamedArray>,
}

/// One way to make layers of a file's arrays.
#[derive(Clone)]
pub(super) struct Arrangement {
    /// From the first to the last.
    pub layers: Vec<LayerArrays>,
    /// Whether the weights are stored as (inputs, outputs).
    pub is_transposed: bool,
    /// The inputs, and each layer's outputs.
    pub widths: Vec<usize>,
}

/// Indices into the file's weights and biases.
#[derive(Clone, Copy)]
pub(super) struct LayerArrays {
    pub weights: usize,
    pub biases: Option<usize>,
}

/// A depth-first search, which adds one layer at a time. `None` if there are too many ways to try.
pub(super) fn all(Arrays { weights, biases }: &Arrays) -> Option<Vec<Arrangement>> {
    let (weights_before, biases_before) = (predecessors(weights), predecessors(biases));
    // For each bias, the weights that have the same name for their layer.
    let owner =
        |bias: &NamedArray| weights.iter().position(|named| named.name.layer == bias.name.layer);
    let owners: Vec<_> = biases.iter().map(owner).collect();

    let empty = |is_transposed| Arrangement { layers: vec![], is_transposed, widths: vec![] };
    let (mut pending, mut found) = (vec![empty(true), empty(false)], Vec::new());
    for _ in 0..MAX_STEPS {
        let Some(partial) = pending.pop() else { return Some(found) };
        let used_weights: Vec<_> = partial.layers.iter().map(|layer| layer.weights).collect();
        let used_biases: Vec<_> = partial.layers.iter().filter_map(|layer| layer.biases).collect();
        let weights_left = weights.len() - used_weights.len();
        if weights_left < biases.len() - used_biases.len() {
            continue;
        } else if weights_left == 0 {
            found.push(partial);
            continue;
        }

        let next_biases = candidates(&biases_before, &used_biases);
        for index in candidates(&weights_before, &used_weights) {
            let sizes = &weights[index].array.sizes;
            let (inputs, outputs) =
                if partial.is_transposed { (sizes[0], sizes[1]) } else { (sizes[1], sizes[0]) };
            if partial.widths.last().is_some_and(|&width| width != inputs) {
                continue;
            }
            // A layer takes the biases that share its name. Else it takes unclaimed ones, or none.
            let owner = Some(index).filter(|&index| owners.contains(&Some(index)));
            let length = |bias: usize| biases[bias].array.sizes.iter().product::<usize>();
            let fits = |&bias: &usize| owners[bias] == owner && length(bias) == outputs;
            let fitting = next_biases.iter().copied().filter(fits);
            for biases in fitting.map(Some).chain(owner.is_none().then_some(None)) {
                let mut longer = partial.clone();
                longer.layers.push(LayerArrays { weights: index, biases });
                longer.widths.pop();
                longer.widths.extend([inputs, outputs]);
                pending.push(longer);
            }
        }
    }
    None
}

impl Arrangement {
    pub fn inputs(&self) -> usize {
        self.widths[0]
    }

    pub fn outputs(&self) -> usize {
        self.widths[self.layers.len()]
    }

    /// Such as `4-3-2 from "W1" + "b1", "W2" stored as (inputs, outputs)`.
    pub fn describe(&self, Arrays { weights, biases }: &Arrays) -> String {
        let names = |layer: &LayerArrays| {
            let added = layer.biases.map(|index| format!(" + {:?}", biases[index].name.text));
            format!("{:?}{}", weights[layer.weights].name.text, added.unwrap_or_default())
        };
        let (widths, layers) = (self.widths.iter().join("-"), self.layers.iter().map(names));
        let order = if self.is_transposed { "(inputs, outputs)" } else { "(outputs, inputs)" };
        format!("{widths} from {} stored as {order}", layers.format(", "))
    }
}

/// For each array, those that the names put before it.
fn predecessors(arrays: &[NamedArray]) -> Vec<Vec<usize>> {
    let before = |later: &NamedArray| {
        (0..arrays.len()).filter(|&index| arrays[index].name.precedes(&later.name)).collect()
    };
    arrays.iter().map(before).collect()
}

/// The unused arrays whose predecessors are all used.
fn candidates(predecessors: &[Vec<usize>], used: &[usize]) -> Vec<usize> {
    let is_ready = |index: &usize| {
        !used.contains(index) && predecessors[*index].iter().all(|before| used.contains(before))
    };
    (0..predecessors.len()).filter(is_ready).collect()
}
