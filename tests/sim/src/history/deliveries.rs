//! The promises about deliveries, acks and dead letters.

use std::collections::{BTreeMap, BTreeSet};

use super::cursors::Track;
use super::{Breach, Delivery, Findings, History, Listing, Outcome};

pub(super) fn check(track: &Track<'_>, findings: &mut Findings) {
    for (&offset, deliveries) in &track.deliveries {
        let mut ids = BTreeSet::new();
        for delivery in deliveries {
            if !ids.insert(delivery.id) {
                findings.add(Breach::DeliveryIdReused, format_args!("{delivery:?}"));
            }
            check_not_acked(track, delivery, findings);
        }
        if track.event_at(offset).is_some() && !track.wants(offset) {
            findings.add(Breach::DeliveredAgainstFilter, format_args!("{:?}", deliveries[0]));
        }
    }
    let mut gaps = track.history.gaps.iter().filter(|gap| gap.cursor == track.cursor);
    if let Some(gap) = gaps.find(|_| !track.history.topics[track.subscriber.topic].drops_oldest) {
        findings.add(Breach::GapWithoutDropOldest, format_args!("{gap:?}"));
    }
    check_letters(track, findings);
    if track.subscriber.ordered {
        check_key_order(track, findings);
    }
}

/// A confirmed ack was durable in its own epoch, so a later epoch knows of it whenever the answer came.
fn check_not_acked(track: &Track<'_>, delivery: &Delivery, findings: &mut Findings) {
    let id = delivery.id;
    for ack in track.acks.get(&id.offset).into_iter().flatten().filter(|ack| ack.id.replay == id.replay) {
        let Outcome::Done(confirmed, ()) = ack.outcome else { continue };
        let is_later = id.epoch > ack.id.epoch || (id.epoch == ack.id.epoch && delivery.asked > confirmed);
        let sought = id.replay == 0
            && id.epoch > ack.id.epoch
            && track.seeks.iter().any(|seek| seek.may_rewind(id.offset, ack.id.epoch, delivery.received));
        if is_later && !sought {
            findings.add(Breach::DeliveredAfterAck, format_args!("{delivery:?} came after {ack:?}"));
        }
    }
}

fn listings<'a>(track: &Track<'a>) -> impl Iterator<Item = &'a Listing> + use<'a> {
    let subscriber = track.cursor.subscriber;
    track.history.listings.iter().filter(move |listing| listing.subscriber == subscriber)
}

fn check_letters(track: &Track<'_>, findings: &mut Findings) {
    let cursor = track.cursor;
    for listing in listings(track) {
        // A holder that has been replaced may go on for a while, but what it delivers is not valid.
        let seen = track.seen.iter().filter(|seen| seen.at <= listing.ended).map(|seen| seen.epoch);
        let least_epoch = seen.max().unwrap_or(0);
        let mut offsets = BTreeSet::new();
        for letter in listing.letters.iter().filter(|letter| letter.partition == cursor.partition) {
            if !offsets.insert(letter.offset) {
                findings.add(Breach::SecondDeadLetter, format_args!("{cursor:?} lists {letter:?} twice"));
            }
            if letter.attempts < track.subscriber.max_attempts {
                findings.add(Breach::EarlyDeadLetter, format_args!("{cursor:?} lists {letter:?}"));
            }
            let is_later = |d: &&&Delivery| d.id.replay == 0 && d.asked > listing.ended && d.id.epoch >= least_epoch;
            let sought = |d: &Delivery| track.seeks.iter().any(|seek| seek.may_rewind(letter.offset, 0, d.received));
            let deliveries = track.deliveries.get(&letter.offset).into_iter().flatten();
            if let Some(delivery) = deliveries.filter(is_later).find(|delivery| !sought(delivery)) {
                let detail = format_args!("{delivery:?} was a dead letter at {:?}", listing.ended);
                findings.add(Breach::DeliveredAfterDeadLetter, detail);
            }
        }
    }
    let requests = track.history.replays.iter().filter(|&&subscriber| subscriber == cursor.subscriber).count();
    for (offset, deliveries) in &track.deliveries {
        let generations: BTreeSet<u64> = deliveries.iter().map(|d| d.id.replay).filter(|&replay| replay > 0).collect();
        if generations.len() > requests {
            let detail = format_args!("{requests} replays of {cursor:?} gave offset {offset} as {generations:?}");
            findings.add(Breach::SecondDeadLetter, detail);
        }
    }
}

