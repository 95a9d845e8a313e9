//! A topic's settings under Kafka's names.

use kafka_protocol::ResponseError;
use serde::Serialize;
use serde::de::{DeserializeOwned, IntoDeserializer, value};
use weirline_broker::{DEFAULT_RETENTION_MS, OnFull, TopicRequest, TopicView};
use weirline_record::KeyHasher;

use crate::brokers;
use crate::call::Call;
use crate::errors::Refusal;

pub(super) const RETENTION_MS: &str = "retention.ms";
pub(super) const RETENTION_BYTES: &str = "retention.bytes";
const LOCAL_RETENTION_MS: &str = "local.retention.ms";
const CLEANUP_POLICY: &str = "cleanup.policy";
const DELETE_RETENTION_MS: &str = "delete.retention.ms";
const COMPACTION_LAG_MS: &str = "min.compaction.lag.ms";
const KEY_HASH: &str = "weirline.key.hash";
const ON_FULL: &str = "weirline.on.full";
const DEDUP_WINDOW_MS: &str = "weirline.dedup.window.ms";

/// These have one value here, and any other would be a promise that is not kept.
const FIXED: [(&str, &str); 2] =
    [("message.timestamp.type", "CreateTime"), ("unclean.leader.election.enable", "false")];

/// These tune Kafka's own storage and replication. They are taken, so that a team's scripts run, and have no effect.
const IGNORED: [&str; 15] = [
    "compression.type",
    "file.delete.delay.ms",
    "flush.messages",
    "flush.ms",
    "index.interval.bytes",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "min.cleanable.dirty.ratio",
    "min.insync.replicas",
    "preallocate",
    "remote.storage.enable",
    "segment.bytes",
    "segment.index.bytes",
    "segment.jitter.ms",
    "segment.ms",
];

const FROM_TOPIC: i8 = 1;
const FROM_NODE_FILE: i8 = 4;
const FROM_DEFAULT: i8 = 5;

pub(super) struct Config {
    pub name: &'static str,
    pub value: String,
    /// Kafka's number for where the value comes from.
    pub source: i8,
    pub is_fixed: bool,
}

impl Config {
    pub fn new<T: PartialEq + Serialize>(name: &'static str, value: T, default: T) -> Config {
        let source = if value == default { FROM_DEFAULT } else { FROM_TOPIC };
        Config { source, is_fixed: false, ..Config::fixed(name, value) }
    }

    fn fixed(name: &'static str, value: impl Serialize) -> Config {
        let value = serde_json::to_string(&value).expect("a number or a word serialises").replace('"', "");
        Config { name, value, source: FROM_DEFAULT, is_fixed: true }
    }

    /// Kafka's number for its type: a boolean, a long or a string.
    pub fn kind(&self) -> i8 {
        match (self.value.parse::<bool>(), self.value.parse::<i64>()) {
            (Ok(_), _) => 1,
            (_, Ok(_)) => 5,
            _ => 2,
        }
    }
}

pub(super) fn of_topic(call: &Call<'_>, topic: &TopicView) -> Vec<Config> {
    let limit = |limit: Option<u64>| limit.map_or(-1, |limit| limit.min(i64::MAX as u64) as i64);
    // Kafka's limit is for each partition.
    let retention_bytes = topic.retention_bytes.map(|bytes| bytes / u64::from(topic.partitions));
    let (defaults, policy) = (TopicView::defaults(), if topic.expire_keys { "compact,delete" } else { "compact" });
    let mut configs = vec![
        Config::new(CLEANUP_POLICY, if topic.compact { policy } else { "delete" }, "delete"),
        Config::new(DELETE_RETENTION_MS, topic.delete_retention_ms, defaults.delete_retention_ms),
        Config::new(COMPACTION_LAG_MS, topic.compact_after_ms, defaults.compact_after_ms),
        Config::new(RETENTION_MS, limit(topic.retention_ms), DEFAULT_RETENTION_MS as i64),
        Config::new(RETENTION_BYTES, limit(retention_bytes), -1),
        Config::new(KEY_HASH, topic.key_hash, KeyHasher::default()),
        Config::new(ON_FULL, topic.on_full, OnFull::default()),
        Config::new(DEDUP_WINDOW_MS, topic.dedup_window_ms, 0),
        Config::fixed("weirline.order", topic.order),
        Config::fixed("compression.type", "uncompressed"),
        Config::fixed("max.message.bytes", call.broker.limits().event_bytes),
        Config::fixed("min.insync.replicas", topic.replicas / 2 + 1),
    ];
    configs.extend(topic.local_retention_ms.map(|ms| Config::new(LOCAL_RETENTION_MS, limit(Some(ms)), -2)));
    configs.extend(FIXED.map(|(name, value)| Config::fixed(name, value)));
    configs
}

