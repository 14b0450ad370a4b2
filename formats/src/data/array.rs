//! An array of numbers as IDX, NumPy and safetensors store one, and what it means as data.

use std::io::{ErrorKind, Read};

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Dataset, Shape, limits};
use ndarray::ArrayViewD;

use super::pixels;

/// Names the classes, a line each, where labels are numbers: beside IDX files, or inside an npz.
pub const CLASSES_FILE: &str = "classes.txt";

pub(crate) struct Array {
    pub sizes: Vec<usize>,
    element: Element,
    /// In row-major order.
    bytes: Vec<u8>,
}

/// The type of the numbers in an array.
#[derive(Clone, Copy)]
pub(crate) struct Element {
    bytes: usize,
    is_byte: bool,
    is_big_endian: bool,
    /// Turns an element's bits into its value.
    value: fn(u64) -> f64,
}

impl Element {
    /// From NumPy's name for it, such as `<f4`. `<B2` stands for bfloat16, which NumPy lacks.
    pub fn parse(name: &str) -> Result<Self> {
        let kind = name.trim_start_matches(['<', '>', '|', '=']);
        let value: fn(u64) -> f64 = match kind {
            "b1" | "u1" | "u2" | "u4" | "u8" => |bits| bits as f64,
            "i1" => |bits| f64::from(bits as i8),
            "i2" => |bits| f64::from(bits as i16),
            "i4" => |bits| f64::from(bits as i32),
            "i8" => |bits| bits as i64 as f64,
            "f2" => |bits| half::f16::from_bits(bits as u16).to_f64(),
            "B2" => |bits| half::bf16::from_bits(bits as u16).to_f64(),
            "f4" => |bits| f64::from(f32::from_bits(bits as u32)),
            "f8" => f64::from_bits,
            _ => bail!("expected an array of numbers, found one of type {name:?}"),
        };
        let is_byte = matches!(kind, "u1" | "b1");
        Ok(Self { bytes: kind[1..].parse()?, is_byte, is_big_endian: name.starts_with('>'), value })
    }

    /// The length of an array of these sizes, which must be within the limit.
    pub fn bytes_of(self, sizes: &[usize]) -> Result<usize> {
        // A size of 0 counts as 1, so that the other sizes are still bounded.
        let bound = sizes.iter().fold(self.bytes, |bytes, &size| bytes.saturating_mul(size.max(1)));
        let limit = limits::DATA_BYTES;
        ensure!(bound <= limit, "an array of {sizes:?} is past the limit of {} GiB", limit >> 30);
        ensure!(sizes.len() <= 8, "an array has {} dimensions", sizes.len());
        Ok(self.bytes * sizes.iter().product::<usize>())
    }
}

impl Array {
    pub fn new(sizes: Vec<usize>, element: Element, bytes: Vec<u8>) -> Result<Self> {
        let (expected, found) = (element.bytes_of(&sizes)?, bytes.len());
        let fits = found == expected;
        ensure!(fits, "expected {expected} bytes for an array of {sizes:?}, found {found}");
        Ok(Self { sizes, element, bytes })
    }

    /// A header may be wrong, so memory is allocated only as the bytes arrive.
    pub fn read(sizes: Vec<usize>, element: Element, stream: impl Read) -> Result<Self> {
        let (promised, mut bytes) = (element.bytes_of(&sizes)?, Vec::new());
        let is_whole = match stream.take(promised as u64 + 1).read_to_end(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => false,
            result => result? >= promised,
        };
        let found = bytes.len();
        if !is_whole {
            bail!("it is cut off: its header promises {promised} bytes, and it ends after {found}");
        } else if found > promised {
            bail!("it holds more than the {promised} bytes that its header promises");
        }
        Ok(Self { sizes, element, bytes })
    }

    /// Reorders the bytes of an array that was stored in column-major order.
    pub fn into_row_major(mut self) -> Self {
        self.sizes.reverse();
        let axes: Vec<usize> = (0..self.sizes.len()).rev().collect();
        self.permuted(&axes)
    }

