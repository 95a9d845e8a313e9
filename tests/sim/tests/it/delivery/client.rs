//! A client of one subscription of the topic `t`, at one core, whose calls run the world until they are answered.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use weirline_broker::delivery::{
    AttachRequest, DeadLetter, Deliveries, DeliveryRange, Reach, SettleStatus, Settlement, SubscriptionView,
};
use weirline_broker::{Broker, Code, Context, Problem};
use weirline_record::{Event, EventBuilder, Limits};
use weirline_sim::{Task, World};

pub const NACK: Settlement = Settlement::Nack { delay_ms: None, reason: None };

pub fn parse<T: DeserializeOwned>(request: Value) -> T {
    serde_json::from_str(&request.to_string()).unwrap()
}

/// Events whose id and key are their number.
pub fn events(numbers: std::ops::Range<u32>, event_type: &str) -> Vec<Event> {
    let event = |id: String| {
        EventBuilder::new(&id, "/test", event_type).attribute("partitionkey", &*id).build(&Limits::default()).unwrap()
    };
    numbers.map(|number| event(number.to_string())).collect()
}

pub fn ranges(deliveries: &Deliveries) -> Vec<DeliveryRange> {
    deliveries.runs.iter().flat_map(|run| run.iter().map(|(range, _)| range)).collect()
}

/// The events' numbers, sorted.
pub fn numbers(deliveries: &Deliveries) -> Vec<u32> {
    let events = deliveries.runs.iter().flat_map(|run| run.events.iter());
    let mut numbers: Vec<u32> = events.map(|event| event.id().parse().unwrap()).collect();
    numbers.sort_unstable();
    numbers
}

#[track_caller]
pub fn redirect<T: std::fmt::Debug>(answer: Result<T, Problem>) -> u32 {
    let problem = answer.unwrap_err();
    assert_eq!(problem.code, Code::Redirect, "{problem}");
    problem.redirect.unwrap().node.0
}

#[derive(Clone, Copy)]
pub struct Client<'a> {
    pub world: &'a World,
    pub node: u32,
    pub core: u16,
    /// Of the subscription: `t`, or a pattern.
    pub topic: &'static str,
    pub name: &'static str,
    pub subscriber: Option<&'static str>,
    /// How long its streams hold deliveries before they ack.
    pub work: Duration,
}

impl<'a> Client<'a> {
    /// Makes the topic, and the subscription `s`.
    pub fn new(world: &'a World, topic: Value, subscription: Value) -> Client<'a> {
        let client = Client { world, node: 1, core: 0, topic: "t", name: "s", subscriber: None, work: Duration::ZERO };
        client.call(async move |broker, context| broker.topics().put(&context, "t", parse(topic)).await).unwrap();
        client.put(subscription).unwrap();
        client
    }

    /// Makes the subscription `s` over the topics that match `pattern`.
    pub fn over(world: &'a World, pattern: &'static str, mut subscription: Value) -> Client<'a> {
        let client =
            Client { world, node: 1, core: 0, topic: pattern, name: "s", subscriber: None, work: Duration::ZERO };
        subscription["topics"] = pattern.into();
        client.put(subscription).unwrap();
        client
    }

