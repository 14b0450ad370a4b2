//! Writes data sets, in forms that [`crate::Source`] reads back as the same, and tables of results.

use std::path::{Component, Path};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use image::ExtendedColorType;
use lockstep_common::{Dataset, Shape};
use lockstep_files::{self as files, Access};
use ndarray::{Array2, ArrayViewD};
use rayon::prelude::*;

use super::{array::CLASSES_FILE, numpy::NpzWriter, split::Split};

// IDX's code for a type of element, and the word for it in a file's name.
const IDX_BYTE: (u8, &str) = (0x08, "ubyte");
const IDX_INT: (u8, &str) = (0x0c, "int");

/// The splits of a data set, with `None` for images in no split. All have the same classes.
pub type Splits = [(Option<Split>, Dataset)];

#[derive(Clone, Copy, Default)]
pub struct NpzOptions {
    /// float32 from 0 to 1.
    pub normalize: bool,
    pub flatten: bool,
    pub one_hot: bool,
}

/// A file of images and one of labels for each split, in a new folder.
pub fn idx(splits: &Splits, folder: &Path) -> Result<()> {
    into_new_folder(splits, folder, |folder, split, data| {
        let prefix = split.map_or("all", Split::name).replace("test", "t10k");
        let write = |kind: &str, (code, element): (u8, &str), sizes: &[usize], body: &[u8]| {
            let mut bytes = vec![0, 0, code, sizes.len() as u8];
            bytes.extend(sizes.iter().flat_map(|&size| (size as u32).to_be_bytes()));
            bytes.extend(body);
            let name = format!("{prefix}-{kind}-idx{}-{element}", sizes.len());
            std::fs::write(folder.join(name), bytes)
        };
        write("images", IDX_BYTE, &sizes(data), data.images())?;
        let (labels, names) = labels_as_numbers(data, false)?;
        let (element, body): (_, Vec<u8>) = match labels.iter().all(|n| (0..256).contains(n)) {
            true => (IDX_BYTE, labels.iter().map(|&label| label as u8).collect()),
            false => (IDX_INT, labels.iter().flat_map(|label| label.to_be_bytes()).collect()),
        };
        if data.has_labels() {
            write("labels", element, &[data.len()], &body)?;
        }
        Ok(names.map_or(Ok(()), |names| std::fs::write(folder.join(CLASSES_FILE), names))?)
    })
}

/// A file per split, into a new folder. The label is first, and there is no header.
pub fn csv(splits: &Splits, folder: &Path) -> Result<()> {
    let cells: Vec<String> = (0..=255).map(|byte: u8| byte.to_string()).collect();
    into_new_folder(splits, folder, |folder, split, data| {
        let name = split.map_or("all", Split::name);
        let mut writer = csv::Writer::from_path(folder.join(name).with_extension("csv"))?;
        let names: Vec<String> = data.names().iter().map(|name| escape_formula(name)).collect();
        for (index, &label) in data.labels().iter().enumerate() {
            let pixels = data.image(index).iter().map(|&byte| &cells[usize::from(byte)]);
            writer.write_record(names.get(usize::from(label)).into_iter().chain(pixels))?;
        }
        Ok(writer.flush()?)
    })
}

/// With Keras' names: `x_train`, `y_train`, `x_test` and `y_test`.
pub fn npz(splits: &Splits, options: NpzOptions) -> Result<Vec<u8>> {
    let (mut npz, mut class_names) = (NpzWriter::new(), None);
    for (split, data) in splits {
        let suffix = split.map_or(String::new(), |split| format!("_{}", split.name()));
        let (x, y, count) = (format!("x{suffix}"), format!("y{suffix}"), data.len());
        let sizes = if options.flatten { vec![count, data.shape().pixels()] } else { sizes(data) };
        let images = ArrayViewD::from_shape(sizes, data.images())?;
        match options.normalize {
            true => npz.add(&x, images.mapv(|byte| f32::from(byte) / 255.0).view())?,
            false => npz.add(&x, images)?,
        }
        let (labels, names) = labels_as_numbers(data, options.one_hot)?;
        if data.has_labels() && options.one_hot {
            let one_hot = |(row, class): (usize, usize)| f32::from(labels[row] as usize == class);
            let rows = Array2::from_shape_fn((count, data.names().len().max(2)), one_hot);
            npz.add(&y, rows.view().into_dyn())?;
        } else if data.has_labels() {
            npz.add(&y, ArrayViewD::from_shape(vec![count], &labels)?)?;
        }
        class_names = class_names.or(names);
    }
    class_names.map(|names| npz.add_text(CLASSES_FILE, &names)).transpose()?;
    npz.finish()
}

