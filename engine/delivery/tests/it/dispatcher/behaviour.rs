use std::collections::BTreeSet;
use std::time::Duration;

use weirline_control::delivery::{Command, ConfigChange};
use weirline_cursors::Mark;
use weirline_delivery::dispatcher::ConsumerId;
use weirline_delivery::{DeliveryRange, Gap, SettleStatus, Settlement};
use weirline_record::time::format_rfc3339;
use weirline_record::{Data, EventBuilder, Limits, Offset, PartitionId};

use super::rig::{FIRST, KEY, NACK, Rig, event, keyed, offsets, plain, run_of, singles};

const SECOND: ConsumerId = ConsumerId(2);

fn rig(change: impl FnOnce(&mut ConfigChange)) -> Rig {
    let mut config = ConfigChange::default();
    change(&mut config);
    Rig::new(1, config)
}

fn gap(from: u64, to: u64) -> Gap {
    Gap { partition: PartitionId(0), from: Offset(from), to: Offset(to) }
}

#[test]
fn a_batch_goes_out_as_one_run_that_shares_the_logs_bytes() {
    let (mut rig, events) = (rig(|_| {}), run_of(&plain(1_000)));
    rig.publish_run(0, events.clone());
    let runs = rig.pull_as(FIRST, 5_000, usize::MAX).runs;
    assert_eq!(runs.iter().map(|run| (run.range.count, run.range.attempt)).collect::<Vec<_>>(), [(1_000, 1)]);
    assert_eq!(runs[0].events.encoded().as_ptr(), events.encoded().as_ptr());
}

#[test]
fn an_order_is_kept_to_its_bytes_but_always_gets_one_event() {
    let mut rig = rig(|_| {});
    rig.publish(0, &plain(10));
    let bytes = plain(1)[0].bytes().len();
    assert_eq!(rig.pull_as(FIRST, 10, 1).count(), 1);
    assert_eq!(rig.pull_as(FIRST, 10, 4 * bytes - 1).count(), 3);
}

#[test]
fn partitions_take_turns() {
    let mut rig = Rig::new(3, ConfigChange::default());
    (0..3).for_each(|partition| rig.publish(partition, &plain(100)));
    let served: BTreeSet<_> = (0..3).map(|_| rig.pull(10)[0].cursor.partition).collect();
    assert_eq!(served.len(), 3);
}

#[test]
fn acks_out_of_order_move_the_floor_only_over_what_is_settled() {
    let mut rig = rig(|_| {});
    rig.publish(0, &plain(4));
    let got = rig.pull(4);
    for (index, floor) in [(2, 0), (0, 1), (3, 1), (1, 4)] {
        assert_eq!(rig.settle(&[got[index]], Settlement::Ack), [SettleStatus::Ok]);
        assert_eq!(rig.cursor(0).floor(), Offset(floor));
    }
    assert_eq!(rig.settle(&got[..1], Settlement::Ack), [SettleStatus::Ok], "a repeat is ok too");
}

#[test]
fn a_range_that_was_never_delivered_is_unknown_and_retires_nothing() {
    let mut rig = rig(|config| config.ordered = Some(true));
    rig.publish(0, &keyed(&["a", "a", "b"]));
    let first = rig.pull(3)[0];
    let forged = [
        first.at(1),
        DeliveryRange { count: 3, ..first },
        DeliveryRange { count: 0, ..first },
        DeliveryRange { offset: Offset(u64::MAX), ..first },
        DeliveryRange { replay: 1, ..first },
    ];
    assert_eq!(rig.settle(&forged, Settlement::Ack), [SettleStatus::Unknown; 5]);
    assert!(rig.cursor(0).log.settled.is_empty());
}

#[test]
fn a_delivery_id_names_its_delivery_and_a_mangled_one_names_none() {
    let mut rig = rig(|_| {});
    rig.publish(0, &plain(1));
    let delivery = rig.pull(1)[0];
    let id = delivery.delivery_id();
    assert_eq!(DeliveryRange::from_delivery_id(&id), Some(delivery));
    for index in 0..id.len() {
        let mut mangled = id.clone();
        mangled.replace_range(index..=index, if &id[index..=index] == "A" { "B" } else { "A" });
        assert_eq!(DeliveryRange::from_delivery_id(&mangled), None, "{mangled}");
    }
    for junk in ["", "1", "é", &"A".repeat(1_000)] {
        assert_eq!(DeliveryRange::from_delivery_id(junk), None);
    }
}

