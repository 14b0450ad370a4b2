//! IDX, the format of MNIST: a file of images and a file of labels for each split.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Dataset, Shape};

use super::array::{self, Array, Element};
use super::gzip;

#[derive(Debug)]
pub struct Header {
    /// NumPy's name for the elements' type.
    pub element: &'static str,
    pub sizes: Vec<usize>,
}

/// Reads only the header of a file, which may be gzipped.
pub fn header(path: &Path) -> Result<Header> {
    read_header(&mut gzip::stream(BufReader::new(File::open(path)?))?)
}

/// Reads one split from two named streams, each raw or gzipped. `class_names` has a line for each
/// class, unless the labels are the names.
pub fn read(
    (image_name, images): (impl Display, impl BufRead),
    (label_name, labels): (impl Display, impl BufRead),
    shape: Option<Shape>,
    class_names: Option<&[u8]>,
) -> Result<Dataset> {
    let (image_name, label_name) = (&image_name.to_string(), &label_name.to_string());
    let cannot_read = |name| move || format!("cannot read {name}");
    let (mut images, mut labels) = (gzip::stream(images)?, gzip::stream(labels)?);
    let image_header = read_header(&mut images).with_context(cannot_read(image_name))?;
    let label_header = read_header(&mut labels).with_context(cannot_read(label_name))?;
    let (image_sizes, label_sizes) = (&image_header.sizes[..], &label_header.sizes[..]);
    let (&[count, _, ..], &[label_count] | &[label_count, _]) = (image_sizes, label_sizes) else {
        bail!(
            "expected images in {image_name} and labels in {label_name}, found arrays of \
             {image_sizes:?} and {label_sizes:?}"
        );
    };
    let fits = count == label_count;
    ensure!(fits, "{image_name} has {count} images, but {label_name} has {label_count} labels");
    let images = read_images(image_name.as_ref(), image_header, images, shape)
        .with_context(cannot_read(image_name))?;
    let labels = read_labels(label_header, labels).with_context(cannot_read(label_name))?;
    array::with_labels(images, &labels, class_names)
}

pub(crate) fn read_images(
    path: &Path,
    header: Header,
    body: impl Read,
    shape: Option<Shape>,
) -> Result<Dataset> {
    let array = read_body(header, body)?;
    // EMNIST stores its images column by column, and only the name says so.
    let file_name = path.file_name().unwrap_or_default().to_ascii_lowercase();
    let is_emnist = file_name.as_encoded_bytes().starts_with(b"emnist") && array.sizes.len() == 3;
    if is_emnist { array.permuted(&[0, 2, 1]) } else { array }.into_images(shape)
}

fn read_labels(header: Header, body: impl Read) -> Result<Vec<i64>> {
    let is_qmnist = header.element == ">i4" && header.sizes.get(1) == Some(&8);
    let array = read_body(header, body)?;
    match is_qmnist {
        // QMNIST has the class in the first column. The other seven columns describe the writer.
        true => Ok(array.values().step_by(8).map(|class| class as i64).collect()),
        false => array.labels(),
    }
}

pub(crate) fn read_header(stream: &mut impl Read) -> Result<Header> {
    let mut word = || {
        let mut word = [0; 4];
        stream.read_exact(&mut word).context("it ends inside its header").map(|()| word)
    };
    let start = word()?;
    let element = match start[..3] {
        [0, 0, 0x08] => ">u1",
        [0, 0, 0x09] => ">i1",
        [0, 0, 0x0b] => ">i2",
        [0, 0, 0x0c] => ">i4",
        [0, 0, 0x0d] => ">f4",
        [0, 0, 0x0e] => ">f8",
        _ if start.contains(&b'<') => bail!("it is a web page, not an IDX file; download it again"),
        _ => bail!("it is not an IDX file: it starts with \"{}\"", start.escape_ascii()),
    };
    let sizes = (0..start[3]).map(|_| Ok(u32::from_be_bytes(word()?) as usize));
    Ok(Header { element, sizes: sizes.collect::<Result<_>>()? })
}

fn read_body(header: Header, stream: impl Read) -> Result<Array> {
    Array::read(header.sizes, Element::parse(header.element)?, stream)
}

/// `train-images` for `Train-Images.idx3-ubyte.gz`; `None` if the name is not an IDX file's.
pub(crate) fn stem(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_string_lossy().to_lowercase().replace(['.', '_'], "-");
    let (stem, ending) = name.split_once("-idx")?;
    let ending = ending.trim_start_matches(|c: char| c.is_ascii_digit());
    let kinds = ["", "-ubyte", "-byte", "-short", "-int", "-float", "-double"];
    kinds.contains(&ending.trim_end_matches("-gz")).then(|| stem.to_owned())
}
