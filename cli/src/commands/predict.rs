//! `lockstep predict`: classifies pictures, or the images of a data set.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Args;
use itertools::Itertools;
use lockstep::datasets;
use lockstep_common::{Dataset, Kernels, Model, Prediction};
use lockstep_formats::{Split, picture, sheet, write};
use lockstep_proto::one_line;
use rayon::prelude::*;
use serde_json::json;

use crate::flags::{ModelFlags, SampleFlags};
use crate::output::files::{Content, Force, Outputs};
use crate::output::terminal;
use crate::stdin::STANDARD_STREAM;

/// How many classes a line of text names.
const CLASSES_SHOWN: usize = 3;
/// Images are classified in groups, so that only about this many probabilities are in memory.
const PROBABILITIES_AT_ONCE: usize = 1 << 20;

/// Classify pictures, folders of them, or a data set
#[derive(Args)]
#[command(after_help = "Examples:\n  lockstep predict model.safetensors my-seven.jpg --show\n  \
    lockstep predict latest my-seven.jpg\n  \
    lockstep predict model.safetensors mnist --random 5\n  \
    lockstep predict model.safetensors test.csv --submission submission.csv")]
pub struct Predict {
    /// PNG, JPEG or BMP pictures, folders, data as --data takes it, or - for a picture on stdin
    #[arg(index = 2, required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    #[command(flatten)]
    samples: SampleFlags,

    /// Draw what the network saw
    #[arg(long)]
    show: bool,

    /// Write Kaggle's `ImageId,Label` instead of printing
    #[arg(long, value_name = "CSV")]
    submission: Option<PathBuf>,

    #[command(flatten)]
    force: Force,

    /// Print a line of JSON for each image
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelFlags,
}

/// Where an image came from: its file and, in a data set, its index.
type Origin = (PathBuf, Option<usize>);

/// The images to classify.
#[derive(Default)]
struct Batch {
    pixels: Vec<u8>,
    origins: Vec<Origin>,
    has_failures: bool,
}

impl Predict {
    pub async fn run(self) -> Result<ExitCode> {
        let mut files = Vec::new();
        for file in &self.files {
            let pictures = if file.is_dir() { picture::in_folder(file)? } else { Vec::new() };
            files.extend(if pictures.is_empty() { vec![file.clone()] } else { pictures });
        }
        let outputs = Outputs::new(self.force.force, files.iter().chain([&self.model.name]));
        if let Some(path) = &self.submission {
            outputs.check(path, Content::StartsWith(b"ImageId,Label\n"))?;
        }

        let model = self.model.load().await?;
        let mut batch = Batch::default();
        // Pictures that follow one another are prepared in parallel.
        for files in files.chunk_by(|a, b| is_picture(a) && is_picture(b)) {
            match is_picture(&files[0]) {
                true => batch.add_pictures(files.to_vec(), &model),
                false => batch.add_data(&files[0], &self.samples, &model)?,
            }
        }
        if batch.has_failures && self.submission.is_some() {
            bail!("no submission is written, since its rows would be off");
        }

        let (rows, mut classes) = (PROBABILITIES_AT_ONCE / model.classes.len(), Vec::new());
        let pixels = batch.pixels.chunks(rows * model.shape.pixels());
        for (pixels, origins) in pixels.zip(batch.origins.chunks(rows)) {
            let images = Dataset::unlabelled(model.shape, pixels.to_vec())?;
            let predictions = model.predict(Kernels::vector(), &images)?;
            match self.submission {
                Some(_) => classes.extend(predictions.iter().map(|prediction| prediction.class)),
                None => self.print(&model, &images, origins, &predictions)?,
            }
        }
        if let Some(path) = &self.submission {
            let labels = classes.iter().map(|&class| &*model.classes[class]);
            outputs.write(path, &write::submission(labels)?)?;
            terminal::print(&format!("wrote {} labels to {}", classes.len(), path.display()))?;
        }
        Ok(if batch.has_failures { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    fn print(
        &self,
        model: &Model,
        images: &Dataset,
        origins: &[Origin],
        predictions: &[Prediction],
    ) -> Result<()> {
        let line = |(row, prediction): (usize, &Prediction)| {
            if self.json {
                return as_json(model, &origins[row], prediction);
            }
            let drawing = self.show.then(|| sheet::as_text(model.shape, images.image(row)));
            [as_text(model, &origins[row], prediction)].into_iter().chain(drawing).join("\n")
        };
        let lines: Vec<_> = predictions.par_iter().enumerate().map(line).collect();
        terminal::print(&lines.join("\n"))
    }
}

impl Batch {
    /// A picture that cannot be used is reported, and the others are still classified.
    fn add_pictures(&mut self, files: Vec<PathBuf>, model: &Model) {
        let prepared: Vec<_> = files.par_iter().map(|file| prepare(file, model)).collect();
        for (file, pixels) in files.into_iter().zip(prepared) {
            match pixels {
                Ok(pixels) => {
                    self.pixels.extend(pixels);
                    self.origins.push((file, None));
                }
                Err(error) => {
                    terminal::error(&error);
                    self.has_failures = true;
                }
            }
        }
    }

    fn add_data(&mut self, file: &Path, samples: &SampleFlags, model: &Model) -> Result<()> {
        let data = datasets::read(file, samples.split.unwrap_or(Split::Test), Some(model.shape))?;
        model.check_shape(data.shape())?;
        for index in samples.indices(data.len(), data.len())? {
            self.pixels.extend(data.image(index));
            self.origins.push((file.to_owned(), Some(index)));
        }
        Ok(())
    }
}

fn prepare(file: &Path, model: &Model) -> Result<Vec<u8>> {
    if file != STANDARD_STREAM {
        return picture::prepare(file, model);
    }
    let bytes = lockstep_files::read_stdin(picture::FILE_BYTES)?;
    picture::prepare_bytes(&bytes, model).context("cannot use the picture on stdin")
}

fn is_picture(file: &Path) -> bool {
    file == STANDARD_STREAM || picture::is_picture(file)
}

fn as_json(model: &Model, (file, index): &Origin, prediction: &Prediction) -> String {
    let label = write::label(&model.classes[prediction.class]);
    json!({"file": file.to_string_lossy(), "index": index, "label": label, "probabilities": prediction.probabilities}).to_string()
}

fn as_text(model: &Model, (file, index): &Origin, prediction: &Prediction) -> String {
    let classes = model.classes.iter().zip(&prediction.probabilities);
    let likeliest = classes.sorted_by(|a, b| b.1.total_cmp(a.1)).take(CLASSES_SHOWN);
    let shares = likeliest.map(|(name, &p)| format!("{name}: {}", terminal::percent(p.into())));
    let index = index.map_or(String::new(), |index| format!(" #{index}"));
    let (file, class) = (file.display(), &model.classes[prediction.class]);
    one_line(&format!("{file}{index}: {class}  ({})", shares.format(", ")))
}
