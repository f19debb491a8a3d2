//! Makes up for what the `tar` crate's reader lets pass: a missing end marker, and headers of any size.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read};

const MAX_HEADERS_SIZE: u64 = 1 << 20;

/// A stream that may not end, and gives only as much as it has been allowed to.
pub struct Input<'a> {
    pub stream: &'a mut dyn Read,
    pub allowance: &'a Allowance,
}

/// How much more an [`Input`] gives.
#[derive(Default)]
pub struct Allowance(Cell<u64>);

impl Allowance {
    /// Allows the headers of one entry.
    pub fn expect_headers(&self) {
        self.0.set(MAX_HEADERS_SIZE);
    }

    /// Allows `most` bytes of an entry's data, which is never held in memory.
    pub fn expect_data(&self, most: u64) {
        self.0.set(most);
    }
}

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the archive is cut short, or is not a tar"));
        }
        let left = self.allowance.0.get().checked_sub(count as u64);
        self.allowance
            .0
            .set(left.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "a tar header or file is too large"))?);
        Ok(count)
    }
}
