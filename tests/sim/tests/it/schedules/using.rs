//! Scheduling, listing and cancelling, and how that meets a topic's other settings.

use weirline_broker::Action;
use weirline_control::TopicKind;
use weirline_record::{BatchBuilder, KeyHasher, ProducerId};

use super::*;
use crate::delivery::client::{Client, numbers};

/// What node 1 stores in schedule logs.
fn schedule_log_bytes(world: &World) -> u64 {
    let broker = world.node(1).broker(0).unwrap();
    let state = broker.inspect().metadata();
    let kind = |topic| state.topics.get(topic).map(|topic| (topic.kind, topic.payer()));
    let is_paid_for =
        |topic| matches!(kind(topic), Some((TopicKind::Scheduled { .. }, weirline_control::DEFAULT_TENANT)));
    let logs = broker.inspect().groups().into_iter().filter(|(id, _)| is_paid_for(id.topic));
    logs.map(|(_, group)| group.status().stored_bytes).sum()
}

#[test]
fn unpaid_order_is_cancelled_after_15_minutes_and_is_no_lag_until_then() {
    let world = World::builder(1).start();
    let client = Client::new(&world, json!({"partitions": 1}), json!({"max_attempts": 1}));
    publish(&world, vec![timer(0, 1)]);
    assert_eq!((client.consume(), schedule_log_bytes(&world)), (vec![0], 0), "an event that is due waits for nothing");

    let due_ms = now_ms(&world) + HOUR_MS / 4;
    let stored = publish(&world, vec![timer(1, due_ms), timer(2, due_ms), timer(3, 1)]);
    assert_eq!(Vec::from_iter(stored.iter().map(|it| it.scheduled)), [true, true, false]);
    assert_eq!((stored[2].offset, client.consume()), (Offset(1), vec![3]));
    assert_eq!((waiting(&world), client.view().lag), (vec![1, 2], Some(0)));
    let one = page(&world, "t", Query { identity: Some((SOURCE, "2")), after: None, max: 9 });
    assert_eq!((one.count, one.events[0].deliver_after.clone()), (1, format_rfc3339(due_ms)));
    assert_eq!(
        [cancel(&world, 2), cancel(&world, 2), cancel(&world, 3)],
        [Ok(1), Err(Code::NotFound), Err(Code::NotFound)]
    );

    step_clocks(&world, (due_ms - now_ms(&world)) as i64 - 2_000);
    world.run_for(SECOND);
    assert_eq!(released(&world), [0, 3]);
    world.run_for(SECOND * 2);
    assert!(matches!(entered(&world, 1, "t", 0)[2..], [(1, 0..100)]), "{:?}", entered(&world, 1, "t", 0));
    assert_eq!((numbers(&client.pull()), waiting(&world), cancel(&world, 1)), (vec![1], vec![], Err(Code::NotFound)));
}

#[test]
fn many_times_what_memory_holds_are_listed_and_released_in_order_and_on_time_and_their_space_comes_back() {
    let (world, random) = (world_of(2, 1, 32 << 10), &mut fastrand::Rng::with_seed(2));
    let start_ms = now_ms(&world) + HOUR_MS;
    // A fifth are due together, which is more than one release takes.
    let due_ms = |number: u64| start_ms + if number.is_multiple_of(5) { 2_000 } else { random.u64(..4_000) };
    let mut timers = Vec::from_iter((0..1_500).map(due_ms).zip(0..));
    for some in timers.chunks(50) {
        publish(&world, some.iter().map(|&(due_ms, number)| timer(number, due_ms)).collect());
    }
    publish(&world, vec![timer(9_999, start_ms + 365 * 24 * HOUR_MS)]);
    for (_, number) in timers.extract_if(.., |(_, number)| number.is_multiple_of(17)) {
        assert_eq!(cancel(&world, number), Ok(1), "{number}");
    }
    world.restart(1);
    timers.sort_unstable();
    let expected = Vec::from_iter(timers.iter().map(|&(_, number)| number));
    assert_eq!(waiting_in(&world, "t", 400), [&expected[..], &[9_999]].concat());
    let peak_bytes = schedule_log_bytes(&world);

    step_clocks(&world, (start_ms - now_ms(&world)) as i64 - 500);
    world.run_for(SECOND * 6);
    let entered = entered(&world, 1, "t", 0);
    assert_eq!(Vec::from_iter(entered.iter().map(|&(number, _)| number)), expected);
    assert!(entered.iter().all(|&(_, late_ms)| late_ms < 1_000), "{entered:?}");
    world.run_for(SECOND * 10);
    assert!(schedule_log_bytes(&world) <= peak_bytes / 4, "{} of {peak_bytes}", schedule_log_bytes(&world));
    assert_eq!((waiting(&world), cancel(&world, 9_999), waiting(&world)), (vec![9_999], Ok(1), vec![]));
}

#[test]
fn retry_after_the_time_has_come_gets_the_first_answer_and_stores_nothing() {
    for dedup_window_ms in [0, HOUR_MS] {
        let world = world_of(3, 1, 1 << 20);
        put_topic(&world, json!({"dedup_window_ms": dedup_window_ms}));
        let now_ms = now_ms(&world);
        let events = vec![timer(0, now_ms + 1_000), timer(1, 1), timer(2, now_ms + HOUR_MS)];
        let send = || world.finish(start_publish(&world, 1, events.clone(), Some(7))).unwrap().unwrap();
        let first = send();
        assert_eq!(send(), first);
        world.run_for(SECOND * 2);
        world.restart(1);
        assert_eq!(send(), first);
        world.run_for(SECOND);
        assert_eq!((released(&world), waiting(&world)), (vec![1, 0], vec![2]));
    }
}