#[test]
fn max_in_flight_frees_a_slot_only_when_the_ack_is_durable() {
    let mut rig = rig(|config| config.max_in_flight = Some(2));
    rig.publish(0, &plain(5));
    let got = rig.pull(5);
    assert_eq!(offsets(&got), [0, 1]);
    rig.dispatcher.settle(&got[0], &Settlement::Ack, rig.now);
    assert!(rig.pull(5).is_empty());
    rig.flush();
    assert_eq!(offsets(&rig.pull(5)), [2]);
}

#[test]
fn a_node_with_half_the_partitions_has_half_of_max_in_flight() {
    let mut rig = Rig::new(2, ConfigChange { max_in_flight: Some(10), ..ConfigChange::default() });
    rig.publish(0, &plain(20));
    rig.dispatcher.release(PartitionId(1));
    assert_eq!(rig.pull(20).len(), 5);
}

#[test]
fn backoff_follows_the_list_for_nacks_and_timeouts_alike() {
    let mut rig = rig(|config| (config.backoff_ms, config.ack_timeout_ms) = (Some(vec![100, 1_000]), Some(50)));
    rig.publish(0, &plain(1));
    let mut got = rig.pull(1);
    for (attempt, wait_ms, nack) in [(2, 100, true), (3, 1_000, false), (4, 1_000, true), (5, 1_000, false)] {
        if nack {
            rig.settle(&got, NACK);
        } else {
            rig.advance(50);
        }
        rig.advance(wait_ms - 1);
        assert!(rig.pull(1).is_empty());
        rig.advance(wait_ms / 5 + 1);
        got = rig.pull(1);
        assert_eq!(got[0].attempt, attempt);
    }
}

#[test]
fn events_that_fail_together_come_back_at_different_times() {
    let mut rig = rig(|config| config.backoff_ms = Some(vec![10_000]));
    rig.publish_run(0, run_of(&plain(1_000)));
    let run = rig.pull_as(FIRST, 1_000, usize::MAX).runs.remove(0);
    rig.settle(&[run.range], NACK);
    rig.advance(9_999);
    let waves: Vec<_> = (0..21).map(|_| (rig.advance(100), rig.pull(1_000).len()).1).filter(|&n| n > 0).collect();
    assert!(waves.len() >= 5 && waves.iter().sum::<usize>() == 1_000, "{waves:?}");
}

#[test]
fn a_short_delay_does_not_wait_behind_a_long_one() {
    let mut rig = rig(|_| {});
    rig.publish(0, &plain(2));
    let got = rig.pull(2);
    rig.settle(&got[..1], Settlement::Nack { delay_ms: Some(60_000), reason: None });
    rig.settle(&got[1..], Settlement::Nack { delay_ms: Some(10), reason: None });
    assert_eq!(rig.dispatcher.deadline(), Some(rig.now.monotonic + Duration::from_millis(10)));
    rig.advance(10);
    assert_eq!(offsets(&rig.pull(2)), [1]);
}

#[test]
fn a_nack_of_an_earlier_attempt_leaves_the_open_one_alone() {
    let mut rig = rig(|config| config.backoff_ms = Some(vec![0]));
    rig.publish(0, &plain(1));
    let first = rig.pull(1);
    rig.settle(&first, NACK);
    assert_eq!(rig.pull(1)[0].attempt, 2);
    assert_eq!(rig.settle(&first, NACK), [SettleStatus::Ok]);
    assert!(rig.pull(1).is_empty());
}

#[test]
fn an_extend_starts_the_timeout_again() {
    let mut rig = rig(|config| (config.backoff_ms, config.ack_timeout_ms) = (Some(vec![0]), Some(100)));
    rig.publish(0, &plain(2));
    let got = rig.pull(2);
    rig.advance(90);
    rig.settle(&got[..1], Settlement::Extend);
    rig.advance(99);
    assert_eq!(offsets(&rig.pull(2)), [1]);
    rig.advance(1);
    assert_eq!(offsets(&rig.pull(2)), [0]);
}

