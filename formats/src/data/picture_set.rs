//! A data set of picture files, such as a folder with a folder of pictures for each class.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use image::{DynamicImage, Rgb, RgbImage};
use lockstep_common::{Dataset, Shape, limits, natural_order};
use rayon::prelude::*;
use unicode_normalization::UnicodeNormalization;

use super::pixels;
use super::split::{Split, words};
use crate::pictures::decode::{decode, read_header};
use crate::pictures::picture;

/// The largest file of one sample.
const FILE_BYTES: u64 = 64 << 20;

/// A picture's class is its folder's name. The pictures are taken in the order of their own names,
/// so a set whose files are numbered keeps its order.
pub fn read_folder(folder: &Path, split: Option<Split>) -> Result<Option<Dataset>> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    // A file's split is the outermost folder with a split's name, as a class may be `train` too.
    let split_folder = |file: &PathBuf| {
        let folders = file.parent()?.ancestors().take_while(|above| *above != folder);
        let is_split = |name: String| words(&name).len() == 1 && Split::named_in(&name).is_some();
        folders.filter(|above| is_split(name(above))).last().map(Path::to_owned)
    };
    let mut files = picture::in_folder(folder)?;
    let is_in_class_of_split =
        |file: &PathBuf| split_folder(file).is_some_and(|found| file.parent() != Some(&found));
    let has_splits = files.iter().any(is_in_class_of_split);
    if has_splits != split.is_some() {
        return Ok(None);
    } else if has_splits {
        let split_of = |file: &PathBuf| Split::of_file(folder, &split_folder(file)?);
        files.retain(|file| split_of(file) == split);
    }
    let Some(first) = files.first() else { return Ok(None) };
    let top = split_folder(first).filter(|_| has_splits).unwrap_or(folder.to_owned());
    let is_labelled = first.parent() != Some(&top);
    let grandparent = first.ancestors().nth(2);
    if let Some(other) = files.iter().find(|other| other.ancestors().nth(2) != grandparent) {
        let (first, other) = (first.display(), other.display());
        bail!("{first} and {other} do not lie in class folders side by side");
    }
    ensure!(files.len() <= limits::SAMPLES, "it is past the limit of {} pictures", limits::SAMPLES);

    files.sort_by_cached_key(|file| natural_order(&name(file)));
    let read = |index: usize| lockstep_files::read(&files[index], FILE_BYTES);
    let images = decode_all(files.len(), |index| files[index].display().to_string(), read)?;
    // Normalized, because macOS stores accents apart from their letters.
    let class = |file: &PathBuf| file.parent().map(name).unwrap_or_default().nfkc().collect();
    let labels: Vec<String> = files.iter().map(class).collect();
    Ok(Some(if is_labelled { images.with_labels(&labels)? } else { images }))
}

/// Pictures of one size as a data set. It is grey unless one of them has colour in it.
pub fn decode_all(
    count: usize,
    name: impl Fn(usize) -> String + Sync,
    file: impl Fn(usize) -> Result<Vec<u8>> + Sync,
) -> Result<Dataset> {
    ensure!(count > 0, "it has no pictures");
    let open = |index| {
        read_header(&file(index)?, limits::IMAGE_PIXELS as u64)
            .and_then(decode)
            .with_context(|| format!("cannot read {}", name(index)))
    };
    let size = |image: &DynamicImage| Shape::grey(image.height() as usize, image.width() as usize);
    let shape = size(&open(0)?);
    shape.check(count)?;
    let load = |index| {
        let picture = open(index)?;
        let found = size(&picture);
        if found != shape {
            let (name, first) = (name(index), name(0));
            bail!("{name} is {found}, but {first} is {shape}; they must be of one size");
        }
        let is_grey = |rgb: &RgbImage| {
            rgb.pixels().all(|Rgb([red, green, blue])| red == green && green == blue)
        };
        Ok(match picture.as_rgb8().is_none_or(is_grey) {
            true => picture.into_luma8().into_raw(),
            false => Shape { channels: 3, ..shape }.check(count).map(|()| picture.into_bytes())?,
        })
    };
    let pictures = (0..count).into_par_iter().map(load).collect::<Result<Vec<Vec<u8>>>>()?;
    let length = pictures.iter().map(Vec::len).max().unwrap_or_default();
    let mut bytes = Vec::with_capacity(count * length);
    for picture in pictures {
        match picture.len() == length {
            true => bytes.extend(picture),
            false => bytes.extend(picture.into_iter().flat_map(|grey| [grey; 3])),
        }
    }
    pixels::images(Shape { channels: length / shape.pixels(), ..shape }, bytes)
}
