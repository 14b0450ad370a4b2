//! Finds the NumPy arrays in a pickled dict. Nothing is executed: a call is only recorded, and
//! the few by which NumPy rebuilds an array are recognized afterwards.
//!
//! General pickle libraries drop a call's arguments, and with them an array's element type.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::array::{Array, Element};

/// A pickle of arrays has a few dozen objects for each. A pickle of plain lists has far more.
const MAX_INSTRUCTIONS: usize = 1_000_000;

const DAMAGED: &str = "the pickle is damaged or cut off";

/// An index into [`Pickle::objects`], so that no nesting or cycle needs recursion.
type Id = usize;

enum Object<'a> {
    Number(i64),
    /// Bytes, or a string in UTF-8.
    Text(&'a [u8]),
    /// A function or a class, by its name without the module.
    Global(&'a [u8]),
    /// A tuple, a list, or a dict's keys and values in turn.
    Items(Vec<Id>),
    /// A call that was never made. `state` and `items` are what the pickle adds to its result.
    Call {
        function: Id,
        arguments: Id,
        state: Option<Id>,
        items: Vec<Id>,
    },
    Other,
}

#[derive(Default)]
pub(crate) struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
    rest: &'a [u8],
}

impl<'a> Pickle<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut pickle = Self { rest: bytes, ..Self::default() };
        for _ in 0..MAX_INSTRUCTIONS {
            match pickle.take(1).context(DAMAGED)?[0] {
                b'.' => return Ok(pickle),
                code => pickle.step(code).context(DAMAGED)?,
            }
        }
        bail!("the pickle has too many objects; it should be a dict of NumPy arrays")
    }

    /// The keys of the dict, with their values.
    pub fn entries(&self) -> Result<Vec<(String, Id)>> {
        let entries = || {
            let dict = &self.objects[*self.stack.last()?];
            let (Object::Items(items) | Object::Call { items, .. }) = dict else { return None };
            let entry = |pair: &[Id]| {
                let name = self.text(pair[0]).filter(|name| name.len() < 1000)?;
                Some((String::from_utf8_lossy(name).into_owned(), *pair.get(1)?))
            };
            let entries: Vec<_> = items.chunks(2).map(entry).collect::<Option<_>>()?;
            (!entries.is_empty()).then_some(entries)
        };
        entries().context("the pickle is not a dict of NumPy arrays")
    }

    pub fn array(&self, id: Id) -> Result<Array> {
        let parts = || {
            let (sizes, dtype, is_column_major, data) = match self.call(id)? {
                (b"_reconstruct", _, &[_, sizes, dtype, order, data]) => {
                    (sizes, dtype, self.number(order)? != 0, data)
                }
                (b"_frombuffer", &[data, dtype, sizes, order], _) => {
                    (sizes, dtype, self.text(order)? == b"F", data)
                }
                _ => return None,
            };
            let (b"dtype", &[kind, ..], &[_, endianness, ..]) = self.call(dtype)? else {
                return None;
            };
            let element = [self.text(endianness)?, self.text(kind)?].concat();
            let sizes = self.items(sizes)?.iter().map(|&size| self.number(size)?.try_into().ok());
            let bytes = match self.call(data) {
                // Protocol 2 has no bytes, so they come as Latin-1 text.
                Some((b"encode", &[text, _], _)) => {
                    str::from_utf8(self.text(text)?).ok()?.chars().map(|c| c as u8).collect()
                }
                _ => self.text(data)?.to_vec(),
            };
            Some((sizes.collect::<Option<Vec<usize>>>()?, element, is_column_major, bytes))
        };
        let (sizes, element, is_column_major, bytes) =
            parts().context("it is not a NumPy array of numbers")?;
        let element = Element::parse(&String::from_utf8_lossy(&element[..element.len().min(20)]))?;
        let array = Array::new(sizes, element, bytes)?;
        Ok(if is_column_major { array.into_row_major() } else { array })
    }

    /// Runs one instruction of protocols 2 to 5. Their names are those in Python's `pickletools`.
    fn step(&mut self, code: u8) -> Result<()> {
        let object = match code {
            // PROTO, FRAME and READONLY_BUFFER change nothing here.
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            0x98 => return Ok(()),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'q' | b'r' | 0x94 => {
                // BINPUT, LONG_BINPUT and MEMOIZE remember the top object for BINGET, below.
                let key = match code {
                    0x94 => self.memo.len() as u64,
                    _ => self.unsigned(if code == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, *self.stack.last().context("nothing to remember")?);
                return Ok(());
            }
            b'h' | b'j' => {
                let key = self.unsigned(if code == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).context("nothing was remembered")?);
                return Ok(());
            }
            b'a' | b's' | b'e' | b'u' | b'b' => return self.put_into_top(code),
            b'N' => Object::Other,                                  // NONE
            b'G' => self.take(8).map(|_| Object::Other)?,           // BINFLOAT
            0x88 | 0x89 => Object::Number(i64::from(code == 0x88)), // NEWTRUE, NEWFALSE
            b'K' => Object::Number(self.unsigned(1)? as i64),       // BININT1
            b'M' => Object::Number(self.unsigned(2)? as i64),       // BININT2
            b'J' => Object::Number(i64::from(self.unsigned(4)? as i32)), // BININT
            0x8a => Object::Number(little_endian(self.length_prefixed(1)?) as i64), // LONG1
            b'U' | b'C' | 0x8c => Object::Text(self.length_prefixed(1)?), // Strings and bytes
            b'T' | b'B' | b'X' => Object::Text(self.length_prefixed(4)?),
            0x8d | 0x8e | 0x96 => Object::Text(self.length_prefixed(8)?),
            b')' | b']' | b'}' => Object::Items(Vec::new()), // An empty tuple, list or dict
            0x85..=0x87 => Object::Items(self.pop(usize::from(code - 0x84))?), // TUPLE1 to TUPLE3
            b't' => Object::Items(self.pop_to_mark()?),      // TUPLE
            b'c' => Object::Global(self.line().and_then(|_module| self.line())?), // GLOBAL
            0x93 => {
                let name = self.pop(2)?[1]; // STACK_GLOBAL
                Object::Global(self.text(name).context("a name is no text")?)
            }
            b'R' | 0x81 => {
                let ids = self.pop(2)?; // REDUCE, NEWOBJ
                Object::Call { function: ids[0], arguments: ids[1], state: None, items: Vec::new() }
            }
            _ => bail!("a dict of NumPy arrays has no instruction {code:#04x}"),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// APPEND, SETITEM, their plurals and BUILD add to the object below their operands.
    fn put_into_top(&mut self, code: u8) -> Result<()> {
        let new = match code {
            b'e' | b'u' => self.pop_to_mark()?,
            _ => self.pop(if code == b's' { 2 } else { 1 })?,
        };
        match self.stack.last().map(|&top| &mut self.objects[top]) {
            Some(Object::Call { state, .. }) if code == b'b' => *state = Some(new[0]),
            Some(Object::Items(items) | Object::Call { items, .. }) => items.extend(new),
            _ => bail!("nothing to put into"),
        }
        Ok(())
    }

    /// The function's name, its arguments, and the state if that is a tuple.
    fn call(&self, id: Id) -> Option<(&'a [u8], &[Id], &[Id])> {
        let Object::Call { function, arguments, state, .. } = self.objects[id] else { return None };
        let Object::Global(name) = self.objects[function] else { return None };
        let state = state.and_then(|state| self.items(state)).unwrap_or_default();
        Some((name, self.items(arguments)?, state))
    }

    fn items(&self, id: Id) -> Option<&[Id]> {
        if let Object::Items(items) = &self.objects[id] { Some(items) } else { None }
    }

    fn text(&self, id: Id) -> Option<&'a [u8]> {
        if let Object::Text(text) = self.objects[id] { Some(text) } else { None }
    }

    fn number(&self, id: Id) -> Option<i64> {
        if let Object::Number(number) = self.objects[id] { Some(number) } else { None }
    }

    fn pop(&mut self, count: usize) -> Result<Vec<Id>> {
        ensure!(count <= self.stack.len(), "too few objects");
        Ok(self.stack.split_off(self.stack.len() - count))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let mark = self.marks.pop().context("no mark")?;
        self.pop(self.stack.len().saturating_sub(mark))
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..count).context("it ends too soon")
    }

    fn unsigned(&mut self, bytes: usize) -> Result<u64> {
        self.take(bytes).map(little_endian)
    }

    /// Reads a length of `length_bytes`, and then that many bytes.
    fn length_prefixed(&mut self, length_bytes: usize) -> Result<&'a [u8]> {
        let length = self.unsigned(length_bytes)?;
        self.take(length as usize)
    }

    fn line(&mut self) -> Result<&'a [u8]> {
        let length = self.rest.iter().position(|&byte| byte == b'\n').unwrap_or(self.rest.len());
        Ok(&self.take(length + 1)?[..length])
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
