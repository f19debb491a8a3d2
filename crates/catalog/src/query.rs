//! What the queries share: optional conditions, paging, and reading columns.

use std::{
    fmt::{self, Display},
    str::FromStr,
};

use jiff::Timestamp;
use sqlx::{AnyPool, AssertSqlSafe, Row, any::AnyRow};

use crate::{Error, Result};

/// A position in a list that is ordered by a number and then by a text.
#[derive(Debug, Clone)]
pub struct Cursor(pub(crate) i64, pub(crate) String);

impl Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

impl FromStr for Cursor {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (number, text) = text.split_once('.').ok_or(())?;
        Ok(Self(number.parse().map_err(drop)?, text.to_owned()))
    }
}

pub struct Page<T> {
    pub items: Vec<T>,
    /// Where the next page starts, if there is one.
    pub next: Option<Cursor>,
}

impl<T> Page<T> {
    /// Makes a page of a query that asked for one item more than `limit`.
    pub(crate) fn new(mut items: Vec<T>, limit: u32, cursor: impl Fn(&T) -> Cursor) -> Self {
        let more = items.len() > limit as usize;
        items.truncate(limit as usize);
        Self { next: items.last().filter(|_| more).map(cursor), items }
    }
}

pub(crate) enum Value {
    Number(i64),
    Text(String),
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

/// A query put together from constant pieces. Values only ever travel as parameters.
#[derive(Default)]
pub(crate) struct Query {
    sql: String,
    values: Vec<Value>,
}

impl Query {
    /// Appends `sql`, in which each `?` stands for the next of `values`.
    pub fn push<const N: usize>(&mut self, sql: &'static str, values: [Value; N]) -> &mut Self {
        let mut pieces = sql.split('?');
        self.sql.extend([" ", pieces.next().unwrap_or_default()]);
        for (value, piece) in values.into_iter().zip(pieces) {
            self.values.push(value);
            self.sql += &format!("${}{piece}", self.values.len());
        }
        self
    }

    pub async fn fetch<T>(self, pool: &AnyPool, read: impl Fn(&AnyRow) -> Result<T>) -> Result<Vec<T>> {
        let query = self.values.into_iter().fold(sqlx::query(AssertSqlSafe(self.sql)), |query, value| match value {
            Value::Number(number) => query.bind(number),
            Value::Text(text) => query.bind(text),
        });
        query.fetch_all(pool).await?.iter().map(read).collect()
    }
}

pub(crate) fn damaged(error: impl Display) -> Error {
    Error::Damaged(error.to_string())
}

pub(crate) fn convert<T: TryFrom<i64, Error: Display>>(number: i64) -> Result<T> {
    T::try_from(number).map_err(damaged)
}

pub(crate) fn parsed<T: FromStr<Err: Display>>(row: &AnyRow, column: &str) -> Result<T> {
    row.try_get::<String, _>(column)?.parse().map_err(damaged)
}

pub(crate) fn time(row: &AnyRow, column: &str) -> Result<Timestamp> {
    Timestamp::from_microsecond(row.try_get(column)?).map_err(damaged)
}
