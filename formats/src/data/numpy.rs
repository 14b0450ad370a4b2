//! NumPy's files: npy holds one array, and npz is a zip file of those.

use std::io::{Cursor, Read, Write};

use anyhow::{Context, Result, ensure};
use ndarray::ArrayViewD;
use ndarray_npy::{WritableElement, WriteNpyExt, npy::header::Header};
use zip::{ZipWriter, write::SimpleFileOptions};

use super::array::{Array, Element};

pub struct NpzWriter(ZipWriter<Cursor<Vec<u8>>>);

pub fn read_npy(mut stream: impl Read, max_bytes: u64) -> Result<Array> {
    // The library's parser recurses, so a long header could overflow the stack. Real ones are short.
    let header =
        Header::from_reader(&mut stream.by_ref().take(512)).context("its header is damaged")?;
    let element =
        Element::parse(header.type_descriptor.as_string().context("it has named fields")?)?;
    let length = element.bytes_of(&header.shape)?;
    ensure!(length as u64 <= max_bytes, "its {length} bytes are past the limit of {max_bytes}");
    let array = Array::read(header.shape, element, stream)?;
    Ok(if header.layout.is_fortran() { array.into_row_major() } else { array })
}

impl NpzWriter {
    pub fn new() -> Self {
        Self(ZipWriter::new(Cursor::default()))
    }

    pub fn add(&mut self, name: &str, array: ArrayViewD<impl WritableElement>) -> Result<()> {
        let options = SimpleFileOptions::default().large_file(true).compression_level(Some(2));
        self.0.start_file(format!("{name}.npy"), options)?;
        Ok(array.write_npy(&mut self.0)?)
    }

    pub fn add_text(&mut self, name: &str, text: &str) -> Result<()> {
        self.0.start_file(name, SimpleFileOptions::default())?;
        Ok(self.0.write_all(text.as_bytes())?)
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(self.0.finish()?.into_inner())
    }
}
