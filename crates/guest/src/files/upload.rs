//! `POST /files`. One thread pulls the body through decompression and multipart parsing into the files.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{MetadataExt, fchown};

use aenv_api::agent::filesystem::UploadedFile;
use bytes::{Buf, Bytes};
use flate2::read::MultiGzDecoder;
use hyper::body::Incoming;

use super::metadata::{self, Metadata};
use super::multipart::{Multipart, parameter};
use crate::agent::Caller;
use crate::error::{Context, Result, blocking, invalid};
use crate::server::reply::{self, Reply};
use crate::server::{Call, next_chunk};

pub const WRITE_SIZE: usize = 256 << 10;

/// Stores the request's files.
pub async fn upload(call: Call) -> Result<Reply> {
    let (path, user) = (call.query("path").filter(|path| !path.is_empty()), call.user());
    let encoding = call.header("content-encoding").unwrap_or("identity").to_ascii_lowercase();
    let content_type = call.header("content-type").unwrap_or("").to_owned();
    let Call { identity, head, body, .. } = call;
    let stored = blocking(move || {
        let mut body = BodyReader::new(body);
        let result = identity.act(user.as_deref(), |caller| {
            let upload = Upload { caller, path, metadata: metadata::from_headers(&head.headers)? };
            match encoding.as_str() {
                "identity" => upload.receive(&content_type, &mut body),
                "gzip" => upload.receive(&content_type, &mut MultiGzDecoder::new(&mut body)),
                other => Err(invalid(format!("cannot decode {other}; send the file plain or with gzip"))),
            }
        });
        body.drain();
        result
    });
    Ok(reply::json(&stored.await?))
}

struct Upload {
    caller: Caller,
    /// Overrides the name of a multipart file, so that a URL signed for one path writes no other.
    path: Option<String>,
    metadata: Metadata,
}

impl Upload {
    fn receive(&self, content_type: &str, body: &mut dyn Read) -> Result<Vec<UploadedFile>> {
        if !content_type.to_ascii_lowercase().starts_with("multipart/") {
            return Ok(vec![self.store(None, body)?]);
        }
        let boundary =
            parameter(content_type, "boundary").ok_or_else(|| invalid("the content type has no boundary"))?;
        let mut parts = Multipart::new(body, &boundary);
        let mut stored = Vec::new();
        while let Some(disposition) = parts.next_part().or_reply("read the upload")? {
            if parameter(&disposition, "name").as_deref() != Some("file") {
                continue;
            }
            if self.path.is_some() && !stored.is_empty() {
                return Err(invalid("the path parameter takes one file; to send several, name each in its filename"));
            }
            let name = parameter(&disposition, "filename").map(|name| name.replace("%22", "\""));
            stored.push(self.store(name.as_deref(), &mut parts)?);
        }
        Ok(stored)
    }

    /// Writes in place, because watchers and open descriptors would miss a file that is renamed over.
    fn store(&self, name: Option<&str>, contents: &mut dyn Read) -> Result<UploadedFile> {
        let path = super::named(&self.caller, self.path.as_deref().or(name).unwrap_or(""))?;
        super::make_parent(&self.caller, &path)?;
        let is_new = fs::symlink_metadata(&path).is_err();
        let (mut file, found) = super::open_regular(File::options().write(true).create(true).truncate(true), &path)?;
        let (uid, gid) = (self.caller.user.uid, self.caller.user.gid);
        let mut fill = || {
            // Watchers expect this change of a new file even when its owner is root.
            if is_new || (found.uid(), found.gid()) != (uid, gid) {
                fchown(&file, Some(uid), Some(gid))?;
            }
            io::copy(&mut BufReader::with_capacity(WRITE_SIZE, &mut *contents), &mut file)?;
            metadata::replace(&file, &path, &self.metadata)
        };
        if let Err(error) = fill().or_reply(format_args!("write {}", path.display())) {
            if is_new {
                let _ = fs::remove_file(&path);
            }
            return Err(error);
        }
        Ok(UploadedFile {
            name: super::entry::name(&path),
            kind: "file".to_owned(),
            path: path.to_string_lossy().into_owned(),
            metadata: self.metadata.clone(),
        })
    }
}

/// A request's body, read from outside the thread that receives it.
pub struct BodyReader {
    body: Incoming,
    chunk: Bytes,
}

impl BodyReader {
    pub fn new(body: Incoming) -> Self {
        Self { body, chunk: Bytes::new() }
    }

    /// Clients read the reply only after sending everything, so hanging up early would hide an error from them.
    pub fn drain(mut self) {
        let _ = io::copy(&mut self, &mut io::sink());
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            match futures::executor::block_on(next_chunk(&mut self.body)) {
                Ok(Some(chunk)) => self.chunk = chunk,
                Ok(None) => return Ok(0),
                Err(error) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, error)),
            }
        }
        (&mut self.chunk).reader().read(buffer)
    }
}
