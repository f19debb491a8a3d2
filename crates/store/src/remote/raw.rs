//! A blob's bytes as they are stored, from the cache or else from a fetch.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use aenv_overlaybd::ReadAt;
use parking_lot::Mutex;

use super::fetch::{Priority, Source};
use crate::cache::PAGE;
use crate::{Cache, Error};

const MOST_READ_AHEAD: u64 = 8 << 20;
/// How many sequential readers of one blob are told apart.
const STREAMS: usize = 8;

/// How this thread reads. The formats between a caller and [`Raw`] have no way to pass that on.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Wait,
    CachedOnly,
    /// Distrust the cache.
    Refetch,
    /// Read nothing, and change to [`Mode::Located`].
    Locate,
    /// The start and end of the stored bytes that were asked for.
    Located(u64, u64),
}

thread_local! {
    static MODE: Cell<Mode> = const { Cell::new(Mode::Wait) };
}

impl Mode {
    pub fn current() -> Self {
        MODE.get()
    }

    pub fn during<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Mode);
        impl Drop for Restore {
            fn drop(&mut self) {
                MODE.set(self.0);
            }
        }
        let _restore = Restore(MODE.replace(self));
        work()
    }
}

/// Runs `work`, in which any read on this thread that would need the network fails at once with
/// [`WouldBlock`](io::ErrorKind::WouldBlock).
pub fn without_waiting<T>(work: impl FnOnce() -> T) -> T {
    Mode::CachedOnly.during(work)
}

/// A run of misses, each of which began within what the one before asked for.
struct Stream {
    start: u64,
    next: Range<u64>,
}

pub struct Raw {
    source: Arc<Source>,
    streams: Mutex<VecDeque<Stream>>,
}

impl Raw {
    pub fn new(source: Source) -> Self {
        Self { source: Arc::new(source), streams: Mutex::default() }
    }

    fn cache(&self) -> &Cache {
        &self.source.remote.cache
    }

    /// Asks for both ends at once.
    pub fn expect_ends(&self, head: u64, tail: u64) {
        let size = self.size();
        // Hints are bounded because they come from outside.
        let (head, tail) = (head.min(64 << 20), tail.min(64 << 20));
        if head + tail >= size {
            self.source.request(0..size, Priority::Demand);
        } else {
            self.source.request(0..head, Priority::Demand);
            self.source.request(size - tail..size, Priority::Demand);
        }
    }

    /// Fetches `ranges` in the background, the earliest first, but no more than half of the cache can hold.
    pub fn prefetch(&self, ranges: Vec<Range<u64>>) {
        let pages = |range: Range<u64>| range.start / PAGE * PAGE..range.end.next_multiple_of(PAGE);
        let mut ranges = Vec::from_iter(ranges.into_iter().map(pages).enumerate());
        ranges.sort_unstable_by_key(|(_, range)| range.start);
        // Bridging a gap saves a request, and adds at most a quarter.
        ranges.dedup_by(|(rank, range), (first_rank, run)| {
            let joins = range.start <= run.end + (range.end - range.start) / 4;
            if joins {
                (run.end, *first_rank) = (run.end.max(range.end), *rank.min(first_rank));
            }
            joins
        });
        ranges.sort_unstable_by_key(|(rank, _)| *rank);
        let mut room = self.cache().capacity() / 2;
        for (_, range) in ranges {
            let length = room.min(range.end - range.start);
            self.source.request(range.start..range.start + length, Priority::Background);
            room -= length;
        }
    }

    /// Reads ahead by half of what was read in sequence, so that at most a third of what is fetched goes unused.
    fn read_ahead(&self, missed: Range<u64>) {
        let mut streams = self.streams.lock();
        let continued = streams.iter().position(|stream| stream.next.contains(&missed.start));
        let start = continued.and_then(|index| streams.remove(index)).map_or(missed.start, |stream| stream.start);
        let most = if missed.start > start { MOST_READ_AHEAD.min(self.cache().capacity() / 32) } else { 0 };
        let ahead = missed.end..missed.end + ((missed.end - start) / 2).min(most);
        streams.truncate(STREAMS - 1);
        streams.push_front(Stream { start, next: missed.start..ahead.end.next_multiple_of(PAGE) + 1 });
        drop(streams);
        self.source.request(ahead, Priority::Background);
    }

    /// Fills `buf`, trying again until patience runs out.
    fn fetch(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        let (mut done, mut failure, mut pause) = (0, None, Duration::from_millis(20));
        let deadline = Instant::now() + self.source.remote.patience;
        let end = offset + buf.len() as u64;
        let mut flights = self.source.request(offset..end, Priority::Demand);
        self.read_ahead(offset..end);
        loop {
            for flight in flights {
                let gap = flight.range.start.saturating_sub(offset) as usize;
                if done < gap {
                    done += self.cache().read(self.source.key, &mut buf[done..gap], offset + done as u64);
                }
                match flight.wait(deadline) {
                    Some(Ok(bytes)) if done >= gap => {
                        let range = offset + done as u64..flight.range.end.min(end);
                        let bytes = &bytes[(range.start - flight.range.start) as usize..];
                        let length = (range.end - range.start) as usize;
                        buf[done..][..length].copy_from_slice(&bytes[..length]);
                        self.cache().note_use(self.source.key, range);
                        done += length;
                    }
                    Some(Err(error @ Error::Unavailable(_))) => {
                        failure = Some(error);
                        std::thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
                        pause = (pause * 2).min(Duration::from_secs(2));
                        break;
                    }
                    // Another reader's credentials say nothing about ours.
                    Some(Err(Error::Denied(_))) if !Arc::ptr_eq(&flight.source, &self.source) => break,
                    Some(Err(error)) => return Err(error),
                    Some(Ok(_)) | None => break,
                }
            }
            done += self.cache().read(self.source.key, &mut buf[done..], offset + done as u64);
            if done == buf.len() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                return Err(failure.unwrap_or_else(|| self.source.unavailable("did not answer")));
            }
            flights = self.source.request(offset + done as u64..end, Priority::Demand);
        }
    }
}

impl ReadAt for Raw {
    fn size(&self) -> u64 {
        self.source.location.size()
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset.checked_add(buf.len() as u64).filter(|end| *end <= self.size());
        let end = end.ok_or(io::ErrorKind::UnexpectedEof)?;
        let mode = Mode::current();
        match mode {
            Mode::Locate | Mode::Located(..) => {
                MODE.set(Mode::Located(offset, end));
                return Err(io::ErrorKind::WouldBlock.into());
            }
            Mode::Refetch => self.cache().forget(self.source.key, offset..end),
            Mode::Wait | Mode::CachedOnly => {}
        }
        let done = self.cache().read(self.source.key, buf, offset);
        if done == buf.len() {
            self.cache().counters().hits.fetch_add(1, Relaxed);
            return Ok(());
        }
        if mode == Mode::CachedOnly {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.cache().counters().misses.fetch_add(1, Relaxed);
        Ok(self.fetch(&mut buf[done..], offset + done as u64)?)
    }
}
