//! The promise that an event loses attempts only through its own failures.
//!
//! When a consumer dies with several deliveries, nothing tells which of them it died of. So an attempt whose every
//! delivery was lost in that way must not be counted, by a later attempt or by a dead letter.

use std::collections::BTreeSet;

use super::cursors::Track;
use super::{Breach, Delivery, DeliveryId, Findings};

pub(super) fn check(track: &Track<'_>, findings: &mut Findings) {
    // Retention or a seek can end a delivery unseen, and leave its neighbour alone.
    if track.history.topics[track.subscriber.topic].drops_oldest || !track.seeks.is_empty() {
        return;
    }
    let bystanders = bystanders(track);
    for deliveries in track.deliveries.values() {
        for lost in deliveries.iter().filter(|delivery| bystanders.contains(&delivery.id)) {
            let alike = || deliveries.iter().filter(|other| other.id.replay == lost.id.replay);
            let attempt: Vec<_> = alike().filter(|other| other.id.attempt == lost.id.attempt).collect();
            if !attempt.iter().all(|delivery| bystanders.contains(&delivery.id)) {
                continue;
            }
            let next = alike().filter(|next| (next.id.epoch, next.id.attempt) == (lost.id.epoch, lost.id.attempt + 1));
            let counted_at = next.map(|next| next.received).chain(buried_at(track, lost)).min();
            let Some(counted_at) = counted_at else { continue };
            let mut unheard = track.history.unheard.iter().filter(|it| it.subscriber == track.cursor.subscriber);
            if !unheard.any(|request| request.ended >= lost.asked && request.asked <= counted_at) {
                let detail = format_args!("{lost:?} was lost with others, and had been counted by {counted_at:?}");
                findings.add(Breach::BystanderBlamed, detail);
            }
        }
    }
}

/// The deliveries that were abandoned together with another of their cursor, which no earlier delivery's ack can have
/// taken away.
fn bystanders(track: &Track<'_>) -> BTreeSet<DeliveryId> {
    let stayed_open = |id: &DeliveryId| {
        let mut acks = track.acks.get(&id.offset).into_iter().flatten();
        id.cursor == track.cursor && !acks.any(|ack| ack.id.epoch == id.epoch && ack.id < *id)
    };
    let has_company = |id: &DeliveryId, answer: &[DeliveryId]| {
        answer.iter().any(|other| other != id && other.epoch == id.epoch && stayed_open(other))
    };
    let answers = track.history.abandoned.iter();
    answers.flat_map(|answer| answer.iter().filter(|id| has_company(id, answer)).copied()).collect()
}

/// When a listing showed the event as a dead letter after this attempt, with the cursor still in its epoch.
fn buried_at(track: &Track<'_>, lost: &Delivery) -> Option<std::time::Duration> {
    let (id, history) = (lost.id, track.history);
    let listings =
        history.listings.iter().filter(|it| it.subscriber == id.cursor.subscriber && it.ended > lost.received);
    let has_letter = |letter: &super::Letter| {
        (letter.partition, letter.offset, letter.attempts) == (id.cursor.partition, id.offset, id.attempt)
    };
    let at = listings.filter(|listing| listing.letters.iter().any(has_letter)).map(|listing| listing.ended).min()?;
    let same_epoch = track.seen.iter().all(|seen| seen.at > at || seen.epoch <= id.epoch);
    (same_epoch && !history.replays.contains(&id.cursor.subscriber)).then_some(at)
}
