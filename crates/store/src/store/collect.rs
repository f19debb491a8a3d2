//! Removing what nothing refers to. [`claims`](super::claims) says why this is safe beside writers.
//!
//! A collection makes two passes over the roots, however many blobs it removes. The first finds the candidates. Sweeps
//! are then written for all of them, and the second pass finds those that have come into use meanwhile.

use std::sync::OnceLock;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use serde::{Deserialize, Serialize};

use super::claims::{Mark, age};
use super::needed::Needed;
use super::sweep::Sweep;
use super::{PARALLEL, Store, path_of_hash};
use crate::Error;
use crate::location::is_hash;

/// The most blobs in one sweep. Writers get them back together, once all that are unused have been removed.
const SWEEP: usize = 100_000;
/// After this many removals have outlasted their retries, the store is taken to be away.
const MOST_TIMEOUTS: usize = 2 * PARALLEL;

/// How to collect.
#[derive(Clone, Copy, Debug)]
pub struct CollectOptions {
    /// Only report what would be removed.
    pub dry_run: bool,
    /// How long after its upload a blob is spared without a root. Too short a time makes publishing fail with
    /// [`Error::Missing`], but never damages a root.
    pub grace: Duration,
}

/// What a collection removed, or in a dry run would remove. Bytes are as stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CollectReport {
    pub roots: u64,
    pub kept_blobs: u64,
    pub kept_bytes: u64,
    pub removed_blobs: u64,
    pub removed_bytes: u64,
    /// Stale pins, and the sweeps of collectors that died.
    pub removed_pins: u64,
    /// Abandoned uploads.
    pub removed_uploads: u64,
    pub removed_upload_bytes: u64,
    /// What the operator has to see to, because collection cannot.
    pub advice: Option<String>,
}

struct Candidate {
    hash: [u8; 32],
    size: u64,
}

impl Candidate {
    fn mark(&self) -> Mark {
        Mark::from_be_bytes(self.hash.as_chunks().0[0])
    }

    fn path(&self) -> Path {
        path_of_hash(&hex::encode(self.hash))
    }
}

/// Removals that failed. The collection goes on without them, or one such object would keep all others for ever.
#[derive(Default)]
pub(super) struct Failures {
    first: Option<Error>,
    timeouts: usize,
}

impl Failures {
    /// Says whether the removal succeeded.
    pub fn note(&mut self, removal: Result<(), Error>) -> bool {
        let Err(error) = removal else { return true };
        self.timeouts += usize::from(matches!(error, Error::Unavailable(_)));
        self.first.get_or_insert(error);
        false
    }

    /// Fails if there is no point in going on.
    pub fn check(&self) -> Result<(), Error> {
        self.first.as_ref().filter(|_| self.timeouts >= MOST_TIMEOUTS).cloned().map_or(Ok(()), Err)
    }
}

impl Store {
    /// Removes the blobs that no root refers to, stale pins and abandoned uploads.
    ///
    /// A listing or a root that cannot be read stops it before any blob is removed. If something cannot be removed, it
    /// removes the rest and then fails.
    pub async fn collect(&self, options: CollectOptions) -> Result<CollectReport, Error> {
        self.ready().await?;
        // Without retries, so that whoever asks while the store is away is told at once.
        self.check_existing().await?;
        Self { retry_for: self.patience, ..self.clone() }.collect_patiently(options).await
    }

    async fn collect_patiently(&self, options: CollectOptions) -> Result<CollectReport, Error> {
        let mut report = CollectReport::default();
        let mut failures = Failures::default();
        // These come first so that they cannot pile up while a later step keeps failing. They also make room for the
        // sweeps on a full disk.
        self.remove_stale_claims(options, &mut report, &mut failures).await?;
        failures.note(self.remove_abandoned_uploads(options, &mut report).await);

        let mut needed = Needed::default();
        needed.update(self, options.grace).await?;
        report.roots = needed.roots;
        let candidates = self.candidates(&needed, options.grace, &mut report).await?;
        if options.dry_run {
            candidates.iter().for_each(|blob| report.count_removed(blob));
        } else if !candidates.is_empty() {
            let sweeps = Vec::from_iter(candidates.chunks(SWEEP).map(|_| OnceLock::new()));
            let sweeping = async {
                for (sweep, blobs) in sweeps.iter().zip(candidates.chunks(SWEEP)) {
                    let begun = self.begin_sweep(blobs.iter().map(Candidate::mark)).await?;
                    sweep.get_or_init(|| begun);
                }
                needed.update(self, options.grace).await?;
                self.remove_unneeded(&candidates, &sweeps, &needed, &mut report, &mut failures).await
            };
            // Renewals go on until the end, since one that was dropped on its way could put a finished sweep back.
            let finishing = async {
                let swept = sweeping.await;
                for sweep in &sweeps {
                    if let Some(sweep) = sweep.get() {
                        self.finish_sweep(sweep).await;
                    }
                }
                swept
            };
            tokio::select! {
                swept = finishing => swept?,
                never = self.keep_renewing(&sweeps) => match never {},
            }
        }
        failures.first.map_or(Ok(report), Err)
    }

    /// The blobs that are neither needed nor new. All blobs are counted as kept.
    async fn candidates(
        &self,
        needed: &Needed,
        grace: Duration,
        report: &mut CollectReport,
    ) -> Result<Vec<Candidate>, Error> {
        let mut candidates = Vec::new();
        let mut blobs = self.list_blobs().await?;
        while let Some(blob) = blobs.try_next().await? {
            let name = blob.path.filename().filter(|name| is_hash(name));
            let Some(hash) = name.and_then(|name| hex::FromHex::from_hex(name).ok()) else { continue };
            let candidate = Candidate { hash, size: blob.size };
            report.kept_blobs += 1;
            report.kept_bytes += blob.size;
            if !needed.marks.contains(&candidate.mark()) && age(blob.modified) >= grace {
                candidates.push(candidate);
            }
        }
        Ok(candidates)
    }

    async fn remove_unneeded(
        &self,
        candidates: &[Candidate],
        sweeps: &[OnceLock<Sweep>],
        needed: &Needed,
        report: &mut CollectReport,
        failures: &mut Failures,
    ) -> Result<(), Error> {
        let is_needed = |blob: &Candidate| needed.marks.contains(&blob.mark());
        let mut parts = Vec::from_iter(sweeps.iter().filter_map(OnceLock::get).zip(candidates.chunks(SWEEP)));
        // Writers are likely to be waiting for a sweep with a blob that has come into use, so those go first.
        parts.sort_by_cached_key(|(_, blobs)| !blobs.iter().any(is_needed));
        for (sweep, blobs) in parts {
            let doomed = Vec::from_iter(blobs.iter().filter(|blob| !is_needed(blob)));
            let doomed = &doomed;
            let mut removals = stream::iter(0..doomed.len())
                .map(|index| self.remove_swept(sweep, doomed[index].path()).map(move |removal| (index, removal)))
                .buffer_unordered(PARALLEL);
            while let Some((index, removal)) = removals.next().await {
                if failures.note(removal) {
                    report.count_removed(doomed[index]);
                }
                if let Err(error) = failures.check() {
                    // Other removals are still on their way.
                    sweep.note_stray_removal();
                    return Err(error);
                }
            }
            self.finish_sweep(sweep).await;
        }
        Ok(())
    }
}

impl CollectReport {
    fn count_removed(&mut self, blob: &Candidate) {
        self.kept_blobs -= 1;
        self.kept_bytes -= blob.size;
        self.removed_blobs += 1;
        self.removed_bytes += blob.size;
    }
}
