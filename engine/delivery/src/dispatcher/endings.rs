//! The ways that a delivery ends: by its consumer's word, by a timeout, or with the consumer.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::evidence::{Evidence, Witnesses};
use super::holders::Scene;
use super::spans::Span;
use super::track::{Retry, Rules, Track};
use super::tracks::Tracks;
use super::{ConsumerId, Now, TrackId};
use crate::{DeliveryRange, SettleStatus, Settlement};

/// Consumers that die together are noticed one by one, within seconds. An event that went from each to the next at once
/// would use up its attempts unseen, so from its second such loss it waits up to this long.
const LOSS_PAUSE: Duration = Duration::from_secs(2);

pub(super) fn settle(
    tracks: &mut Tracks,
    evidence: &mut Evidence,
    range: &DeliveryRange,
    settlement: &Settlement,
    now: Now,
) -> SettleStatus {
    let Some((lane, positions)) = range.positions() else { return SettleStatus::Unknown };
    if tracks.epoch(range.cursor.partition) != Some(range.cursor.epoch) {
        return SettleStatus::Stale;
    }
    let id = (range.cursor.partition, lane);
    let Some(track) = tracks.get(id).filter(|track| track.has_delivered(positions.clone())) else {
        return SettleStatus::Unknown;
    };
    let open = track.open_as(positions.clone(), range);
    if let Settlement::Ack | Settlement::Nack { .. } | Settlement::Reject = settlement {
        for (part, span) in &open {
            note_progress(tracks, evidence, part.clone(), span, *settlement == Settlement::Ack, now);
        }
    }
    tracks.update(id, |track, (policy, random)| match settlement {
        Settlement::Ack => track.ack(positions, range),
        Settlement::Nack { delay_ms, reason } => {
            let retry = delay_ms.map_or(Retry::Backoff(range.attempt), |ms| Retry::After(Duration::from_millis(ms)));
            let reason = Arc::from(reason.as_deref().unwrap_or("the consumer sent a nack"));
            track.nack(positions, range, retry, &reason, &mut Rules { policy, random, now });
        }
        Settlement::Reject => {
            let reason = Arc::from("the consumer rejected it");
            track.nack(positions, range, Retry::Never, &reason, &mut Rules { policy, random, now });
        }
        Settlement::Extend => {
            let deadline = now.monotonic + policy.ack_timeout;
            open.into_iter().for_each(|(part, span)| track.set_deadline(part, &span, deadline));
        }
        Settlement::Release { delay_ms } => {
            let wait = delay_ms.map(Duration::from_millis);
            open.into_iter().for_each(|(part, span)| track.hand_back(part, &span, wait, now));
            track.confirm(positions);
        }
    });
    SettleStatus::Ok
}

/// Starts the clocks of the deliveries that a consumer has passed on its way to these.
fn note_progress(
    tracks: &mut Tracks,
    evidence: &mut Evidence,
    positions: Range<u64>,
    span: &Span,
    is_ack: bool,
    now: Now,
) {
    let Some(handout) = span.handout() else { return };
    let Some(holder) = tracks.holders.get_mut(&handout.consumer) else { return };
    if let Some(puller) = holder.puller().filter(|_| is_ack) {
        evidence.trust(puller);
    }
    for passed in holder.finish(handout.sequence, positions, is_ack, tracks.policy.ack_timeout, now.monotonic) {
        tracks.update(passed.track, |track, (policy, _)| {
            for (range, span) in track.held_by(handout.consumer, passed.positions) {
                if span.handout().is_some_and(|handout| handout.sequence == passed.sequence) {
                    track.set_deadline(range, &span, now.monotonic + policy.ack_timeout);
                }
            }
        });
    }
}

