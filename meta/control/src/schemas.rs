//! A topic's JSON Schemas, one for each event type. Here they are only text: the proposer has judged them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_record::{KeyHash, TenantId, TopicId};

use crate::{Outcome, Refusal, State};

pub const SCHEMA_BYTES: usize = 64 << 10;
pub const SCHEMAS_PER_TOPIC: usize = 256;
/// Every core holds them all.
pub const SCHEMA_BYTES_PER_TENANT: usize = 8 << 20;

/// By event type.
pub type Schemas = BTreeMap<String, Schema>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    /// From 1.
    pub version: u32,
    pub text: Arc<str>,
}

impl Schema {
    pub fn fingerprint(&self) -> u64 {
        KeyHash::of(&self.text).0
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SchemaChange {
    pub topic: TopicId,
    pub event_type: String,
    /// The fingerprint of the schema that the proposer has compared this one with, if there was one.
    pub replaces: Option<u64>,
    /// `None` deletes it.
    pub text: Option<Arc<str>>,
}

fn bytes_of(schemas: &Schemas) -> usize {
    schemas.iter().map(|(event_type, schema)| event_type.len() + schema.text.len()).sum()
}

/// Refuses another cluster's schemas for the topic `name`, if they are beyond the limits.
pub(crate) fn check_copied(state: &State, tenant: TenantId, name: &str, schemas: &Schemas) -> Result<(), Refusal> {
    let others: usize =
        state.topics.of_tenant(tenant).filter(|it| it.name != name).map(|it| bytes_of(&it.schemas)).sum();
    let fits = schemas.len() <= SCHEMAS_PER_TOPIC
        && schemas.values().all(|schema| schema.text.len() <= SCHEMA_BYTES)
        && (schemas.is_empty() || others + bytes_of(schemas) <= SCHEMA_BYTES_PER_TENANT);
    fits.then_some(()).ok_or(Refusal::TooManySchemas)
}

pub(crate) fn apply(state: &mut State, change: SchemaChange) -> Result<Outcome, Refusal> {
    let SchemaChange { topic: id, event_type, replaces, text } = change;
    let topic = state.topics.get(id).ok_or(Refusal::NoSuchTopic)?;
    if state.is_filling(id) {
        return Err(if state.restores_alone(id) { Refusal::RestoringTopic } else { Refusal::Restoring });
    }
    let old = topic.schemas.get(&event_type);
    if old.map(Schema::fingerprint) != replaces {
        return Err(Refusal::Changed);
    }
    let Some(text) = text else {
        state.topics.topic_mut(id).schemas.remove(&event_type);
        return Ok(Outcome::Done);
    };
    let used: usize = state.topics.of_tenant(topic.tenant).map(|topic| bytes_of(&topic.schemas)).sum();
    let freed = old.map_or(0, |old| event_type.len() + old.text.len());
    let added = event_type.len() + text.len();
    if (old.is_none() && topic.schemas.len() >= SCHEMAS_PER_TOPIC)
        || (added > freed && used + added - freed > SCHEMA_BYTES_PER_TENANT)
    {
        return Err(Refusal::TooManySchemas);
    }
    let version = old.map_or(1, |old| old.version.saturating_add(1));
    state.topics.topic_mut(id).schemas.insert(event_type, Schema { version, text });
    Ok(Outcome::Done)
}
