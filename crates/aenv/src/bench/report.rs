//! What a benchmark found, for people and for programs.

use std::time::Duration;

use serde::Serialize;

use crate::output::table;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub benchmark: &'static str,
    /// What it ran on, such as `firecracker 1.16.1` or `emulated 7.2.22`.
    pub setting: String,
    pub comparisons: Vec<Comparison>,
    pub bounds: Vec<Bound>,
    /// Figures that have no target.
    pub figures: Vec<Figure>,
}

/// A measure beside its baseline from the same run.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub measure: String,
    pub unit: &'static str,
    pub ours: Spread,
    pub baseline_name: &'static str,
    pub baseline: Spread,
    /// Of the medians.
    pub ratio: f64,
    /// The highest ratio that meets the target.
    pub target: f64,
    pub met: bool,
}

/// A measure whose target is a value.
#[derive(Serialize)]
pub struct Bound {
    #[serde(flatten)]
    pub figure: Figure,
    /// Such as `at most 5`.
    pub target: String,
    pub met: bool,
}

#[derive(Serialize)]
pub struct Figure {
    pub measure: String,
    pub value: f64,
    pub unit: &'static str,
}

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub p50: f64,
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

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

impl Report {
    pub fn new(benchmark: &'static str, setting: String) -> Self {
        Self { benchmark, setting, comparisons: Vec::new(), bounds: Vec::new(), figures: Vec::new() }
    }

    /// Adds a measure for which less is better.
    pub fn compare(
        &mut self,
        measure: &str,
        unit: &'static str,
        ours: Spread,
        baseline: (&'static str, Spread),
        target: f64,
    ) {
        let ((baseline_name, baseline), measure) = (baseline, measure.to_owned());
        let ratio = ours.p50 / baseline.p50;
        self.comparisons.push(Comparison {
            measure,
            unit,
            ours,
            baseline_name,
            baseline,
            ratio,
            target,
            met: ratio <= target,
        });
    }

    pub fn at_most(&mut self, measure: &str, unit: &'static str, value: f64, most: f64) {
        let figure = Figure { measure: measure.to_owned(), value, unit };
        self.bounds.push(Bound { figure, target: format!("at most {most}"), met: value <= most });
    }

    pub fn at_least(&mut self, measure: &str, unit: &'static str, value: f64, least: f64) {
        let figure = Figure { measure: measure.to_owned(), value, unit };
        self.bounds.push(Bound { figure, target: format!("at least {least}"), met: value >= least });
    }

    pub fn figure(&mut self, measure: impl Into<String>, value: f64, unit: &'static str) {
        self.figures.push(Figure { measure: measure.into(), value, unit });
    }

    pub fn met(&self) -> bool {
        self.comparisons.iter().all(|comparison| comparison.met) && self.bounds.iter().all(|bound| bound.met)
    }

    pub fn describe(&self) -> String {
        let verdict = |target: &dyn std::fmt::Display, met| format!("{target} {}", if met { "met" } else { "MISSED" });
        let comparisons = self.comparisons.iter().map(|row| {
            let value = |value: f64| format!("{value:.2} {}", row.unit);
            [
                row.measure.clone(),
                value(row.ours.p50),
                value(row.ours.p99),
                row.baseline_name.to_owned(),
                value(row.baseline.p50),
                value(row.baseline.p99),
                format!("{:.2}", row.ratio),
                verdict(&row.target, row.met),
            ]
        });
        let comparisons = table(["MEASURE", "P50", "P99", "AGAINST", "P50", "P99", "RATIO", "TARGET"], comparisons);
        let comparisons = if self.comparisons.is_empty() { String::new() } else { comparisons + "\n\n" };
        let row =
            |figure: &Figure, target| [figure.measure.clone(), format!("{:.2} {}", figure.value, figure.unit), target];
        let bounds = self.bounds.iter().map(|bound| row(&bound.figure, verdict(&bound.target, bound.met)));
        let figures = bounds.chain(self.figures.iter().map(|figure| row(figure, String::new())));
        format!(
            "{}: {}\n\n{comparisons}{}",
            self.benchmark,
            self.setting,
            table(["FIGURE", "VALUE", "TARGET"], figures)
        )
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
}
