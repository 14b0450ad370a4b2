//! What `--data` names: a file or a folder in any of the known forms.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use lockstep_common::{Dataset, Shape, limits};
use lockstep_files as files;

use crate::archive::{Archive, read_npy};
use crate::{csv, folders, idx, parquet};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Split {
    Train,
    Test,
}

pub struct Source {
    pub path: PathBuf,
    /// Needed where images are flat rows and not grey squares.
    pub shape: Option<Shape>,
}

impl Split {
    pub fn name(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Test => "test",
        }
    }

    pub(crate) fn named_in(name: &str) -> Option<Self> {
        words(name).iter().rev().find_map(|word| match word.as_str() {
            "train" | "training" => Some(Self::Train),
            "test" | "testing" | "t10k" => Some(Self::Test),
            _ => None,
        })
    }
}

impl Source {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), shape: None }
    }

    /// That split, or all the images if they are not split.
    pub fn read(&self, split: Split) -> Result<Dataset> {
        let found = match self.part(Some(split))? {
            None => self.part(None)?,
            found => found,
        };
        found.with_context(|| {
            format!(
                "{} has no {} images: expected IDX files, a table or arrays with `{1}` in their \
                 names, or pictures in a folder per class",
                self.path.display(),
                split.name()
            )
        })
    }

    /// That split, or with `None` the images that are in no split.
    pub fn part(&self, split: Option<Split>) -> Result<Option<Dataset>> {
        if self.path.is_dir() {
            return folders::read(self, split);
        }
        let cannot_read = || format!("cannot read {}", self.path.display());
        let mut start = Vec::new();
        let file = File::open(&self.path).with_context(cannot_read)?;
        unpacked(BufReader::new(file))?
            .take(2)
            .read_to_end(&mut start)
            .with_context(cannot_read)?;
        // Only these can hold several splits, so no other file need be read to find none.
        if split.is_some() && !matches!(start[..], [b'P', b'K'] | [0x80, _]) {
            return Ok(None);
        }
        self.decode(&files::read(&self.path, limits::FILE_BYTES)?, split).with_context(cannot_read)
    }

    /// Like [`Source::part`], for a file's content. The content decides the form, not the name.
    pub fn decode(&self, stored: &[u8], split: Option<Split>) -> Result<Option<Dataset>> {
        let unpacked = unpack(stored)?;
        let mut bytes = unpacked.as_deref().unwrap_or(stored);
        let data = match bytes {
            [b'P', b'K', 3 | 5, 4 | 6, ..] | [0x80, 2..=5, ..] => {
                return Archive::open(bytes)?.dataset(split, self.shape);
            }
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => {
                read_npy(bytes, limits::FILE_BYTES)?.into_images(self.shape)
            }
            [b'P', b'A', b'R', b'1', ..] => parquet::read([Ok(bytes.to_vec())].into_iter()),
            [0, 0, ..] => idx::read_images(
                &self.path.to_string_lossy(),
                idx::read_header(&mut bytes)?,
                bytes,
                self.shape,
            ),
            [0x89, b'P', b'N', b'G', ..] | [0xff, 0xd8, ..] => {
                bail!("it is one picture, not a data set")
            }
            _ if bytes.trim_ascii_start().starts_with(b"<") => {
                bail!("it is a web page, not data; download it again")
            }
            _ => csv::read(bytes, self.shape),
        };
        data.map(Some)
    }
}

/// Browsers unpack downloads without renaming them, so a name says nothing about gzip.
pub(crate) fn unpacked<'a>(mut file: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    Ok(match is_gzip(file.fill_buf()?) {
        true => Box::new(MultiGzDecoder::new(file)),
        false => Box::new(file),
    })
}

/// `None` if it is not gzipped. It is measured first, so that one past the limit takes no memory.
pub(crate) fn unpack(stored: &[u8]) -> Result<Option<Vec<u8>>> {
    if !is_gzip(stored) {
        return Ok(None);
    }
    let limit = limits::FILE_BYTES;
    let length =
        std::io::copy(&mut MultiGzDecoder::new(stored).take(limit + 1), &mut std::io::sink());
    let length = length.context("the gzip file is damaged or cut off")?;
    ensure!(length <= limit, "it unpacks past the limit of {limit} bytes");
    let mut bytes = Vec::with_capacity(length as usize);
    MultiGzDecoder::new(stored).read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

fn is_gzip(start: &[u8]) -> bool {
    start.starts_with(&[0x1f, 0x8b])
}

/// In lower case.
pub(crate) fn words(name: &str) -> Vec<String> {
    let words = name.split(|character: char| !character.is_alphanumeric());
    words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}
