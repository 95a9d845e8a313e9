//! What commands print. Text from a server or a file may hold control characters, which must not reach a terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use anyhow::Context;
use serde_json::Value;
use weirline_record::{EventRef, json};

/// Writes a line to stdout. A reader that has left, as `head` does, is no failure.
pub fn print(text: &str) -> anyhow::Result<()> {
    write(format!("{text}\n").as_bytes()).map(drop)
}

/// Writes and flushes. False if the reader has left.
pub fn write(bytes: &[u8]) -> anyhow::Result<bool> {
    let mut stdout = io::stdout().lock();
    reader_remains(stdout.write_all(bytes).and_then(|()| stdout.flush()))
}

pub fn reader_remains(written: io::Result<()>) -> anyhow::Result<bool> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        other => other.map(|()| true).context("cannot write to stdout"),
    }
}

/// Writes a line to stderr. With that closed there is nobody to tell, and `eprintln!` would panic.
pub fn note(text: &str) {
    let lines: Vec<_> = text.lines().map(printable).collect();
    let _ = writeln!(io::stderr(), "{}", lines.join("\n"));
}

pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Appends an event as one line, or with `raw` its data alone and a line end.
pub fn push_event(event: EventRef<'_>, raw: bool, out: &mut Vec<u8>) {
    static IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());
    match raw.then(|| event.content()) {
        None => json::write_event(event, out),
        Some(data) if *IS_TERMINAL => {
            out.extend(String::from_utf8_lossy(&data).lines().map(printable).collect::<Vec<_>>().join("\n").bytes());
        }
        Some(data) => out.extend_from_slice(&data),
    }
    out.push(b'\n');
}

/// `1 event`, `2 events`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A JSON value as a table shows it: no quotes, and a dash for nothing.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => text.clone(),
        Value::Bool(truth) => if *truth { "yes" } else { "no" }.to_owned(),
        Value::Array(items) if items.is_empty() => "-".to_owned(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

/// The elements of a JSON list; none if it is not one.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Aligned columns under a heading.
pub fn table<const COLUMNS: usize>(
    heading: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> String {
    aligned(std::iter::once(heading.map(str::to_uppercase)).chain(rows))
}

/// A table of these members of each object, headed by their names.
pub fn table_of<const COLUMNS: usize>(members: [&str; COLUMNS], objects: &Value) -> String {
    table(members, items(objects).iter().map(|object| members.map(|member| cell(&object[member]))))
}

/// `table` with a first column that names each row's topic, if any row has one.
pub fn with_topics(table: String, topics: impl IntoIterator<Item = Option<String>>) -> String {
    let topics: Vec<String> = topics.into_iter().flatten().map(|topic| printable(&topic)).collect();
    let Some(width) = topics.iter().map(String::len).max() else { return table };
    let width = width.max("TOPIC".len());
    let cells = std::iter::once("TOPIC").chain(topics.iter().map(String::as_str));
    cells.zip(table.lines()).map(|(topic, line)| format!("{topic:width$}  {line}")).collect::<Vec<_>>().join("\n")
}

/// One labelled value a line.
pub fn properties<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> String {
    aligned(rows.into_iter().map(|(label, value)| [format!("{label}:"), value]))
}

fn aligned<const COLUMNS: usize>(rows: impl Iterator<Item = [String; COLUMNS]>) -> String {
    let rows: Vec<_> = rows.map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; COLUMNS]| {
        let pad = |(cell, width): (&String, usize)| format!("{cell}{}  ", " ".repeat(width - cell.chars().count()));
        row.iter().zip(widths).map(pad).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_aligned_and_shows_control_characters_as_text() {
        let rows = serde_json::json!([{"name": "é\n\u{1b}", "nodes": [1, 2]}, {"name": "b"}]);
        assert_eq!(table_of(["name", "nodes"], &rows), "NAME       NODES\né\\n\\u{1b}  1,2\nb          -");
    }
}
