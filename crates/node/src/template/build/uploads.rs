//! The tars that clients send for `COPY` steps, and the tickets that let them.

use std::{
    fs::File,
    io,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use aenv_api::team::Team;
use aenv_store::Store;
use axum::body::Body;
use futures::TryStreamExt;
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use sha2::{Digest, Sha256, Sha512};
use tokio::io::AsyncWriteExt;

use crate::error::{Error, Result};

/// The most bytes in one tar, from a client or from a stage.
pub const LARGEST_UPLOAD: u64 = 16 << 30;
const TICKET_LIFE: Duration = Duration::from_secs(3600);
/// How long the store's copy counts as present. It is kept for as long again, for the builds that were told so.
const SHARED_LIFE: Duration = Duration::from_secs(12 * 3600);
/// Starts the names of files that are being received. No hash does.
const PARTIAL: &str = ".";

pub struct Uploads {
    directory: PathBuf,
    key: [u8; 64],
    /// In a cluster, where the node that receives an upload leaves it for the one that builds.
    store: Option<Store>,
}

impl Uploads {
    /// Removes what an earlier server was receiving. A cluster's node gives the store and the cluster's secret.
    pub(crate) fn open(directory: PathBuf, shared: Option<(Store, &str)>) -> Self {
        let entries = std::fs::read_dir(&directory).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PARTIAL)) {
            let _ = std::fs::remove_file(entry.path());
        }
        let (store, secret) = shared.unzip();
        let key = secret.map_or_else(aenv_api::id::random, |secret| Sha512::digest(format!("uploads {secret}")).into());
        Self { directory, key, store }
    }

    /// What the other methods take as a team's `hash`. Clients choose their hashes, so each team has its own files.
    pub fn name(team: &Team, hash: &str) -> Result<String> {
        check_hash(hash)?;
        Ok(if team.is_default() { hash.to_owned() } else { format!("{hash}.{team}") })
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        let hash = name.split_once('.').filter(|(_, team)| team.parse::<Team>().is_ok()).map_or(name, |(hash, _)| hash);
        check_hash(hash)?;
        Ok(self.directory.join(name))
    }

    /// Whether a build that starts soon will find these files.
    pub async fn is_present(&self, hash: &str) -> Result<bool> {
        match (self.find(hash)?, &self.store) {
            (_, Some(store)) => Ok(store.file_age(hash).await?.is_some_and(|age| age < SHARED_LIFE)),
            (file, None) => Ok(file.is_some()),
        }
    }

    /// Opens an upload, whichever node received it.
    pub(super) async fn fetch(&self, hash: &str) -> Result<Option<File>> {
        let (None, Some(store)) = (self.find(hash)?, &self.store) else { return self.find(hash) };
        let (file, partial) = self.partial().await?;
        let mut file = tokio::fs::File::from_std(file);
        if store.get_file(hash, &mut file).await? {
            file.sync_data().await?;
            partial.persist(self.path(hash)?).map_err(io::Error::from)?;
        }
        self.find(hash)
    }

    async fn partial(&self) -> io::Result<(File, tempfile::TempPath)> {
        tokio::fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.directory).await?;
        Ok(tempfile::Builder::new().prefix(PARTIAL).tempfile_in(&self.directory)?.into_parts())
    }

    /// Opens an upload that is on this host, which puts off its expiry.
    fn find(&self, hash: &str) -> Result<Option<File>> {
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
        let (file, partial) = self.partial().await?;
        tokio::fs::File::from_std(spool(body, file).await?).sync_data().await?;
        if let Some(store) = &self.store {
            store
                .put_file(hash, tokio::io::BufReader::with_capacity(1 << 20, tokio::fs::File::open(&partial).await?))
                .await?;
        }
        Ok(partial.persist(path).map_err(io::Error::from)?)
    }

    pub async fn expire_shared(&self) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        Ok(store.expire_files(2 * SHARED_LIFE).await?)
    }

    pub async fn expire(&self, age: Duration) -> io::Result<()> {
        let Ok(mut entries) = tokio::fs::read_dir(&self.directory).await else { return Ok(()) };
        while let Some(entry) = entries.next_entry().await? {
            if entry.metadata().await?.modified()?.elapsed().is_ok_and(|elapsed| elapsed > age) {
                tokio::fs::remove_file(entry.path()).await?;
            }
        }
        Ok(())
    }
}

fn check_hash(hash: &str) -> Result<()> {
    match (1..=128).contains(&hash.len()) && hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        true => Ok(()),
        false => Err(Error::invalid(format!("{hash:?} cannot be a hash; use up to 128 letters and digits"))),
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
        let [uploads, other] = [(); 2].map(|()| Uploads::open(directory.path().to_owned(), None));
        let ticket = uploads.ticket("abc");
        assert!(uploads.admits("abc", &ticket));
        assert!(!uploads.admits("abd", &ticket) && !other.admits("abc", &ticket));
        for bad in ["", ".", &format!("9{ticket}"), &ticket[..ticket.len() - 2], &uploads.ticket_until("abc", 1 << 30)]
        {
            assert!(!uploads.admits("abc", bad), "{bad}");
        }
    }
}
