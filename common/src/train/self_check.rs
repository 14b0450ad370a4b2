//! A small known problem, by which two processes find out whether they compute the same bits.

use anyhow::Result;

use super::job::Job;
use super::recipe::Recipe;
use crate::data::dataset::{Data, Dataset};
use crate::kernels::Kernels;

/// Touches every kind of kernel, in about a millisecond.
const RECIPE: &str = "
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

/// Trains the known problem, and returns the fingerprint that this process gets.
pub fn self_check(kernels: Kernels) -> Result<String> {
    let data = Data { train: Dataset::synthetic(30, 0), test: Dataset::synthetic(3, 1) };
    let job = Job::new(Recipe::parse(RECIPE, &[])?, data, None)?;
    Ok(job.model(&job.train_alone(kernels)?).fingerprint())
}
