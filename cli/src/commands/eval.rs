//! `lockstep eval`: scores a model on a test set.

use std::cmp::Reverse;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use itertools::{Itertools, chain};
use lockstep::{datasets, download::DOWNLOADABLE};
use lockstep_common::{Evaluation, Kernels, Model, Recipe};
use lockstep_formats::{Split, sheet};
use lockstep_jobs::RECIPE;
use lockstep_proto::one_line;
use serde_json::{Value, json};

use crate::flags::ModelFlags;
use crate::output::files::{Force, Outputs};
use crate::output::terminal;

/// With more classes than this, the commonest mistakes take the confusion matrix's place.
const MATRIX_CLASSES: usize = 64;
const CONFUSIONS_SHOWN: usize = 20;

/// Classify a test set with a saved model
#[derive(Args)]
#[command(after_help = "Examples:\n  lockstep eval model.safetensors --mistakes mistakes.png\n  \
    lockstep eval latest --data ./digits")]
pub struct Eval {
    /// A data set. Its test split is used, if it has splits [default: the named one that the model's recipe has, or mnist for a model of its digits]
    #[arg(long)]
    data: Option<PathBuf>,

    /// Save the first 1,000 images that it gets wrong as a picture
    #[arg(long, value_name = "PNG")]
    mistakes: Option<PathBuf>,

    #[command(flatten)]
    force: Force,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelFlags,
}

impl Eval {
    pub async fn run(self) -> Result<()> {
        let outputs = Outputs::new(self.force.force, self.data.iter().chain([&self.model.name]));
        self.mistakes.iter().try_for_each(|path| outputs.check_png(path))?;
        let model = self.model.load().await?;
        let name = match self.data.clone() {
            Some(name) => name,
            None => self.default_data(&model).await?.into(),
        };
        let data = datasets::read(&name, Split::Test, Some(model.shape))?;
        let began = Instant::now();
        let evaluation = model.evaluate(Kernels::vector(), &data)?;
        let seconds = began.elapsed().as_secs_f64();
        if let Some(path) = &self.mistakes {
            let captioned = |&[sample, label, predicted]: &[usize; 3]| {
                let [label, predicted] = [label, predicted].map(|class| &model.classes[class]);
                let caption = [format!("#{sample} is {label}"), format!("seen as {predicted}")];
                (data.image(sample), caption)
            };
            let images = evaluation.mistakes.iter().take(sheet::MAX_IMAGES).map(captioned);
            outputs.write(path, &sheet::png(model.shape, &Vec::from_iter(images))?)?;
        }

        let (correct, total) = (evaluation.correct(), evaluation.total());
        let (name, fingerprint) = (name.to_string_lossy(), model.fingerprint());
        if self.json {
            let fields = json!({
                "accuracy": evaluation.accuracy(), "correct": correct, "total": total, "data": name,
                "classes": model.classes, "fingerprint": fingerprint, "seconds": seconds,
            });
            return print_with_confusion(&fields, &evaluation);
        }
        let mut text = format!(
            "accuracy {} ({correct} of {total}) on {}, fingerprint {fingerprint}\n\n{}",
            terminal::percent(evaluation.accuracy()),
            one_line(&name),
            class_table(&model.classes, &evaluation)
        );
        if model.classes.len() > MATRIX_CLASSES && correct < total {
            text += &format!("\n\n{}", commonest_mistakes(&model.classes, &evaluation));
        }
        terminal::print(&text)
    }

    /// The data set to use without `--data`. A model's file does not name it, and a wrong guess
    /// would still give a score, so only MNIST or a known name in the model's recipe counts.
    async fn default_data(&self, model: &Model) -> Result<&'static str> {
        if model.centred_digits {
            return Ok(datasets::MNIST);
        }
        let text = self.model.read_result(RECIPE).await.unwrap_or_default();
        let data = Recipe::parse(&String::from_utf8_lossy(&text), &[]).ok().and_then(|it| it.data);
        let mut names = DOWNLOADABLE.iter().map(|set| set.name);
        let known = names.find(|&name| data.as_deref() == Some(name));
        known.context("the model was not trained on MNIST's digits; name its test set with --data")
    }
}

/// The matrix is written a row at a time, since it may have 16 million cells.
fn print_with_confusion(fields: &Value, evaluation: &Evaluation) -> Result<()> {
    let mut out = BufWriter::new(std::io::stdout().lock());
    let fields = terminal::escape_controls(&fields.to_string());
    write!(out, "{},\"confusion\":[", fields.strip_suffix('}').expect("it is an object"))?;
    for (class, row) in evaluation.confusion().enumerate() {
        write!(out, "{}{}", if class == 0 { "" } else { "," }, serde_json::to_string(&row)?)?;
    }
    writeln!(out, "]}}")?;
    Ok(out.flush()?)
}

/// Each class's recall and precision, after its row of the confusion matrix if that is small enough.
fn class_table(classes: &[String], evaluation: &Evaluation) -> String {
    let columns = if classes.len() <= MATRIX_CLASSES { classes.len() } else { 0 };
    let mut times_predicted = evaluation.correct_by_class.clone();
    evaluation.mistakes.iter().for_each(|&[.., predicted]| times_predicted[predicted] += 1);
    let row = |(class, counts): (usize, Vec<u64>)| {
        let shares = [counts.iter().sum(), times_predicted[class]].map(|all: u64| match all {
            0 => "-".to_owned(),
            _ => terminal::percent(counts[class] as f64 / all as f64),
        });
        let counts = counts[..columns].iter().map(u64::to_string);
        chain!([classes[class].clone()], counts, shares).collect()
    };
    let corner = if columns > 0 { "true \\ predicted" } else { "class" };
    let names = classes[..columns].iter().map(String::as_str);
    let header = chain!([corner], names, ["recall", "precision"]).map(String::from).collect_vec();
    terminal::table(chain!([header], evaluation.confusion().enumerate().map(row)))
}

fn commonest_mistakes(classes: &[String], evaluation: &Evaluation) -> String {
    let counts = evaluation.mistakes.iter().counts_by(|&[_, label, predicted]| (label, predicted));
    let counts = counts.into_iter().sorted_by_key(|&(pair, count)| (Reverse(count), pair));
    let rows = counts.take(CONFUSIONS_SHOWN).map(|((label, predicted), count)| {
        [classes[label].clone(), classes[predicted].clone(), count.to_string()]
    });
    terminal::table(chain!([["true", "predicted", "times"].map(String::from)], rows))
}
