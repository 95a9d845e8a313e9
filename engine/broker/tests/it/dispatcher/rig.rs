//! A dispatcher, the real delivery stores, and logs in memory. The test decides when each answer arrives.

use std::time::Duration;

use weirline_broker::delivery::dispatcher::{
    Burial, ConsumerId, Dispatcher, Now, Order, Pace, Page, Piece, Policy, Puller,
};
use weirline_broker::delivery::{Deliveries, DeliveryRange, SettleStatus, Settlement};
use weirline_control::delivery::{
    Cluster, Command, ConfigChange, Cursor, CursorId, CursorWrite, Lane, Lease, Outcome, Presence, SHARED, State,
    SubscriberKey,
};
use weirline_filter::{Filter, FilterLimits};
use weirline_record::{
    BatchBuilder, Event, EventBuilder, Events, Limits, NodeId, Offset, PartitionId, ProducerId, SubscriptionId, TopicId,
};

pub const KEY: SubscriberKey = SubscriberKey { subscription: SubscriptionId(1), subscriber: SHARED };
pub const FIRST: ConsumerId = ConsumerId(1);
pub const NACK: Settlement = Settlement::Nack { delay_ms: None, reason: None };
const TOPIC: TopicId = TopicId(7);
const NODE: NodeId = NodeId(1);

pub fn event(id: &str, event_type: &str, attributes: &[(&str, &str)]) -> Event {
    let builder = EventBuilder::new(id, "/test", event_type);
    let builder = attributes.iter().fold(builder, |builder, &(name, value)| builder.attribute(name, value));
    builder.build(&Limits::default()).unwrap()
}

pub fn plain(count: usize) -> Vec<Event> {
    vec![event("id", "plain", &[]); count]
}

pub fn keyed(keys: &[&str]) -> Vec<Event> {
    keys.iter().map(|key| event("id", "keyed", &[("partitionkey", key)])).collect()
}

pub fn run_of(events: &[Event]) -> Events {
    let mut batch = BatchBuilder::new();
    events.iter().for_each(|event| batch.push(event.view()));
    batch.finish(ProducerId(0), 0).events()
}

pub fn singles(deliveries: &Deliveries) -> Vec<DeliveryRange> {
    deliveries.runs.iter().flat_map(|run| run.iter().map(|(range, _)| range)).collect()
}

pub fn offsets(ranges: &[DeliveryRange]) -> Vec<u64> {
    ranges.iter().map(|range| range.offset.0).collect()
}

pub struct Surroundings {
    pub floors: Vec<Offset>,
    session: u64,
}

impl Cluster for Surroundings {
    fn partitions(&self, _: TopicId) -> Option<u32> {
        Some(self.floors.len() as u32)
    }

    fn floor(&self, topic: TopicId, partition: PartitionId) -> Offset {
        if topic == TOPIC { self.floors[partition.0 as usize] } else { Offset(0) }
    }

    fn session(&self, _: NodeId) -> Option<u64> {
        Some(self.session)
    }
}

pub struct Rig {
    pub state: State,
    pub surroundings: Surroundings,
    pub dispatcher: Dispatcher,
    pub now: Now,
    pub letters: Vec<Event>,
    pub bytes_read: usize,
    /// Who pulls.
    pub puller: Puller,
    logs: Vec<Vec<Piece>>,
    topic_partitions: u32,
    consumers: u64,
}

impl Rig {
    pub fn new(partitions: usize, change: ConfigChange) -> Rig {
        Rig::holding(partitions, partitions as u32, change)
    }

    /// The first `partitions` of a larger topic, which have a smaller share of each limit.
    pub fn holding(partitions: usize, topic_partitions: u32, change: ConfigChange) -> Rig {
        let (mut state, surroundings) =
            (State::default(), Surroundings { floors: vec![Offset(0); partitions], session: 0 });
        state.apply(
            Command::PutSubscription { topic: TOPIC, name: "s".into(), change, start: Vec::new(), not_before_ms: 0 },
            &surroundings,
        );
        let dispatcher = new_dispatcher(&state, topic_partitions, 0);
        let now = Now { monotonic: Duration::from_secs(1), wall_ms: 1_900_000_000_000 };
        let logs = vec![Vec::new(); partitions];
        let mut rig = Rig {
            state,
            surroundings,
            dispatcher,
            now,
            letters: Vec::new(),
            bytes_read: 0,
            puller: Puller(0),
            logs,
            topic_partitions,
            consumers: 100,
        };
        rig.restart();
        rig
    }

    /// Loses all that the metadata does not have, and takes the leases again.
    pub fn restart(&mut self) {
        self.state.end_session(NODE);
        self.surroundings.session += 1;
        self.dispatcher = new_dispatcher(&self.state, self.topic_partitions, self.surroundings.session);
        let lease = Lease { node: NODE, session: self.surroundings.session };
        self.apply(Command::Attend { key: KEY, lease, presence: Some(Presence::Live) });
    }

    pub fn apply(&mut self, command: Command) -> Outcome {
        let outcome = self.state.apply(command, &self.surroundings);
        for (cursor, partition) in self.state.subscriber(KEY).unwrap().cursors.iter().zip(0..) {
            self.dispatcher.hold(PartitionId(partition), cursor, self.now);
        }
        self.dispatcher.set_record(self.state.subscriber(KEY).unwrap());
        outcome
    }

    pub fn cursor(&self, partition: u32) -> &Cursor {
        self.state.cursor(CursorId { key: KEY, partition: PartitionId(partition) }).unwrap()
    }

    pub fn end(&self, partition: u32) -> u64 {
        self.logs[partition as usize].last().map_or(0, Piece::end)
    }

