//! Timings made of consecutive phases.

use std::time::Instant;

use super::report::{Report, Spread, milliseconds};

/// One sample: named phases in milliseconds, which add up to the whole.
pub struct Timing {
    last: Instant,
    phases: Vec<(String, f64)>,
}

impl Timing {
    pub fn start() -> Self {
        Self { last: Instant::now(), phases: Vec::new() }
    }

    pub fn mark(&mut self, name: &str) {
        let elapsed = milliseconds(std::mem::replace(&mut self.last, Instant::now()).elapsed());
        self.phases.push((name.to_owned(), elapsed));
    }

    /// Ends a request with the phases of its `Server-Timing` header. What they leave over, both ways, comes first.
    pub fn mark_request(&mut self, header: &str) {
        let entries = header.split(", ").filter_map(|entry| entry.split_once(";dur="));
        let inner: Vec<(String, f64)> =
            entries.filter_map(|(name, time)| Some((name.to_owned(), time.parse().ok()?))).collect();
        self.mark("http");
        self.phases
            .last_mut()
            .into_iter()
            .for_each(|(_, time)| *time -= inner.iter().map(|(_, time)| time).sum::<f64>());
        self.phases.extend(inner);
    }

    pub fn total(&self) -> f64 {
        self.phases.iter().map(|(_, time)| time).sum()
    }

    /// The time to the end of the named phase.
    pub fn through(&self, name: &str) -> f64 {
        let end = self.phases.iter().position(|(phase, _)| phase == name);
        end.map_or(f64::NAN, |end| self.phases[..=end].iter().map(|(_, time)| time).sum())
    }
}

pub fn totals(timings: &[Timing]) -> Spread {
    Spread::of(timings.iter().map(Timing::total))
}

/// Adds the median of each phase.
pub fn profile(report: &mut Report, what: &str, timings: &[Timing]) {
    let mut names: Vec<&str> = Vec::new();
    for (name, _) in timings.iter().flat_map(|timing| &timing.phases) {
        if !names.contains(&name.as_str()) {
            names.push(name);
        }
    }
    for name in names {
        let time = |timing: &Timing| timing.phases.iter().filter(|phase| phase.0 == name).map(|phase| phase.1).sum();
        report.figure(format!("{what}: {name}"), Spread::of(timings.iter().map(time)).p50, "ms");
    }
}
