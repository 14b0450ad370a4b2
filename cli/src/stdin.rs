//! `-` in the place of a file.

use std::path::Path;

/// As an input it means stdin, and as an output stdout.
pub const STANDARD_STREAM: &str = "-";

pub fn read_file_or_stdin(file: &Path, limit_bytes: u64) -> anyhow::Result<Vec<u8>> {
    match file == STANDARD_STREAM {
        true => lockstep_files::read_stdin(limit_bytes),
        false => lockstep_files::read(file, limit_bytes),
    }
}
