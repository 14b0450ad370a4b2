//! JSON files that carry their own checksum, so that a flipped bit is never taken for a value.

use std::path::Path;

use anyhow::{Context, Result};
use lockstep_files as files;
use lockstep_jobs::sha256;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// Far more than a ticket, a sweep or a history of a thousand epochs takes.
pub(super) const JSON_BYTES: u64 = 4 << 20;

/// The file could be read, and is not what was written.
#[derive(Debug, thiserror::Error)]
#[error("it is damaged")]
pub(super) struct Damaged;

#[derive(Serialize, Deserialize)]
struct Sealed<'a> {
    sha256: String,
    #[serde(borrow)]
    content: &'a RawValue,
}

pub(super) fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let content = serde_json::value::to_raw_value(value)?;
    let bytes = serde_json::to_vec(&Sealed { sha256: sha256(content.get()), content: &content })?;
    files::write_if_changed(path, &bytes)
}

/// `None` if there is no such file.
pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let unseal = |bytes: Vec<u8>| {
        let sealed: Sealed = serde_json::from_slice(&bytes).map_err(|_| Damaged)?;
        let content = Some(sealed.content.get()).filter(|text| sha256(text) == sealed.sha256);
        serde_json::from_str(content.ok_or(Damaged)?).map_err(|_| Damaged)
    };
    let value = files::read_if_exists(path, JSON_BYTES)?.map(unseal).transpose();
    value.with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        assert_eq!(read::<(f64, String)>(&path).unwrap(), None);
        write(&path, &(0.25, "text")).unwrap();
        assert_eq!(read(&path).unwrap(), Some((0.25, "text".to_owned())));

        let whole = std::fs::read(&path).unwrap();
        for place in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[place] ^= 1 << (place % 8);
            for bytes in [&flipped[..], &whole[..place]] {
                std::fs::write(&path, bytes).unwrap();
                assert!(read::<(f64, String)>(&path).unwrap_err().is::<Damaged>(), "{place}");
            }
        }
    }
}
