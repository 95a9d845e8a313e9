//! The producer's logic against a scripted leader, with no sockets and a clock that the test moves.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};

use weirline_record::*;
use weirline_wire::*;

use super::{Due, LinkId, Machine, ProducerOptions, Receipt};
use crate::{Error, PublishError};

const WIDE: Window = Window { batches: 1024, bytes: 16 << 20 };

struct Rig {
    machine: Machine,
    now: Instant,
}

struct Sent {
    request: u64,
    partition: PartitionId,
    batch: Batch,
}

fn route(nodes: &[u32]) -> Route {
    let leader = |&node| Some(Target { node: NodeId(node), address: format!("node{node}:7700") });
    Route {
        topic: TopicId(1),
        by_identity: false,
        key_hash: KeyHasher::Xxh3,
        leaders: nodes.iter().map(leader).collect(),
    }
}

fn event(id: u32, key: Option<&str>) -> Event {
    let id = format!("{id:06}");
    let builder = EventBuilder::new(&id, "/test", "test");
    key.into_iter().fold(builder, |it, key| it.attribute("partitionkey", key)).build(&Limits::default()).unwrap()
}

impl Rig {
    /// With a `batch_bytes` of 1, each event is a batch.
    fn new(route: &Route, batch_bytes: usize, linger: Duration) -> Rig {
        let options = ProducerOptions { batch_bytes, linger, ..ProducerOptions::default() };
        let (now, mut random) = (Instant::now(), fastrand::Rng::with_seed(1));
        let random = Box::new(move || random.u64(..));
        Rig { machine: Machine::new("orders", route, options, random, Box::new(|| 0), Waker::noop().clone(), now), now }
    }

    fn single() -> Rig {
        Rig::new(&route(&[1]), 1, Duration::ZERO)
    }

    fn push(&mut self, id: u32) -> Receipt {
        self.push_event(&event(id, None))
    }

    fn push_event(&mut self, event: &Event) -> Receipt {
        self.machine
            .offer(event.view(), || self.now)
            .or_else(|_| self.machine.offer(event.view(), || self.now))
            .unwrap()
    }

    fn link(&self) -> LinkId {
        *self.machine.links.keys().next().unwrap()
    }

    fn send_within(&mut self, window: Window) -> Vec<Sent> {
        let mut outbox = Outbox::default();
        self.machine.fill(self.link(), window, self.now, &mut outbox);
        let (mut bytes, mut sent) = (bytes::Bytes::from(outbox.take().concat()), Vec::new());
        while let Some(&head) = bytes.first_chunk() {
            let header = Header::decode(head).unwrap();
            let body = bytes.split_to(Header::BYTES + header.length).slice(Header::BYTES..);
            let Ok(ClientFrame::Publish { request, partition, batch, .. }) = ClientFrame::decode(header.kind, body)
            else {
                panic!("a producer's link sends only publishes");
            };
            sent.push(Sent { request, partition, batch: Batch::validate(batch, &Limits::default()).unwrap() });
        }
        sent
    }

    /// Lets any backoff pass first.
    fn send(&mut self) -> Vec<Sent> {
        self.now += Duration::from_millis(200);
        self.send_within(WIDE)
    }

    fn answer(&mut self, sent: &Sent, answer: Result<u64, Failure>) {
        let answer = answer.map(|offset| Placement {
            offset: Offset(offset),
            positions: Vec::new(),
            scheduled: Vec::new(),
            grown: None,
        });
        self.machine.answer(self.link(), sent.request, answer, self.now);
    }

    fn lose_connection(&mut self) {
        self.machine.link_failed(self.link(), Error::Unreachable("cut".into()), self.now);
    }
}

fn refusal(code: Code) -> Result<u64, Failure> {
    Err(Failure::new(code, "scripted"))
}

fn batches(sent: &[Sent]) -> Vec<Batch> {
    sent.iter().map(|sent| sent.batch.clone()).collect()
}

#[test]
fn an_idle_partition_sends_at_once_and_a_busy_one_gathers_until_its_answer() {
    let mut rig = Rig::new(&route(&[1]), 1 << 20, Duration::from_secs(3600));
    rig.push(0);
    let first = rig.send();
    let later = [rig.push(1), rig.push(2)];
    assert_eq!((first.len(), rig.send().len()), (1, 0));
    rig.answer(&first[0], Ok(0));
    let second = rig.send();
    rig.answer(&second[0], Ok(1));
    assert_eq!(later.map(|receipt| receipt.try_result().unwrap().unwrap().offset), [Offset(1), Offset(2)]);
}

