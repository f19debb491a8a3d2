//! Standard input as a tar: one thread decompresses, the next hashes, and the caller reads.

use std::io::{self, BufReader, Cursor, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;

use sha2::{Digest, Sha256};

use crate::tarball::Compression;
use crate::{DISK_SIZE, digest};

const PIECE_SIZE: usize = 256 << 10;
const QUEUE_LENGTH: usize = 4;

/// An empty piece marks the end, so that a thread's death cannot pass for it.
type Piece = io::Result<Vec<u8>>;

pub struct Stream {
    pieces: Receiver<Piece>,
    current: Cursor<Vec<u8>>,
    ended: bool,
    hasher: JoinHandle<String>,
}

impl Stream {
    pub fn start() -> Self {
        let (to_hasher, decompressed) = sync_channel::<Piece>(QUEUE_LENGTH);
        let (to_reader, pieces) = sync_channel(QUEUE_LENGTH);
        std::thread::spawn(move || decompress(&to_hasher).or_else(|error| to_hasher.send(Err(error))));
        let hasher = std::thread::spawn(move || {
            let mut hasher = Sha256::new();
            for piece in decompressed {
                hasher.update(piece.as_deref().unwrap_or_default());
                if to_reader.send(piece).is_err() {
                    break;
                }
            }
            digest::finish(hasher)
        });
        Self { pieces, current: Cursor::default(), ended: false, hasher }
    }

    /// Reads whatever follows the last entry, and returns the digest of everything.
    pub fn finish(mut self) -> io::Result<String> {
        io::copy(&mut self, &mut io::sink())?;
        self.hasher.join().map_err(|_| io::Error::other("hashing stopped"))
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.ended && self.current.position() == self.current.get_ref().len() as u64 {
            self.current = Cursor::new(self.pieces.recv().map_err(|_| io::Error::other("decompression stopped"))??);
            self.ended = self.current.get_ref().is_empty();
        }
        self.current.read(buffer)
    }
}

fn decompress(output: &SyncSender<Piece>) -> io::Result<()> {
    let mut magic = Vec::new();
    io::stdin().take(4).read_to_end(&mut magic)?;
    let compression = Compression::sniff(&magic);
    let input = BufReader::with_capacity(PIECE_SIZE, Cursor::new(magic).chain(io::stdin()));
    let mut tar: Box<dyn Read> = match compression {
        Compression::None => Box::new(input),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
    };
    // Zeros take no room on the disk, so a full disk alone would not stop a layer that expands without end.
    let mut total = 0;
    while total <= DISK_SIZE {
        let mut piece = vec![0; PIECE_SIZE];
        let mut size = 0;
        while size < PIECE_SIZE {
            match tar.read(&mut piece[size..])? {
                0 => break,
                count => size += count,
            }
        }
        piece.truncate(size);
        if output.send(Ok(piece)).is_err() || size == 0 {
            return Ok(());
        }
        total += size as u64;
    }
    Err(io::ErrorKind::FileTooLarge.into())
}
