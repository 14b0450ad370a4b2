//! A job's state, in shared memory that every worker on the coordinator's host reads.
//!
//! The update works on the state where it lies, so publishing it copies nothing. A buffer is written
//! only while nothing else refers to it, and is otherwise copied first. The coordinator keeps a
//! reference for each worker that owes it an answer, so a late one never sees its parameters change.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use lockstep_common::{Line, Tensor};
use memmap2::{MmapOptions, MmapRaw};

use super::descriptors::{FileChannel, fill_with_zeros};

/// A worker keeps so many buffers mapped. A job uses more only while several workers are late.
const MAPPINGS_KEPT: usize = 4;

/// One job's buffers. There is one for each state that is in use, and at most one to spare.
pub struct Publisher {
    folder: Option<PathBuf>,
    lines: usize,
    buffers: Mutex<Vec<Arc<Buffer>>>,
    /// How often a buffer has been wanted since one could last be made.
    failures: AtomicU64,
}

/// Lends a buffer to a tensor. Each buffer is lent to one at a time, and its clones.
struct Published(Arc<Buffer>);

struct Buffer {
    /// No other in this process has the same.
    number: u64,
    file: File,
    memory: Mapping,
}

/// The buffers that a worker has mapped, to read.
pub(super) struct Reader {
    channel: FileChannel,
    tensors: VecDeque<(u64, Tensor)>,
}

struct Mapping(MmapRaw);

impl Publisher {
    /// Each buffer has so many lines. Without a folder, nothing is published.
    pub fn new(folder: Option<PathBuf>, lines: usize) -> Self {
        Self { folder, lines, buffers: Mutex::default(), failures: AtomicU64::new(0) }
    }

    /// Lets `change` write the tensor, and after it the rest of its buffer, which only `change`
    /// ever writes. If there is no room in shared memory, there is no such rest.
    pub fn change<T>(
        &self,
        tensor: &mut Tensor,
        change: impl FnOnce(&mut [Line], &mut [Line]) -> T,
    ) -> T {
        let own = self.buffer_of(tensor).filter(|_| tensor.is_unique());
        let (lines, is_in_place) = (tensor.len(), own.is_some());
        let Some(buffer) = own.or_else(|| self.unused_buffer()).or_else(|| self.add_buffer())
        else {
            return change(tensor.make_mut(), &mut []);
        };
        // SAFETY: any bits are valid floats. Either nothing refers to the buffer, or only `tensor`
        // does, which is borrowed and then not read. `buffer` keeps other calls from taking it.
        let (values, rest) = unsafe { &mut *buffer.memory.lines() }.split_at_mut(lines);
        if !is_in_place {
            values.copy_from_slice(tensor);
        }
        let result = change(values, rest);
        *tensor = Tensor::lent(Published(buffer)).slice(0..lines);
        result
    }

    /// Hands over the buffer that starts with this tensor, if there is one. Returns its number, and
    /// its length in lines.
    pub(super) fn hand_over(&self, tensor: &Tensor, to: &FileChannel) -> Option<(u64, usize)> {
        let buffer = self.buffer_of(tensor)?;
        to.send(&buffer.file).ok().map(|()| (buffer.number, self.lines))
    }

    fn buffer_of(&self, tensor: &Tensor) -> Option<Arc<Buffer>> {
        let starts = |buffer: &&Arc<Buffer>| buffer.memory.0.as_ptr() == tensor.as_ptr().cast();
        self.buffers().iter().find(starts).cloned()
    }

    /// Any further ones that are unused are freed.
    fn unused_buffer(&self) -> Option<Arc<Buffer>> {
        let mut buffers = self.buffers();
        let unused = buffers.extract_if(.., |buffer| Arc::get_mut(buffer).is_some()).last();
        buffers.extend(unused.clone());
        unused
    }

    /// Running out of room is slow, so it tries again only after 1, 2, 4... further updates.
    fn add_buffer(&self) -> Option<Arc<Buffer>> {
        let is_due = (self.failures.fetch_add(1, Ordering::Relaxed) + 1).is_power_of_two();
        let folder = self.folder.as_ref().filter(|_| is_due)?;
        let buffer = Arc::new(Buffer::create(folder, self.lines).ok()?);
        self.failures.store(0, Ordering::Relaxed);
        self.buffers().push(buffer.clone());
        Some(buffer)
    }

    fn buffers(&self) -> MutexGuard<'_, Vec<Arc<Buffer>>> {
        self.buffers.lock().expect("a panic ends the process")
    }
}

