//! All subscriptions, and the commands that make, move and remove their cursors.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_cursors::Origin;
use weirline_record::{Epoch, NodeId, Offset, PartitionId, SubscriberId, SubscriptionId, TenantId, TopicId};
use weirline_replica::GroupId;

use super::{
    Assignment, Command, Config, ConfigChange, CursorId, Mode, NO_FILTERS, Outcome, Refusal, SHARED, SinkHealth,
    Subscriber, SubscriberKey, Subscription, idle, leases, replays, wildcards,
};
use crate::TokenId;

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
    pub(super) index: wildcards::Index,
    /// The dead-letter logs of deleted subscriptions, until the same entry has deleted them.
    #[serde(skip)]
    pub(crate) orphaned_logs: Vec<TopicId>,
}

impl State {
    /// Takes over subscriptions, with the counts that go with them.
    pub(crate) fn of(all: Vec<Subscription>, last_id: u64, sweeps: u64, revision: u64) -> State {
        let mut state = State { last_id, sweeps, revision, ..State::default() };
        for subscription in all {
            state.names.entry(subscription.topic).or_default().insert(subscription.name.clone(), subscription.id);
            state.subscriptions.insert(subscription.id, subscription);
        }
        state
    }

    pub fn apply(&mut self, command: Command, cluster: &impl Cluster) -> Outcome {
        self.revision += u64::from(!matches!(command, Command::ReportSink { .. }));
        self.carry_out(command, cluster).unwrap_or_else(Outcome::Refused)
    }

    fn carry_out(&mut self, command: Command, cluster: &impl Cluster) -> Result<Outcome, Refusal> {
        let revision = self.revision;
        match command {
            Command::PutSubscription { topic, name, change, start, not_before_ms } => {
                return self.put_subscription(topic, name, change, (&start, not_before_ms), cluster);
            }
            Command::DeleteSubscription(id) => self.delete_subscription(id)?,
            Command::PutSubscriber { subscription, name, filters, start, not_before_ms } => {
                let start = (0..).map(PartitionId).zip(start).collect();
                return self.put_subscriber(subscription, name, filters, (start, not_before_ms), cluster);
            }
            Command::PutWildcard(put) => return wildcards::put(self, put, cluster),
            Command::PutWildcardSubscriber { subscription, name, filters, start, not_before_ms } => {
                let start = start.into_iter().collect();
                return self.put_subscriber(subscription, name, filters, (start, not_before_ms), cluster);
            }
            Command::BeginReplay(subscription, plan) => {
                let subscription = self.find(subscription)?;
                subscription.revise_subscribers();
                return replays::begin(subscription, plan, revision, cluster);
            }
            Command::CancelReplay { subscription, id, unsettled } => {
                let subscription = self.find(subscription)?;
                subscription.revise_subscribers();
                subscription.replays.cancel(id, unsettled)?;
            }
            Command::AdvanceReplay { subscription, id, stage } => {
                let subscription = self.find(subscription)?;
                subscription.revise_subscribers();
                subscription.replays.advance(id, stage);
            }
            Command::DeleteSubscriber(key) => return self.delete_subscriber(key),
            Command::Seek { subscription, subscriber, offsets, exact, not_before_ms } => {
                return self.seek(subscription, subscriber, (offsets, not_before_ms), exact, cluster);
            }
            Command::Attend { key, lease, presence, claims } => {
                leases::check_session(lease.holder.node, lease.session, cluster)?;
                match (self.revise(key)?, presence) {
                    (subscriber, Some(presence)) => leases::attend(subscriber, (lease, presence), &claims, revision)?,
                    ((_, subscriber), None) => drop(subscriber.sessions.remove(&lease.holder)),
                }
            }
            Command::Transfer { key, cursors } => leases::transfer(self.revise(key)?.1, &cursors, cluster),
            Command::Resume { node, session, cores } => {
                leases::check_session(node, session, cluster)?;
                self.subscribers_mut().for_each(|subscriber| leases::resume(subscriber, node, session, cores));
            }
            Command::BeginStep { subscription, selection, records, replay, record } => {
                return self.find(subscription)?.steps.begin(
                    subscription,
                    (selection, records, replay),
                    record.map(|it| *it),
                );
            }
            Command::FinishStep { subscription, number, count } => {
                let subscription = self.find(subscription)?;
                subscription.revise_subscribers();
                return subscription.steps.finish(number, count);
            }
            Command::Sweep { sweep, .. } if sweep != self.sweeps => {}
            Command::Sweep { elapsed_ms, .. } => {
                self.sweeps += 1;
                self.subscriptions.values_mut().for_each(|found| idle::sweep(found, elapsed_ms, revision));
            }
            Command::RemoveIdle { subscribers, seen } => {
                for key in subscribers {
                    self.find(key.subscription).into_iter().for_each(|found| idle::remove(found, key.subscriber, seen));
                }
            }
            Command::SuspendSink { subscription, url } => {
                self.find(subscription)?.suspend_sink(|it| it.url == url, false)
            }
            Command::ReportSink { subscription, url, health } => {
                let subscription = self.find(subscription)?;
                if subscription.config.sink.as_ref().is_some_and(|sink| sink.url == url) {
                    subscription.sink_health = health;
                }
            }
        }
        Ok(Outcome::Done)
    }

