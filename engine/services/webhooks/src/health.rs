//! What a sender has to tell the cluster of its sink, and when. Each report is an entry of the metadata log, so the less
//! that has changed, the longer it waits.

use std::time::Duration;

use weirline_broker::delivery::{SinkError, SinkHealth, SinkState};

const NEW_STATE_GAP: Duration = Duration::from_secs(1);
const NEW_CAUSE_GAP: Duration = Duration::from_secs(10);
const NEW_TIME_GAP: Duration = Duration::from_secs(60);

pub(super) struct Reporter {
    current: SinkHealth,
    reported_at: Option<Duration>,
    reporting: bool,
}

impl Reporter {
    pub fn new(stored: SinkHealth) -> Reporter {
        Reporter { current: stored, reported_at: None, reporting: false }
    }

    pub fn succeeded(&mut self, now_ms: u64) {
        self.current.state = SinkState::Active;
        self.current.retry_at_ms.take_if(|at_ms| *at_ms <= now_ms);
    }

    pub fn failed(&mut self, cause: String, paused: bool, retry_after: Option<Duration>, now_ms: u64) {
        let retry_at_ms = retry_after.map(|wait| now_ms + wait.as_millis() as u64);
        self.current = SinkHealth {
            state: if paused { SinkState::Paused } else { SinkState::Failing },
            last_error: Some(SinkError { cause, time_ms: now_ms }),
            retry_at_ms: self.current.retry_at_ms.max(retry_at_ms).filter(|&at_ms| at_ms > now_ms),
        };
    }

    /// When the next report is due, if the cluster has `stored`.
    pub fn due_at(&self, stored: &SinkHealth, now: Duration) -> Option<Duration> {
        fn cause(health: &SinkHealth) -> Option<&str> {
            health.last_error.as_ref().map(|error| &*error.cause)
        }
        let gap = match &self.current {
            current if self.reporting || current == stored => return None,
            current if (current.state, current.retry_at_ms) != (stored.state, stored.retry_at_ms) => NEW_STATE_GAP,
            current if cause(current) != cause(stored) => NEW_CAUSE_GAP,
            _ => NEW_TIME_GAP,
        };
        Some(self.reported_at.map_or(now, |at| at + gap))
    }

    pub fn begin_report(&mut self) -> SinkHealth {
        self.reporting = true;
        self.current.clone()
    }

    /// If it failed, the cluster still has what it had, and the report is due again.
    pub fn end_report(&mut self, now: Duration) {
        (self.reporting, self.reported_at) = (false, Some(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_less_has_changed_the_longer_a_report_waits() {
        let (mut reporter, now) = (Reporter::new(SinkHealth::default()), Duration::from_secs(100));
        reporter.succeeded(1);
        assert_eq!(reporter.due_at(&SinkHealth::default(), now), None);
        reporter.failed("refused".into(), true, None, 2);
        assert_eq!(reporter.due_at(&SinkHealth::default(), now), Some(now));
        let stored = reporter.begin_report();
        assert_eq!(reporter.due_at(&SinkHealth::default(), now), None);
        reporter.end_report(now);
        assert_eq!(reporter.due_at(&stored, now), None);

        reporter.failed("refused".into(), true, None, 3);
        assert_eq!(reporter.due_at(&stored, now), Some(now + NEW_TIME_GAP));
        reporter.failed("silent".into(), true, None, 4);
        assert_eq!(reporter.due_at(&stored, now), Some(now + NEW_CAUSE_GAP));
        reporter.succeeded(5);
        assert_eq!(reporter.due_at(&stored, now), Some(now + NEW_STATE_GAP));
    }
}
