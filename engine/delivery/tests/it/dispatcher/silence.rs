//! Slow, stopped, crashing and poisoned consumers, with default settings and in virtual time.

use std::collections::{BTreeSet, VecDeque};

use weirline_control::delivery::ConfigChange;
use weirline_delivery::dispatcher::{ConsumerId, Elsewhere, Pace, Puller, Witnesses};
use weirline_delivery::{DeliveryRange, Settlement};
use weirline_record::{Data, EventBuilder, Limits};

use super::rig::{NACK, Rig, keyed, offsets, plain, run_of};

const ACK_TIMEOUT_MS: u64 = 30_000;
/// Longer than any default backoff with its jitter.
const BACKOFF_MS: u64 = 20_000;
const PACES: [Pace; 2] = [Pace::Adaptive, Pace::Fixed(1_000)];

fn rig_with(events: usize) -> Rig {
    let mut rig = Rig::new(1, ConfigChange::default());
    rig.publish(0, &plain(events));
    rig
}

/// A stream that handles its deliveries one by one.
struct Worker {
    stream: ConsumerId,
    queue: VecDeque<DeliveryRange>,
}

impl Worker {
    fn new(rig: &mut Rig, pace: Pace) -> Worker {
        Worker { stream: rig.attach(pace), queue: VecDeque::new() }
    }

    fn next(&mut self, rig: &mut Rig) -> Option<DeliveryRange> {
        self.queue.extend(rig.take(self.stream));
        self.queue.pop_front()
    }

    /// Takes `ms` for each, and stops at one that `is_last`, or when none comes. Gives those that it acked.
    fn work(&mut self, rig: &mut Rig, ms: u64, mut is_last: impl FnMut(&DeliveryRange) -> bool) -> Vec<DeliveryRange> {
        let mut acked = Vec::new();
        while let Some(delivery) = self.next(rig).filter(|delivery| !is_last(delivery)) {
            rig.advance(ms);
            rig.settle(&[delivery], Settlement::Ack);
            acked.push(delivery);
        }
        acked
    }
}

/// Restarts a worker that dies of the `poison`, until all is settled. Gives the number of its deaths.
fn run_poisoned(rig: &mut Rig, pace: Pace, poison: &[u64], between: impl Fn(&mut Rig)) -> usize {
    let died = |_: &usize| {
        let mut worker = Worker::new(rig, pace);
        worker.work(rig, 1, |delivery| poison.contains(&delivery.offset.0));
        rig.lose(worker.stream);
        between(rig);
        rig.advance(2_000);
        rig.is_drained()
    };
    (1..100).find(died).expect("the poison holds the subscription up for ever")
}

#[test]
fn consumer_that_is_stopped_again_and_again_makes_no_dead_letter() {
    for (pace, handling_ms) in PACES.into_iter().flat_map(|pace| [(pace, 100), (pace, 1_500)]) {
        let mut rig = rig_with(200);
        while !rig.is_drained() {
            let (mut worker, mut left) = (Worker::new(&mut rig, pace), 0..2_000 / handling_ms);
            worker.work(&mut rig, handling_ms, |_| left.next().is_none());
            rig.lose(worker.stream);
        }
        assert!(rig.dead_letters().is_empty(), "{pace:?} at {handling_ms} ms");
    }
}

#[test]
fn puller_that_is_stopped_on_every_second_event_makes_no_dead_letter() {
    let mut rig = rig_with(200);
    while !rig.is_drained() {
        let pulled = rig.pull(100);
        rig.settle(&pulled[..1], Settlement::Ack);
        if pulled.len() == 1 {
            rig.pull(100);
        }
        rig.advance(ACK_TIMEOUT_MS);
        rig.advance(BACKOFF_MS);
        rig.dead_letter();
    }
    assert!(rig.dead_letters().is_empty());
}

#[test]
fn slow_consumer_gets_each_event_once() {
    for pace in PACES {
        let mut rig = rig_with(400);
        let acked = Worker::new(&mut rig, pace).work(&mut rig, 1_000, |_| false);
        assert_eq!(offsets(&acked), Vec::from_iter(0..400));
    }
}

