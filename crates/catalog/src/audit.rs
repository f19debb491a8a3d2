//! The audit log: which key asked for which change.

use aenv_api::history::{AuditEntry, AuditQuery};
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};

use crate::{
    Catalog, Cursor, Page, Result,
    query::{convert, parsed, time},
};

fn read(row: &AnyRow) -> Result<(String, AuditEntry)> {
    let mut entry = AuditEntry::default();
    entry.time = time(row, "asked_at")?;
    entry.key = row.try_get("key_id")?;
    entry.team = parsed(row, "team")?;
    entry.action = row.try_get("action")?;
    entry.subject = row.try_get("subject")?;
    entry.status = Some(convert(row.try_get("status")?)?).filter(|status| *status != 0);
    Ok((row.try_get("id")?, entry))
}

impl Catalog {
    /// Each entry comes with an ID, so that adding it again after a lost reply changes nothing.
    pub async fn add_to_audit(&self, entries: &[(String, AuditEntry)]) -> Result<()> {
        let insert = || {
            let mut insert = sql!("INSERT INTO audit VALUES");
            for (index, (id, AuditEntry { time, key, team, action, subject, status, .. })) in entries.iter().enumerate()
            {
                insert.push(if index == 0 { "" } else { "," }, []);
                let status = u32::from(status.unwrap_or(0));
                let values =
                    [(*time).into(), id.into(), key.into(), team.into(), action.into(), subject.into(), status.into()];
                insert = insert.list(values);
            }
            insert.push("ON CONFLICT DO NOTHING", []);
            insert
        };
        if entries.is_empty() { Ok(()) } else { self.change(insert).await.map(drop) }
    }

    /// The newest first.
    pub async fn audit(&self, filter: &AuditQuery, after: Option<Cursor>, limit: u32) -> Result<Page<AuditEntry>> {
        let until = filter.until.unwrap_or(Timestamp::MAX).as_microsecond();
        let Cursor(time, id) = after.unwrap_or(Cursor(until, String::new()));
        let mut query = sql!("SELECT * FROM audit WHERE asked_at <= $1 AND (asked_at, id) < ($1, $2)", time, &id);
        self.confine(&mut query, "AND team = ?");
        if let Some(since) = filter.since {
            query.push("AND asked_at >= ?", [since.into()]);
        }
        if let Some(key) = &filter.key {
            query.push("AND key_id = ?", [key.into()]);
        }
        if let Some(subject) = &filter.subject {
            query.push("AND subject = ?", [subject.into()]);
        }
        query.push("ORDER BY asked_at DESC, id DESC LIMIT ?", [(i64::from(limit) + 1).into()]);
        let found = self.all(query, read).await?;
        let page = Page::new(found, limit, |(id, entry)| Cursor(entry.time.as_microsecond(), id.clone()));
        Ok(Page { items: page.items.into_iter().map(|(_, entry)| entry).collect(), next: page.next })
    }
}
