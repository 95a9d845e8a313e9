//! The parameters of paths and queries, and the request headers. A route names those that it takes.

use serde_json::{Map, Value, json};

use self::Kind::{Name, Number, OneOf, Pattern, Text};
use self::Place::{Header, Needed, Path, Query};

const U32: u64 = u32::MAX as u64;

#[derive(Clone, Copy)]
enum Place {
    Path,
    Query,
    /// In the query, and not optional.
    Needed,
    Header,
}

#[derive(Clone, Copy)]
enum Kind {
    Text,
    Name,
    Pattern(&'static str),
    /// The first is the default.
    OneOf(&'static [&'static str]),
    /// The least and the most.
    Number(u64, u64),
}

#[rustfmt::skip]
const PARAMETERS: &[(&str, Place, Kind, &str)] = &[
    ("topic", Path, Name, "The topic."),
    ("agent", Path, Name, "The agent. Its grants are those on `a2a.` and its name."),
    ("link", Path, Name, "The link. Changing it takes the manage, publish and consume grants on all its topics."),
    ("task", Path, Text, "The task."),
    ("subscription", Path, Name, "The subscription."),
    ("id", Path, Name, "The subscriber."),
    ("tenant", Path, Name, "The tenant."),
    ("token", Path, Pattern("^[0-9a-f]{16}$"), "The token's id, not its secret."),
    ("partition", Path, Number(0, U32), "The partition, from 0."),
    ("node", Path, Number(0, U32), "The node's id."),
    ("correlationid", Path, Text, "The value that a flow's events share, percent-encoded."),
    ("key", Path, Text, "A `partitionkey`, percent-encoded."),
    ("script", Path, Text, "A file's name, such as `main.js`."),
    ("replay", Path, Number(1, u64::MAX), "The replay's id."),
    ("source_topic", Path, Name, "The topic that the event is from."),
    ("event_offset", Path, Number(0, u64::MAX), "The event's offset in its partition."),
    ("dedup", Query, OneOf(&["id", "content"]),
        "What the dedup window takes for a repeat: the same `source` and `id`, or the same in every attribute and \
         the data."),
    ("event_type", Path, Text, "The events' `type`, percent-encoded."),
    ("force", Query, OneOf(&["false", "true"]), "Store a schema that would refuse data which the present one takes."),
    ("dry_run", Query, OneOf(&["false", "true"]), "Give the answer, and change nothing."),
    ("A2A-Version", Query, Text, "`1.0`. A call needs it here, or in the header of this name."),
    ("log", Needed, Pattern("^[0-9]+-[0-9]+$"),
        "A partition, as the snapshot numbers it: the topic's id, a hyphen, and the partition."),
    ("until", Needed, Number(0, u64::MAX), "The offset at which the snapshot says that the partition ends."),
    ("backup", Query, Number(0, u64::MAX), "A random id for the backup, so that a repeat begins no second one."),
    ("rewrites", Query, Number(0, u64::MAX), "Refuse with 412 if the partition has been compacted since the snapshot."),
    ("as", Query, Name, "The name to give the topic. By default it keeps its own."),
    ("topic_id", Query, Number(0, u64::MAX), "Finish the restore of one topic: the id that its beginning gave it."),
    ("producer", Query, Pattern("^.{1,128}$"),
        "A random name of the sender's choice. With `sequence`, a repeat of the request stores nothing twice."),
    ("sequence", Query, Number(0, (1 << 43) - 1),
        "Higher for each new request of the `producer`, and the same for a repeat."),
    ("offset", Query, Number(0, u64::MAX), "Where to start. By default, at the oldest stored event."),
    ("max", Query, Number(1, U32), "The most to return. 100 by default, or 1,000 in a trace."),
    ("subscriber", Query, Name, "The subscriber, in `broadcast` and `multicast` mode."),
    ("timeout_ms", Query, Number(1, 300_000), "How long to wait for the reply. 30 s by default."),
    ("prefetch", Query, Number(1, U32),
        "The most deliveries that the stream has open. Without it the window follows how fast they are settled."),
    ("query_id", Query, Text, "The event's `id`. A look-up and a cancellation need it."),
    ("source", Query, Text, "The event's `source`. For a scheduled event it goes with `id`."),
    ("event_id", Query, Text, "Only the dead letters whose event has this `id`."),
    ("order", Query, OneOf(&["offset", "newest", "oldest"]),
        "By subscriber, partition and offset, or by `sequence`. With `search` or `reason`, `newest` is the default."),
    ("after", Query, Text, "The `next` of the page before. In a history, another page's `newer`, or 0 for the oldest."),
    ("before", Query, Text, "The `older` of another page."),
    ("search", Query, Text, "Only what holds this text, in either case: in a name, a reason, an attribute or the data."),
    ("reason", Query, Text, "Only the dead letters whose reason has this headline."),
    ("in_partition", Query, Number(0, U32), "Only this partition."),
    ("only", Query, OneOf(&["all", "troubled", "dead_letters"]),
        "`troubled` is what has lag, dead letters or a bad state. A figure that is unknown does not count as 0."),
    ("sort", Query, OneOf(&["worst", "name", "lag", "dead_letters", "events", "bytes"]),
        "`worst` is by state, lag and dead letters. The greatest figure comes first, and an unknown one before it."),
    ("skip", Query, Number(0, U32), "How many rows the pages before have had."),
    ("since", Query, Text, "In place of `offset`: start at the first event stored at or after this RFC 3339 time."),
    ("Weirline-Tenant", Header, Text,
        "With the admin token, the tenant to act in. It is audited. Any other credential may name only its own, \
         and a JWT of several tenants must."),
    ("WebHook-Request-Origin", Header, Text, "The sender's name. The answer repeats it in `WebHook-Allowed-Origin`."),
    ("ce-specversion", Header, Text, "Needed in binary mode."),
    ("ce-id", Header, Text, "Needed in binary mode."),
    ("ce-source", Header, Text, "Needed in binary mode."),
    ("ce-type", Header, Text, "Needed in binary mode."),
    ("ce-subject", Header, Text, "In binary mode, any attribute is sent like this, percent-encoded."),
    ("ce-partitionkey", Header, Text, "In binary mode: events with one key stay in order."),
    ("If-Match", Header, Text,
        "The `ETag` of a GET, or `*` for any. Nothing changes unless the settings still have it."),
    ("If-None-Match", Header, Text, "With `*`, a PUT only creates."),
];

/// What a query parameter is listed under, since one of the path may have its name.
pub(super) fn key_in_query(name: &str) -> &str {
    if name == "id" { "query_id" } else { name }
}

pub(super) fn all() -> Map<String, Value> {
    let describe = |&(name, place, kind, description): &(&str, Place, Kind, &str)| {
        let (place, required) = match place {
            Path => ("path", true),
            Query => ("query", false),
            Needed => ("query", true),
            Header => ("header", false),
        };
        let schema = match kind {
            Text => json!({"type": "string"}),
            Name => json!({"type": "string", "pattern": "^[A-Za-z0-9][A-Za-z0-9._-]{0,199}$"}),
            Pattern(pattern) => json!({"type": "string", "pattern": pattern}),
            OneOf(values) => json!({"type": "string", "enum": values, "default": values[0]}),
            Number(least, u64::MAX) => json!({"type": "integer", "minimum": least}),
            Number(least, most) => json!({"type": "integer", "minimum": least, "maximum": most}),
        };
        let parameter = json!({"name": name.strip_prefix("query_").unwrap_or(name), "in": place, "required": required, "description": description, "schema": schema});
        (name.to_owned(), parameter)
    };
    PARAMETERS.iter().map(describe).collect()
}
