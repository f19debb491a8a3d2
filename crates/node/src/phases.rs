//! Where a request's time went.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// Consecutive named stretches of time. Displays as the value of a `Server-Timing` header.
#[derive(Clone)]
pub struct Phases(Arc<Mutex<Marks>>);

struct Marks {
    last: Instant,
    ended: Vec<(&'static str, Duration)>,
}

impl Phases {
    pub fn start() -> Self {
        Self(Arc::new(Mutex::new(Marks { last: Instant::now(), ended: Vec::new() })))
    }

    pub fn ended(&self) -> Vec<(&'static str, Duration)> {
        self.0.lock().ended.clone()
    }

    /// Ends a phase, which began when the previous one ended.
    pub(crate) fn mark(&self, name: &'static str) {
        let (mut marks, now) = (self.0.lock(), Instant::now());
        let duration = now - std::mem::replace(&mut marks.last, now);
        marks.ended.push((name, duration));
    }
}

impl fmt::Display for Phases {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = |(name, duration): &(&str, Duration)| format!("{name};dur={:.3}", duration.as_secs_f64() * 1e3);
        formatter.write_str(&self.0.lock().ended.iter().map(entry).collect::<Vec<_>>().join(", "))
    }
}
