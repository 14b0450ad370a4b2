//! Finds a split's files in a folder, by their names.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Dataset, limits, natural_order};
use lockstep_files as files;
use unicode_normalization::UnicodeNormalization;
use walkdir::WalkDir;

use crate::source::{Source, Split, words};
use crate::write::NAMES_FILE;
use crate::{idx, parquet, picture};

/// Archives unpack into folders named like their file, and torchvision uses `MNIST/raw`.
const DEPTH: usize = 3;

/// The form in which a folder holds its data set.
enum Form {
    Idx(Vec<PathBuf>),
    Tables(Vec<PathBuf>),
    Pictures,
}

/// With `None`, what is not in any split.
pub(crate) fn read(source: &Source, split: Option<Split>) -> Result<Option<Dataset>> {
    match form(&source.path)? {
        Form::Idx(files) => read_idx(source, &Vec::from_iter(&files), split),
        Form::Tables(files) => read_tables(source, &Vec::from_iter(&files), split),
        Form::Pictures => read_pictures(&source.path, split),
    }
}

/// The files that a data set in this folder is read from.
pub fn data_files(folder: &Path) -> Result<Vec<PathBuf>> {
    match form(folder)? {
        Form::Idx(files) => {
            Ok([files[0].with_file_name(NAMES_FILE)].into_iter().chain(files).collect())
        }
        Form::Tables(files) => Ok(files),
        Form::Pictures => picture::in_folder(folder),
    }
}

/// The nearest files count, so that a data set may have others below it.
fn form(folder: &Path) -> Result<Form> {
    for depth in 1..=DEPTH {
        let files = visible_files(folder, depth)?.into_iter();
        let (idx_files, mut tables): (Vec<_>, Vec<_>) =
            files.partition(|file| idx::stem(file).is_some());
        // Beside the splits lie other tables, such as a sample submission.
        tables.retain(|file| is_table(file) && split_of(folder, file).is_some());
        if !idx_files.is_empty() {
            return Ok(Form::Idx(idx_files));
        } else if !tables.is_empty() {
            return Ok(Form::Tables(tables));
        }
    }
    Ok(Form::Pictures)
}

/// Sorted. Hidden files and folders are left out, and so is what macOS adds to a zip file.
pub(crate) fn visible_files(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let is_visible = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.depth() == 0 || !(name.starts_with('.') || name == "__MACOSX")
    };
    let mut files = Vec::new();
    for entry in WalkDir::new(folder)
        .max_depth(depth)
        .follow_links(true)
        .into_iter()
        .filter_entry(is_visible)
    {
        let entry = entry?;
        if entry.file_type().is_file() {
            files.push(entry.into_path());
        }
    }
    files.sort_by_cached_key(|file| (natural_order(&file.to_string_lossy()), file.clone()));
    Ok(files)
}

fn is_table(file: &Path) -> bool {
    let words = words(&file.file_name().unwrap_or_default().to_string_lossy());
    let extension = words.iter().rfind(|word| *word != "gz");
    extension.is_some_and(|extension| {
        ["csv", "tsv", "parquet", "npz", "pkl"].contains(&extension.as_str())
    })
}

/// By the file's name, or else by the nearest folder above it that names one.
fn split_of(folder: &Path, file: &Path) -> Option<Split> {
    let parts = file.strip_prefix(folder).ok()?.iter();
    parts.rev().find_map(|part| Split::named_in(&part.to_string_lossy()))
}

