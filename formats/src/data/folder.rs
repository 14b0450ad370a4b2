//! A data set in a folder. The names of its files decide the form and the splits.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use lockstep_common::{Dataset, Shape, limits};
use lockstep_files as files;

use super::split::{Split, words};
use super::{array::CLASSES_FILE, cifar, file, idx, parquet, picture_set};
use crate::{listing::visible_files, pictures::picture};

/// How deep to look. Archives unpack into a folder of their own, and torchvision uses `MNIST/raw`.
const DEPTH: usize = 3;

/// The form in which a folder holds its data set.
enum Form {
    Idx(Vec<PathBuf>),
    Tables(Vec<PathBuf>),
    CifarArchive(PathBuf),
    CifarFolder(PathBuf),
    Pictures,
}

/// Reads one split. With `None` for `split`, it reads the images that are in no split.
pub fn read(folder: &Path, split: Option<Split>, shape: Option<Shape>) -> Result<Option<Dataset>> {
    match detect_form(folder)? {
        Form::Idx(files) => read_idx(&files, split, shape),
        Form::Tables(mut files) => {
            files.retain(|file| Split::of_file(folder, file) == split);
            let split = split.filter(|_| !files.is_empty());
            split.map(|split| read_tables(&files, split, shape)).transpose()
        }
        Form::CifarArchive(path) => split.map(|it| cifar::read_archive(&path, it)).transpose(),
        Form::CifarFolder(path) => split.map(|it| cifar::read_folder(&path, it)).transpose(),
        Form::Pictures => picture_set::read_folder(folder, split),
    }
}

/// The files that a data set in this folder is read from.
pub fn data_files(folder: &Path) -> Result<Vec<PathBuf>> {
    match detect_form(folder)? {
        Form::Idx(files) => Ok([vec![files[0].with_file_name(CLASSES_FILE)], files].concat()),
        Form::Tables(files) => Ok(files),
        Form::CifarArchive(path) => Ok(vec![path]),
        Form::CifarFolder(path) => Ok(cifar::files(&path)),
        Form::Pictures => picture::in_folder(folder),
    }
}

/// The files nearest to the top decide, so a folder may hold other data sets further down.
fn detect_form(folder: &Path) -> Result<Form> {
    for depth in 1..=DEPTH {
        let files = visible_files(folder, depth)?;
        let (idx_files, mut tables): (Vec<_>, Vec<_>) =
            files.iter().cloned().partition(|file| idx::stem(file).is_some());
        // A table that names no split, such as a sample submission, is no part of the data set.
        tables.retain(|file| is_table(file) && Split::of_file(folder, file).is_some());
        if !idx_files.is_empty() {
            return Ok(Form::Idx(idx_files));
        } else if !tables.is_empty() {
            return Ok(Form::Tables(tables));
        } else if let Some(form) = detect_cifar(&files)? {
            return Ok(form);
        }
    }
    Ok(Form::Pictures)
}

/// Batches win over the archive, since they need no unpacking.
fn detect_cifar(files: &[PathBuf]) -> Result<Option<Form>> {
    let mut folders = files.iter().filter(|it| cifar::is_batch(it)).filter_map(|it| it.parent());
    let Some(first) = folders.next() else {
        let archive = files.iter().find(|file| file.ends_with(cifar::ARCHIVE));
        return Ok(archive.cloned().map(Form::CifarArchive));
    };
    match folders.find(|&other| other != first) {
        None => Ok(Some(Form::CifarFolder(first.to_owned()))),
        Some(other) => Err(two_sets_error(first, other)),
    }
}

fn is_table(file: &Path) -> bool {
    let words = words(&file.file_name().unwrap_or_default().to_string_lossy());
    let extension = words.iter().map(String::as_str).rfind(|&word| word != "gz");
    matches!(extension, Some("csv" | "tsv" | "parquet" | "npz" | "pkl"))
}

fn read_idx(
    files: &[PathBuf],
    split: Option<Split>,
    shape: Option<Shape>,
) -> Result<Option<Dataset>> {
    let find = |kind: &str| {
        let is_wanted = |stem: String| stem.ends_with(kind) && Split::named_in(&stem) == split;
        let mut found = files.iter().filter(|file| idx::stem(file).is_some_and(is_wanted));
        let Some(first) = found.next() else { return Ok(None) };
        // A file and its gzipped copy count as one.
        let identity = |file: &Path| (file.parent().map(Path::to_owned), idx::stem(file));
        match found.find(|other| identity(other) != identity(first)) {
            None => Ok(Some(first)),
            Some(other) => Err(two_sets_error(first, other)),
        }
    };
    let (images, labels) = match (find("images")?, find("labels")?) {
        (Some(images), Some(labels)) => (images, labels),
        (None, None) => return Ok(None),
        (Some(file), None) | (None, Some(file)) => {
            let file = file.display();
            bail!("{file} lacks its partner: a split has a file of images and one of labels")
        }
    };
    let class_names = files::read_if_exists(&images.with_file_name(CLASSES_FILE), 1 << 20)?;
    let [images, labels] = [images, labels].map(|path| {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        anyhow::Ok((path.display(), BufReader::new(file)))
    });
    idx::read(images?, labels?, shape, class_names.as_deref()).map(Some)
}

/// A split is one table, or several Parquet files in one folder.
fn read_tables(files: &[PathBuf], split: Split, shape: Option<Shape>) -> Result<Dataset> {
    let is_part = |file: &PathBuf| {
        file.extension() == Some("parquet".as_ref()) && file.parent() == files[0].parent()
    };
    match files {
        [path] => split.read_or_unsplit(path, |split| file::read(path, split, shape)),
        [first, second, ..] if !files.iter().all(is_part) => Err(two_sets_error(first, second)),
        _ => parquet::read(files.iter().map(|part| files::read(part, limits::FILE_BYTES)))
            .with_context(|| format!("cannot read {} and its other parts", files[0].display())),
    }
}

fn two_sets_error(first: &Path, second: &Path) -> anyhow::Error {
    let (first, second) = (first.display(), second.display());
    anyhow!("{first} and {second} are of different data sets; name a folder that holds only one")
}
