//! What an event costs, as measured: read from the comparison's file or from `weirline bench`, and filled up with the
//! reference machine's figures.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

const VERSION: u64 = 1;
const FILE_BYTES: u64 = 1 << 20;
/// The only default costs: a copy of the `costs.json` of the run that `docs/performance.md` shows.
const REFERENCE: &str = include_str!("reference.json");

/// A core's time for one event of this size.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Point {
    pub size: u32,
    pub cpu_us: f64,
}

/// How much of a core a lone node takes to store and deliver events of this size at this rate, below its peak.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Paced {
    pub rate: f64,
    pub size: u32,
    pub cores: f64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Costs {
    pub publish: Vec<Point>,
    pub consume: Vec<Point>,
    pub paced: Vec<Paced>,
    /// What storing a batch costs, however small it is.
    pub batch_cpu_us: Option<f64>,
    /// With three replicas, the whole cluster's CPU for a commit as a multiple of a lone node's.
    pub commit_factor: Option<f64>,
    /// With three replicas, the leader's and each follower's CPU as multiples of a lone node's.
    pub leader_factor: Option<f64>,
    pub follower_factor: Option<f64>,
    pub disk_mb_per_s: Option<f64>,
    /// What is stored beside an event's data.
    pub overhead_bytes: Option<f64>,
}

/// [`Costs`] with all that a plan needs. What commits and batches cost is left out of a plan unless it was measured.
pub struct Complete {
    pub publish: Vec<Point>,
    pub consume: Vec<Point>,
    pub paced: Vec<Paced>,
    pub batch_cpu_us: Option<f64>,
    pub commit_factor: Option<f64>,
    pub leader_factor: f64,
    pub follower_factor: f64,
    pub disk_mb_per_s: f64,
    pub overhead_bytes: f64,
}