#[test]
fn a_disconnect_hands_on_at_once_what_that_consumer_had_not_acked() {
    let mut rig = rig(|_| {});
    rig.publish(0, &plain(4));
    let got = singles(&rig.pull_as(FIRST, 3, usize::MAX));
    rig.pull_as(SECOND, 1, usize::MAX);
    rig.dispatcher.settle(&got[1], &Settlement::Ack, rig.now);
    rig.dispatcher.disconnect(FIRST, false, rig.now);
    let again = [rig.pull(10), rig.pull(10), rig.pull(10)].concat();
    assert_eq!(again.iter().map(|range| (range.offset.0, range.attempt)).collect::<Vec<_>>(), [(0, 1), (2, 1)]);
}

#[test]
fn failed_attempts_and_their_wait_survive_a_restart() {
    let mut rig = rig(|config| config.backoff_ms = Some(vec![1_000]));
    rig.publish(0, &plain(1));
    let got = rig.pull(1);
    rig.settle(&got, NACK);
    // A wall clock that has stepped back must not make the wait longer than it was.
    rig.now.wall_ms -= 3_600_000;
    rig.restart();
    rig.advance(999);
    assert!(rig.pull(1).is_empty());
    rig.advance(202);
    assert_eq!(rig.pull(1)[0].attempt, 2);
}

#[test]
fn an_ordered_key_waits_for_its_open_or_failed_event_while_other_keys_flow() {
    let mut rig = rig(|config| (config.ordered, config.backoff_ms) = (Some(true), Some(vec![100])));
    rig.publish(0, &[keyed(&["a", "a", "b", "a"]), plain(2)].concat());
    let got = rig.pull(10);
    assert_eq!(offsets(&got), [0, 2, 4, 5]);
    rig.settle(&got[1..], Settlement::Ack);
    rig.settle(&got[..1], NACK);
    rig.restart();
    assert!(rig.pull(10).is_empty(), "the key waits for its retry, also after a restart");
    rig.advance(121);
    for offset in [0, 1, 3] {
        let got = rig.pull(10);
        assert_eq!(offsets(&got), [offset]);
        rig.settle(&got, Settlement::Ack);
    }
}

#[test]
fn an_ordered_key_goes_on_only_when_its_dead_letter_is_durable() {
    let mut rig = rig(|config| (config.ordered, config.max_attempts) = (Some(true), Some(1)));
    rig.publish(0, &keyed(&["a", "a"]));
    let got = rig.pull(2);
    rig.settle(&got, NACK);
    assert!(rig.pull(2).is_empty());
    rig.dead_letter();
    assert_eq!(offsets(&rig.pull(2)), [1]);
}