    /// Rises with each change that a lease holder or a cursor group may have to look at.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The highest id that a subscription or a subscriber has ever had. One up to it that is not here was deleted.
    pub fn last_id(&self) -> u64 {
        self.last_id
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

    /// A tenant's subscriptions over many topics, in the order of their names.
    pub fn wildcards(&self, tenant: TenantId) -> impl Iterator<Item = &Subscription> {
        self.index.names.get(&tenant).into_iter().flat_map(BTreeMap::values).map(|id| &self.subscriptions[id])
    }

    pub fn wildcard_named(&self, tenant: TenantId, name: &str) -> Option<&Subscription> {
        self.subscription(*self.index.names.get(&tenant)?.get(name)?)
    }

    /// All that read a topic: its own subscriptions, and then those over many topics.
    pub fn reading(&self, topic: TopicId) -> impl Iterator<Item = &Subscription> {
        self.of_topic(topic).chain(self.wildcards_reading(topic))
    }

    pub fn wildcards_reading(&self, topic: TopicId) -> impl Iterator<Item = &Subscription> {
        self.index.readers.get(&topic).into_iter().flatten().map(|id| &self.subscriptions[id])
    }

    pub fn subscriber(&self, key: SubscriberKey) -> Option<&Subscriber> {
        self.subscription(key.subscription)?.subscribers.get(&key.subscriber)
    }

    /// Of every cursor of every subscriber.
    pub fn assignments(&self) -> impl Iterator<Item = &Assignment> {
        let subscribers = self.subscriptions().flat_map(|subscription| subscription.subscribers.values());
        subscribers.flat_map(|subscriber| &subscriber.assignments)
    }

    pub fn assignment(&self, id: CursorId) -> Option<&Assignment> {
        self.subscriber(id.key)?.assignment(id.partition)
    }

    /// The first event of a partition that a cursor may need, beyond what was known of the cursors at revision `seen`.
    pub fn needed_since(&self, topic: TopicId, partition: PartitionId, seen: u64) -> Option<Offset> {
        let mut needs = Vec::new();
        for subscription in self.reading(topic) {
            let Some(number) = subscription.number_of(GroupId { topic, partition }) else { continue };
            for subscriber in subscription.subscribers.values().filter(|subscriber| !subscriber.dormant) {
                let is_new = |revision: u64| revision > seen || subscriber.woken > seen;
                let origin = subscriber.assignment(number).map(|assignment| assignment.tenure.origin);
                needs.extend(origin.filter(|origin| is_new(origin.revision)).map(|origin| origin.offset));
                needs.extend(subscription.replays.first_needed(subscriber.id, number, |it| is_new(it.revision)));
            }
        }
        needs.into_iter().min()
    }

    /// Forgets the subscriptions of a deleted topic.
    pub fn drop_topic(&mut self, topic: TopicId) {
        self.revision += 1;
        wildcards::leave(self, topic);
        for id in self.names.remove(&topic).unwrap_or_default().into_values() {
            self.orphaned_logs.extend(self.subscriptions.remove(&id).and_then(|subscription| subscription.letter_log));
        }
    }

    /// Gives each subscriber of a topic that has grown a cursor at the start of each new partition.
    pub(crate) fn add_cursors(&mut self, topic: TopicId, partitions: u32) {
        self.revision += 1;
        let subscriptions = self.subscriptions.values_mut().filter(|subscription| subscription.topic == topic);
        for subscriber in subscriptions.flat_map(|subscription| subscription.subscribers.values_mut()) {
            subscriber.revision += 1;
            // One that was started at a time yet to come waits for it in every partition.
            let not_before_ms = subscriber.assignments.iter().map(|it| it.tenure.origin.not_before_ms).min();
            let (revision, not_before_ms) = (self.revision, not_before_ms.unwrap_or(0));
            let first = Assignment::new(Origin { revision, offset: Offset(0), not_before_ms });
            subscriber.assignments.resize(partitions as usize, first);
        }
    }

    /// Starts a new epoch for every cursor of a topic, where it stands.
    pub(crate) fn start_epochs(&mut self, topic: TopicId) {
        self.revision += 1;
        for id in Vec::from_iter(self.reading(topic).map(|subscription| subscription.id)) {
            let Some(Subscription { wildcard, subscribers, .. }) = self.subscriptions.get_mut(&id) else { continue };
            let is_in_topic = |number: PartitionId| wildcard.as_ref().is_none_or(|it| it.logs[&number].topic == topic);
            for subscriber in subscribers.values_mut() {
                subscriber.revision += 1;
                let chosen: Vec<bool> = subscriber.cursors().map(|(number, _)| is_in_topic(number)).collect();
                let assignments = subscriber.assignments.iter_mut().zip(chosen).filter(|(_, is_chosen)| *is_chosen);
                assignments.for_each(|(assignment, _)| assignment.start_epoch());
            }
        }
    }

    /// Deletes the subscriptions over many topics of the tenants that are `chosen`.
    pub(crate) fn drop_wildcards(&mut self, chosen: impl Fn(TenantId) -> bool) {
        let names = self.index.names.iter().filter(|&(&tenant, _)| chosen(tenant));
        for id in Vec::from_iter(names.flat_map(|(_, names)| names.values().copied())) {
            self.revision += 1;
            self.delete_subscription(id).expect("it was just listed");
        }
    }

    /// Ends the consumer sessions and leases of a node whose session is over.
    pub fn end_session(&mut self, node: NodeId) {
        self.revision += 1;
        self.subscribers_mut().for_each(|subscriber| leases::end_session(subscriber, node));
    }

    /// Makes a backup's subscriptions fit for another cluster, whose own are at `revision`: nobody is attached, and no
    /// delivery from before `epoch` is valid.
    pub(crate) fn start_anew(&mut self, epoch: Epoch, revision: u64) {
        self.revision = self.revision.max(revision) + 1;
        let revision = self.revision;
        self.subscribers_mut().for_each(|subscriber| leases::start_anew(subscriber, epoch, revision));
        self.subscriptions.values_mut().for_each(|subscription| subscription.replays.queue_again(revision));
    }

    /// Sets a new id aside for each of a backup's subscriptions, beyond every id up to `last_id`.
    pub(crate) fn reserve_ids(
        &mut self,
        saved: Vec<SubscriptionId>,
        last_id: u64,
    ) -> BTreeMap<SubscriptionId, SubscriptionId> {
        let first = self.last_id.max(last_id) + 1;
        self.last_id = first - 1 + saved.len() as u64;
        saved.into_iter().zip((first..).map(SubscriptionId)).collect()
    }

    /// Adds subscriptions of a backup that were at `revision`, as [`State::start_anew`] leaves them. Their sinks are held.
    pub(crate) fn adopt(&mut self, saved: Vec<Subscription>, epoch: Epoch, revision: u64) {
        self.revision = self.revision.max(revision) + 1;
        for mut subscription in saved.into_iter().filter(|it| it.role != super::Role::Hold) {
            subscription.take_over();
            subscription.subscribers.values_mut().for_each(|it| leases::start_anew(it, epoch, self.revision));
            subscription.replays.queue_again(self.revision);
            (subscription.sink_held, subscription.sink_health) =
                (subscription.config.sink.is_some(), SinkHealth::default());
            self.names.entry(subscription.topic).or_default().insert(subscription.name.clone(), subscription.id);
            self.subscriptions.insert(subscription.id, subscription);
        }
    }

    /// Suspends the sinks that a revoked token gave.
    pub(crate) fn suspend_sinks_of(&mut self, token: TokenId) {
        self.revision += 1;
        self.subscriptions.values_mut().for_each(|found| found.suspend_sink(|sink| sink.owner == Some(token), true));
    }

    /// Holds every sink that there is now, or lets them all go.
    pub(crate) fn hold_sinks(&mut self, held: bool) {
        self.revision += 1;
        for subscription in self.subscriptions.values_mut() {
            subscription.sink_held = held && subscription.config.sink.is_some();
            if held {
                // It told of the old cluster's requests.
                subscription.sink_health = SinkHealth::default();
            }
        }
    }

    /// For a change that a link makes.
    pub(crate) fn edit(&mut self, id: SubscriptionId) -> Option<&mut Subscription> {
        self.revision += 1;
        self.subscriptions.get_mut(&id)
    }

    pub(crate) fn set_letter_log(&mut self, id: SubscriptionId, log: TopicId) {
        self.find(id).into_iter().for_each(|subscription| subscription.letter_log = Some(log));
    }

    /// One that no subscription or subscriber has had.
    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub(super) fn find(&mut self, id: SubscriptionId) -> Result<&mut Subscription, Refusal> {
        self.subscriptions.get_mut(&id).ok_or(Refusal::NoSuchSubscription)
    }

    fn subscribers_mut(&mut self) -> impl Iterator<Item = &mut Subscriber> {
        self.subscriptions.values_mut().flat_map(|subscription| subscription.subscribers.values_mut())
    }

    /// The subscriber, for a change that its lease holders must look at.
    fn revise(&mut self, key: SubscriberKey) -> Result<(Mode, &mut Subscriber), Refusal> {
        let subscription = self.find(key.subscription)?;
        let subscriber = subscription.subscribers.get_mut(&key.subscriber).ok_or(Refusal::NoSuchSubscriber)?;
        subscriber.revision += 1;
        Ok((subscription.config.mode, subscriber))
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
            return self.find(id)?.update(change).map(|()| Outcome::Subscription { id, created: false });
        }
        let cursors = new_cursors(topic, start, self.revision, cluster)?;
        let names = self.names.entry(topic).or_default();
        if names.len() >= SUBSCRIPTIONS_PER_TOPIC {
            return Err(Refusal::TooManySubscriptions);
        }
        self.last_id += 1;
        let id = SubscriptionId(self.last_id);
        names.insert(name.clone(), id);
        let mut subscription = Subscription::new(id, topic, name, Config::default().with(change));
        if !subscription.config.mode.is_sticky() {
            subscription.subscribers.insert(SHARED, Subscriber::new(SHARED, None, NO_FILTERS.to_owned(), cursors));
        }
        self.subscriptions.insert(id, subscription);
        Ok(Outcome::Subscription { id, created: true })
    }

