//! A table with one image per row, as people and spreadsheets save it.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};
use itertools::Itertools;
use lockstep_common::{Dataset, Shape, limits};
use rayon::prelude::*;
use unicode_normalization::UnicodeNormalization;

use super::pixels::{self, Code};

const LABEL_NAMES: [&str; 8] =
    ["label", "labels", "class", "target", "y", "digit", "category", "lbl"];
const INDEX_NAMES: [&str; 6] = ["", "unnamed: 0", "index", "id", "imageid", "image_id"];

/// The layout is detected from this many rows. They may start with a title above the table.
const FIRST_ROWS: usize = 20;
/// In the order of preference.
const DELIMITERS: [u8; 5] = *b"\t;|, ";

struct Table<'a> {
    text: &'a [u8],
    delimiter: u8,
    /// Where the first row of data starts.
    start: usize,
    columns: usize,
    /// The columns of the pixels.
    pixels: Vec<usize>,
    label: Option<usize>,
}

/// The rows of one part of the table.
#[derive(Default)]
struct Rows {
    codes: Vec<Code>,
    labels: Vec<String>,
    /// Where each row starts in the text.
    starts: Vec<usize>,
}

pub(crate) fn read(bytes: &[u8], given: Option<Shape>) -> Result<Dataset> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let table = Table::detect_layout(text.as_bytes(), given)?;
    let shape = pixels::unflatten(table.pixels.len(), given)?;
    shape.check(1)?;

    let read_part = |cut: &[usize]| {
        table.read_plain(cut[0], cut[1]).map_or_else(|| table.read_rows(cut[0], cut[1]), Ok)
    };
    // Collected in two steps, so that the error that is reported is the first in the file.
    let parts: Vec<Result<Rows>> = table.cuts().par_windows(2).map(read_part).collect();
    let parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
    let starts: Vec<usize> = parts.iter().flat_map(|part| &part.starts).copied().collect();
    let length = shape.pixels();
    let locate = |index| table.locate(starts[index / length], table.pixels[index % length]);
    let codes: Vec<&[Code]> = parts.iter().map(|part| &part.codes[..]).collect();
    let images = pixels::images(shape, pixels::decode(&codes, locate)?)?;
    let Some(column) = table.label else { return Ok(images) };
    let labels: Vec<&String> = parts.iter().flat_map(|part| &part.labels).collect();
    if let Some((row, fault)) = find_mistyped_label(&labels) {
        bail!("{}: the label {:?} {fault}", table.locate(starts[row], column), labels[row]);
    }
    let data = images.with_labels(&labels)?;
    let mut last_pixels = (0..data.len()).map(|index| data.image(index)[length - 1]);
    ensure!(
        table.label != Some(0) || data.names() != ["0"] || last_pixels.all_equal(),
        "the first column is always 0 and the last is not, so the label seems to be last; \
         add a header that names it `label`"
    );
    Ok(data)
}

impl<'a> Table<'a> {
    /// Finds the delimiter, the header and what each column is, from the first rows.
    fn detect_layout(text: &'a [u8], given: Option<Shape>) -> Result<Self> {
        let delimiter = detect_delimiter(text)?;
        let filled = |row: &ByteRecord| row.iter().filter(|cell| !is_blank(cell)).count();
        let rows = reader(text, delimiter).into_byte_records().flatten();
        let rows = rows.filter(|row| filled(row) > 0).take(FIRST_ROWS).collect_vec();
        let widest = rows.iter().map(filled).max().unwrap_or_default();
        ensure!(widest > 1, "it is not a table of pixels, nor a data file of another known kind");
        // A title is a few words. A row of numbers is data, however short.
        let is_title =
            |row: &&ByteRecord| 2 * filled(row) < widest && row.iter().flat_map(number).count() < 2;
        let mut rows = rows.iter().skip_while(is_title).peekable();
        let header = rows.next_if(|row| is_header(row));
        let first = rows.next().context("it has a header, but no rows")?;

        let columns = used_length(header.unwrap_or(first));
        let names = header.into_iter().flatten().take(columns).map(column_name).collect_vec();
        let is_named = |column: usize, list: &[&str]| {
            names.get(column).is_some_and(|name| list.contains(&&**name))
        };
        let mut label = (0..columns).find(|&column| is_named(column, &LABEL_NAMES));
        let has_digit_in_name =
            |column: usize| names.get(column).map(|name| name.contains(char::is_numeric));
        let is_text = |column: usize| {
            let mut rows = std::iter::once(first).chain(rows.clone());
            has_digit_in_name(column) != Some(true)
                && rows.all(|row| row.get(column).and_then(number).is_none())
        };
        let is_other = |&column: &usize| Some(column) != label && !is_named(column, &INDEX_NAMES);
        let others = (0..columns).filter(is_other);
        let (texts, mut pixels): (Vec<_>, Vec<_>) = others.partition(|&column| is_text(column));

        let fits = |count: usize| count > 0 && pixels::unflatten(count, given).is_ok();
        if label.is_none() && !fits(pixels.len()) && fits(pixels.len().saturating_sub(1)) {
            // One column is the label. Pixels' names have digits, so it is the first without any.
            let index = pixels.iter().position(|&column| has_digit_in_name(column) == Some(false));
            label = Some(pixels.remove(index.unwrap_or(0)));
        } else if let (None, None, &[column]) = (label, header, &texts[..]) {
            label = Some(column);
        }
        ensure!(
            label.is_some() || given.is_some() || fits(pixels.len()),
            "its {} columns of numbers are no square image, with or without a label; \
             give the size with --shape, as in 32x32x3",
            pixels.len()
        );
        let start = first.position().map_or(0, |position| position.byte() as usize);
        Ok(Self { text, delimiter, start, columns, pixels, label })
    }

