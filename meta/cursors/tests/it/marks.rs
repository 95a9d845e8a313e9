//! What a cursor records of how its events were settled.

use weirline_cursors::{
    Command, CursorId, CursorWrite, FilterEditions, Lane, MARKS_PER_CURSOR, Mark, Marks, State, SubscriberKey, Tenure,
};
use weirline_record::{Epoch, PartitionId, SubscriberId, SubscriptionId};

const KEY: SubscriberKey = SubscriberKey { subscription: SubscriptionId(1), subscriber: SubscriberId(0) };
const ID: CursorId = CursorId { key: KEY, partition: PartitionId(0) };
const JUDGED: Mark = Mark::Judged(FilterEditions { subscription: 0, subscriber: 0 });

/// The cursor's marks after a write of each of these.
fn after(writes: impl IntoIterator<Item = Marks>) -> Marks {
    let mut state = State::default();
    state.apply(Command::Advance(vec![(ID, Tenure::default())]));
    let writes = writes.into_iter().map(|marks| CursorWrite { marks, ..CursorWrite::new(ID, Epoch(0), Lane::Log) });
    state.apply(Command::Write(writes.collect()));
    state.cursor(ID).unwrap().marks.clone()
}

fn marks(all: impl IntoIterator<Item = (u64, u64, Mark)>) -> Marks {
    let mut marks = Marks::default();
    all.into_iter().for_each(|(start, end, mark)| marks.mark(start..end, mark));
    marks
}

#[test]
fn a_write_that_commits_late_does_not_undo_an_expiry() {
    let marks = after([marks([(3, 4, Mark::Expired)]), marks([(0, 10, JUDGED)])]);
    assert_eq!([2, 3, 10].map(|offset| marks.of(offset, None)), [Some(JUDGED), Some(Mark::Expired), None]);
}

#[test]
fn past_the_limit_the_oldest_marks_are_forgotten_for_good() {
    let last = 2 * MARKS_PER_CURSOR as u64;
    let scattered = marks((0..=last).step_by(2).map(|offset| (offset, offset + 1, Mark::Expired)));
    let marks = after([scattered, marks([(0, 10, JUDGED)])]);
    assert!((MARKS_PER_CURSOR / 2..=MARKS_PER_CURSOR).contains(&marks.ranges()));
    assert_eq!([0, last].map(|offset| marks.of(offset, None)), [None, Some(Mark::Expired)]);
}