pub(super) fn of_broker(call: &Call<'_>) -> Vec<Config> {
    let protocol = match (call.broker.access().authenticates(), call.server.tls.is_some()) {
        (false, false) => "PLAINTEXT",
        (false, true) => "SSL",
        (true, false) => "SASL_PLAINTEXT",
        (true, true) => "SASL_SSL",
    };
    let listener =
        format!("{protocol}://{}", call.broker.directory().kafka_listener(brokers::own(call)).unwrap_or_default());
    vec![
        Config { source: FROM_NODE_FILE, ..Config::fixed("advertised.listeners", listener) },
        Config::fixed("auto.create.topics.enable", call.settings.auto_create_topics),
        Config::fixed("broker.id", brokers::id_of(brokers::own(call)).0),
        Config::fixed("connections.max.idle.ms", call.settings.idle_timeout_ms),
        Config::fixed("delete.topic.enable", true),
        Config::fixed("log.retention.ms", DEFAULT_RETENTION_MS),
        Config::fixed("message.max.bytes", call.broker.limits().event_bytes),
        Config::fixed("num.partitions", call.broker.topics().default_partitions()),
    ]
}

/// Gives a setting a value, or with `None` its default, in a request for a topic with this many `partitions`.
pub(super) fn set(request: &mut TopicRequest, partitions: u32, name: &str, value: Option<&str>) -> Result<(), Refusal> {
    let invalid = |rule: &str| Refusal::new(ResponseError::InvalidConfig, format!("{name:.100} {rule}"));
    let number = |default: i64| {
        value.map_or(Ok(default), |value| value.trim().parse()).map_err(|_| invalid("must be a whole number"))
    };
    let limit = |number: i64| u64::try_from(number).ok().map(|limit| limit.max(1));
    let duration = |default: u64| u64::try_from(number(default as i64)?).map_err(|_| invalid("must not be negative"));
    match name {
        RETENTION_MS => request.retention_ms = Some(limit(number(DEFAULT_RETENTION_MS as i64)?)),
        RETENTION_BYTES => {
            request.retention_bytes = Some(limit(number(-1)?).map(|bytes| bytes.saturating_mul(partitions.into())));
        }
        // Kafka's default, -2, stands for `retention.ms`.
        LOCAL_RETENTION_MS => request.local_retention_ms = Some(u64::try_from(number(-2)?).ok()),
        CLEANUP_POLICY => {
            let policies = Vec::from_iter(value.unwrap_or("delete").split(',').map(|it| it.trim().to_lowercase()));
            let has = |wanted: &str| policies.iter().any(|policy| policy == wanted);
            if !policies.iter().all(|policy| policy == "compact" || policy == "delete") {
                return Err(invalid("must be delete, compact, or both with a comma between"));
            }
            (request.compact, request.expire_keys) = (Some(has("compact")), Some(has("compact") && has("delete")));
        }
        DELETE_RETENTION_MS => request.delete_retention_ms = Some(duration(TopicView::defaults().delete_retention_ms)?),
        COMPACTION_LAG_MS => request.compact_after_ms = Some(duration(TopicView::defaults().compact_after_ms)?),
        DEDUP_WINDOW_MS => request.dedup_window_ms = Some(number(0)?.max(0) as u64),
        KEY_HASH => request.key_hash = Some(word(value).ok_or_else(|| invalid("must be xxh3, murmur2 or crc32"))?),
        ON_FULL => request.on_full = Some(word(value).ok_or_else(|| invalid("must be reject or drop_oldest"))?),
        _ => match FIXED.iter().find(|(fixed, _)| *fixed == name) {
            Some((_, only)) if value.is_some_and(|value| !value.trim().eq_ignore_ascii_case(only)) => {
                return Err(invalid(&format!("can only be {only} in Weirline")));
            }
            None if !IGNORED.contains(&name) => return Err(invalid("is not a topic setting that Weirline has")),
            _ => {}
        },
    }
    Ok(())
}

fn word<T: DeserializeOwned + Default>(value: Option<&str>) -> Option<T> {
    let read = |word: &str| T::deserialize(IntoDeserializer::<value::Error>::into_deserializer(word.trim())).ok();
    value.map_or_else(|| Some(T::default()), read)
}
