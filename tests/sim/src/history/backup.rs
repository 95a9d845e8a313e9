//! What a cluster that is restored from a backup owes to the clients of the old one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::{History, Outcome, Place, log};

/// The history that the restored cluster goes on with, on the same clock. The backup's snapshot was asked for and
/// given during `taken`, and `ends` are its ends of the logs, by topic and partition.
///
/// What was confirmed before must hold there. What was under way meanwhile may, and what came later must not count.
pub fn as_of_backup(history: &History, taken: Range<Duration>, ends: &BTreeMap<(usize, u32), u64>) -> History {
    let end_of = |place: Place| ends.get(&(place.topic, place.partition)).copied().unwrap_or(0);
    let is_copied = |place: Place| place.offset < end_of(place);
    let mut past = History {
        reads: log::sightings(history).filter(|(place, _)| is_copied(*place)).collect(),
        scans: Vec::new(),
        // Whether an attempt was counted fairly cannot be told without the deliveries that came later.
        abandoned: Vec::new(),
        drained: false,
        ..history.clone()
    };
    past.publishes.iter_mut().for_each(|publish| doubt_from(&mut publish.outcome, taken.start));
    past.acks.iter_mut().for_each(|ack| doubt_from(&mut ack.outcome, taken.start));
    past.acks.retain(|ack| {
        let may_be_copied = ack.began < taken.end && is_copied(history.place(ack.id.cursor, ack.id.offset));
        may_be_copied || matches!(ack.outcome, Outcome::Done(..))
    });
    past.seeks.retain(|seek| seek.began < taken.end);
    past.seeks.iter_mut().for_each(|seek| doubt_from(&mut seek.outcome, taken.start));
    past.deliveries.retain(|delivery| delivery.received < taken.start);
    past.listings.retain(|listing| listing.ended < taken.start);
    past.cursors.retain(|seen| seen.at < taken.start);
    past.buried.retain(|&(cursor, offset)| is_copied(history.place(cursor, offset)));
    for gap in &mut past.gaps {
        gap.offsets.end = gap.offsets.end.min(end_of(history.place(gap.cursor, 0)));
    }
    for sink in &mut past.sinks {
        sink.posts.retain(|post| post.began < taken.end);
        (sink.drained, sink.letters) = (false, Vec::new());
    }
    past
}

fn doubt_from<T>(outcome: &mut Outcome<T>, moment: Duration) {
    if matches!(outcome, Outcome::Done(at, _) if *at >= moment) {
        *outcome = Outcome::Unknown;
    }
}
