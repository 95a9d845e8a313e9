//! The delivery stores, one command at a time.

use std::ops::Range;

use weirline_control::DEAD_LETTERS;
use weirline_control::delivery::*;
use weirline_record::{Epoch, NodeId, Offset, PartitionId, SubscriberId, SubscriptionId, TopicId};

const TOPIC: TopicId = TopicId(7);
const SUBSCRIPTION: SubscriptionId = SubscriptionId(1);
const PARTITION: PartitionId = PartitionId(0);

/// One topic of one partition. Each node's session is its own number.
#[derive(Default)]
struct Floors {
    topic: Offset,
    dead_letters: Offset,
}

impl Cluster for Floors {
    fn partitions(&self, topic: TopicId) -> Option<u32> {
        (topic == TOPIC).then_some(1)
    }

    fn floor(&self, topic: TopicId, _: PartitionId) -> Offset {
        if topic == DEAD_LETTERS { self.dead_letters } else { self.topic }
    }

    fn session(&self, node: NodeId) -> Option<u64> {
        Some(node.0.into())
    }
}

struct Store {
    state: State,
    floors: Floors,
    key: SubscriberKey,
}

fn lease(node: u32) -> Lease {
    Lease { node: NodeId(node), session: node.into() }
}

impl Store {
    /// A subscription with one cursor, which node 1 holds.
    fn new(mode: Mode) -> Store {
        let key = SubscriberKey { subscription: SUBSCRIPTION, subscriber: SHARED };
        let mut store = Store { state: State::default(), floors: Floors::default(), key };
        store.put(ConfigChange { mode: Some(mode), subscriber_idle_ms: Some(100), ..ConfigChange::default() });
        if mode.is_sticky() {
            store.key.subscriber = store.add_subscriber("a");
        }
        store.attend(1, Some(Presence::Live));
        store
    }

    fn apply(&mut self, command: Command) -> Outcome {
        self.state.apply(command, &self.floors)
    }

    fn put(&mut self, change: ConfigChange) -> Outcome {
        self.apply(Command::PutSubscription {
            topic: TOPIC,
            name: "s".into(),
            change,
            start: Vec::new(),
            not_before_ms: 0,
        })
    }

    fn add_subscriber(&mut self, name: &str) -> SubscriberId {
        let (subscription, name) = (SUBSCRIPTION, name.to_owned());
        match self.apply(Command::PutSubscriber {
            subscription,
            name,
            filters: None,
            start: vec![Offset(0)],
            not_before_ms: 0,
        }) {
            Outcome::Subscriber { id, .. } => id,
            outcome => panic!("{outcome:?}"),
        }
    }

    fn attend(&mut self, node: u32, presence: Option<Presence>) -> Outcome {
        self.apply(Command::Attend { key: self.key, lease: lease(node), presence })
    }

    fn id(&self) -> CursorId {
        CursorId { key: self.key, partition: PARTITION }
    }

    fn cursor(&self) -> &Cursor {
        self.state.cursor(self.id()).unwrap()
    }

    fn write(&mut self, epoch: Epoch, settled: Range<u64>, failed: Vec<Attempts>) -> bool {
        let write = CursorWrite {
            succeeded: false,
            given_up: 0,
            acked_late: Vec::new(),
            filter_errors: Default::default(),
            parked: Default::default(),
            cursor: self.id(),
            epoch,
            lane: Lane::Log,
            settled: vec![settled],
            failed,
            expired: 1,
            dropped: 0,
        };
        self.apply(Command::Write(vec![write])) == Outcome::Written(vec![true])
    }

    fn seek(&mut self, to: u64, exact: bool) -> Outcome {
        self.apply(Command::Seek {
            not_before_ms: 0,
            subscription: SUBSCRIPTION,
            subscriber: None,
            offsets: vec![(PARTITION, Offset(to))],
            exact,
        })
    }

    fn bury(&mut self, epoch: Epoch, positions: Range<u64>, stored_at: u64) -> Outcome {
        let letters = positions.map(|position| Letter { position, attempts: 1, reason: "bad".into() }).collect();
        self.apply(Command::Bury {
            cursor: self.id(),
            epoch,
            lane: Lane::Log,
            letters,
            stored_at: Offset(stored_at),
            time_ms: 0,
        })
    }
}

#[test]
fn racing_cursor_writes_of_11_and_20_leave_20() {
    for order in [[11, 20], [20, 11]] {
        let mut store = Store::new(Mode::LoadBalance);
        order.into_iter().for_each(|floor| assert!(store.write(store.cursor().epoch, 0..floor, Vec::new())));
        assert_eq!(store.cursor().floor(), Offset(20));
    }
}

