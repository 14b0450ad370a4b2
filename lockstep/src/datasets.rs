//! Data sets by name or by path.
//!
//! A known name wins over a folder of that name, which `./` in front chooses. A `shape` is needed
//! where images are flat rows and not grey squares.

use std::path::Path;

use anyhow::{Result, ensure};
use lockstep_common::{Data, Dataset, Shape};
use lockstep_formats::{Source, Split, idx};
use tracing::warn;

use crate::download::DOWNLOADABLE;

/// The name of the data set inside the binary.
pub const MNIST: &str = "mnist";

/// That split, or all the images if they are not split.
pub fn read(data: &Path, split: Split, shape: Option<Shape>) -> Result<Dataset> {
    find_files(data, shape)?.map_or_else(|| mnist(split), |source| source.read(split))
}

/// Each split that it has, or else all its images, with `None` for their split.
pub fn read_all(data: &Path, shape: Option<Shape>) -> Result<Vec<(Option<Split>, Dataset)>> {
    let (source, mut parts) = (find_files(data, shape)?, Vec::new());
    for split in Split::ALL {
        parts.extend(exact_split(&source, split)?.map(|data| (Some(split), data)));
    }
    Ok(if parts.is_empty() { vec![(None, read(data, Split::Train, shape)?)] } else { parts })
}

/// What a job trains and is tested on. Without a labelled test set, a part is held out as one.
pub fn load(data: &Path, test_data: Option<&Path>, shape: Option<Shape>) -> Result<Data> {
    let source = find_files(data, shape)?;
    let train = || source.as_ref().map_or_else(|| mnist(Split::Train), |it| it.read(Split::Train));
    let test = || match test_data {
        Some(test_data) => read(test_data, Split::Test, shape).map(Some),
        None => Ok(exact_split(&source, Split::Test)?.filter(Dataset::has_labels)),
    };
    let (train, test) = rayon::join(train, test);
    let train = train?;
    ensure!(
        train.has_labels(),
        "{data:?} has no labels, only images of {}: `lockstep predict` can take those. \
         If their size is another, give it with --shape",
        train.shape()
    );
    match test? {
        Some(test) => Ok(Data { train, test }),
        None => Data::hold_out(train).inspect(|Data { test, .. }| {
            let count = test.len();
            warn!(
                "{data:?} has no labelled test set, so {count} of its images are held out as one"
            );
        }),
    }
}

/// Downloads them if need be. `None` stands for the MNIST inside the binary.
fn find_files(data: &Path, shape: Option<Shape>) -> Result<Option<Source>> {
    let path = match DOWNLOADABLE.iter().find(|known| data.as_os_str() == known.name) {
        _ if data.as_os_str() == MNIST => return Ok(None),
        Some(known) => known.fetch()?,
        None => data.to_owned(),
    };
    Ok(Some(Source { path, shape }))
}

fn exact_split(source: &Option<Source>, split: Split) -> Result<Option<Dataset>> {
    source.as_ref().map_or_else(|| mnist(split).map(Some), |source| source.part(Some(split)))
}

fn mnist(split: Split) -> Result<Dataset> {
    macro_rules! built_in {
        ($file:literal) => {
            ($file, &include_bytes!(concat!("../../data/mnist/", $file, "-ubyte.gz"))[..])
        };
    }
    let (images, labels) = match split {
        Split::Train => (built_in!("train-images-idx3"), built_in!("train-labels-idx1")),
        Split::Test => (built_in!("t10k-images-idx3"), built_in!("t10k-labels-idx1")),
    };
    idx::read(images, labels, None, None)
}
