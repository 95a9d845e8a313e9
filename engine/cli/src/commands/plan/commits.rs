//! What a core spends on commits and wake-ups, beside its work for each event.
//!
//! An event that comes alone pays for a whole commit. As the rate grows, events share them, so their number levels off.
//! They then fill a share of the time that the events leave, and at the peak there is none left.

use super::costs::{Complete, Paced, cpu_us_at};

pub struct Commits {
    /// For a lone node: the rate, and the share at that rate. By rate.
    shares: Vec<(f64, f64)>,
    /// For all of a partition's replicas together.
    factor: f64,
}

impl Commits {
    /// `None` unless they were measured, for replicas too if there are any.
    pub fn new(costs: &Complete, replicas: u32) -> Option<Commits> {
        let with_two_followers = if replicas == 1 { 1.0 } else { costs.commit_factor? };
        let share = |&Paced { rate, size, cores }: &Paced| {
            let for_events = rate * (cpu_us_at(&costs.publish, size) + cpu_us_at(&costs.consume, size)) / 1e6;
            (rate, if for_events < 1.0 { ((cores - for_events) / (1.0 - for_events)).clamp(0.0, 1.0) } else { 0.0 })
        };
        let mut shares: Vec<_> = costs.paced.iter().map(share).collect();
        shares.sort_by(|left, right| left.0.total_cmp(&right.0));
        let factor = 1.0 + (with_two_followers - 1.0).max(0.0) * f64::from(replicas - 1) / 2.0;
        (!shares.is_empty()).then_some(Commits { shares, factor })
    }

    /// For a core that leads `rate` events a second, and its followers. Between the measured rates it goes by their
    /// logarithm. Below them every event has a commit of its own.
    pub fn share(&self, rate: f64) -> f64 {
        let (below, above) = self.shares.split_at(self.shares.partition_point(|point| point.0 <= rate));
        let lone = match (below.last(), above.first()) {
            (Some(low), Some(high)) => low.1 + (high.1 - low.1) * (rate / low.0).ln() / (high.0 / low.0).ln(),
            (None, Some(lowest)) => lowest.1 * rate / lowest.0,
            (highest, None) => highest.expect("there is a point").1,
        };
        lone * self.factor
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commits_grow_with_the_rate_and_then_level_off() {
        let commits = Commits { shares: vec![(100.0, 0.1), (10_000.0, 0.5)], factor: 1.0 };
        let percent = [10.0, 100.0, 1_000.0, 10_000.0, 1e6].map(|rate| (commits.share(rate) * 100.0).round());
        assert_eq!(percent, [1.0, 10.0, 30.0, 50.0, 50.0]);
    }
}
