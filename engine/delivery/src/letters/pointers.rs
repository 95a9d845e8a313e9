//! Asking a cursor group which dead letters it has, and where their records are. The work follows the runs of letters,
//! and not their number.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use weirline_cursor_groups::{Query, Reading};
use weirline_cursors::{Cursor, CursorId, RangeSet, Selection, SubscriberKey};
use weirline_record::{Offset, PartitionId, SubscriberId, SubscriptionId};

/// Whose dead letter it is, and of which event.
pub(super) type Place = (SubscriberId, PartitionId, Offset);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Pointer {
    pub place: Place,
    /// In the dead-letter log.
    pub record: Offset,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Choice {
    /// In the order of their places.
    First {
        after: Option<Place>,
        most: usize,
    },
    /// Those with the last records below `before`.
    Newest {
        before: Offset,
        most: usize,
    },
    /// Those with the first records from `from` on.
    Oldest {
        from: Offset,
        most: usize,
    },
    At(Place),
    /// Those that have these records.
    Records(BTreeSet<Offset>),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ListLetters {
    pub subscription: SubscriptionId,
    pub subscriber: Option<SubscriberId>,
    pub choice: Choice,
}

/// Letters that follow one another in both logs.
#[derive(Clone, Copy)]
struct Run {
    first: Pointer,
    count: u64,
}

impl Run {
    fn at(self, index: u64) -> Pointer {
        let Pointer { place: (subscriber, partition, offset), record } = self.first;
        Pointer { place: (subscriber, partition, offset + index), record: record + index }
    }

    fn pointers(self) -> impl DoubleEndedIterator<Item = Pointer> {
        (0..self.count).map(move |index| self.at(index))
    }
}

const START: Place = (SubscriberId(0), PartitionId(0), Offset(0));

/// In the order of their places, from `from` on.
fn runs<'a>(
    reading: Reading<'a>,
    (subscription, only): (SubscriptionId, Option<SubscriberId>),
    from: Place,
) -> impl Iterator<Item = Run> + 'a {
    let found = reading.cursors.subscriptions.get(&subscription);
    let cursors = found.into_iter().flat_map(move |found| found.cursors.range((from.0, from.1)..));
    let is_wanted = move |(subscriber, partition): (SubscriberId, PartitionId)| {
        let id = CursorId { key: SubscriberKey { subscription, subscriber }, partition };
        only.is_none_or(|id| id == subscriber) && reading.control.delivery.assignment(id).is_some()
    };
    let runs_of = move |(&(subscriber, partition), cursor): (&'a (SubscriberId, PartitionId), &'a Cursor)| {
        let start = if (subscriber, partition) == (from.0, from.1) { from.2.0 } else { 0 };
        cursor.letters.runs(start..u64::MAX).map(move |(offsets, record)| Run {
            first: Pointer { place: (subscriber, partition, Offset(offsets.start)), record },
            count: offsets.end - offsets.start,
        })
    };
    cursors.filter(move |(place, _)| is_wanted(**place)).flat_map(runs_of)
}

impl Query for ListLetters {
    const NAME: &'static str = "delivery.letters";
    type Answer = Vec<Pointer>;

    fn answer(self, reading: Reading<'_>) -> Vec<Pointer> {
        let whose = (self.subscription, self.subscriber);
        match &self.choice {
            &Choice::First { after, most } => {
                let from = after.map_or(START, |(who, partition, at)| (who, partition, Offset(at.0.saturating_add(1))));
                runs(reading, whose, from).flat_map(Run::pointers).take(most).collect()
            }
            &Choice::Newest { before, most } => {
                let below = |run: Run| Run { count: run.count.min(before.0.saturating_sub(run.first.record.0)), ..run };
                let mut runs: Vec<Run> = runs(reading, whose, START).map(below).filter(|run| run.count > 0).collect();
                runs.sort_by_key(|run| Reverse(run.first.record));
                runs.into_iter().flat_map(|run| run.pointers().rev()).take(most).collect()
            }
            &Choice::Oldest { from, most } => {
                let above = |run: Run| {
                    let passed = run.count.min(from.0.saturating_sub(run.first.record.0));
                    Run { first: run.at(passed), count: run.count - passed }
                };
                let mut runs: Vec<Run> = runs(reading, whose, START).map(above).filter(|run| run.count > 0).collect();
                runs.sort_by_key(|run| run.first.record);
                runs.into_iter().flat_map(Run::pointers).take(most).collect()
            }
            &Choice::At(place) => runs(reading, whose, place)
                .next()
                .map(|run| run.first)
                .filter(|it| it.place == place)
                .into_iter()
                .collect(),
            Choice::Records(records) => {
                let within = |run: Run| {
                    let first = run.first.record;
                    records.range(first..first + run.count).map(move |record| run.at(record.0 - first.0))
                };
                runs(reading, whose, START).flat_map(within).collect()
            }
        }
    }
}

/// The records of the dead letters of a selection, perhaps only at the cursors of some numbers.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ListRecords(pub SubscriptionId, pub Selection, pub Option<BTreeSet<PartitionId>>);

impl Query for ListRecords {
    const NAME: &'static str = "delivery.letter_records";
    type Answer = RangeSet;

    fn answer(self, reading: Reading<'_>) -> RangeSet {
        let ListRecords(subscription, Selection { subscriber, partition, offsets }, among) = self;
        let (offsets, mut records) = (offsets.map(BTreeSet::from_iter), RangeSet::default());
        for Run { first: Pointer { place: (_, own, first), record }, count } in
            runs(reading, (subscription, subscriber), START)
        {
            match &offsets {
                _ if partition.is_some_and(|wanted| wanted != own) => {}
                _ if among.as_ref().is_some_and(|numbers| !numbers.contains(&own)) => {}
                None => records.insert(record.0..record.0 + count),
                Some(offsets) => {
                    let chosen = offsets.range(first..first + count).map(|offset| record.0 + (offset.0 - first.0));
                    chosen.for_each(|record| records.insert(record..record + 1));
                }
            }
        }
        records
    }
}
