//! The results as Markdown tables and as JSON.

use serde_json::{Value, json};

use super::results::{Results, Spread};
use super::rig::Rig;
use super::rows::Row;
use super::trials::{Subject, TRIALS};

/// The figures that the second table shows. The JSON has all.
const COLUMNS: [(&str, &str); 6] = [
    ("mb_per_s", "MB/s"),
    ("events_per_s", "Events/s"),
    ("cpu_ms_per_mb", "CPU ms/MB"),
    ("p50_ms", "p50 ms"),
    ("p99_ms", "p99 ms"),
    ("consume_mb_per_s", "Read back, MB/s"),
];

pub(super) fn tables(rig: &Rig, rows: &[&Row], results: &Results, baseline: Option<&Results>) -> String {
    let mut text =
        format!("{}. Medians of {} rounds, with the least and the most.\n\n", rig.machine(), results.rounds.len());
    let beside = |cell: &str| baseline.map(|_| format!(" {cell} |")).unwrap_or_default();
    text += &format!(
        "| Work | Measured |{} Target | |\n|---|---|{}---|---|\n",
        beside("Baseline"),
        beside("---").replace(' ', "")
    );
    let cell = |ratio: Option<Spread>| ratio.map_or("not run".to_owned(), |ratio| ratio.to_string());
    for row in rows {
        let ratio = row.measured(results, baseline);
        let verdict =
            ratio.and_then(|ratio| row.target.is_met(ratio.median)).map(|met| if met { "met" } else { "missed" });
        let before = beside(&cell(baseline.and_then(|baseline| row.measured(baseline, Some(baseline)))));
        text += &format!(
            "| {} | {} |{before} {} | {} |\n",
            row.title,
            cell(ratio),
            row.target,
            verdict.unwrap_or_default()
        );
    }
    let heading = COLUMNS.map(|(_, title)| title).join(" | ");
    text += &format!("\n| Trial | {heading} |\n|---|{}\n", "---|".repeat(COLUMNS.len()));
    for trial in TRIALS {
        let baseline = baseline.filter(|_| matches!(trial.subject, Subject::Weirline(_)));
        for (results, mark) in [(results, "")].into_iter().chain(baseline.map(|baseline| (baseline, " (baseline)"))) {
            let figures = COLUMNS.map(|(name, _)| results.figure(&format!("{}.{name}", trial.name)));
            if figures.iter().any(Option::is_some) {
                let cells = figures.map(|figure| figure.map(|figure| figure.to_string()).unwrap_or_default());
                text += &format!("| {}{mark} | {} |\n", trial.title, cells.join(" | "));
            }
        }
    }
    text
}

pub(super) fn json(rig: &Rig, rows: &[&Row], results: &Results, baseline: Option<&Results>) -> Value {
    let describe = |row: &&Row| {
        let ratio = row.measured(results, baseline);
        json!({
            "name": row.name,
            "title": row.title,
            "measured": ratio,
            "baseline": baseline.and_then(|baseline| row.measured(baseline, Some(baseline))),
            "target": row.target.to_string(),
            "met": ratio.and_then(|ratio| row.target.is_met(ratio.median)),
        })
    };
    json!({
        "version": 1,
        "machine": rig.machine(),
        "seconds": rig.duration.as_secs(),
        "rows": Vec::from_iter(rows.iter().map(describe)),
        "rounds": results.rounds,
        "baseline_rounds": baseline.map(|baseline| &baseline.rounds),
    })
}
