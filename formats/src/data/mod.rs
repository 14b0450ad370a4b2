//! Data sets. [`Source`] reads them all: `file` tells a file's form by its content, `folder` tells
//! a folder's by the names in it, and each form has a module of its own.

pub(crate) mod archive;
pub(crate) mod array;
mod cifar;
mod csv;
mod file;
mod folder;
pub(crate) mod gzip;
pub mod idx;
pub(crate) mod numpy;
mod parquet;
mod pickle;
mod picture_set;
pub(crate) mod pixels;
mod split;
pub mod write;

use std::path::PathBuf;

use anyhow::Result;
use lockstep_common::{Dataset, Shape};

pub use self::{folder::data_files, parquet::GUARDED_THREAD, split::Split};

/// A file or a folder that holds a data set, in any of the known forms.
pub struct Source {
    pub path: PathBuf,
    /// Needed where images are flat rows and not grey squares.
    pub shape: Option<Shape>,
}

impl Source {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), shape: None }
    }

    /// Reads one split, or all the images if they are not split.
    pub fn read(&self, split: Split) -> Result<Dataset> {
        split.read_or_unsplit(&self.path, |split| self.find(split))
    }

    /// Reads one split if it exists. With `None` for `split`, it reads the images in no split.
    pub fn find(&self, split: Option<Split>) -> Result<Option<Dataset>> {
        let read = if self.path.is_dir() { folder::read } else { file::read };
        read(&self.path, split, self.shape)
    }

    /// Like [`Source::find`], for a file's content that is in memory already.
    pub fn decode(&self, stored: &[u8], split: Option<Split>) -> Result<Option<Dataset>> {
        file::decode(&self.path, stored, split, self.shape)
    }
}
