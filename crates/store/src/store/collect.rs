//! Removing what nothing refers to. [`claims`](super::claims) says why this is safe beside writers.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::claims::{Claim, Mark, STALE, age, is_live, mark};
use super::{PARALLEL, Store, blob_path};
use crate::Error;
use crate::location::is_hash;

/// The most blobs in one sweep, which every writer has to read.
const SWEEP: usize = 100_000;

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
    digest: String,
    mark: Mark,
    size: u64,
}

impl Store {
    /// Removes the blobs that no root refers to, stale pins and abandoned uploads. A root that cannot be read stops it.
    pub async fn collect(&self, options: CollectOptions) -> Result<CollectReport, Error> {
        self.ready().await?;
        let (needed, roots) = self.needed(options.grace, None).await?;
        let mut report = CollectReport { roots, ..CollectReport::default() };
        let mut candidates = Vec::new();
        let mut blobs = self.list("blobs");
        while let Some(blob) = blobs.try_next().await? {
            let Some(hash) = blob.location.filename().filter(|name| is_hash(name)) else { continue };
            let digest = format!("sha256:{hash}");
            let mark = mark(&digest)?;
            report.kept_blobs += 1;
            report.kept_bytes += blob.size;
            if !needed.contains(&mark) && age(blob.last_modified) >= options.grace {
                candidates.push(Candidate { digest, mark, size: blob.size });
            }
        }
        drop(needed);
        for candidates in candidates.chunks(SWEEP) {
            let removed = if options.dry_run {
                candidates.iter().collect()
            } else {
                self.sweep(candidates, options.grace).await?
            };
            report.removed_blobs += removed.len() as u64;
            report.removed_bytes += removed.iter().map(|blob| blob.size).sum::<u64>();
        }
        report.kept_blobs -= report.removed_blobs;
        report.kept_bytes -= report.removed_bytes;
        report.removed_pins = self.remove_stale_claims(options).await?;
        self.remove_abandoned(options, report).await
    }

    /// The blobs that pins and roots refer to, and the number of roots. Pins come first, as a root replaces one.
    async fn needed(&self, grace: Duration, mut sweep: Option<&mut Claim>) -> Result<(HashSet<Mark>, u64), Error> {
        let (mut needed, mut count) = (self.claimed("pins", grace).await?, 0);
        let mut roots = self.list_roots("");
        while let Some((_, root)) = roots.try_next().await? {
            count += 1;
            for (digest, _) in root.stored() {
                needed.insert(mark(&digest)?);
            }
            if let Some(sweep) = &mut sweep {
                self.renew(sweep).await?;
            }
        }
        Ok((needed, count))
    }

    /// Announces `candidates`, then removes and returns those that are still not needed.
    async fn sweep<'a>(&self, candidates: &'a [Candidate], grace: Duration) -> Result<Vec<&'a Candidate>, Error> {
        let mut sweep = self.claim("sweeps/", &candidates.iter().map(|blob| blob.mark).collect()).await?;
        let needed = match self.needed(grace, Some(&mut sweep)).await {
            Ok((needed, _)) => needed,
            Err(error) => {
                self.release(&sweep.path).await;
                return Err(error);
            }
        };
        let doomed = Vec::from_iter(candidates.iter().filter(|blob| !needed.contains(&blob.mark)));
        // A delete that seems to fail may yet land, so from here an error leaves the sweep until it is stale.
        for batch in doomed.chunks(PARALLEL) {
            self.renew(&mut sweep).await?;
            let paths = batch.iter().map(|blob| blob_path(&blob.digest)).collect::<Result<Vec<_>, _>>()?;
            join_all(paths.iter().map(|path| self.delete(path))).await.into_iter().collect::<Result<(), _>>()?;
        }
        self.release(&sweep.path).await;
        Ok(doomed)
    }

    async fn remove_stale_claims(&self, options: CollectOptions) -> Result<u64, Error> {
        let claims = futures::StreamExt::chain(self.list("pins"), self.list("sweeps"));
        let stale = claims.try_filter(move |claim| std::future::ready(!is_live(claim, options.grace)));
        let removals = stale
            .map_ok(|claim| async move { if options.dry_run { Ok(()) } else { self.delete(&claim.location).await } });
        removals.try_buffer_unordered(PARALLEL).try_fold(0, |count, ()| std::future::ready(Ok(count + 1))).await
    }

    async fn remove_abandoned(
        &self,
        options: CollectOptions,
        mut report: CollectReport,
    ) -> Result<CollectReport, Error> {
        let Some(directory) = self.directory.clone() else {
            let advice = "to remove abandoned uploads, give the bucket a lifecycle rule with \
                AbortIncompleteMultipartUpload and DaysAfterInitiation 1";
            return Ok(CollectReport { advice: Some(advice.into()), ..report });
        };
        let task = tokio::task::spawn_blocking(move || {
            for name in ["blobs", "roots", "pins", "sweeps"] {
                remove_staged(&directory.join(name), options, &mut report)?;
            }
            Ok(report)
        });
        task.await.unwrap_or_else(|error| Err(io::Error::other(error))).map_err(|error: io::Error| {
            Error::Unavailable(format!("cannot remove abandoned uploads: {error}; check the directory's permissions"))
        })
    }
}

/// A file is written as `NAME#NUMBER`, which listings hide, and is then renamed.
fn remove_staged(path: &std::path::Path, options: CollectOptions, report: &mut CollectReport) -> io::Result<()> {
    let mut visit = || {
        for entry in fs_err::read_dir(path)? {
            let entry = entry?;
            let name = entry.file_name();
            let number = name.to_str().and_then(|name| name.rsplit_once('#')?.1.parse::<u64>().ok());
            if entry.file_type()?.is_dir() {
                remove_staged(&entry.path(), options, report)?;
            } else if number.is_some()
                && let Ok(metadata) = entry.metadata()
                && age(metadata.modified()?) >= options.grace.max(STALE)
            {
                if !options.dry_run {
                    fs_err::remove_file(entry.path())?;
                }
                report.removed_uploads += 1;
                report.removed_upload_bytes += metadata.len();
            }
        }
        Ok(())
    };
    // Another collector may have come first.
    visit().or_else(|error: io::Error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