#[test]
fn a_late_or_repeated_write_undoes_no_attempt_and_counts_nothing_twice() {
    let mut store = Store::new(Mode::LoadBalance);
    let failed = |attempts| vec![Attempts { range: 0..9, failure: Failure { attempts, ..Failure::default() } }];
    [3, 2].into_iter().for_each(|attempts| assert!(store.write(store.cursor().epoch, 0..4, failed(attempts))));
    let failures: Vec<_> =
        store.cursor().log.failures.iter().map(|(range, failure)| (range, failure.attempts)).collect();
    assert_eq!((failures, store.state.subscription(SUBSCRIPTION).unwrap().expired), (vec![(4..9, 3)], 1));
}

#[test]
fn every_way_of_losing_a_lease_rejects_the_old_epochs_writes() {
    let ways: [fn(&mut Store); 5] = [
        |store| store.state.end_session(NodeId(1)),
        |store| drop(store.seek(0, true)),
        |store| drop((store.attend(1, None), store.attend(2, Some(Presence::Live)))),
        |store| drop(store.put(ConfigChange { ordered: Some(true), ..ConfigChange::default() })),
        |store| {
            drop(store.apply(Command::Transfer {
                key: store.key,
                cursors: vec![(PARTITION, store.cursor().epoch, NodeId(2))],
            }))
        },
    ];
    for lose in ways {
        let mut store = Store::new(Mode::LoadBalance);
        let epoch = store.cursor().epoch;
        lose(&mut store);
        assert!(store.cursor().epoch > epoch && !store.write(epoch, 0..5, Vec::new()));
        assert_eq!(store.bury(epoch, 0..1, 0), Outcome::Refused(Refusal::OldEpoch));
        assert_eq!(store.cursor().floor(), Offset(0));
    }
}

#[test]
fn a_cursor_in_use_changes_hands_only_by_its_holders_word() {
    let mut store = Store::new(Mode::LoadBalance);
    let epoch = store.cursor().epoch;
    store.attend(1, Some(Presence::Finishing));
    store.attend(2, Some(Presence::Live));
    store.apply(Command::Transfer { key: store.key, cursors: vec![(PARTITION, Epoch(epoch.0 - 1), NodeId(2))] });
    assert_eq!((store.cursor().lease, store.cursor().epoch), (Some(lease(1)), epoch));
    store.apply(Command::Transfer { key: store.key, cursors: vec![(PARTITION, epoch, NodeId(2))] });
    assert_eq!(store.cursor().lease, Some(lease(2)));
}

#[test]
fn a_subscriber_is_live_on_one_node_at_a_time() {
    let mut store = Store::new(Mode::Broadcast);
    assert_eq!(store.attend(2, Some(Presence::Live)), Outcome::Refused(Refusal::LiveElsewhere(NodeId(1))));
    store.attend(1, None);
    assert_eq!(store.attend(2, Some(Presence::Live)), Outcome::Done);
    assert_eq!(store.cursor().lease, Some(lease(2)));
}

#[test]
fn a_session_that_has_ended_takes_no_lease() {
    let mut store = Store::new(Mode::LoadBalance);
    store.state.end_session(NodeId(1));
    let old = Lease { node: NodeId(1), session: 0 };
    for command in
        [Command::Resume(old), Command::Attend { key: store.key, lease: old, presence: Some(Presence::Live) }]
    {
        assert_eq!(store.apply(command), Outcome::Refused(Refusal::SessionOver));
    }
    assert_eq!(store.cursor().lease, None);
}

#[test]
fn a_restarted_node_takes_back_only_what_nobody_else_took() {
    for (taken, holder) in [(false, 1), (true, 2)] {
        let mut store = Store::new(Mode::LoadBalance);
        store.state.end_session(NodeId(1));
        store.attend(2, taken.then_some(Presence::Live));
        store.apply(Command::Resume(lease(1)));
        assert_eq!(store.cursor().lease, Some(lease(holder)));
    }
}

#[test]
fn seeks_and_new_cursors_stay_above_the_retention_floor() {
    let mut store = Store::new(Mode::Broadcast);
    store.floors.topic = Offset(50);
    assert_eq!(store.seek(49, true), Outcome::Refused(Refusal::BelowFloor { partition: PARTITION, floor: Offset(50) }));
    store.seek(0, false);
    store.add_subscriber("b");
    assert_eq!(store.state.lowest_floor(TOPIC, PARTITION), Some(Offset(50)));
}

#[test]
fn the_slowest_subscriber_holds_retention_back_until_it_is_deleted() {
    let mut store = Store::new(Mode::Broadcast);
    let slow = SubscriberKey { subscriber: store.add_subscriber("slow"), ..store.key };
    store.write(store.cursor().epoch, 0..9, Vec::new());
    assert_eq!(store.state.lowest_floor(TOPIC, PARTITION), Some(Offset(0)));
    store.apply(Command::DeleteSubscriber(slow));
    assert_eq!(store.state.lowest_floor(TOPIC, PARTITION), Some(Offset(9)));
    store.state.drop_topic(TOPIC);
    assert_eq!((store.state.lowest_floor(TOPIC, PARTITION), store.state.subscriptions().count()), (None, 0));
}

