//! Where an image's bytes come from.

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use crate::archive::Archive;
use crate::manifest::{self, Descriptor};
use crate::registry::Registry;
use crate::{Error, digest};

/// A blob in pieces. It ends with an error unless it had the digest that was asked for.
pub type Blob = BoxStream<'static, Result<Bytes, Error>>;

pub enum Source {
    Registry(Box<Registry>),
    Archive(Archive),
}

impl Source {
    pub async fn blob(&self, digest: &str, size: u64) -> Result<Blob, Error> {
        digest::validate(digest)?;
        let blob = match self {
            Self::Registry(registry) => registry.blob(digest).await?,
            Self::Archive(archive) => archive.blob(digest)?,
        };
        let mut received = 0;
        let bounded = blob.map(move |piece| {
            let piece = piece?;
            received += piece.len() as u64;
            if received > size {
                return Err(Error::damaged(format!("a blob is longer than the {size} bytes its manifest states")));
            }
            Ok(piece)
        });
        Ok(bounded.boxed())
    }

    pub async fn document(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        manifest::check_size(descriptor.size)?;
        self.blob(&descriptor.digest, descriptor.size).await?.map_ok(Vec::from).try_concat().await
    }

    pub async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        match self {
            Self::Registry(registry) => registry.manifest(Some(&descriptor.digest)).await,
            Self::Archive(_) => self.document(descriptor).await,
        }
    }
}