/// An event goes out only once the one before it of its key is retired, and an epoch never goes back within a key.
fn check_key_order(track: &Track<'_>, findings: &mut Findings) {
    let from_log = |offset| track.deliveries.get(&offset).into_iter().flatten().filter(|d| d.id.replay == 0);
    let mut latest: BTreeMap<&str, u64> = BTreeMap::new();
    let end = track.deliveries.last_key_value().map_or(0, |(offset, _)| offset + 1);
    for offset in (0..end).filter(|&offset| track.wants(offset)) {
        let key = track.event_at(offset).and_then(|event| event.key.as_deref());
        let Some(ahead) = key.and_then(|key| latest.insert(key, offset)) else { continue };
        for delivery in from_log(offset) {
            if track.history.drained && !track.may_be_retired(ahead, delivery.received) {
                let detail = format_args!("offset {ahead} of the same key was open, but {delivery:?}");
                findings.add(Breach::DeliveredOutOfOrder, detail);
            }
            if let Some(late) = from_log(ahead).find(|d| d.id.epoch == delivery.id.epoch && d.asked > delivery.received)
            {
                findings.add(Breach::DeliveredOutOfOrder, format_args!("{late:?} came after {delivery:?}"));
            }
        }
    }
}

/// Since its last seek, each subscriber has acked every event that it wants, or has it among its dead letters.
pub(super) fn check_completeness(history: &History, tracks: &[Track<'_>], findings: &mut Findings) {
    let mut unreported = vec![0; history.subscribers.len()];
    for track in tracks.iter().filter(|_| history.drained) {
        let cursor = track.cursor;
        let last = track.seeks.iter().filter(|seek| seek.outcome != Outcome::Unknown).max_by_key(|seek| seek.began);
        let doubtful = track.seeks.iter().filter(|seek| seek.outcome == Outcome::Unknown);
        let from = doubtful.chain(last).map(|seek| seek.to).max().unwrap_or(0);
        let before = track.seen.iter().filter(|seen| last.is_some_and(|seek| seen.at < seek.began));
        let old_epoch = before.map(|seen| seen.epoch).max();
        // One that waited for a log can end after a later one.
        let letters =
            listings(track).max_by_key(|listing| listing.began).into_iter().flat_map(|listing| &listing.letters);
        let dead: BTreeSet<u64> = letters.filter(|l| l.partition == cursor.partition).map(|l| l.offset).collect();

        for offset in (from..track.stored.end).filter(|offset| track.wants(*offset) && !dead.contains(offset)) {
            let mut acks = track.acks.get(&offset).into_iter().flatten();
            if acks.any(|ack| Some(ack.id.epoch) > old_epoch)
                || history.gaps.iter().any(|gap| gap.cursor == cursor && gap.offsets.contains(&offset))
            {
                continue;
            }
            // The pull that carried a gap may have been lost, but then the subscription has counted it.
            unreported[cursor.subscriber] += u64::from(track.may_be_dropped(offset));
            if !track.may_be_dropped(offset) || unreported[cursor.subscriber] > track.subscriber.dropped {
                let deliveries = track.deliveries.get(&offset).map_or(0, Vec::len);
                let detail = format_args!("offset {offset} of {cursor:?}, after {deliveries} deliveries and {last:?}");
                findings.add(Breach::NeitherSettledNorDead, detail);
            }
        }
    }
}