impl Costs {
    pub fn read(&mut self, path: &Path, cores: u16) -> anyhow::Result<()> {
        let mut read = || {
            let mut bytes = Vec::new();
            std::fs::File::open(path)?.take(FILE_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= FILE_BYTES, "it is larger than 1 MiB");
            self.add_text(str::from_utf8(&bytes).context("it is not UTF-8")?, cores)
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    /// One JSON object, or several after one another.
    fn add_text(&mut self, text: &str, cores: u16) -> anyhow::Result<()> {
        let text = text.trim_start_matches('\u{FEFF}');
        ensure!(!text.trim().is_empty(), "it is empty");
        for report in serde_json::Deserializer::from_str(text).into_iter::<Value>() {
            let report = report.context("it is not JSON")?;
            let costs = match report["version"].as_u64() {
                _ if report["scenario"].is_string() => Costs::of_bench(&report, cores)?,
                Some(VERSION) if report["publish"].is_array() => Costs::deserialize(&report)?,
                Some(version) if version > VERSION => bail!("it has version {version}, and this build reads {VERSION}"),
                _ => bail!("it is neither the output of `weirline bench --json` nor a costs.json"),
            };
            self.add(costs)?;
        }
        Ok(())
    }

    /// A rate says only that an event costs no more than this: the disk or the client may have been the limit.
    fn of_bench(report: &Value, cores: u16) -> anyhow::Result<Costs> {
        let is_plain = matches!(report["scenario"].as_str(), Some("publish" | "consume"));
        ensure!(
            is_plain && report["rate"].is_null() && report["in_flight"].is_null() && report["replicas"] == 1,
            "a plan needs the publish or consume scenario with --replicas 1, and without --rate or --in-flight"
        );
        ensure!(
            report["from_file"] != true,
            "a plan needs a run without --events: give it --compression-ratio instead"
        );
        let size = u32::deserialize(&report["size"]).context("it has no size")?;
        let point =
            |side: &str| Some(Point { size, cpu_us: f64::from(cores) * 1e6 / report[side]["events_per_s"].as_f64()? });
        let publish = vec![point("publish").context("it has no publish rate")?];
        Ok(Costs { publish, consume: Vec::from_iter(point("consume")), ..Costs::default() })
    }

    fn add(&mut self, other: Costs) -> anyhow::Result<()> {
        let times = other.publish.iter().chain(&other.consume).map(|point| point.cpu_us);
        let times = times.chain(other.paced.iter().flat_map(|point| [point.rate, point.cores]));
        let factors = [
            other.batch_cpu_us,
            other.commit_factor,
            other.leader_factor,
            other.follower_factor,
            other.disk_mb_per_s,
            other.overhead_bytes,
        ];
        let is_sound = |figure: f64| figure > 0.0 && figure < 1e9;
        ensure!(times.chain(factors.into_iter().flatten()).all(is_sound), "each of its figures must be above zero");
        self.publish.extend(other.publish);
        self.consume.extend(other.consume);
        self.paced.extend(other.paced);
        self.batch_cpu_us = other.batch_cpu_us.or(self.batch_cpu_us);
        self.commit_factor = other.commit_factor.or(self.commit_factor);
        self.leader_factor = other.leader_factor.or(self.leader_factor);
        self.follower_factor = other.follower_factor.or(self.follower_factor);
        self.disk_mb_per_s = other.disk_mb_per_s.or(self.disk_mb_per_s);
        self.overhead_bytes = other.overhead_bytes.or(self.overhead_bytes);
        Ok(())
    }

    /// Fills what is missing from the reference machine, and names it.
    pub fn completed(self) -> (Complete, Vec<&'static str>) {
        let reference: Costs = serde_json::from_str(REFERENCE).expect("the reference is valid");
        let mut assumed = Vec::new();
        assumed.extend((self.paced.is_empty() && !reference.paced.is_empty()).then_some("commits"));
        let list = &mut assumed;
        let complete = Complete {
            publish: or(points(self.publish), points(reference.publish), "publishing", list),
            consume: or(points(self.consume), points(reference.consume), "consuming", list),
            paced: points(self.paced).unwrap_or(reference.paced),
            batch_cpu_us: self.batch_cpu_us.or(reference.batch_cpu_us),
            commit_factor: self.commit_factor.or(reference.commit_factor),
            leader_factor: or(self.leader_factor, reference.leader_factor, "leading", list),
            follower_factor: or(self.follower_factor, reference.follower_factor, "following", list),
            disk_mb_per_s: or(self.disk_mb_per_s, reference.disk_mb_per_s, "the disk's speed", list),
            overhead_bytes: or(self.overhead_bytes, reference.overhead_bytes, "the size of attributes", list),
        };
        (complete, assumed)
    }
}

fn points<T>(points: Vec<T>) -> Option<Vec<T>> {
    Some(points).filter(|points| !points.is_empty())
}

fn or<T>(measured: Option<T>, reference: Option<T>, name: &'static str, assumed: &mut Vec<&'static str>) -> T {
    assumed.extend(measured.is_none().then_some(name));
    measured.or(reference).expect("the reference has every figure")
}

/// The cost at `size`: on the line between its neighbours. Outside them it errs high, taking a smaller event to cost as
/// much as the smallest and a larger one to cost in proportion.
pub fn cpu_us_at(points: &[Point], size: u32) -> f64 {
    let below = points.iter().filter(|point| point.size <= size).max_by_key(|point| point.size);
    let above = points.iter().filter(|point| point.size > size).min_by_key(|point| point.size);
    match (below, above) {
        (Some(below), Some(above)) => {
            let part = f64::from(size - below.size) / f64::from(above.size - below.size);
            below.cpu_us + part * (above.cpu_us - below.cpu_us)
        }
        (Some(below), None) => below.cpu_us * f64::from(size.max(1)) / f64::from(below.size.max(1)),
        (None, above) => above.expect("there is a point").cpu_us,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BENCH: &str = r#"{"scenario":"consume","size":100,"replicas":1,"rate":null,
        "publish":{"events_per_s":500000},"consume":{"events_per_s":1000000}}"#;

    #[test]
    fn a_benchmark_s_rates_become_costs_and_the_rest_is_named_as_assumed() {
        let mut costs = Costs::default();
        costs.add_text(&format!("\u{FEFF}{BENCH}\r\n\r\n{}", BENCH.replace("100,", "300,")), 2).unwrap();
        let (costs, assumed) = costs.completed();
        assert_eq!((cpu_us_at(&costs.publish, 200), cpu_us_at(&costs.consume, 200)), (4.0, 2.0));
        assert_eq!(assumed, ["commits", "leading", "following", "the disk's speed", "the size of attributes"]);
    }

    #[test]
    fn a_cost_is_interpolated_between_sizes_and_errs_high_outside_them() {
        let points = [Point { size: 1000, cpu_us: 3.0 }, Point { size: 200, cpu_us: 1.0 }];
        assert_eq!([0, 200, 600, 1000, 4000].map(|size| cpu_us_at(&points, size)), [1.0, 1.0, 2.0, 3.0, 12.0]);
    }

    #[test]
    fn a_file_that_cannot_give_costs_is_refused_with_the_cause() {
        for (text, cause) in [
            (" \n".to_owned(), "empty"),
            ("events 12".to_owned(), "not JSON"),
            ("[1]".to_owned(), "neither"),
            (r#"{"version":2}"#.to_owned(), "version 2"),
            (r#"{"version":1,"publish":[{"size":1,"cpu_us":-1}]}"#.to_owned(), "above zero"),
            (r#"{"version":1,"publish":[],"paced":[{"rate":0,"size":1,"cores":1}]}"#.to_owned(), "above zero"),
            (BENCH.replace("500000", "0"), "above zero"),
            (BENCH.replace("null", "1000"), "without --rate"),
            (BENCH.replace(r#""replicas":1"#, r#""replicas":3"#), "--replicas 1"),
        ] {
            let error = Costs::default().add_text(&text, 1).unwrap_err();
            assert!(format!("{error:#}").contains(cause), "{text}: {error:#}");
        }
    }
}
