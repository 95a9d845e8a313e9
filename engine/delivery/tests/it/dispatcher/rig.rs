//! A dispatcher, the real control and cursor states, and logs in memory. The test decides when each answer arrives.

use std::time::Duration;

use weirline_control::delivery::{Cluster, Command, ConfigChange, Demand, Lease, Presence, SHARED, State};
use weirline_cursors::{
    self as cursors, Cursor, CursorId, CursorWrite, Lane, LetterStep, Outcome, Record, SubscriberKey, Tally,
};
use weirline_delivery::dispatcher::{
    ConsumerId, Dispatcher, Letter, Lettering, Now, Order, Pace, Page, Piece, Policy, Puller,
};
use weirline_delivery::{Deliveries, DeliveryRange, SettleStatus, Settlement};
use weirline_filter::{Filter, FilterLimits};
use weirline_record::{
    Address, Batch, BatchBuilder, Block, Compression, Compressor, CoreId, Event, EventBuilder, Events, Limits, NodeId,
    Offset, PartitionId, ProducerId, SubscriptionId, TopicId,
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

/// As a batch of version 1 holds them.
pub fn run_of(events: &[Event]) -> Events {
    Events::trusted(events.iter().flat_map(|event| event.bytes().iter().copied()).collect(), events.len() as u32)
}

pub fn batch_of(events: &[Event]) -> Batch {
    let mut batch = BatchBuilder::new().compressed(&Compressor::new(Compression::Lz4));
    events.iter().for_each(|event| batch.push(event.view()));
    batch.finish(ProducerId(0), 0)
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
    pub cursors: cursors::State,
    steps: u64,
    pub surroundings: Surroundings,
    pub dispatcher: Dispatcher,
    pub now: Now,
    pub letters: Vec<Letter>,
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
            cursors: cursors::State::default(),
            steps: 0,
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
        let lease = Lease { holder: Address { node: NODE, core: CoreId(0) }, session: self.surroundings.session };
        let claims = (0..self.logs.len() as u32).map(PartitionId).collect();
        self.apply(Command::Attend { key: KEY, lease, presence: Some(Presence::Live(Demand::default())), claims });
    }

    /// Changes the control state, and has the cursors take that up.
    pub fn apply(&mut self, command: Command) {
        self.state.apply(command, &self.surroundings);
        let assignments = self.state.subscriber(KEY).unwrap().assignments.iter().zip(0..);
        let tenures =
            assignments.map(|(it, partition)| (CursorId { key: KEY, partition: PartitionId(partition) }, it.tenure));
        self.record(cursors::Command::Advance(tenures.collect()));
    }

    pub fn record(&mut self, command: cursors::Command) -> Outcome {
        let outcome = self.cursors.apply(command);
        self.cursors.cursors().for_each(|(id, cursor)| self.dispatcher.hold(id.partition, cursor, self.now));
        let records: Vec<Record> = self.cursors.cursors().map(|(_, cursor)| cursor.record).collect();
        self.dispatcher.set_record(Record::sum(records.into_iter()));
        outcome
    }

    pub fn replay(&mut self) -> Outcome {
        self.steps += 1;
        let step = LetterStep {
            subscription: KEY.subscription,
            number: self.steps,
            selection: Default::default(),
            records: None,
            replay: true,
        };
        self.record(cursors::Command::TakeLetters(step))
    }

    pub fn tally(&self) -> &Tally {
        &self.cursors.subscriptions[&KEY.subscription].tally
    }

    pub fn cursor(&self, partition: u32) -> &Cursor {
        self.cursors.cursor(CursorId { key: KEY, partition: PartitionId(partition) }).unwrap()
    }

    /// A partition's dead letters, as their records have them.
    pub fn letters_of(&self, partition: u32) -> Vec<(u64, &Letter)> {
        let places = self.cursor(partition).letters.runs(0..u64::MAX).flat_map(|(run, first)| run.zip(first.0..));
        places
            .map(|(offset, place)| (offset, &self.letters[place as usize]))
            .inspect(|(offset, it)| assert_eq!(it.offset.0, *offset))
            .collect()
    }

    pub fn end(&self, partition: u32) -> u64 {
        self.logs[partition as usize].last().map_or(0, Piece::end)
    }

    pub fn publish(&mut self, partition: u32, events: &[Event]) {
        batch_of(events).blocks().for_each(|block| self.publish_run(partition, block));
    }

    pub fn publish_run(&mut self, partition: u32, events: impl Into<Block>) {
        let (position, events) = (self.end(partition), events.into());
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
            let letters = &self.cursor(partition).letters;
            let places = letters.replays(from..u64::MAX).flat_map(|(run, first)| run.zip(first.stored_at.0..));
            let pieces = places.map(|(position, place)| {
                let letter = &self.letters[place as usize];
                Piece {
                    position,
                    offset: letter.offset,
                    events: Events::from(letter.event.clone()).into(),
                    stored_ms: None,
                }
            });
            let end = letters.next_generation();
            return Page { pieces: pieces.collect(), end, searched: end, ..Page::default() };
        }
        let (log, start) = (&self.logs[partition as usize], self.surroundings.floors[partition as usize].0);
        let mut page = Page { start, end: self.end(partition), ..Page::default() };
        let mut bytes = 0;
        for piece in &log[log.partition_point(|piece| piece.end() <= from.max(start))..] {
            if bytes >= max_bytes {
                break;
            }
            bytes += piece.events.held_bytes();
            page.pieces.push(piece.clone());
        }
        self.bytes_read += bytes;
        page
    }

    /// Answers every read at once, until the order is full or nothing more can go out.
    pub fn pull_as(&mut self, consumer: ConsumerId, max_events: u32, max_bytes: usize) -> Deliveries {
        self.fill(Order::new(consumer, max_events, max_bytes)).open().unwrap()
    }

    pub fn fill(&mut self, mut order: Order) -> Deliveries<Block> {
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
        self.dead_letter();
    }

    pub fn dead_letters(&self) -> Vec<u64> {
        (0..self.logs.len() as u32).flat_map(|partition| self.letters_of(partition)).map(|(offset, _)| offset).collect()
    }

    pub fn is_drained(&self) -> bool {
        (0..self.logs.len() as u32).all(|partition| self.cursor(partition).floor().0 == self.end(partition))
    }

    pub fn commit(&mut self, writes: Vec<CursorWrite>) -> Vec<bool> {
        let Outcome::Written(records) = self.record(cursors::Command::Write(writes)) else {
            panic!("a write is always answered")
        };
        records.iter().map(Option::is_some).collect()
    }

    pub fn flush(&mut self) {
        let writes = self.dispatcher.take_writes(|_| true, self.now);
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

    /// Takes a lettering as far as the append, and gives the command that would end it.
    pub fn append_letters(&mut self, lettering: &mut Lettering) -> Option<cursors::Command> {
        let page = self.page(lettering.cursor, lettering.lane, lettering.from, 1 << 16);
        let (stored_at, letters) =
            (Offset(self.letters.len() as u64), self.dispatcher.letters_in(lettering, page, u64::MAX));
        let command = (!letters.is_empty()).then(|| cursors::Command::DeadLetter(lettering.stored_at(stored_at)));
        self.letters.extend(letters);
        command
    }

    pub fn dead_letter(&mut self) {
        while let Some(mut lettering) = self.dispatcher.poll_dead_lettering() {
            if lettering.follows_failure {
                self.dispatcher.adopt_recorded_letters(&lettering, self.cursors.cursor(lettering.cursor).unwrap());
            }
            let outcome = self.append_letters(&mut lettering).map(|command| self.record(command));
            self.dispatcher.end_dead_lettering(&lettering, matches!(outcome, None | Some(Outcome::Count(_))), self.now);
        }
        self.flush();
    }
}

fn new_dispatcher(state: &State, partitions: u32, seed: u64) -> Dispatcher {
    let config = &state.subscription(KEY.subscription).unwrap().config;
    let policy = Policy::new(config, [Filter::compile(&config.filters, &FilterLimits::default()).unwrap()]);
    Dispatcher::new(KEY, partitions, policy, seed)
}
