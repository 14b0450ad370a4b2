//! A table with one image per row, as people and spreadsheets save it.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};
use lockstep_common::{Dataset, Shape, limits};
use rayon::prelude::*;
use unicode_normalization::UnicodeNormalization;

use crate::pixels::{self, Code};

const LABEL_NAMES: [&str; 8] =
    ["label", "labels", "class", "target", "y", "digit", "category", "lbl"];
const INDEX_NAMES: [&str; 6] = ["", "unnamed: 0", "index", "id", "imageid", "image_id"];

/// How many rows are looked at to find the table under a title.
const FIRST_ROWS: usize = 20;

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

/// What one thread has read.
#[derive(Default)]
struct Rows {
    codes: Vec<Code>,
    labels: Vec<String>,
    starts: Vec<usize>,
}

pub(crate) fn read(bytes: &[u8], given: Option<Shape>) -> Result<Dataset> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let table = Table::survey(text.as_bytes(), given)?;
    let shape = pixels::unflatten(table.pixels.len(), given)?;
    shape.check(1)?;

    let parts: Vec<Result<Rows>> = table
        .cuts()
        .par_windows(2)
        .map(|cut| {
            table.read_plain(cut[0], cut[1]).map_or_else(|| table.read_rows(cut[0], cut[1]), Ok)
        })
        .collect();
    let parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
    let starts: Vec<usize> = parts.iter().flat_map(|part| &part.starts).copied().collect();
    let place =
        |index| table.place(starts[index / shape.pixels()], table.pixels[index % shape.pixels()]);
    let codes: Vec<&[Code]> = parts.iter().map(|part| &part.codes[..]).collect();
    let images = pixels::images(shape, pixels::decode(&codes, place)?)?;
    let Some(column) = table.label else { return Ok(images) };
    let labels: Vec<&String> = parts.iter().flat_map(|part| &part.labels).collect();
    if let Some((row, unlike)) = stray_label(&labels) {
        bail!("{}: the label {:?} {unlike}", table.place(starts[row], column), labels[row]);
    }
    let data = images.with_labels(&labels)?;
    let last_pixels = || (0..data.len()).map(|index| data.image(index)[shape.pixels() - 1]);
    ensure!(
        table.label != Some(0)
            || data.names() != ["0"]
            || last_pixels().min() == last_pixels().max(),
        "the first column is always 0 and the last is not, so the label seems to be last; \
         add a header that names it `label`"
    );
    Ok(data)
}

impl<'a> Table<'a> {
    /// Finds the delimiter, the header and what each column is, from the first rows.
    fn survey(text: &'a [u8], given: Option<Shape>) -> Result<Self> {
        let lines =
            text.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.trim_ascii().is_empty());
        let longest =
            lines.take(FIRST_ROWS).max_by_key(|line| line.len()).context("it is empty")?;
        ensure!(!longest.contains(&0), "it is not a data file of a known kind");
        ensure!(
            longest.len() <= 32 * limits::IMAGE_PIXELS,
            "a line is past the limit for an image"
        );
        let count = |delimiter: u8| longest.iter().filter(|&&byte| byte == delimiter).count();
        // A decimal comma, or a space after a delimiter, comes about as often as the delimiter.
        let most = b"\t;|, ".map(count).into_iter().max().unwrap_or_default();
        let delimiter =
            b"\t;|, ".iter().copied().find(|&byte| 3 * count(byte) > most).unwrap_or(b',');

        let filled =
            |row: &ByteRecord| row.iter().filter(|cell| !cell.trim_ascii().is_empty()).count();
        let rows =
            reader(text, delimiter).into_byte_records().flatten().filter(|row| filled(row) > 0);
        let rows: Vec<ByteRecord> = rows.take(FIRST_ROWS).collect();
        let widest = rows.iter().map(filled).max().unwrap_or_default();
        ensure!(widest > 1, "it is not a table of pixels, nor a data file of another known kind");
        // A title is a few words. A row of numbers is data, however short.
        let is_title =
            |row: &&ByteRecord| 2 * filled(row) < widest && row.iter().flat_map(number).count() < 2;
        let mut rows = rows.iter().skip_while(is_title).peekable();
        let header = rows.next_if(|row| is_header(row));
        let first = rows.next().context("it has a header, but no rows")?;

        let columns = used_length(header.unwrap_or(first));
        let names: Vec<String> =
            header.into_iter().flatten().take(columns).map(column_name).collect();
        let is_named = |column: usize, list: &[&str]| {
            names.get(column).is_some_and(|name| list.contains(&&**name))
        };
        let mut label = (0..columns).find(|&column| is_named(column, &LABEL_NAMES));
        let is_text = |column: usize| {
            let cells = std::iter::once(first)
                .chain(rows.clone())
                .map(|row| row.get(column).unwrap_or_default());
            let has_pixel_name =
                names.get(column).is_some_and(|name| name.contains(char::is_numeric));
            !has_pixel_name && cells.clone().all(|cell| number(cell).is_none())
        };
        let others =
            (0..columns).filter(|&column| Some(column) != label && !is_named(column, &INDEX_NAMES));
        let (texts, mut pixels): (Vec<usize>, Vec<usize>) =
            others.partition(|&column| is_text(column));

