//! `lockstep data`: describes, shows or converts a data set.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand, ValueEnum};
use itertools::Itertools;
use lockstep::datasets;
use lockstep_common::Shape;
use lockstep_formats::write::{self, NpzOptions};
use lockstep_formats::{Split, idx, sheet};
use lockstep_proto::one_line;

use crate::flags::SampleFlags;
use crate::output::files::{Content, Force, Outputs};
use crate::output::terminal;

/// Describe, show or convert a data set
#[derive(Subcommand)]
#[command(after_help = "Examples:\n  lockstep data info ./digits\n  \
    lockstep data show mnist --random 3\n  lockstep data convert mnist --to npz --out mnist.npz")]
pub enum Data {
    /// Describe a data set, or one IDX file's header
    Info(DataFlags),
    /// Draw samples, with their index and label
    Show(Show),
    /// Write a data set in another form
    Convert(Convert),
}

#[derive(Args)]
pub struct DataFlags {
    /// mnist, fashion-mnist, kmnist, cifar-10, or a file or a folder
    data: PathBuf,

    /// The images' size, where they are flat rows and not grey squares
    #[arg(long, value_name = "HxW[x3]")]
    shape: Option<Shape>,
}

#[derive(Args)]
pub struct Show {
    #[command(flatten)]
    data: DataFlags,

    #[command(flatten)]
    samples: SampleFlags,

    /// Save them as a picture instead
    #[arg(long, value_name = "PNG")]
    out: Option<PathBuf>,

    #[command(flatten)]
    force: Force,
}

#[derive(Args)]
pub struct Convert {
    #[command(flatten)]
    data: DataFlags,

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
            Self::Show(flags) => show(flags),
            Self::Convert(flags) => convert(flags),
        }
    }
}

fn convert(flags: Convert) -> Result<()> {
    let Convert { data, to, out, force, normalize, flatten, one_hot } = flags;
    let is_allowed = to == Form::Npz || !(normalize || flatten || one_hot);
    ensure!(is_allowed, "--normalize, --flatten and --one-hot need --to npz");
    let outputs = Outputs::new(force.force, [&data.data]);
    match to {
        Form::Npz => outputs.check(&out, Content::StartsWith(b"PK"))?,
        _ => write::check_new_folder(&out)?,
    }
    let mut splits = datasets::read_all(&data.data, data.shape)?;
    // Numbers stand for the classes, so they must mean the same in every split.
    let names = lockstep_common::all_names(splits.iter().map(|(_, data)| data));
    for (_, data) in splits.iter_mut().filter(|(_, data)| data.has_labels()) {
        *data = data.clone().with_names(names.clone())?;
    }
    let npz_options = NpzOptions { normalize, flatten, one_hot };
    match to {
        Form::Idx => write::idx(&splits, &out),
        Form::Csv => write::csv(&splits, &out),
        Form::Npz => outputs.write(&out, &write::npz(&splits, npz_options)?),
        Form::Png => write::png(&splits, &out),
    }?;
    let Shape { height, width, channels } = splits[0].1.shape();
    if (to == Form::Csv || flatten) && (height != width || channels > 1) {
        terminal::note(&format!("read it with --shape {height}x{width}x{channels}"));
    }
    terminal::print(&format!("wrote {}", out.display()))
}

fn info(data: &DataFlags) -> Result<()> {
    if let Ok(idx::Header { element, sizes }) = idx::header(&data.data) {
        return terminal::print(&format!("an IDX file: sizes {sizes:?}, NumPy type {element}"));
    }
    for (split, data) in datasets::read_all(&data.data, data.shape)? {
        let (name, count, shape) = (split.map_or("all", Split::name), data.len(), data.shape());
        let (pixels, total) = (data.images().iter(), data.images().len() as f64);
        let mean = pixels.clone().map(|&pixel| u64::from(pixel)).sum::<u64>() as f64 / total;
        let lit = terminal::percent(pixels.filter(|&&pixel| pixel > 0).count() as f64 / total);
        let statistics = format!("mean pixel {mean:.2}, {lit} not zero");
        terminal::print(&format!("{name}: {count} images of {shape}; {statistics}"))?;
        let mut counts = vec![0; data.names().len().max(1)];
        data.labels().iter().for_each(|&label| counts[usize::from(label)] += 1);
        let names = data.names();
        let list = names.iter().zip(counts).map(|(name, n)| format!("{name} ({n})")).join(", ");
        let classes = one_line(&format!("  {} classes: {list}", names.len()));
        terminal::print(if data.has_labels() { &classes } else { "  no labels" })?;
    }
    Ok(())
}

fn show(Show { data: flags, samples, out, force }: Show) -> Result<()> {
    let outputs = Outputs::new(force.force, [&flags.data]);
    out.iter().try_for_each(|path| outputs.check_png(path))?;
    let data = datasets::read(&flags.data, samples.split.unwrap_or(Split::Train), flags.shape)?;
    let captioned = |index: usize| {
        let label = data.names().get(usize::from(data.labels()[index]));
        let label = label.map_or(String::new(), |name| format!("label {name}"));
        (data.image(index), [format!("#{index}"), label])
    };
    let default_count = if out.is_some() { 60 } else { 3 };
    let indices = samples.indices(data.len(), default_count)?;
    let images = indices.into_iter().map(captioned).collect_vec();
    if let Some(path) = out {
        let limit = sheet::MAX_IMAGES;
        ensure!(images.len() <= limit, "a sheet holds at most {limit} images");
        return outputs.write(&path, &sheet::png(data.shape(), &images)?);
    }
    images.iter().try_for_each(|(pixels, caption)| {
        let caption = one_line(&caption.join("  "));
        terminal::print(&format!("{caption}\n{}", sheet::as_text(data.shape(), pixels)))
    })
}