    /// Where to cut the rows into parts that threads read. A table with quotes stays whole, since a
    /// quoted cell may hold a line break.
    fn cuts(&self) -> Vec<usize> {
        let (body, threads) = (&self.text[self.start..], rayon::current_num_threads());
        let parts = if body.contains(&b'"') { 1 } else { 4 * threads };
        let line_end = |part| {
            let rough = self.start + body.len() * part / parts;
            Some(rough + self.text[rough..].iter().position(|&byte| byte == b'\n')?)
        };
        let inner = (1..parts).filter_map(line_end);
        [self.start].into_iter().chain(inner).chain([self.text.len()]).collect()
    }

    /// The fast path, for rows that hold only whole numbers up to 255. `None` for any others.
    fn read_plain(&self, from: usize, to: usize) -> Option<Rows> {
        // A cell takes at least two bytes.
        let mut rows = Rows { codes: Vec::with_capacity((to - from) / 2), ..Rows::default() };
        let (mut cells, mut start) = (Vec::<Code>::with_capacity(self.columns), from);
        let (mut value, mut is_empty): (Code, _) = (0, true);
        for (offset, &byte) in (from..).zip(self.text[from..to].iter().chain(b"\n")) {
            if byte.is_ascii_digit() {
                (value, is_empty) = ((value * 10 + Code::from(byte - b'0')).min(256), false);
                continue;
            }
            let ends_line = byte == b'\n' || byte == b'\r';
            if is_empty && ends_line && cells.is_empty() {
                continue;
            } else if is_empty || value == 256 || !(ends_line || byte == self.delimiter) {
                return None;
            }
            cells.push(value);
            (value, is_empty) = (0, true);
            if ends_line {
                (cells.len() == self.columns).then_some(())?;
                rows.codes.extend(self.pixels.iter().map(|&column| cells[column]));
                rows.labels.extend(self.label.map(|column| cells[column].to_string()));
                rows.starts.push(std::mem::replace(&mut start, offset));
                cells.clear();
            }
        }
        Some(rows)
    }

    fn read_rows(&self, from: usize, to: usize) -> Result<Rows> {
        let mut reader = reader(&self.text[from..to], self.delimiter);
        let (mut row, mut rows) = (ByteRecord::new(), Rows::default());
        while reader.read_byte_record(&mut row)? {
            let start = from + row.position().map_or(0, |position| position.byte() as usize);
            let (found, columns) = (used_length(&row), self.columns);
            if found == 0 {
                continue;
            }
            ensure!(
                row.len() >= columns && found <= columns,
                "{}: expected {columns} cells in the row, found {found}",
                self.locate(start, found.min(columns))
            );
            for &column in &self.pixels {
                let Some(code) = pixel_code(&row[column]) else {
                    let (location, cell) = (self.locate(start, column), quote(&row[column]));
                    bail!("{location} is {cell}; {}", pixels::EXPECTED);
                };
                rows.codes.push(code);
            }
            if let Some(column) = self.label {
                let label = &row[column];
                ensure!(!is_blank(label), "{}: the label is empty", self.locate(start, column));
                rows.labels.push(class_name(label));
            }
            rows.starts.push(start);
        }
        Ok(rows)
    }

