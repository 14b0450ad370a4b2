//! A small known problem, by which two processes find out whether they compute the same bits.

use anyhow::Result;

use super::job::Job;
use super::recipe::Recipe;
use crate::data::dataset::{Data, Dataset};
use crate::kernels::Kernels;

/// With the next, it touches every kind of kernel, in a few milliseconds.
const PERCEPTRON: &str = "
    hidden = [70, 20]
    dropout = 0.1
    label_smoothing = 0.1
    optimizer = 'adamw'
    weight_decay = 0.1
    schedule = 'cosine'
    batch_size = 16
    shards = 4
    epochs = 2
    rotation = 10
    scale = 0.1
    shift = 1
    elastic_alpha = 2
    elastic_sigma = 2
";

const CONVOLUTIONAL: &str = "
    layers = ['conv(16, 2)', 'batch_norm', 'relu', 'conv(20, 3, padding=1)', 'max_pool(2)', 'tanh']
    batch_size = 20
    steps = 1
    shift = 1
    mirror = true
    edges = 'reflect'
";

/// Trains the known problems, and returns the fingerprints that this process gets.
pub fn self_check(kernels: Kernels) -> Result<String> {
    let fingerprint = |recipe| {
        let data = Data { train: Dataset::synthetic(30, 0), test: Dataset::synthetic(3, 1) };
        let job = Job::new(Recipe::parse(recipe, &[])?, data, None)?;
        anyhow::Ok(job.model(&job.train_alone(kernels)?).fingerprint())
    };
    Ok(format!("{} {}", fingerprint(PERCEPTRON)?, fingerprint(CONVOLUTIONAL)?))
}
