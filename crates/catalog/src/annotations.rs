//! What is noted about a sandbox only so that it can be shown. Nothing in a sandbox's life depends on it.
//!
//! In memory the annotations are one of the record's extras. A row has them in its `options` instead, since a node of the
//! first release would copy an extra into the sandbox's snapshots. Such a node drops them when it writes the row.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Options, Sandbox};

const EXTRA: &str = "annotations";

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Annotations {
    /// The snapshot of another sandbox that it was started from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_from: Option<Uuid>,
    /// The target of its latest rollback.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rolled_back_to: Option<Uuid>,
    /// Its deadline. Once it has stopped, this is as far after `end_at` as the time that it had left.
    #[serde(skip_serializing_if = "Option::is_none")]
    deadline: Option<Timestamp>,
}

/// The column `options`.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredOptions {
    #[serde(flatten)]
    pub options: Options,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub annotations: Option<Annotations>,
}

impl Sandbox {
    pub fn annotations(&self) -> Annotations {
        self.extra(EXTRA).ok().flatten().unwrap_or_default()
    }

    pub fn annotate(&mut self, change: impl FnOnce(&mut Annotations)) {
        let mut annotations = self.annotations();
        change(&mut annotations);
        self.set_extra(EXTRA, Some(&annotations).filter(|annotations| **annotations != Annotations::default()));
    }

    pub fn set_deadline(&mut self, deadline: Timestamp) {
        self.end_at = deadline;
        self.annotate(|annotations| annotations.deadline = Some(deadline));
    }

    /// Notes that it stops at `now`, with the time that it has left. Call this before its state is changed.
    pub fn stop_clock(&mut self, now: Timestamp) {
        let deadline = self.time_left(now).and_then(|left| now.checked_add(left).ok());
        self.end_at = now;
        self.annotate(|annotations| annotations.deadline = deadline);
    }

    /// The time until its deadline: from `now` if it runs, and otherwise from when it stopped.
    pub fn time_left(&self, now: Timestamp) -> Option<Duration> {
        let left = match self.is_active() {
            true => self.end_at.duration_since(now),
            false => self.annotations().deadline?.duration_since(self.end_at),
        };
        Some(left.try_into().unwrap_or_default())
    }

    /// The columns `env` and `options`.
    pub(crate) fn stored_parts(&self) -> (BTreeMap<String, String>, StoredOptions) {
        let annotations = self.extra(EXTRA).ok().flatten();
        let mut plain = self.clone();
        if annotations.is_some() {
            plain.annotate(|annotations| *annotations = Annotations::default());
        }
        (plain.env, StoredOptions { options: plain.options, annotations })
    }
}
