//! One side's events, time and latencies. Its JSON holds the whole histogram, so that several can be added exactly.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use hdrhistogram::Histogram;
use serde::Deserialize;
use serde_json::{Map, Value, json};

const PERCENTILES: [(&str, f64); 6] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p999", 0.999), ("p9999", 0.9999), ("max", 1.0)];
const LONGEST_LATENCY_US: u64 = 3_600_000_000;

pub struct Measure {
    pub events: u64,
    /// Since 1970, on this host's clock.
    pub started: Duration,
    pub duration: Duration,
    latency_us: Histogram<u64>,
}

impl Measure {
    pub fn new() -> Measure {
        let latency_us = Histogram::new_with_max(LONGEST_LATENCY_US, 2).expect("the bounds are valid");
        Measure { events: 0, started: Duration::ZERO, duration: Duration::ZERO, latency_us }
    }

    pub fn since(start: Instant) -> Measure {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Measure { started: now.saturating_sub(start.elapsed()), ..Measure::new() }
    }

    pub fn ended(&self) -> Duration {
        self.started + self.duration
    }

    pub fn record(&mut self, latency: Duration) {
        self.record_times(latency, 1);
    }

    pub fn record_times(&mut self, latency: Duration, times: u64) {
        self.latency_us.saturating_record_n(latency.as_micros() as u64, times);
    }

    /// Leaves the time as it is.
    pub fn add(&mut self, other: &Measure) {
        self.events = self.events.saturating_add(other.events);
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

    pub fn figures(&self, size: u32) -> Map<String, Value> {
        let figures = [
            ("events", json!(self.events)),
            ("seconds", json!(self.duration.as_secs_f64())),
            ("events_per_s", json!(self.events_per_s())),
            ("mb_per_s", json!(self.mb_per_s(size))),
        ];
        let latencies = PERCENTILES.map(|(name, quantile)| (format!("{name}_ms"), json!(self.latency_ms(quantile))));
        figures.into_iter().map(|(name, figure)| (name.to_owned(), figure)).chain(latencies).collect()
    }

    /// The figures, and all that they were made from.
    pub fn json(&self, size: u32) -> Value {
        let buckets = self.latency_us.iter_recorded();
        let buckets = Vec::from_iter(buckets.map(|it| (it.value_iterated_to(), it.count_since_last_iteration())));
        let mut figures = self.figures(size);
        figures.insert("started_us".into(), json!(self.started.as_micros() as u64));
        figures.insert("histogram_us".into(), json!(buckets));
        figures.into()
    }

    pub fn from_json(side: &Value) -> anyhow::Result<Measure> {
        #[derive(Deserialize)]
        struct Whole {
            events: u64,
            seconds: f64,
            started_us: u64,
            histogram_us: Vec<(u64, u64)>,
        }

        let Whole { events, seconds, started_us, histogram_us } = Whole::deserialize(side)?;
        let duration = Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds < 1e9);
        let (started, duration) = (Duration::from_micros(started_us), duration.context("its seconds are no time")?);
        let mut measure = Measure { events, started, duration, ..Measure::new() };
        histogram_us
            .into_iter()
            .for_each(|(latency_us, times)| measure.latency_us.saturating_record_n(latency_us, times));
        Ok(measure)
    }

    pub fn row(&self, side: &str, size: u32) -> [String; 11] {
        let [p50, p90, p99, p999, p9999, max] = PERCENTILES.map(|(_, at)| format!("{:.3}", self.latency_ms(at)));
        let (events, seconds) = (self.events.to_string(), format!("{:.2}", self.duration.as_secs_f64()));
        let (rate, megabytes) = (format!("{:.0}", self.events_per_s()), format!("{:.1}", self.mb_per_s(size)));
        [side.to_owned(), events, seconds, rate, megabytes, p50, p90, p99, p999, p9999, max]
    }
}
