//! Data by name or by path.

use std::path::Path;

use anyhow::Result;
use lockstep_common::{Data, Dataset, Shape};
use lockstep_formats::{Source, Split, idx};
use tracing::warn;

use crate::download;

/// The name of the data set inside the binary.
pub const MNIST: &str = "mnist";

pub enum Origin {
    Mnist,
    Files(Source),
}

impl Origin {
    /// A known name wins over a folder of that name, which `./` in front chooses. `shape` is needed
    /// where images are flat rows and not grey squares.
    pub fn find(data: &Path, shape: Option<Shape>) -> Result<Self> {
        let path = match download::KNOWN.iter().find(|known| data.as_os_str() == known.name) {
            _ if data.as_os_str() == MNIST => return Ok(Self::Mnist),
            Some(known) => known.fetch()?,
            None => data.to_owned(),
        };
        Ok(Self::Files(Source { path, shape }))
    }

    /// That split, or all the images if they are not split.
    pub fn read(&self, split: Split) -> Result<Dataset> {
        match self {
            Self::Mnist => mnist(split),
            Self::Files(source) => source.read(split),
        }
    }

    /// That split, or with `None` the images that are in no split.
    pub fn part(&self, split: Option<Split>) -> Result<Option<Dataset>> {
        match self {
            Self::Mnist => split.map(mnist).transpose(),
            Self::Files(source) => source.part(split),
        }
    }
}

/// What a job trains and is tested on. Without a labelled test set, a part is held out as one.
pub fn load(data: &Path, test_data: Option<&Path>, shape: Option<Shape>) -> Result<Data> {
    let origin = Origin::find(data, shape)?;
    let test = || match test_data {
        Some(test_data) => Origin::find(test_data, shape)?.read(Split::Test).map(Some),
        None => origin.part(Some(Split::Test)).map(|test| test.filter(Dataset::has_labels)),
    };
    let (train, test) = rayon::join(|| origin.read(Split::Train), test);
    let train = train?;
    anyhow::ensure!(
        train.has_labels(),
        "{data:?} has no labels, only images of {}: `lockstep predict` can take those. \
         If their size is another, give it with --shape",
        train.shape()
    );
    match test? {
        Some(test) => Ok(Data { train, test }),
        None => Data::hold_out(train).inspect(|Data { test, .. }| {
            warn!(
                "{data:?} has no labelled test set, so {} of its images are held out as one",
                test.len()
            );
        }),
    }
}

fn mnist(split: Split) -> Result<Dataset> {
    macro_rules! built_in {
        ($file:literal) => {
            ($file, &include_bytes!(concat!("../../data/mnist/", $file, "-ubyte.gz"))[..])
        };
    }
    match split {
        Split::Train => idx::read(built_in!("train-images-idx3"), built_in!("train-labels-idx1")),
        Split::Test => idx::read(built_in!("t10k-images-idx3"), built_in!("t10k-labels-idx1")),
    }
}
