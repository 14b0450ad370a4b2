//! Files of named arrays: npz, a pickled dict, and safetensors.

use std::io::{Cursor, Read};

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Dataset, Shape, limits};
use safetensors::{Dtype, SafeTensors};
use zip::ZipArchive;

use super::array::{self, Array, CLASSES_FILE, Element};
use super::split::{Split, words};
use super::{numpy::read_npy, pickle::Pickle};

const MAX_ARRAYS: usize = 1000;

pub(crate) struct Archive<'a> {
    pub names: Vec<String>,
    form: Form<'a>,
}

enum Form<'a> {
    Npz(ZipArchive<Cursor<&'a [u8]>>),
    /// With the id of each array's object.
    Pickle(Pickle<'a>, Vec<usize>),
    Safetensors(SafeTensors<'a>),
}

impl<'a> Archive<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let (names, form): (Vec<String>, _) = match bytes {
            [b'P', b'K', 3 | 5, 4 | 6, ..] => {
                let zip = ZipArchive::new(Cursor::new(bytes))
                    .context("the zip file is damaged or cut off")?;
                let names = zip.file_names().flatten();
                let names: Vec<_> =
                    names.filter_map(|name| Some(name.strip_suffix(".npy")?.to_owned())).collect();
                ensure!(
                    !names.is_empty(),
                    "it is a zip file without NumPy arrays; unpack it, or if it is PyTorch's own \
                     format, save the state dict with `safetensors.torch.save_file`"
                );
                (names, Form::Npz(zip))
            }
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
                let tensors = SafeTensors::deserialize(bytes)
                    .context("it is not a whole safetensors file")?;
                let names = tensors.names().into_iter().map(String::from).collect();
                (names, Form::Safetensors(tensors))
            }
            [0x80, 2..=5, ..] => {
                let pickle = Pickle::parse(bytes)?;
                let (names, ids) = pickle.entries()?.into_iter().unzip();
                (names, Form::Pickle(pickle, ids))
            }
            _ => bail!("it is not safetensors, npz, or a pickle of protocol 2 or later"),
        };
        ensure!(names.len() <= MAX_ARRAYS, "it is past the limit of {MAX_ARRAYS} arrays");
        Ok(Self { names, form })
    }

    /// An npz array of more than `max_bytes` is refused before it is unpacked.
    pub fn read(&mut self, index: usize, max_bytes: u64) -> Result<Array> {
        let name = &self.names[index];
        let mut read = || match &mut self.form {
            Form::Npz(zip) => read_npy(zip.by_name(&format!("{name}.npy"))?, max_bytes),
            Form::Pickle(pickle, ids) => pickle.array(ids[index]),
            Form::Safetensors(tensors) => {
                let tensor = tensors.tensor(name)?;
                let element = match tensor.dtype() {
                    Dtype::F16 => "<f2",
                    Dtype::BF16 => "<B2",
                    Dtype::F32 => "<f4",
                    Dtype::F64 => "<f8",
                    other => bail!("expected floats, found {other}"),
                };
                Array::new(tensor.shape().into(), Element::parse(element)?, tensor.data().into())
            }
        };
        read().with_context(|| format!("in the array {name:?}"))
    }

    /// The images and labels of a split, or with `None` those whose names have no split.
    pub fn dataset(
        &mut self,
        split: Option<Split>,
        shape: Option<Shape>,
    ) -> Result<Option<Dataset>> {
        let find = |known: &[&str]| {
            let fits = |&index: &usize| {
                let words = words(&self.names[index]);
                let is_validation = words.iter().any(|word| word.starts_with("val"));
                let is_known = words.iter().any(|word| known.contains(&word.as_str()));
                is_known && !is_validation && Split::named_in(&self.names[index]) == split
            };
            let found: Vec<usize> = (0..self.names.len()).filter(fits).collect();
            if let [a, b, ..] = found[..] {
                bail!("the arrays {:?} and {:?} have like names", self.names[a], self.names[b]);
            }
            Ok(found.first().copied())
        };
        let labels = find(&["y", "label", "labels", "target", "targets"])?;
        let Some(images) = find(&["x", "img", "imgs", "image", "images", "data"])? else {
            return Ok(None);
        };
        let images = self.read(images, limits::FILE_BYTES)?.into_images(shape)?;
        let Some(labels) = labels else { return Ok(Some(images)) };
        let labels = self.read(labels, limits::FILE_BYTES)?.labels()?;
        let mut names = None;
        if let Form::Npz(zip) = &mut self.form
            && let Ok(file) = zip.by_name(CLASSES_FILE)
        {
            file.take(1 << 20).read_to_end(names.insert(Vec::new()))?;
        }
        array::with_labels(images, &labels, names.as_deref()).map(Some)
    }
}
