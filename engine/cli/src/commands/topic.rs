//! `weirline topic`: create, list, show, update, purge and delete topics.

use serde_json::Value;

use crate::admin::Admin;
use crate::change::Applied;
use crate::confirm::Consent;
use crate::connection::Connection;
use crate::output::{self, cell, counted, items};
use crate::values::{self, show_bytes, show_duration};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a topic, or apply the given settings if it exists
    #[command(visible_alias = "add")]
    Create {
        #[command(flatten)]
        topic: Topic,
        #[command(flatten)]
        settings: Settings,
    },
    /// List the topics
    #[command(visible_alias = "ls")]
    List,
    /// Show a topic's settings and partitions
    #[command(visible_aliases = ["describe", "info"])]
    Show(Topic),
    /// Change the given settings and keep the others
    Update {
        #[command(flatten)]
        topic: Topic,
        #[command(flatten)]
        settings: Settings,
    },
    /// Delete a topic's events, settled or not, and keep all else; on a terminal it asks first
    Purge {
        #[command(flatten)]
        topic: Topic,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete a topic with its events and subscriptions; on a terminal it asks first if there are events
    #[command(visible_alias = "rm")]
    Delete {
        #[command(flatten)]
        topic: Topic,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(clap::Args)]
struct Topic {
    /// The topic's name
    #[arg(value_parser = values::name)]
    name: String,
}

#[derive(clap::Args)]
struct Settings {
    /// The number of partitions, which can be raised later and never lowered [default: 8]
    #[arg(long, value_name = "N")]
    partitions: Option<u32>,
    /// Copies of each partition [default: 3, or as many as there are nodes]
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// How long events are kept, or `none` for no limit [default: 7d]
    #[arg(long, value_name = "DURATION", value_parser = values::duration_ms_or_none)]
    retention: Option<Value>,
    /// How much the topic may store, such as 10GiB [default: none]
    #[arg(long, value_name = "SIZE", value_parser = values::bytes_or_none)]
    retention_bytes: Option<Value>,
    /// How long events stay on the disks before they are in the archive alone, or `none` to archive no more [default: none]
    #[arg(long, value_name = "DURATION", value_parser = values::duration_ms_or_none)]
    local_retention: Option<Value>,
    /// What happens at --retention-bytes while old events are unsettled [default: reject]
    #[arg(long, value_parser = ["reject", "drop_oldest"])]
    on_full: Option<String>,
    /// How long a repeated source and id counts as a duplicate [default: 0, off]
    #[arg(long, value_name = "DURATION", value_parser = values::duration_ms)]
    dedup_window: Option<u64>,
    /// Attributes that every event must have, separated by commas; '' for none
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    required_attributes: Option<Vec<String>>,
    /// How a key chooses its partition: murmur2 as most Kafka clients do, crc32 as librdkafka does [default: xxh3]
    #[arg(long, value_name = "HASH", value_parser = ["xxh3", "murmur2", "crc32"])]
    key_hash: Option<String>,
    /// Keep each key's last event for good, and remove its earlier ones [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    compact: Option<bool>,
    /// How long a deletion stays once compaction has removed its key's values [default: 1d]
    #[arg(long, value_name = "DURATION", value_parser = values::duration_ms)]
    delete_retention: Option<u64>,
    /// Compaction leaves younger events alone [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration_ms)]
    compact_after: Option<u64>,
    /// Let retention delete from a compacted topic, a key's last event too [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    expire_keys: Option<bool>,
}

impl Settings {
    fn body(self) -> Value {
        let without_blanks =
            |names: Vec<String>| names.iter().map(|name| name.trim()).filter(|name| !name.is_empty()).collect();
        values::given([
            ("partitions", self.partitions.map(Value::from)),
            ("replicas", self.replicas.map(Value::from)),
            ("retention_ms", self.retention),
            ("retention_bytes", self.retention_bytes),
            ("local_retention_ms", self.local_retention),
            ("on_full", self.on_full.map(Value::from)),
            ("key_hash", self.key_hash.map(Value::from)),
            ("compact", self.compact.map(Value::from)),
            ("delete_retention_ms", self.delete_retention.map(Value::from)),
            ("compact_after_ms", self.compact_after.map(Value::from)),
            ("expire_keys", self.expire_keys.map(Value::from)),
            ("dedup_window_ms", self.dedup_window.map(Value::from)),
            ("required_attributes", self.required_attributes.map(without_blanks)),
        ])
    }
}

pub fn path(topic: &str) -> String {
    format!("/v1/topics/{topic}")
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&arguments.connection)?;
    match arguments.action {
        Action::Create { topic: Topic { name }, settings } => {
            let change = Applied::create(&admin, &path(&name), settings.body())?;
            admin.print(&change.answer, |topic| {
                let partitions = counted(topic["partitions"].as_u64().unwrap_or(0), "partition");
                if change.answer.created {
                    format!("Created topic {name} with {partitions}")
                } else {
                    format!("Topic {name} already exists, with {partitions}; {}", describe_change(&change, topic))
                }
            })
        }
        Action::List => admin.print(&admin.get("/v1/topics")?, |list| describe_list(&list["topics"])),
        Action::Show(Topic { name }) => admin.print(&admin.get(&path(&name))?, describe),
        Action::Update { topic: Topic { name }, settings } => {
            let change = Applied::update(&admin, &path(&name), settings.body())?;
            admin.print(&change.answer, |topic| format!("Topic {name}: {}", describe_change(&change, topic)))
        }
        Action::Purge { topic: Topic { name }, consent } => {
            consent.obtain_for("Purge it?", || Ok(events_in(&admin.get(&path(&name))?.json()?)))?;
            let answer = admin.post(&format!("{}/purge", path(&name)), &serde_json::json!({}))?;
            admin.print(&answer, |done| {
                format!("Purged {} from topic {name}", counted(done["purged"].as_u64().unwrap_or(0), "event"))
            })
        }
        Action::Delete { topic: Topic { name }, consent } => {
            consent.obtain(|| Ok(events_in(&admin.get(&path(&name))?.json()?)))?;
            admin.print(&admin.delete(&path(&name))?, |_| format!("Deleted topic {name}"))
        }
    }
}