    fn delete_subscription(&mut self, id: SubscriptionId) -> Result<(), Refusal> {
        let subscription = self.subscriptions.remove(&id).ok_or(Refusal::NoSuchSubscription)?;
        match &subscription.wildcard {
            Some(wildcard) => self.index.remove(&subscription, wildcard),
            None => drop(self.names.entry(subscription.topic).or_default().remove(&subscription.name)),
        }
        self.orphaned_logs.extend(subscription.letter_log);
        Ok(())
    }

    fn put_subscriber(
        &mut self,
        subscription: SubscriptionId,
        name: String,
        filters: Option<String>,
        (start, not_before_ms): (BTreeMap<PartitionId, Offset>, u64),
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
            subscriber.note_use(self.revision);
            if let Some(filters) = filters {
                subscriber.past_filters.note_edit(&subscriber.filters, &filters);
                subscriber.filters = filters;
            }
            return Ok(Outcome::Subscriber { id, created: false });
        }
        if subscription.subscribers.len() >= SUBSCRIBERS_PER_SUBSCRIPTION {
            return Err(Refusal::TooManySubscribers);
        }
        let (numbers, cursors) = match &subscription.wildcard {
            Some(wildcard) => {
                let cursor = |(&number, log): (&PartitionId, &GroupId)| {
                    let offset =
                        cluster.floor(log.topic, log.partition).max(start.get(&number).copied().unwrap_or_default());
                    (number, Assignment::new(Origin { revision: self.revision, offset, not_before_ms }))
                };
                wildcard.logs.iter().map(cursor).unzip()
            }
            None => {
                let start: Vec<Offset> = start.into_values().collect();
                (Vec::new(), new_cursors(subscription.topic, (&start, not_before_ms), self.revision, cluster)?)
            }
        };
        self.last_id += 1;
        let id = SubscriberId(self.last_id);
        let filters = filters.unwrap_or_else(|| NO_FILTERS.to_owned());
        subscription.subscriber_names.insert(name.clone(), id);
        subscription
            .subscribers
            .insert(id, Subscriber { numbers, ..Subscriber::new(id, Some(name), filters, cursors) });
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
        // A topic may have left a subscription over many since the offsets were chosen.
        offsets.retain(|&(number, _)| subscription.log(number).is_some());
        for (number, offset) in &mut offsets {
            let GroupId { topic, partition } = subscription.log(*number).expect("the others were just dropped");
            if partition.0 >= cluster.partitions(topic).ok_or(Refusal::NoSuchTopic)? {
                return Err(Refusal::NoSuchPartition(partition));
            }
            let floor = cluster.floor(topic, partition);
            if exact && *offset < floor {
                return Err(Refusal::BelowFloor { partition, floor });
            }
            *offset = floor.max(*offset);
        }
        for subscriber in subscription.subscribers.values_mut().filter(|s| only.is_none_or(|id| id == s.id)) {
            subscriber.revision += 1;
            for (partition, offset) in &offsets {
                let Some(at) = subscriber.place_of(*partition) else { continue };
                let assignment = &mut subscriber.assignments[at];
                assignment.start_epoch();
                assignment.tenure.origin = Origin { revision: self.revision, offset: *offset, not_before_ms };
            }
        }
        Ok(Outcome::Done)
    }
}

fn new_cursors(
    topic: TopicId,
    (start, not_before_ms): (&[Offset], u64),
    revision: u64,
    cluster: &impl Cluster,
) -> Result<Vec<Assignment>, Refusal> {
    let partitions = 0..cluster.partitions(topic).ok_or(Refusal::NoSuchTopic)?;
    let wish = |partition: u32| start.get(partition as usize).copied().unwrap_or_default();
    let floors = partitions.map(|partition| cluster.floor(topic, PartitionId(partition)).max(wish(partition)));
    Ok(floors.map(|offset| Assignment::new(Origin { revision, offset, not_before_ms })).collect())
}
