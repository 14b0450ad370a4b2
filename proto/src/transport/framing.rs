//! How a tensor travels with its message: through shared memory if there is room, else in chunks.

use anyhow::{Context, Result, ensure};
use bytemuck::pod_read_unaligned;
use bytes::Bytes;
use lockstep_common::{Line, Tensor};

use super::descriptors::FileChannel;
use super::publish::{Publisher, Reader};
use super::shared_memory::Slots;
use crate::wire::{Chunk, Order, Report, order, report};

/// Small enough to stay in the cache while it is copied and encrypted.
pub const CHUNK_BYTES: usize = 256 << 10;
/// The largest message that a coordinator takes: a chunk and what comes with it.
pub const MESSAGE_BYTES: usize = CHUNK_BYTES + (64 << 10);

/// Cuts a file into what one message can carry.
pub fn pieces(mut rest: Bytes) -> impl Iterator<Item = Bytes> + Send {
    std::iter::from_fn(move || {
        (!rest.is_empty()).then(|| rest.split_to(rest.len().min(CHUNK_BYTES)))
    })
}

/// Received bytes are not aligned, so they cannot be viewed as lines.
pub fn read_lines(data: &[u8]) -> impl ExactSizeIterator<Item = Line> {
    data.chunks_exact(Line::BYTES).map(pod_read_unaligned)
}

/// A tensor that is ready to be sent.
#[derive(Default)]
pub enum Payload {
    #[default]
    None,
    Inline(Tensor),
    Shared {
        slot: u32,
        lines: usize,
    },
    Published {
        number: u64,
        lines: usize,
    },
}

/// The sending end of a worker's connection.
#[derive(Clone, Default)]
pub struct Outbox {
    slots: Option<Slots>,
}

/// The receiving end of a connection.
#[derive(Default)]
pub struct Inbox {
    /// The coordinator's end may have slots, and a worker's a reader.
    slots: Option<Slots>,
    reader: Option<Reader>,
    /// The chunks so far of a tensor that has not fully arrived.
    partial: Vec<Line>,
}

impl Outbox {
    pub(super) fn with_slots(slots: Slots) -> Self {
        Self { slots: Some(slots) }
    }

    pub fn is_shared(&self) -> bool {
        self.slots.is_some()
    }

    /// Lets `write` fill a tensor in the place from which it is sent.
    pub fn fill(&self, lines: usize, write: impl FnOnce(&mut [Line])) -> Payload {
        if let Some(claim) = self.slots.as_ref().and_then(|slots| slots.claim(lines)) {
            return Payload::Shared { slot: claim.fill(write), lines };
        }
        let mut tensor = vec![Line::ZERO; lines];
        write(&mut tensor);
        Payload::Inline(tensor.into())
    }

    pub fn copy(&self, tensor: Tensor) -> Payload {
        let lines = tensor.len();
        let claim = self.slots.as_ref().and_then(|slots| slots.claim(lines));
        let Some(claim) = claim else { return Payload::Inline(tensor) };
        Payload::Shared { slot: claim.fill(|to| to.copy_from_slice(&tensor)), lines }
    }
}

impl Inbox {
    pub(super) fn with_slots(slots: Slots) -> Self {
        Self { slots: Some(slots), ..Self::default() }
    }

    pub(super) fn with_reader(reader: Reader) -> Self {
        Self { reader: Some(reader), ..Self::default() }
    }

    /// Lets go of what has been published, so that its memory is freed when its job ends.
    pub fn unmap_published(&mut self) {
        self.reader.iter_mut().for_each(Reader::unmap);
    }

    /// Takes one message's chunk. If the message has a `kind`, returns that with the whole tensor,
    /// which is empty if none was sent. A tensor of more than `max_lines` is refused.
    pub fn receive<Kind>(
        &mut self,
        kind: Option<Kind>,
        chunk: Option<Chunk>,
        max_lines: usize,
    ) -> Result<Option<(Kind, Tensor)>> {
        let Chunk { lines, data, slot, published } = chunk.unwrap_or_default();
        ensure!(
            lines <= max_lines as u64,
            "a tensor of {lines} lines is larger than this job's largest, of {max_lines}"
        );
        let lines = lines as usize;
        if let Some(slot) = slot {
            let tensor = self.slots.as_ref().and_then(|slots| slots.read(slot as usize, lines));
            return Ok(kind.zip(Some(tensor.context("a tensor lies outside the shared memory")?)));
        }
        if let Some(number) = published {
            let reader = self.reader.as_mut().context("a tensor lies outside the shared memory")?;
            return Ok(kind.zip(Some(reader.read(number, lines)?)));
        }

        let (filled, arrived) = (self.partial.len(), data.len() / Line::BYTES);
        let fits = data.len().is_multiple_of(Line::BYTES) && filled + arrived <= lines;
        let is_cut_short = kind.is_some() && filled + arrived < lines;
        ensure!(fits && !is_cut_short, "a tensor's chunks do not add up to its {lines} lines");
        self.partial.reserve_exact(lines - filled);
        self.partial.extend(read_lines(&data));
        Ok(kind.map(|kind| (kind, std::mem::take(&mut self.partial).into())))
    }
}

