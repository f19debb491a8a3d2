//! `aenv usage` and `aenv audit`.

use std::time::Duration;

use aenv_api::history::{AuditQuery, UsageEntry, UsageQuery};
use anyhow::Result;
use clap::{Args, builder::NonEmptyStringValueParser};
use indicatif::HumanBytes;
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use super::{store::Common, values};

#[derive(Args)]
pub struct Usage {
    /// The period's beginning: how long ago, such as 7d, or a date or time in UTC [default: 30 days before its end]
    #[arg(long, value_parser = moment, value_name = "TIME")]
    since: Option<Timestamp>,
    /// The period's end [default: now]
    #[arg(long, value_parser = moment, value_name = "TIME")]
    until: Option<Timestamp>,
    /// Give each value of this key of sandboxes' metadata a row
    #[arg(long, value_parser = NonEmptyStringValueParser::new(), value_name = "KEY")]
    by: Option<String>,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
pub struct Audit {
    /// Only requests since then: how long ago, such as 7d, or a date or time in UTC
    #[arg(long, value_parser = moment, value_name = "TIME")]
    since: Option<Timestamp>,
    /// Only requests before then
    #[arg(long, value_parser = moment, value_name = "TIME")]
    until: Option<Timestamp>,
    /// Only those of this key, by its ID in `aenv key list`
    #[arg(long, value_name = "ID")]
    key: Option<String>,
    /// Only those about this: a sandbox's whole ID, or a name
    #[arg(long, value_name = "ID")]
    subject: Option<String>,
    /// How many to show, the newest first
    #[arg(short = 'n', long, default_value_t = 100, value_name = "COUNT")]
    limit: usize,
    #[command(flatten)]
    common: Common,
}

fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let ago = || Timestamp::now().checked_sub(Duration::from_secs(values::seconds(text).ok()?)).ok();
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let moment = text.parse().ok().or_else(in_utc).or_else(ago);
    moment.ok_or("write how long ago, such as 12h or 7d, or a date or time, such as 2027-01-31 or 2027-01-31T08:00")
}

impl Usage {
    pub async fn run(self) -> Result<()> {
        let mut query = UsageQuery::default();
        (query.since, query.until, query.by) = (self.since, self.until, self.by);
        let entries = self.common.server.client()?.usage_report(&query).await?;
        let hours = |seconds: f64| format!("{:.2}", seconds / 3600.0);
        let times =
            |entry: &UsageEntry| [entry.sandbox_seconds, entry.cpu_seconds, entry.memory_gib_seconds].map(hours);
        let [sandboxes, cpus, memory] = ["SANDBOX-HOURS", "CPU-HOURS", "MEMORY GIB-HOURS"];
        let output = self.common.output;
        match &query.by {
            None => output.list(&entries, ["TEAM", sandboxes, cpus, memory, "STORAGE GIB-HOURS", "STORED"], |entry| {
                let [sandboxes, cpus, memory] = times(entry);
                let storage = hours(entry.storage_gib_seconds.unwrap_or_default());
                [entry.team.to_string(), sandboxes, cpus, memory, storage, HumanBytes(entry.storage_bytes).to_string()]
            }),
            Some(key) => {
                output.list(&entries, ["TEAM", &key.to_uppercase(), sandboxes, cpus, memory, "PAUSED"], |entry| {
                    let [sandboxes, cpus, memory] = times(entry);
                    let value = entry.value.clone().unwrap_or("(none)".to_owned());
                    [
                        entry.team.to_string(),
                        value,
                        sandboxes,
                        cpus,
                        memory,
                        HumanBytes(entry.storage_bytes).to_string(),
                    ]
                })
            }
        }
    }
}

impl Audit {
    pub async fn run(self) -> Result<()> {
        let mut query = AuditQuery::default();
        (query.since, query.until, query.key, query.subject) = (self.since, self.until, self.key, self.subject);
        query.limit = Some(self.limit.clamp(1, 1000) as u32);
        let entries = self.common.server.client()?.audit(&query, self.limit).await?;
        self.common.output.list(&entries, ["TIME", "KEY", "TEAM", "ACTION", "SUBJECT", "STATUS"], |entry| {
            [
                format!("{:.0}", entry.time),
                entry.key.clone(),
                entry.team.to_string(),
                entry.action.clone(),
                entry.subject.clone(),
                entry.status.map_or("unknown".to_owned(), |status| status.to_string()),
            ]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_is_a_date_a_time_or_an_age() {
        for text in ["2027-01-31", "2027-01-31T00:00", "2027-01-31 00:00:00", "2027-01-31T02:00:00+02:00"] {
            assert_eq!(moment(text).unwrap().to_string(), "2027-01-31T00:00:00Z", "{text}");
        }
        let two_days_ago = moment("2d").unwrap();
        assert_eq!(Timestamp::now().duration_since(two_days_ago).as_hours(), 48);
        assert!(["", "yesterday", "2027-13-01", "99999999999d"].iter().all(|text| moment(text).is_err()));
    }
}
