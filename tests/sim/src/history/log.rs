//! The promises about the log: what is in it, where, and in which order.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Breach, Findings, Found, History, Outcome, Place};

/// The event at each place that anybody has seen or been told of.
pub(super) type Places = BTreeMap<Place, usize>;

/// What became of the requests that carried one event.
#[derive(Clone, Default)]
struct Sent {
    /// How many of them may have stored it.
    chances: usize,
    first_began: Option<Duration>,
    first_acknowledged: Option<Duration>,
    places: Vec<Place>,
}

pub(super) fn check(history: &History, findings: &mut Findings) -> Places {
    let mut sent = vec![Sent::default(); history.events.len()];
    for publish in history.publishes.iter().filter(|publish| !publish.outcome.is_refused()) {
        let sent = &mut sent[publish.event];
        let deduplicates = history.topics[history.events[publish.event].topic].deduplicates;
        sent.chances = if deduplicates { 1 } else { sent.chances + 1 };
        sent.first_began = sent.first_began.into_iter().chain([publish.began]).min();
        if let Outcome::Done(ended, _) = publish.outcome {
            sent.first_acknowledged = sent.first_acknowledged.into_iter().chain([ended]).min();
        }
    }

    let mut places = Places::new();
    for (place, Found { event, digest }) in sightings(history) {
        if history.events.get(event).is_none_or(|known| (known.digest, known.topic) != (digest, place.topic)) {
            findings.add(Breach::EventChanged, format_args!("event {event} at {place:?} is not what was sent"));
            continue;
        }
        let first = *places.entry(place).or_insert(event);
        if first != event {
            findings.add(Breach::OffsetNamesTwoEvents, format_args!("{place:?} has the events {first} and {event}"));
        }
        let Sent { chances, places, .. } = &mut sent[event];
        places.extend((!places.contains(&place)).then_some(place));
        if *chances == 0 {
            findings.add(Breach::RejectedEventAppeared, format_args!("event {event} is at {place:?}"));
        } else if places.len() > *chances {
            findings.add(Breach::StoredTwice, format_args!("event {event} is at {places:?}"));
        }
    }
    check_scans(history, findings);
    check_order(history, &places, &sent, findings);
    places
}

pub(super) fn sightings(history: &History) -> impl Iterator<Item = (Place, Found)> {
    let acknowledged = history.publishes.iter().filter_map(|publish| match publish.outcome {
        Outcome::Done(_, place) => {
            Some((place, Found { event: publish.event, digest: history.events[publish.event].digest }))
        }
        _ => None,
    });
    let scanned = history.scans.iter().flat_map(|scan| {
        (scan.start.offset..).map(|offset| Place { offset, ..scan.start }).zip(scan.events.iter().copied())
    });
    let delivered = history.deliveries.iter().map(|d| (history.place(d.id.cursor, d.id.offset), d.found));
    let dead = history.listings.iter().flat_map(|listing| {
        let topic = history.subscribers[listing.subscriber].topic;
        listing.letters.iter().map(move |l| (Place { topic, partition: l.partition, offset: l.offset }, l.found))
    });
    acknowledged.chain(history.reads.iter().copied()).chain(scanned).chain(delivered).chain(dead)
}

fn check_scans(history: &History, findings: &mut Findings) {
    for scan in &history.scans {
        let (start, expires) = (scan.start, history.topics[scan.start.topic].expires);
        for publish in &history.publishes {
            let Outcome::Done(ended, place) = publish.outcome else { continue };
            if ended >= scan.began || (place.topic, place.partition) != (start.topic, start.partition) {
                continue;
            }
            let kept = match place.offset.checked_sub(start.offset) {
                Some(at) => scan.events.get(at as usize).is_some_and(|found| found.event == publish.event),
                None => expires,
            };
            if !kept {
                let count = scan.events.len();
                let detail = format_args!("{publish:?} is not among the {count} events from offset {}", start.offset);
                findings.add(Breach::AcknowledgedEventLost, detail);
            }
        }
    }
}

/// An event that may have been stored twice has no one position, and is left out.
fn check_order(history: &History, places: &Places, sent: &[Sent], findings: &mut Findings) {
    let mut homes: BTreeMap<(usize, &str), u32> = BTreeMap::new();
    // Among the events further on in the partition, the one that was acknowledged first.
    let mut earliest: Option<(Duration, Place)> = None;
    for (&place, &number) in places.iter().rev() {
        let (event, own) = (&history.events[number], &sent[number]);
        if let Some(key) = &event.key
            && *homes.entry((place.topic, key)).or_insert(place.partition) != place.partition
        {
            findings.add(Breach::LogOutOfOrder, format_args!("the key {key:?} is in two partitions"));
        }
        earliest = earliest.filter(|(_, other)| (other.topic, other.partition) == (place.topic, place.partition));
        if own.chances != 1 {
            continue;
        }
        if let Some((_, other)) = earliest.filter(|&(acknowledged, _)| Some(acknowledged) < own.first_began) {
            let detail = format_args!("event {number} at {place:?} was sent after {other:?} had been acknowledged");
            findings.add(Breach::LogOutOfOrder, detail);
        }
        if let Some(ahead) = event.follows.filter(|&ahead| sent[ahead].chances == 1)
            && sent[ahead].places.iter().any(|&other| other > place)
        {
            findings.add(Breach::LogOutOfOrder, format_args!("event {number} at {place:?} overtook event {ahead}"));
        }
        earliest = earliest.into_iter().chain(own.first_acknowledged.map(|at| (at, place))).min();
    }
}
