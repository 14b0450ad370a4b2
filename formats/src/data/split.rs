//! The training set and the test set, and how the names of files and arrays tell them apart.

use std::path::Path;

use anyhow::{Context, Result};
use lockstep_common::Dataset;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Split {
    Train,
    Test,
}

impl Split {
    pub const ALL: [Self; 2] = [Self::Train, Self::Test];

    pub fn name(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Test => "test",
        }
    }

    pub(super) fn named_in(name: &str) -> Option<Self> {
        words(name).iter().rev().find_map(|word| match word.as_str() {
            "train" | "training" => Some(Self::Train),
            "test" | "testing" | "t10k" => Some(Self::Test),
            _ => None,
        })
    }

    /// The split that a file's name has, or else the nearest folder above it, inside `folder`.
    pub(super) fn of_file(folder: &Path, file: &Path) -> Option<Self> {
        let parts = file.strip_prefix(folder).ok()?.iter();
        parts.rev().find_map(|part| Self::named_in(&part.to_string_lossy()))
    }

    /// Asks `read` for this split, and if there is none, for the images that are in no split.
    pub(super) fn read_or_unsplit(
        self,
        path: &Path,
        read: impl Fn(Option<Self>) -> Result<Option<Dataset>>,
    ) -> Result<Dataset> {
        if let Some(data) = read(Some(self))? {
            return Ok(data);
        }
        let (path, name) = (path.display(), self.name());
        read(None)?.context(format!(
            "{path} has no {name} images: expected IDX files, a table or arrays with `{name}` in \
             their names, or pictures in a folder per class"
        ))
    }
}

/// The words of a name, in lower case.
pub(super) fn words(name: &str) -> Vec<String> {
    let words = name.split(|character: char| !character.is_alphanumeric());
    words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}
