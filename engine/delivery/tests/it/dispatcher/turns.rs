//! Who goes next among retries, releases, replays and fresh events, and what late news does to them.

use weirline_control::delivery::ConfigChange;
use weirline_delivery::{Gap, SettleStatus, Settlement};
use weirline_record::time::format_rfc3339;
use weirline_record::{Offset, PartitionId};

use super::rig::{FIRST, NACK, Rig, event, keyed, offsets, plain};

fn one_attempt(ordered: bool) -> Rig {
    Rig::new(1, ConfigChange { max_attempts: Some(1), ordered: Some(ordered), ..ConfigChange::default() })
}

fn dead_letter_next(rig: &mut Rig) {
    let got = rig.pull(1);
    rig.settle(&got, NACK);
    rig.dead_letter();
}

fn replay(rig: &mut Rig) {
    rig.replay();
}

#[test]
fn failing_events_starve_neither_a_fresh_one_nor_each_other() {
    for (max, rests) in [(1, true), (1, false), (10, false)] {
        let change = ConfigChange { max_attempts: Some(1_000), backoff_ms: Some(vec![0]), ..ConfigChange::default() };
        let mut rig = Rig::new(1, change);
        rig.publish(0, &plain(301));
        let mut second_attempts = 0;
        for _ in 0..1_500 / max {
            let got = rig.pull(max);
            second_attempts += got.iter().filter(|delivery| (delivery.offset.0, delivery.attempt) == (300, 2)).count();
            rig.settle(&got, NACK);
            if rests {
                rig.dispatcher.rest();
            }
        }
        assert_eq!(second_attempts, 1, "with {max} a pull");
    }
}

#[test]
fn released_event_comes_again_at_the_same_attempt_under_a_new_id() {
    let mut rig = one_attempt(false);
    rig.publish(0, &plain(1));
    let first = rig.pull(1);
    rig.settle(&first, Settlement::Release { delay_ms: Some(50) });
    assert!(rig.pull(1).is_empty());
    rig.advance(50);
    let second = rig.pull(1)[0];
    assert_eq!(second.attempt, 1);
    assert_ne!(second.delivery_id(), first[0].delivery_id());
    assert_eq!(weirline_delivery::DeliveryRange::from_delivery_id(&second.delivery_id()), Some(second));
    rig.settle(&first, Settlement::Release { delay_ms: None });
    assert_eq!(rig.dispatcher.in_flight(), 1, "a repeat leaves the later delivery alone");
}

#[test]
fn events_that_are_released_without_a_delay_keep_their_place() {
    for restarts in [false, true] {
        let mut rig = one_attempt(false);
        rig.publish(0, &plain(40));
        for first in 0..20 {
            let got = rig.pull(10);
            assert_eq!(offsets(&got), Vec::from_iter(first..first + 10));
            rig.settle(&got[..1], Settlement::Ack);
            rig.settle(&got[1..], Settlement::Release { delay_ms: None });
            if restarts { rig.restart() } else { rig.dispatcher.rest() }
        }
    }
}

#[test]
fn ack_after_the_last_attempt_timed_out_withdraws_the_dead_letter() {
    let mut rig = one_attempt(false);
    rig.publish(0, &plain(1));
    dead_letter_next(&mut rig);
    rig.publish(0, &plain(1));
    let got = rig.pull(1);
    rig.advance(30_000);
    rig.dead_letter();
    assert_eq!(rig.dead_letters(), [0, 1]);
    assert_eq!(rig.settle(&got, Settlement::Ack), [SettleStatus::Ok]);
    assert_eq!(rig.dead_letters(), [0]);
}

#[test]
fn event_whose_ack_may_have_committed_does_not_come_again() {
    let mut rig = one_attempt(false);
    rig.publish(0, &plain(1));
    let got = rig.pull(1);
    rig.dispatcher.settle(&got[0], &Settlement::Ack, rig.now);
    let write = rig.dispatcher.take_writes(|_| true, rig.now).remove(0);
    rig.dispatcher.written(&write, false);
    rig.advance(3_600_000);
    assert!(rig.pull(1).is_empty());
    rig.flush();
    assert!(rig.is_drained());
}

#[test]
fn open_and_waiting_deliveries_that_retention_drops_free_their_slots_as_a_gap() {
    let mut rig = Rig::new(1, ConfigChange { max_in_flight: Some(3), ..ConfigChange::default() });
    rig.publish(0, &plain(10));
    let got = rig.pull(3);
    rig.settle(&got[..1], NACK);
    rig.pull(1);
    rig.surroundings.floors[0] = Offset(8);
    rig.dispatcher.trimmed(PartitionId(0), Offset(8), rig.now);
    let deliveries = rig.pull_as(FIRST, 10, usize::MAX);
    assert_eq!(deliveries.gaps, [Gap { partition: PartitionId(0), from: Offset(0), to: Offset(8) }]);
    assert_eq!(deliveries.count(), 2);
}

#[test]
fn replay_and_later_events_of_its_key_are_out_one_at_a_time() {
    let mut rig = one_attempt(true);
    rig.publish(0, &keyed(&["a", "a", "a"]));
    dead_letter_next(&mut rig);
    let mut open = rig.pull(10);
    replay(&mut rig);
    for (offset, is_replay) in [(0, true), (2, false)] {
        assert!(rig.pull(10).is_empty());
        rig.settle(&open, Settlement::Ack);
        open = rig.pull(10);
        assert_eq!((offsets(&open), open[0].replay > 0), (vec![offset], is_replay));
    }
}

#[test]
fn replayed_letter_is_delivered_though_it_has_expired() {
    let mut rig = one_attempt(false);
    rig.publish(0, &[event("id", "t", &[("expirytime", &format_rfc3339(rig.now.wall_ms + 500))])]);
    dead_letter_next(&mut rig);
    rig.advance(1_000);
    replay(&mut rig);
    assert_eq!(offsets(&rig.pull(1)), [0]);
}

#[test]
fn filter_errors_are_counted_once_and_the_last_is_kept() {
    let filters = Some(r#"[{"sql":"region = 'eu'"}]"#.into());
    let mut rig = Rig::new(1, ConfigChange { filters, ..ConfigChange::default() });
    rig.publish(0, &[plain(2), vec![event("id", "t", &[("region", "us")])]].concat());
    assert!(rig.pull(10).is_empty());
    rig.advance(50);
    let writes = rig.dispatcher.take_writes(|_| true, rig.now);
    rig.commit([writes.clone(), writes].concat());
    let errors = &rig.tally().filter_errors;
    assert_eq!(errors.count, 2);
    assert!(errors.last.as_ref().unwrap().contains("region"), "{errors:?}");
}
