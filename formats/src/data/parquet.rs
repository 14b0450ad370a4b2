//! Parquet as Hugging Face stores image sets: a column of picture files, and one of labels.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use lockstep_common::{Dataset, limits};
use parquet::data_type::ByteArray;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use super::picture_set;

/// The Parquet library panics on some damaged files. It runs on a thread of this name, whose panic
/// becomes an error, so a panic hook should ignore that thread.
pub const GUARDED_THREAD: &str = "parquet";

const LABEL_NAMES: [&str; 3] = ["label", "labels", "class"];

/// `files` are the parts of one split, in order.
pub(crate) fn read(files: impl Iterator<Item = Result<Vec<u8>>> + Send) -> Result<Dataset> {
    let (pictures, labels) = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name(GUARDED_THREAD.to_owned());
        let reading = thread.spawn_scoped(scope, || read_rows(files))?;
        reading.join().ok().context("the Parquet file is damaged")?
    })?;
    let file = |row: usize| Ok(pictures[row].data().to_vec());
    let images = picture_set::decode_all(pictures.len(), |row| format!("row {}", row + 1), file)?;
    // Hugging Face gives every row the label -1 where the labels are withheld.
    if labels.iter().all(|label| label == "-1") { Ok(images) } else { images.with_labels(&labels) }
}

fn read_rows(
    files: impl Iterator<Item = Result<Vec<u8>>>,
) -> Result<(Vec<ByteArray>, Vec<String>)> {
    let (mut pictures, mut labels, mut unpacked) = (Vec::new(), Vec::new(), 0u64);
    for bytes in files {
        let file = SerializedFileReader::new(Bytes::from(bytes?))
            .context("the Parquet file is damaged or cut off")?;
        for group in file.metadata().row_groups() {
            // A row takes about 64 bytes in memory, however well it is compressed.
            let (bytes, rows) = (group.total_byte_size() as u64, group.num_rows() as u64);
            unpacked = unpacked.saturating_add(bytes).saturating_add(rows.saturating_mul(64));
        }
        let limit = limits::FILE_BYTES;
        ensure!(unpacked <= limit, "it unpacks past the limit of {limit} bytes");
        for row in file.get_row_iter(None)? {
            let (columns, number) = (row?.into_columns(), pictures.len() + 1);
            let mut fields = columns.iter().flat_map(|(_, field)| match field {
                Field::Group(parts) => parts.get_column_iter().map(|(_, part)| part).collect(),
                field => vec![field],
            });
            let picture = fields.find(|field| matches!(field, Field::Bytes(_)));
            let Some(Field::Bytes(picture)) = picture else {
                bail!("row {number} has no picture; expected the columns `image.bytes` and `label`")
            };
            pictures.push(picture.clone());
            match columns.iter().find(|(name, _)| LABEL_NAMES.contains(&name.as_str())) {
                Some((_, Field::Null)) => bail!("row {number} has no label"),
                Some((_, Field::Str(name))) => labels.push(name.clone()),
                Some((_, field)) => labels.push(field.to_string()),
                None => {}
            }
        }
    }
    Ok((pictures, labels))
}
