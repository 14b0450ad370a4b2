//! `lockstep data`

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand, ValueEnum};
use lockstep::datasets::Origin;
use lockstep_common::{Dataset, Purpose, Random, Shape};
use lockstep_formats::write::{self, NpzOptions};
use lockstep_formats::{Split, idx, sheet};

use crate::outputs::{Content, Force, Outputs};
use crate::terminal;

/// Describe, show or convert a data set
#[derive(Subcommand)]
#[command(after_help = "Examples:\n  lockstep data info ./digits\n  \
    lockstep data show mnist --random 3\n  lockstep data convert mnist --to npz --out mnist.npz")]
pub enum Data {
    /// Describe a data set, or one IDX file's header
    Info(Named),
    /// Draw samples, with their index and label
    Show {
        #[command(flatten)]
        data: Named,
        #[command(flatten)]
        choice: Choice,
        /// Save them as a picture instead
        #[arg(long, value_name = "PNG")]
        out: Option<PathBuf>,
        #[command(flatten)]
        force: Force,
    },
    /// Write a data set in another form
    Convert(Convert),
}

#[derive(Args)]
pub struct Named {
    /// mnist, fashion-mnist, kmnist, or a file or a folder
    data: PathBuf,

    /// The images' size, where they are flat rows and not grey squares
    #[arg(long, value_name = "HxW[x3]")]
    shape: Option<Shape>,
}

/// Which samples of a data set.
#[derive(Args)]
pub struct Choice {
    /// [default: train for `data show`, and test for `predict`]
    #[arg(long)]
    split: Option<SplitChoice>,

    /// These samples, counted from 0
    #[arg(long, value_name = "I,J", value_delimiter = ',', conflicts_with = "random")]
    index: Vec<usize>,

    /// So many samples, at random
    #[arg(long, value_name = "N")]
    random: Option<usize>,
}

#[derive(Args)]
pub struct Convert {
    #[command(flatten)]
    data: Named,

    #[arg(long)]
    to: Form,

    /// A file for npz, and else a new folder
    #[arg(long, value_name = "PATH")]
    out: PathBuf,

    #[command(flatten)]
    force: Force,

    /// For npz: pixels as float32 from 0 to 1
    #[arg(long)]
    normalize: bool,

    /// For npz: each image as one row
    #[arg(long)]
    flatten: bool,

    /// For npz: each label as a row with one 1
    #[arg(long)]
    one_hot: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum SplitChoice {
    Train,
    Test,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Form {
    Idx,
    Csv,
    Npz,
    Png,
}

impl Data {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Info(data) => info(&data),
            Self::Show { data, choice, out, force } => show(&data, &choice, out, force),
            Self::Convert(convert) => convert.run(),
        }
    }
}

impl Named {
    /// Its splits, or else the whole.
    fn parts(&self) -> Result<Vec<(Option<Split>, Dataset)>> {
        let origin = Origin::find(&self.data, self.shape)?;
        let mut parts = Vec::new();
        for split in [Split::Train, Split::Test].map(Some) {
            parts.extend(origin.part(split)?.map(|data| (split, data)));
        }
        Ok(if parts.is_empty() { vec![(None, origin.read(Split::Train)?)] } else { parts })
    }
}

impl Choice {
    pub fn split(&self, default: Split) -> Split {
        match self.split {
            None => default,
            Some(SplitChoice::Train) => Split::Train,
            Some(SplitChoice::Test) => Split::Test,
        }
    }

    /// Out of `count` samples. If none are chosen, it is the `first` ones.
    pub fn indices(&self, count: usize, first: usize) -> Result<Vec<usize>> {
        let highest = self.index.iter().max().copied().unwrap_or(0);
        ensure!(highest < count, "there is no sample {highest}: the last is {}", count - 1);
        let mut indices: Vec<usize> = (0..count).collect();
        if self.random.is_some() {
            Random::new(RandomState::new().hash_one(0), Purpose::Testing, 0, 0)
                .shuffle(&mut indices);
        }
        indices.truncate(self.random.unwrap_or(first));
        Ok(if self.index.is_empty() { indices } else { self.index.clone() })
    }
}

