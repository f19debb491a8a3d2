//! Reports as text for a terminal, or as Markdown.

use super::{
    platform::Platform,
    report::{Figure, MIB, Report},
};
use crate::output;

#[derive(Clone, Copy)]
pub enum Style {
    Terminal,
    Markdown,
}

/// Headings and tables, with an empty line between them.
pub struct Page {
    style: Style,
    blocks: Vec<String>,
}

impl Page {
    pub fn new(style: Style) -> Self {
        Self { style, blocks: Vec::new() }
    }

    pub fn finish(self) -> String {
        self.blocks.join("\n\n")
    }

    pub fn heading(&mut self, text: &str) {
        self.blocks.push(match self.style {
            Style::Terminal => text.to_owned(),
            Style::Markdown => format!("## {text}"),
        });
    }

    /// A table with no rows is left out.
    pub fn table<const N: usize>(&mut self, header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
        let rows: Vec<_> = rows.into_iter().collect();
        if rows.is_empty() {
            return;
        }
        self.blocks.push(match self.style {
            Style::Terminal => output::table(header.map(str::to_uppercase).each_ref().map(String::as_str), rows),
            Style::Markdown => {
                let mut lines = vec![markdown_row(&header.map(str::to_owned)), format!("|{}", "---|".repeat(N))];
                lines.extend(rows.iter().map(|row| markdown_row(row)));
                lines.join("\n")
            }
        });
    }

    pub fn platform(&mut self, platform: &Platform) {
        self.table(["Host", "Value"], platform.rows());
    }

    pub fn report(&mut self, report: &Report) {
        self.heading(&format!("{}: {}", report.benchmark, report.setting));

        let comparisons = report.comparisons.iter().map(|row| {
            let value = |value: f64| format!("{value:.2} {}", row.unit);
            [
                row.measure.clone(),
                value(row.ours.p50),
                value(row.ours.p99),
                row.baseline_name.clone(),
                value(row.baseline.p50),
                value(row.baseline.p99),
                row.ours.samples.to_string(),
                format!("{:.2}", row.ratio),
                verdict(&row.target.to_string(), row.met),
            ]
        });
        self.table(["Measure", "p50", "p99", "Against", "p50", "p99", "Samples", "Ratio", "Target"], comparisons);

        let row =
            |figure: &Figure, target| [figure.measure.clone(), format!("{:.2} {}", figure.value, figure.unit), target];
        let bounds = report.bounds.iter().map(|bound| row(&bound.figure, verdict(&bound.target, bound.met)));
        let figures = report.figures.iter().map(|figure| row(figure, String::new()));
        self.table(["Figure", "Value", "Target"], bounds.chain(figures));

        let counts = report.counts.iter().map(|row| {
            [
                row.measure.clone(),
                format!("{:.0}", row.counts.fuse_round_trips),
                format!("{:.0}", row.counts.ublk_requests),
                format!("{:.2} MiB", row.counts.bytes_served / MIB),
                format!("{:.2} MiB", row.counts.bytes_copied / MIB),
                format!("{:.0} ms", row.counts.host_cpu_ms),
            ]
        });
        self.table(
            ["Counts", "FUSE round trips", "ublk requests", "Served", "Copied", "Host CPU outside guests"],
            counts,
        );

        self.table(["Not run", "Reason"], report.not_run.iter().map(|row| [row.measure.clone(), row.reason.clone()]));
    }
}

fn verdict(target: &str, met: bool) -> String {
    format!("{target} {}", if met { "met" } else { "MISSED" })
}

fn markdown_row(cells: &[String]) -> String {
    let cells: Vec<_> = cells.iter().map(|cell| cell.replace('|', "\\|").replace(char::is_control, " ")).collect();
    format!("| {} |", cells.join(" | "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_command_stays_in_its_markdown_cell() {
        let mut page = Page::new(Style::Markdown);
        page.table(["Reason"], [["`yes | head` failed:\nno space".to_owned()]]);
        assert_eq!(page.finish(), "| Reason |\n|---|\n| `yes \\| head` failed: no space |");
    }
}
