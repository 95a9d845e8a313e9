//! `weirline relay`: the outbox relay's flags, and its publishes.
//!
//! They go over HTTP, one request at a time, because a request is atomic within each partition.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use serde_json::Value;
use weirline_record::Event;
use weirline_record::http::BATCH_TYPE;
use weirline_record::json::write_event_verbatim;
use weirline_relay::{Broker, Mapping, Refusal, Relay, Settings, Stored, Tally, Trouble};

use crate::admin::{Admin, Problem};
use crate::commands::topic;
use crate::connection::{self, Connection};
use crate::interrupt::Interrupt;
use crate::output::{self, items};
use crate::values;

/// Well below the time for which the database lets the relay's transaction stand idle.
const REQUEST_LIMIT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic to publish to; give it a dedup window, so that a crash makes no duplicate
    #[arg(value_parser = values::name)]
    topic: String,
    /// A connection URL such as postgres://user@host/shop, or what else psql takes; PGHOST and the like fill in the rest
    #[arg(long, value_name = "URL", env = "WEIRLINE_DATABASE", hide_env_values = true)]
    database: Option<String>,
    /// PEM certificates to trust for the database's TLS, which is then required
    #[arg(long, value_name = "FILE")]
    database_ca: Option<PathBuf>,
    #[command(flatten)]
    mapping: Mapping,
    /// The most rows to publish at once
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    batch: u32,
    /// How long to wait when no row is pending
    #[arg(long, value_name = "DURATION", default_value = "200ms", value_parser = values::duration_ms)]
    poll: u64,
    /// Exit once no row can be published, or at the first failure
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { topic, database, database_ca, mapping, batch, poll, once, connection } = arguments;
    let (database, poll) = (database.unwrap_or_default(), Duration::from_millis(poll));
    let settings = Settings { topic: topic.clone(), database, database_ca, mapping, batch, poll, once };
    let connect = || Ok(Box::new(Nodes::connect(&connection, &topic).map_err(trouble_of)?) as Box<dyn Broker>);
    connection::block_on(async {
        let mut relay = Relay::open(settings, connect, output::note).await?;
        let outcome = relay.run(Interrupt::watch()?.wait()).await;
        let Tally { published, duplicates } = relay.tally();
        if connection.json {
            output::print(&serde_json::json!({"published": published, "duplicates": duplicates}).to_string())?;
        } else {
            let published = output::counted(published, "row");
            output::note(&format!("Published {published}; the topic had {duplicates} more already"));
        }
        outcome
    })
}

struct Nodes {
    /// The first is in use. After a failure it goes to the back.
    nodes: VecDeque<Admin>,
    path: String,
    tenant: Option<String>,
}

impl Nodes {
    /// Checks that the topic takes this caller's events, and learns the other nodes.
    fn connect(connection: &Connection, topic: &str) -> anyhow::Result<Nodes> {
        // By its id alone, a new row could pass for a repeat, and be deleted without ever being stored.
        let (admin, path) = (Admin::new(connection)?, format!("{}/events?dedup=content", topic::path(topic)));
        let caller = admin.get("/v1/whoami")?.json()?;
        let tenant = caller["tenant"].as_str().filter(|_| caller["principal"] != "anonymous").map(str::to_owned);
        let cluster = admin.get("/v1/cluster")?.json()?;
        admin.post_bytes(&path, BATCH_TYPE, b"[]", REQUEST_LIMIT)?;
        // A token that may only publish cannot look.
        if admin.get(&topic::path(topic)).and_then(|view| view.json()).is_ok_and(|view| view["dedup_window_ms"] == 0) {
            output::note(&format!(
                "warning: topic {topic} has no dedup window, so a crash can publish rows twice; give it one with \
                 `weirline topic update {topic} --dedup-window 1h`"
            ));
        }
        let first = admin.server()?;
        let scheme = first.split("://").next().unwrap_or_default();
        let mut nodes = VecDeque::from([Admin::new(&connection.at(first.clone()))?]);
        let members = Some(items(&cluster["nodes"])).filter(|members| members.len() > 1).unwrap_or_default();
        for address in members.iter().filter_map(|member| member["http"].as_str()?.rsplit("://").next()) {
            let server = format!("{scheme}://{address}");
            if server != first {
                nodes.push_back(Admin::new(&connection.at(server))?);
            }
        }
        Ok(Nodes { nodes, path, tenant })
    }

    fn refusal(&mut self, error: anyhow::Error, events: usize) -> Refusal {
        let (status, body) = match error.downcast_ref::<Problem>() {
            Some(problem) => (problem.status, problem.body.clone()),
            None => (503, Value::Null),
        };
        let index = body["index"].as_u64().map(|index| index as usize).filter(|&index| index < events);
        let trouble = match (status, index) {
            (400 | 403 | 409 | 413, Some(index)) => return Refusal::Event { index, cause: error.to_string() },
            (413, None) if events == 1 => return Refusal::Event { index: 0, cause: error.to_string() },
            (413, None) => return Refusal::TooLarge,
            _ => trouble_of(error),
        };
        self.nodes.rotate_left(1);
        Refusal::Failed { stored: stored(&body, events), trouble }
    }
}

impl Broker for Nodes {
    fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    fn publish(&mut self, events: &[&Event]) -> Result<Vec<Stored>, Refusal> {
        if events.is_empty() {
            return Ok(Vec::new());
        }
        let mut body = Vec::new();
        for event in events {
            body.push(if body.is_empty() { b'[' } else { b',' });
            write_event_verbatim(event.view(), &mut body);
        }
        body.push(b']');
        let answer = self.nodes[0].post_bytes(&self.path, BATCH_TYPE, &body, REQUEST_LIMIT).and_then(|it| it.json());
        let answer = answer.and_then(|answer| {
            let all = Some(stored(&answer, events.len())).filter(|stored| stored.len() == events.len());
            all.context("the answer does not account for every event; is that a Weirline node?")
        });
        answer.map_err(|error| self.refusal(error, events.len()))
    }
}

/// No answer at all may pass too.
fn trouble_of(error: anyhow::Error) -> Trouble {
    match error.downcast_ref::<Problem>().map(|problem| problem.status) {
        None | Some(408 | 429 | 500..) => Trouble::Passing(error.context("cannot publish")),
        Some(_) => Trouble::Lasting(error),
    }
}

/// The stored events that an answer lists, whether it is a success or a partial failure.
fn stored(answer: &Value, events: usize) -> Vec<Stored> {
    let results = items(&answer["results"]).iter().take(events).enumerate();
    let stored = results.filter(|(_, result)| result["offset"].is_u64() || result["scheduled"] == true);
    stored.map(|(index, result)| Stored { index, duplicate: result["duplicate"] == true }).collect()
}
