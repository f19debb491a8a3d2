//! A command's recent output, numbered by offset, and the place of each listener in it.
//!
//! The listener that is furthest ahead sets the command's pace and misses nothing. Another one never holds it up, and
//! is told of a gap if it falls behind by more than the buffer. With no listener, the newest bytes are kept.

use std::collections::VecDeque;

/// The most that one read or one event carries.
pub const SEGMENT_SIZE: usize = 64 << 10;
/// The bound on one command's buffer.
pub const CAPACITY: usize = 4 << 20;
/// What a segment is charged beyond its bytes, so that many tiny ones are bounded too.
const SEGMENT_OVERHEAD: usize = 80;

/// Where output was written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
    Pty,
}

/// What a listener gets next.
#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    Bytes(Stream, Vec<u8>),
    /// This many bytes are no longer held.
    Gap(u64),
}

/// Names a listener. Later ones are greater.
pub type ListenerId = u64;

struct Segment {
    offset: u64,
    stream: Stream,
    bytes: Vec<u8>,
}

impl Segment {
    fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

/// The buffer.
#[derive(Default)]
pub struct Output {
    capacity: usize,
    segments: VecDeque<Segment>,
    weight: usize,
    end: u64,
    /// Each listener's next offset.
    listeners: Vec<(ListenerId, u64)>,
    last_listener: ListenerId,
    /// Where a listener without an offset starts, and the listener that got it there.
    sent: (u64, ListenerId),
}

impl Output {
    /// An empty buffer.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    /// Roughly the memory in use.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Whether to read more from the command. Most of the buffer is kept for what was sent and may not have arrived.
    pub fn has_room(&self) -> bool {
        self.lead().is_none_or(|lead| self.end - lead <= self.capacity as u64 / 16 && self.weight <= self.capacity)
    }

    /// Appends output. This goes over the bound rather than drop what the leading listener has yet to get.
    pub fn push(&mut self, stream: Stream, bytes: &[u8]) {
        match self.segments.back_mut() {
            _ if bytes.is_empty() => return,
            Some(last) if last.stream == stream && last.bytes.len() + bytes.len() <= self.capacity / 256 => {
                last.bytes.extend_from_slice(bytes);
            }
            _ => {
                self.segments.push_back(Segment { offset: self.end, stream, bytes: bytes.to_vec() });
                self.weight += SEGMENT_OVERHEAD;
            }
        }
        self.weight += bytes.len();
        self.end += bytes.len() as u64;
        self.trim();
    }

    /// Adds a listener at `offset`, or after the last byte sent. `None` if the output is not that long.
    pub fn attach(&mut self, offset: Option<u64>) -> Option<ListenerId> {
        let offset = Some(offset.unwrap_or(self.sent.0)).filter(|&offset| offset <= self.end)?;
        self.last_listener += 1;
        self.listeners.push((self.last_listener, offset));
        Some(self.last_listener)
    }

    pub fn listener_count(&self) -> usize {
        self.listeners.len()
    }

    /// Removes a listener.
    pub fn detach(&mut self, listener: ListenerId) {
        self.listeners.retain(|&(id, _)| id != listener);
        self.trim();
    }

    /// Whether a listener has had everything so far.
    pub fn is_drained(&self, listener: ListenerId) -> bool {
        self.listeners.iter().all(|&(id, offset)| id != listener || offset == self.end)
    }

    /// Takes a listener's next piece, with its offset.
    pub fn take(&mut self, listener: ListenerId) -> Option<(u64, Piece)> {
        let cursor = &mut self.listeners.iter_mut().find(|(id, _)| *id == listener)?.1;
        let offset = Some(*cursor).filter(|&offset| offset < self.end)?;
        let (next, piece) = match self.segments.get(self.segments.partition_point(|segment| segment.end() <= offset)) {
            Some(segment) if segment.offset <= offset => {
                let bytes = segment.bytes[(offset - segment.offset) as usize..].to_vec();
                (segment.end(), Piece::Bytes(segment.stream, bytes))
            }
            held => {
                let next = held.map_or(self.end, |segment| segment.offset);
                (next, Piece::Gap(next - offset))
            }
        };
        *cursor = next;
        self.sent = self.sent.max((next, listener));
        self.trim();
        Some((offset, piece))
    }

    /// Notes that what `listener` took from `offset` on never arrived, unless another listener has taken over.
    pub fn rewind(&mut self, listener: ListenerId, offset: u64) {
        if self.sent.1 == listener {
            self.sent.0 = self.sent.0.min(offset);
        }
    }

