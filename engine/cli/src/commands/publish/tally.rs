//! Counts what became of each event that was sent, in the order of the file.

use std::collections::VecDeque;
use std::fmt;

use anyhow::anyhow;
use indicatif::ProgressBar;
use weirline_client::{Position, PublishError, Receipt};

use crate::output::counted;

/// One stalled partition keeps every later receipt queued. At this many, sending waits for it.
const WAITING_LIMIT: usize = 1 << 18;

pub struct Tally {
    pub stored: u64,
    /// Those of them that wait for their `deliverafter`.
    pub scheduled: u64,
    /// Already there, by the topic's dedup window.
    pub duplicates: u64,
    pub rejected: u64,
    /// May be stored or not.
    pub unknown: u64,
    waiting: VecDeque<(Receipt, u64)>,
    first_failure: Option<(u64, PublishError)>,
    /// Partitions fail separately, so events after the first failed one may be stored.
    stored_past_failure: u64,
    progress: ProgressBar,
}

impl Tally {
    pub fn new(progress: ProgressBar) -> Tally {
        Tally {
            stored: 0,
            scheduled: 0,
            duplicates: 0,
            rejected: 0,
            unknown: 0,
            waiting: VecDeque::new(),
            first_failure: None,
            stored_past_failure: 0,
            progress,
        }
    }

    pub fn expect(&mut self, receipt: Receipt, line: u64) {
        self.waiting.push_back((receipt, line));
    }

    pub fn is_clean(&self) -> bool {
        self.first_failure.is_none()
    }

    pub async fn make_room(&mut self) {
        self.count_answered();
        if self.waiting.len() >= WAITING_LIMIT {
            self.count_oldest().await;
        }
    }

    /// Waits for the oldest answer; for ever if none is due. Cancelling it loses nothing.
    pub async fn count_oldest(&mut self) {
        let Some((receipt, _)) = self.waiting.front_mut() else { return std::future::pending().await };
        let _ = receipt.await;
        self.count_answered();
        self.show_progress();
    }

    pub async fn finish(&mut self) {
        while !self.waiting.is_empty() {
            self.count_oldest().await;
        }
        self.progress.finish_and_clear();
    }

    pub fn show_progress(&self) {
        self.progress.set_message(format!("{} stored", counted(self.stored, "event")));
    }

    pub fn failure(&self) -> Option<anyhow::Error> {
        self.first_failure.as_ref().map(|(line, error)| anyhow!("line {line}: {error}"))
    }

    /// What else there is to say beside the number stored, in brackets.
    pub fn asides(&self) -> String {
        let counts = [
            (self.scheduled, "scheduled"),
            (self.stored_past_failure, "of them from later lines"),
            (self.duplicates, "skipped as already stored"),
            (self.rejected, "rejected"),
            (self.unknown, "with an unknown outcome"),
        ];
        let said: Vec<_> =
            counts.iter().filter(|(count, _)| *count > 0).map(|(n, what)| format!("{n} {what}")).collect();
        if said.is_empty() { String::new() } else { format!(" ({})", said.join(", ")) }
    }

    fn count_answered(&mut self) {
        while let Some((result, line)) =
            self.waiting.front().and_then(|(receipt, line)| Some((receipt.try_result()?, *line)))
        {
            self.waiting.pop_front();
            self.count(result, line);
        }
    }

    fn count(&mut self, result: Result<Position, PublishError>, line: u64) {
        match result {
            Ok(position) if position.duplicate => self.duplicates += 1,
            Ok(position) => {
                self.stored += 1;
                self.scheduled += u64::from(position.scheduled);
                self.stored_past_failure += u64::from(!self.is_clean());
            }
            Err(error) => {
                match error {
                    PublishError::Rejected(_) => self.rejected += 1,
                    PublishError::Unknown(_) => self.unknown += 1,
                }
                self.first_failure.get_or_insert((line, error));
            }
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} stored{}", counted(self.stored, "event"), self.asides())
    }
}