    /// Names a cell for a message. `start` may point at the line breaks before the cell's row.
    fn locate(&self, start: usize, column: usize) -> String {
        let breaks = self.text[start..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let count =
            |wanted: u8| self.text[..start + breaks].iter().filter(|&&byte| byte == wanted).count();
        format!("line {}, column {}", 1 + count(b'\n').max(count(b'\r')), column + 1)
    }
}

/// Decimal commas, or spaces after delimiters, are about as common as the delimiter itself. So this
/// takes the first candidate that is common in the longest line, and not the commonest.
fn detect_delimiter(text: &[u8]) -> Result<u8> {
    let lines = text.split(|byte| b"\r\n".contains(byte)).filter(|line| !is_blank(line));
    let longest = lines.take(FIRST_ROWS).max_by_key(|line| line.len()).context("it is empty")?;
    ensure!(!longest.contains(&0), "it is not a data file of a known kind");
    ensure!(longest.len() <= 32 * limits::IMAGE_PIXELS, "a line is past the limit for an image");
    let count = |delimiter: u8| longest.iter().filter(|&&byte| byte == delimiter).count();
    let highest = DELIMITERS.map(count).into_iter().max().unwrap_or_default();
    Ok(DELIMITERS.into_iter().find(|&byte| 3 * count(byte) > highest).unwrap_or(b','))
}

fn is_blank(text: &[u8]) -> bool {
    text.trim_ascii().is_empty()
}

fn reader(text: &[u8], delimiter: u8) -> Reader<&[u8]> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

/// The number of a row's cells, without the empty ones at its end.
fn used_length(row: &ByteRecord) -> usize {
    row.len() - row.iter().rev().take_while(|cell| is_blank(cell)).count()
}

/// A header has mostly words, or the numbers 0, 1, 2 and so on that pandas gives to unnamed columns.
fn is_header(row: &ByteRecord) -> bool {
    let numbers: Vec<f64> = row.iter().flat_map(number).collect();
    let counts_up = numbers.len() > 8 && numbers.windows(2).all(|pair| pair[1] == pair[0] + 1.0);
    2 * numbers.len() < used_length(row) || counts_up
}

/// `numpy.savetxt` starts its header with `#`.
fn column_name(cell: &[u8]) -> String {
    String::from_utf8_lossy(cell).trim_matches([' ', '\t', '#', '\'', '"']).to_lowercase()
}

#[inline]
fn pixel_code(cell: &[u8]) -> Option<Code> {
    // Most cells are a few digits, which need no float parser.
    if !(1..=3).contains(&cell.len()) || !cell.iter().all(u8::is_ascii_digit) {
        return pixels::encode(number(cell)?);
    }
    let value = cell.iter().fold(0, |value, digit| value * 10 + Code::from(digit - b'0'));
    (value < 256).then_some(value)
}

fn number(cell: &[u8]) -> Option<f64> {
    let text = str::from_utf8(cell).ok()?.trim().trim_matches('"');
    let value: f64 = text.parse().or_else(|_| text.replacen(',', ".", 1).parse()).ok()?;
    value.is_finite().then_some(value)
}

/// Finds a label that looks like a typo, which would become a class of its own. Returns its row,
/// and what is wrong with it.
fn find_mistyped_label(labels: &[&String]) -> Option<(usize, String)> {
    let is_word = |label: &&String| number(label.as_bytes()).is_none();
    if labels.iter().copied().filter(is_word).count() * 10 <= labels.len() {
        let row = labels.iter().position(is_word)?;
        return Some((row, "is not a number, as the others are".to_owned()));
    }
    let mut spellings = HashMap::new();
    labels.iter().enumerate().find_map(|(row, &label)| {
        // `A` and `a` are two classes where letters are classified.
        let key = label.trim_end_matches('.').to_lowercase();
        let first = *spellings.entry(key).or_insert(label);
        (first != label && label.chars().count() > 1)
            .then(|| (row, format!("is also spelled {first:?}")))
    })
}

/// `5.0` is the class `5`. An apostrophe in front is how a spreadsheet keeps a cell as text.
fn class_name(cell: &[u8]) -> String {
    match number(cell) {
        Some(value) if value.fract() == 0.0 && value.abs() < 1e15 => (value as i64).to_string(),
        _ => String::from_utf8_lossy(cell).trim().trim_matches('\'').nfkc().collect(),
    }
}

fn quote(cell: &[u8]) -> String {
    match cell.trim_ascii() {
        [] => "empty".to_owned(),
        cell => format!("{:?}", String::from_utf8_lossy(&cell[..cell.len().min(40)])),
    }
}
