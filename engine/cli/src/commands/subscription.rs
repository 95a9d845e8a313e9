//! `weirline subscription`: create, list, show, update, seek and delete a topic's subscriptions.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;
use weirline_broker::delivery::{MANY_TOPICS, is_pattern};

use super::{sink, topic};
use crate::admin::{Admin, Answer};
use crate::change::Applied;
use crate::confirm::Consent;
use crate::connection::Connection;
use crate::output::{self, cell, items};
use crate::values::{self, show_age, show_duration};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a subscription, or apply the given settings if it exists
    #[command(visible_alias = "add")]
    Create {
        #[command(flatten)]
        subscription: Subscription,
        /// Who gets each event, which cannot change later [default: load_balance]
        #[arg(long, value_parser = ["load_balance", "broadcast", "multicast"])]
        mode: Option<String>,
        /// earliest, latest, an RFC 3339 time, or 1h for an hour ago; it moves no cursor that exists [default: earliest]
        #[arg(long, value_name = "POSITION", value_parser = values::position)]
        start: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// List a topic's subscriptions and Kafka consumer groups with their lag
    #[command(visible_alias = "ls")]
    List {
        /// The topic's name, or '*' for the subscriptions over many topics
        #[arg(value_parser = values::name_or_pattern)]
        topic: String,
    },
    /// Show a subscription's settings, cursors and consumers
    #[command(visible_aliases = ["describe", "info"])]
    Show(Subscription),
    /// Change the given settings and keep the others
    Update {
        #[command(flatten)]
        subscription: Subscription,
        #[command(flatten)]
        settings: Settings,
    },
    /// Move the cursors, to read events again or to skip them
    Seek {
        #[command(flatten)]
        subscription: Subscription,
        #[command(flatten)]
        target: Target,
        /// Move this subscriber alone
        #[arg(long, value_name = "NAME", value_parser = values::name)]
        subscriber: Option<String>,
        #[command(flatten)]
        source: Source,
    },
    /// Delete a subscription with its cursors and dead letters; on a terminal it asks first if there are dead letters
    #[command(visible_alias = "rm")]
    Delete {
        #[command(flatten)]
        subscription: Subscription,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(clap::Args)]
pub struct Subscription {
    /// The topic's name, or a pattern such as 'orders.*' for a subscription over many topics
    #[arg(value_parser = values::name_or_pattern)]
    topic: String,
    /// The subscription's name
    #[arg(value_parser = values::name)]
    name: String,
}

impl Subscription {
    pub fn is_over_many(&self) -> bool {
        is_pattern(&self.topic)
    }

    pub fn path(&self) -> String {
        format!("{}/{}", collection(&self.topic), self.name)
    }

    /// The same, for a change: the path has no pattern, so one of this name over other topics is refused here.
    pub fn checked_path(&self, admin: &Admin) -> anyhow::Result<String> {
        if self.is_over_many() && self.topic != MANY_TOPICS {
            let Pattern { topics } = admin.get(&self.path())?.parse()?;
            anyhow::ensure!(
                topics == self.topic,
                "subscription {} is on topics {topics}, not {}",
                self.name,
                self.topic
            );
        }
        Ok(self.path())
    }
}

#[derive(serde::Deserialize)]
struct Pattern {
    topics: String,
}

impl std::fmt::Display for Subscription {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {} {}", self.name, if is_pattern(&self.topic) { "topics" } else { "topic" }, self.topic)
    }
}

pub fn collection(topic: &str) -> String {
    if is_pattern(topic) { "/v1/subscriptions".to_owned() } else { format!("{}/subscriptions", topic::path(topic)) }
}

#[derive(clap::Args)]
pub struct Source {
    /// Only in this topic, of a subscription over many
    #[arg(long = "topic", id = "source_topic", value_name = "NAME", value_parser = values::name)]
    pub topic: Option<String>,
}

#[derive(Default, clap::Args)]
pub struct Filters {
    /// A JSON filter, such as '{"prefix":{"type":"com.shop."}}', or a list of them; repeatable, and all must match
    #[arg(long, value_name = "JSON", value_parser = values::json)]
    filter: Vec<Value>,
    /// A filter in CloudEvents SQL, such as "type LIKE 'com.shop.%'"; repeatable
    #[arg(long, value_name = "EXPRESSION")]
    sql: Vec<String>,
}

impl Filters {
    /// `None` if neither flag was given.
    pub fn list(self) -> Option<Value> {
        let has_filters = !self.filter.is_empty() || !self.sql.is_empty();
        let filters = self.filter.into_iter().flat_map(|filter| match filter {
            Value::Array(several) => several,
            one => vec![one],
        });
        let filters = filters.chain(self.sql.into_iter().map(|expression| serde_json::json!({ "sql": expression })));
        has_filters.then(|| filters.collect())
    }
}

