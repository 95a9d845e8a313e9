//! The HTTP API, on real processes. Every answer that [`Api`] gets is checked against the node's OpenAPI document.

mod api;
mod attempts;
mod cluster;
mod dead_letters;
mod delivery;
mod editing;
mod errors;
mod http2;
mod limits;
mod openapi;
mod producers;
mod publish;
mod raw;
mod raw2;
mod routes;
mod senders;
mod stream;

use api::{Api, field, ids};

const TOPIC: &str = "/v1/topics/orders";
const EVENTS: &str = "/v1/topics/orders/events";
const SUBSCRIPTION: &str = "/v1/topics/orders/subscriptions/billing";
const STRUCTURED: (&str, &str) = ("content-type", "application/cloudevents+json");
const BATCH: (&str, &str) = ("content-type", "application/cloudevents-batch+json");
