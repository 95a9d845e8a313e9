//! All subscriptions, and the commands that make, move and remove their cursors.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_record::{Epoch, NodeId, Offset, PartitionId, SubscriberId, SubscriptionId, TopicId};

use super::{
    Command, Config, ConfigChange, Cursor, CursorId, CursorWrite, FilterErrors, Mode, NO_FILTERS, Outcome, Progress,
    Refusal, SHARED, SINK_SUBSCRIBER, Sink, SinkHealth, Subscriber, SubscriberKey, Subscription,
};

pub const SUBSCRIPTIONS_PER_TOPIC: usize = 10_000;
pub const SUBSCRIBERS_PER_SUBSCRIPTION: usize = 100_000;

/// What the delivery stores need to know about the rest of the metadata.
pub trait Cluster {
    /// `None` if there is no such topic.
    fn partitions(&self, topic: TopicId) -> Option<u32>;
    /// The retention floor: events below it may be gone.
    fn floor(&self, topic: TopicId, partition: PartitionId) -> Offset;
    fn session(&self, node: NodeId) -> Option<u64>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub(super) subscriptions: BTreeMap<SubscriptionId, Subscription>,
    names: BTreeMap<TopicId, BTreeMap<String, SubscriptionId>>,
    last_id: u64,
    sweeps: u64,
    pub(super) revision: u64,
}

impl State {
    pub fn apply(&mut self, command: Command, cluster: &impl Cluster) -> Outcome {
        if !matches!(command, Command::Write(_) | Command::Bury { .. } | Command::ReportSink { .. }) {
            self.revision += 1;
        }
        let outcome = match command {
            Command::PutSubscription { topic, name, change, start, not_before_ms } => {
                self.put_subscription(topic, name, change, (&start, not_before_ms), cluster)
            }
            Command::DeleteSubscription(id) => self.delete_subscription(id),
            Command::PutSubscriber { subscription, name, filters, start, not_before_ms } => {
                self.put_subscriber(subscription, name, filters, (&start, not_before_ms), cluster)
            }
            Command::DeleteSubscriber(key) => self.delete_subscriber(key),
            Command::Seek { subscription, subscriber, offsets, exact, not_before_ms } => {
                self.seek(subscription, subscriber, (offsets, not_before_ms), exact, cluster)
            }
            Command::Attend { key, lease, presence } => self.attend(key, lease, presence, cluster),
            Command::Transfer { key, cursors } => self.transfer(key, &cursors, cluster),
            Command::Resume(lease) => self.resume(lease, cluster),
            Command::Write(writes) => Ok(Outcome::Written(writes.iter().map(|write| self.write(write)).collect())),
            Command::Bury { cursor, epoch, lane, letters, stored_at, time_ms } => {
                self.bury((cursor, epoch, lane), letters, stored_at, time_ms, cluster)
            }
            Command::Replay(subscription, selection) => self.take_letters(subscription, &selection, true),
            Command::Purge(subscription, selection) => self.take_letters(subscription, &selection, false),
            Command::Sweep { sweep, elapsed_ms, sparing } => {
                self.sweep(sweep, elapsed_ms, sparing);
                Ok(Outcome::Done)
            }
            Command::SuspendSink { subscription, url } => self.suspend_sink(subscription, &url),
            Command::ReportSink { subscription, url, health } => self.report_sink(subscription, &url, health),
        };
        outcome.unwrap_or_else(Outcome::Refused)
    }

    /// Rises with each change that a lease holder may have to look at: any but the holders' own progress.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The number of sweeps for idle subscribers so far.
    pub fn sweeps(&self) -> u64 {
        self.sweeps
    }

    pub fn subscriptions(&self) -> impl Iterator<Item = &Subscription> {
        self.subscriptions.values()
    }

    pub fn subscription(&self, id: SubscriptionId) -> Option<&Subscription> {
        self.subscriptions.get(&id)
    }

    pub fn named(&self, topic: TopicId, name: &str) -> Option<&Subscription> {
        self.subscription(*self.names.get(&topic)?.get(name)?)
    }

    /// A topic's subscriptions, in the order of their names.
    pub fn of_topic(&self, topic: TopicId) -> impl Iterator<Item = &Subscription> {
        self.names.get(&topic).into_iter().flat_map(BTreeMap::values).map(|id| &self.subscriptions[id])
    }