impl AsRef<[Line]> for Published {
    fn as_ref(&self) -> &[Line] {
        self.0.memory.as_ref()
    }
}

impl Buffer {
    fn create(folder: &Path, lines: usize) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let file = fill_with_zeros(tempfile::tempfile_in(folder)?, (lines * Line::BYTES) as u64)?;
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        Ok(Self { number, memory: Mapping(MmapRaw::map_raw(&file)?), file })
    }
}

/// A worker that has nothing to do may still have the buffer mapped, which would keep its memory.
#[cfg(target_os = "linux")]
impl Drop for Buffer {
    fn drop(&mut self) {
        use rustix::fs::{FallocateFlags, fallocate};

        let (flags, bytes) =
            (FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, self.memory.0.len());
        // If this fails, the memory is freed once the last worker lets go.
        let _ = fallocate(&self.file, flags, 0, bytes as u64);
    }
}

impl Reader {
    pub fn new(channel: FileChannel) -> Self {
        Self { channel, tensors: VecDeque::new() }
    }

    /// The file comes each time, so the coordinator need not know which ones a worker has kept.
    pub fn read(&mut self, number: u64, lines: usize) -> Result<Tensor> {
        let file = self.channel.receive().context("cannot open the published parameters")?;
        let place = self.tensors.iter().position(|&(kept, _)| kept == number);
        let tensor = match place.and_then(|place| self.tensors.remove(place)) {
            Some((_, tensor)) => tensor,
            None => Tensor::lent(Mapping(MmapOptions::new().map_raw_read_only(&file)?)),
        };
        ensure!(tensor.len() == lines, "the published parameters have not the size that was named");
        self.tensors.push_front((number, tensor.clone()));
        self.tensors.truncate(MAPPINGS_KEPT);
        Ok(tensor)
    }

    pub fn unmap(&mut self) {
        self.tensors.clear();
    }
}

impl Mapping {
    fn lines(&self) -> *mut [Line] {
        std::ptr::slice_from_raw_parts_mut(self.0.as_mut_ptr().cast(), self.0.len() / Line::BYTES)
    }
}

impl AsRef<[Line]> for Mapping {
    fn as_ref(&self) -> &[Line] {
        // SAFETY: the mapping is page-aligned, and any bits are valid floats. It is not written
        // while the coordinator would take an answer from whoever reads it.
        unsafe { &*self.lines() }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn lines<const N: usize>(values: [f32; N]) -> Vec<Line> {
        values.map(|value| Line([value; 16])).to_vec()
    }

    #[test]
    fn a_buffer_is_written_only_while_nothing_else_refers_to_it_and_has_no_name() {
        let (folder, (ours, theirs)) = (tempfile::tempdir().unwrap(), UnixStream::pair().unwrap());
        let publisher = Publisher::new(Some(folder.path().to_owned()), 3);
        let [channel, theirs] = [ours, theirs].map(|socket| FileChannel::new(socket).unwrap());
        let mut reader = Reader::new(theirs);
        let mut publish = |state: &mut Tensor, value: f32| {
            publisher.change(state, |values, rest| {
                (values[0], rest[0]) = (Line([value; 16]), Line([-value; 16]));
            });
            let (number, lines) = publisher.hand_over(state, &channel).unwrap();
            (number, reader.read(number, lines).unwrap())
        };
        let mut state = lines([0.0, 9.0]).into();
        let first = publish(&mut state, 1.0);
        assert_eq!(publish(&mut state, 2.0).0, first.0);

        let kept = state.slice(0..1);
        let second = publish(&mut state, 3.0);
        assert_eq!(*first.1, lines([2.0, 9.0, -2.0]));
        assert_eq!(*second.1, lines([3.0, 9.0, -3.0]));
        drop(kept);
        let _kept = state.clone();
        assert_eq!(publish(&mut state, 4.0).0, first.0);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        assert!(reader.read(first.0, 3).is_err(), "no file was sent");
        drop((state, _kept, publisher));
        #[cfg(target_os = "linux")]
        assert_eq!(*second.1, lines([0.0; 3]), "its memory is freed though it is still mapped");
    }

    #[test]
    fn without_room_in_shared_memory_the_tensor_is_changed_where_it_is() {
        let publisher = Publisher::new(Some("/no/such/folder".into()), 3);
        let mut state = lines([0.0, 9.0]).into();
        publisher
            .change(&mut state, |values, rest| values[0] = Line([rest.len() as f32 + 1.0; 16]));
        assert_eq!(*state, lines([1.0, 9.0]));
    }
}
