//! What commands print: tables for a person at a terminal, JSON for a program at the end of a pipe.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use comfy_table::{Table, presets};
use serde::Serialize;
use serde_json::Value;

/// The `--output` option. Flatten it into a command's arguments.
#[derive(Args, Clone, Copy)]
pub struct Output {
    /// How to print the result [default: table on a terminal, else json]
    #[arg(short, long = "output", value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Table,
    Json,
}

impl Output {
    /// Whether the user has named a format.
    pub fn is_chosen(self) -> bool {
        self.output.is_some()
    }

    pub fn is_json(self) -> bool {
        self.output.map_or_else(|| !io::stdout().is_terminal(), |format| format == Format::Json)
    }

    /// Prints `value` as JSON, or else the text that `describe` makes.
    pub fn print<T: Serialize + ?Sized>(self, value: &T, describe: impl FnOnce() -> String) -> Result<()> {
        print_line(&if self.is_json() { serde_json::to_string_pretty(value)? } else { describe() })
    }

    /// Prints `items` as a JSON array, or else as a table with a row for each.
    pub fn list<T: Serialize, const N: usize>(
        self,
        items: &[T],
        header: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        self.print(items, || table(header, items.iter().map(row)))
    }
}

/// Lays out rows in aligned columns.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    // Cells hold other people's text, which must not steer the terminal.
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| cell.replace(char::is_control, " "))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

/// Lays out an object with a row for each field that has a value.
pub fn fields(object: &Value) -> String {
    // A terminal is seen by others, and a token is only of use to a program.
    let is_shown = |(name, value): &(&String, &Value)| !value.is_null() && !name.ends_with("AccessToken");
    let row =
        |(name, value): (&String, &Value)| [name.clone(), value.as_str().map_or(value.to_string(), str::to_owned)];
    table(["FIELD", "VALUE"], object.as_object().into_iter().flatten().filter(is_shown).map(row))
}

/// Like `println!`, except that a reader who has gone, as `head` does, is no error.
pub fn print_line(text: &str) -> Result<()> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints nothing at all for no lines, so that `$(...)` and `xargs` get no empty word.
pub fn print_lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
    lines.into_iter().try_for_each(|line| print_line(line.as_ref()))
}

/// Prints a line on standard error. Unlike `eprintln!`, it survives a closed pipe.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}