/// `SPLIT/CLASS/INDEX.png`, in a new folder.
pub fn png(splits: &Splits, folder: &Path) -> Result<()> {
    into_new_folder(splits, folder, |folder, split, data| {
        let top = folder.join(split.map_or("", Split::name));
        for name in data.names() {
            let is_plain = Path::new(name).components().eq([Component::Normal(name.as_ref())]);
            let is_usable = is_plain && !name.starts_with('.');
            ensure!(is_usable, "the class {name:?} cannot be a folder's name");
            std::fs::create_dir_all(top.join(name))?;
        }
        std::fs::create_dir_all(&top)?;
        let Shape { height, width, channels } = data.shape();
        let colour = if channels == 1 { ExtendedColorType::L8 } else { ExtendedColorType::Rgb8 };
        (0..data.len()).into_par_iter().try_for_each(|index| {
            let class = data.names().get(usize::from(data.labels()[index]));
            let path = top.join(class.map_or("", String::as_str)).join(format!("{index:05}.png"));
            Ok(image::save_buffer(path, data.image(index), width as u32, height as u32, colour)?)
        })
    })
}

/// Kaggle's form: `ImageId,Label`, with the images counted from 1.
pub fn submission<'a>(labels: impl Iterator<Item = &'a str>) -> Result<Vec<u8>> {
    let rows = (1u64..).zip(labels).map(|(id, label)| [id.to_string(), label.to_owned()]);
    table(&["ImageId", "Label"], rows)
}

/// A class's name in JSON: a number, if it is one.
pub fn label(name: &str) -> serde_json::Value {
    as_number::<i64>(name).map_or_else(|| name.into(), Into::into)
}

/// CSV in which no cell is a formula.
pub fn table(
    header: &[&str],
    rows: impl Iterator<Item = impl IntoIterator<Item = String>>,
) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header.iter().map(|name| escape_formula(name)))?;
    for row in rows {
        writer.write_record(row.into_iter().map(|cell| escape_formula(&cell)))?;
    }
    Ok(writer.into_inner()?)
}

/// Keeps a spreadsheet from taking a class's name for a formula.
fn escape_formula(name: &str) -> String {
    let has_operator = name.starts_with(['=', '+', '-', '@', '\t', '\r']);
    let is_formula = has_operator && name.parse::<i64>().is_err();
    format!("{}{name}", if is_formula { "'" } else { "" })
}

fn sizes(data: &Dataset) -> Vec<usize> {
    let Shape { height, width, channels } = data.shape();
    [data.len(), height, width].into_iter().chain((channels > 1).then_some(channels)).collect()
}

/// Returns a number for each label, and the content of a [`CLASSES_FILE`] if one is needed to get
/// the names back. Names that are all numbers stand for themselves, unless `as_indices` is set.
fn labels_as_numbers(data: &Dataset, as_indices: bool) -> Result<(Vec<i32>, Option<String>)> {
    let names = data.names();
    let has_break = names.iter().any(|name| name.contains(['\n', '\r']));
    ensure!(!has_break, "a class's name has a line break");
    let numbers: Option<Vec<i32>> = names.iter().map(|name| as_number(name)).collect();
    let indices: Vec<i32> = (0..names.len() as i32).collect();
    let (numbers, file) = match numbers.filter(|numbers| !as_indices || *numbers == indices) {
        Some(numbers) => (numbers, None),
        None => (indices, Some(names.join("\n") + "\n")),
    };
    let labels = data.labels().iter().filter_map(|&label| numbers.get(usize::from(label)));
    Ok((labels.copied().collect(), file))
}

/// `None` unless the number would be written as exactly this name, which `007` would not.
fn as_number<T: FromStr + ToString>(name: &str) -> Option<T> {
    name.parse().ok().filter(|number: &T| number.to_string() == name)
}

/// A data set is written only to a folder that is new or empty.
pub fn check_new_folder(folder: &Path) -> Result<()> {
    let is_empty = folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_empty || !folder.exists(), "{} exists already; name a new folder", folder.display());
    Ok(())
}

/// Calls `write` with a folder and each split. The folder appears whole or not at all.
fn into_new_folder(
    splits: &Splits,
    folder: &Path,
    write: impl Fn(&Path, Option<Split>, &Dataset) -> Result<()>,
) -> Result<()> {
    check_new_folder(folder)?;
    let fill = || {
        let folder = std::path::absolute(folder)?;
        let parent = folder.parent().context("it is the root")?;
        files::create_folder(parent, Access::Usual)?;
        let unfinished = tempfile::Builder::new().prefix(".unfinished-").tempdir_in(parent)?;
        splits.iter().try_for_each(|(split, data)| write(unfinished.path(), *split, data))?;
        anyhow::Ok(std::fs::rename(unfinished.path(), folder)?)
    };
    fill().with_context(|| format!("cannot write {}", folder.display()))
}
