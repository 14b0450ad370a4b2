//! CIFAR-10's binary version, as its tar archive or as the folder that this unpacks to.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use lockstep_common::{Dataset, Shape, limits};

use super::{gzip, split::Split};

pub const ARCHIVE: &str = "cifar-10-binary.tar.gz";
/// How much of a file's start [`is_tar`] needs.
pub const START_BYTES: u64 = 265;

const NAMES_FILE: &str = "batches.meta.txt";
const NAMES_BYTES: u64 = 64 << 10;
const TRAIN_BATCHES: [&str; 5] = [
    "data_batch_1.bin",
    "data_batch_2.bin",
    "data_batch_3.bin",
    "data_batch_4.bin",
    "data_batch_5.bin",
];
const TEST_BATCH: &str = "test_batch.bin";
const CLASSES: usize = 10;
const SHAPE: Shape = Shape { height: 32, width: 32, channels: 3 };
const PLANE_BYTES: usize = SHAPE.height * SHAPE.width;
/// A label, and then the red, the green and the blue plane.
const RECORD_BYTES: usize = 1 + 3 * PLANE_BYTES;
const DAMAGED: &str = "the archive is damaged or cut off";

pub fn is_tar(start: &[u8]) -> bool {
    // The POSIX and the GNU spelling. The zero keeps a word in a table from matching.
    let magic = start.get(257..).unwrap_or_default();
    magic.starts_with(b"ustar\0") || magic.starts_with(b"ustar  \0")
}

pub fn is_batch(path: &Path) -> bool {
    path.ends_with(TEST_BATCH) || TRAIN_BATCHES.iter().any(|name| path.ends_with(name))
}

/// The files of both splits in the unpacked folder.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    Split::ALL.into_iter().flat_map(file_names).unique().map(|name| folder.join(name)).collect()
}

pub fn read_folder(folder: &Path, split: Split) -> Result<Dataset> {
    let mut parts = Parts::default();
    for name in file_names(split) {
        let path = folder.join(name);
        let cannot_read = || format!("cannot read {}", path.display());
        let file = File::open(&path).with_context(cannot_read)?;
        parts.add(name, file.metadata()?.len(), file).with_context(cannot_read)?;
    }
    parts.into_dataset(split).with_context(|| format!("cannot read {}", folder.display()))
}

pub fn read_archive(path: &Path, split: Split) -> Result<Dataset> {
    let read = || decode_archive(BufReader::new(File::open(path)?), split);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The archive may be gzipped. It is read as a stream, and only the split's own files are kept.
pub fn decode_archive(stored: impl BufRead, split: Split) -> Result<Dataset> {
    let limit = limits::FILE_BYTES;
    let mut stream = gzip::stream(stored)?.take(limit + 1);
    let parts = unpack(&mut stream, split);
    // Reaching the limit looks like a cut, so it is reported first.
    ensure!(stream.limit() > 0, "it unpacks past the limit of {limit} bytes");
    parts?.into_dataset(split)
}

fn unpack(mut stream: impl Read, split: Split) -> Result<Parts> {
    let (mut parts, mut has_batches) = (Parts::default(), false);
    for entry in tar::Archive::new(&mut stream).entries()? {
        let entry = entry.context(DAMAGED)?;
        let path = entry.path().context(DAMAGED)?;
        has_batches |= is_batch(&path);
        let name = file_names(split).find(|name| path.ends_with(name));
        if let Some(name) = name.filter(|_| entry.header().entry_type().is_file()) {
            parts.add(name, entry.size(), entry).with_context(|| format!("in {name}"))?;
        }
    }
    // The checksum of a gzip file comes after the last entry.
    io::copy(&mut stream, &mut io::sink()).context(DAMAGED)?;
    ensure!(
        has_batches,
        "it is a tar archive, but not {ARCHIVE}. For CIFAR-10, use that file or `--data cifar-10`; \
         unpack any other archive, and name its folder"
    );
    Ok(parts)
}

fn batch_names(split: Split) -> &'static [&'static str] {
    match split {
        Split::Train => &TRAIN_BATCHES,
        Split::Test => &[TEST_BATCH],
    }
}

fn file_names(split: Split) -> impl Iterator<Item = &'static str> {
    batch_names(split).iter().copied().chain([NAMES_FILE])
}

/// The content of a split's files, by name. An archive may hold them in any order.
#[derive(Default)]
struct Parts(BTreeMap<&'static str, Vec<u8>>);

impl Parts {
    fn add(&mut self, name: &'static str, size: u64, file: impl Read) -> Result<()> {
        ensure!(!self.0.contains_key(name), "two files have this name");
        let limit = if name == NAMES_FILE { NAMES_BYTES } else { limits::FILE_BYTES };
        ensure!(size <= limit, "it is larger than the limit of {limit} bytes");
        let total = size + self.0.values().map(|bytes| bytes.len() as u64).sum::<u64>();
        let limit = limits::DATA_BYTES as u64;
        ensure!(total <= limit, "with it, the batches are past the limit of {limit} bytes");
        let mut bytes = Vec::new();
        file.take(size).read_to_end(&mut bytes).context("it is damaged or cut off")?;
        ensure!(bytes.len() as u64 == size, "it is cut off after {} of {size} bytes", bytes.len());
        self.0.insert(name, bytes);
        Ok(())
    }

    fn into_dataset(mut self, split: Split) -> Result<Dataset> {
        let mut images = Vec::with_capacity(self.0.values().map(Vec::len).sum());
        let mut take = |name: &str| self.0.remove(name).with_context(|| format!("it lacks {name}"));
        let (classes, mut labels) = (class_names(&take(NAMES_FILE)?)?, Vec::new());
        for name in batch_names(split) {
            let batch = take(name)?;
            let (records, rest) = batch.as_chunks::<RECORD_BYTES>();
            ensure!(
                !records.is_empty() && rest.is_empty(),
                "{name} is cut off or no batch of CIFAR-10: it has {} bytes, and an image takes \
                 {RECORD_BYTES}",
                batch.len()
            );
            for (index, [label, planes @ ..]) in records.iter().enumerate() {
                labels.push(classes.get(usize::from(*label)).with_context(|| {
                    format!("image {index} of {name} has the label {label}, not one from 0 to 9")
                })?);
                images.extend_from_slice(interleave(planes).as_flattened());
            }
        }
        Dataset::unlabelled(SHAPE, images)?.with_labels(&labels)
    }
}

/// Puts each pixel's three channels side by side.
fn interleave(planes: &[u8; 3 * PLANE_BYTES]) -> [[u8; 3]; PLANE_BYTES] {
    std::array::from_fn(|pixel| [0, 1, 2].map(|channel| planes[channel * PLANE_BYTES + pixel]))
}

fn class_names(file: &[u8]) -> Result<Vec<String>> {
    let (text, ..) = encoding_rs::UTF_8.decode(file);
    let names = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
    let names: Vec<String> = names.map(String::from).collect();
    ensure!(
        names.len() == CLASSES && names.iter().all_unique(),
        "{NAMES_FILE} must name {CLASSES} different classes, one on each line"
    );
    Ok(names)
}