impl Convert {
    fn run(self) -> Result<()> {
        let Self { data, to, out, force, normalize, flatten, one_hot } = self;
        ensure!(
            to == Form::Npz || !(normalize || flatten || one_hot),
            "--normalize, --flatten and --one-hot need --to npz"
        );
        let outputs = Outputs::new(force.force, [&data.data]);
        match to {
            Form::Npz => outputs.check(&out, Content::StartsWith(b"PK"))?,
            _ => write::check_new_folder(&out)?,
        }
        let mut parts = data.parts()?;
        // Numbers stand for the classes, so they must mean the same in every split.
        let names = lockstep_common::all_names(parts.iter().map(|(_, data)| data));
        for (split, data) in std::mem::take(&mut parts) {
            parts.push((
                split,
                if data.has_labels() { data.with_names(names.clone())? } else { data },
            ));
        }
        match to {
            Form::Idx => write::idx(&parts, &out),
            Form::Csv => write::csv(&parts, &out),
            Form::Npz => outputs
                .write(&out, &write::npz(&parts, NpzOptions { normalize, flatten, one_hot })?),
            Form::Png => write::png(&parts, &out),
        }?;
        let Shape { height, width, channels } = parts[0].1.shape();
        if (to == Form::Csv || flatten) && (height != width || channels > 1) {
            terminal::note(&format!("read it with --shape {height}x{width}x{channels}"));
        }
        terminal::print(&format!("wrote {}", out.display()))
    }
}

fn info(data: &Named) -> Result<()> {
    if let Ok(idx::Header { element, sizes }) = idx::header(&data.data) {
        return terminal::print(&format!("an IDX file: sizes {sizes:?}, NumPy type {element}"));
    }
    for (split, data) in data.parts()? {
        let pixels = data.images();
        let mean =
            pixels.iter().map(|&pixel| u64::from(pixel)).sum::<u64>() as f64 / pixels.len() as f64;
        let lit = pixels.iter().filter(|&&pixel| pixel > 0).count() as f64 / pixels.len() as f64;
        terminal::print(&format!(
            "{}: {} images of {}; mean pixel {mean:.2}, {} not zero",
            split.map_or("all", Split::name),
            data.len(),
            data.shape(),
            terminal::percent(lit)
        ))?;
        let mut counts = vec![0; data.names().len().max(1)];
        data.labels().iter().for_each(|&label| counts[usize::from(label)] += 1);
        let classes: Vec<_> = data
            .names()
            .iter()
            .zip(counts)
            .map(|(name, count)| format!("{name} ({count})"))
            .collect();
        terminal::print(&match data.has_labels() {
            true => {
                terminal::one_line(&format!("  {} classes: {}", classes.len(), classes.join(", ")))
            }
            false => "  no labels".to_owned(),
        })?;
    }
    Ok(())
}

fn show(named: &Named, choice: &Choice, out: Option<PathBuf>, force: Force) -> Result<()> {
    let outputs = Outputs::new(force.force, [&named.data]);
    out.iter().try_for_each(|path| outputs.check_png(path))?;
    let data = Origin::find(&named.data, named.shape)?.read(choice.split(Split::Train))?;
    let captioned = |index: usize| {
        let label = data.names().get(usize::from(data.labels()[index]));
        (
            data.image(index),
            [format!("#{index}"), label.map_or(String::new(), |name| format!("label {name}"))],
        )
    };
    let first = if out.is_some() { 60 } else { 3 };
    let images: Vec<_> = choice.indices(data.len(), first)?.into_iter().map(captioned).collect();
    match out {
        Some(path) => {
            ensure!(
                images.len() <= sheet::MOST_IMAGES,
                "a sheet holds at most {} images",
                sheet::MOST_IMAGES
            );
            outputs.write(&path, &sheet::png(data.shape(), &images)?)
        }
        None => images.iter().try_for_each(|(pixels, caption)| {
            terminal::print(&format!(
                "{}\n{}",
                terminal::one_line(&caption.join("  ")),
                sheet::as_text(data.shape(), pixels)
            ))
        }),
    }
}
