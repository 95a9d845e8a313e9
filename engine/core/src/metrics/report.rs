//! What one scrape has gathered. Series with the same name and labels add up, and no family grows past a bound.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use weirline_replica::Latencies;

use super::Histogram;

/// Further series of a family are summed into one, whose labels all have the value [`OTHER`].
const MOST_SERIES: usize = 1_000;
/// No topic, subscription or tenant can have this name.
const OTHER: &str = "(other)";

type Labels = Vec<(&'static str, String)>;

/// Metrics by name, without the prefix `weirline_` or the suffix `_total`.
#[derive(Debug, Default)]
pub struct Report {
    families: BTreeMap<&'static str, Family>,
    histograms: BTreeMap<&'static str, (&'static str, Latencies)>,
}

/// The series of one counter or gauge.
#[derive(Debug)]
pub struct Family {
    help: &'static str,
    kind: MetricType,
    series: BTreeMap<Labels, u64>,
}

impl Family {
    /// Adds to the series that has no labels.
    pub fn add(&mut self, value: u64) {
        self.with(&[], value);
    }

    pub fn with(&mut self, labels: &[(&'static str, &str)], value: u64) {
        self.insert(labels.iter().map(|&(name, value)| (name, value.to_owned())).collect(), value);
    }

    fn insert(&mut self, mut labels: Labels, value: u64) {
        if self.series.len() >= MOST_SERIES && !self.series.contains_key(&labels) {
            labels.iter_mut().for_each(|(_, value)| OTHER.clone_into(value));
        }
        let total = self.series.entry(labels).or_default();
        *total = total.saturating_add(value);
    }
}

impl Report {
    pub fn counter(&mut self, name: &'static str, help: &'static str) -> &mut Family {
        self.family(name, help, MetricType::Counter)
    }

    pub fn gauge(&mut self, name: &'static str, help: &'static str) -> &mut Family {
        self.family(name, help, MetricType::Gauge)
    }

    /// `name` should end in `_seconds`.
    pub fn histogram(&mut self, name: &'static str, help: &'static str, histogram: &Histogram) {
        self.latencies(name, help, &histogram.get());
    }

    pub fn latencies(&mut self, name: &'static str, help: &'static str, latencies: &Latencies) {
        self.histograms.entry(name).or_insert((help, Latencies::default())).1.add(latencies);
    }

    fn family(&mut self, name: &'static str, help: &'static str, kind: MetricType) -> &mut Family {
        self.families.entry(name).or_insert(Family { help, kind, series: BTreeMap::new() })
    }

    pub fn absorb(&mut self, other: Report) {
        for (name, Family { help, kind, series }) in other.families {
            let family = self.family(name, help, kind);
            series.into_iter().for_each(|(labels, value)| family.insert(labels, value));
        }
        other.histograms.iter().for_each(|(name, (help, latencies))| self.latencies(name, help, latencies));
    }

    pub fn into_text(self) -> String {
        let (mut registry, mut text) = (Registry::with_prefix("weirline"), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).expect("the names are valid, and a string takes any write");
        text
    }
}

impl Collector for Report {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, family) in &self.families {
            let mut metric = encoder.encode_descriptor(name, family.help, None, family.kind)?;
            for (labels, value) in &family.series {
                let mut series = metric.encode_family(labels)?;
                match family.kind {
                    MetricType::Counter => series.encode_counter::<NoLabelSet, _, u64>(value, None)?,
                    _ => series.encode_gauge(&i64::try_from(*value).unwrap_or(i64::MAX))?,
                }
            }
        }
        for (name, (help, latencies)) in &self.histograms {
            let bounds = Latencies::BOUNDS_US.iter().map(|&us| us as f64 / 1e6).chain([f64::INFINITY]);
            let buckets: Vec<(f64, u64)> = bounds.zip(latencies.counts().iter().copied()).collect();
            let (sum, count) = (latencies.sum().as_secs_f64(), latencies.counts().iter().sum());
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
            metric.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn cores_add_up_and_label_values_stay_text() {
        let core = |value| {
            let (mut report, histogram) = (Report::default(), Histogram::default());
            report.counter("plain", "Help").add(value);
            report.gauge("labelled", "Help").with(&[("directory", "a\"b\\c\n")], value);
            histogram.observe(Duration::from_millis(value));
            report.histogram("wait_seconds", "Help", &histogram);
            report
        };
        let mut whole = core(1);
        whole.absorb(core(2));
        let text = whole.into_text();
        for line in [
            "weirline_plain_total 3",
            r#"weirline_labelled{directory="a\"b\\c\n"} 3"#,
            r#"weirline_wait_seconds_bucket{le="0.0005"} 0"#,
            r#"weirline_wait_seconds_bucket{le="0.001"} 1"#,
            r#"weirline_wait_seconds_bucket{le="+Inf"} 2"#,
            "weirline_wait_seconds_sum 0.003",
        ] {
            assert!(text.lines().any(|found| found == line), "no {line} in {text}");
        }
    }

    #[test]
    fn series_past_the_bound_are_summed_into_one() {
        let mut report = Report::default();
        (0..MOST_SERIES + 50).for_each(|topic| report.gauge("lag", "Help").with(&[("topic", &topic.to_string())], 2));
        let text = report.into_text();
        assert_eq!(text.lines().filter(|line| line.starts_with("weirline_lag")).count(), MOST_SERIES + 1);
        assert!(text.contains("weirline_lag{topic=\"(other)\"} 100\n"));
    }
}
