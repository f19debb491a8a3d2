//! The audit log: which key asked for which change.

use aenv_api::history::{AuditEntry, AuditQuery};
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};

use crate::{
    Catalog, Cursor, Page, Result,
    query::{convert, parsed, time},
    reserve::Need,
};

fn read(row: &AnyRow) -> Result<(String, AuditEntry)> {
    let mut entry = AuditEntry::default();
    entry.time = time(row, "asked_at")?;
    entry.key = row.try_get("key_id")?;
    entry.team = parsed(row, "team")?;
    entry.action = row.try_get("action")?;
    entry.subject = row.try_get("subject")?;
    entry.status = Some(convert(row.try_get("status")?)?).filter(|status| *status != 0);
    entry.is_administrative = row.try_get::<i64, _>("is_administrative")? != 0;
    Ok((row.try_get("id")?, entry))
}

impl Catalog {
    /// Each entry comes with an ID, so that adding it again after a lost reply changes nothing.
    pub async fn add_to_audit(&self, entries: &[(String, AuditEntry)]) -> Result<()> {
        let insert = || {
            let mut insert = sql!("INSERT INTO audit VALUES");
            for (index, (id, entry)) in entries.iter().enumerate() {
                insert.push(if index == 0 { "" } else { "," }, []);
                insert = insert.list([
                    entry.time.into(),
                    id.into(),
                    (&entry.key).into(),
                    (&entry.team).into(),
                    (&entry.action).into(),
                    (&entry.subject).into(),
                    u32::from(entry.status.unwrap_or(0)).into(),
                    entry.is_administrative.into(),
                ]);
            }
            insert.push("ON CONFLICT DO NOTHING", []);
            insert
        };
        if entries.is_empty() {
            return Ok(());
        }
        transact!(self, Need::Optional, |change| change.run(insert()).await?).map(drop)
    }

    /// The newest first.
    pub async fn audit(
        &self,
        filter: &AuditQuery,
        with_administrative: bool,
        after: Option<Cursor>,
        limit: u32,
    ) -> Result<Page<AuditEntry>> {
        let until = filter.until.unwrap_or(Timestamp::MAX).as_microsecond();
        let Cursor(time, id) = after.unwrap_or(Cursor(until, String::new()));
        let mut query = sql!("SELECT * FROM audit WHERE asked_at <= $1 AND (asked_at, id) < ($1, $2)", time, &id);
        let has_better_index = filter.key.is_some() || filter.subject.is_some();
        self.confine(&mut query, if has_better_index { "AND team || '' = ?" } else { "AND team = ?" });
        if !with_administrative {
            query.push("AND is_administrative = 0", []);
        }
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
