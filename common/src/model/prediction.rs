//! Runs a network forward over a data set, to predict classes or to count the right answers.

use anyhow::Result;
use rayon::prelude::*;

use super::file::Model;
use super::network::Network;
use crate::data::dataset::Dataset;
use crate::kernels::Kernels;
use crate::layers::block::BLOCKS_TOGETHER;
use crate::tensor::{Line, floats};

/// The most that a block would take in training. It takes less than half of that here.
const BLOCK_LINES: usize = (16 << 20) / Line::BYTES;

/// The score on a data set. It lists the mistakes, since a confusion matrix could be far larger.
pub struct Evaluation {
    /// For each class, how many of its samples were recognized.
    pub correct_by_class: Vec<u64>,
    /// Each wrong answer's sample, true class and predicted class.
    pub mistakes: Vec<[usize; 3]>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prediction {
    /// An index into the model's classes.
    pub class: usize,
    /// One for each class. With a sigmoid output they need not add up to 1.
    pub probabilities: Vec<f32>,
}

impl Evaluation {
    pub fn correct(&self) -> u64 {
        self.correct_by_class.iter().sum()
    }

    pub fn total(&self) -> u64 {
        self.correct() + self.mistakes.len() as u64
    }

    pub fn accuracy(&self) -> f64 {
        self.correct() as f64 / self.total() as f64
    }

    /// The rows of the confusion matrix: for each true class, the count of each predicted one.
    pub fn confusion(&self) -> impl Iterator<Item = Vec<u64>> + '_ {
        let classes = self.correct_by_class.len();
        let mut answers = vec![Vec::new(); classes];
        for &[_, label, predicted] in &self.mistakes {
            answers[label].push(predicted);
        }
        answers.into_iter().enumerate().map(move |(label, answers)| {
            let mut row = vec![0; classes];
            row[label] = self.correct_by_class[label];
            answers.into_iter().for_each(|predicted| row[predicted] += 1);
            row
        })
    }
}

impl Model {
    /// The data's classes are matched to the model's by name.
    pub fn evaluate(&self, kernels: Kernels, data: &Dataset) -> Result<Evaluation> {
        self.check()?;
        self.check_shape(data.shape())?;
        let data = data.clone().with_names(self.classes.clone())?;
        Ok(evaluate(kernels, &self.network, &self.network.pack(&self.parameters), &data))
    }

    pub fn predict(&self, kernels: Kernels, data: &Dataset) -> Result<Vec<Prediction>> {
        self.check()?;
        self.check_shape(data.shape())?;
        let (network, classes) = (&self.network, self.classes.len());
        Ok(map_logits(kernels, network, &network.pack(&self.parameters), data, |logits| {
            let mut outputs = logits.to_vec();
            network.functions.output.forward(kernels, logits, classes, &mut outputs);
            let class = argmax(&floats(logits)[..classes]);
            Prediction { class, probabilities: floats(&outputs)[..classes].to_vec() }
        }))
    }
}

/// Evaluates packed parameters. The data must fit the network.
pub fn evaluate(
    kernels: Kernels,
    network: &Network,
    parameters: &[Line],
    data: &Dataset,
) -> Evaluation {
    let classes = network.classes();
    let predict = |logits: &[Line]| argmax(&floats(logits)[..classes]);
    let (mut correct_by_class, mut mistakes) = (vec![0; classes], Vec::new());
    let predictions = map_logits(kernels, network, parameters, data, predict);
    for (sample, predicted) in predictions.into_iter().enumerate() {
        let label = usize::from(data.labels()[sample]);
        match label == predicted {
            true => correct_by_class[label] += 1,
            false => mistakes.push([sample, label, predicted]),
        }
    }
    Evaluation { correct_by_class, mistakes }
}

/// Returns `function` of each sample's logits. It runs on the current rayon pool.
fn map_logits<T: Clone + Default + Send>(
    kernels: Kernels,
    network: &Network,
    parameters: &[Line],
    data: &Dataset,
    function: impl Fn(&[Line]) -> T + Sync,
) -> Vec<T> {
    // Large maps go through fewer at a time, which bounds each thread's memory.
    let block_rows = (BLOCK_LINES / network.sample_lines()).clamp(1, network.block_rows());
    let chunk_rows = BLOCKS_TOGETHER * block_rows;
    // Each thread takes one stretch of samples, so that it allocates its blocks once.
    let thread_rows = data.len().div_ceil(rayon::current_num_threads()).max(chunk_rows);
    let mut predictions = vec![T::default(); data.len()];
    predictions.par_chunks_mut(thread_rows).enumerate().for_each(|(thread, predictions)| {
        let mut blocks = [(); BLOCKS_TOGETHER].map(|()| network.evaluation_block(block_rows));
        let (pixel_map, mut next) = (network.functions.pixel_map(), thread * thread_rows);
        for predictions in predictions.chunks_mut(chunk_rows) {
            let blocks = &mut blocks[..predictions.len().div_ceil(block_rows)];
            for (block, rows) in blocks.iter_mut().zip(predictions.chunks(block_rows)) {
                block.fill(kernels, rows.len(), |row, inputs| {
                    pixel_map.write_inputs(kernels, data.image(next + row), inputs);
                });
                next += rows.len();
            }
            network.layers().iter().for_each(|layer| layer.forward(kernels, parameters, blocks));
            for (index, prediction) in predictions.iter_mut().enumerate() {
                let logits =
                    blocks[index / block_rows].activations.last().expect("there are logits");
                *prediction = function(logits.row(index % block_rows));
            }
        }
    });
    predictions
}

/// The index of the highest score. A tie goes to the first.
fn argmax(scores: &[f32]) -> usize {
    (0..scores.len()).fold(0, |best, index| if scores[index] > scores[best] { index } else { best })
}
