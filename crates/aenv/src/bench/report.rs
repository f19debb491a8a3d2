//! What a benchmark found, for people and for programs.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

use super::{counts::Counts, platform::Platform};

pub const MIB: f64 = (1 << 20) as f64;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub benchmark: String,
    /// What it ran on, such as `firecracker 1.16.1` or `emulated 7.2.22`.
    pub setting: String,
    pub comparisons: Vec<Comparison>,
    pub bounds: Vec<Bound>,
    /// Figures that have no target.
    pub figures: Vec<Figure>,
    pub counts: Vec<CountsOf>,
    pub not_run: Vec<NotRun>,
    pub host: Platform,
}

/// A measure beside its baseline from the same run.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub measure: String,
    pub unit: String,
    pub ours: Spread,
    pub baseline_name: String,
    pub baseline: Spread,
    /// Of the medians.
    #[serde(deserialize_with = "number")]
    pub ratio: f64,
    /// The highest ratio that meets the target.
    pub target: f64,
    pub met: bool,
}

/// A measure whose target is a value.
#[derive(Serialize, Deserialize)]
pub struct Bound {
    #[serde(flatten)]
    pub figure: Figure,
    /// Such as `at most 5`.
    pub target: String,
    pub met: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub measure: String,
    #[serde(deserialize_with = "number")]
    pub value: f64,
    pub unit: String,
}

/// What the host did during a measure.
#[derive(Serialize, Deserialize)]
pub struct CountsOf {
    pub measure: String,
    #[serde(flatten)]
    pub counts: Counts,
}

/// A measure that could not be taken here.
#[derive(Serialize, Deserialize)]
pub struct NotRun {
    pub measure: String,
    pub reason: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Spread {
    #[serde(deserialize_with = "number")]
    pub p50: f64,
    #[serde(deserialize_with = "number")]
    pub p99: f64,
    pub samples: usize,
}

impl Spread {
    /// Percentiles by nearest rank, so with fewer than 100 samples `p99` is the largest.
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<f64> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let rank = |percent: usize| sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied();
        Self { p50: rank(50).unwrap_or(f64::NAN), p99: rank(99).unwrap_or(f64::NAN), samples: sorted.len() }
    }
}

/// JSON has null for what is not a number.
fn number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f64::NAN))
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

impl Report {
    pub fn new(benchmark: &str, setting: String) -> Self {
        Self {
            benchmark: benchmark.to_owned(),
            setting,
            comparisons: Vec::new(),
            bounds: Vec::new(),
            figures: Vec::new(),
            counts: Vec::new(),
            not_run: Vec::new(),
            host: Platform::of_this_host(),
        }
    }

    /// Adds a measure for which less is better.
    pub fn compare(&mut self, measure: &str, unit: &str, ours: Spread, baseline: (&str, Spread), target: f64) {
        let (baseline_name, baseline) = baseline;
        let ratio = ours.p50 / baseline.p50;
        self.comparisons.push(Comparison {
            measure: measure.to_owned(),
            unit: unit.to_owned(),
            ours,
            baseline_name: baseline_name.to_owned(),
            baseline,
            ratio,
            target,
            met: ratio <= target,
        });
    }

    pub fn at_most(&mut self, measure: &str, unit: &str, value: f64, most: f64) {
        let figure = Figure { measure: measure.to_owned(), value, unit: unit.to_owned() };
        self.bounds.push(Bound { figure, target: format!("at most {most}"), met: value <= most });
    }

    pub fn at_least(&mut self, measure: &str, unit: &str, value: f64, least: f64) {
        let figure = Figure { measure: measure.to_owned(), value, unit: unit.to_owned() };
        self.bounds.push(Bound { figure, target: format!("at least {least}"), met: value >= least });
    }

    pub fn figure(&mut self, measure: impl Into<String>, value: f64, unit: &str) {
        self.figures.push(Figure { measure: measure.into(), value, unit: unit.to_owned() });
    }

    pub fn count(&mut self, measure: &str, counts: Counts) {
        self.counts.push(CountsOf { measure: measure.to_owned(), counts });
    }

    pub fn not_run(&mut self, measure: &str, reason: &str) {
        self.not_run.push(NotRun { measure: measure.to_owned(), reason: reason.to_owned() });
    }

    /// Whether each target is met.
    pub fn verdicts(&self) -> impl Iterator<Item = bool> {
        self.comparisons.iter().map(|comparison| comparison.met).chain(self.bounds.iter().map(|bound| bound.met))
    }

    pub fn met(&self) -> bool {
        self.verdicts().all(|met| met)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_missed_by_a_higher_median_and_by_no_samples() {
        let spread = Spread::of((1..=200).rev().map(f64::from));
        assert_eq!((spread.p50, spread.p99), (100.0, 198.0));
        for (ours, met) in [(vec![150.0], true), (vec![151.0], false), (vec![], false)] {
            let mut report = Report::new("test", String::new());
            report.compare("time", "ms", Spread::of(ours), ("bare", spread), 1.5);
            assert_eq!(report.met(), met);
        }
    }

    #[test]
    fn a_report_without_samples_is_read_back() {
        let mut report = Report::new("test", String::new());
        report.compare("time", "ms", Spread::of([]), ("bare", Spread::of([])), 1.5);
        report.at_most("size", "MiB", f64::NAN, 1.0);
        let json = serde_json::to_string(&report).unwrap();
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Report>(&json).unwrap()).unwrap(), json);
    }
}
