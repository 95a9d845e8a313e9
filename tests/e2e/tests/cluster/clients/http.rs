//! The HTTP clients of one node. They follow no redirect, so each answer is known to be that node's own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};
use weirline_broker::delivery::DeliveryRange;
use weirline_e2e::{Http, Node, Response};
use weirline_sim::history::{Cursor, CursorSeen, DeliveryId, Place, Scan};

use super::record::{Record, found};
use super::{TOPIC, Via};

/// The name of the one subscriber of each subscription. `load_balance` ignores it.
pub(super) const SUBSCRIBER: &str = "only";
const LOOK_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Endpoint {
    pub node: u32,
    http: Http,
    record: Arc<Record>,
}

/// A delivery that has not been acked yet.
#[derive(Clone)]
pub struct Open {
    pub id: DeliveryId,
    text: Value,
}

fn list<'a>(answer: &'a Value, member: &str) -> &'a [Value] {
    answer[member].as_array().unwrap_or_else(|| panic!("no {member} in {answer}"))
}

fn number(object: &Value, member: &str) -> u64 {
    object[member].as_u64().unwrap_or_else(|| panic!("no {member} in {object}"))
}

/// The body of a 200, or else the status, if there was one. No fault excuses any other than these.
fn accepted(answer: Result<Response, ureq::Error>) -> Result<Value, Option<u16>> {
    let answer = answer.map_err(|_| None)?;
    assert!(matches!(answer.status, 200 | 307 | 503), "{} {}", answer.status, answer.text());
    if answer.status == 200 { Ok(answer.json()) } else { Err(Some(answer.status)) }
}

impl Endpoint {
    pub(super) fn new(node: &Node, record: Arc<Record>) -> Endpoint {
        Endpoint { node: node.id(), http: Http::light(node.url()).without_redirects(), record }
    }

    pub(super) fn publish(&self) {
        while self.record.publishing.load(Relaxed) {
            let (numbers, events): (Vec<_>, Vec<_>) = self.record.begin_round(Via::Http).into_iter().unzip();
            if let Ok(answer) = self.http.try_publish("t", &events) {
                assert!(matches!(answer.status, 200 | 503), "{} {}", answer.status, answer.text());
                let answer = answer.json();
                for (at, event) in numbers.into_iter().enumerate() {
                    let result = &answer["results"][at];
                    if let Some(offset) = result["offset"].as_u64() {
                        self.record.stored(event, number(result, "partition") as u32, offset);
                    } else if answer["outcome"] == "rejected" || result["outcome"] == "rejected" {
                        self.record.rejected(event);
                    }
                }
            }
            sleep(self.record.plan.pace);
        }
    }

    pub(super) fn consume(&self) {
        while self.record.consuming.load(Relaxed) {
            match self.pull(Via::Http, 1000) {
                Ok(open) if open.is_empty() => {}
                Ok(open) => drop(self.ack(Via::Http, &open)),
                Err(_) => sleep(self.record.plan.pace),
            }
        }
    }

    pub(super) fn observe(&self) {
        while self.record.consuming.load(Relaxed) {
            for via in Via::BOTH {
                self.look(via);
            }
            sleep(LOOK_PAUSE);
        }
    }

    pub fn pull(&self, via: Via, max: u32) -> Result<Vec<Open>, Option<u16>> {
        let (asked, request) = (self.record.now(), json!({ "subscriber": SUBSCRIBER, "max": max, "wait_ms": 500 }));
        let answer = accepted(self.http.try_json("POST", &format!("{}/pull", via.subscription()), &request))?;
        let note = |delivery: &Value| {
            let text = delivery["delivery_id"].clone();
            let range = DeliveryRange::from_delivery_id(text.as_str().unwrap()).unwrap();
            let id = DeliveryId {
                cursor: Cursor { subscriber: via as usize, partition: number(delivery, "partition") as u32 },
                offset: number(delivery, "offset"),
                epoch: range.cursor.epoch.0,
                replay: range.replay,
                attempt: number(delivery, "attempt") as u32,
                round: range.round,
            };
            self.record.delivered(id, &delivery["event"], asked, self.node);
            Open { id, text }
        };
        Ok(list(&answer, "deliveries").iter().map(note).collect())
    }

    /// Asks once, and gives each delivery's status.
    pub fn ack(&self, via: Via, open: &[Open]) -> Result<Vec<Value>, Option<u16>> {
        let acks: Vec<usize> = open.iter().map(|open| self.record.begin_ack(open.id)).collect();
        let request = json!({ "delivery_ids": open.iter().map(|open| &open.text).collect::<Vec<_>>() });
        let answer = accepted(self.http.try_json("POST", &format!("{}/ack", via.subscription()), &request))?;
        let statuses: Vec<Value> = list(&answer, "results").iter().map(|result| result["status"].clone()).collect();
        for (ack, status) in acks.into_iter().zip(&statuses) {
            self.record.end_ack(ack, status == "ok", false);
        }
        Ok(statuses)
    }

    /// The subscription's cursors as this node knows them, by partition.
    pub fn look(&self, via: Via) -> Option<Vec<CursorSeen>> {
        let asked = self.record.now();
        let view = accepted(self.http.try_send("GET", &via.subscription(), &[], b"")).ok()?;
        let seen = |cursor: &Value| CursorSeen {
            cursor: Cursor { subscriber: via as usize, partition: number(cursor, "partition") as u32 },
            at: self.record.now(),
            epoch: number(cursor, "epoch"),
            holder: cursor["holder"].as_u64().map(|node| node as u32),
            floor: number(cursor, "offset"),
            fresh: false,
        };
        let cursors: Vec<CursorSeen> = list(&view, "cursors").iter().map(seen).collect();
        self.record.saw(self.node, asked, &cursors);
        Some(cursors).filter(|cursors| !cursors.is_empty())
    }

    pub(super) fn scan(&self, partition: u32) -> Option<Scan> {
        let start = Place { topic: 0, partition, offset: 0 };
        let mut scan = Scan { began: self.record.now(), start, events: Vec::new() };
        loop {
            let path = format!("{TOPIC}/partitions/{partition}/events?offset={}&max=1000", scan.events.len());
            let page = accepted(self.http.try_send("GET", &path, &[], b"")).ok()?;
            if list(&page, "events").is_empty() {
                return Some(scan);
            }
            for stored in list(&page, "events") {
                assert_eq!(stored["offset"], scan.events.len(), "offsets have no holes");
                scan.events.push(found(&stored["event"]));
            }
        }
    }
}
