//! `lockstep eval`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use lockstep_common::data::idx::Split;
use lockstep_common::{Kernels, Model};
use serde_json::json;

use crate::{job, terminal};

/// Classify a test set with a saved model
#[derive(Args)]
pub struct Eval {
    /// A model.safetensors that Lockstep wrote
    model: PathBuf,

    /// A folder of IDX files, whose test set is used
    #[arg(long, default_value = job::MNIST)]
    data: PathBuf,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

impl Eval {
    pub fn run(self) -> Result<()> {
        let (model, data) =
            rayon::join(|| Model::load(&self.model), || job::read_data(&self.data, Split::Test));
        let model = model?;
        let evaluation = model.evaluate(Kernels::vector(), &data?)?;
        let (accuracy, correct, total) =
            (evaluation.accuracy(), evaluation.correct(), evaluation.total());
        let confusion: Vec<Vec<u64>> =
            evaluation.confusion.outer_iter().map(|row| row.to_vec()).collect();
        let fingerprint = model.fingerprint();
        if self.json {
            let fields = json!({
                "accuracy": accuracy, "correct": correct, "total": total, "confusion": confusion,
                "fingerprint": fingerprint,
            });
            return terminal::print(&fields.to_string());
        }

        let header = [&["true \\ predicted".to_owned()], &model.classes[..], &["right".to_owned()]];
        let rows = confusion.iter().enumerate().map(|(class, counts)| {
            let right = match counts.iter().sum::<u64>() {
                0 => "-".to_owned(),
                all => terminal::percent(counts[class] as f64 / all as f64),
            };
            let counts = counts.iter().map(u64::to_string);
            [model.classes[class].clone()].into_iter().chain(counts).chain([right]).collect()
        });
        terminal::print(&format!(
            "accuracy {} ({correct} of {total}), fingerprint {fingerprint}\n\n{}",
            terminal::percent(accuracy),
            terminal::table([header.concat()].into_iter().chain(rows))
        ))
    }
}
