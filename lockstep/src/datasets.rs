//! Data sets by name or by path.
//!
//! A known name wins over a folder of that name; write `./mnist` for the folder. A `shape` is
//! needed where images are flat rows and not grey squares.

use std::path::Path;

use anyhow::{Result, ensure};
use lockstep_common::{Data, Dataset, Shape};
use lockstep_formats::{Source, Split, idx};
pub use lockstep_jobs::MNIST;
use tracing::warn;

use crate::download::DOWNLOADABLE;

/// Reads one split, or all the images if they are not split.
pub fn read(data: &Path, split: Split, shape: Option<Shape>) -> Result<Dataset> {
    find_files(data, shape)?.map_or_else(|| mnist(split), |source| source.read(split))
}

/// Reads every split. Images that are not split come as one set, with `None` for its split.
pub fn read_all(data: &Path, shape: Option<Shape>) -> Result<Vec<(Option<Split>, Dataset)>> {
    let (source, mut splits) = (find_files(data, shape)?, Vec::new());
    for split in Split::ALL {
        splits.extend(find_split(&source, split)?.map(|data| (Some(split), data)));
    }
    Ok(if splits.is_empty() { vec![(None, read(data, Split::Train, shape)?)] } else { splits })
}

/// What a job trains and is tested on. Without a labelled test set, a part is held out as one.
pub fn load(data: &Path, test_data: Option<&Path>, shape: Option<Shape>) -> Result<Data> {
    let source = find_files(data, shape)?;
    let train = || source.as_ref().map_or_else(|| mnist(Split::Train), |it| it.read(Split::Train));
    let test = || match test_data {
        Some(test_data) => read(test_data, Split::Test, shape).map(Some),
        None => Ok(find_split(&source, Split::Test)?.filter(Dataset::has_labels)),
    };
    let (train, test) = rayon::join(train, test);
    let train = train?;
    ensure!(
        train.has_labels(),
        "{data:?} has no labels, only images of {}: `lockstep predict` can take those. \
         If their size is another, give it with --shape",
        train.shape()
    );
    if let Some(test) = test? {
        return Ok(Data { train, test });
    }
    let sets = Data::hold_out(train)?;
    let count = sets.test.len();
    warn!("{data:?} has no labelled test set, so {count} of its images are held out as one");
    Ok(sets)
}

/// A data set's files, which are downloaded if need be. `None` is the MNIST inside the binary.
fn find_files(data: &Path, shape: Option<Shape>) -> Result<Option<Source>> {
    let path = match DOWNLOADABLE.iter().find(|known| data.as_os_str() == known.name) {
        _ if data.as_os_str() == MNIST => return Ok(None),
        Some(known) => known.fetch()?,
        None => data.to_owned(),
    };
    Ok(Some(Source { path, shape }))
}

fn find_split(source: &Option<Source>, split: Split) -> Result<Option<Dataset>> {
    source.as_ref().map_or_else(|| mnist(split).map(Some), |source| source.find(Some(split)))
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
