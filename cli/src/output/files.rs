//! The one rule for the files that a user names as a command's output.
//!
//! A file that holds what would be written is left alone, so that a command can be run again. Any
//! other is replaced only with `--force`, and never if it is one of the command's own inputs.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use lockstep_files::{self as files, Access};
use same_file::Handle;

use super::terminal;
use crate::stdin::STANDARD_STREAM;

#[derive(Args)]
pub struct Force {
    /// Replace an output file that has another content, unless it is one of the inputs
    #[arg(long)]
    pub force: bool,
}

pub struct Outputs {
    force: bool,
    /// Files, folders that hold a data set, or `-` for stdin.
    inputs: Vec<PathBuf>,
}

/// What is known of a file's content before the work that makes it.
#[derive(Clone, Copy)]
pub enum Content<'a> {
    Known(&'a [u8]),
    /// An existing file passes if it starts with these bytes. It is compared whole on writing.
    StartsWith(&'a [u8]),
    /// An existing file is taken to differ from it.
    Unknown,
}

/// A file's name and its content.
pub type NamedFile = (&'static str, Vec<u8>);

impl Outputs {
    pub fn new(force: bool, inputs: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { force, inputs: inputs.into_iter().map(Into::into).collect() }
    }

    /// Fails if writing would be refused, so that no work is wasted on making the content.
    pub fn check(&self, path: &Path, content: Content) -> Result<()> {
        let name = path.display();
        if path.symlink_metadata().is_err() {
            return check_writable(path);
        }
        ensure!(path.is_file(), "{name} exists already, and is no plain file");
        let may_be_same = match content {
            Content::Known(bytes) if files::holds(path, bytes)? => return Ok(()),
            Content::StartsWith(start) => starts_with(path, start)?,
            _ => false,
        };
        self.check_not_input(path)?;
        ensure!(
            self.force || may_be_same,
            "{name} exists already, with another content; name another, or pass --force to replace it"
        );
        Ok(())
    }

    pub fn check_not_input(&self, path: &Path) -> Result<()> {
        let Ok(output) = Handle::from_path(path) else { return Ok(()) };
        let is_output = |file: &PathBuf| match file == STANDARD_STREAM {
            true => Handle::stdin().is_ok_and(|stdin| stdin == output),
            // Opening a pipe might wait for ever.
            false => file.is_file() && Handle::from_path(file).is_ok_and(|file| file == output),
        };
        for input in &self.inputs {
            let is_input = match input.is_dir() {
                true => lockstep_formats::data_files(input)?.iter().any(is_output),
                false => is_output(input),
            };
            let name = path.display();
            ensure!(!is_input, "{name} is one of this command's inputs; name another output");
        }
        Ok(())
    }

    pub fn check_png(&self, path: &Path) -> Result<()> {
        let is_png = path.extension().unwrap_or_default().eq_ignore_ascii_case("png");
        ensure!(is_png, "{} must end in .png", path.display());
        self.check(path, Content::StartsWith(b"\x89PNG"))
    }

    pub fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.check(path, Content::Known(bytes))?;
        if files::holds(path, bytes)? {
            return Ok(());
        }
        path.parent().map_or(Ok(()), |folder| files::create_folder(folder, Access::Usual))?;
        files::write(path, bytes, Access::Usual)
    }

    /// Writes none of them if one is refused.
    pub fn write_all(&self, folder: &Path, files: &[NamedFile]) -> Result<()> {
        for (name, bytes) in files {
            self.check(&folder.join(name), Content::Known(bytes))?;
        }
        files.iter().try_for_each(|(name, bytes)| self.write(&folder.join(name), bytes))
    }

    /// For the end of a training, when refusing would lose its results. Without `--force`, files
    /// that would be replaced are moved to a new folder inside `folder`.
    pub fn write_all_keeping_old(&self, folder: &Path, results: &[NamedFile]) -> Result<()> {
        let mut differing = Vec::new();
        for (name, bytes) in results.iter().filter(|_| !self.force) {
            differing.extend((!files::holds(&folder.join(name), bytes)?).then_some(*name));
        }
        if let Some(aside) = files::set_aside(folder, &differing)? {
            terminal::note(&format!("the earlier files are now in {}", aside.display()));
        }
        self.write_all(folder, results)
    }
}

/// Tries to create a file in the nearest folder above `path` that exists.
fn check_writable(path: &Path) -> Result<()> {
    let absolute = std::path::absolute(path)?;
    let folder = absolute.ancestors().find(|above| above.exists()).unwrap_or(&absolute);
    let probe = tempfile::tempfile_in(folder);
    probe.map(drop).with_context(|| format!("cannot write {}", path.display()))
}

fn starts_with(path: &Path, start: &[u8]) -> Result<bool> {
    let mut found = Vec::new();
    let read = |file: File| file.take(start.len() as u64).read_to_end(&mut found);
    File::open(path).and_then(read).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(found == start)
}
