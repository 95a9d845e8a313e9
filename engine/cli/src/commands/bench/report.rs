//! A benchmark's figures. Megabytes are 10^6 bytes of event data, without attributes or framing.

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::measure::Measure;
use super::{Arguments, Scenario};
use crate::output;

const VERSION: u64 = 1;

/// What runs must share to be merged.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kind {
    scenario: Scenario,
    size: u32,
    replicas: u32,
    in_flight: Option<u32>,
    keyed: bool,
    compression: String,
    /// Whether the events were a file's.
    from_file: bool,
}

/// What a merge adds up.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// A random name for each run.
    pub runs: Vec<String>,
    /// Of the first run.
    pub topic: String,
    pub partitions: u32,
    pub rate: Option<u64>,
    /// The events of a fixed-rate run that were due and never sent. No latency counts them.
    pub unsent: u64,
    /// The deliveries by the time that publishing ended, if the two ran together.
    pub delivered_meanwhile: Option<u64>,
    pub producers: u64,
    pub consumers: u64,
    pub threads: u64,
}

/// What a scenario measured.
pub struct Outcome {
    pub publish: Measure,
    pub consume: Option<Measure>,
    pub delivered_meanwhile: Option<u64>,
}

pub struct Report {
    pub kind: Kind,
    pub setup: Setup,
    pub publish: Measure,
    pub consume: Option<Measure>,
}

impl Report {
    pub fn new(arguments: &Arguments, topic: &Value, outcome: Outcome) -> anyhow::Result<Report> {
        let Outcome { publish, consume, delivered_meanwhile } = outcome;
        let Arguments { scenario, size, in_flight, keyed, rate, .. } = *arguments;
        let (compression, from_file) = (arguments.compression.name().to_owned(), arguments.events.is_some());
        let replicas = u32::deserialize(&topic["replicas"])?;
        let due = u128::from(rate.unwrap_or(0)) * arguments.seconds.as_nanos() / 1_000_000_000;
        let setup = Setup {
            runs: vec![format!("{:016x}", fastrand::u64(..))],
            topic: arguments.topic.clone(),
            partitions: u32::deserialize(&topic["partitions"])?,
            rate,
            unsent: (due as u64).saturating_sub(publish.events),
            delivered_meanwhile,
            producers: arguments.producer_count().into(),
            consumers: arguments.consumer_count().into(),
            threads: arguments.threads.into(),
        };
        Ok(Report {
            kind: Kind { scenario, size, replicas, in_flight, keyed, compression, from_file },
            setup,
            publish,
            consume,
        })
    }

    pub fn from_json(report: &Value) -> anyhow::Result<Report> {
        let version = report["version"].as_u64().filter(|_| report["scenario"].is_string());
        let version = version.context("it is not what this release's `weirline bench --json` prints")?;
        ensure!(version == VERSION, "it has version {version}, and this build reads {VERSION}");
        let consume = Some(&report["consume"]).filter(|side| !side.is_null());
        Ok(Report {
            kind: Kind::deserialize(report)?,
            setup: Setup::deserialize(report)?,
            publish: Measure::from_json(&report["publish"])?,
            consume: consume.map(Measure::from_json).transpose()?,
        })
    }

    /// How well the consumers kept up.
    fn delivered_share(&self) -> Option<f64> {
        Some(self.setup.delivered_meanwhile? as f64 / self.consume.as_ref()?.events.max(1) as f64)
    }

    /// The scenario's own figures at the top level, each side's, and the settings.
    pub fn json(&self) -> Value {
        let Kind { scenario, size, .. } = self.kind;
        let headline = self.consume.as_ref().filter(|_| scenario != Scenario::CatchUp);
        let mut report = headline.unwrap_or(&self.publish).figures(size);
        let rest = json!({
            "version": VERSION,
            "publish": self.publish.json(size),
            "consume": self.consume.as_ref().map(|consume| consume.json(size)),
            "delivered_share": self.delivered_share(),
        });
        for part in [rest, json!(self.kind), json!(self.setup)] {
            report.extend(part.as_object().cloned().unwrap_or_default());
        }
        report.into()
    }

    pub fn text(&self) -> String {
        let Kind { scenario, size, .. } = self.kind;
        let heading = ["", "events", "seconds", "events/s", "MB/s", "p50", "p90", "p99", "p99.9", "p99.99", "max"];
        let consume = self.consume.as_ref().map(|consume| consume.row("consume", size));
        let table = output::table(heading, [self.publish.row("publish", size)].into_iter().chain(consume));
        let send = if self.setup.rate.is_some() { "intended send" } else { "send" };
        let consume = match scenario {
            Scenario::Publish => String::new(),
            Scenario::Consume | Scenario::CatchUp => "; consume: ack to confirmation".to_owned(),
            Scenario::EndToEnd | Scenario::FanOut => format!("; consume: {send} to delivery"),
        };
        let mut text = format!("{table}\nLatencies in ms. publish: {send} to acknowledgement{consume}.");
        if let Some(share) = self.delivered_share() {
            text += &format!("\nDelivered by the time that publishing ended: {:.1}%.", share * 100.0);
        }
        if self.setup.unsent > 0 {
            text += &format!("\nBehind the rate at the end: {} not sent.", output::counted(self.setup.unsent, "event"));
        }
        text
    }
}
