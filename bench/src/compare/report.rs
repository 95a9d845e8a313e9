//! The results as Markdown tables and as JSON.

use serde_json::{Value, json};

use super::results::Results;
use super::rig::Rig;
use super::rows::Row;
use super::trials::TRIALS;

/// The figures that the second table shows. The JSON has all.
const COLUMNS: [(&str, &str); 6] = [
    ("mb_per_s", "MB/s"),
    ("events_per_s", "Events/s"),
    ("cpu_ms_per_mb", "CPU ms/MB"),
    ("p50_ms", "p50 ms"),
    ("p99_ms", "p99 ms"),
    ("consume_mb_per_s", "Read back, MB/s"),
];

pub(super) fn tables(rig: &Rig, rows: &[&Row], results: &Results) -> String {
    let mut text =
        format!("{}. Medians of {} rounds, with the least and the most.\n\n", rig.machine(), results.rounds.len());
    text += "| Work | Measured | Target | |\n|---|---|---|---|\n";
    for row in rows {
        let ratio = results.spread(|round| row.ratio(round));
        let verdict =
            ratio.and_then(|ratio| row.target.is_met(ratio.median)).map(|met| if met { "met" } else { "missed" });
        let ratio = ratio.map_or("not run".to_owned(), |ratio| ratio.to_string());
        text += &format!("| {} | {ratio} | {} | {} |\n", row.title, row.target, verdict.unwrap_or_default());
    }
    let heading = COLUMNS.map(|(_, title)| title).join(" | ");
    text += &format!("\n| Trial | {heading} |\n|---|{}\n", "---|".repeat(COLUMNS.len()));
    for trial in TRIALS {
        let figures = COLUMNS.map(|(name, _)| results.figure(&format!("{}.{name}", trial.name)));
        if figures.iter().any(Option::is_some) {
            let cells = figures.map(|figure| figure.map(|figure| figure.to_string()).unwrap_or_default());
            text += &format!("| {} | {} |\n", trial.title, cells.join(" | "));
        }
    }
    text
}

pub(super) fn json(rig: &Rig, rows: &[&Row], results: &Results) -> Value {
    let describe = |row: &&Row| {
        let ratio = results.spread(|round| row.ratio(round));
        let met = ratio.and_then(|ratio| row.target.is_met(ratio.median));
        json!({ "name": row.name, "title": row.title, "measured": ratio, "target": row.target.to_string(), "met": met })
    };
    let rows: Vec<_> = rows.iter().map(describe).collect();
    json!({ "version": 1, "machine": rig.machine(), "seconds": rig.duration.as_secs(), "rows": rows, "rounds": results.rounds })
}