#[test]
fn dedup_window_takes_an_event_for_a_repeat_unless_the_first_was_cancelled() {
    let world = world_of(4, 1, 1 << 20);
    put_topic(&world, json!({"dedup_window_ms": HOUR_MS}));
    let due_ms = now_ms(&world) + 60_000;
    let is_repeat = |due_ms| publish(&world, vec![timer(1, due_ms)])[0].duplicate;
    assert_eq!([is_repeat(due_ms), is_repeat(due_ms + 5)], [false, true]);
    assert_eq!(cancel(&world, 1), Ok(1));
    // By then the log has dropped the cancellation itself.
    world.run_for(SECOND * 10);
    assert_eq!(([is_repeat(due_ms), is_repeat(due_ms)], waiting(&world)), ([false, true], vec![1]));
    step_clocks(&world, 60_000);
    world.run_for(SECOND);
    assert_eq!((is_repeat(due_ms), released(&world)), (true, vec![1]));
}

#[test]
fn batches_of_one_producer_keep_their_order_and_an_old_client_is_refused() {
    let world = world_of(5, 3, 1 << 20);
    let due_ms = now_ms(&world) + 5_000;
    let leader =
        world.call(1, 0, async |broker, context| broker.publisher().route(&context, "t", Action::Publish).await);
    let route = leader.unwrap();
    let (topic, at) = (route.id, world.core_at(&route.partitions[0].as_ref().unwrap().quic));
    let refusals = world.call(at.node.0, at.core.0, async move |broker, context| {
        let send = |event: Event, producer, sequence, may_schedule| {
            let mut batch = BatchBuilder::new();
            batch.push(event.view());
            let batch = batch.finish(producer, sequence).into_bytes();
            broker.publisher().publish_or_schedule(&context, (topic, PartitionId(0)), batch, may_schedule)
        };
        let sent = (0..30).map(|number| send(timer(number, due_ms), ProducerId(7), number, true));
        assert!(futures_util::future::join_all(sent).await.iter().all(|it| it.as_ref().unwrap().is_scheduled(0)));
        let vague = EventBuilder::new("1", SOURCE, "due").attribute(DELIVER_AFTER, "soon").build(&Limits::default());
        [
            send(timer(30, due_ms), ProducerId(7), 30, false).await,
            send(vague.unwrap(), ProducerId(7), 30, true).await,
            send(timer(30, 1), ProducerId::FIRST_SCHEDULER, 0, true).await,
        ]
    });
    for (refusal, cause) in refusals.into_iter().zip(["cannot schedule", "RFC 3339", "reserved"]) {
        let problem = refusal.unwrap_err();
        assert!(problem.detail.contains(cause) && !problem.outcome_unknown(), "{problem}");
    }
    world.run_for(SECOND * 6);
    assert_eq!(released(&world), Vec::from_iter(0..30));
}

#[test]
fn event_enters_the_partition_that_its_key_has_by_then() {
    let world = world_of(6, 1, 1 << 20);
    let due_ms = now_ms(&world) + 30_000;
    publish(&world, (0..40).map(|number| timer(number, due_ms + number / 20 * 30_000)).collect());
    put_topic(&world, json!({"partitions": 2}));
    step_clocks(&world, 30_000);
    world.run_for(SECOND);
    world.restart(1);
    put_topic(&world, json!({"partitions": 3}));
    step_clocks(&world, 30_000);
    world.run_for(SECOND * 2);
    for partition in 0..3 {
        let home =
            |number: &u64| KeyHasher::default().partition(number.to_string().as_bytes(), 2 + (number / 20) as u32);
        let found = Vec::from_iter(entered(&world, 1, "t", partition).into_iter().map(|(number, _)| number));
        assert_eq!(found, Vec::from_iter((0..40).filter(|number| home(number).0 == partition)), "in {partition}");
    }
}

#[test]
fn events_wait_on_while_their_topic_is_full_and_go_with_it_when_it_is_deleted() {
    let world = World::builder(7).start();
    let client = Client::new(&world, json!({"partitions": 1, "retention_bytes": 4096}), json!({}));
    let due_ms = now_ms(&world) + 20_000;
    publish(&world, vec![timer(1, due_ms), timer(2, due_ms), timer(3, due_ms + HOUR_MS)]);
    while world.finish(start_publish(&world, 1, vec![timer(0, 1); 100], None)).unwrap().is_ok() {}
    world.run_for(SECOND * 25);
    assert_eq!((waiting(&world), cancel(&world, 2)), (vec![1, 2, 3], Ok(1)));
    let mut consumed = client.consume();
    world.run_for(SECOND * 5);
    consumed.extend(client.consume());
    consumed.retain(|&number| number > 0);
    assert_eq!((consumed, waiting(&world)), (vec![1], vec![3]));

    world.call(1, 0, async |broker, context| broker.topics().delete(&context, "t").await).unwrap();
    let is_log = |topic: &std::rc::Rc<weirline_control::Topic>| matches!(topic.kind, TopicKind::Scheduled { .. });
    assert!(!world.node(1).broker(0).unwrap().inspect().metadata().topics.all().any(is_log));
}