#[test]
fn a_batch_lingers_no_longer_than_its_linger() {
    let mut rig = Rig::new(&route(&[1]), 1 << 20, Duration::from_secs(3600));
    rig.push(0);
    rig.send();
    rig.push(1);
    rig.now += Duration::from_secs(7200);
    assert_eq!(rig.send().len(), 1);
}

#[test]
fn no_more_is_in_flight_than_the_leader_remembers_or_the_window_allows() {
    let mut rig = Rig::single();
    (0..100).for_each(|id| drop(rig.push(id)));
    let mut sent = rig.send_within(Window { batches: 5, ..WIDE });
    assert_eq!((sent.len(), rig.send_within(Window { bytes: 1, ..WIDE }).len()), (5, 0));
    sent.extend(rig.send());
    assert_eq!(sent.len(), REPEAT_WINDOW_BATCHES);
    rig.answer(&sent[1], Ok(1));
    assert_eq!(rig.send().len(), 0, "the oldest is unanswered, and must stay within the leader's memory");
    rig.answer(&sent[0], Ok(0));
    assert_eq!(rig.send().len(), 2);
}

#[test]
fn a_lost_connection_or_a_new_leader_gets_the_same_batches_again() {
    let mut rig = Rig::single();
    (0..3).for_each(|id| drop(rig.push(id)));
    let first = batches(&rig.send());
    rig.lose_connection();
    assert_eq!(batches(&rig.send()), first);
    rig.machine.follow(&route(&[2]), rig.now);
    assert_eq!(rig.machine.links.values().map(|link| link.target.node).collect::<Vec<_>>(), [NodeId(2)]);
    assert_eq!(batches(&rig.send()), first);
}

#[test]
fn after_a_refusal_one_batch_tries_before_the_rest() {
    let mut rig = Rig::single();
    (0..3).for_each(|id| drop(rig.push(id)));
    let first = rig.send();
    first.iter().for_each(|sent| rig.answer(sent, refusal(Code::NotLeader)));
    assert!(rig.machine.common.route_stale);
    let probe = rig.send();
    assert_eq!(batches(&probe), batches(&first[..1]));
    rig.answer(&probe[0], Ok(0));
    assert_eq!(batches(&rig.send()), batches(&first[1..]));
}

#[test]
fn after_a_rejection_the_rest_go_on_under_a_fresh_id() {
    let mut rig = Rig::single();
    let receipts = [rig.push(0), rig.push(1)];
    let sent = rig.send();
    rig.answer(&sent[0], refusal(Code::InvalidEvent));
    rig.answer(&sent[1], refusal(Code::UnknownProducer));
    assert!(matches!(receipts[0].try_result(), Some(Err(PublishError::Rejected(_)))));
    let again = rig.send();
    assert_ne!(again[0].batch.producer(), sent[1].batch.producer());
    assert_eq!(&again[0].batch, &sent[1].batch.with_sequence(again[0].batch.producer(), 0));
}

#[test]
fn a_producer_that_is_not_known_starts_again_where_the_leader_says() {
    let mut rig = Rig::single();
    rig.push(0);
    let (sent, start) = (rig.send(), first_sequence(77));
    rig.answer(&sent[0], Err(Failure::new(Code::UnknownProducer, suggest_start(start, "it is not known"))));
    rig.now += Duration::from_secs(1);
    assert_eq!(rig.send()[0].batch.sequence(), start);
}

#[test]
fn a_batch_that_may_be_stored_is_never_renumbered_or_called_rejected() {
    for code in [Code::UnknownProducer, Code::OutOfSequence, Code::DiskFull] {
        let mut rig = Rig::single();
        let receipt = rig.push(0);
        rig.send();
        rig.lose_connection();
        let again = rig.send();
        rig.answer(&again[0], refusal(code));
        assert!(matches!(receipt.try_result(), Some(Err(PublishError::Unknown(_)))), "{code:?}");
        assert!(rig.send().is_empty());
    }
}

#[test]
fn a_deadline_tells_sent_from_unsent_and_frees_the_buffer() {
    let mut rig = Rig::single();
    let receipts = [rig.push(0), rig.push(1)];
    rig.send_within(Window { batches: 1, ..WIDE });
    rig.machine.tick(rig.now + Duration::from_secs(3600), 1);
    assert!(matches!(receipts[0].try_result(), Some(Err(PublishError::Unknown(Error::Timeout(_))))));
    assert!(matches!(receipts[1].try_result(), Some(Err(PublishError::Rejected(Error::Timeout(_))))));
    assert_eq!(rig.machine.common.buffered_bytes, 0);
}

