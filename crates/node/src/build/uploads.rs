//! The tars that clients send for `COPY` steps, and the tickets that let them.

use std::{
    fs::File,
    io,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use axum::body::Body;
use futures::TryStreamExt;
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use sha2::Sha256;
use tokio::io::AsyncWriteExt;

use crate::{Error, Result};

/// The most bytes in one tar, from a client or from a stage.
pub const LARGEST_UPLOAD: u64 = 16 << 30;
const TICKET_LIFE: Duration = Duration::from_secs(3600);
/// Starts the names of files that are being received. No hash does.
const PARTIAL: &str = ".";

pub struct Uploads {
    directory: PathBuf,
    key: [u8; 64],
}

impl Uploads {
    /// Removes what an earlier server was receiving.
    pub(super) fn open(directory: PathBuf) -> Self {
        let entries = std::fs::read_dir(&directory).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PARTIAL)) {
            let _ = std::fs::remove_file(entry.path());
        }
        Self { directory, key: aenv_api::id::random() }
    }

    fn path(&self, hash: &str) -> Result<PathBuf> {
        match (1..=128).contains(&hash.len()) && hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            true => Ok(self.directory.join(hash)),
            false => Err(Error::invalid(format!("{hash:?} cannot be a hash; use up to 128 letters and digits"))),
        }
    }

    /// Opens an upload, which puts off its expiry.
    pub fn find(&self, hash: &str) -> Result<Option<File>> {
        match File::open(self.path(hash)?) {
            Ok(file) => Ok(file.set_modified(SystemTime::now()).map(|()| Some(file))?),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Lets whoever has it send the files of one hash for a while. It is safe in a URL.
    pub fn ticket(&self, hash: &str) -> String {
        self.ticket_until(hash, (Timestamp::now() + TICKET_LIFE).as_second())
    }

    fn ticket_until(&self, hash: &str, expiry: i64) -> String {
        format!("{expiry}.{}", hex::encode(self.signature(hash, expiry).finalize().into_bytes()))
    }

    fn signature(&self, hash: &str, expiry: i64) -> Hmac<Sha256> {
        Hmac::new(&self.key.into()).chain_update(format!("{expiry} {hash}"))
    }

    pub fn admits(&self, hash: &str, ticket: &str) -> bool {
        let (expiry, signature) = ticket.split_once('.').unwrap_or_default();
        let (Ok(expiry), Ok(signature)) = (expiry.parse(), hex::decode(signature)) else { return false };
        expiry > Timestamp::now().as_second() && self.signature(hash, expiry).verify_slice(&signature).is_ok()
    }

    /// Keeps the whole body, or nothing of it.
    pub async fn receive(&self, hash: &str, body: Body) -> Result<()> {
        let path = self.path(hash)?;
        tokio::fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.directory).await?;
        let (file, partial) = tempfile::Builder::new().prefix(PARTIAL).tempfile_in(&self.directory)?.into_parts();
        tokio::fs::File::from_std(spool(body, file).await?).sync_data().await?;
        Ok(partial.persist(path).map_err(io::Error::from)?)
    }

    pub(super) async fn expire(&self, age: Duration) -> io::Result<()> {
        let Ok(mut entries) = tokio::fs::read_dir(&self.directory).await else { return Ok(()) };
        while let Some(entry) = entries.next_entry().await? {
            if entry.metadata().await?.modified()?.elapsed().is_ok_and(|elapsed| elapsed > age) {
                tokio::fs::remove_file(entry.path()).await?;
            }
        }
        Ok(())
    }
}

/// Writes a body of bounded size to `file`.
pub async fn spool(body: Body, file: File) -> Result<File> {
    let (mut file, mut size) = (tokio::fs::File::from_std(file), 0);
    let mut pieces = body.into_data_stream().map_err(|error| Error::invalid(format!("the files broke off: {error}")));
    while let Some(piece) = pieces.try_next().await? {
        size += piece.len() as u64;
        if size > LARGEST_UPLOAD {
            return Err(Error::invalid(format!("the files are over {} GiB; copy them in parts", LARGEST_UPLOAD >> 30)));
        }
        file.write_all(&piece).await?;
    }
    file.flush().await?;
    Ok(file.into_std().await)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_serves_one_hash_on_one_server_until_it_expires() {
        let directory = tempfile::tempdir().unwrap();
        let [uploads, other] = [(); 2].map(|()| Uploads::open(directory.path().to_owned()));
        let ticket = uploads.ticket("abc");
        assert!(uploads.admits("abc", &ticket));
        assert!(!uploads.admits("abd", &ticket) && !other.admits("abc", &ticket));
        for bad in ["", ".", &format!("9{ticket}"), &ticket[..ticket.len() - 2], &uploads.ticket_until("abc", 1 << 30)]
        {
            assert!(!uploads.admits("abc", bad), "{bad}");
        }
    }
}