#[derive(clap::Args)]
struct Settings {
    #[command(flatten)]
    filters: Filters,
    /// Hold a key's later events back while an earlier one is unsettled
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    ordered: Option<bool>,
    /// How long a consumer has to ack [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration_ms)]
    ack_timeout: Option<u64>,
    /// Attempts before an event becomes a dead letter [default: 6]
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// Waits between attempts; the last repeats [default: 1s,2s,4s,8s,16s]
    #[arg(long, value_name = "DURATIONS", value_delimiter = ',', value_parser = values::duration_ms)]
    backoff: Option<Vec<u64>>,
    /// The most deliveries that may be open at once
    #[arg(long, value_name = "N")]
    max_in_flight: Option<u32>,
    #[command(flatten)]
    sink: sink::Options,
}

impl Settings {
    fn body(self, admin: &Admin, path: &str, mode: Option<String>, start: Option<String>) -> anyhow::Result<Value> {
        Ok(values::given([
            ("mode", mode.map(Value::from)),
            ("start", start.map(Value::from)),
            ("filters", self.filters.list()),
            ("ordered", self.ordered.map(Value::from)),
            ("ack_timeout_ms", self.ack_timeout.map(Value::from)),
            ("max_attempts", self.max_attempts.map(Value::from)),
            ("backoff_ms", self.backoff.map(Value::from)),
            ("max_in_flight", self.max_in_flight.map(Value::from)),
            ("sink", self.sink.body(admin, path)?),
        ]))
    }
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Target {
    /// earliest, latest, an RFC 3339 time, or 1h for an hour ago
    #[arg(long, value_name = "POSITION", value_parser = values::position)]
    to: Option<String>,
    /// The next offset of some partitions, such as 0=120,3=0
    #[arg(long, value_name = "PARTITION=OFFSET", value_delimiter = ',', value_parser = partition_offset)]
    offsets: Option<Vec<(u32, u64)>>,
}

fn partition_offset(text: &str) -> Result<(u32, u64), &'static str> {
    let pair = text.split_once('=').and_then(|(partition, offset)| partition.parse().ok().zip(offset.parse().ok()));
    pair.ok_or("give a partition and an offset, such as 0=120")
}

const CURSOR_COLUMNS: [&str; 7] = ["subscriber", "partition", "offset", "end_offset", "lag", "holder", "epoch"];

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&arguments.connection)?;
    match arguments.action {
        Action::Create { subscription, mode, start, settings } => {
            let has_start = start.is_some();
            let mut body = settings.body(&admin, &subscription.path(), mode, start)?;
            if is_pattern(&subscription.topic) {
                body["topics"] = subscription.topic.as_str().into();
            }
            let change = Applied::create(&admin, &subscription.path(), body)?;
            admin.print(&change.answer, |view| match change.answer.created {
                true => format!("Created {} subscription {subscription}", cell(&view["mode"])),
                false => format!("Subscription {subscription} already exists; {}", describe_change(&change, view)),
            })?;
            if has_start && !change.answer.created {
                let (Subscription { topic, name }, start) = (&subscription, cell(&change.answer.json()?["start"]));
                let remark = format!(
                    "Nothing was rewound or skipped: --start places only new cursors. To move the others, run \
                     `weirline subscription seek {topic} {name} --to {start}`"
                );
                if arguments.connection.json { output::note(&remark) } else { output::print(&remark)? }
            }
            Ok(())
        }
        Action::List { topic } => list(&admin, &topic, arguments.connection.json),
        Action::Show(subscription) => show(&admin, &subscription),
        Action::Update { subscription, settings } => {
            let body = settings.body(&admin, &subscription.path(), None, None)?;
            let change = Applied::update(&admin, &subscription.checked_path(&admin)?, body)?;
            admin.print(&change.answer, |view| {
                format!("Subscription {subscription}: {}", describe_change(&change, view))
            })
        }
        Action::Seek { subscription, target, subscriber, source } => {
            let as_object =
                |pairs: Vec<(u32, u64)>| pairs.iter().map(|(key, offset)| (key.to_string(), *offset)).collect();
            let body = values::given([
                ("to", target.to.map(Value::from)),
                ("offsets", target.offsets.map(as_object)),
                ("subscriber", subscriber.map(Value::from)),
                ("topic", source.topic.map(Value::from)),
            ]);
            let answer = admin.post(&format!("{}/seek", subscription.checked_path(&admin)?), &body)?;
            admin.print(&answer, |moved| describe_cursors(&moved["cursors"]))
        }
        Action::Delete { subscription, consent } => {
            let path = subscription.checked_path(&admin)?;
            consent.obtain(|| {
                let letters = admin.get(&path)?.json()?["dead_letters"].as_u64().filter(|&count| count > 0);
                Ok(letters.map(|count| {
                    format!("Subscription {subscription} holds {}", output::counted(count, "dead letter"))
                }))
            })?;
            admin.print(&admin.delete(&path)?, |_| format!("Deleted subscription {subscription}"))
        }
    }
}

fn describe_cursors(cursors: &Value) -> String {
    let topics = items(cursors).iter().map(|cursor| cursor["topic"].as_str().map(str::to_owned));
    output::with_topics(output::table_of(CURSOR_COLUMNS, cursors), topics)
}