    pub fn publish(&mut self, partition: u32, events: &[Event]) {
        self.publish_run(partition, run_of(events));
    }

    pub fn publish_run(&mut self, partition: u32, events: Events) {
        let position = self.end(partition);
        self.logs[partition as usize].push(Piece { position, offset: Offset(position), events, stored_ms: None });
        self.dispatcher.grown(PartitionId(partition), Offset(self.end(partition)));
    }

    pub fn advance(&mut self, ms: u64) {
        self.now = Now { monotonic: self.now.monotonic + Duration::from_millis(ms), wall_ms: self.now.wall_ms + ms };
        self.dispatcher.tick(self.now);
    }

    pub fn page(&mut self, cursor: CursorId, lane: Lane, from: u64, max_bytes: usize) -> Page {
        let partition = cursor.partition.0;
        if lane == Lane::Replay {
            let cursor = self.cursor(partition);
            let pieces = cursor.replays.range(from..).map(|(&position, replay)| Piece {
                position,
                offset: replay.offset,
                events: self.letters[replay.stored_at.0 as usize].clone().into(),
                stored_ms: None,
            });
            return Page {
                pieces: pieces.collect(),
                start: 0,
                end: cursor.next_generation,
                searched: cursor.next_generation,
            };
        }
        let (log, start) = (&self.logs[partition as usize], self.surroundings.floors[partition as usize].0);
        let mut page = Page { start, end: self.end(partition), ..Page::default() };
        let mut bytes = 0;
        for piece in &log[log.partition_point(|piece| piece.end() <= from.max(start))..] {
            if bytes >= max_bytes {
                break;
            }
            bytes += piece.events.bytes().len();
            page.pieces.push(piece.clone());
        }
        self.bytes_read += bytes;
        page
    }

    /// Answers every read at once, until the order is full or nothing more can go out.
    pub fn pull_as(&mut self, consumer: ConsumerId, max_events: u32, max_bytes: usize) -> Deliveries {
        let mut order = Order::new(consumer, max_events, max_bytes);
        order.puller = self.puller;
        loop {
            self.dispatcher.fill(&mut order, self.now);
            let Some(read) = self.dispatcher.poll_read() else { return order.deliveries };
            let page = self.page(read.cursor, read.lane, read.from, read.max_bytes);
            self.dispatcher.take_page(&read, page);
        }
    }

    pub fn pull(&mut self, max_events: u32) -> Vec<DeliveryRange> {
        self.consumers += 1;
        singles(&self.pull_as(ConsumerId(self.consumers), max_events, usize::MAX))
    }

    pub fn attach(&mut self, pace: Pace) -> ConsumerId {
        self.consumers += 1;
        self.dispatcher.attach(ConsumerId(self.consumers), pace);
        ConsumerId(self.consumers)
    }

    /// All that a stream's window lets it have.
    pub fn take(&mut self, stream: ConsumerId) -> Vec<DeliveryRange> {
        singles(&self.pull_as(stream, u32::MAX, usize::MAX))
    }

    pub fn lose(&mut self, stream: ConsumerId) {
        self.dispatcher.disconnect(stream, false, self.now);
        self.bury();
    }

    pub fn dead_letters(&self) -> Vec<u64> {
        self.state.cursors().flat_map(|cursor| cursor.dead_letters.keys().map(|offset| offset.0)).collect()
    }

    pub fn is_drained(&self) -> bool {
        (0..self.logs.len() as u32).all(|partition| self.cursor(partition).floor().0 == self.end(partition))
    }

    pub fn commit(&mut self, writes: Vec<CursorWrite>) -> Vec<bool> {
        let Outcome::Written(taken) = self.apply(Command::Write(writes)) else { panic!("a write is always answered") };
        taken
    }

    pub fn flush(&mut self) {
        let writes = self.dispatcher.take_writes(self.now);
        for (write, taken) in writes.iter().zip(self.commit(writes.clone())) {
            self.dispatcher.written(write, taken);
        }
    }

    /// Settles, and makes that durable.
    pub fn settle(&mut self, ranges: &[DeliveryRange], settlement: Settlement) -> Vec<SettleStatus> {
        let statuses = ranges.iter().map(|range| self.dispatcher.settle(range, &settlement, self.now)).collect();
        self.flush();
        statuses
    }

    /// Takes a burial as far as the append, and gives the command that would end it.
    pub fn append_letters(&mut self, burial: &mut Burial) -> Option<Command> {
        let page = self.page(burial.cursor, burial.lane, burial.from, 1 << 16);
        let (stored_at, batch) = (Offset(self.letters.len() as u64), self.dispatcher.burial_batch(burial, page)?);
        self.letters.extend(batch.events());
        Some(burial.command(stored_at, self.now.wall_ms))
    }

    pub fn bury(&mut self) {
        while let Some(mut burial) = self.dispatcher.poll_burial() {
            if burial.follows_failure {
                self.dispatcher.adopt_recorded_letters(&burial, self.state.cursor(burial.cursor).unwrap());
            }
            let outcome = self.append_letters(&mut burial).map(|command| self.apply(command));
            self.dispatcher.end_burial(&burial, matches!(outcome, None | Some(Outcome::Count(_))), self.now);
        }
        self.flush();
    }
}

fn new_dispatcher(state: &State, partitions: u32, seed: u64) -> Dispatcher {
    let config = &state.subscription(KEY.subscription).unwrap().config;
    let policy = Policy::new(config, [Filter::compile(&config.filters, &FilterLimits::default()).unwrap()]);
    Dispatcher::new(KEY, partitions, policy, seed)
}