    /// Frees everything unless someone is listening, and returns the weight freed.
    pub fn discard(&mut self) -> usize {
        if !self.listeners.is_empty() {
            return 0;
        }
        self.segments = VecDeque::new();
        std::mem::take(&mut self.weight)
    }

    fn lead(&self) -> Option<u64> {
        self.listeners.iter().map(|&(_, offset)| offset).max()
    }

    fn trim(&mut self) {
        let lead = self.lead().unwrap_or(self.end);
        while self.weight > self.capacity
            && let Some(oldest) = self.segments.pop_front_if(|oldest| oldest.end() <= lead)
        {
            self.weight -= oldest.bytes.len() + SEGMENT_OVERHEAD;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SMALL: usize = 4096;

    #[test]
    fn a_listener_without_an_offset_resumes_after_what_arrived() {
        let mut output = Output::new(CAPACITY);
        let first = output.attach(None).unwrap();
        for text in ["one", "two"] {
            output.push(Stream::Stdout, text.as_bytes());
            output.take(first).unwrap();
        }
        output.detach(first);
        output.rewind(first, 3);
        let second = output.attach(None).unwrap();
        assert_eq!(output.take(second), Some((3, Piece::Bytes(Stream::Stdout, b"two".into()))));
        output.rewind(first, 0);
        let third = output.attach(None).unwrap();
        assert_eq!(output.take(third), None);
        assert_eq!(output.attach(Some(7)), None);
    }

    #[test]
    fn discarded_output_is_a_gap() {
        let mut output = Output::new(CAPACITY);
        output.push(Stream::Pty, b"gone");
        assert!(output.discard() > 0);
        let listener = output.attach(None).unwrap();
        assert_eq!(output.take(listener), Some((0, Piece::Gap(4))));
        assert!(output.is_drained(listener));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        /// Against a plain record of everything written, with listeners that come, go and read at random.
        #[test]
        fn listeners_see_the_truth_and_the_leader_sees_all(
            steps in prop::collection::vec((0..10u8, any::<usize>(), prop_oneof![1..8usize, 1..600usize]), 1..300),
        ) {
            let mut output = Output::new(SMALL);
            let mut record: Vec<(Stream, u8)> = Vec::new();
            // Each listener with its next offset.
            let mut listeners: Vec<(ListenerId, u64)> = Vec::new();
            for (action, choice, size) in steps {
                let lead = listeners.iter().map(|&(_, offset)| offset).max();
                let held = |output: &Output| output.segments.front().map_or(output.end, |segment| segment.offset);
                let held_before = held(&output);
                match action {
                    0..5 if output.has_room() => {
                        let stream = [Stream::Stdout, Stream::Stderr][choice % 2];
                        let bytes: Vec<u8> = (record.len()..record.len() + size).map(|at| (at % 251) as u8).collect();
                        record.extend(bytes.iter().map(|&byte| (stream, byte)));
                        output.push(stream, &bytes);
                        prop_assert!(lead.is_none_or(|lead| held(&output) <= lead.max(held_before)));
                        prop_assert!(held(&output) + size as u64 <= output.end, "the newest bytes are kept");
                    }
                    0..5 => prop_assert!(lead.is_some_and(|lead| lead < output.end), "a waiting listener is stalled"),
                    5 if listeners.len() < 3 => {
                        let offset = (choice % (record.len() + 1)) as u64;
                        listeners.push((output.attach(Some(offset)).unwrap(), offset));
                    }
                    _ if listeners.is_empty() => {}
                    6 => output.detach(listeners.remove(choice % listeners.len()).0),
                    _ => {
                        let index = choice % listeners.len();
                        let (id, cursor) = &mut listeners[index];
                        let taken = output.take(*id);
                        prop_assert_eq!(taken.as_ref().map_or(record.len() as u64, |&(offset, _)| offset), *cursor);
                        match taken {
                            Some((_, Piece::Bytes(stream, bytes))) => {
                                let got: Vec<_> = bytes.iter().map(|&byte| (stream, byte)).collect();
                                prop_assert_eq!(&got, &record[*cursor as usize..][..bytes.len()]);
                                *cursor += bytes.len() as u64;
                            }
                            Some((_, Piece::Gap(count))) => {
                                *cursor += count;
                                prop_assert_eq!(*cursor, held_before);
                            }
                            None => {}
                        }
                    }
                }
                prop_assert!(output.weight() <= SMALL + 600 + SEGMENT_OVERHEAD);
            }
        }
    }
}
