//! From numbers to pixels. A file has either whole ones from 0 to 255, or fractions of 1.

use anyhow::{Result, bail, ensure};
use lockstep_common::{Dataset, Shape};

/// A pixel's value, until we know whether its file has fractions. A whole number is its own code.
/// The code of a fraction is `FRACTION` plus the byte that it stands for.
pub(crate) type Code = u16;
const FRACTION: Code = 256;

pub(crate) const EXPECTED: &str = "a pixel is a whole number from 0 to 255, or a fraction of 1";

pub(crate) fn encode(value: f64) -> Option<Code> {
    if f64::from(value as u8) == value {
        Some(value as Code)
    } else {
        (0.0..1.0).contains(&value).then(|| FRACTION + (value * 255.0 + 0.5) as Code)
    }
}

/// Turns a whole file's codes into bytes. A 1 means 255 if the file has fractions. `locate` says
/// where the number at an index is, for a message.
pub(crate) fn decode(parts: &[&[Code]], locate: impl Fn(usize) -> String) -> Result<Vec<u8>> {
    let codes = || parts.iter().copied().flatten();
    let all_bits = parts.iter().map(|part| part.iter().fold(0, |all, code| all | code));
    let has_fractions = all_bits.fold(0, |all, bits| all | bits) >= FRACTION;
    if has_fractions && let Some(whole) = codes().position(|code| (2..FRACTION).contains(code)) {
        let fraction = codes().position(|&code| code >= FRACTION).unwrap_or_default();
        bail!("{} is a fraction, but {} is above 1; {EXPECTED}", locate(fraction), locate(whole));
    }
    let one = if has_fractions { 255 } else { 1 };
    let mut bytes = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
    for part in parts {
        bytes.extend(part.iter().map(|&code| if code == 1 { one } else { code as u8 }));
    }
    Ok(bytes)
}

/// Makes a data set of the bytes. If they are all 0 or 1, they mean black and white.
pub(crate) fn images(shape: Shape, mut bytes: Vec<u8>) -> Result<Dataset> {
    if bytes.iter().all(|&byte| byte <= 1) {
        bytes.iter_mut().for_each(|byte| *byte *= 255);
    }
    Dataset::unlabelled(shape, bytes)
}

/// The shape of an image stored as a flat row. Only a grey square can be told by its length.
pub(crate) fn unflatten(pixels: usize, given: Option<Shape>) -> Result<Shape> {
    let shape = given.unwrap_or(Shape::grey(pixels.isqrt(), pixels.isqrt()));
    let fits = shape.pixels() == pixels;
    ensure!(fits || given.is_none(), "rows of {pixels} pixels are no images of {shape}");
    ensure!(fits, "{pixels} values are no square image; give the size with --shape, as in 32x32x3");
    Ok(shape)
}
