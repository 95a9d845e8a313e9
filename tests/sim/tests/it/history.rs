//! The checker passes a sound history, and names each way of spoiling it.

use std::time::Duration;

use weirline_sim::history::*;

const CURSOR: Cursor = Cursor { subscriber: 0, partition: 0 };

fn at(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn place(offset: u64) -> Place {
    Place { topic: 0, partition: 0, offset }
}

fn found(event: usize) -> Found {
    Found { event, digest: 100 + event as u64 }
}

fn delivery(offset: u64, epoch: u64, attempt: u32, when: u64) -> Delivery {
    let id = DeliveryId { cursor: CURSOR, offset, epoch, replay: 0, attempt, round: 0 };
    Delivery { id, found: found(offset as usize), asked: at(when), received: at(when), process: (1, 1) }
}

fn seen(when: u64, epoch: u64, floor: u64) -> CursorSeen {
    CursorSeen { cursor: CURSOR, at: at(when), epoch, holder: Some(1), floor, fresh: true }
}

/// Three events of one key go to an ordered subscriber. It acks the first two, and the third becomes a dead letter.
fn sound() -> History {
    let event = |n: usize| Event {
        key: Some("k".into()),
        event_type: "paid".into(),
        digest: found(n).digest,
        ..Event::default()
    };
    let publish =
        |n: u64| Publish { event: n as usize, began: at(2 * n), outcome: Outcome::Done(at(2 * n + 1), place(n)) };
    let deliveries = vec![delivery(0, 1, 1, 10), delivery(1, 1, 1, 20), delivery(2, 1, 1, 30)];
    let ack =
        |d: &Delivery| Ack { id: d.id, began: d.received + at(1), outcome: Outcome::Done(d.received + at(2), ()) };
    let letters = vec![Letter { partition: 0, offset: 2, attempts: 1, found: found(2) }];
    History {
        topics: vec![Topic::default()],
        subscribers: vec![Subscriber { ordered: true, max_attempts: 1, ..Subscriber::default() }],
        events: (0..3).map(event).collect(),
        publishes: (0..3).map(publish).collect(),
        scans: vec![Scan { began: at(90), start: place(0), events: (0..3).map(found).collect() }],
        acks: deliveries[..2].iter().map(ack).collect(),
        deliveries,
        listings: vec![Listing { subscriber: 0, began: at(40), ended: at(40), letters }],
        cursors: vec![seen(9, 1, 0), seen(12, 1, 1), seen(22, 1, 2), seen(35, 1, 3)],
        drained: true,
        ..History::default()
    }
}

fn breaches(change: impl FnOnce(&mut History)) -> Vec<Breach> {
    let mut history = sound();
    change(&mut history);
    history.check().iter().map(|violation| violation.breach).collect()
}

#[track_caller]
fn finds(breach: Breach, change: impl FnOnce(&mut History)) {
    let found = breaches(change);
    assert!(found.contains(&breach), "{found:?}");
}

/// Seeks back to offset 1, which is delivered and acked again.
fn rewind(history: &mut History) {
    history.seeks.push(Seek { cursor: CURSOR, to: 1, began: at(50), outcome: Outcome::Done(at(52), 2) });
    history.cursors.extend([seen(51, 2, 1), seen(70, 2, 3)]);
    history.deliveries.push(delivery(1, 2, 1, 60));
    history.acks.push(Ack { id: delivery(1, 2, 1, 60).id, began: at(61), outcome: Outcome::Unknown });
}

#[test]
fn sound_history_passes_also_after_a_trip_through_json() {
    let history: History = serde_json::from_str(&serde_json::to_string(&sound()).unwrap()).unwrap();
    assert_eq!(history.deliveries.len(), 3);
    assert!(history.check().is_empty());
}

#[test]
fn log_that_loses_changes_or_repeats_an_event_is_caught() {
    finds(Breach::AcknowledgedEventLost, |h| h.scans[0].events.truncate(2));
    finds(Breach::EventChanged, |h| h.scans[0].events[1].digest = 0);
    finds(Breach::EventChanged, |h| h.reads.push((place(3), found(7))));
    finds(Breach::OffsetNamesTwoEvents, |h| h.reads.push((place(0), found(1))));
    finds(Breach::RejectedEventAppeared, |h| h.publishes[2].outcome = Outcome::Refused);
    finds(Breach::StoredTwice, |h| h.reads.push((place(3), found(0))));
}

#[test]
fn only_retention_excuses_a_missing_start() {
    let expire = |h: &mut History| h.scans[0] = Scan { began: at(90), start: place(2), events: vec![found(2)] };
    assert_eq!(breaches(expire), [Breach::AcknowledgedEventLost]);
    assert_eq!(breaches(|h| (expire(h), h.topics[0].expires = true).1), []);
}

#[test]
fn request_that_is_sent_again_may_be_stored_again_unless_the_topic_deduplicates() {
    let again = |h: &mut History| {
        h.publishes.push(Publish { event: 0, began: at(95), outcome: Outcome::Done(at(96), place(3)) });
    };
    assert_eq!(breaches(again), []);
    finds(Breach::StoredTwice, |h| (again(h), h.topics[0].deduplicates = true).1);
}

#[test]
fn events_out_of_order_are_caught() {
    finds(Breach::LogOutOfOrder, |h| h.publishes[0].began = at(4));
    finds(Breach::LogOutOfOrder, |h| h.events[0].follows = Some(1));
    finds(Breach::DeliveredOutOfOrder, |h| h.deliveries[1] = delivery(1, 1, 1, 10));
    finds(Breach::DeliveredOutOfOrder, |h| h.deliveries.push(delivery(0, 1, 2, 21)));
}

#[test]
fn event_that_was_neither_acked_nor_dead_is_caught() {
    finds(Breach::NeitherSettledNorDead, |h| h.listings[0].letters.clear());
    finds(Breach::NeitherSettledNorDead, |h| h.acks[1].outcome = Outcome::Refused);
    finds(Breach::NeitherSettledNorDead, |h| (rewind(h), h.acks.truncate(2)).1);
    finds(Breach::CursorPassedOpenEvent, |h| h.cursors[1].floor = 2);
    finds(Breach::GapWithoutDropOldest, |h| h.gaps.push(Gap { cursor: CURSOR, offsets: 0..1 }));
    finds(Breach::DeliveredAgainstFilter, |h| h.subscribers[0].types = Some(vec!["shipped".into()]));
}

#[test]
fn only_a_seek_excuses_going_back_and_only_once() {
    assert_eq!(breaches(rewind), []);
    assert_eq!(breaches(|h| (rewind(h), h.seeks.clear()).1), [Breach::DeliveredAfterAck, Breach::CursorMovedBack]);
    finds(Breach::CursorMovedBack, |h| h.cursors.push(seen(36, 1, 2)));
    finds(Breach::CursorMovedBack, |h| {
        rewind(h);
        h.seeks[0].outcome = Outcome::Unknown;
        h.cursors.push(seen(80, 3, 1));
    });
    finds(Breach::DeliveredAfterAck, |h| h.deliveries.push(delivery(1, 1, 2, 23)));
}

#[test]
fn two_owners_of_one_epoch_and_a_reused_id_are_caught() {
    finds(Breach::TwoOwners, |h| h.cursors[1].holder = Some(2));
    finds(Breach::TwoOwners, |h| h.deliveries[1].process = (1, 2));
    finds(Breach::TwoOwners, |h| h.deliveries.iter_mut().for_each(|delivery| delivery.process = (2, 1)));
    finds(Breach::DeliveryIdReused, |h| h.deliveries.push(delivery(0, 1, 1, 11)));
}

#[test]
fn dead_letter_that_is_double_early_or_not_retired_is_caught() {
    finds(Breach::SecondDeadLetter, |h| h.listings[0].letters.extend_from_within(..));
    finds(Breach::SecondDeadLetter, |h| h.deliveries[2].id.replay = 1);
    finds(Breach::EarlyDeadLetter, |h| h.subscribers[0].max_attempts = 2);
    finds(Breach::DeliveredAfterDeadLetter, |h| h.deliveries.push(delivery(2, 1, 2, 41)));
}

#[test]
fn attempt_that_is_counted_against_an_event_lost_with_others_is_caught() {
    let lose = |h: &mut History| {
        h.subscribers[0].ordered = false;
        h.abandoned.push(vec![h.deliveries[1].id, h.deliveries[2].id]);
    };
    assert_eq!(breaches(lose), [Breach::BystanderBlamed]);
    let unheard = Unheard { subscriber: 0, asked: at(31), ended: at(32) };
    assert_eq!(breaches(|h| (lose(h), h.unheard.push(unheard)).1), []);
    assert_eq!(breaches(|h| h.abandoned.push(vec![h.deliveries[2].id])), []);
}

/// Adds a drained sink with the default retries. Each post is an event, its attempt and the reply.
fn add_sink(history: &mut History, posts: &[(usize, u32, Reply)]) {
    let post = |&(event, attempt, reply)| Post {
        message: format!("msg_{event}"),
        event,
        attempt,
        began: at(9),
        reply,
        overtaken_by: 0,
    };
    let posts = posts.iter().map(post).collect();
    history.sinks.push(Sink { max_attempts: 6, has_default_retries: true, posts, drained: true, ..Sink::default() });
}

#[test]
fn sink_gets_every_event_and_its_outage_costs_no_attempt() {
    use Reply::*;
    let with_posts = |first: &[_]| breaches(|h| add_sink(h, &[first, &[(1, 1, Accepted), (2, 1, Accepted)]].concat()));
    assert_eq!(with_posts(&[(0, 1, Unavailable), (0, 1, Refused), (0, 2, Accepted)]), []);
    assert_eq!(with_posts(&[(0, 1, Unavailable), (1, 1, Accepted), (0, 1, Unavailable), (0, 2, Accepted)]), []);
    assert_eq!(with_posts(&[(0, 1, Unavailable), (0, 1, Unavailable), (0, 2, Accepted)]), [Breach::BystanderBlamed]);
    assert_eq!(with_posts(&[(0, 1, Unavailable)]), [Breach::NeitherSettledNorDead]);

    let with_slow_acceptance = |overtaken_by| {
        breaches(|h| {
            add_sink(
                h,
                &[(1, 1, Accepted), (0, 1, Unavailable), (0, 1, Unavailable), (0, 2, Accepted), (2, 1, Accepted)],
            );
            h.sinks[0].posts[0].overtaken_by = overtaken_by;
        })
    };
    assert_eq!(with_slow_acceptance(0), [Breach::BystanderBlamed]);
    assert_eq!(with_slow_acceptance(1), []);
}

/// What the checker finds in a cluster that is restored from a backup of 15 s, when only the first event was acked.
fn breaches_after_a_restore(stored: usize, delivered: &[u64]) -> Vec<Breach> {
    let mut history = backup::as_of_backup(&sound(), at(15)..at(16), &[((0, 0), stored as u64)].into());
    for (&offset, when) in delivered.iter().zip((100..).step_by(5)) {
        let delivery = delivery(offset, 9, 1, when);
        history.acks.push(Ack { id: delivery.id, began: at(when), outcome: Outcome::Done(at(when + 1), ()) });
        history.deliveries.push(delivery);
    }
    history.scans.push(Scan { began: at(200), start: place(0), events: (0..stored).map(found).collect() });
    history.listings.push(Listing { subscriber: 0, began: at(200), ended: at(200), letters: Vec::new() });
    history.drained = true;
    history.check().iter().map(|violation| violation.breach).collect()
}

#[test]
fn restored_cluster_keeps_what_was_confirmed_and_delivers_the_rest() {
    assert_eq!(breaches_after_a_restore(3, &[1, 2]), []);
    assert_eq!(breaches_after_a_restore(2, &[1]), [Breach::AcknowledgedEventLost]);
    assert_eq!(breaches_after_a_restore(3, &[0, 1, 2]), [Breach::DeliveredAfterAck]);
    assert_eq!(breaches_after_a_restore(3, &[1]), [Breach::NeitherSettledNorDead]);
}
