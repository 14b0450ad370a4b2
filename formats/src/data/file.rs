//! A data set in one file. Its first bytes decide the form, and its name does not.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Dataset, Shape, limits};

use super::{archive::Archive, cifar, csv, gzip, idx, numpy, parquet, split::Split};

/// Reads one split. With `None` for `split`, it reads the images that are in no split.
pub fn read(path: &Path, split: Option<Split>, shape: Option<Shape>) -> Result<Option<Dataset>> {
    let cannot_read = || format!("cannot read {}", path.display());
    ensure!(
        !cifar::is_batch(path),
        "{} is only a part of CIFAR-10; name its folder",
        path.display()
    );
    let file = BufReader::new(File::open(path).with_context(cannot_read)?);
    let mut start = Vec::new();
    let mut stream = gzip::stream(file)?.take(cifar::START_BYTES);
    stream.read_to_end(&mut start).context("it is damaged or cut off").with_context(cannot_read)?;
    if cifar::is_tar(&start) {
        return split.map(|split| cifar::read_archive(path, split)).transpose();
    }
    // Only an archive holds splits, so no other file has to be read to find that it has none.
    if split.is_some() && !is_archive(&start) {
        return Ok(None);
    }
    let stored = lockstep_files::read(path, limits::FILE_BYTES)?;
    decode(path, &stored, split, shape).with_context(cannot_read)
}

pub fn decode(
    path: &Path,
    stored: &[u8],
    split: Option<Split>,
    shape: Option<Shape>,
) -> Result<Option<Dataset>> {
    let mut bytes = &*gzip::unpack(stored)?;
    let data = match bytes {
        _ if cifar::is_tar(bytes) => {
            return split.map(|split| cifar::decode_archive(bytes, split)).transpose();
        }
        _ if is_archive(bytes) => return Archive::open(bytes)?.dataset(split, shape),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => {
            numpy::read_npy(bytes, limits::FILE_BYTES)?.into_images(shape)
        }
        [b'P', b'A', b'R', b'1', ..] => parquet::read([Ok(bytes.to_vec())].into_iter()),
        [0, 0, ..] => idx::read_images(path, idx::read_header(&mut bytes)?, bytes, shape),
        [0x89, b'P', b'N', b'G', ..] | [0xff, 0xd8, ..] => {
            bail!("it is one picture, not a data set")
        }
        _ if bytes.trim_ascii_start().starts_with(b"<") => {
            bail!("it is a web page, not data; download it again")
        }
        _ => csv::read(bytes, shape),
    };
    data.map(Some)
}

/// Whether a file that starts with these bytes is an npz or a pickle.
fn is_archive(start: &[u8]) -> bool {
    matches!(start, [b'P', b'K', 3 | 5, 4 | 6, ..] | [0x80, 2..=5, ..])
}