#[test]
fn a_silent_leader_is_suspected_and_an_idle_one_is_not() {
    let mut rig = Rig::single();
    let later = rig.now + Duration::from_secs(1);
    assert_eq!([rig.now, later].map(|now| rig.machine.tick(now, 3).lookup), [None, None]);
    rig.push(0);
    rig.send();
    assert_eq!((rig.machine.tick(rig.now, 3).lookup, rig.machine.tick(later, 1).lookup), (None, None));
    assert_eq!(rig.machine.tick(later, 3).lookup, Some(vec![NodeId(1)]));
    assert_eq!(rig.machine.tick(later, 3).lookup, None, "one lookup is under way");
}

#[test]
fn events_go_by_key_then_by_identity_and_else_a_batch_at_a_time() {
    let partitions_of = |by_identity, key| {
        let mut rig = Rig::new(&Route { by_identity, ..route(&[1; 4]) }, 1, Duration::ZERO);
        (0..8).for_each(|_| drop(rig.push_event(&event(7, key))));
        let mut partitions: Vec<_> = rig.send().iter().map(|sent| sent.partition).collect();
        partitions.sort();
        partitions
    };
    assert_eq!(partitions_of(true, Some("k")), [KeyHasher::Xxh3.partition(b"k", 4); 8]);
    assert_eq!(partitions_of(true, None), [partition_for_identity("/test", "000007", 4); 8]);
    assert_eq!(partitions_of(false, None), [0, 0, 1, 1, 2, 2, 3, 3].map(PartitionId));
}

#[test]
fn a_full_batch_leaves_without_a_batch_of_one_behind_it() {
    let event = event(0, None);
    let mut rig = Rig::new(&route(&[1; 2]), 3 * event.bytes().len(), Duration::ZERO);
    let offers = [(); 4].map(|()| rig.machine.offer(event.view(), || rig.now).err());
    assert_eq!(offers, [None, None, None, Some(3 * event.bytes().len())]);
    assert_eq!(Vec::from_iter(rig.send().iter().map(|sent| sent.batch.count())), [3]);
}

#[test]
fn a_broken_link_reconnects_although_keyless_events_avoid_it() {
    let mut rig = Rig::new(&route(&[1, 2]), 1, Duration::ZERO);
    assert_eq!(rig.machine.connect_due(rig.link(), rig.now), Due::Never);
    rig.lose_connection();
    let Due::At(after_backoff) = rig.machine.connect_due(rig.link(), rig.now) else { panic!("it does not back off") };
    assert_eq!(rig.machine.connect_due(rig.link(), after_backoff), Due::Now);
    (0..10).for_each(|id| drop(rig.push(id)));
    assert!(rig.send().len() <= 1, "at most the batch that was already chosen goes to the broken link");
}

/// A leader that keeps the protocol's rules for sequences.
#[derive(Default)]
struct Leader {
    log: Vec<u32>,
    offsets: BTreeMap<ProducerId, Vec<u64>>,
}

impl Leader {
    fn append(&mut self, batch: &Batch) -> Result<u64, Failure> {
        let (offsets, sequence) = (self.offsets.entry(batch.producer()).or_default(), batch.sequence() as usize);
        if sequence == offsets.len() {
            offsets.push(self.log.len() as u64);
            self.log.extend(batch.iter().map(|event| event.id().parse::<u32>().unwrap()));
        }
        let remembered = offsets.get(sequence).filter(|_| offsets.len() - sequence <= REPEAT_WINDOW_BATCHES);
        remembered.map_or(refusal(Code::OutOfSequence), |offset| Ok(*offset))
    }
}

#[test]
fn whatever_goes_wrong_receipts_tell_the_truth_and_the_log_keeps_its_order() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut rig, mut leader) = (Rig::new(&route(&[1]), 100, Duration::ZERO), Leader::default());
        let mut receipts = Vec::new();
        for round in 0.. {
            assert!(round < 200, "seed {seed} makes no progress");
            let is_faulty = round < 25;
            if is_faulty {
                (0..random.u32(..30)).for_each(|_| receipts.push(rig.push(receipts.len() as u32)));
            } else if rig.machine.common.buffered_bytes == 0 {
                break;
            }
            let mut answers = Vec::new();
            for sent in rig.send() {
                let answer = match random.u32(..40) {
                    0 if is_faulty => refusal(Code::NotLeader),
                    1 if is_faulty => refusal(Code::DiskFull),
                    2 if is_faulty => Err(Failure::new(Code::Unavailable, "lost").unknown()),
                    3 if is_faulty => {
                        leader.append(&sent.batch).and(Err(Failure::new(Code::Unavailable, "").unknown()))
                    }
                    _ => leader.append(&sent.batch),
                };
                answers.push((sent, answer));
            }
            random.shuffle(&mut answers);
            for (sent, answer) in answers {
                match random.u32(..60) {
                    0 if is_faulty => rig.lose_connection(),
                    1 if is_faulty => drop(rig.machine.tick(rig.now + Duration::from_secs(3600), 1)),
                    _ => {}
                }
                rig.answer(&sent, answer);
            }
        }
        check_receipts(seed, &receipts, &leader.log);
    }
}

