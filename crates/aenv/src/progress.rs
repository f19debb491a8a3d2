//! What shows on a terminal that long work is going on.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    bar.with_style(ProgressStyle::with_template(template).expect("the template is valid"))
}

pub fn bytes(total: Option<u64>) -> ProgressBar {
    match total {
        Some(total) => styled(ProgressBar::new(total), "{bar:40} {bytes}/{total_bytes} {bytes_per_sec}"),
        None => styled(ProgressBar::no_length(), "{bytes} {bytes_per_sec}"),
    }
}

pub fn count(total: u64, unit: &'static str) -> ProgressBar {
    let bar = styled(ProgressBar::new(total), "{bar:40} {pos}/{len} {msg}, {eta} left");
    bar.with_message(unit).with_finish(ProgressFinish::AndClear)
}

/// Turns until it is dropped.
pub fn spinner(message: impl Into<String>) -> ProgressBar {
    let bar = styled(ProgressBar::new_spinner(), "{spinner} {msg} {elapsed}").with_finish(ProgressFinish::AndClear);
    let bar = bar.with_message(message.into());
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

/// Shows a spinner if the work takes more than a moment.
pub async fn during<T>(message: impl Into<String>, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(result) = tokio::time::timeout(Duration::from_secs(1), &mut work).await {
        return result;
    }
    let _spinner = spinner(message);
    work.await
}
