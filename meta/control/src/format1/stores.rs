//! The subscriptions of format 1, and what its delivery commands did to them.
//!
//! Nobody waits for these commands any more, so a refusal is only `None`. What it had changed by then stays changed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_cursors::{CursorId, Selection, SubscriberKey};
use weirline_record::{Epoch, NodeId, Offset, PartitionId, SubscriberId, SubscriptionId, TopicId};

use super::SHARED_LETTER_LOG;
use super::command::{CursorWrite, Delivery};
use super::cursor::{Cursor, Lease, Progress};
use crate::delivery::{Cluster, Config, ConfigChange, Mode, NO_FILTERS, SHARED, SINK_SUBSCRIBER, Sink};

const SUBSCRIPTIONS_PER_TOPIC: usize = 10_000;
const SUBSCRIBERS_PER_SUBSCRIPTION: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Presence {
    Live,
    Finishing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Subscription {
    pub id: SubscriptionId,
    pub topic: TopicId,
    pub name: String,
    pub config: Config,
    pub subscribers: BTreeMap<SubscriberId, Subscriber>,
    pub subscriber_names: BTreeMap<String, SubscriberId>,
    pub expired: u64,
    pub dropped: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Subscriber {
    pub id: SubscriberId,
    pub name: Option<String>,
    pub filters: String,
    pub cursors: Vec<Cursor>,
    sessions: BTreeMap<NodeId, Presence>,
    pub idle_ms: Option<u64>,
    revision: u64,
}

impl Subscriber {
    fn new(id: SubscriberId, name: Option<String>, filters: String, cursors: Vec<Cursor>) -> Subscriber {
        Subscriber { id, name, filters, cursors, sessions: BTreeMap::new(), idle_ms: None, revision: 0 }
    }

    fn attend(&mut self, mode: Mode, lease: Lease, presence: Option<Presence>) {
        let Some(presence) = presence else {
            self.sessions.remove(&lease.node);
            return;
        };
        if mode.is_sticky() && self.sessions.keys().any(|&node| node != lease.node) {
            return;
        }
        self.idle_ms = None;
        self.sessions.insert(lease.node, presence);
        for cursor in self.cursors.iter_mut().filter(|_| presence == Presence::Live) {
            if cursor.lease.is_none_or(|held| !self.sessions.contains_key(&held.node)) {
                cursor.hand_to(Some(lease));
            }
        }
    }

    fn transfer(&mut self, cursors: &[(PartitionId, Epoch, NodeId)], cluster: &impl Cluster) {
        for &(partition, epoch, node) in cursors {
            if let Some(cursor) = self.cursors.get_mut(partition.0 as usize).filter(|cursor| cursor.accepts(epoch)) {
                let session = cluster.session(node).filter(|_| self.sessions.get(&node) == Some(&Presence::Live));
                cursor.hand_to(session.map(|session| Lease { node, session }));
            }
        }
    }
}

impl Subscription {
    pub fn cursors(&self) -> impl Iterator<Item = (&Subscriber, PartitionId, &Cursor)> {
        self.subscribers.values().flat_map(|subscriber| {
            subscriber.cursors.iter().zip(0..).map(move |(cursor, at)| (subscriber, PartitionId(at), cursor))
        })
    }

    fn update(&mut self, change: ConfigChange) -> Option<()> {
        let config = Some(self.config.clone().with(change)).filter(|config| config.mode == self.config.mode)?;
        for subscriber in self.subscribers.values_mut() {
            subscriber.revision += 1;
            let feeds_sink = subscriber.name.as_deref().is_none_or(|name| name == SINK_SUBSCRIBER);
            if config.ordered != self.config.ordered || (feeds_sink && config.sink != self.config.sink) {
                subscriber.cursors.iter_mut().for_each(Cursor::start_epoch);
            }
        }
        self.config = config;
        Some(())
    }

    fn seek(
        &mut self,
        only: Option<SubscriberId>,
        mut offsets: Vec<(PartitionId, Offset)>,
        exact: bool,
        cluster: &impl Cluster,
    ) -> Option<()> {
        let partitions = cluster.partitions(self.topic)?;
        for (partition, offset) in &mut offsets {
            let floor = cluster.floor(self.topic, *partition);
            if partition.0 >= partitions || (exact && *offset < floor) {
                return None;
            }
            *offset = floor.max(*offset);
        }
        for subscriber in self.subscribers.values_mut().filter(|it| only.is_none_or(|id| id == it.id)) {
            subscriber.revision += 1;
            for (partition, offset) in &offsets {
                let cursor = &mut subscriber.cursors[partition.0 as usize];
                cursor.start_epoch();
                cursor.log = Progress::starting_at(offset.0);
            }
        }
        Some(())
    }

    fn take_letters(&mut self, selection: &Selection, replay: bool) {
        for subscriber in self.subscribers.values_mut().filter(|it| selection.subscriber.is_none_or(|id| id == it.id)) {
            subscriber.revision += 1;
            for (cursor, partition) in subscriber.cursors.iter_mut().zip(0..) {
                if selection.partition.is_none_or(|chosen| chosen.0 == partition) {
                    cursor.take_letters(selection.offsets.as_deref(), replay);
                }
            }
        }
    }

    fn sweep(&mut self, elapsed_ms: u64) {
        let Subscription { config, subscribers, subscriber_names, .. } = self;
        subscribers.retain(|_, subscriber| {
            let is_used =
                |name: &str| !subscriber.sessions.is_empty() || (config.sink.is_some() && name == SINK_SUBSCRIBER);
            let Some(name) = subscriber.name.as_ref().filter(|name| !is_used(name)) else { return true };
            let idle_ms = subscriber.idle_ms.map_or(0, |idle_ms| idle_ms.saturating_add(elapsed_ms));
            subscriber.idle_ms = Some(idle_ms);
            if idle_ms >= config.subscriber_idle_ms {
                subscriber_names.remove(name);
            }
            idle_ms < config.subscriber_idle_ms
        });
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Stores {
    pub(super) subscriptions: BTreeMap<SubscriptionId, Subscription>,
    names: BTreeMap<TopicId, BTreeMap<String, SubscriptionId>>,
    pub(super) last_id: u64,
    pub(super) sweeps: u64,
    pub(super) revision: u64,
}

impl Stores {
    pub(super) fn apply(&mut self, command: Delivery, cluster: &impl Cluster) -> Option<()> {
        self.revision += u64::from(!matches!(command, Delivery::Write(_) | Delivery::Bury(_)));
        match command {
            Delivery::PutSubscription { topic, name, change, start } => match self.named(topic, &name) {
                Some(id) => self.subscriptions.get_mut(&id)?.update(change)?,
                None => self.add_subscription(topic, name, change, new_cursors(topic, &start, cluster)?)?,
            },
            Delivery::DeleteSubscription(id) => {
                let subscription = self.subscriptions.remove(&id)?;
                self.names.entry(subscription.topic).or_default().remove(&subscription.name);
            }
            Delivery::PutSubscriber { subscription, name, filters, start } => {
                self.put_subscriber(subscription, name, filters, &start, cluster)?;
            }
            Delivery::DeleteSubscriber(key) => {
                let subscription = self.subscriptions.get_mut(&key.subscription)?;
                subscription.subscriber_names.remove(subscription.subscribers.get(&key.subscriber)?.name.as_ref()?);
                subscription.subscribers.remove(&key.subscriber);
            }
            Delivery::Seek { subscription, subscriber, offsets, exact } => {
                self.subscriptions.get_mut(&subscription)?.seek(subscriber, offsets, exact, cluster)?;
            }
            Delivery::Attend { lease, .. } | Delivery::Resume(lease)
                if cluster.session(lease.node) != Some(lease.session) => {}
            Delivery::Attend { key, lease, presence } => {
                let (mode, subscriber) = self.revise(key)?;
                subscriber.attend(mode, lease, presence);
            }
            Delivery::Transfer { key, cursors } => self.revise(key)?.1.transfer(&cursors, cluster),
            Delivery::Resume(lease) => {
                for subscriber in self.subscribers_mut() {
                    for cursor in subscriber.cursors.iter_mut().filter(|cursor| cursor.lapsed == Some(lease.node)) {
                        cursor.hand_to(Some(lease));
                        subscriber.revision += 1;
                    }
                }
            }
            Delivery::Write(writes) => writes.iter().for_each(|write| _ = self.write(write)),
            Delivery::Bury(burial) => {
                let is_kept = burial.stored_at >= cluster.floor(SHARED_LETTER_LOG.topic, SHARED_LETTER_LOG.partition);
                self.fenced(burial.cursor, burial.epoch).filter(|_| is_kept)?.bury(burial);
            }
            Delivery::Replay(id, selection) => self.subscriptions.get_mut(&id)?.take_letters(&selection, true),
            Delivery::Purge(id, selection) => self.subscriptions.get_mut(&id)?.take_letters(&selection, false),
            Delivery::Sweep { sweep, .. } if sweep != self.sweeps => {}
            Delivery::Sweep { elapsed_ms, .. } => {
                self.sweeps += 1;
                self.subscriptions.values_mut().for_each(|subscription| subscription.sweep(elapsed_ms));
            }
            Delivery::SuspendSink { subscription, url } => {
                let subscription = self.subscriptions.get_mut(&subscription)?;
                let sink = subscription.config.sink.clone().filter(|sink| sink.url == url)?;
                let sink = Some(Some(Sink { suspended: true, ..sink }));
                subscription.update(ConfigChange { sink, ..ConfigChange::default() })?;
            }
        }
        Some(())
    }

    pub(super) fn named(&self, topic: TopicId, name: &str) -> Option<SubscriptionId> {
        self.names.get(&topic)?.get(name).copied()
    }

    pub(super) fn of_topic(&self, topic: TopicId) -> impl Iterator<Item = &Subscription> {
        self.names.get(&topic).into_iter().flat_map(BTreeMap::values).map(|id| &self.subscriptions[id])
    }

    pub(super) fn cursor(&self, CursorId { key, partition }: CursorId) -> Option<&Cursor> {
        self.subscriptions.get(&key.subscription)?.subscribers.get(&key.subscriber)?.cursors.get(partition.0 as usize)
    }

    pub(super) fn drop_topic(&mut self, topic: TopicId) {
        self.revision += 1;
        for id in self.names.remove(&topic).unwrap_or_default().into_values() {
            self.subscriptions.remove(&id);
        }
    }

    pub(super) fn end_session(&mut self, node: NodeId) {
        self.revision += 1;
        for subscriber in self.subscribers_mut() {
            let mut changed = subscriber.sessions.remove(&node).is_some();
            for cursor in subscriber.cursors.iter_mut().filter(|it| it.lease.is_some_and(|lease| lease.node == node)) {
                cursor.hand_to(None);
                cursor.lapsed = Some(node);
                changed = true;
            }
            subscriber.revision += u64::from(changed);
        }
    }

    /// Makes a backup's stores take the place of `replaced`.
    pub(super) fn start_anew(&mut self, epoch: Epoch, replaced: &Stores) {
        self.revision = self.revision.max(replaced.revision) + 1;
        for subscriber in self.subscribers_mut() {
            subscriber.sessions.clear();
            for cursor in &mut subscriber.cursors {
                cursor.hand_to(None);
                cursor.epoch = cursor.epoch.max(epoch);
            }
        }
    }

    fn subscribers_mut(&mut self) -> impl Iterator<Item = &mut Subscriber> {
        self.subscriptions.values_mut().flat_map(|subscription| subscription.subscribers.values_mut())
    }

    fn revise(&mut self, key: SubscriberKey) -> Option<(Mode, &mut Subscriber)> {
        let subscription = self.subscriptions.get_mut(&key.subscription)?;
        let subscriber = subscription.subscribers.get_mut(&key.subscriber)?;
        subscriber.revision += 1;
        Some((subscription.config.mode, subscriber))
    }

    fn fenced(&mut self, CursorId { key, partition }: CursorId, epoch: Epoch) -> Option<&mut Cursor> {
        let subscriber = self.subscriptions.get_mut(&key.subscription)?.subscribers.get_mut(&key.subscriber)?;
        subscriber.cursors.get_mut(partition.0 as usize).filter(|cursor| cursor.accepts(epoch))
    }

    fn write(&mut self, write: &CursorWrite) -> Option<()> {
        let fresh = self.fenced(write.cursor, write.epoch)?.merge(write);
        let subscription = self.subscriptions.get_mut(&write.cursor.key.subscription)?;
        subscription.expired += write.expired.min(fresh);
        subscription.dropped += write.dropped.min(fresh);
        Some(())
    }

    fn add_subscription(
        &mut self,
        topic: TopicId,
        name: String,
        change: ConfigChange,
        cursors: Vec<Cursor>,
    ) -> Option<()> {
        let names = Some(self.names.entry(topic).or_default()).filter(|names| names.len() < SUBSCRIPTIONS_PER_TOPIC)?;
        self.last_id += 1;
        let (id, config) = (SubscriptionId(self.last_id), Config::default().with(change));
        names.insert(name.clone(), id);
        let (mut subscribers, subscriber_names) = (BTreeMap::new(), BTreeMap::new());
        if !config.mode.is_sticky() {
            subscribers.insert(SHARED, Subscriber::new(SHARED, None, NO_FILTERS.to_owned(), cursors));
        }
        let subscription =
            Subscription { id, topic, name, config, subscribers, subscriber_names, expired: 0, dropped: 0 };
        self.subscriptions.insert(id, subscription);
        Some(())
    }

    fn put_subscriber(
        &mut self,
        subscription: SubscriptionId,
        name: String,
        filters: Option<String>,
        start: &[Offset],
        cluster: &impl Cluster,
    ) -> Option<()> {
        let subscription = self.subscriptions.get_mut(&subscription)?;
        match subscription.config.mode {
            Mode::LoadBalance => return None,
            Mode::Broadcast if filters.as_ref().is_some_and(|filters| filters != NO_FILTERS) => return None,
            Mode::Broadcast | Mode::Multicast => {}
        }
        if let Some(id) = subscription.subscriber_names.get(&name) {
            let subscriber = subscription.subscribers.get_mut(id)?;
            subscriber.revision += 1;
            subscriber.idle_ms = None;
            subscriber.filters = filters.unwrap_or_else(|| subscriber.filters.clone());
        } else if subscription.subscribers.len() < SUBSCRIBERS_PER_SUBSCRIPTION {
            let cursors = new_cursors(subscription.topic, start, cluster)?;
            self.last_id += 1;
            let (id, filters) = (SubscriberId(self.last_id), filters.unwrap_or_else(|| NO_FILTERS.to_owned()));
            subscription.subscriber_names.insert(name.clone(), id);
            subscription.subscribers.insert(id, Subscriber::new(id, Some(name), filters, cursors));
        }
        Some(())
    }
}

fn new_cursors(topic: TopicId, start: &[Offset], cluster: &impl Cluster) -> Option<Vec<Cursor>> {
    let wish = |partition: u32| start.get(partition as usize).copied().unwrap_or_default();
    let floors = (0..cluster.partitions(topic)?).map(|at| cluster.floor(topic, PartitionId(at)).max(wish(at)));
    Some(floors.map(Cursor::new).collect())
}
