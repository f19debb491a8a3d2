//! What each parser must do with any bytes: never panic, and stay consistent with itself.

mod compose;
mod dns;
mod egress;
#[cfg(test)]
mod seeded;
mod tarball;

use std::{io, path::Path, sync::Arc};

use aenv_api::agent::{
    connect::{Decoder, Frame},
    process::{EventResponse, StartRequest},
};
use aenv_overlaybd::{Layer, ReadAt, Stack};
use aenv_store::Manifest;

pub use self::{
    compose::compose,
    dns::dns,
    egress::{header_rules, socks_reply, tls_hello},
    tarball::{image_tar, transfer_tar},
};

struct Bytes(Vec<u8>);

impl ReadAt for Bytes {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }
}

pub fn layer(bytes: &[u8]) {
    let Ok(stack) = Layer::open(Arc::new(Bytes(bytes.to_vec()))).and_then(|layer| Stack::new(vec![Arc::new(layer)]))
    else {
        return;
    };
    for range in stack.data_ranges().take(64) {
        let (mut whole, mut part) = ([0; 8192], [0; 100]);
        if stack.read_at(&mut whole, range.start).is_ok() {
            stack.read_at(&mut part, range.start + 500).expect("part of what was read reads too");
            assert_eq!(part, whole[500..600]);
        }
    }
}

pub fn manifest(bytes: &[u8]) {
    if let Ok(manifest) = Manifest::parse(&String::from_utf8_lossy(bytes)) {
        let text = serde_json::to_string(&manifest).expect("it can be written");
        assert_eq!(Manifest::parse(&text).expect("it can be read again"), manifest);
    }
}

/// The context is this crate's own few sources.
pub fn dockerfile(bytes: &[u8]) {
    let path = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src/bin/Dockerfile"));
    let _ = aenv_client::dockerfile::plan(path, bytes, &Default::default());
    let (text, variables) = (String::from_utf8_lossy(bytes), [("A", "é*/x.tar"), ("B", "")]);
    let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    let _ = (aenv_api::build::expand(&text, &variables), aenv_api::build::expand_document(&text, &variables));
    assert_eq!(aenv_api::build::expand(&aenv_api::build::quote(&text), &variables).as_deref(), Ok(&*text));
}

/// The first byte says in what pieces the rest arrives, which must make no difference.
pub fn framing(bytes: &[u8]) {
    let Some((piece, bytes)) = bytes.split_first() else { return };
    let decode = |piece: usize| {
        let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
        for piece in bytes.chunks(piece) {
            decoder.push(piece);
            loop {
                match decoder.next_frame::<EventResponse>() {
                    Ok(None) => break,
                    Ok(Some(Frame::Message(message))) => frames.push(serde_json::to_string(&message).ok()),
                    Ok(Some(Frame::End(_))) => frames.push(None),
                    Err(_) => return (frames, false),
                }
            }
        }
        (frames, true)
    };
    assert_eq!(decode(usize::from(*piece) + 1), decode(usize::MAX));
    let _ = aenv_api::agent::connect::parse::<StartRequest>(bytes);
}
