//! The comparison runs from end to end. What it measures here, on an unoptimised build, is not looked at.

use clap::Parser;
use serde_json::Value;
use weirline_bench::compare::{self, Arguments};

#[test]
fn the_comparison_fills_its_rows_and_leaves_only_its_results() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (binary, path) = (weirline_e2e::binary().to_str().unwrap(), directory.path().to_str().unwrap());
    let options = "compare --rows single,small,lone-events --rounds 1 --seconds 1".split(' ');
    compare::run(&Arguments::parse_from(options.chain([
        "--weirline",
        binary,
        "--baseline",
        binary,
        "--directory",
        path,
    ])))
    .unwrap();

    let results: Value =
        serde_json::from_slice(&std::fs::read(directory.path().join("results.json")).unwrap()).unwrap();
    let (round, [small, lone, single]) = (&results["rounds"][0], [0, 1, 2].map(|row| &results["rows"][row]));
    let figure = |name: &str| round[name].as_f64().unwrap();
    let ratio = figure("single.p50_ms") / (figure("sync.p50_ms") + figure("round-trip.p50_ms"));
    assert!((single["measured"]["median"].as_f64().unwrap() / ratio - 1.0).abs() < 1e-9, "{results:#}");
    assert!(figure("small.events_per_s") > 0.0);
    assert!(lone["measured"]["median"].as_f64().unwrap() > 128.0 && lone["baseline"]["median"].is_f64());
    let baseline = &results["baseline_rounds"][0];
    assert!(baseline["sync.p50_ms"] == round["sync.p50_ms"] && baseline["single.cpu_us"] != round["single.cpu_us"]);
    assert!(small["met"].is_null(), "a row whose peer did not run has no verdict");
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 2);
}
