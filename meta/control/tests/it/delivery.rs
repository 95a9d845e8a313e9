//! Subscriptions and their leases, one command at a time.

use weirline_control::delivery::*;
use weirline_record::{Address, CoreId, Epoch, NodeId, Offset, PartitionId, SubscriberId, SubscriptionId, TopicId};

const TOPIC: TopicId = TopicId(7);
const SUBSCRIPTION: SubscriptionId = SubscriptionId(1);
const PARTITION: PartitionId = PartitionId(0);

/// One topic of one partition. Each node's session is its own number.
#[derive(Default)]
struct Floors {
    topic: Offset,
}

impl Cluster for Floors {
    fn partitions(&self, topic: TopicId) -> Option<u32> {
        (topic == TOPIC).then_some(1)
    }

    fn floor(&self, _: TopicId, _: PartitionId) -> Offset {
        self.topic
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

const LIVE: Option<Presence> = Some(Presence::Live(Demand { whole_node: false, has_suspects: false }));

fn core(node: u32, core: u16) -> Address {
    Address { node: NodeId(node), core: CoreId(core) }
}

fn lease(node: u32) -> Lease {
    Lease { holder: core(node, 0), session: node.into() }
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
        store.attend(1, LIVE);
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
        self.apply(Command::Attend { key: self.key, lease: lease(node), presence, claims: vec![PARTITION] })
    }

    fn id(&self) -> CursorId {
        CursorId { key: self.key, partition: PARTITION }
    }

    fn cursor(&self) -> &Assignment {
        self.state.assignment(self.id()).unwrap()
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
}

#[test]
fn every_way_of_losing_a_lease_starts_a_new_epoch() {
    let ways: [fn(&mut Store); 5] = [
        |store| store.state.end_session(NodeId(1)),
        |store| _ = store.seek(0, true),
        |store| _ = (store.attend(1, None), store.attend(2, LIVE)),
        |store| _ = store.put(ConfigChange { ordered: Some(true), ..ConfigChange::default() }),
        |store| {
            _ = store.apply(Command::Transfer {
                key: store.key,
                cursors: vec![(PARTITION, store.cursor().tenure.epoch, core(2, 0))],
            })
        },
    ];
    for lose in ways {
        let mut store = Store::new(Mode::LoadBalance);
        let epoch = store.cursor().tenure.epoch;
        lose(&mut store);
        assert!(store.cursor().tenure.epoch > epoch);
    }
}

#[test]
fn a_cursor_in_use_changes_hands_only_by_its_holders_word() {
    let mut store = Store::new(Mode::LoadBalance);
    let epoch = store.cursor().tenure.epoch;
    store.attend(1, Some(Presence::Finishing));
    store.attend(2, LIVE);
    store.apply(Command::Transfer { key: store.key, cursors: vec![(PARTITION, Epoch(epoch.0 - 1), core(2, 0))] });
    assert_eq!((store.cursor().lease, store.cursor().tenure.epoch), (Some(lease(1)), epoch));
    store.apply(Command::Transfer { key: store.key, cursors: vec![(PARTITION, epoch, core(2, 0))] });
    assert_eq!(store.cursor().lease, Some(lease(2)));
}

#[test]
fn a_subscriber_is_live_on_one_node_at_a_time() {
    let mut store = Store::new(Mode::Broadcast);
    assert_eq!(store.attend(2, LIVE), Outcome::Refused(Refusal::LiveElsewhere(NodeId(1))));
    store.attend(1, None);
    assert_eq!(store.attend(2, LIVE), Outcome::Done);
    assert_eq!(store.cursor().lease, Some(lease(2)));
}

#[test]
fn a_session_that_has_ended_takes_no_lease() {
    let mut store = Store::new(Mode::LoadBalance);
    store.state.end_session(NodeId(1));
    let old = Lease { session: 0, ..lease(1) };
    for command in [
        Command::Resume { node: NodeId(1), session: 0, cores: 1 },
        Command::Attend { key: store.key, lease: old, presence: LIVE, claims: vec![PARTITION] },
    ] {
        assert_eq!(store.apply(command), Outcome::Refused(Refusal::SessionOver));
    }
    assert_eq!(store.cursor().lease, None);
}

#[test]
fn a_restarted_node_takes_back_only_what_nobody_else_took() {
    for (taken, holder) in [(false, 1), (true, 2)] {
        let mut store = Store::new(Mode::LoadBalance);
        store.state.end_session(NodeId(1));
        store.attend(2, LIVE.filter(|_| taken));
        store.apply(Command::Resume { node: NodeId(1), session: 1, cores: 1 });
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
    assert_eq!(store.state.needed_since(TOPIC, PARTITION, 0), Some(Offset(50)));
}

#[test]
fn retention_that_was_decided_earlier_spares_a_cursor_that_was_made_moved_or_woken_since() {
    let changes: [fn(&mut Store); 3] = [
        |store| assert_ne!(store.add_subscriber("b"), SHARED),
        |store| _ = store.seek(0, true),
        |store| _ = store.attend(1, LIVE),
    ];
    for change in changes {
        let mut store = Store::new(Mode::Broadcast);
        store.attend(1, None);
        (0..2).for_each(|sweep| _ = store.apply(Command::Sweep { sweep, elapsed_ms: 1_000 }));
        let seen = store.state.revision();
        assert_eq!(store.state.needed_since(TOPIC, PARTITION, seen), None);
        change(&mut store);
        store.attend(1, LIVE);
        assert_eq!(store.state.needed_since(TOPIC, PARTITION, seen), Some(Offset(0)));
        assert_eq!(store.state.needed_since(TOPIC, PARTITION, store.state.revision()), None);
    }
}

#[test]
fn only_idle_time_counts_against_a_subscriber_and_none_counts_twice() {
    let mut store = Store::new(Mode::Broadcast);
    let idle = SubscriberKey { subscriber: store.add_subscriber("idle"), ..store.key };
    let mut sweep = |sweep, elapsed_ms| {
        store.apply(Command::Sweep { sweep, elapsed_ms });
        store.apply(Command::RemoveIdle { subscribers: vec![store.key, idle], seen: store.state.revision() });
        store.state.subscription(SUBSCRIPTION).unwrap().subscriber_names.keys().cloned().collect::<Vec<_>>().join(" ")
    };
    assert_eq!([sweep(0, 1_000), sweep(1, 99), sweep(1, 99), sweep(2, 1)], ["a idle", "a idle", "a idle", "a"]);
}

#[test]
fn a_subscriber_that_was_used_since_it_was_found_without_letters_is_not_removed() {
    let mut store = Store::new(Mode::Broadcast);
    let fall_dormant = |store: &mut Store| {
        store.attend(1, None);
        (0..2).for_each(|_| _ = store.apply(Command::Sweep { sweep: store.state.sweeps(), elapsed_ms: 1_000 }));
        store.state.revision()
    };
    let early = fall_dormant(&mut store);
    store.attend(1, LIVE);
    for (seen, stays) in [(early, true), (fall_dormant(&mut store), false)] {
        store.apply(Command::RemoveIdle { subscribers: vec![store.key], seen });
        assert_eq!(store.state.subscriber(store.key).is_some(), stays);
    }
}

#[test]
fn replays_and_purges_finish_in_order_and_once() {
    let mut store = Store::new(Mode::LoadBalance);
    let begin = || Command::BeginStep {
        subscription: SUBSCRIPTION,
        selection: Selection::default(),
        records: None,
        replay: true,
        record: None,
    };
    (1..=STEPS_PER_SUBSCRIPTION as u64).for_each(|number| assert_eq!(store.apply(begin()), Outcome::Step(number)));
    assert_eq!(store.apply(begin()), Outcome::Refused(Refusal::TooManySteps));
    let mut finish =
        |number| store.apply(Command::FinishStep { subscription: SUBSCRIPTION, number, count: number * 10 });
    let refused = Outcome::Refused(Refusal::NoSuchStep);
    assert_eq!([2, 1, 1, 2].map(&mut finish), [refused.clone(), Outcome::Count(10), refused, Outcome::Count(20)]);
    let steps = &store.state.subscription(SUBSCRIPTION).unwrap().steps;
    assert_eq!([1, 2, 3].map(|number| steps.count_of(number)), [Some(10), Some(20), None]);
}

#[test]
fn a_consumer_of_the_whole_node_gathers_its_cursors_ahead_of_suspects_and_of_the_holder() {
    let mut store = Store::new(Mode::LoadBalance);
    let mut gatherer_after = |at, whole_node, has_suspects| {
        let (lease, presence) =
            (Lease { holder: core(1, at), session: 1 }, Presence::Live(Demand { whole_node, has_suspects }));
        store.apply(Command::Attend { key: store.key, lease, presence: Some(presence), claims: Vec::new() });
        store.state.subscriber(store.key).unwrap().gatherer_on(NodeId(1)).map(|it| it.core.0)
    };
    let found = [(3, false, false), (2, false, true), (0, false, true), (3, true, false)]
        .map(|it| gatherer_after(it.0, it.1, it.2));
    assert_eq!(found, [None, Some(2), Some(0), Some(3)]);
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
