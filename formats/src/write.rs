//! Writes a data set in a form that [`crate::Source`] reads back as the same.

use std::io::{Cursor, Write};
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use image::{ExtendedColorType, ImageFormat};
use lockstep_common::{Dataset, Shape};
use lockstep_files::{self as files, Access};
use ndarray::{Array2, ArrayViewD};
use ndarray_npy::{WritableElement, WriteNpyExt};
use rayon::prelude::*;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::Split;

/// Beside IDX files and inside an npz, whose labels are numbers: each class's name, a line each.
pub(crate) const NAMES_FILE: &str = "classes.txt";

/// With `None` for images that are in no split. All must have the same classes.
pub type Parts = [(Option<Split>, Dataset)];

#[derive(Clone, Copy, Default)]
pub struct NpzOptions {
    /// float32 from 0 to 1.
    pub normalize: bool,
    pub flatten: bool,
    pub one_hot: bool,
}

pub(crate) struct Npz(ZipWriter<Cursor<Vec<u8>>>);

/// Into a new folder.
pub fn idx(parts: &Parts, folder: &Path) -> Result<()> {
    into_new_folder(folder, |folder| {
        for (split, data) in parts {
            let prefix =
                split.map_or("all", |split| if split == Split::Test { "t10k" } else { "train" });
            let write =
                |kind: &str, (code, type_name): (u8, &str), sizes: &[usize], body: &[u8]| {
                    let mut bytes = vec![0, 0, code, sizes.len() as u8];
                    bytes.extend(sizes.iter().flat_map(|&size| (size as u32).to_be_bytes()));
                    bytes.extend(body);
                    std::fs::write(
                        folder.join(format!("{prefix}-{kind}-idx{}-{type_name}", sizes.len())),
                        bytes,
                    )
                };
            write("images", (0x08, "ubyte"), &sizes(data), data.images())?;
            let (labels, names) = numbered(data, false)?;
            if data.has_labels() {
                match labels.iter().map(|&label| u8::try_from(label)).collect::<Result<Vec<_>, _>>()
                {
                    Ok(bytes) => write("labels", (0x08, "ubyte"), &[data.len()], &bytes)?,
                    Err(_) => {
                        let bytes: Vec<u8> =
                            labels.iter().flat_map(|label| label.to_be_bytes()).collect();
                        write("labels", (0x0c, "int"), &[data.len()], &bytes)?
                    }
                }
            }
            names.map(|names| std::fs::write(folder.join(NAMES_FILE), names)).transpose()?;
        }
        Ok(())
    })
}

/// A file per split, into a new folder. The label is first, and there is no header.
pub fn csv(parts: &Parts, folder: &Path) -> Result<()> {
    let cells: Vec<String> = (0..=255).map(|byte: u8| byte.to_string()).collect();
    into_new_folder(folder, |folder| {
        for (split, data) in parts {
            let mut writer = csv::Writer::from_path(
                folder.join(split.map_or("all", Split::name)).with_extension("csv"),
            )?;
            let names: Vec<String> = data.names().iter().map(|name| as_text(name)).collect();
            for (index, &label) in data.labels().iter().enumerate() {
                let pixels = data.image(index).iter().map(|&byte| &cells[usize::from(byte)]);
                writer.write_record(names.get(usize::from(label)).into_iter().chain(pixels))?;
            }
            writer.flush()?;
        }
        Ok(())
    })
}

/// With Keras' names: `x_train`, `y_train`, `x_test` and `y_test`.
pub fn npz(parts: &Parts, options: NpzOptions) -> Result<Vec<u8>> {
    let (mut npz, mut class_names) = (Npz::default(), None);
    for (split, data) in parts {
        let [x, y] = ["x", "y"]
            .map(|kind| split.map_or(kind.to_owned(), |split| format!("{kind}_{}", split.name())));
        let sizes =
            if options.flatten { vec![data.len(), data.shape().pixels()] } else { sizes(data) };
        let images = ArrayViewD::from_shape(sizes, data.images())?;
        match options.normalize {
            true => npz.add(&x, images.mapv(|byte| f32::from(byte) / 255.0).view())?,
            false => npz.add(&x, images)?,
        }
        let (labels, names) = numbered(data, options.one_hot)?;
        let is_set = |(row, class): (usize, usize)| f32::from(labels[row] as usize == class);
        match (data.has_labels(), options.one_hot) {
            (false, _) => {}
            (_, true) => npz.add(
                &y,
                Array2::from_shape_fn((data.len(), data.names().len().max(2)), is_set)
                    .into_dyn()
                    .view(),
            )?,
            (_, false) => npz.add(&y, ArrayViewD::from_shape(vec![data.len()], &labels)?)?,
        }
        class_names = class_names.or(names);
    }
    if let Some(names) = class_names {
        npz.0.start_file(NAMES_FILE, SimpleFileOptions::default())?;
        npz.0.write_all(names.as_bytes())?;
    }
    npz.finish()
}

