//! `lockstep eval`

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Args;
use lockstep::datasets::{self, Origin};
use lockstep_common::{Kernels, Model};
use lockstep_formats::{Split, sheet};
use serde_json::json;

use crate::terminal;

/// Classify a test set with a saved model
#[derive(Args)]
#[command(after_help = "Example:\n  lockstep eval model.safetensors --mistakes mistakes.png")]
pub struct Eval {
    /// A model.safetensors that Lockstep wrote
    model: PathBuf,

    /// A data set. Its test split is used, if it has splits
    #[arg(long, default_value = datasets::MNIST)]
    data: PathBuf,

    /// Save the first 1,000 images that it gets wrong as a picture
    #[arg(long, value_name = "PNG")]
    mistakes: Option<PathBuf>,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

impl Eval {
    pub fn run(self) -> Result<()> {
        let model = Model::load(&self.model)?;
        let data = Origin::find(&self.data, Some(model.shape))?.read(Split::Test)?;
        let began = Instant::now();
        let evaluation = model.evaluate(Kernels::vector(), &data)?;
        let seconds = began.elapsed().as_secs_f64();
        if let Some(path) = &self.mistakes {
            let captioned = |&[sample, label, predicted]: &[usize; 3]| {
                let [label, predicted] = [label, predicted].map(|class| &model.classes[class]);
                (
                    data.image(sample),
                    [format!("#{sample} is {label}"), format!("seen as {predicted}")],
                )
            };
            sheet::save(
                model.shape,
                &evaluation.mistakes.iter().map(captioned).collect::<Vec<_>>(),
                path,
            )?;
        }
        let (accuracy, correct, total) =
            (evaluation.accuracy(), evaluation.correct(), evaluation.total());
        let confusion: Vec<Vec<u64>> = evaluation.confusion().collect();
        let fingerprint = model.fingerprint();
        if self.json {
            let fields = json!({
                "accuracy": accuracy, "correct": correct, "total": total, "confusion": confusion,
                "classes": model.classes, "fingerprint": fingerprint, "seconds": seconds,
            });
            return terminal::print(&fields.to_string());
        }

        let share = |class: usize, all: u64| match all {
            0 => "-".to_owned(),
            _ => terminal::percent(confusion[class][class] as f64 / all as f64),
        };
        let header = [
            &["true \\ predicted".to_owned()],
            &model.classes[..],
            &["recall", "precision"].map(String::from),
        ];
        let rows = confusion.iter().enumerate().map(|(class, counts)| {
            let shares = [counts.iter().sum(), confusion.iter().map(|row| row[class]).sum()]
                .map(|all| share(class, all));
            let counts = counts.iter().map(u64::to_string);
            [model.classes[class].clone()].into_iter().chain(counts).chain(shares).collect()
        });
        terminal::print(&format!(
            "accuracy {} ({correct} of {total}), fingerprint {fingerprint}\n\n{}",
            terminal::percent(accuracy),
            terminal::table([header.concat()].into_iter().chain(rows))
        ))
    }
}
