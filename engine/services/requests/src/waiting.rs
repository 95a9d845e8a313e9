//! A core's waiting requests. Each holds a connection, so the adapter's limit on those bounds them.
//!
//! The core follows a reply topic once, however many requests wait there, and only while some do. A reply that finds
//! nobody waiting is left where it is.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use weirline_broker::Broker;
use weirline_broker::service::{Follower, GroupId};
use weirline_control::Topic;
use weirline_record::{Event, EventRef, Offset, TopicId};

const READ_BYTES: usize = 256 << 10;
/// How often a follower looks whether it is still needed.
const QUIET_PERIOD: Duration = Duration::from_secs(1);

/// A reply topic, a request's `id`, and a number that tells the tries of that request apart.
type Key = (TopicId, String, u64);

#[derive(Default)]
pub(crate) struct Waiting {
    waiters: RefCell<BTreeMap<Key, Waiter>>,
    followed: RefCell<BTreeSet<GroupId>>,
    made: Cell<u64>,
}

struct Waiter {
    /// Each partition's end before the request. What lies below answers an earlier use of the `id`.
    from: Vec<Offset>,
    reply: oneshot::Sender<Event>,
}

/// A place among the waiters, until this is dropped.
pub(crate) struct Expected {
    waiting: Rc<Waiting>,
    key: Key,
    pub reply: oneshot::Receiver<Event>,
}

impl Drop for Expected {
    fn drop(&mut self) {
        self.waiting.waiters.borrow_mut().remove(&self.key);
    }
}

impl Waiting {
    pub fn expect(self: &Rc<Self>, broker: &Broker, topic: &Topic, id: &str, from: Vec<Offset>) -> Expected {
        self.follow_added(broker, topic.id);
        topic.groups().zip(&from).for_each(|(group, &offset)| self.start_following(broker, group, offset));
        self.made.update(|made| made + 1);
        let (key, (reply, replied)) = ((topic.id, id.to_owned(), self.made.get()), oneshot::channel());
        self.waiters.borrow_mut().insert(key.clone(), Waiter { from, reply });
        Expected { waiting: self.clone(), key, reply: replied }
    }

    fn start_following(self: &Rc<Self>, broker: &Broker, group: GroupId, from: Offset) {
        if self.followed.borrow_mut().insert(group) {
            broker.runtime().spawn(self.clone().follow(broker.clone(), group, broker.logs().follow(group, from)));
        }
    }

    fn has_any_at(&self, topic: TopicId) -> bool {
        self.waiters.borrow().range((topic, String::new(), 0)..).next().is_some_and(|(key, _)| key.0 == topic)
    }

    fn offer(&self, group: GroupId, offset: Offset, event: EventRef<'_>) {
        let Some(id) = event.text("causationid") else { return };
        let keys = (group.topic, id.to_owned(), 0)..=(group.topic, id.to_owned(), u64::MAX);
        let mut waiters = self.waiters.borrow_mut();
        let is_new = |waiter: &Waiter| waiter.from.get(group.partition.0 as usize).is_none_or(|&from| offset >= from);
        for (_, waiter) in waiters.extract_if(keys, |_, waiter| is_new(waiter)) {
            let _ = waiter.reply.send(event.to_event());
        }
    }

    /// Follows the partitions that a topic has been given since a request that waits there began.
    fn follow_added(self: &Rc<Self>, broker: &Broker, topic: TopicId) {
        let Some(topic) = broker.control().state().topics.get(topic).filter(|it| !it.growths.is_empty()).cloned()
        else {
            return;
        };
        let known = {
            let waiters = self.waiters.borrow();
            let here = waiters.range((topic.id, String::new(), 0)..).take_while(|(key, _)| key.0 == topic.id);
            let is_followed = topic.groups().all(|group| self.followed.borrow().contains(&group));
            if is_followed { None } else { here.map(|(_, waiter)| waiter.from.len()).min() }
        };
        topic
            .groups()
            .skip(known.unwrap_or(usize::MAX))
            .for_each(|group| self.start_following(broker, group, Offset(0)));
    }

    async fn follow(self: Rc<Self>, broker: Broker, group: GroupId, mut follower: Follower) {
        while self.has_any_at(group.topic) {
            if group.partition.0 == 0 {
                self.follow_added(&broker, group.topic);
            }
            let from = follower.position();
            if let Some(chunk) = follower.next(READ_BYTES, QUIET_PERIOD).await {
                let readable = chunk.events_from(from).filter_map(|(offset, event)| Some((offset, event.ok()?)));
                readable.for_each(|(offset, event)| self.offer(group, offset, event.view()));
            }
        }
        self.followed.borrow_mut().remove(&group);
    }
}
