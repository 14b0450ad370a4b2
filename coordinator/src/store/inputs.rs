//! The data and the starting models of a coordinator's jobs, each stored once under its SHA-256.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use lockstep_common::{Data, Model};
use lockstep_files::{self as files, Access};
use lockstep_jobs::{DATA_FILE_BYTES, InputFile, Inputs, decode_data};

pub(crate) struct InputFolder {
    path: PathBuf,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    in_use: HashMap<String, Weak<Data>>,
    /// The data that was loaded last. It is kept, since the next job is likely to want it too.
    last: Option<(String, Arc<Data>)>,
}

impl InputFolder {
    pub fn open(path: PathBuf) -> Self {
        files::remove_unfinished(&path);
        Self { path, cache: Mutex::default() }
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

    /// Jobs on the same data share one copy of it.
    pub fn load(&self, data: &str, start: Option<&str>) -> Result<Inputs> {
        let start = start.map(|hash| Model::decode(&self.read(hash)?)).transpose()?;
        let mut cache = self.cache.lock().expect("nothing panics while it holds the cache");
        let loaded = match cache.in_use.get(data).and_then(Weak::upgrade) {
            Some(loaded) => loaded,
            None => {
                cache.last = None;
                Arc::new(decode_data(&self.read(data)?).context("the data is not usable")?)
            }
        };
        cache.in_use.retain(|_, data| data.strong_count() > 0);
        cache.in_use.insert(data.to_owned(), Arc::downgrade(&loaded));
        cache.last = Some((data.to_owned(), loaded.clone()));
        Ok(Inputs { data: loaded, start })
    }

    pub fn keep_only(&self, used: &BTreeSet<String>) -> Result<()> {
        let mut cache = self.cache.lock().expect("nothing panics while it holds the cache");
        cache.last.take_if(|(hash, _)| !used.contains(hash));
        let unused = files::list(&self.path)?.into_iter().filter(|name| !used.contains(name));
        unused.filter_map(|name| self.file(&name).ok()).try_for_each(|path| files::remove(&path))
    }

    fn read(&self, hash: &str) -> Result<Bytes> {
        let advice = "submit the job again, which sends it anew";
        let missing = || format!("an input of the job is not stored; {advice}");
        let path = self.file(hash).with_context(missing)?;
        let bytes = files::read_if_exists(&path, DATA_FILE_BYTES)?.with_context(missing)?;
        let file = InputFile::new(bytes);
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

#[cfg(test)]
mod tests {
    use lockstep_common::Dataset;

    use super::*;

    #[test]
    fn data_comes_back_as_it_was_and_is_loaded_once() {
        let classes = ["2", "1", "unseen", "0"].map(String::from).into();
        let train = Dataset::synthetic(7, 1).with_names(classes).unwrap();
        let (folder, data) =
            (tempfile::tempdir().unwrap(), Data { train, test: Dataset::synthetic(2, 2) });
        let (inputs, file) = (InputFolder::open(folder.path().into()), InputFile::of_data(&data));
        inputs.store(&file).unwrap();
        let [first, second] = [(); 2].map(|()| inputs.load(&file.hash, None).unwrap().data);
        assert_eq!((&first.train, &first.test), (&data.train, &data.test));
        assert!(Arc::ptr_eq(&first, &second));
        assert!(inputs.has("../credentials/token").is_err());
    }
}
