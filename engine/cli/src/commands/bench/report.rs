//! A benchmark's figures. Megabytes are 10^6 bytes of event data, without attributes or framing.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde_json::{Map, Value, json};

use super::{Arguments, Scenario};
use crate::output;

const PERCENTILES: [(&str, f64); 6] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p999", 0.999), ("p9999", 0.9999), ("max", 1.0)];
const LONGEST_LATENCY_US: u64 = 3_600_000_000;

/// One side's events, time and latencies.
pub struct Measure {
    pub events: u64,
    pub duration: Duration,
    latency_us: Histogram<u64>,
}

impl Measure {
    pub fn new() -> Measure {
        let latency_us = Histogram::new_with_max(LONGEST_LATENCY_US, 2).expect("the bounds are valid");
        Measure { events: 0, duration: Duration::ZERO, latency_us }
    }

    pub fn record(&mut self, latency: Duration) {
        self.record_times(latency, 1);
    }

    pub fn record_times(&mut self, latency: Duration, times: u64) {
        self.latency_us.saturating_record_n(latency.as_micros() as u64, times);
    }

    pub fn add(&mut self, other: &Measure) {
        self.events += other.events;
        self.latency_us.add(&other.latency_us).expect("all histograms have the same bounds");
    }

    fn events_per_s(&self) -> f64 {
        if self.events == 0 { 0.0 } else { self.events as f64 / self.duration.as_secs_f64() }
    }

    fn mb_per_s(&self, size: u32) -> f64 {
        self.events_per_s() * f64::from(size) / 1e6
    }

    fn latency_ms(&self, quantile: f64) -> f64 {
        self.latency_us.value_at_quantile(quantile) as f64 / 1e3
    }

    fn json(&self, size: u32) -> Map<String, Value> {
        let figures = [
            ("events", json!(self.events)),
            ("seconds", json!(self.duration.as_secs_f64())),
            ("events_per_s", json!(self.events_per_s())),
            ("mb_per_s", json!(self.mb_per_s(size))),
        ];
        let latencies = PERCENTILES.map(|(name, quantile)| (format!("{name}_ms"), json!(self.latency_ms(quantile))));
        figures.into_iter().map(|(name, figure)| (name.to_owned(), figure)).chain(latencies).collect()
    }

    fn row(&self, side: &str, size: u32) -> [String; 11] {
        let [p50, p90, p99, p999, p9999, max] = PERCENTILES.map(|(_, at)| format!("{:.3}", self.latency_ms(at)));
        let (events, seconds) = (self.events.to_string(), format!("{:.2}", self.duration.as_secs_f64()));
        let (rate, megabytes) = (format!("{:.0}", self.events_per_s()), format!("{:.1}", self.mb_per_s(size)));
        [side.to_owned(), events, seconds, rate, megabytes, p50, p90, p99, p999, p9999, max]
    }
}

pub struct Report {
    pub publish: Measure,
    pub consume: Option<Measure>,
}

impl Report {
    /// The events of a fixed-rate run that were due and never sent. No latency counts them.
    fn unsent(&self, arguments: &Arguments) -> u64 {
        let due = u128::from(arguments.rate.unwrap_or(0)) * arguments.seconds.as_nanos() / 1_000_000_000;
        (due as u64).saturating_sub(self.publish.events)
    }

    /// The scenario's own figures at the top level, then each side's, then the settings.
    pub fn json(&self, arguments: &Arguments, topic: &Value) -> String {
        let headline = self.consume.as_ref().filter(|_| arguments.scenario != Scenario::CatchUp);
        let mut report = headline.unwrap_or(&self.publish).json(arguments.size);
        let rest = [
            ("publish", json!(self.publish.json(arguments.size))),
            ("consume", json!(self.consume.as_ref().map(|consume| consume.json(arguments.size)))),
            ("scenario", json!(arguments.scenario)),
            ("topic", json!(arguments.topic)),
            ("partitions", topic["partitions"].clone()),
            ("replicas", topic["replicas"].clone()),
            ("size", json!(arguments.size)),
            ("rate", json!(arguments.rate)),
            ("unsent", json!(self.unsent(arguments))),
            ("producers", json!(arguments.producers)),
            ("consumers", json!(arguments.consumer_count())),
            ("in_flight", json!(arguments.in_flight)),
            ("keyed", json!(arguments.keyed)),
            ("compression", json!(arguments.compression.name())),
            ("threads", json!(arguments.threads)),
        ];
        report.extend(rest.map(|(name, value)| (name.to_owned(), value)));
        Value::from(report).to_string()
    }

    pub fn text(&self, arguments: &Arguments) -> String {
        let heading = ["", "events", "seconds", "events/s", "MB/s", "p50", "p90", "p99", "p99.9", "p99.99", "max"];
        let consume = self.consume.as_ref().map(|consume| consume.row("consume", arguments.size));
        let table = output::table(heading, [self.publish.row("publish", arguments.size)].into_iter().chain(consume));
        let send = if arguments.rate.is_some() { "intended send" } else { "send" };
        let consume = match arguments.scenario {
            Scenario::Publish => String::new(),
            Scenario::Consume | Scenario::CatchUp => "; consume: ack to confirmation".to_owned(),
            Scenario::EndToEnd | Scenario::FanOut => format!("; consume: {send} to delivery"),
        };
        let behind = match self.unsent(arguments) {
            0 => String::new(),
            unsent => format!("\nBehind the rate at the end: {} not sent.", output::counted(unsent, "event")),
        };
        format!("{table}\nLatencies in ms. publish: {send} to acknowledgement{consume}.{behind}")
    }
}