    pub fn subscriber(&self, key: SubscriberKey) -> Option<&Subscriber> {
        self.subscription(key.subscription)?.subscribers.get(&key.subscriber)
    }

    /// Every cursor of every subscriber.
    pub fn cursors(&self) -> impl Iterator<Item = &Cursor> {
        let subscribers = self.subscriptions().flat_map(|subscription| subscription.subscribers.values());
        subscribers.flat_map(|subscriber| &subscriber.cursors)
    }

    pub fn cursor(&self, id: CursorId) -> Option<&Cursor> {
        self.subscriber(id.key)?.cursors.get(id.partition.0 as usize)
    }

    /// The first event of a partition that some subscriber has not settled, if it has any that is not dormant.
    pub fn lowest_floor(&self, topic: TopicId, partition: PartitionId) -> Option<Offset> {
        let subscribers = self.of_topic(topic).flat_map(|subscription| subscription.subscribers.values());
        let subscribers = subscribers.filter(|subscriber| !subscriber.dormant);
        subscribers.filter_map(|subscriber| subscriber.cursors.get(partition.0 as usize)).map(Cursor::floor).min()
    }

    /// Forgets the subscriptions of a deleted topic.
    pub fn drop_topic(&mut self, topic: TopicId) {
        self.revision += 1;
        for id in self.names.remove(&topic).unwrap_or_default().into_values() {
            self.subscriptions.remove(&id);
        }
    }

    /// The subscriber, for a change that its lease holders must look at.
    pub(super) fn revise(&mut self, key: SubscriberKey) -> Result<(Mode, &mut Subscriber), Refusal> {
        let subscription = self.subscriptions.get_mut(&key.subscription).ok_or(Refusal::NoSuchSubscription)?;
        let subscriber = subscription.subscribers.get_mut(&key.subscriber).ok_or(Refusal::NoSuchSubscriber)?;
        subscriber.revision += 1;
        Ok((subscription.config.mode, subscriber))
    }

    /// The cursor, if a write made in `epoch` may change it.
    pub(super) fn fenced(&mut self, id: CursorId, epoch: Epoch) -> Option<&mut Cursor> {
        let subscriber = self.subscriptions.get_mut(&id.key.subscription)?.subscribers.get_mut(&id.key.subscriber)?;
        let cursor = subscriber.cursors.get_mut(id.partition.0 as usize)?;
        #[cfg(feature = "planted-faults")]
        if super::planted::SKIP_EPOCH_CHECK.get() {
            return Some(cursor);
        }
        cursor.accepts(epoch).then_some(cursor)
    }

    fn write(&mut self, write: &CursorWrite) -> bool {
        let Some(cursor) = self.fenced(write.cursor, write.epoch) else { return false };
        // A write that is repeated, because its first answer was lost, must not count its events again.
        let Progress { settled, parked, .. } = cursor.progress(write.lane);
        let fresh: u64 = write.settled.iter().map(|range| settled.count_missing(range.clone())).sum();
        let fresh = fresh + parked.released_by(&write.parked);
        cursor.merge(write);
        let subscription = self.subscriptions.get_mut(&write.cursor.key.subscription).expect("it has the cursor");
        subscription.expired += write.expired.min(fresh);
        subscription.dropped += write.dropped.min(fresh);
        subscription.filter_errors.count += write.filter_errors.count.min(fresh);
        if write.filter_errors.last.is_some() {
            subscription.filter_errors.last.clone_from(&write.filter_errors.last);
        }
        let subscriber = subscription.subscribers.get_mut(&write.cursor.key.subscriber).expect("it has the cursor");
        if write.succeeded && fresh > 0 {
            (subscriber.successes, subscriber.given_up) = (subscriber.successes + 1, 0);
        }
        subscriber.given_up = subscriber.given_up.saturating_add(write.given_up);
        true
    }

