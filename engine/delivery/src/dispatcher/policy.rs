//! The rules that one subscriber's deliveries follow, and the time that they are judged at.

use std::collections::BTreeMap;
use std::time::Duration;

use weirline_control::delivery::Config;
use weirline_cursors::FilterEditions;
use weirline_filter::{EvaluationError, Filter};
use weirline_record::Attributes;

/// Both clocks, read together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// Times every wait.
    pub monotonic: Duration,
    /// Is compared with `expirytime`, and with retry times that another boot or node wrote.
    pub wall_ms: u64,
}

#[derive(Clone, Debug)]
pub struct Policy {
    /// The subscription's and the subscriber's. Each must match.
    filters: Vec<Filter>,
    /// Which filters those are, for the cursor to record.
    pub editions: FilterEditions,
    /// The filters of the replays of ranges that are under way, by their ids.
    pub replays: BTreeMap<u64, Filter>,
    backoff: Vec<Duration>,
    pub(super) ordered: bool,
    pub(super) ack_timeout: Duration,
    pub(super) max_attempts: u32,
    pub(super) max_in_flight: u64,
}

impl Policy {
    pub fn new(config: &Config, filters: impl IntoIterator<Item = Filter>) -> Policy {
        Policy {
            filters: filters.into_iter().filter(|filter| !filter.is_empty()).collect(),
            editions: FilterEditions::default(),
            replays: BTreeMap::new(),
            backoff: config.backoff_ms.iter().copied().map(Duration::from_millis).collect(),
            ordered: config.ordered,
            ack_timeout: Duration::from_millis(config.ack_timeout_ms),
            max_attempts: config.max_attempts,
            max_in_flight: config.max_in_flight.into(),
        }
    }

    pub(super) fn has_filters(&self) -> bool {
        !self.filters.is_empty()
    }

    pub(super) fn matches(&self, event: Attributes<'_>) -> Result<bool, EvaluationError> {
        let mut verdict = Ok(true);
        for filter in &self.filters {
            match filter.evaluate(event) {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                error => verdict = error,
            }
        }
        verdict
    }

    /// A replay that has been cancelled wants no event.
    pub(super) fn replay_wants(&self, id: u64, event: Attributes<'_>) -> Result<bool, EvaluationError> {
        self.replays.get(&id).map_or(Ok(false), |filter| filter.evaluate(event))
    }

    /// The wait after `failures` failed attempts: never less than the stated one, and up to a fifth more.
    pub(super) fn backoff(&self, failures: u32, random: &mut fastrand::Rng) -> Duration {
        let wait = self.backoff.get(failures.saturating_sub(1) as usize).or(self.backoff.last());
        wait.map_or(Duration::ZERO, |&wait| wait + wait * random.u32(0..=200) / 1_000)
    }
}
