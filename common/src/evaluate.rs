//! Classifies a data set and counts the results.

use anyhow::{Result, ensure};
use ndarray::Array2;
use rayon::prelude::*;

use crate::data::Dataset;
use crate::kernels::{Kernels, MASK_BITS};
use crate::model::Model;
use crate::network::Network;
use crate::passes::{self, BLOCKS_TOGETHER, Block};
use crate::tensor::{Line, floats};

pub struct Evaluation {
    /// Counts by (true class, predicted class).
    pub confusion: Array2<u64>,
}

impl Evaluation {
    pub fn correct(&self) -> u64 {
        self.confusion.diag().sum()
    }

    pub fn total(&self) -> u64 {
        self.confusion.sum()
    }

    pub fn accuracy(&self) -> f64 {
        self.correct() as f64 / self.total() as f64
    }
}

impl Model {
    pub fn evaluate(&self, kernels: Kernels, data: &Dataset) -> Result<Evaluation> {
        ensure!(
            data.shape() == self.shape && data.classes() <= self.classes.len(),
            "the model takes images of {} in {} classes, but the data has images of {} in {}",
            self.shape,
            self.classes.len(),
            data.shape(),
            data.classes()
        );
        Ok(evaluate(kernels, &self.network, &self.network.pack(&self.parameters), data))
    }
}

/// Evaluates packed parameters, on the current rayon pool. The data must fit the network.
pub fn evaluate(
    kernels: Kernels,
    network: &Network,
    parameters: &[Line],
    data: &Dataset,
) -> Evaluation {
    let classes = network.layers[network.layers.len() - 1].outputs;
    let chunk_rows = BLOCKS_TOGETHER * MASK_BITS;
    // One run of samples per thread, so that each makes its blocks once.
    let run_rows = data.len().div_ceil(rayon::current_num_threads()).max(chunk_rows);
    let mut predictions = vec![0; data.len()];
    predictions.par_chunks_mut(run_rows).enumerate().for_each(|(run, predictions)| {
        let mut blocks: Vec<_> =
            (0..BLOCKS_TOGETHER).map(|_| Block::new(network, MASK_BITS)).collect();
        let mut next = run * run_rows;
        for predictions in predictions.chunks_mut(chunk_rows) {
            let blocks = &mut blocks[..predictions.len().div_ceil(MASK_BITS)];
            for (block, rows) in blocks.iter_mut().zip(predictions.chunks(MASK_BITS)) {
                block.fill(kernels, rows.len(), |row, inputs| {
                    data.write_inputs(kernels, network.pixel_map(), next + row, inputs);
                    data.labels()[next + row]
                });
                next += rows.len();
            }
            passes::forward(kernels, network, parameters, blocks);
            for (index, prediction) in predictions.iter_mut().enumerate() {
                let logits = &blocks[index / MASK_BITS].activations[network.layers.len()];
                *prediction = first_highest(&floats(logits.row(index % MASK_BITS))[..classes]);
            }
        }
    });
    let mut confusion = Array2::zeros((classes, classes));
    for (&label, prediction) in data.labels().iter().zip(predictions) {
        confusion[(usize::from(label), prediction)] += 1;
    }
    Evaluation { confusion }
}

fn first_highest(scores: &[f32]) -> usize {
    (0..scores.len()).fold(0, |best, index| if scores[index] > scores[best] { index } else { best })
}