#[test]
fn pulled_events_wait_their_turn_until_one_is_passed_or_the_progress_stops() {
    let mut rig = rig_with(100);
    let pulled = rig.pull(100);
    for delivery in &pulled[..90] {
        rig.advance(1_000);
        rig.settle(&[*delivery], Settlement::Ack);
        assert_eq!(rig.dispatcher.in_flight(), 99 - delivery.offset.0);
    }
    rig.settle(&pulled[91..92], Settlement::Ack);
    rig.advance(ACK_TIMEOUT_MS - 1);
    rig.settle(&pulled[92..93], Settlement::Ack);
    rig.advance(1);
    assert_eq!(rig.dispatcher.in_flight(), 7, "offset 90 has timed out");
    rig.advance(ACK_TIMEOUT_MS - 1);
    assert_eq!(rig.dispatcher.in_flight(), 0);
}

#[test]
fn poison_that_kills_its_consumer_is_the_only_dead_letter() {
    for (pace, poison) in PACES.into_iter().flat_map(|pace| [(pace, 0), (pace, 50), (pace, 99)]) {
        let mut rig = rig_with(100);
        let deaths = run_poisoned(&mut rig, pace, &[poison], |_| {});
        assert_eq!(rig.dead_letters(), [poison]);
        assert!(deaths <= 12, "{deaths}");
    }
}

#[test]
fn poison_is_found_though_its_cursor_changes_hands_after_each_crash() {
    let mut rig = rig_with(100);
    run_poisoned(&mut rig, Pace::Fixed(1_000), &[0], Rig::restart);
    assert_eq!(rig.dead_letters(), [0]);
}

#[test]
fn several_poisons_do_not_shield_each_other() {
    let mut rig = rig_with(100);
    run_poisoned(&mut rig, Pace::Adaptive, &[0, 1, 40], |_| {});
    assert_eq!(rig.dead_letters(), [0, 1, 40]);
}

#[test]
fn poison_at_the_head_of_the_only_key_becomes_a_dead_letter() {
    let mut rig = Rig::new(1, ConfigChange { ordered: Some(true), ..ConfigChange::default() });
    rig.publish(0, &keyed(&["a"; 20]));
    run_poisoned(&mut rig, Pace::Adaptive, &[3], |_| {});
    assert_eq!(rig.dead_letters(), [3]);
}

#[test]
fn consumer_that_crashes_on_everything_costs_at_most_three_events_that_come_one_by_one() {
    for ordered in [true, false] {
        let mut rig = Rig::new(1, ConfigChange { ordered: Some(ordered), ..ConfigChange::default() });
        for crash in 0..200 {
            if crash % 20 == 0 {
                rig.publish(0, &keyed(&["a"]));
            }
            let stream = rig.attach(Pace::Adaptive);
            rig.take(stream);
            rig.lose(stream);
            rig.advance(1_000);
        }
        assert_eq!(rig.dead_letters(), [0, 1, 2]);
    }
}

#[test]
fn event_outlives_many_streams_that_die_together() {
    let mut rig = rig_with(1);
    for stream in [(); 50].map(|()| rig.attach(Pace::Adaptive)) {
        rig.take(stream);
        rig.advance(100);
        rig.lose(stream);
    }
    assert!(rig.dead_letters().is_empty());
}

#[test]
fn puller_that_crashes_on_everything_beside_a_healthy_one_costs_no_attempt() {
    let mut rig = rig_with(30);
    let healthy = rig.pull(20);
    rig.puller = Puller(1);
    for delivery in healthy {
        for _ in 0..20 {
            assert!(rig.pull(100).iter().all(|delivery| delivery.attempt == 1));
            rig.advance(1_000);
        }
        rig.settle(&[delivery], Settlement::Ack);
    }
}

#[test]
fn suspect_is_read_again_while_other_partitions_fill_the_buffer() {
    let mut rig = Rig::new(40, ConfigChange::default());
    let data = vec![0; 100_000];
    let large = EventBuilder::new("id", "/test", "t").data(Data::Bytes(&data)).build(&Limits::default()).unwrap();
    let batch = run_of(&vec![large; 15]);
    (0..80).for_each(|n| rig.publish_run(n % 40, batch.clone()));
    let stream = rig.attach(Pace::Adaptive);
    let lost = rig.take(stream)[0];
    rig.lose(stream);
    assert!(rig.dispatcher.buffered_bytes() >= 16 << 20);
    assert_eq!(rig.pull(1), [DeliveryRange { attempt: 1, round: 1, ..lost }]);
}

