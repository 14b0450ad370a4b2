//! Unpacks gzip. Browsers unpack downloads without renaming them, so only the content can tell.

use std::borrow::Cow;
use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, ensure};
use flate2::bufread::MultiGzDecoder;
use lockstep_common::limits;

const MAGIC: &[u8] = &[0x1f, 0x8b];
/// After unpacking this much, the whole file's length is measured before any more is kept. So a
/// file that is past the limit never takes more memory than this.
const UNMEASURED_BYTES: u64 = 256 << 20;

/// The stream's content, unpacked if it is gzipped.
pub fn stream<'a>(mut file: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    let is_gzip = file.fill_buf()?.starts_with(MAGIC);
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
}

/// A file's content, unpacked if it is gzipped.
pub fn unpack(stored: &[u8]) -> Result<Cow<'_, [u8]>> {
    if !stored.starts_with(MAGIC) {
        return Ok(stored.into());
    }
    let (damaged, limit) = ("the gzip file is damaged or cut off", limits::FILE_BYTES);
    let (mut decoder, mut bytes) = (MultiGzDecoder::new(stored), Vec::new());
    decoder.by_ref().take(UNMEASURED_BYTES).read_to_end(&mut bytes).context(damaged)?;
    if bytes.len() as u64 == UNMEASURED_BYTES {
        let mut whole = MultiGzDecoder::new(stored).take(limit + 1);
        let length = io::copy(&mut whole, &mut io::sink()).context(damaged)?;
        ensure!(length <= limit, "it unpacks past the limit of {limit} bytes");
        bytes.reserve_exact(length as usize - bytes.len());
        decoder.read_to_end(&mut bytes)?;
    }
    Ok(bytes.into())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_file_that_must_be_measured_is_still_unpacked_whole() {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(&vec![7; UNMEASURED_BYTES as usize / 16]).unwrap();
        let member = encoder.finish().unwrap();
        for members in [16, 17] {
            let length = unpack(&member.repeat(members)).unwrap().len();
            assert_eq!(length, members * UNMEASURED_BYTES as usize / 16);
        }
    }
}
