//! The figures of each round, under names such as `ingest.mb_per_s`, and their spread over the rounds.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

/// What one trial measured.
pub(super) type Figures = Vec<(&'static str, f64)>;

/// The usual figures of a trial that moved `events` of `size` at this rate, for this much of the server's CPU.
pub(super) fn throughput(events: f64, events_per_s: f64, size: u32, cpu: Duration) -> Figures {
    let size = f64::from(size);
    let cpu_ms_per_mb = cpu.as_secs_f64() * 1e9 / (events * size);
    let rates = [("mb_per_s", events_per_s * size / 1e6), ("events_per_s", events_per_s)];
    [rates, [("cpu_ms_per_mb", cpu_ms_per_mb), ("cpu_us", cpu.as_secs_f64() * 1e6 / events)]].concat()
}

#[derive(Default, Serialize)]
pub(super) struct Round(BTreeMap<String, f64>);

impl Round {
    /// Keeps a trial's figures, and gives them as a line of text.
    pub fn record(&mut self, trial: &str, figures: &Figures) -> String {
        self.0.extend(figures.iter().map(|(name, value)| (format!("{trial}.{name}"), *value)));
        figures.iter().map(|(name, value)| format!("{name} {}", rounded(*value))).collect::<Vec<_>>().join(", ")
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name).copied()
    }
}

#[derive(Default)]
pub(super) struct Results {
    pub rounds: Vec<Round>,
}

impl Results {
    /// Over the rounds in which `of` has a value.
    pub fn spread(&self, of: impl Fn(&Round) -> Option<f64>) -> Option<Spread> {
        Spread::of(self.rounds.iter().filter_map(of))
    }

    pub fn figure(&self, name: &str) -> Option<Spread> {
        self.spread(|round| round.get(name))
    }

    pub fn median(&self, name: &str) -> Option<f64> {
        self.figure(name).map(|spread| spread.median)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Spread> {
        let mut values: Vec<_> = values.filter(|value| value.is_finite()).collect();
        values.sort_by(f64::total_cmp);
        let (least, most) = (*values.first()?, *values.last()?);
        Some(Spread { median: values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]), least, most })
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [median, least, most] = [self.median, self.least, self.most].map(rounded);
        if least == most { f.write_str(&median) } else { write!(f, "{median} ({least} to {most})") }
    }
}

/// To about three digits, which is more than the noise allows.
pub(super) fn rounded(value: f64) -> String {
    match value.abs() {
        999_500.0.. => format!("{:.2}M", value / 1e6),
        10_000.0.. => format!("{:.0}k", value / 1e3),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spread_leaves_out_the_rounds_that_lack_the_figure() {
        let mut results = Results::default();
        for value in [4.0, 1.0, f64::NAN, 9.0, 2.0] {
            let mut round = Round::default();
            round.record("trial", &vec![("figure", value)]);
            results.rounds.extend([round, Round::default()]);
        }
        assert_eq!(results.figure("trial.figure"), Some(Spread { median: 3.0, least: 1.0, most: 9.0 }));
        assert_eq!(results.figure("trial.other"), None);
    }
}
