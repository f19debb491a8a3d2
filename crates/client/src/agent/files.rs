//! Files in a guest. A relative path starts at the user's home.

use aenv_api::agent::{
    ARCHIVE_PATH,
    connect::Code,
    filesystem::{self, EntryInfo, EntryResponse, PathRequest},
};
use bytes::Bytes;
use reqwest::{Body, Method, RequestBuilder, Response, header::CONTENT_TYPE};

use super::{Agent, Reservation, SILENCE, finish, unless_silent};
use crate::{
    Error, Result,
    endpoint::{decode, send},
};

impl Agent {
    /// What is at `path`, if anything.
    pub async fn stat(&self, path: &str) -> Result<Option<EntryInfo>> {
        let request = self.request(Method::POST, filesystem::STAT)?.timeout(SILENCE);
        match send(request.json(&PathRequest { path: path.into() })).await {
            Err(Error::Agent(error)) if error.code == Code::NotFound => Ok(None),
            response => Ok(Some(decode::<EntryResponse>(response?).await?.entry)),
        }
    }

    /// Merges a plain or gzip tar into `directory`, which is made if it is missing. The files become the user's, and
    /// directories that exist keep their owners and modes.
    pub async fn put_archive(&self, directory: &str, tar: impl Into<Body>) -> Result<()> {
        finish(self.upload(directory)?.body(tar)).await
    }

    /// Like [`Self::put_archive`], but completes what earlier attempts began. Each attempt sends the whole tar.
    pub async fn put_archive_once(
        &self,
        directory: &str,
        tar: impl Into<Body>,
        reservation: &Reservation,
    ) -> Result<()> {
        finish(reservation.add_to(self.upload(directory)?).body(tar)).await
    }

    fn upload(&self, directory: &str) -> Result<RequestBuilder> {
        let request = self.archive(Method::PUT, directory)?.query(&[("directories", "keep")]);
        Ok(request.header(CONTENT_TYPE, "application/x-tar"))
    }

    /// A tar of the file or tree at `path`, whose top entry is called `name`. The guest decides what it holds.
    pub async fn get_archive(&self, path: &str, name: &str) -> Result<Archive> {
        unless_silent(send(self.archive(Method::GET, path)?.query(&[("name", name)]))).await?.map(Archive)
    }

    fn archive(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        Ok(self.request(method, ARCHIVE_PATH)?.query(&[("path", Some(path)), ("username", self.user.as_deref())]))
    }
}

/// A tar on its way from a guest.
pub struct Archive(Response);

impl Archive {
    /// The next piece, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        Ok(unless_silent(self.0.chunk()).await??)
    }
}
