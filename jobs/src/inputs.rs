//! A job's data and starting model, and the files in which they are sent and stored.
//!
//! A data file is a line with the format's version, a line of JSON, and then the training and the
//! test set, each as its images and then its labels. A starting model's file is the model file.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use lockstep_common::{Data, Dataset, Job, Model, Shape, limits};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The name of the data set inside the binary, which a job trains on unless it names another.
pub const MNIST: &str = "mnist";

const FIRST_LINE: &str = "lockstep data 1";
const HEADER_BYTES: u64 = 4 << 20;

/// The most that a data file can take.
pub const DATA_FILE_BYTES: u64 =
    2 * (limits::DATA_BYTES + size_of::<u16>() * limits::SAMPLES) as u64 + HEADER_BYTES;

/// What a job is made of, besides its recipe.
#[derive(Clone)]
pub struct Inputs {
    pub data: Arc<Data>,
    pub start: Option<Model>,
}

/// An input as it is sent and stored.
pub struct InputFile {
    pub hash: String,
    pub bytes: Bytes,
}

#[derive(Serialize, Deserialize)]
struct Split {
    image: Shape,
    samples: usize,
    classes: Vec<String>,
}

impl InputFile {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { hash: sha256(&bytes), bytes: bytes.into() }
    }

    pub fn of_data(Data { train, test }: &Data) -> Self {
        let header = [train, test].map(|set| Split {
            image: set.shape(),
            samples: set.len(),
            classes: set.names().to_vec(),
        });
        let header = format!("{FIRST_LINE}\n{}\n", serde_json::json!(header));
        let body = [train, test].map(|set| [set.images(), bytemuck::cast_slice(set.labels())]);
        Self::new([&[header.as_bytes()][..], body.as_flattened()].concat().concat())
    }
}

pub fn decode_data(bytes: &[u8]) -> Result<Data> {
    let mut parts = bytes.splitn(3, |&byte| byte == b'\n');
    let [first_line, header, mut rest] = [(); 3].map(|()| parts.next().unwrap_or_default());
    ensure!(first_line == FIRST_LINE.as_bytes(), "it does not begin with `{FIRST_LINE}`");
    let splits: [Split; 2] = serde_json::from_slice(header)?;
    let [train, test] = splits.map(|Split { image, samples, classes }| {
        image.check(samples)?;
        ensure!(classes.len() <= limits::CLASSES, "it has too many classes");
        let mut take = |bytes| rest.split_off(..bytes).context("it is cut off");
        let (images, labels) = (take(samples * image.pixels())?, take(samples * size_of::<u16>())?);
        let name = |&pair| classes.get(usize::from(u16::from_le_bytes(pair)));
        let labels: Option<Vec<_>> = labels.as_chunks().0.iter().map(name).collect();
        let set = Dataset::unlabelled(image, images.to_vec())?;
        set.with_labels(&labels.context("a label has no class")?)?.with_names(classes)
    });
    Ok(Data { train: train?, test: test? })
}

/// Those that a job trains on, holds out and is tested on.
pub(crate) fn all_samples(job: &Job) -> usize {
    job.plan.samples + job.validation.as_ref().map_or(0, Dataset::len) + job.test.len()
}

/// In hex.
pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn data() -> Data {
        let classes = ["2", "1", "unseen", "0"].map(String::from).into();
        let train = Dataset::synthetic(7, 1).with_names(classes).unwrap();
        Data { train, test: Dataset::synthetic(2, 2) }
    }

    #[test]
    fn a_file_that_is_cut_off_is_refused_and_no_changed_byte_panics() {
        let bytes = InputFile::of_data(&data()).bytes;
        for place in 0..bytes.len() {
            assert!(decode_data(&bytes[..place]).is_err(), "{place}");
            for byte in [b'0', b'9', 255] {
                let _ = decode_data(&[&bytes[..place], &[byte], &bytes[place + 1..]].concat());
            }
        }
    }
}
