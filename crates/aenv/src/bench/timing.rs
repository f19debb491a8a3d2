//! Timings made of consecutive phases.

use std::time::Instant;

use super::{
    counts::Counts,
    report::{Report, Spread, milliseconds},
};

/// One sample: named phases in milliseconds, which add up to the whole.
pub struct Timing {
    last: Instant,
    phases: Vec<(String, f64)>,
    counts: Option<Counts>,
}

impl Timing {
    pub fn start() -> Self {
        Self { last: Instant::now(), phases: Vec::new(), counts: None }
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
        if let Some((_, http)) = self.phases.last_mut() {
            *http -= inner.iter().map(|(_, time)| time).sum::<f64>();
        }
        self.phases.extend(inner);
    }

    /// Adds what the host did in the same time.
    pub fn with(self, counts: Counts) -> Self {
        Self { counts: Some(counts), ..self }
    }

    pub fn total(&self) -> f64 {
        self.phases.iter().map(|(_, time)| time).sum()
    }

    /// The time to the end of the named phase, if there was one.
    fn through(&self, name: &str) -> Option<f64> {
        let end = self.phases.iter().position(|(phase, _)| phase == name)?;
        Some(self.phases[..=end].iter().map(|(_, time)| time).sum())
    }
}

pub fn totals(timings: &[Timing]) -> Spread {
    Spread::of(timings.iter().map(Timing::total))
}

/// The times until the guests' CPUs ran.
pub fn until_running(timings: &[Timing]) -> Spread {
    Spread::of(timings.iter().map(|timing| timing.through("resume").unwrap_or(f64::NAN)))
}

/// The share of starts or resumes that did not have to launch a hypervisor.
pub fn pooled_percent(timings: &[Timing]) -> f64 {
    let pooled = timings.iter().filter(|timing| timing.through("launch").is_none());
    100.0 * pooled.count() as f64 / timings.len() as f64
}

/// Adds the median of each count, and of each phase if there are several.
pub fn profile(report: &mut Report, what: &str, timings: &[Timing]) {
    let counts: Vec<Counts> = timings.iter().filter_map(|timing| timing.counts).collect();
    if !counts.is_empty() {
        report.count(what, Counts::median(&counts));
    }
    let mut names: Vec<&str> = Vec::new();
    for (name, _) in timings.iter().flat_map(|timing| &timing.phases) {
        if !names.contains(&name.as_str()) {
            names.push(name);
        }
    }
    if names.len() == 1 {
        return;
    }
    for name in names {
        let time = |timing: &Timing| timing.phases.iter().filter(|phase| phase.0 == name).map(|phase| phase.1).sum();
        report.figure(format!("{what}: {name}"), Spread::of(timings.iter().map(time)).p50, "ms");
    }
}

/// Adds the figures of requests that were made at once.
pub fn profile_burst(report: &mut Report, burst: &[Timing], rate_unit: &str) {
    let count = burst.len();
    let last = burst.iter().map(Timing::total).fold(0.0, f64::max);
    report.figure(format!("burst of {count}: median"), totals(burst).p50, "ms");
    report.figure(format!("burst of {count}: last"), last, "ms");
    report.figure(format!("burst of {count}: rate"), count as f64 * 1e3 / last, rate_unit);
    report.figure(format!("burst of {count}: served from a pool"), pooled_percent(burst), "%");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_that_launches_a_hypervisor_is_not_pooled() {
        let timings = ["resume;dur=1", "launch;dur=9, resume;dur=1", "attach;dur=1", "load;dur=2"].map(|header| {
            let mut timing = Timing::start();
            timing.mark_request(header);
            timing
        });
        assert_eq!(pooled_percent(&timings), 75.0);
    }
}
