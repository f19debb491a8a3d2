//! What the queries share: statements, paging, and reading columns.

use std::{
    fmt::{self, Display},
    str::FromStr,
    time::Duration,
};

use aenv_api::team::Team;
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{
    Any, AssertSqlSafe, Postgres, Row,
    any::{AnyArguments, AnyRow},
    postgres::PgArguments,
};
use uuid::Uuid;

use crate::{Catalog, Error, Result, change::back_off, pool::Pool};

const ANSWER_WITHIN: Duration = Duration::from_secs(20);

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

/// A statement whose `$1`, `$2` and so on stand for the values that follow it.
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::query::Query::new($text, vec![$($crate::query::Value::from($value)),*])
    };
}

pub(crate) enum Value {
    Number(Option<i64>),
    Text(Option<String>),
}

macro_rules! values {
    ($($kind:ident: $type:ty => $convert:expr;)*) => {$(
        impl From<Option<$type>> for Value {
            fn from(value: Option<$type>) -> Self {
                Self::$kind(value.map($convert))
            }
        }

        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Some(value).into()
            }
        }
    )*};
}

values! {
    Number: i64 => i64::from;
    Number: u32 => i64::from;
    Number: bool => i64::from;
    Number: Timestamp => Timestamp::as_microsecond;
    // PostgreSQL refuses NUL. Nothing stored has one but messages.
    Text: &str => |text| text.replace('\0', "\u{fffd}");
    Text: &String => |text| text.replace('\0', "\u{fffd}");
    Text: &Team => Team::to_string;
    Text: Uuid => |id| id.to_string();
}

/// A statement put together from constant pieces. Values only ever travel as parameters.
pub(crate) struct Query {
    sql: String,
    values: Vec<Value>,
}

impl Query {
    pub fn new(sql: impl Into<String>, values: Vec<Value>) -> Self {
        Self { sql: sql.into(), values }
    }

    pub fn only_reads(&self) -> bool {
        self.sql.starts_with("SELECT")
    }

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

    /// Appends a list in parentheses, which must not be empty.
    pub fn list(mut self, values: impl IntoIterator<Item = Value>) -> Self {
        for (index, value) in values.into_iter().enumerate() {
            self.push(if index == 0 { "(?" } else { ", ?" }, [value]);
        }
        self.push(")", []);
        self
    }

    /// Like [`Self::list`], for texts of which there may be none. The empty text is added, and must match no row.
    pub fn texts(self, texts: &[&str]) -> Self {
        self.list(texts.iter().chain([&""]).map(|text| (*text).into()))
    }

    pub fn for_sqlite(&self) -> sqlx::query::Query<'static, Any, AnyArguments> {
        self.values.iter().fold(sqlx::query(AssertSqlSafe(self.sql.clone())), |query, value| match value {
            Value::Number(number) => query.bind(*number),
            Value::Text(text) => query.bind(text.clone()),
        })
    }

    pub fn for_postgres(&self) -> sqlx::query::Query<'static, Postgres, PgArguments> {
        self.values.iter().fold(sqlx::query(AssertSqlSafe(self.sql.clone())), |query, value| match value {
            Value::Number(number) => query.bind(*number),
            Value::Text(text) => query.bind(text.as_deref()),
        })
    }
}

impl Catalog {
    /// Bounds the wait for a database across a network, which may never answer. The box keeps callers' futures small.
    pub(crate) async fn in_time<T>(&self, work: BoxFuture<'_, Result<T>>) -> Result<T> {
        match self.is_shared() {
            true => tokio::time::timeout(ANSWER_WITHIN, work).await.unwrap_or_else(|_| Err(Error::silent())),
            false => work.await,
        }
    }

    pub(crate) async fn rows(&self, pool: &Pool, query: Query) -> Result<Vec<AnyRow>> {
        let mut attempts = 0;
        loop {
            match self.in_time(Box::pin(pool.rows(&query))).await {
                Err(error) if error.is_worth_repeating(&mut attempts) => back_off(attempts).await,
                result => return result,
            }
        }
    }

    pub(crate) async fn all<T>(&self, query: Query, read: fn(&AnyRow) -> Result<T>) -> Result<Vec<T>> {
        self.rows(&self.0.readers, query).await?.iter().map(read).collect()
    }

    pub(crate) async fn one<T>(&self, query: Query, read: fn(&AnyRow) -> Result<T>) -> Result<Option<T>> {
        Ok(self.all(query, read).await?.pop())
    }

    pub(crate) async fn finds(&self, query: Query) -> Result<bool> {
        Ok(!self.rows(&self.0.readers, query).await?.is_empty())
    }

    pub(crate) async fn count(&self, query: Query) -> Result<usize> {
        Ok(self.one(query, |row| convert(row.try_get(0)?)).await?.unwrap_or_default())
    }
}

/// Reads a row's first column.
pub(crate) fn first<T: FromStr<Err: Display>>(row: &AnyRow) -> Result<T> {
    row.try_get::<String, _>(0)?.parse().map_err(damaged)
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(damaged)
}

pub(crate) fn from_json<T: DeserializeOwned>(row: &AnyRow, column: &str) -> Result<T> {
    serde_json::from_str(&row.try_get::<String, _>(column)?).map_err(damaged)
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