pub(super) fn disconnect(
    tracks: &mut Tracks,
    evidence: &mut Evidence,
    consumer: ConsumerId,
    dismissed: bool,
    now: Now,
) {
    let Some(holder) = tracks.holders.remove(&consumer).filter(|holder| !holder.is_idle()) else { return };
    let reason = Arc::from("the consumer disconnected");
    evidence.next_turn();
    for id in tracks.index().busy.clone() {
        for (range, span) in tracks[id].held_by(consumer, 0..u64::MAX) {
            match span.handout().filter(|_| !dismissed && !holder.is_internal()) {
                Some(handout) => {
                    let scene = holder.scene(handout.sequence, (id, range.start));
                    fail_in_silence(
                        tracks,
                        evidence,
                        (id, range, span),
                        scene,
                        Retry::After(Duration::ZERO),
                        &reason,
                        now,
                    );
                }
                None => drop(tracks.update(id, |track, _| track.hand_back(range, &span, None, now))),
            }
        }
    }
}

pub(super) fn tick(tracks: &mut Tracks, evidence: &mut Evidence, now: Now) {
    while let Some(&(_, id)) = tracks.index().deadlines.first().filter(|(at, _)| *at <= now.monotonic) {
        let Some((range, span, handout)) = tracks.update(id, |track, _| track.tick(now)).flatten() else { continue };
        let (ack_timeout, sequence) = (tracks.policy.ack_timeout, handout.sequence);
        let holder = tracks.holders.get_mut(&handout.consumer).expect("a consumer's deliveries end before it does");
        if let Some(until) = holder.reprieve(sequence, range.start, ack_timeout).filter(|&at| at > now.monotonic) {
            tracks.update(id, |track, _| track.set_deadline(range, &span, until));
        } else if holder.is_internal() {
            tracks.update(id, |track, _| track.hand_back(range, &span, None, now));
        } else {
            let mut scene = holder.time_out(sequence, (id, range.start), ack_timeout, now.monotonic);
            scene.proven = holder.puller().map_or(scene.proven, |puller| evidence.distrust(puller));
            let (retry, reason) = (Retry::Backoff(span.history.failures + 1), Arc::from("the ack timeout passed"));
            evidence.next_turn();
            fail_in_silence(tracks, evidence, (id, range, span), scene, retry, &reason, now);
        }
    }
}

fn fail_in_silence(
    tracks: &mut Tracks,
    evidence: &mut Evidence,
    (id, range, span): (TrackId, Range<u64>, Span),
    scene: Scene,
    retry: Retry,
    reason: &Arc<str>,
    now: Now,
) {
    let witnesses = || {
        // What has come since an unopposed suspect went out may be all for the filters to pass over.
        let has_fresh = |track: &Track| !scene.unopposed && tracks.outlook(track.id()).has_fresh();
        let of = |track: &Track| match has_fresh(track) {
            true => Witnesses::Some,
            false => track.witnesses(Some(range.start).filter(|_| track.id() == id)),
        };
        tracks.iter().map(of).max().unwrap_or_default()
    };
    let mut ruling = evidence.weigh(span.history, scene, witnesses);
    tracks.update(id, |track, (policy, random)| {
        // The streams of a dead process take suspects in turn until each is noticed, which in strict rotation could
        // leave the same one in front for every new process. So one that was tried before sometimes keeps its turn.
        if let (Some(before), Some(after)) = (span.history.suspicion, &mut ruling.suspicion)
            && before.tried
            && after.tried
            && !ruling.counts
            && random.u8(..3) == 0
        {
            after.turn = before.turn;
        }
        let history = span.history.after(ruling.counts, ruling.suspicion);
        let is_unexplained = ruling.counts && history.failures > 1 && ruling.suspicion.is_some_and(|it| !it.convicted);
        let retry = match retry {
            Retry::After(_) if is_unexplained => Retry::After(policy.backoff(history.failures, random).min(LOSS_PAUSE)),
            retry => retry,
        };
        track.fail(range, &span, history, retry, reason, &mut Rules { policy, random, now })
    });
}