        let fits = |count: usize| count > 0 && pixels::unflatten(count, given).is_ok();
        if label.is_none() && !fits(pixels.len()) && fits(pixels.len().saturating_sub(1)) {
            // Pixels' names have numbers in them.
            let is_odd = |&column: &usize| {
                names.get(column).is_some_and(|name| !name.contains(char::is_numeric))
            };
            label = Some(pixels.remove(pixels.iter().position(is_odd).unwrap_or(0)));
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

    /// Where to cut the rows into a part per thread. A quoted cell may hold a line break.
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

    /// The usual table, with only bytes in plain digits, needs no CSV parser. `None` for any other.
    fn read_plain(&self, from: usize, to: usize) -> Option<Rows> {
        // A cell takes at least two bytes.
        let mut rows = Rows { codes: Vec::with_capacity((to - from) / 2), ..Rows::default() };
        let (mut cells, mut start) = (Vec::<Code>::with_capacity(self.columns), from);
        let (mut value, mut is_empty): (Code, _) = (0, true);
        for (place, &byte) in (from..).zip(self.text[from..to].iter().chain(b"\n")) {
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
                rows.starts.push(std::mem::replace(&mut start, place));
                cells.clear();
            }
        }
        Some(rows)
    }

    fn read_rows(&self, from: usize, to: usize) -> Result<Rows> {
        let (mut reader, mut row) =
            (reader(&self.text[from..to], self.delimiter), ByteRecord::new());
        let mut rows = Rows::default();
        while reader.read_byte_record(&mut row)? {
            let start = from + row.position().map_or(0, |position| position.byte() as usize);
            let (found, columns) = (used_length(&row), self.columns);
            if found == 0 {
                continue;
            }
            ensure!(
                row.len() >= columns && found <= columns,
                "{}: expected {columns} cells in the row, found {found}",
                self.place(start, found.min(columns))
            );
            for &column in &self.pixels {
                match code(&row[column]) {
                    Some(code) => rows.codes.push(code),
                    None => bail!(
                        "{} is {}; {}",
                        self.place(start, column),
                        quote(&row[column]),
                        pixels::EXPECTED
                    ),
                }
            }
            if let Some(column) = self.label {
                ensure!(
                    !row[column].trim_ascii().is_empty(),
                    "{}: the label is empty",
                    self.place(start, column)
                );
                rows.labels.push(class_name(&row[column]));
            }
            rows.starts.push(start);
        }
        Ok(rows)
    }

    /// A row starts before the line breaks that lead up to it.
    fn place(&self, start: usize, column: usize) -> String {
        let breaks = self.text[start..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let count =
            |wanted: u8| self.text[..start + breaks].iter().filter(|&&byte| byte == wanted).count();
        format!("line {}, column {}", 1 + count(b'\n').max(count(b'\r')), column + 1)
    }
}

fn reader(text: &[u8], delimiter: u8) -> Reader<&[u8]> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

/// Without the empty cells at its end.
fn used_length(row: &ByteRecord) -> usize {
    row.len() - row.iter().rev().take_while(|cell| cell.trim_ascii().is_empty()).count()
}

/// Mostly words, or the numbers 0, 1, 2 and so on that pandas gives to columns without names.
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
fn code(cell: &[u8]) -> Option<Code> {
    let digit = |byte: u8| Code::from(byte - b'0');
    match *cell {
        [a @ b'0'..=b'9'] => Some(digit(a)),
        [a @ b'0'..=b'9', b @ b'0'..=b'9'] => Some(digit(a) * 10 + digit(b)),
        [a @ b'0'..=b'9', b @ b'0'..=b'9', c @ b'0'..=b'9'] => {
            Some(digit(a) * 100 + digit(b) * 10 + digit(c)).filter(|&value| value < 256)
        }
        _ => pixels::encode(number(cell)?),
    }
}

fn number(cell: &[u8]) -> Option<f64> {
    let text = str::from_utf8(cell).ok()?.trim().trim_matches('"');
    text.parse()
        .or_else(|_| text.replacen(',', ".", 1).parse())
        .ok()
        .filter(|value: &f64| value.is_finite())
}

/// A slip in one cell must not become a class of its own. Returns its row, and what is odd.
fn stray_label(labels: &[&String]) -> Option<(usize, String)> {
    let is_word = |label: &&String| number(label.as_bytes()).is_none();
    if labels.iter().copied().filter(is_word).count() * 10 <= labels.len() {
        return Some((
            labels.iter().position(is_word)?,
            "is not a number, as the others are".to_owned(),
        ));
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