fn list(admin: &Admin, topic: &str, is_json: bool) -> anyhow::Result<()> {
    admin.print(&admin.get(&collection(topic))?, describe_list)?;
    if is_json || is_pattern(topic) {
        return Ok(());
    }
    // They hold the topic's events back as well. An older server has none.
    let over_many = admin.get(&collection(MANY_TOPICS)).and_then(|answer| answer.json()).unwrap_or_default();
    let reads_it = |view: &&Value| items(&view["matched_topics"]).iter().any(|name| name == topic);
    for view in items(&over_many["subscriptions"]).iter().filter(reads_it) {
        output::note(&format!("Also read by subscription {} on topics {}", cell(&view["name"]), cell(&view["topics"])));
    }
    Ok(())
}

fn describe_list(list: &Value) -> String {
    let patterns = items(&list["subscriptions"]).iter().map(|view| view["topics"].as_str().map(str::to_owned));
    output::with_topics(describe_each(list), patterns)
}

fn describe_each(list: &Value) -> String {
    let group = |it: &Value| serde_json::json!({"name": it["name"], "mode": "kafka_group", "subscribers": it["members"], "lag": it["lag"]});
    let all: Value =
        items(&list["subscriptions"]).iter().cloned().chain(items(&list["groups"]).iter().map(group)).collect();
    if items(&all).iter().all(|it| it["sink"].is_null()) {
        return output::table_of(["name", "mode", "subscribers", "lag", "dead_letters"], &all);
    }
    let row = |it: &Value| {
        [&it["name"], &it["mode"], &it["subscribers"], &it["lag"], &it["dead_letters"], &it["sink"]["state"]].map(cell)
    };
    output::table(["name", "mode", "subscribers", "lag", "dead_letters", "sink"], items(&all).iter().map(row))
}

fn show(admin: &Admin, subscription: &Subscription) -> anyhow::Result<()> {
    // As text, since a filter may nest more deeply than a parsed value can.
    let members = |path: &str| admin.get(path)?.parse::<BTreeMap<String, Box<RawValue>>>();
    let mut view = members(&subscription.path())?;
    view.extend(members(&format!("{}/consumers", subscription.path()))?);
    admin.print(&Answer { created: false, text: serde_json::to_string(&view)? }, describe)
}

fn describe_consumers(view: &Value) -> String {
    let row = |it: &Value| {
        let [subscriber, kind, address, nodes, open] =
            ["subscriber", "kind", "address", "nodes", "open_deliveries"].map(|member| cell(&it[member]));
        [address, kind, subscriber, nodes, open, format!("{} ago", show_age(&it["idle_ms"]))]
    };
    let heading = ["consumer", "kind", "subscriber", "nodes", "open_deliveries", "last_activity"];
    let table = match items(&view["consumers"]) {
        [] => "No consumer is attached".to_owned(),
        consumers => output::table(heading, consumers.iter().map(row)),
    };
    let remark = "\nThe consumers or the oldest event may be incomplete: a node did not answer, or there are too many";
    table + if view["complete"] == true { "" } else { remark }
}

fn describe_change(change: &Applied, view: &Value) -> String {
    let remark = "\nEvents that the old filters passed over do not come back without `weirline subscription seek`";
    change.of_settings(view) + if change.altered(view, "filters") { remark } else { "" }
}

fn describe(view: &Value) -> String {
    let backoff: Vec<_> = items(&view["backoff_ms"]).iter().map(show_duration).collect();
    let age = show_age(&view["oldest_unsettled_age_ms"]);
    let oldest = view["oldest_unsettled_at"].as_str().map(|time| format!("{age} old (stored at {time})"));
    let rows = [
        ("Name", cell(&view["name"])),
        ("Topic", cell(&view["topic"])),
        ("Mode", format!("{} ({})", cell(&view["mode"]), cell(&view["topology"]))),
        ("Start", cell(&view["start"])),
        ("Filters", cell(&view["filters"])),
        ("Ordered", cell(&view["ordered"])),
        ("Ack timeout", show_duration(&view["ack_timeout_ms"])),
        ("Max attempts", cell(&view["max_attempts"])),
        ("Backoff", backoff.join(",")),
        ("Max in flight", cell(&view["max_in_flight"])),
        ("Lag", cell(&view["lag"])),
        ("Oldest unsettled", oldest.unwrap_or("-".to_owned())),
        ("Dead letters", cell(&view["dead_letters"])),
        ("Exhausted", cell(&view["exhausted"])),
        ("Suspects", cell(&view["suspects"])),
        ("Expired", cell(&view["expired"])),
        ("Dropped", cell(&view["dropped"])),
        ("Filter errors", cell(&view["filter_errors"])),
        ("Last filter error", cell(&view["last_filter_error"])),
    ];
    let link = view.get("link").map(|link| ("Moved by link", cell(link)));
    let settings = output::properties(rows.into_iter().chain(link).chain(sink::describe(&view["sink"])));
    format!("{settings}\n\n{}\n\n{}", describe_consumers(view), describe_cursors(&view["cursors"]))
}