/// `SPLIT/CLASS/INDEX.png`, in a new folder.
pub fn png(parts: &Parts, folder: &Path) -> Result<()> {
    into_new_folder(folder, |folder| {
        for (split, data) in parts {
            let top = folder.join(split.map_or("", Split::name));
            for name in data.names() {
                let is_plain = Path::new(name).components().eq([Component::Normal(name.as_ref())]);
                ensure!(
                    is_plain && !name.starts_with('.'),
                    "the class {name:?} cannot be a folder's name"
                );
                std::fs::create_dir_all(top.join(name))?;
            }
            std::fs::create_dir_all(&top)?;
            let Shape { height, width, channels } = data.shape();
            let colour =
                if channels == 1 { ExtendedColorType::L8 } else { ExtendedColorType::Rgb8 };
            (0..data.len()).into_par_iter().try_for_each(|index| {
                let class =
                    data.names().get(usize::from(data.labels()[index])).map_or("", String::as_str);
                let path = top.join(class).join(format!("{index:05}.png"));
                image::save_buffer_with_format(
                    path,
                    data.image(index),
                    width as u32,
                    height as u32,
                    colour,
                    ImageFormat::Png,
                )
            })?;
        }
        Ok(())
    })
}

/// Kaggle's form: `ImageId,Label`, with the images counted from 1.
pub fn submission<'a>(labels: impl Iterator<Item = &'a str>) -> Result<Vec<u8>> {
    let rows = (1u64..).zip(labels).map(|(id, label)| [id.to_string(), label.to_owned()]);
    table(&["ImageId", "Label"], rows)
}

/// A class's name in JSON: a number, if it is one.
pub fn label(name: &str) -> serde_json::Value {
    let number = name.parse::<i64>().ok().filter(|number| number.to_string() == name);
    number.map_or_else(|| name.into(), Into::into)
}

/// CSV in which no cell is a formula.
pub fn table(
    header: &[&str],
    rows: impl Iterator<Item = impl IntoIterator<Item = String>>,
) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header.iter().map(|name| as_text(name)))?;
    for row in rows {
        writer.write_record(row.into_iter().map(|cell| as_text(&cell)))?;
    }
    Ok(writer.into_inner()?)
}

impl Default for Npz {
    fn default() -> Self {
        Self(ZipWriter::new(Cursor::default()))
    }
}

impl Npz {
    pub fn add(&mut self, name: &str, array: ArrayViewD<impl WritableElement>) -> Result<()> {
        let options = SimpleFileOptions::default().large_file(true).compression_level(Some(2));
        self.0.start_file(format!("{name}.npy"), options)?;
        Ok(array.write_npy(&mut self.0)?)
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(self.0.finish()?.into_inner())
    }
}

/// Keeps a spreadsheet from taking a class's name for a formula.
fn as_text(name: &str) -> String {
    let is_formula =
        name.starts_with(['=', '+', '-', '@', '\t', '\r']) && name.parse::<i64>().is_err();
    format!("{}{name}", if is_formula { "'" } else { "" })
}

fn sizes(data: &Dataset) -> Vec<usize> {
    let Shape { height, width, channels } = data.shape();
    [data.len(), height, width].into_iter().chain((channels > 1).then_some(channels)).collect()
}

/// The labels as the numbers that name their classes. If those are no numbers, or if `as_indices`,
/// it is their indices, with the content of [`NAMES_FILE`] unless that would say nothing.
fn numbered(data: &Dataset, as_indices: bool) -> Result<(Vec<i32>, Option<String>)> {
    let number =
        |name: &String| name.parse::<i32>().ok().filter(|number| number.to_string() == *name);
    let numbers: Option<Vec<i32>> = data.names().iter().map(number).collect();
    let indices: Vec<i32> = (0..data.names().len() as i32).collect();
    let (numbers, names) = match numbers.filter(|numbers| !as_indices || *numbers == indices) {
        Some(numbers) => (numbers, None),
        None => (indices, Some(data.names().join("\n") + "\n")),
    };
    ensure!(
        data.names().iter().all(|name| !name.contains(['\n', '\r'])),
        "a class's name has a line break"
    );
    Ok((
        data.labels()
            .iter()
            .filter_map(|&label| numbers.get(usize::from(label)))
            .copied()
            .collect(),
        names,
    ))
}

/// A data set is written only to a folder that is new or empty.
pub fn check_new_folder(folder: &Path) -> Result<()> {
    let is_free =
        !folder.exists() || folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_free, "{} exists already; name a new folder", folder.display());
    Ok(())
}

/// The folder appears whole or not at all.
fn into_new_folder(folder: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    check_new_folder(folder)?;
    let fill = || {
        let folder = std::path::absolute(folder)?;
        let parent = folder.parent().context("it is the root")?;
        files::create_folder(parent, Access::Usual)?;
        let unfinished = tempfile::Builder::new().prefix(".unfinished-").tempdir_in(parent)?;
        write(unfinished.path())?;
        anyhow::Ok(std::fs::rename(unfinished.path(), folder)?)
    };
    fill().with_context(|| format!("cannot write {}", folder.display()))
}
