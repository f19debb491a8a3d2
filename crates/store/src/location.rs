//! Where a blob can be read from.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// Where a blob is, off this host. Manifests and roots hold these, so the serialised form must stay readable.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Location {
    /// A ZFile in our store.
    Stored {
        /// `sha256:` and the hash of the compressed bytes.
        digest: String,
        /// The number of compressed bytes.
        size: u64,
        /// How many of them opening it reads at the start.
        head: u64,
        /// How many of them opening it reads at the end.
        tail: u64,
    },
    /// An overlaybd layer that is read in place from an OCI registry.
    Registry {
        /// `host/path`.
        repository: String,
        digest: String,
        size: u64,
    },
}

impl Location {
    /// The digest of the bytes as they are kept there.
    pub fn digest(&self) -> &str {
        let (Self::Stored { digest, .. } | Self::Registry { digest, .. }) = self;
        digest
    }

    /// The number of bytes that are kept there.
    pub fn size(&self) -> u64 {
        let (Self::Stored { size, .. } | Self::Registry { size, .. }) = self;
        *size
    }
}

/// The hash in `digest`, which is safe in a path or URL.
pub(crate) fn hash_of(digest: &str) -> Result<&str, Error> {
    let hash = digest.strip_prefix("sha256:").filter(|hash| is_hash(hash));
    hash.ok_or_else(|| Error::Invalid(format!("{digest:?} is not a digest; write sha256: and 64 hexadecimal digits")))
}

pub(crate) fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `text` is a relative path that means the same in a URL, a bucket and a directory.
pub(crate) fn is_plain_path(text: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:".contains(&byte);
    text.split('/').all(|part| (1..=200).contains(&part.len()) && !part.starts_with('.') && part.bytes().all(plain))
}

pub(crate) fn is_loopback(url: &reqwest::Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
