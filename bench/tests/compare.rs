//! The comparison runs from end to end. What it measures here, on an unoptimised build, is not looked at.

use std::process::Command;

use serde_json::Value;

#[test]
fn the_comparison_fills_its_rows_and_leaves_only_its_results() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut compare = Command::new(env!("CARGO_BIN_EXE_compare"));
    compare.args(["--rows", "single,small", "--rounds", "1", "--seconds", "1", "--weirline"]);
    let output = compare.arg(weirline_e2e::binary()).arg("--directory").arg(directory.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let results: Value =
        serde_json::from_slice(&std::fs::read(directory.path().join("results.json")).unwrap()).unwrap();
    let (round, [small, single]) = (&results["rounds"][0], [0, 1].map(|row| &results["rows"][row]));
    let figure = |name: &str| round[name].as_f64().unwrap();
    let ratio = figure("single.p50_ms") / (figure("sync.p50_ms") + figure("round-trip.p50_ms"));
    assert!((single["measured"]["median"].as_f64().unwrap() / ratio - 1.0).abs() < 1e-9, "{results:#}");
    assert!(figure("small.events_per_s") > 0.0);
    assert!(small["met"].is_null(), "a row whose peer did not run has no verdict");
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 2);
}
