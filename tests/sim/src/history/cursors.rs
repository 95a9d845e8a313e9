//! The promises about one cursor: who holds it, and how it moves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::log::Places;
use super::{Ack, Breach, Cursor, CursorSeen, Delivery, Event, Findings, History, Outcome, Seek, Subscriber};

/// The part of a history that is about one cursor.
pub(super) struct Track<'a> {
    pub(super) history: &'a History,
    places: &'a Places,
    pub(super) cursor: Cursor,
    pub(super) subscriber: &'a Subscriber,
    /// By offset.
    pub(super) deliveries: BTreeMap<u64, Vec<&'a Delivery>>,
    /// By offset, without those that were refused.
    pub(super) acks: BTreeMap<u64, Vec<&'a Ack>>,
    /// Without those that were refused.
    pub(super) seeks: Vec<&'a Seek>,
    pub(super) seen: Vec<&'a CursorSeen>,
    /// The offsets that were dead letters at some time.
    once_dead: BTreeSet<u64>,
    /// Where the last scan of the partition began and ended.
    pub(super) stored: std::ops::Range<u64>,
}

impl<'a> Track<'a> {
    pub(super) fn all(history: &'a History, places: &'a Places) -> Vec<Track<'a>> {
        let mut cursors: BTreeSet<Cursor> = history.cursors.iter().map(|seen| seen.cursor).collect();
        for (subscriber, Subscriber { topic, .. }) in history.subscribers.iter().enumerate() {
            let places = places.keys().filter(|place| place.topic == *topic);
            cursors.extend(places.map(|place| Cursor { subscriber, partition: place.partition }));
        }
        cursors.into_iter().map(|cursor| Track::of(history, places, cursor)).collect()
    }

    fn of(history: &'a History, places: &'a Places, cursor: Cursor) -> Track<'a> {
        let subscriber = &history.subscribers[cursor.subscriber];
        let mut scans = history.scans.iter().rev();
        let scan = scans.find(|scan| (scan.start.topic, scan.start.partition) == (subscriber.topic, cursor.partition));
        let mut track = Track {
            history,
            places,
            cursor,
            subscriber,
            deliveries: BTreeMap::new(),
            acks: BTreeMap::new(),
            seeks: history.seeks.iter().filter(|seek| seek.cursor == cursor && !seek.outcome.is_refused()).collect(),
            seen: history.cursors.iter().filter(|seen| seen.cursor == cursor).collect(),
            once_dead: BTreeSet::new(),
            stored: scan.map_or(0..0, |scan| scan.start.offset..scan.start.offset + scan.events.len() as u64),
        };
        for delivery in history.deliveries.iter().filter(|delivery| delivery.id.cursor == cursor) {
            track.deliveries.entry(delivery.id.offset).or_default().push(delivery);
            track.once_dead.extend((delivery.id.replay > 0).then_some(delivery.id.offset));
        }
        for ack in history.acks.iter().filter(|ack| ack.id.cursor == cursor && !ack.outcome.is_refused()) {
            track.acks.entry(ack.id.offset).or_default().push(ack);
        }
        let listings = history.listings.iter().filter(|listing| listing.subscriber == cursor.subscriber);
        let letters = listings.flat_map(|listing| &listing.letters).filter(|l| l.partition == cursor.partition);
        track.once_dead.extend(letters.map(|letter| letter.offset));
        track.once_dead.extend(history.buried.iter().filter(|(of, _)| *of == cursor).map(|&(_, offset)| offset));
        track
    }

    pub(super) fn event_at(&self, offset: u64) -> Option<&'a Event> {
        self.places.get(&self.history.place(self.cursor, offset)).map(|&event| &self.history.events[event])
    }

    /// Whether the event at `offset` is known to pass the subscriber's filters.
    pub(super) fn wants(&self, offset: u64) -> bool {
        let types = self.subscriber.types.as_ref();
        types.is_none_or(|types| self.event_at(offset).is_some_and(|event| types.contains(&event.event_type)))
    }

    /// Whether retention may have taken the event before it was settled.
    pub(super) fn may_be_dropped(&self, offset: u64) -> bool {
        self.history.topics[self.subscriber.topic].drops_oldest && offset < self.stored.start
    }

    /// Whether anything can have retired the event by the time `at`.
    pub(super) fn may_be_retired(&self, offset: u64, at: Duration) -> bool {
        !self.wants(offset)
            || self.acks.get(&offset).is_some_and(|acks| acks.iter().any(|ack| ack.began <= at))
            || self.once_dead.contains(&offset)
            || self.seeks.iter().any(|seek| seek.to > offset && seek.began <= at)
            || self.may_be_dropped(offset)
    }
}

impl Seek {
    /// Whether it may have moved the cursor to `offset` or below, later than in `epoch` and by the time `at`.
    pub(super) fn may_rewind(&self, offset: u64, epoch: u64, at: Duration) -> bool {
        self.to <= offset && self.began <= at && !matches!(self.outcome, Outcome::Done(_, shown) if shown <= epoch)
    }
}

pub(super) fn check(track: &Track<'_>, findings: &mut Findings) {
    check_owners(track, findings);
    check_direction(track, findings);
    if !track.history.drained {
        return;
    }
    let mut passed = 0;
    for seen in &track.seen {
        if let Some(offset) = (passed..seen.floor).find(|&offset| !track.may_be_retired(offset, seen.at)) {
            findings.add(Breach::CursorPassedOpenEvent, format_args!("nothing had retired offset {offset}: {seen:?}"));
        }
        passed = passed.max(seen.floor);
    }
}

fn check_owners(track: &Track<'_>, findings: &mut Findings) {
    let mut holders = BTreeMap::new();
    for seen in &track.seen {
        let holder = *holders.entry(seen.epoch).or_insert(seen.holder);
        if holder != seen.holder {
            findings.add(Breach::TwoOwners, format_args!("{holder:?} held it in the same epoch as {seen:?}"));
        }
    }
    let mut processes = BTreeMap::new();
    for delivery in track.deliveries.values().flatten() {
        let process = *processes.entry(delivery.id.epoch).or_insert(delivery.process);
        let holder = holders.get(&delivery.id.epoch).copied().unwrap_or(Some(process.0));
        if process != delivery.process || holder != Some(delivery.process.0) {
            let detail = format_args!("{holder:?} held the epoch and {process:?} delivered in it, but {delivery:?}");
            findings.add(Breach::TwoOwners, detail);
        }
    }
}

fn check_direction(track: &Track<'_>, findings: &mut Findings) {
    let fresh: Vec<_> = track.seen.iter().filter(|seen| seen.fresh).collect();
    for pair in fresh.windows(2).filter(|pair| (pair[1].epoch, pair[1].floor) < (pair[0].epoch, pair[0].floor)) {
        findings.add(Breach::CursorMovedBack, format_args!("{:?} came after {:?}", pair[1], pair[0]));
    }
    let mut seen = track.seen.clone();
    seen.sort_by_key(|seen| (seen.epoch, seen.floor));
    // A seek takes effect once. Those that are bound to an epoch are spent first.
    let mut seeks = track.seeks.clone();
    seeks.sort_by_key(|seek| (seek.outcome == Outcome::Unknown, seek.began));
    for pair in seen.windows(2).filter(|pair| pair[1].floor < pair[0].floor) {
        match seeks.iter().position(|seek| seek.may_rewind(pair[1].floor, pair[0].epoch, pair[1].at)) {
            Some(spent) => drop(seeks.remove(spent)),
            None => {
                findings.add(Breach::CursorMovedBack, format_args!("no seek led from {:?} to {:?}", pair[0], pair[1]))
            }
        }
    }
}