    pub fn at(self, node: u32) -> Client<'a> {
        Client { node, ..self }
    }

    pub fn named(self, subscriber: &'static str) -> Client<'a> {
        Client { subscriber: Some(subscriber), ..self }
    }

    #[track_caller]
    pub fn call<T: 'static>(self, call: impl AsyncFnOnce(Broker, Context) -> T + 'static) -> T {
        self.world.call(self.node, self.core, call)
    }

    pub fn put(self, request: Value) -> Result<(SubscriptionView, bool), Problem> {
        let (topic, name) = (self.topic, self.name);
        self.call(async move |broker, context| broker.subscriptions().put(&context, topic, name, parse(request)).await)
    }

    pub fn put_subscriber(self, request: Value) -> Result<bool, Problem> {
        let (topic, name, id) = (self.topic, self.name, self.subscriber.unwrap());
        self.call(async move |broker, context| {
            Ok(broker.subscriptions().put_subscriber(&context, topic, name, id, parse(request)).await?.1)
        })
    }

    pub fn view(self) -> SubscriptionView {
        let (topic, name) = (self.topic, self.name);
        self.call(async move |broker, context| broker.subscriptions().get(&context, topic, name).await).unwrap()
    }

    pub fn holders(self) -> Vec<Option<u32>> {
        self.view().cursors.iter().map(|cursor| cursor.holder.map(|node| node.0)).collect()
    }

    pub fn publish(self, events: Vec<Event>) {
        self.call(async move |broker, context| broker.publisher().publish(&context, "t", events).await).unwrap();
    }

    pub fn start_pull(self, max: u32, wait_ms: u64) -> Task<Result<Deliveries, Problem>> {
        let (topic, name, request) =
            (self.topic, self.name, json!({"subscriber": self.subscriber, "max": max, "wait_ms": wait_ms}));
        self.world.spawn_on(self.node, self.core, async move |broker, context| {
            broker.consumers().pull(&context, topic, name, parse(request)).await
        })
    }

    pub fn try_pull(self, max: u32, wait_ms: u64) -> Result<Deliveries, Problem> {
        self.world.finish(self.start_pull(max, wait_ms)).unwrap()
    }

    /// All that there is, without waiting.
    #[track_caller]
    pub fn pull(self) -> Deliveries {
        self.try_pull(10_000, 0).unwrap()
    }

    pub fn start_settle(
        self,
        ranges: &[DeliveryRange],
        settlement: Settlement,
    ) -> Task<Result<Vec<SettleStatus>, Problem>> {
        let (topic, name, ranges) = (self.topic, self.name, ranges.to_vec());
        let settle = async move |broker: Broker, context| {
            broker.consumers().settle(&context, topic, name, ranges, settlement).await
        };
        self.world.spawn_on(self.node, self.core, settle)
    }

    pub fn settle(self, ranges: &[DeliveryRange], settlement: Settlement) -> Result<Vec<SettleStatus>, Problem> {
        self.world.finish(self.start_settle(ranges, settlement)).unwrap()
    }

    #[track_caller]
    pub fn ack(self, ranges: &[DeliveryRange]) {
        assert_eq!(self.settle(ranges, Settlement::Ack).unwrap(), vec![SettleStatus::Ok; ranges.len()]);
    }

    /// Pulls and acks all that there is, and gives the events' numbers.
    #[track_caller]
    pub fn consume(self) -> Vec<u32> {
        let deliveries = self.pull();
        self.ack(&ranges(&deliveries));
        numbers(&deliveries)
    }

    pub fn seek(self, request: Value) -> Result<(), Problem> {
        let (topic, name) = (self.topic, self.name);
        self.call(async move |broker, context| {
            broker.subscriptions().seek(&context, topic, name, parse(request)).await.map(drop)
        })
    }

    /// Reads every page.
    pub fn dead_letters(self) -> Vec<DeadLetter> {
        let (topic, name) = (self.topic, self.name);
        self.call(async move |broker, context| {
            let (mut letters, mut after) = (Vec::new(), None);
            loop {
                let page = broker
                    .dead_letters()
                    .list(&context, topic, name, parse(json!({"max": 2, "after": after})))
                    .await
                    .unwrap();
                letters.extend(page.dead_letters);
                after = page.next;
                if after.is_none() {
                    return letters;
                }
            }
        })
    }

    pub fn replay(self, selection: Value) -> u64 {
        let (topic, name) = (self.topic, self.name);
        self.call(async move |broker, context| {
            broker.dead_letters().replay(&context, topic, name, parse(selection)).await
        })
        .unwrap()
        .replayed
    }

    /// Attaches a consumer that acks all it gets, and reports each event's number. It ends at the first error.
    pub fn stream(self, report: impl Fn(u32) + 'static) -> Task<Result<(), Problem>> {
        let (topic, name, request) = (
            self.topic,
            self.name,
            AttachRequest { subscriber: self.subscriber.map(Into::into), reach: Reach::EveryNode, prefetch: None },
        );
        let work = self.work;
        self.world.spawn_on(self.node, self.core, async move |broker, context| {
            let consumer = broker.consumers().attach(&context, topic, name, request).await?;
            loop {
                let deliveries = consumer.next(5, usize::MAX).await?;
                numbers(&deliveries).into_iter().for_each(&report);
                broker.runtime().sleep(work).await;
                consumer.settle(ranges(&deliveries), Settlement::Ack).await?;
            }
        })
    }
}