#[test]
fn poison_among_pulled_events_is_the_only_dead_letter() {
    let mut rig = rig_with(100);
    for _ in 0..200 {
        let pulled = rig.pull(100);
        if pulled.is_empty() || offsets(&pulled).contains(&0) {
            rig.advance(ACK_TIMEOUT_MS);
            rig.advance(BACKOFF_MS);
            rig.dead_letter();
        } else {
            rig.settle(&pulled, Settlement::Ack);
        }
    }
    assert_eq!((rig.dead_letters(), rig.is_drained()), (vec![0], true));
}

#[test]
fn consumer_that_crashes_on_everything_costs_no_attempt() {
    for pace in PACES {
        let (mut rig, mut seen) = (rig_with(20), BTreeSet::new());
        for _ in 0..500 {
            let stream = rig.attach(pace);
            for delivery in rig.take(stream) {
                assert!(delivery.attempt == 1 && seen.insert(delivery.delivery_id()), "{delivery:?}");
            }
            rig.lose(stream);
        }
        assert_eq!(Worker::new(&mut rig, pace).work(&mut rig, 1, |_| false).len(), 20);
    }
}

#[test]
fn crashing_consumer_beside_a_healthy_one_costs_no_attempt() {
    let mut rig = rig_with(300);
    let mut healthy = Worker::new(&mut rig, Pace::Adaptive);
    for _ in 0..100 {
        let broken = rig.attach(Pace::Adaptive);
        rig.take(broken);
        rig.lose(broken);
        // It takes the next before it acks, so it is never without a delivery.
        healthy.queue.extend(rig.take(healthy.stream));
        if healthy.queue.len() > 1 {
            rig.settle(&[healthy.queue.pop_front().unwrap()], Settlement::Ack);
        }
    }
    assert!(rig.cursor(0).log.failures.iter().all(|(_, failure)| failure.attempts == 0));
}

#[test]
fn stream_that_hangs_costs_at_most_the_event_that_it_hung_on() {
    let mut rig = rig_with(0);
    let hung = rig.attach(Pace::Adaptive);
    for _ in 0..5 {
        rig.publish(0, &plain(1));
        for _ in 0..10 {
            rig.take(hung);
            rig.advance(ACK_TIMEOUT_MS);
            rig.advance(BACKOFF_MS);
            rig.dead_letter();
        }
    }
    assert_eq!(rig.dead_letters(), [0]);
}

#[test]
fn event_that_a_stream_never_acks_fails_without_holding_the_stream_up() {
    let mut rig = rig_with(2);
    let stream = rig.attach(Pace::Fixed(100));
    for second in 0..300 {
        rig.publish(0, &plain(1));
        let mut taken = rig.take(stream);
        taken.retain(|delivery| delivery.offset.0 > 1);
        assert_eq!(offsets(&taken), [second + 2]);
        rig.settle(&taken, Settlement::Ack);
        rig.advance(1_000);
        rig.dead_letter();
    }
    assert_eq!(rig.dead_letters(), [0, 1]);
}

#[test]
fn consumer_that_the_node_ends_leaves_no_suspect() {
    let mut rig = rig_with(1);
    for _ in 0..10 {
        let stream = rig.attach(Pace::Adaptive);
        assert_eq!(rig.take(stream)[0].attempt, 1);
        rig.dispatcher.disconnect(stream, true, rig.now);
        rig.dead_letter();
    }
}

#[test]
fn suspect_is_not_blamed_or_sent_while_it_is_the_turn_of_one_on_another_node() {
    let mut rig = rig_with(1);
    rig.dispatcher.set_elsewhere(Elsewhere { witnesses: Witnesses::Some, goes_first: true, last_turn: 0 });
    for expected in [1, 1, 0] {
        let stream = rig.attach(Pace::Adaptive);
        assert_eq!(rig.take(stream).iter().filter(|delivery| delivery.attempt == 1).count(), expected);
        rig.lose(stream);
    }
    rig.dispatcher.set_elsewhere(Elsewhere::default());
    assert_eq!(rig.pull(1)[0].attempt, 1);
}

#[test]
fn late_nack_counts_the_attempt_that_its_timeout_did_not() {
    let mut rig = rig_with(2);
    let pulled = rig.pull(2);
    rig.advance(ACK_TIMEOUT_MS);
    rig.settle(&[pulled[0], pulled[0]], NACK);
    rig.advance(BACKOFF_MS);
    let again: BTreeSet<_> = (0..2).flat_map(|_| rig.pull(1)).map(|it| (it.offset.0, it.attempt)).collect();
    assert_eq!(again, [(0, 2), (1, 1)].into());
}