#[test]
fn filtered_events_are_settled_unseen_and_cost_no_range_each() {
    let mut rig = rig(|config| config.filters = Some(r#"[{"exact":{"type":"yes"}}]"#.into()));
    rig.publish(0, &(0..200).map(|n| event("id", ["yes", "no"][n % 2], &[])).collect::<Vec<_>>());
    let got = rig.pull(200);
    assert_eq!(offsets(&got), (0..200).step_by(2).collect::<Vec<_>>());
    rig.advance(50);
    rig.flush();
    assert!(rig.cursor(0).log.settled.len() <= 2);
    rig.settle(&got, Settlement::Ack);
    assert_eq!((rig.cursor(0).floor(), rig.cursor(0).marks.ranges()), (Offset(200), 1));
}

#[test]
fn marks_outlast_a_failed_write_and_go_with_their_events() {
    let mut rig = rig(|_| {});
    rig.publish(0, &[event("id", "t", &[("expirytime", &format_rfc3339(rig.now.wall_ms))])]);
    assert!(rig.pull(1).is_empty());
    rig.dispatcher.take_writes(|_| true, rig.now).iter().for_each(|write| rig.dispatcher.written(write, false));
    rig.flush();
    assert_eq!(rig.cursor(0).marks.of(0, None), Some(Mark::Expired));
    rig.surroundings.floors[0] = Offset(1);
    rig.publish(0, &plain(1));
    let got = rig.pull(1);
    rig.settle(&got, Settlement::Ack);
    assert_eq!((rig.cursor(0).marks.of(0, None), rig.cursor(0).marks.ranges()), (None, 1));
}

#[test]
fn a_partition_delivers_nothing_new_while_many_ranges_wait_for_their_dead_letters() {
    let mut rig = Rig::holding(1, 1_024, ConfigChange { max_attempts: Some(1), ..ConfigChange::default() });
    rig.publish(0, &plain(100));
    let mut failed = 0;
    while let got @ [_] = &rig.pull(1)[..] {
        failed += 1;
        rig.settle(got, Settlement::Nack { delay_ms: None, reason: Some(failed.to_string()) });
    }
    assert_eq!(failed, 16);
    rig.dead_letter();
    assert_eq!(offsets(&rig.pull(1)), [16]);
}

#[test]
fn an_expired_event_is_settled_and_counted_and_frees_its_slot() {
    let mut rig = rig(|config| config.max_in_flight = Some(1));
    let expiring = |at_ms| event("id", "t", &[("expirytime", &format_rfc3339(at_ms))]);
    rig.publish(0, &[expiring(rig.now.wall_ms), expiring(rig.now.wall_ms + 500), plain(1).remove(0)]);
    assert_eq!(offsets(&rig.pull(3)), [1]);
    rig.advance(500);
    assert_eq!(offsets(&rig.pull(3)), [2]);
    rig.flush();
    assert_eq!((rig.cursor(0).floor(), rig.tally().expired), (Offset(2), 2));
}

#[test]
fn dropped_events_are_reported_once_as_gaps_around_what_was_settled() {
    let mut rig = rig(|config| config.backoff_ms = Some(vec![0]));
    rig.publish(0, &plain(3));
    let got = rig.pull(3);
    rig.settle(&got[1..2], Settlement::Ack);
    rig.dispatcher.rest();
    rig.settle(&[got[0], got[2]], NACK);
    rig.publish(0, &plain(7));
    rig.surroundings.floors[0] = Offset(8);
    let deliveries = rig.pull_as(FIRST, 10, usize::MAX);
    assert_eq!((offsets(&singles(&deliveries)), deliveries.gaps), (vec![8, 9], vec![gap(0, 1), gap(2, 8)]));
    rig.flush();
    rig.restart();
    assert!(rig.pull_as(FIRST, 10, usize::MAX).gaps.is_empty());
    assert_eq!(rig.tally().dropped, 7);
}

#[test]
fn an_event_dropped_before_its_dead_letter_is_written_is_a_gap() {
    let mut rig = rig(|config| config.max_attempts = Some(1));
    rig.publish(0, &plain(1));
    let got = rig.pull(1);
    rig.settle(&got, NACK);
    rig.surroundings.floors[0] = Offset(1);
    rig.dead_letter();
    assert_eq!(rig.pull_as(FIRST, 1, usize::MAX).gaps, [gap(0, 1)]);
}

#[test]
fn a_dropped_event_that_is_still_in_memory_gets_no_attempt_beyond_its_last() {
    let mut rig = rig(|config| (config.max_attempts, config.backoff_ms) = (Some(2), Some(vec![0])));
    rig.publish(0, &plain(1));
    for _ in 0..2 {
        let got = rig.pull(1);
        rig.settle(&got, NACK);
    }
    rig.surroundings.floors[0] = Offset(1);
    rig.dead_letter();
    assert_eq!(rig.pull_as(FIRST, 1, usize::MAX).gaps, [gap(0, 1)]);
}

#[test]
fn an_event_whose_ack_committed_unheard_is_no_gap_when_retention_has_passed_it() {
    let mut rig = rig(|config| (config.ack_timeout_ms, config.backoff_ms) = (Some(100), Some(vec![0])));
    rig.publish(0, &plain(1));
    let got = rig.pull(1);
    rig.dispatcher.settle(&got[0], &Settlement::Ack, rig.now);
    let writes = rig.dispatcher.take_writes(|_| true, rig.now);
    assert_eq!(rig.commit(writes), [true]);
    rig.surroundings.floors[0] = Offset(1);
    rig.advance(100);
    assert_eq!(rig.pull_as(FIRST, 1, usize::MAX).gaps, []);
}

#[test]
fn after_a_failed_dead_lettering_a_dropped_event_is_a_gap_only_if_its_letter_was_not_recorded() {
    for (is_recorded, gaps) in [(true, vec![]), (false, vec![gap(0, 1)])] {
        let mut rig = rig(|config| config.max_attempts = Some(1));
        rig.publish(0, &plain(1));
        let got = rig.pull(1);
        rig.settle(&got, NACK);
        let mut lettering = rig.dispatcher.poll_dead_lettering().unwrap();
        let command = rig.append_letters(&mut lettering).unwrap();
        if is_recorded {
            rig.record(command);
        }
        rig.dispatcher.end_dead_lettering(&lettering, false, rig.now);
        rig.surroundings.floors[0] = Offset(1);
        rig.advance(1_000);
        rig.dead_letter();
        assert_eq!(rig.pull_as(FIRST, 1, usize::MAX).gaps, gaps);
    }
}

#[test]
fn a_replay_needs_no_source_and_can_become_a_dead_letter_again() {
    let mut rig = rig(|config| config.max_attempts = Some(1));
    let poison = event("poison", "t", &[]);
    rig.publish(0, &[plain(1).remove(0), poison.clone()]);
    let got = rig.pull(2);
    rig.settle(&got[..1], Settlement::Ack);
    let mut failing = got[1];
    for generation in 1..=2 {
        rig.settle(&[failing], NACK);
        rig.dead_letter();
        assert_eq!(rig.dead_letters(), [1]);
        rig.surroundings.floors[0] = Offset(2);
        rig.replay();
        let run = rig.pull_as(FIRST, 10, usize::MAX).runs.remove(0);
        assert_eq!((run.range.replay, run.range.offset, run.range.attempt), (generation, Offset(1), 1));
        assert_eq!(&run.events.encoded(), poison.bytes());
        failing = run.range;
    }
    rig.settle(&[failing], Settlement::Ack);
    assert!(rig.cursor(0).letters.is_empty());
}

#[test]
fn a_page_read_before_a_seek_is_dropped() {
    let mut rig = rig(|_| {});
    rig.pull(1);
    rig.publish(0, &plain(10));
    let read = rig.dispatcher.poll_read().unwrap();
    let page = rig.page(read.cursor, read.lane, read.from, read.max_bytes);
    let offsets_to = vec![(PartitionId(0), Offset(8))];
    rig.apply(Command::Seek {
        subscription: KEY.subscription,
        subscriber: None,
        offsets: offsets_to,
        exact: true,
        not_before_ms: 0,
    });
    rig.dispatcher.take_page(&read, page);
    assert_eq!(rig.dispatcher.buffered_bytes(), 0);
    assert_eq!(offsets(&rig.pull(10)), [8, 9]);
}

#[test]
fn one_unacked_event_below_many_acked_costs_constant_memory_and_metadata() {
    let (mut rig, batch) = (rig(|_| {}), run_of(&plain(1_000)));
    rig.publish(0, &plain(1));
    rig.pull(1);
    for _ in 0..100 {
        rig.publish_run(0, batch.clone());
        let run = rig.pull_as(FIRST, 1_000, usize::MAX).runs.remove(0);
        rig.settle(&[run.range], Settlement::Ack);
        assert_eq!((rig.dispatcher.entries(), rig.cursor(0).log.settled.len()), (2, 1));
    }
    rig.restart();
    rig.bytes_read = 0;
    assert_eq!(offsets(&rig.pull(10)), [0]);
    assert!(rig.bytes_read < 2 << 20, "what is settled is not read again");
}

#[test]
fn a_stalled_consumer_with_ten_gigabytes_behind_it_costs_bounded_memory() {
    let mut rig = Rig::new(100, ConfigChange::default());
    let data = vec![0; 100_000];
    let large = EventBuilder::new("id", "/test", "t").data(Data::Bytes(&data)).build(&Limits::default()).unwrap();
    let batch = run_of(&vec![large; 10]);
    (0..10_000).for_each(|n| rig.publish_run(n % 100, batch.clone()));
    assert_eq!(rig.pull(5_000).len(), 5_000);
    assert!(rig.dispatcher.buffered_bytes() <= 20 << 20, "open deliveries pin nothing");
    rig.dispatcher.rest();
    assert_eq!((rig.dispatcher.buffered_bytes(), rig.dispatcher.poll_read()), (0, None));
}

#[test]
fn an_idle_cursor_has_no_timer_read_or_write() {
    let mut rig = Rig::new(1_000, ConfigChange::default());
    rig.publish(0, &plain(1));
    let got = rig.pull(10);
    rig.settle(&got, Settlement::Ack);
    assert_eq!((rig.dispatcher.deadline(), rig.dispatcher.poll_read()), (None, None));
    assert!(rig.dispatcher.is_quiet() && rig.dispatcher.unwritten().next().is_none());
}