fn check_receipts(seed: u64, receipts: &[Receipt], log: &[u32]) {
    assert!(log.is_sorted_by(|earlier, later| earlier < later), "seed {seed}: a duplicate or a reordering");
    for (receipt, id) in receipts.iter().zip(0..) {
        match receipt.try_result().expect("every event has a result") {
            Ok(position) => assert_eq!(log[position.offset.0 as usize], id, "seed {seed}"),
            Err(PublishError::Rejected(_)) => assert!(log.binary_search(&id).is_err(), "seed {seed}: event {id}"),
            Err(PublishError::Unknown(_)) => {}
        }
    }
}

/// A key that has this partition of two.
fn key_in(partition: u32) -> String {
    (0..).map(|key: u32| key.to_string()).find(|key| partition_for_key(key, 2).0 == partition).unwrap()
}

/// Each batch's partition and ids.
fn contents(sent: &[Sent]) -> Vec<(u32, Vec<u32>)> {
    let ids = |block: Block| Vec::from_iter(block.open().unwrap().iter().map(|it| it.id().parse::<u32>().unwrap()));
    sent.iter().map(|sent| (sent.partition.0, sent.batch.blocks().flat_map(ids).collect())).collect()
}

#[test]
fn misrouted_events_go_to_their_new_partitions_in_order_and_keep_their_receipts() {
    let mut rig = Rig::new(&route(&[1]), 1 << 20, Duration::ZERO);
    let push = |rig: &mut Rig, id: u32| rig.push_event(&event(id, Some(&key_in(id % 2))));
    let mut receipts = Vec::from_iter((0..3).map(|id| push(&mut rig, id)));
    let first = rig.send();
    receipts.push(push(&mut rig, 3));
    rig.answer(&first[0], refusal(Code::Misrouted));
    assert!(rig.machine.common.route_stale);
    let flushed = rig.machine.flush(rig.now);
    rig.machine.route_found(Ok(route(&[1, 1])), rig.now);
    receipts.push(push(&mut rig, 5));
    let mut again = rig.send();
    again.sort_by_key(|sent| sent.partition);
    assert_eq!(contents(&again), [(0, vec![0, 2]), (1, vec![1, 3, 5])]);
    rig.answer(&again[0], Ok(10));
    assert!(flushed.iter().any(|receipt| receipt.try_result().is_none()));
    rig.answer(&again[1], Ok(0));
    let positions = receipts.iter().map(|receipt| receipt.try_result().unwrap().unwrap());
    let places = Vec::from_iter(positions.map(|position| (position.partition.0, position.offset.0)));
    assert_eq!(places, [(0, 10), (1, 0), (0, 11), (1, 1), (1, 2)]);
    assert!(flushed.iter().all(|receipt| receipt.try_result().is_some()));
    assert_eq!((rig.machine.take_failure().is_none(), rig.machine.common.buffered_bytes), (true, 0));
}

#[test]
fn a_batch_in_doubt_goes_to_its_old_partition_before_any_event_goes_to_a_new_one() {
    let (mut rig, key) = (Rig::single(), key_in(1));
    let doubted = rig.push_event(&event(0, Some(&key)));
    let first = batches(&rig.send());
    rig.lose_connection();
    rig.machine.route_found(Ok(route(&[1, 1])), rig.now);
    rig.push_event(&event(1, Some(&key)));
    let again = rig.send();
    assert_eq!((batches(&again), again[0].partition), (first, PartitionId(0)));
    rig.answer(&again[0], Ok(7));
    assert_eq!(doubted.try_result().unwrap().unwrap().offset, Offset(7));
    assert_eq!(contents(&rig.send()), [(1, vec![1])]);
}

#[test]
fn a_keyless_event_is_shared_out_though_every_partition_has_a_full_batch() {
    let mut rig = Rig::single();
    for (id, key) in (0..).zip([Some(key_in(0)), Some(key_in(1)), None]) {
        rig.push_event(&event(id, key.as_deref()));
    }
    rig.machine.route_found(Ok(route(&[1, 1])), rig.now);
    let mut ids = Vec::from_iter(contents(&rig.send()).into_iter().flat_map(|(_, ids)| ids));
    ids.sort_unstable();
    assert_eq!(ids, [0, 1, 2]);
}
