//! The data and the starting models of a coordinator's jobs, each stored once under its SHA-256.
//!
//! A data file is a line with the format's version, a line of JSON, and then the training and the
//! test set, each as its images and then its labels. A model's is the model file.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use lockstep_common::files::{self, Access};
use lockstep_common::{Data, Dataset, Model, Shape, limits};
use serde::{Deserialize, Serialize};

use super::sealed::{JSON_BYTES, sha256};

const FIRST_LINE: &str = "lockstep data 1";

pub(crate) const DATA_FILE_BYTES: u64 =
    2 * (limits::DATA_BYTES + size_of::<u16>() * limits::SAMPLES) as u64 + JSON_BYTES;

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

pub(crate) struct InputFolder {
    path: PathBuf,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    in_use: HashMap<String, Weak<Data>>,
    /// The next job is likely to want it too.
    last: Option<(String, Arc<Data>)>,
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

impl InputFolder {
    pub fn open(path: PathBuf) -> Self {
        files::remove_unfinished(&path);
        Self { path, memory: Mutex::default() }
    }

    pub fn has(&self, hash: &str) -> Result<bool> {
        Ok(self.file(hash)?.exists())
    }

    pub fn store(&self, file: &InputFile) -> Result<()> {
        if !self.has(&file.hash)? {
            files::create_folder(&self.path, Access::Owner)?;
            files::write(&self.file(&file.hash)?, &file.bytes, Access::Usual)?;
        }
        Ok(())
    }

    /// Jobs on the same data get the same memory.
    pub fn load(&self, data: &str, start: Option<&str>) -> Result<Inputs> {
        let start = start.map(|hash| Model::decode(&self.read(hash)?)).transpose()?;
        let mut memory = self.memory.lock().expect("nothing panics while it holds the memory");
        let loaded = match memory.in_use.get(data).and_then(Weak::upgrade) {
            Some(loaded) => loaded,
            None => {
                memory.last = None;
                Arc::new(decode(&self.read(data)?).context("the data is not usable")?)
            }
        };
        memory.in_use.retain(|_, data| data.strong_count() > 0);
        memory.in_use.insert(data.to_owned(), Arc::downgrade(&loaded));
        memory.last = Some((data.to_owned(), loaded.clone()));
        Ok(Inputs { data: loaded, start })
    }

    pub fn keep_only(&self, used: &BTreeSet<String>) -> Result<()> {
        let mut memory = self.memory.lock().expect("nothing panics while it holds the memory");
        memory.last.take_if(|(hash, _)| !used.contains(hash));
        let unused = files::list(&self.path)?.into_iter().filter(|name| !used.contains(name));
        unused.filter_map(|name| self.file(&name).ok()).try_for_each(|path| files::remove(&path))
    }

    fn read(&self, hash: &str) -> Result<Bytes> {
        let advice = "submit the job again, which sends it anew";
        let missing = || format!("an input of the job is not stored; {advice}");
        let path = self.file(hash).with_context(missing)?;
        let file =
            InputFile::new(files::read_if_exists(&path, DATA_FILE_BYTES)?.with_context(missing)?);
        if file.hash != hash {
            let _ = std::fs::remove_file(&path);
            bail!("{} was damaged; {advice}", path.display());
        }
        Ok(file.bytes)
    }

    fn file(&self, hash: &str) -> Result<PathBuf> {
        let is_hash = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(is_hash, "an input must be named by its SHA-256");
        Ok(self.path.join(hash))
    }
}

fn decode(bytes: &[u8]) -> Result<Data> {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn data() -> Data {
        let classes = ["2", "1", "unseen", "0"].map(String::from).into();
        let train = Dataset::synthetic(7, 1).with_names(classes).unwrap();
        Data { train, test: Dataset::synthetic(2, 2) }
    }

    #[test]
    fn data_comes_back_as_it_was_and_is_loaded_once() {
        let (folder, data) = (tempfile::tempdir().unwrap(), data());
        let (inputs, file) = (InputFolder::open(folder.path().into()), InputFile::of_data(&data));
        inputs.store(&file).unwrap();
        let [first, second] = [(); 2].map(|()| inputs.load(&file.hash, None).unwrap().data);
        assert_eq!((&first.train, &first.test), (&data.train, &data.test));
        assert!(Arc::ptr_eq(&first, &second));
        assert!(inputs.has("../credentials/token").is_err());
    }

    #[test]
    fn a_file_that_is_cut_off_is_refused_and_no_changed_byte_panics() {
        let bytes = InputFile::of_data(&data()).bytes;
        for place in 0..bytes.len() {
            assert!(decode(&bytes[..place]).is_err(), "{place}");
            for byte in [b'0', b'9', 255] {
                let _ = decode(&[&bytes[..place], &[byte], &bytes[place + 1..]].concat());
            }
        }
    }
}
