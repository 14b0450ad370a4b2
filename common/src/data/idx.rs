//! IDX, the format of MNIST: a file of images and a file of labels for each split.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

use super::{Dataset, Shape};

#[derive(Clone, Copy)]
pub enum Split {
    Train,
    Test,
}

/// Reads one split from a folder, finding its two files by their names.
pub fn read_folder(folder: &Path, split: Split) -> Result<Dataset> {
    let files = list(folder, 2)
        .with_context(|| format!("cannot read {} as a folder of IDX files", folder.display()))?;
    let (images, labels) =
        (find(folder, &files, split, "images")?, find(folder, &files, split, "labels")?);
    let open = |path: &Path| {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        anyhow::Ok(BufReader::new(file))
    };
    let name = |path: &Path| path.display().to_string();
    read((&name(images), open(images)?), (&name(labels), open(labels)?))
}

/// Reads one split from two named streams, each raw or gzipped.
pub fn read(images: (&str, impl BufRead), labels: (&str, impl BufRead)) -> Result<Dataset> {
    let cannot_read = |name| format!("cannot read {name}");
    let (sizes, image_stream) = open(images.1).with_context(|| cannot_read(images.0))?;
    let (label_sizes, label_stream) = open(labels.1).with_context(|| cannot_read(labels.0))?;
    let (count, shape) = match sizes[..] {
        [count, height, width] | [count, height, width, 1] => (count, Shape { height, width }),
        _ => bail!(
            "{}: expected grey images (count, height, width), found sizes {sizes:?}",
            images.0
        ),
    };
    let ([label_count] | [label_count, 1]) = label_sizes[..] else {
        bail!("{}: expected one label per image, found sizes {label_sizes:?}", labels.0);
    };
    ensure!(
        count == label_count,
        "{} has {count} images, but {} has {label_count} labels",
        images.0,
        labels.0
    );
    shape.check(count).with_context(|| cannot_read(images.0))?;
    let pixels =
        body(image_stream, count * shape.pixels()).with_context(|| cannot_read(images.0))?;
    let classes = body(label_stream, count).with_context(|| cannot_read(labels.0))?;
    Dataset::new(shape, pixels, classes.into_iter().map(u16::from).collect())
}

/// Reads the header. Returns the sizes, and the stream at its first element.
fn open<'a>(mut file: impl BufRead + 'a) -> Result<(Vec<usize>, Box<dyn Read + 'a>)> {
    // Browsers unpack downloads without renaming them, so the name says nothing.
    let mut stream: Box<dyn Read> = match file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        true => Box::new(MultiGzDecoder::new(file)),
        false => Box::new(file),
    };
    let mut word = || {
        let mut word = [0; 4];
        stream.read_exact(&mut word).context("it ends inside its header").map(|()| word)
    };
    let dimensions = match word()? {
        [0, 0, 0x08, dimensions] => dimensions,
        [0, 0, kind @ 0x09..=0x0e, _] => {
            bail!("expected unsigned bytes (IDX type 0x08), found type {kind:#04x}")
        }
        start if start.contains(&b'<') => {
            bail!("it is a web page, not an IDX file; download it again")
        }
        start => bail!("it is not an IDX file: it starts with \"{}\"", start.escape_ascii()),
    };
    let sizes = (0..dimensions).map(|_| Ok(u32::from_be_bytes(word()?) as usize));
    Ok((sizes.collect::<Result<_>>()?, stream))
}

/// Reads the elements. Memory grows with what the file holds, not with what it promises.
fn body(stream: impl Read, expected: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let whole = match stream.take(expected as u64 + 1).read_to_end(&mut bytes) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => false,
        result => result.map(|found| found >= expected)?,
    };
    let found = bytes.len();
    ensure!(
        whole,
        "it is cut off: its header promises {expected} bytes, and it ends after {found}"
    );
    ensure!(found == expected, "it holds more than the {expected} bytes that its header promises");
    Ok(bytes)
}

/// The visible files in a folder, or if none looks like IDX, those down to `depth` folders below:
/// archives unpack into folders named like their file, and torchvision uses `MNIST/raw`.
fn list(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        if !lower_case_name(&path).starts_with('.') {
            paths.push(path);
        }
    }
    paths.sort();
    let (folders, mut files): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_dir());
    files.retain(|file| stem(file).is_some());
    if files.is_empty() && depth > 0 {
        // An unrelated folder that cannot be read is no reason to fail.
        files = folders.iter().flat_map(|folder| list(folder, depth - 1)).flatten().collect();
    }
    Ok(files)
}

fn find<'a>(folder: &Path, files: &'a [PathBuf], split: Split, kind: &str) -> Result<&'a Path> {
    let words: &[&str] = match split {
        Split::Train => &["train"],
        Split::Test => &["t10k", "test"],
    };
    let is_wanted =
        |stem: String| words.iter().any(|word| stem.ends_with(&format!("{word}-{kind}")));
    let mut found = files.iter().filter(|file| stem(file).is_some_and(is_wanted));
    let Some(first) = found.next() else {
        let dimensions = if kind == "images" { 3 } else { 1 };
        bail!("{} has no file like {}-{kind}-idx{dimensions}-ubyte", folder.display(), words[0]);
    };
    // A file beside its own gzip is one file. Any other pair is two data sets.
    match found.find(|other| (other.parent(), stem(other)) != (first.parent(), stem(first))) {
        None => Ok(first),
        Some(other) => bail!(
            "{} and {} are of different data sets; name a folder that holds only one",
            first.display(),
            other.display()
        ),
    }
}

/// `train-images` for `Train-Images.idx3-ubyte.gz`; `None` if the name is not an IDX file's.
fn stem(path: &Path) -> Option<String> {
    let name = lower_case_name(path).replace(['.', '_'], "-");
    let (stem, ending) = name.split_once("-idx")?;
    let ending = ending.trim_start_matches(|c: char| c.is_ascii_digit());
    let is_data = matches!(ending.trim_end_matches("-gz"), "" | "-ubyte" | "-int");
    is_data.then(|| stem.to_owned())
}

fn lower_case_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}