    /// Axis `i` of the result is axis `axes[i]` of this array.
    pub fn permuted(self, axes: &[usize]) -> Self {
        let with_bytes = [&self.sizes[..], &[self.element.bytes]].concat();
        let view = ArrayViewD::from_shape(with_bytes, &self.bytes).expect("its length is checked");
        let view = view.permuted_axes([axes, &[axes.len()]].concat());
        let sizes = axes.iter().map(|&axis| self.sizes[axis]).collect();
        Self { sizes, element: self.element, bytes: view.iter().copied().collect() }
    }

    pub fn values(&self) -> impl Iterator<Item = f64> {
        let Element { bytes, is_big_endian, value, .. } = self.element;
        let append = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        self.bytes.chunks_exact(bytes).map(move |bytes| match is_big_endian {
            true => value(bytes.iter().fold(0, append)),
            false => value(bytes.iter().rev().fold(0, append)),
        })
    }

    /// `given` is needed where the images are flat rows and not grey squares.
    pub fn into_images(self, given: Option<Shape>) -> Result<Dataset> {
        let shape = match self.sizes[..] {
            [_, pixels] => pixels::unflatten(pixels, given)?,
            [_, height, width] => Shape::grey(height, width),
            [_, height, width, channels @ (1 | 3)] => Shape { height, width, channels },
            [_, 1 | 3, _, _] => return self.permuted(&[0, 2, 3, 1]).into_images(given),
            _ => bail!("expected grey or colour images, found an array of {:?}", self.sizes),
        };
        shape.check(self.sizes[0])?;
        if self.element.is_byte {
            return pixels::images(shape, self.bytes);
        }
        let length = shape.pixels();
        let locate = |index| format!("value {} of image {}", index % length, index / length);
        let encode = |(index, value)| {
            let message = || format!("{} is {value}; {}", locate(index), pixels::EXPECTED);
            pixels::encode(value).with_context(message)
        };
        let codes = self.values().enumerate().map(encode).collect::<Result<Vec<_>>>()?;
        pixels::images(shape, pixels::decode(&[&codes], locate)?)
    }

    /// Reads the array as labels: a number for each image, or a one-hot row.
    pub fn labels(&self) -> Result<Vec<i64>> {
        let width = match self.sizes[..] {
            [_] => 1,
            [_, width] if width > 0 => width,
            _ => bail!("expected one label per image, found an array of {:?}", self.sizes),
        };
        let limit = limits::SAMPLES;
        ensure!(self.sizes[0] <= limit, "the labels are past the limit of {limit}");
        let values: Vec<f64> = self.values().collect();
        let label = |(index, row): (usize, &[f64])| {
            let mut high = (0..).zip(row).filter(|(_, value)| **value > 0.5);
            match (row, high.next(), high.next()) {
                (&[value], ..) if value.fract() == 0.0 => Ok(value as i64),
                ([value], ..) => bail!("label {index} is {value}, not a whole number"),
                (_, Some((class, ..=1.0)), None) => Ok(class),
                _ => bail!("label {index} is a row of {width} values that is not one-hot"),
            }
        };
        values.chunks(width).enumerate().map(label).collect()
    }
}

/// `names` is the content of a [`CLASSES_FILE`]. Without one, each label is its own class's name.
pub fn with_labels(images: Dataset, labels: &[i64], names: Option<&[u8]>) -> Result<Dataset> {
    let Some(names) = names.map(String::from_utf8_lossy) else { return images.with_labels(labels) };
    let names: Vec<&str> = names.trim_start_matches('\u{feff}').lines().collect();
    let name = |&label: &i64| {
        let found = usize::try_from(label).ok().and_then(|index| names.get(index));
        found.with_context(|| format!("{CLASSES_FILE} has no line for the label {label}"))
    };
    images.with_labels(&labels.iter().map(name).collect::<Result<Vec<_>>>()?)
}
