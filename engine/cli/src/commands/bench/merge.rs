//! Joins the reports of runs that loaded one cluster at the same time. The percentiles are those of all their events.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::Value;

use super::measure::Measure;
use super::report::Report;
use crate::output;

const FILE_BYTES: u64 = 64 << 20;
/// Below this, the time in which only some of the runs were at work makes the rate too low.
const GOOD_OVERLAP: f64 = 0.9;

pub fn files(paths: &[PathBuf]) -> anyhow::Result<Report> {
    let mut reports = Vec::new();
    for path in paths {
        reports.extend(read(path).with_context(|| format!("cannot use {}", path.display()))?);
    }
    merge(reports)
}

/// One report, or several after one another.
fn read(path: &Path) -> anyhow::Result<Vec<Report>> {
    let mut text = String::new();
    std::fs::File::open(path)?.take(FILE_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= FILE_BYTES, "it is larger than 64 MiB");
    let values = serde_json::Deserializer::from_str(text.trim_start_matches('\u{FEFF}')).into_iter::<Value>();
    let reports: Vec<_> =
        values.map(|value| Report::from_json(&value.context("it is not JSON")?)).collect::<Result<_, _>>()?;
    ensure!(!reports.is_empty(), "it is empty");
    Ok(reports)
}

fn merge(mut reports: Vec<Report>) -> anyhow::Result<Report> {
    let first = reports.first().context("there is no report")?;
    ensure!(
        reports.iter().all(|it| it.kind == first.kind && it.setup.rate.is_some() == first.setup.rate.is_some()),
        "the runs differ in their scenario, events, compression, keys, replicas or --in-flight, or only some have a --rate"
    );
    let publish = together(reports.iter().map(|report| &report.publish))?.expect("there is a report");
    let consume = together(reports.iter().filter_map(|report| report.consume.as_ref()))?;
    let mut all = Report { publish, consume, ..reports.remove(0) };
    let add = |sum: Option<u64>, more: Option<u64>| Some(sum?.saturating_add(more?));
    for Report { setup, .. } in reports {
        ensure!(!setup.runs.iter().any(|run| all.setup.runs.contains(run)), "a run is given twice");
        let sum = &mut all.setup;
        sum.runs.extend(setup.runs);
        sum.rate = add(sum.rate, setup.rate);
        sum.delivered_meanwhile = add(sum.delivered_meanwhile, setup.delivered_meanwhile);
        sum.unsent = sum.unsent.saturating_add(setup.unsent);
        sum.producers = sum.producers.saturating_add(setup.producers);
        sum.consumers = sum.consumers.saturating_add(setup.consumers);
        sum.threads = sum.threads.saturating_add(setup.threads);
    }
    Ok(all)
}

/// The time runs from the first start to the last end, so that no rates are added that did not hold at once.
fn together<'a>(sides: impl Iterator<Item = &'a Measure> + Clone) -> anyhow::Result<Option<Measure>> {
    let (starts, ends) = (sides.clone().map(|side| side.started), sides.clone().map(Measure::ended));
    let (Some(first_start), Some(last_end)) = (starts.clone().min(), ends.clone().max()) else { return Ok(None) };
    let shared = ends.min().zip(starts.max()).and_then(|(first_end, last_start)| first_end.checked_sub(last_start));
    let shared = shared.context("the runs were not at the same time: give all one --start-at, and check the clocks")?;
    let mut all = Measure::new();
    (all.started, all.duration) = (first_start, last_end - first_start);
    sides.for_each(|side| all.add(side));
    let overlap = shared.div_duration_f64(all.duration);
    if overlap < GOOD_OVERLAP {
        output::note(&format!("warning: all runs were at work for only {:.0}% of the time", overlap * 100.0));
    }
    Ok(Some(all))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    fn measure(latencies_us: impl Iterator<Item = u64>, start_s: u64) -> Measure {
        let mut measure = Measure::new();
        (measure.started, measure.duration) = (Duration::from_secs(start_s), Duration::from_secs(10));
        for latency_us in latencies_us {
            measure.record(Duration::from_micros(latency_us));
            measure.events += 1;
        }
        measure
    }

    fn report(run: &str, publish: &Measure) -> Value {
        json!({
            "version": 1, "scenario": "publish", "size": 100, "replicas": 3, "keyed": false, "compression": "lz4",
            "from_file": false, "runs": [run], "topic": "t", "partitions": 8, "rate": 500, "unsent": 1, "producers": 2,
            "consumers": 0, "threads": 2, "publish": publish.json(100),
        })
    }

    fn merged(reports: &[&Value]) -> anyhow::Result<Value> {
        Ok(merge(reports.iter().map(|report| Report::from_json(report)).collect::<Result<_, _>>()?)?.json())
    }

    #[test]
    fn merged_percentiles_are_those_of_all_events_in_any_order_of_merging() {
        let parts = [(1..9_000).step_by(1), (50_000..90_000_000).step_by(99_991), (0..7).step_by(1)];
        let [a, b, c] = [0, 1, 2].map(|it| report(&it.to_string(), &measure(parts[it].clone(), 100 + it as u64)));
        let mut whole = measure(parts.into_iter().flatten(), 100);
        whole.duration = Duration::from_secs(12);
        for all in [merged(&[&a, &b, &c]), merged(&[&c, &merged(&[&b, &a]).unwrap()])].map(Result::unwrap) {
            assert_eq!(all["publish"], whole.json(100));
            assert_eq!(["rate", "unsent", "producers"].map(|name| all[name].as_u64().unwrap()), [1500, 3, 6]);
        }
    }

    #[test]
    fn runs_that_do_not_belong_together_are_refused_with_the_cause() {
        let first = report("a", &measure(1..9, 100));
        let with = |name: &str, value: Value| {
            let mut other = report("b", &measure(1..9, 100));
            other[name] = value;
            other
        };
        for (other, cause) in [
            (first.clone(), "twice"),
            (report("b", &measure(1..9, 111)), "not at the same time"),
            (with("size", json!(101)), "differ"),
            (with("rate", Value::Null), "only some have a --rate"),
            (with("version", json!(2)), "version 2"),
            (with("version", Value::Null), "this release's"),
        ] {
            let error = merged(&[&first, &other]).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
