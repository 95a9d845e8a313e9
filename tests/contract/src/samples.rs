//! The numbered events and the requests that the cases send.

use serde::de::DeserializeOwned;
use serde_json::Value;
use weirline_broker::delivery::DeliveryRange;
use weirline_record::{Data, Event, EventBuilder, Limits};

pub fn request<T: DeserializeOwned>(fields: Value) -> T {
    serde_json::from_str(&fields.to_string()).expect("a valid request")
}

pub fn key(number: u32) -> String {
    format!("key-{}", number % 7)
}

/// Sizes run from nothing to several blocks, so that events straddle blocks and segments.
pub fn event(number: u32) -> Event {
    let (id, key) = (number.to_string(), key(number));
    let data: Vec<u8> = (0..number % 10 * 1500).map(|at| (at ^ number) as u8).collect();
    let builder = EventBuilder::new(&id, "/contract", "case").attribute("partitionkey", &*key);
    builder.data(Data::Binary(&data)).build(&Limits::default()).expect("a valid event")
}

/// A delivery: the event's number, and what settles it.
pub type Taken = (u32, DeliveryRange);

pub fn numbers(taken: &[Taken]) -> Vec<u32> {
    taken.iter().map(|(number, _)| *number).collect()
}
