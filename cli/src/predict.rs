//! `lockstep predict`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Args;
use lockstep::datasets::Origin;
use lockstep_common::{Dataset, Kernels, Model, Prediction};
use lockstep_formats::{Split, picture, sheet, write};
use rayon::prelude::*;
use serde_json::json;

use crate::data::Choice;
use crate::flags::{self, Dial, STANDARD_STREAM};
use crate::outputs::{Content, Force, Outputs};
use crate::{fetch, terminal};

/// How many classes a line of text names.
const CLASSES_SHOWN: usize = 3;
/// Images are classified so many at a time that they have about this many probabilities.
const PROBABILITIES_AT_ONCE: usize = 1 << 20;

/// Classify pictures, folders of them, or a data set
#[derive(Args)]
#[command(after_help = "Examples:\n  lockstep predict model.safetensors my-seven.jpg --show\n  \
    lockstep predict latest my-seven.jpg\n  \
    lockstep predict model.safetensors mnist --random 5\n  \
    lockstep predict model.safetensors test.csv --submission submission.csv")]
pub struct Predict {
    /// A model.safetensors that Lockstep wrote, or a coordinator's job or sweep: its id, or `latest`
    model: PathBuf,

    /// PNG, JPEG or BMP pictures, folders, data as --data takes it, or - for a picture on stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    #[command(flatten)]
    choice: Choice,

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

    #[command(flatten, next_help_heading = flags::FOR_A_JOB_ID)]
    dial: Dial,
}

/// The images to classify, and where each came from: a file and, for a data set, an index.
#[derive(Default)]
struct Batch {
    pixels: Vec<u8>,
    places: Vec<(PathBuf, Option<usize>)>,
    failures: usize,
}

impl Predict {
    pub async fn run(self) -> Result<ExitCode> {
        let mut files = Vec::new();
        for file in &self.files {
            let pictures = if file.is_dir() { picture::in_folder(file)? } else { Vec::new() };
            files.extend(if pictures.is_empty() { vec![file.clone()] } else { pictures });
        }
        let outputs = Outputs::new(self.force.force, files.iter().chain([&self.model]));
        if let Some(path) = &self.submission {
            outputs.check(path, Content::StartsWith(b"ImageId,Label\n"))?;
        }

        let model = fetch::model(&self.model, &self.dial).await?;
        let mut batch = Batch::default();
        // Pictures that follow one another are prepared in parallel.
        for files in files.chunk_by(|a, b| is_picture(a) && is_picture(b)) {
            match is_picture(&files[0]) {
                true => batch.add_pictures(files.to_vec(), &model),
                false => batch.add_data(&files[0], &self.choice, &model)?,
            }
        }
        let is_whole = batch.failures == 0;
        ensure!(
            is_whole || self.submission.is_none(),
            "no submission is written, since its rows would be off"
        );

        let (rows, mut classes) = (PROBABILITIES_AT_ONCE / model.classes.len(), Vec::new());
        let pixels = batch.pixels.chunks(rows * model.shape.pixels());
        for (pixels, places) in pixels.zip(batch.places.chunks(rows)) {
            let images = Dataset::unlabelled(model.shape, pixels.to_vec())?;
            let predictions = model.predict(Kernels::vector(), &images)?;
            match self.submission {
                Some(_) => classes.extend(predictions.iter().map(|prediction| prediction.class)),
                None => self.print(&model, &images, places, &predictions)?,
            }
        }
        if let Some(path) = &self.submission {
            outputs.write(
                path,
                &write::submission(classes.iter().map(|&class| &*model.classes[class]))?,
            )?;
            terminal::print(&format!("wrote {} labels to {}", classes.len(), path.display()))?;
        }
        Ok(if is_whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn print(
        &self,
        model: &Model,
        images: &Dataset,
        places: &[(PathBuf, Option<usize>)],
        predictions: &[Prediction],
    ) -> Result<()> {
        let line = |(row, prediction): (usize, &Prediction)| {
            let (file, index) = &places[row];
            let line = if self.json {
                as_json(model, file, *index, prediction)
            } else {
                as_text(model, file, *index, prediction)
            };
            match self.show && !self.json {
                true => format!("{line}\n{}", sheet::as_text(model.shape, images.image(row))),
                false => line,
            }
        };
        terminal::print(
            &predictions.par_iter().enumerate().map(line).collect::<Vec<_>>().join("\n"),
        )
    }
}

impl Batch {
    /// One bad picture does not keep the others from their answers.
    fn add_pictures(&mut self, files: Vec<PathBuf>, model: &Model) {
        let prepared: Vec<_> = files.par_iter().map(|file| prepare(file, model)).collect();
        for (file, pixels) in files.into_iter().zip(prepared) {
            match pixels {
                Ok(pixels) => {
                    self.pixels.extend(pixels);
                    self.places.push((file, None));
                }
                Err(error) => {
                    terminal::error(&error);
                    self.failures += 1;
                }
            }
        }
    }

    fn add_data(&mut self, file: &Path, choice: &Choice, model: &Model) -> Result<()> {
        let data = Origin::find(file, Some(model.shape))?.read(choice.split(Split::Test))?;
        model.check_shape(data.shape())?;
        for index in choice.indices(data.len(), data.len())? {
            self.pixels.extend(data.image(index));
            self.places.push((file.to_owned(), Some(index)));
        }
        Ok(())
    }
}

fn prepare(file: &Path, model: &Model) -> Result<Vec<u8>> {
    if file != STANDARD_STREAM {
        return picture::prepare(file, model);
    }
    let bytes = flags::read_file_or_stdin(file, picture::FILE_BYTES)?;
    picture::prepare_bytes(&bytes, model).context("cannot use the picture on stdin")
}

fn is_picture(file: &Path) -> bool {
    file == STANDARD_STREAM || picture::is_picture(file)
}

fn as_json(model: &Model, file: &Path, index: Option<usize>, prediction: &Prediction) -> String {
    let label = write::label(&model.classes[prediction.class]);
    json!({"file": file.to_string_lossy(), "index": index, "label": label, "probabilities": prediction.probabilities}).to_string()
}

fn as_text(model: &Model, file: &Path, index: Option<usize>, prediction: &Prediction) -> String {
    let mut ranked: Vec<_> = model.classes.iter().zip(&prediction.probabilities).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(a.1));
    let likeliest = ranked
        .iter()
        .take(CLASSES_SHOWN)
        .map(|&(name, &share)| format!("{name}: {}", terminal::percent(share.into())));
    terminal::one_line(&format!(
        "{}{}: {}  ({})",
        file.display(),
        index.map_or(String::new(), |index| format!(" #{index}")),
        model.classes[prediction.class],
        likeliest.collect::<Vec<_>>().join(", ")
    ))
}