#[test]
fn a_dead_letter_is_recorded_once_and_never_below_its_logs_floor() {
    let mut store = Store::new(Mode::LoadBalance);
    let epoch = store.cursor().epoch;
    store.floors.dead_letters = Offset(5);
    assert!(matches!(store.bury(epoch, 0..1, 4), Outcome::Refused(Refusal::BelowFloor { .. })));
    assert_eq!(store.cursor().floor(), Offset(0));
    assert_eq!((store.bury(epoch, 0..1, 5), store.bury(epoch, 0..1, 6)), (Outcome::Count(1), Outcome::Count(0)));
    assert_eq!((store.cursor().floor(), store.state.lowest_dead_letter()), (Offset(1), Some(Offset(5))));
    store.apply(Command::Replay(SUBSCRIPTION, Selection::default()));
    assert_eq!(store.state.lowest_dead_letter(), Some(Offset(5)), "a replay still needs its event");
}

#[test]
fn a_cursor_full_of_dead_letters_settles_no_more_until_some_are_purged() {
    let mut store = Store::new(Mode::LoadBalance);
    let (epoch, full) = (store.cursor().epoch, DEAD_LETTERS_PER_CURSOR as u64);
    store.bury(epoch, 0..full, 0);
    assert_eq!(store.bury(epoch, full..full + 1, full), Outcome::Refused(Refusal::TooManyDeadLetters));
    let selection = Selection { offsets: Some(vec![Offset(3), Offset(3), Offset(full)]), ..Selection::default() };
    assert_eq!(store.apply(Command::Purge(SUBSCRIPTION, selection)), Outcome::Count(1));
    assert_eq!(store.bury(epoch, full..full + 1, full), Outcome::Count(1));
}

#[test]
fn only_idle_time_counts_against_a_subscriber_and_none_counts_twice() {
    let mut store = Store::new(Mode::Broadcast);
    store.add_subscriber("idle");
    let mut sweep = |sweep, elapsed_ms| {
        store.apply(Command::Sweep { sweep, elapsed_ms, sparing: true });
        store.state.subscription(SUBSCRIPTION).unwrap().subscriber_names.keys().cloned().collect::<Vec<_>>().join(" ")
    };
    assert_eq!([sweep(0, 1_000), sweep(1, 99), sweep(1, 99), sweep(2, 1)], ["a idle", "a idle", "a idle", "a"]);
}

#[test]
fn a_sweep_of_format_1_still_removes_a_subscriber_with_filters() {
    for (sparing, remains) in [(true, true), (false, false)] {
        let mut store = Store::new(Mode::Multicast);
        let (name, filters) = ("eu".to_owned(), Some(r#"[{"exact":{"type":"eu"}}]"#.to_owned()));
        store.apply(Command::PutSubscriber {
            subscription: SUBSCRIPTION,
            name,
            filters,
            start: Vec::new(),
            not_before_ms: 0,
        });
        (0..2).for_each(|sweep| drop(store.apply(Command::Sweep { sweep, elapsed_ms: 1_000, sparing })));
        assert_eq!(store.state.subscription(SUBSCRIPTION).unwrap().subscriber_names.contains_key("eu"), remains);
    }
}

#[test]
fn an_update_keeps_omitted_fields_and_the_mode() {
    let mut store = Store::new(Mode::Broadcast);
    store.put(ConfigChange { max_attempts: Some(2), ..ConfigChange::default() });
    let refused =
        store.put(ConfigChange { mode: Some(Mode::Multicast), max_attempts: Some(9), ..ConfigChange::default() });
    let config = &store.state.subscription(SUBSCRIPTION).unwrap().config;
    assert_eq!(
        (refused, config.max_attempts, config.subscriber_idle_ms),
        (Outcome::Refused(Refusal::ModeFixed(Mode::Broadcast)), 2, 100)
    );
}

#[test]
fn a_range_map_agrees_with_a_value_for_each_position() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut map, mut plain) = (RangeMap::default(), [None; 40]);
    for _ in 0..5_000 {
        let (range, value) = (random.u64(..40)..random.u64(..=40), random.bool().then(|| random.u8(..2)));
        match value {
            Some(value) => map.set(range.clone(), value),
            None => map.remove(range.clone()),
        }
        range.for_each(|position| plain[position as usize] = value);
        let asked = random.u64(..40)..random.u64(..=40);
        let found = map.within(asked.clone()).flat_map(|(part, &value)| part.map(move |position| (position, value)));
        assert!(found.eq(asked.clone().filter_map(|position| Some((position, plain[position as usize]?)))));
        let missing = map.missing(asked.clone()).into_iter().flatten();
        assert!(missing.eq(asked.filter(|&position| plain[position as usize].is_none())));
        assert_eq!(map.len(), plain.chunk_by(PartialEq::eq).filter(|run| run[0].is_some()).count());
    }
}