impl Payload {
    /// A worker that has a channel is handed the parameters of a `Compute` order, if they are
    /// published. Any other tensor travels with its order.
    pub fn of_order<'a>(
        order: &order::Kind,
        tensor: Tensor,
        channel: Option<&FileChannel>,
        mut publishers: impl Iterator<Item = &'a Publisher>,
    ) -> Self {
        let channel = channel.filter(|_| matches!(order, order::Kind::Compute(_)));
        match channel.and_then(|to| publishers.find_map(|from| from.hand_over(&tensor, to))) {
            Some((number, lines)) => Self::Published { number, lines },
            None => Self::Inline(tensor),
        }
    }

    pub fn into_orders(self, kind: order::Kind) -> impl Iterator<Item = Order> + Send + use<> {
        self.frames(kind).map(|(kind, chunk)| Order { kind, chunk })
    }

    pub fn into_reports(self, kind: report::Kind) -> impl Iterator<Item = Report> + Send + use<> {
        self.frames(kind).map(|(kind, chunk)| Report { kind, chunk })
    }

    fn frames<Kind>(self, kind: Kind) -> impl Iterator<Item = (Option<Kind>, Option<Chunk>)> {
        let (mut header, mut rest) = (Chunk::default(), Bytes::new());
        match self {
            Self::None => {}
            Self::Inline(tensor) => {
                (header.lines, rest) = (tensor.len() as u64, Bytes::from_owner(tensor));
            }
            Self::Shared { slot, lines } => {
                (header.lines, header.slot) = (lines as u64, Some(slot))
            }
            Self::Published { number, lines } => {
                (header.lines, header.published) = (lines as u64, Some(number));
            }
        }
        let mut kind = Some(kind);
        std::iter::from_fn(move || {
            kind.as_ref()?;
            let data = rest.split_to(rest.len().min(CHUNK_BYTES));
            let chunk = (header.lines > 0).then(|| Chunk { data, ..header.clone() });
            Some((kind.take_if(|_| rest.is_empty()), chunk))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::offer::Offer;

    fn numbered(lines: usize) -> Tensor {
        (0..lines).map(|line| Line([line as f32; 16])).collect::<Vec<_>>().into()
    }

    fn deliver(payload: Payload, inbox: &mut Inbox, max_lines: usize) -> Result<Tensor> {
        let mut received = None;
        for (kind, chunk) in payload.frames(()) {
            assert!(received.is_none());
            received = inbox.receive(kind, chunk, max_lines)?;
        }
        Ok(received.unwrap().1)
    }

    #[test]
    fn tensors_arrive_whole_in_chunks() {
        let mut inbox = Inbox::default();
        for lines in [0, 1, 4096, 4097, 10_000] {
            let payload = Outbox::default().copy(numbered(lines));
            assert_eq!(*deliver(payload, &mut inbox, 10_000).unwrap(), *numbered(lines));
        }
    }

    #[test]
    fn a_tensor_of_a_wrong_size_is_refused() {
        for (lines, bytes, slot, message) in [
            (u64::MAX, 64, None, "larger than"),
            (2, 64, None, "do not add up"),
            (1, 128, None, "do not add up"),
            (1, 65, None, "do not add up"),
            (1, 0, Some(0), "outside the shared memory"),
        ] {
            let chunk = Chunk { lines, data: vec![0; bytes].into(), slot, published: None };
            let error = Inbox::default().receive(Some(()), Some(chunk), 10).unwrap_err();
            assert!(error.to_string().contains(message), "{error}");
        }
    }

    #[test]
    fn a_slot_is_not_written_again_until_its_reader_lets_go() {
        use std::os::unix::fs::PermissionsExt;

        let folder = tempfile::tempdir().unwrap();
        let offer = Offer::create(folder.path(), 16).unwrap();
        let file = folder.path().join(offer.message().folder_name).metadata().unwrap();
        assert_eq!(file.permissions().mode() & 0o777, 0o700);
        let (outbox, _) = Offer::accept(folder.path(), &offer.message()).unwrap();
        let (_, mut inbox) = offer.into_ends().unwrap();
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);

        let mut send = |lines| {
            let payload = outbox.copy(numbered(lines));
            let shared = matches!(payload, Payload::Shared { .. });
            (shared, deliver(payload, &mut inbox, 100).unwrap())
        };
        let (first, second, third) = (send(44), send(20), send(20));
        assert_eq!((first.0, second.0, third.0), (true, true, false));
        assert_eq!((&*first.1, &*second.1), (&*numbered(44), &*third.1));
        drop((first, second));
        assert!(send(64).0);
    }
}