fn read_idx(source: &Source, files: &[&PathBuf], split: Option<Split>) -> Result<Option<Dataset>> {
    let find = |kind: &str| {
        let is_wanted = |stem: String| stem.ends_with(kind) && Split::named_in(&stem) == split;
        let mut found = files.iter().filter(|file| idx::stem(file).is_some_and(is_wanted));
        let Some(first) = found.next() else { return Ok(None) };
        // A file beside its own gzip is one file.
        match found
            .find(|other| (other.parent(), idx::stem(other)) != (first.parent(), idx::stem(first)))
        {
            None => Ok(Some(first.as_path())),
            Some(other) => two_sets(first, other),
        }
    };
    let open = |path: &Path| {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        anyhow::Ok((path.display().to_string(), BufReader::new(file)))
    };
    match (find("images")?, find("labels")?) {
        (None, None) => Ok(None),
        (Some(file), None) | (None, Some(file)) => {
            bail!(
                "{} lacks its partner: a split has a file of images and one of labels",
                file.display()
            )
        }
        (Some(images), Some(labels)) => {
            let names = images.with_file_name(NAMES_FILE);
            let names = names.exists().then(|| files::read(&names, 1 << 20)).transpose()?;
            let ((image_name, images), (label_name, labels)) = (open(images)?, open(labels)?);
            idx::read_with(
                (&image_name, images),
                (&label_name, labels),
                source.shape,
                names.as_deref(),
            )
            .map(Some)
        }
    }
}

fn read_tables(
    source: &Source,
    files: &[&PathBuf],
    split: Option<Split>,
) -> Result<Option<Dataset>> {
    let is_wanted = |file: &&&PathBuf| split_of(&source.path, file) == split;
    let is_part =
        |file: &&PathBuf| file.extension().is_some_and(|extension| extension == "parquet");
    match &files.iter().filter(is_wanted).copied().collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [file] => Source { path: file.to_path_buf(), shape: source.shape }
            .read(split.unwrap_or(Split::Train))
            .map(Some),
        parts if parts.iter().all(|part| is_part(part) && part.parent() == parts[0].parent()) => {
            let read =
                parquet::read(parts.iter().map(|part| files::read(part, limits::FILE_BYTES)));
            read.map(Some)
                .with_context(|| format!("cannot read {} and its other parts", parts[0].display()))
        }
        [first, second, ..] => two_sets(first, second),
    }
}

/// A picture's class is its folder's name. They are taken in the order of their own names, so a
/// set whose files are numbered keeps its order.
fn read_pictures(folder: &Path, split: Option<Split>) -> Result<Option<Dataset>> {
    let mut files = picture::in_folder(folder)?;
    let split_folder = |file: &PathBuf| {
        let mut folders = file.parent()?.ancestors().take_while(|above| *above != folder);
        let is_split = |above: &&Path| {
            let name = above.file_name().unwrap_or_default().to_string_lossy();
            words(&name).len() == 1 && Split::named_in(&name).is_some()
        };
        // The outermost, because a class may be named `train`.
        folders.by_ref().filter(is_split).last().map(Path::to_owned)
    };
    let has_splits = files
        .iter()
        .any(|file| split_folder(file).is_some_and(|found| file.parent() != Some(&found)));
    let split_in = |file: &PathBuf| split_of(folder, &split_folder(file).filter(|_| has_splits)?);
    files.retain(|file| split_in(file) == split && (split.is_some() || !has_splits));
    let Some(first) = files.first() else { return Ok(None) };
    let top = split_folder(first).filter(|_| has_splits).unwrap_or(folder.to_owned());
    let is_labelled = first.parent() != Some(&top);
    let level = |file: &PathBuf| file.parent().and_then(Path::parent).map(Path::to_owned);
    if let Some(other) = files.iter().find(|other| level(other) != level(first)) {
        bail!(
            "{} and {} do not lie in class folders side by side",
            first.display(),
            other.display()
        );
    }
    ensure!(files.len() <= limits::SAMPLES, "it is past the limit of {} pictures", limits::SAMPLES);

    let name = |path: Option<&Path>| {
        path.and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned()
    };
    files.sort_by_cached_key(|file| natural_order(&name(Some(file))));
    let images = picture::gather(
        files.len(),
        |index| files[index].display().to_string(),
        |index| picture::read(&files[index]),
    )?;
    // macOS stores accents apart from their letters.
    let labels: Vec<String> =
        files.iter().map(|file| name(file.parent()).nfkc().collect()).collect();
    Ok(Some(if is_labelled { images.with_labels(&labels)? } else { images }))
}

fn two_sets<T>(first: &Path, second: &Path) -> Result<T> {
    bail!(
        "{} and {} are of different data sets; name a folder that holds only one",
        first.display(),
        second.display()
    )
}
