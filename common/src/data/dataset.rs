//! Labelled images, kept as bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::image::Shape;
use crate::kernels::prefetch;
use crate::limits;
use crate::random::{Purpose, Random};
use crate::tensor::Line;

#[derive(Clone)]
pub struct Data {
    pub train: Dataset,
    pub test: Dataset,
}

#[derive(Clone, PartialEq)]
pub struct Dataset {
    shape: Shape,
    /// Shared between clones.
    images: Arc<Vec<u8>>,
    /// Indices into `names`. All 0 if the images have no labels.
    labels: Vec<u16>,
    names: Vec<String>,
}

impl Dataset {
    pub fn unlabelled(shape: Shape, images: Vec<u8>) -> Result<Self> {
        let count = images.len().checked_div(shape.pixels()).unwrap_or(0);
        shape.check(count)?;
        ensure!(images.len() == count * shape.pixels(), "the last image of {shape} is cut off");
        Ok(Self { shape, images: images.into(), labels: vec![0; count], names: Vec::new() })
    }

    /// Gives each image its class. The classes are those that occur, in [`natural_order`].
    pub fn with_labels<Name: Ord + ToString>(mut self, labels: &[Name]) -> Result<Self> {
        let (count, found) = (self.len(), labels.len());
        ensure!(found == count, "there are {count} images, but {found} labels");
        let (mut indices, limit) = (BTreeMap::new(), limits::CLASSES);
        self.names.clear();
        for (index, label) in self.labels.iter_mut().zip(labels) {
            *index = *indices.entry(label).or_insert_with(|| {
                self.names.push(label.to_string());
                (self.names.len() - 1) as u16
            });
            ensure!(indices.len() <= limit, "the labels are past the limit of {limit} classes");
        }
        let names = all_names([&self]);
        self.with_names(names)
    }

    /// The same classes, numbered as in `names`, which may have more.
    pub fn with_names(self, names: Vec<String>) -> Result<Self> {
        ensure!(self.has_labels(), "the data has no labels");
        let index = |name: &String| {
            let found = names.iter().position(|other| other == name).map(|index| index as u16);
            found.with_context(|| format!("the data has a class {name:?}, and the model has not"))
        };
        let indices = self.names.iter().map(index).collect::<Result<Vec<_>>>()?;
        let labels = self.labels.iter().map(|&label| indices[usize::from(label)]).collect();
        Ok(Self { labels, names, ..self })
    }

    pub fn has_labels(&self) -> bool {
        !self.names.is_empty()
    }

    /// The classes' names.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Whether nine in ten images are like MNIST's: light on dark, and fitted into 20 of 28 pixels.
    pub fn has_centred_digits(&self) -> bool {
        let is_fitted = |image: &&[u8]| {
            let lit = || (0..image.len()).filter(|&pixel| image[pixel] > 0);
            let span = |axis: fn(usize) -> usize| {
                Some(lit().map(axis).max()? - lit().map(axis).min()? + 1)
            };
            matches!(span(|pixel| pixel / 28).max(span(|pixel| pixel % 28)), Some(18..=21))
        };
        let sample = (0..self.len().min(500)).map(|index| self.image(index));
        self.shape == Shape::MNIST && sample.len() * 9 <= sample.filter(is_fitted).count() * 10
    }

    /// Speckled 5 x 7 images of three classes, each with one bright row. For tests and self-checks.
    pub fn synthetic(count: usize, seed: u64) -> Self {
        let shape = Shape::grey(5, 7);
        let mut random = Random::new(seed, Purpose::Testing, 0, 0);
        let labels: Vec<u16> = (0..count).map(|index| (index % 3) as u16).collect();
        let mut images = Vec::new();
        for &label in &labels {
            images.extend((0..shape.pixels()).map(|pixel| {
                let lit = pixel / shape.width == usize::from(label) || random.below(4) == 0;
                if lit { random.below(256) as u8 } else { 0 }
            }));
        }
        let names = ["0", "1", "2"].map(String::from).into();
        Self { shape, images: images.into(), labels, names }
    }

    /// All the images, and then the labels as little-endian 16-bit numbers.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.images[..], bytemuck::cast_slice(&self.labels)].concat()
    }

    pub fn with_capacity(shape: Shape, count: usize) -> Self {
        let images = Vec::with_capacity(count * shape.pixels()).into();
        Self { shape, images, labels: Vec::with_capacity(count), names: Vec::new() }
    }

    /// Appends samples as [`Dataset::to_bytes`] wrote them.
    pub fn extend_from_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let sample_bytes = self.shape.pixels() + size_of::<u16>();
        ensure!(bytes.len().is_multiple_of(sample_bytes), "the last sample is cut off");
        let (images, labels) = bytes.split_at(bytes.len() / sample_bytes * self.shape.pixels());
        Arc::make_mut(&mut self.images).extend_from_slice(images);
        self.labels.extend(labels.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)));
        Ok(())
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn len(&self) -> usize {
        self.labels.len()
    }

    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }

    /// One more than the highest label.
    pub fn classes(&self) -> usize {
        self.labels.iter().max().map_or(0, |&label| usize::from(label) + 1)
    }

    pub fn labels(&self) -> &[u16] {
        &self.labels
    }

    pub fn images(&self) -> &[u8] {
        &self.images
    }

    pub fn image(&self, index: usize) -> &[u8] {
        &self.images[index * self.shape.pixels()..][..self.shape.pixels()]
    }

    pub fn select(&self, indices: impl ExactSizeIterator<Item = usize>) -> Self {
        let mut selection = Self::with_capacity(self.shape, indices.len());
        let images = Arc::make_mut(&mut selection.images);
        for index in indices {
            images.extend_from_slice(self.image(index));
            selection.labels.push(self.labels[index]);
        }
        Self { names: self.names.clone(), ..selection }
    }

    pub(crate) fn prefetch(&self, index: usize) {
        self.image(index).chunks(Line::BYTES).take(64).for_each(|line| prefetch(line.as_ptr()));
        prefetch(&self.labels[index]);
    }
}

impl Data {
    /// For data that comes without a test set: a fixed, random tenth becomes one.
    pub fn hold_out(all: Dataset) -> Result<Self> {
        ensure!(all.len() > 1, "one image is too few to train and to test on");
        let mut order: Vec<usize> = (0..all.len()).collect();
        Random::new(0, Purpose::HoldOut, 0, 0).shuffle(&mut order);
        let (test, train) = order.split_at_mut(all.len().div_ceil(10));
        let [train, test] = [train, test].map(|indices| {
            indices.sort();
            all.select(indices.iter().copied())
        });
        Ok(Self { train, test })
    }
}

/// The names of all classes that occur in any of these sets.
pub fn all_names<'a>(sets: impl IntoIterator<Item = &'a Dataset>) -> Vec<String> {
    let names: BTreeSet<&String> = sets.into_iter().flat_map(|set| &set.names).collect();
    let mut names: Vec<String> = names.into_iter().cloned().collect();
    names.sort_by_cached_key(|name| natural_order(name));
    names
}

/// A sort key by which `2` sorts before `10`, and `fc2` before `fc10`.
pub fn natural_order(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let key = |run: &[u8]| {
        let zeros = run.iter().take_while(|&&byte| byte == b'0').count();
        let digits = if run[0].is_ascii_digit() { run.len() - zeros } else { usize::MAX };
        (digits, run[zeros..].to_vec())
    };
    runs.map(key).collect()
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Dataset({} images of {})", self.len(), self.shape)
    }
}