    fn put_subscription(
        &mut self,
        topic: TopicId,
        name: String,
        change: ConfigChange,
        start: (&[Offset], u64),
        cluster: &impl Cluster,
    ) -> Result<Outcome, Refusal> {
        if let Some(id) = self.named(topic, &name).map(|subscription| subscription.id) {
            return self.update_subscription(id, change);
        }
        let cursors = new_cursors(topic, start, cluster)?;
        let names = self.names.entry(topic).or_default();
        if names.len() >= SUBSCRIPTIONS_PER_TOPIC {
            return Err(Refusal::TooManySubscriptions);
        }
        self.last_id += 1;
        let id = SubscriptionId(self.last_id);
        names.insert(name.clone(), id);
        let config = Config::default().with(change);
        let mut subscribers = BTreeMap::new();
        if !config.mode.is_sticky() {
            subscribers.insert(SHARED, Subscriber::new(SHARED, None, NO_FILTERS.to_owned(), cursors));
        }
        let subscriber_names = BTreeMap::new();
        let subscription = Subscription {
            id,
            topic,
            name,
            config,
            sink_health: SinkHealth::default(),
            sink_held: false,
            subscribers,
            subscriber_names,
            expired: 0,
            dropped: 0,
            filter_errors: FilterErrors::default(),
        };
        self.subscriptions.insert(id, subscription);
        Ok(Outcome::Subscription { id, created: true })
    }

    pub(super) fn update_subscription(&mut self, id: SubscriptionId, change: ConfigChange) -> Result<Outcome, Refusal> {
        let subscription = self.subscriptions.get_mut(&id).ok_or(Refusal::NoSuchSubscription)?;
        let config = subscription.config.clone().with(change);
        if config.mode != subscription.config.mode {
            return Err(Refusal::ModeFixed(subscription.config.mode));
        }
        for subscriber in subscription.subscribers.values_mut() {
            subscriber.revision += 1;
            // Deliveries made without regard to order must not stay valid beside ordered ones, and those
            // that were on their way to another sink must come again with no attempt counted.
            let feeds_sink = subscriber.name.as_deref().is_none_or(|name| name == SINK_SUBSCRIBER);
            if config.ordered != subscription.config.ordered || (feeds_sink && config.sink != subscription.config.sink)
            {
                subscriber.cursors.iter_mut().for_each(Cursor::start_epoch);
            }
        }
        if config.sink != subscription.config.sink && config.sink.as_ref().is_none_or(|sink| !sink.suspended) {
            subscription.sink_health = SinkHealth::default();
        }
        subscription.config = config;
        Ok(Outcome::Subscription { id, created: false })
    }

    fn suspend_sink(&mut self, id: SubscriptionId, url: &str) -> Result<Outcome, Refusal> {
        let subscription = self.subscriptions.get(&id).ok_or(Refusal::NoSuchSubscription)?;
        if let Some(sink) = subscription.config.sink.clone().filter(|sink| sink.url == url) {
            let sink = Some(Some(Sink { suspended: true, ..sink }));
            self.update_subscription(id, ConfigChange { sink, ..ConfigChange::default() })?;
        }
        Ok(Outcome::Done)
    }

    fn delete_subscription(&mut self, id: SubscriptionId) -> Result<Outcome, Refusal> {
        let subscription = self.subscriptions.remove(&id).ok_or(Refusal::NoSuchSubscription)?;
        self.names.entry(subscription.topic).or_default().remove(&subscription.name);
        Ok(Outcome::Done)
    }

    fn put_subscriber(
        &mut self,
        subscription: SubscriptionId,
        name: String,
        filters: Option<String>,
        start: (&[Offset], u64),
        cluster: &impl Cluster,
    ) -> Result<Outcome, Refusal> {
        let subscription = self.subscriptions.get_mut(&subscription).ok_or(Refusal::NoSuchSubscription)?;
        match subscription.config.mode {
            Mode::LoadBalance => return Err(Refusal::NoSubscribers),
            Mode::Broadcast if filters.as_ref().is_some_and(|filters| filters != NO_FILTERS) => {
                return Err(Refusal::FiltersNeedMulticast);
            }
            Mode::Broadcast | Mode::Multicast => {}
        }
        if let Some(&id) = subscription.subscriber_names.get(&name) {
            let subscriber = subscription.subscribers.get_mut(&id).expect("every name has its subscriber");
            subscriber.revision += 1;
            subscriber.note_use();
            if let Some(filters) = filters {
                subscriber.filters = filters;
            }
            return Ok(Outcome::Subscriber { id, created: false });
        }
        if subscription.subscribers.len() >= SUBSCRIBERS_PER_SUBSCRIPTION {
            return Err(Refusal::TooManySubscribers);
        }
        let cursors = new_cursors(subscription.topic, start, cluster)?;
        self.last_id += 1;
        let id = SubscriberId(self.last_id);
        let filters = filters.unwrap_or_else(|| NO_FILTERS.to_owned());
        subscription.subscriber_names.insert(name.clone(), id);
        subscription.subscribers.insert(id, Subscriber::new(id, Some(name), filters, cursors));
        Ok(Outcome::Subscriber { id, created: true })
    }