/// The number of round trips of 1 ms that a stream needs to ack everything.
fn round_trips(rig: &mut Rig, stream: ConsumerId) -> usize {
    let is_done = |_: &usize| {
        let runs = rig.pull_as(stream, u32::MAX, usize::MAX).runs;
        rig.advance(1);
        rig.settle(&runs.iter().map(|run| run.range).collect::<Vec<_>>(), Settlement::Ack);
        rig.is_drained()
    };
    (1..).find(is_done).unwrap()
}

#[test]
fn window_of_a_fast_consumer_opens_in_a_few_round_trips_also_after_a_crash() {
    let mut rig = rig_with(20_000);
    let stream = rig.attach(Pace::Adaptive);
    assert!(round_trips(&mut rig, stream) <= 10);

    rig.publish(0, &plain(20_000));
    assert!(rig.take(stream).len() > 10_000);
    rig.lose(stream);
    let stream = rig.attach(Pace::Adaptive);
    assert!(round_trips(&mut rig, stream) <= 255);
}

#[test]
fn slow_consumer_holds_only_a_few_events() {
    let mut rig = rig_with(400);
    let mut slow = Worker::new(&mut rig, Pace::Adaptive);
    for handled in 0..100 {
        let delivery = slow.next(&mut rig).unwrap();
        for _ in 0..10 {
            rig.advance(100);
            slow.queue.extend(rig.take(slow.stream));
        }
        assert!(rig.dispatcher.in_flight() <= if handled < 20 { 16 } else { 5 }, "after {handled}");
        rig.settle(&[delivery], Settlement::Ack);
    }
}

#[test]
fn idle_streams_share_a_few_long_jobs() {
    let mut rig = rig_with(3);
    let streams = [(); 3].map(|()| rig.attach(Pace::Adaptive));
    assert_eq!(streams.map(|stream| rig.take(stream).len()), [1, 1, 1]);
}

#[test]
fn window_widens_for_a_consumer_that_works_in_parallel_or_asks_for_more() {
    let mut rig = rig_with(5_000);
    let stream = rig.attach(Pace::Adaptive);
    let batches = [(); 10].map(|()| {
        let taken = rig.take(stream);
        rig.advance(20_000);
        rig.settle(&taken, Settlement::Ack);
        taken.len()
    });
    assert!(batches[9] >= 256, "{batches:?}");

    let stream = rig.attach(Pace::Adaptive);
    assert_eq!([(); 5].map(|()| (rig.take(stream).len(), rig.dispatcher.hunger(stream)).0), [1, 1, 2, 4, 8]);
}

#[test]
fn consumer_that_gathers_a_batch_is_kept_waiting_by_a_suspect_only_briefly() {
    let mut rig = rig_with(50);
    let stream = rig.attach(Pace::Fixed(50));
    rig.take(stream);
    rig.lose(stream);
    let stream = rig.attach(Pace::Fixed(50));
    assert_eq!(rig.take(stream).len(), 1);
    rig.advance(1_000);
    assert_eq!(rig.take(stream).len(), 49);
}

#[test]
fn no_attempt_counts_against_a_lone_delivery_whose_consumer_another_core_feeds_too() {
    for (shares, letters) in [(true, vec![]), (false, vec![0])] {
        let mut rig = Rig::new(1, ConfigChange { max_attempts: Some(1), ..ConfigChange::default() });
        rig.dispatcher.set_shares_consumers(shares);
        rig.publish(0, &plain(1));
        let stream = rig.attach(Pace::Adaptive);
        rig.take(stream);
        rig.lose(stream);
        assert_eq!((rig.dead_letters(), rig.dispatcher.has_suspects()), (letters, shares));
    }
}

#[test]
fn no_attempt_counts_against_the_last_stream_of_a_process_whose_others_have_just_ended() {
    let mut rig = Rig::new(1, ConfigChange { max_attempts: Some(1), ..ConfigChange::default() });
    rig.dispatcher.set_shares_consumers(true);
    rig.publish(0, &plain(1));
    let stream = rig.attach(Pace::Adaptive);
    rig.take(stream);
    rig.dispatcher.set_shares_consumers(false);
    rig.lose(stream);
    assert_eq!((rig.dead_letters(), rig.dispatcher.has_suspects()), (vec![], true));
}
