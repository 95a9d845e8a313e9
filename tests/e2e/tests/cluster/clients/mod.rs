//! Clients that keep a cluster busy over HTTP and through the SDK, and write down all that they ask and are told.
//!
//! Each node has an HTTP publisher and an HTTP consumer of its own, as behind a load balancer. The SDK has one
//! producer and one consumer, which find their way by themselves. The two kinds of consumer have a subscription each.

mod http;
mod record;
mod sdk;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use serde_json::{Value, json};
use weirline_e2e::{Http, Node, wait_for};
use weirline_sim::history::History;

pub use self::http::{Endpoint, Open};
pub use self::record::Record;

pub const TOPIC: &str = "/v1/topics/t";
/// Each look at the health asks every node, which would slow the recovery that it waits for.
const HEALTH_PAUSE: Duration = Duration::from_millis(300);

/// The two ways in and out. As a number it is the subscriber in the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Http,
    Sdk,
}

impl Via {
    pub const BOTH: [Via; 2] = [Via::Http, Via::Sdk];

    fn name(self) -> &'static str {
        ["http", "sdk"][self as usize]
    }

    /// The path of its subscription.
    pub fn subscription(self) -> String {
        format!("{TOPIC}/subscriptions/{}", self.name())
    }
}

pub struct Plan {
    pub partitions: u32,
    /// The time between a publisher's rounds of one event for each partition, and after a refused pull.
    pub pace: Duration,
    /// After this the SDK gives an event up.
    pub publish_deadline: Duration,
    /// The settings of the subscriptions, in the order of [`Via`].
    pub subscriptions: [Value; 2],
}

pub struct Clients {
    pub record: Arc<Record>,
    publishers: Vec<JoinHandle<()>>,
    consumers: Vec<JoinHandle<()>>,
}

impl Clients {
    /// Makes the topic and the subscriptions, and starts every client.
    pub fn start(nodes: &[Node], plan: Plan) -> Clients {
        insist(&nodes[0], "PUT", TOPIC, &json!({ "partitions": plan.partitions }));
        let made = |via: Via| insist(&nodes[0], "PUT", &via.subscription(), &plan.subscriptions[via as usize]);
        let record = Arc::new(Record::new(&Via::BOTH.map(made), plan));
        let servers: Vec<String> = nodes.iter().map(Node::url).collect();
        let mut clients = Clients { record, publishers: Vec::new(), consumers: Vec::new() };
        let (record, seeds) = (clients.record.clone(), servers.clone());
        clients.publishers.push(std::thread::spawn(move || sdk::block_on(sdk::publish(seeds, record))));
        let record = clients.record.clone();
        clients.consumers.push(std::thread::spawn(move || sdk::block_on(sdk::consume(servers, record))));
        // The HTTP consumers gather where the first pull went. Beside the SDK's consumer, one fault strikes both.
        wait_for("an HTTP consumer to join the SDK's", || {
            let holder = clients.endpoint(&nodes[0]).look(Via::Sdk)?[0].holder?;
            let endpoint = clients.endpoint(nodes.iter().find(|node| node.id() == holder)?);
            let open = endpoint.pull(Via::Http, 1).ok()?;
            (open.is_empty() || endpoint.ack(Via::Http, &open).is_ok()).then_some(())
        });
        nodes.iter().for_each(|node| clients.add(node));
        clients
    }

    /// Gives a node its HTTP clients.
    pub fn add(&mut self, node: &Node) {
        let start = |work: fn(&Endpoint)| {
            let endpoint = self.endpoint(node);
            std::thread::spawn(move || work(&endpoint))
        };
        let (publisher, consumers) = (start(Endpoint::publish), [start(Endpoint::consume), start(Endpoint::observe)]);
        self.publishers.push(publisher);
        self.consumers.extend(consumers);
    }

    /// For the caller's own requests, which go into the history too.
    pub fn endpoint(&self, node: &Node) -> Endpoint {
        Endpoint::new(node, self.record.clone())
    }

    /// Stops publishing, lets the consumers finish, reads the log through `node`, and judges the history.
    #[track_caller]
    pub fn finish(&mut self, node: &Node) -> History {
        self.record.publishing.store(false, Relaxed);
        self.publishers.drain(..).for_each(|thread| thread.join().unwrap());
        let endpoint = self.endpoint(node);
        // A publish that got no answer may be stored at any time, so the ends are compared after the scan.
        let scans = wait_for("every event to be settled", || {
            let floors = [endpoint.look(Via::Http)?, endpoint.look(Via::Sdk)?];
            let scans = (0..self.record.plan.partitions).map(|partition| endpoint.scan(partition));
            let scans: Vec<_> = scans.collect::<Option<_>>()?;
            let ends = || scans.iter().map(|scan| scan.events.len() as u64);
            floors.iter().all(|cursors| cursors.iter().map(|seen| seen.floor).eq(ends())).then_some(scans)
        });
        self.record.consuming.store(false, Relaxed);
        self.consumers.drain(..).for_each(|thread| thread.join().unwrap());
        self.record.judge(scans)
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.record.publishing.store(false, Relaxed);
        self.record.consuming.store(false, Relaxed);
    }
}

/// Repeats a request until it succeeds, and gives the answer.
#[track_caller]
pub fn insist(node: &Http, method: &str, path: &str, body: &Value) -> Value {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    wait_for(&format!("{method} {path} to succeed"), || {
        let answer = node.try_send(method, path, &[], body.as_bytes()).ok().filter(|answer| answer.status != 503)?;
        assert!(answer.status < 300, "{}", answer.text());
        Some(answer.json())
    })
}

/// Waits until the cluster's health, as `node` finds it, is `wanted`.
#[track_caller]
pub fn await_health(node: &Http, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
    wait_for(what, || {
        let health = Some(insist(node, "GET", "/v1/cluster/health", &Value::Null)).filter(&wanted);
        health.or_else(|| {
            std::thread::sleep(HEALTH_PAUSE);
            None
        })
    })
}

#[track_caller]
pub fn await_healthy(node: &Http) -> Value {
    await_health(node, "a healthy cluster", |health| health["healthy"] == true)
}