fn describe_change(change: &Applied, topic: &Value) -> String {
    let remarks = [
        ("partitions", "Producers and consumers follow by themselves. Those of release 0.1.0 must open a new producer"),
        ("replicas", "Replicas are added or dropped in the background; `weirline cluster wait` waits for that"),
        ("key_hash", "Keys now go to other partitions, so order holds for each partition and no longer for each key"),
        ("compact", "While `compact` is on, retention deletes nothing unless `expire_keys` is on too"),
        ("required_attributes", "Events that are stored already are not checked"),
        ("dedup_window_ms", "The window does not learn of events that were stored before, or that it has forgotten"),
    ];
    let remarks = remarks.into_iter().filter(|(setting, _)| change.altered(topic, setting));
    remarks.fold(change.of_settings(topic), |text, (_, remark)| format!("{text}\n{remark}"))
}

/// `None` if the topic is known to be empty.
fn events_in(topic: &Value) -> Option<String> {
    let count = |state: &Value| Some(state["end_offset"].as_u64()?.saturating_sub(state["start_offset"].as_u64()?));
    let name = cell(&topic["name"]);
    match items(&topic["partition_states"]).iter().map(count).sum::<Option<u64>>() {
        Some(0) => None,
        Some(events) => Some(format!("Topic {name} holds {}", counted(events, "event"))),
        None => Some(format!("Topic {name} may hold events; some of its partitions do not answer")),
    }
}

fn keeps_keys(topic: &Value) -> bool {
    topic["compact"] == true && topic["expire_keys"] != true
}

fn describe_compaction(topic: &Value) -> String {
    if topic["compact"] != true {
        return "off".to_owned();
    }
    let (after, deletions) = (show_duration(&topic["compact_after_ms"]), show_duration(&topic["delete_retention_ms"]));
    let keys = if keeps_keys(topic) { "whatever the retention" } else { "until retention deletes it" };
    format!("after {after}; a key's last event stays {keys}, and a deletion for {deletions}")
}

fn describe_list(topics: &Value) -> String {
    let row = |topic: &Value| {
        [
            cell(&topic["name"]),
            cell(&topic["partitions"]),
            cell(&topic["replicas"]),
            if keeps_keys(topic) { "compact".to_owned() } else { show_duration(&topic["retention_ms"]) },
            show_bytes(&topic["retention_bytes"]),
        ]
    };
    output::table(["name", "partitions", "replicas", "retention", "retention_bytes"], items(topics).iter().map(row))
}

fn describe(topic: &Value) -> String {
    let settings = [
        ("Name", cell(&topic["name"])),
        ("Partitions", cell(&topic["partitions"])),
        ("Replicas", cell(&topic["replicas"])),
        ("Retention", show_duration(&topic["retention_ms"])),
        ("Retention bytes", show_bytes(&topic["retention_bytes"])),
        ("Local retention", show_duration(&topic["local_retention_ms"])),
        ("On full", cell(&topic["on_full"])),
        ("Compaction", describe_compaction(topic)),
        ("Dedup window", show_duration(&topic["dedup_window_ms"])),
        ("Required attributes", cell(&topic["required_attributes"])),
        ("Schemas for", cell(&topic["schemas"].as_object().into_iter().flat_map(|it| it.keys().cloned()).collect())),
        ("Key hash", cell(&topic["key_hash"])),
        ("Order", format!("for each {}", cell(&topic["order"]))),
    ];
    let link = topic.get("link").map(|link| ("Mirror of link", cell(link)));
    let settings = output::properties(settings.into_iter().chain(link));
    let columns = ["partition", "leader", "replicas", "start_offset", "end_offset"];
    let states = &topic["partition_states"];
    let table = if states[0]["archived_bytes"].is_null() {
        output::table_of(columns, states)
    } else {
        let [partition, leader, replicas, start, end] = columns;
        output::table_of([partition, leader, replicas, start, "local_start_offset", end, "archived_bytes"], states)
    };
    format!("{settings}\n\n{table}")
}