    fn delete_subscriber(&mut self, key: SubscriberKey) -> Result<Outcome, Refusal> {
        let subscription = self.subscriptions.get_mut(&key.subscription).ok_or(Refusal::NoSuchSubscription)?;
        let name = subscription.subscribers.get(&key.subscriber).and_then(|subscriber| subscriber.name.as_ref());
        subscription.subscriber_names.remove(name.ok_or(Refusal::NoSuchSubscriber)?);
        subscription.subscribers.remove(&key.subscriber);
        Ok(Outcome::Done)
    }

    fn seek(
        &mut self,
        subscription: SubscriptionId,
        only: Option<SubscriberId>,
        (mut offsets, not_before_ms): (Vec<(PartitionId, Offset)>, u64),
        exact: bool,
        cluster: &impl Cluster,
    ) -> Result<Outcome, Refusal> {
        let subscription = self.subscriptions.get_mut(&subscription).ok_or(Refusal::NoSuchSubscription)?;
        if only.is_some_and(|id| !subscription.subscribers.contains_key(&id)) {
            return Err(Refusal::NoSuchSubscriber);
        }
        let partitions = cluster.partitions(subscription.topic).ok_or(Refusal::NoSuchTopic)?;
        for (partition, offset) in &mut offsets {
            if partition.0 >= partitions {
                return Err(Refusal::NoSuchPartition(*partition));
            }
            let floor = cluster.floor(subscription.topic, *partition);
            if exact && *offset < floor {
                return Err(Refusal::BelowFloor { partition: *partition, floor });
            }
            *offset = floor.max(*offset);
        }
        for subscriber in subscription.subscribers.values_mut().filter(|s| only.is_none_or(|id| id == s.id)) {
            subscriber.revision += 1;
            for (partition, offset) in &offsets {
                let cursor = &mut subscriber.cursors[partition.0 as usize];
                cursor.start_epoch();
                (cursor.log, cursor.not_before_ms) = (Progress::starting_at(offset.0), not_before_ms);
            }
        }
        Ok(Outcome::Done)
    }

    /// Idle time is added up from a monotonic clock, so neither a step of the wall clock nor an outage of the whole
    /// cluster removes a subscriber.
    fn sweep(&mut self, sweep: u64, elapsed_ms: u64, sparing: bool) {
        if sweep != self.sweeps {
            return;
        }
        self.sweeps += 1;
        for Subscription { config, subscribers, subscriber_names, .. } in self.subscriptions.values_mut() {
            subscribers.retain(|_, subscriber| {
                // A suspended sink has no consumer, but must keep its place.
                let is_used =
                    |name: &str| !subscriber.sessions.is_empty() || (config.sink.is_some() && name == SINK_SUBSCRIBER);
                let Some(name) = subscriber.name.as_ref().filter(|name| !is_used(name)) else {
                    return true;
                };
                let idle_ms = subscriber.idle_ms.map_or(0, |idle_ms| idle_ms.saturating_add(elapsed_ms));
                subscriber.idle_ms = Some(idle_ms);
                subscriber.dormant = idle_ms >= config.subscriber_idle_ms;
                let stays = !subscriber.dormant || (sparing && subscriber.is_irreplaceable());
                if !stays {
                    subscriber_names.remove(name);
                }
                stays
            });
        }
    }
}

fn new_cursors(
    topic: TopicId,
    (start, not_before_ms): (&[Offset], u64),
    cluster: &impl Cluster,
) -> Result<Vec<Cursor>, Refusal> {
    let partitions = 0..cluster.partitions(topic).ok_or(Refusal::NoSuchTopic)?;
    let wish = |partition: u32| start.get(partition as usize).copied().unwrap_or_default();
    let floors = partitions.map(|partition| cluster.floor(topic, PartitionId(partition)).max(wish(partition)));
    Ok(floors.map(|floor| Cursor::new(floor, not_before_ms)).collect())
}
