//! How writers and collectors keep out of each other's way, with no lock and no conditional delete.
//!
//! Each side announces itself and then looks for the other, so at least one of them sees the other:
//!
//! | Writer | Collector |
//! |---|---|
//! | writes a *pin* that lists its blobs | writes a *sweep* that lists the blobs that it means to remove |
//! | waits until no sweep lists any of them | reads all pins, and then all roots |
//! | tests that they exist | removes the blobs that neither refers to |
//! | writes its root, then removes the pin | removes the sweep |
//!
//! A collector that misses a pin either wrote its sweep first, so that the writer waits and then learns the truth, or
//! came after the pin was removed, so that it finds the root.
//!
//! The claim of a process that died is ignored after [`STALE`]. Its owner relies on it only for [`TRUSTED`], and the
//! difference allows for requests on their way and for clocks that disagree.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use futures::TryStreamExt;
use object_store::ObjectMeta;
use object_store::path::Path;
use uuid::Uuid;

use super::{PARALLEL, Store};
use crate::Error;
use crate::location::hash_of;

pub(super) const STALE: Duration = Duration::from_secs(15 * 60);
pub(super) const TRUSTED: Duration = Duration::from_secs(5 * 60);
/// How often a sweep is written again, and how long a writer waits for one.
const MINUTE: Duration = Duration::from_secs(60);

/// The first 64 bits of a digest, by which claims list blobs. A collision can only spare a blob or delay a writer.
pub(super) type Mark = u64;

pub(super) fn mark(digest: &str) -> Result<Mark, Error> {
    Mark::from_str_radix(&hash_of(digest)?[..16], 16).map_err(|error| Error::Invalid(error.to_string()))
}

pub(super) fn age(modified: impl Into<SystemTime>) -> Duration {
    modified.into().elapsed().unwrap_or_default()
}

/// Why blobs are pinned.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// Left in place, to give a blob that was already there the grace period of a new one.
    Upload,
    /// Held while a root is written, whatever the grace period.
    Publish,
}

/// A pin or sweep that this process wrote.
pub(crate) struct Claim {
    pub(super) path: Path,
    pub(super) written: SystemTime,
    document: Vec<u8>,
}

impl Store {
    /// Pins blobs. Once this returns, those that exist stay for as long as the pin holds.
    pub(crate) async fn pin(&self, purpose: Purpose, digests: Vec<String>) -> Result<Claim, Error> {
        let marks = digests.iter().map(|digest| mark(digest)).collect::<Result<HashSet<_>, _>>()?;
        let prefix = match purpose {
            Purpose::Upload => "pins/upload-",
            Purpose::Publish => "pins/publish-",
        };
        let pin = self.claim(prefix, &marks).await?;
        let mut pause = Duration::from_millis(10);
        let error = loop {
            match self.claimed("sweeps", Duration::ZERO).await {
                Ok(doomed) if doomed.is_disjoint(&marks) => return Ok(pin),
                Ok(_) if age(pin.written) < MINUTE => tokio::time::sleep(pause).await,
                Ok(_) => {
                    let place = self.place();
                    break Error::Unavailable(format!("a collection in {place} holds a blob; try again in 15 minutes"));
                }
                Err(error) => break error,
            }
            pause = (pause * 2).min(Duration::from_secs(2));
        };
        self.release(&pin.path).await;
        Err(error)
    }

    pub(super) async fn claim(&self, prefix: &str, marks: &HashSet<Mark>) -> Result<Claim, Error> {
        let mut document = Vec::from_iter(marks.iter().flat_map(|mark| mark.to_be_bytes()));
        document.extend(crc32c::crc32c(&document).to_be_bytes());
        let claim = Claim { path: format!("{prefix}{}", Uuid::new_v4()).into(), written: SystemTime::now(), document };
        self.put(&claim.path, claim.document.clone()).await?;
        Ok(claim)
    }

    /// Keeps a sweep fresh, and fails if writers may have begun to ignore it.
    pub(super) async fn renew(&self, sweep: &mut Claim) -> Result<(), Error> {
        let now = SystemTime::now();
        if age(sweep.written) < MINUTE {
            return Ok(());
        }
        self.put(&sweep.path, sweep.document.clone()).await?;
        if age(std::mem::replace(&mut sweep.written, now)) > TRUSTED {
            return Err(Error::Unavailable("collection was held up for too long to go on safely; run it again".into()));
        }
        Ok(())
    }

    /// Removes a claim. One that stays goes stale.
    pub(super) async fn release(&self, claim: &Path) {
        if let Err(error) = self.delete(claim).await {
            tracing::warn!("cannot remove {claim}: {error}");
        }
    }

    /// The blobs that the live claims under `prefix` list.
    pub(super) async fn claimed(&self, prefix: &str, grace: Duration) -> Result<HashSet<Mark>, Error> {
        let live = self.list(prefix).try_filter(move |claim| std::future::ready(is_live(claim, grace)));
        let mut claims = live.map_ok(|claim| self.read_claim(claim.location)).try_buffer_unordered(PARALLEL);
        let mut marks = HashSet::new();
        while let Some(listed) = claims.try_next().await? {
            marks.extend(listed);
        }
        Ok(marks)
    }

    async fn read_claim(&self, path: Path) -> Result<Vec<Mark>, Error> {
        let Some(document) = self.get(&path).await? else { return Ok(Vec::new()) };
        match document.split_last_chunk() {
            Some((marks, checksum)) if crc32c::crc32c(marks).to_be_bytes() == *checksum => {
                Ok(marks.as_chunks().0.iter().copied().map(Mark::from_be_bytes).collect())
            }
            _ => Err(Error::Damaged(format!("{path} in {} is damaged; try again in 15 minutes", self.place()))),
        }
    }
}

pub(super) fn is_live(claim: &ObjectMeta, grace: Duration) -> bool {
    age(claim.last_modified) < if claim.location.as_ref().starts_with("pins/upload-") { grace } else { STALE }
}
