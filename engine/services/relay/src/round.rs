//! Publishes the rows of one round, and works out which are stored and which are refused.
//!
//! Invariant: a row is sent only together with every earlier row of its key in the round.

use std::collections::BTreeSet;

use super::Trouble;
use super::broker::{Broker, Refusal};
use super::outbox::Row;

/// The broker names one bad event a request. After this many, the rows behind are left to the next round.
const MOST_REQUESTS: usize = 32;

pub struct Round<'a> {
    /// Each with whether the topic had it already.
    pub stored: Vec<(&'a Row, bool)>,
    /// Each is now the oldest pending row of its key, and has its cause.
    pub refused: Vec<(&'a Row, String)>,
    pub trouble: Option<Trouble>,
}

pub fn publish<'a>(broker: &mut dyn Broker, rows: &'a [Row]) -> Round<'a> {
    let mut causes: Vec<_> = rows.iter().map(|row| row.event.as_ref().err().cloned()).collect();
    let (mut end, mut requests) = (rows.len(), 0);
    let (sent, stored, trouble) = loop {
        let mut stopped = BTreeSet::new();
        let goes = |&index: &usize| {
            stopped.extend(causes[index].as_ref().map(|_| &rows[index].group));
            !stopped.contains(&rows[index].group)
        };
        let sent: Vec<usize> = (0..end).filter(goes).collect();
        let events: Vec<_> = sent.iter().filter_map(|&index| rows[index].event.as_ref().ok()).collect();
        requests += 1;
        match broker.publish(&events) {
            Ok(stored) => break (sent, stored, None),
            Err(Refusal::Failed { stored, trouble }) => break (sent, stored, Some(trouble)),
            Err(Refusal::TooLarge) => end = sent[sent.len() / 2],
            Err(Refusal::Event { index, cause }) => {
                causes[sent[index]] = Some(cause);
                if requests >= MOST_REQUESTS {
                    end = sent[index];
                }
            }
        }
    };
    let is_stored: BTreeSet<_> = stored.iter().map(|stored| sent[stored.index]).collect();
    let mut met = BTreeSet::new();
    let pending = rows.iter().zip(causes).enumerate().filter(|(index, _)| !is_stored.contains(index));
    let oldest = pending.map(|(_, row)| row).filter(|(row, _)| met.insert(&row.group));
    Round {
        refused: oldest.filter_map(|(row, cause)| Some((row, cause?))).collect(),
        stored: stored.iter().map(|stored| (&rows[sent[stored.index]], stored.duplicate)).collect(),
        trouble,
    }
}
