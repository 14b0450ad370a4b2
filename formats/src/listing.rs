//! Lists the files below a folder.

use std::path::{Path, PathBuf};

use anyhow::Result;
use lockstep_common::natural_order;
use walkdir::{DirEntry, WalkDir};

/// In natural order. It leaves out hidden files and folders, and what macOS adds to a zip file.
pub fn visible_files(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let is_visible = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.depth() == 0 || !(name.starts_with('.') || name == "__MACOSX")
    };
    let walk = WalkDir::new(folder).max_depth(depth).follow_links(true);
    let entries: Vec<_> = walk.into_iter().filter_entry(is_visible).collect::<Result<_, _>>()?;
    let files = entries.into_iter().filter(|entry| entry.file_type().is_file());
    let mut files: Vec<_> = files.map(DirEntry::into_path).collect();
    files.sort_by_cached_key(|file| (natural_order(&file.to_string_lossy()), file.clone()));
    Ok(files)
}
