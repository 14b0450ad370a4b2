//! How a route cuts the model into parts, which the coordinator and every member must agree on.

use std::ops::Range;

use lockstep_common::Line;

use crate::transport::framing::CHUNK_BYTES;

/// A smaller part would cost more as a message than as bytes.
const MIN_PART_LINES: usize = (8 << 10) / Line::BYTES;
/// An adder passes a part on only once it has all of it. With this many parts each, that delay is
/// a small share of the round.
const PARTS_PER_ADDER: usize = 32;

/// Parts of equal length, to within a line. None is empty.
#[derive(Clone, Copy)]
pub struct EvenCut {
    lines: usize,
    parts: usize,
}

impl EvenCut {
    /// `None` unless each part has a line, and fits one message.
    pub fn new(lines: usize, parts: usize) -> Option<Self> {
        (Self::fewest_parts(lines)..=lines).contains(&parts).then_some(Self { lines, parts })
    }

    /// Gives each adder as many parts as any other, unless the model has too few lines for that.
    pub fn for_adders(lines: usize, adders: usize) -> Self {
        let each = (lines / adders / MIN_PART_LINES).clamp(1, PARTS_PER_ADDER);
        let each = each.max(Self::fewest_parts(lines).div_ceil(adders));
        Self { lines, parts: lines.min(each * adders) }
    }

    pub fn parts(self) -> usize {
        self.parts
    }

    pub fn lines_of(self, part: usize) -> Range<usize> {
        part * self.lines / self.parts..(part + 1) * self.lines / self.parts
    }

    /// The part that has exactly these lines.
    pub fn find(self, first_line: u64, lines: usize) -> Option<usize> {
        let first = usize::try_from(first_line).ok().filter(|&first| first < self.lines)?;
        let part = (first * self.parts).div_ceil(self.lines);
        (self.lines_of(part) == (first..first + lines)).then_some(part)
    }

    fn fewest_parts(lines: usize) -> usize {
        lines.div_ceil(CHUNK_BYTES / Line::BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_fit_a_message_and_are_found_again() {
        for lines in [1, 2, 15, 4097, 33_600, 6_250_001] {
            for adders in [1, 2, 3, 16, 1024] {
                let parts = EvenCut::for_adders(lines, adders).parts();
                let cut = EvenCut::new(lines, parts).unwrap();
                assert_eq!((cut.lines_of(0).start, cut.lines_of(parts - 1).end), (0, lines));
                for (part, range) in (0..parts).map(|part| (part, cut.lines_of(part))) {
                    assert!((1..=CHUNK_BYTES / Line::BYTES).contains(&range.len()));
                    assert_eq!(cut.find(range.start as u64, range.len()), Some(part));
                    assert_eq!(cut.find(range.start as u64, range.len() + 1), None);
                }
                assert_eq!(cut.find(u64::MAX, 1), None);
            }
        }
    }
}
