//! `weirline tenant`: create, list, show, update and delete tenants.

use serde_json::{Value, json};

use crate::admin::Admin;
use crate::change::Applied;
use crate::connection::Connection;
use crate::output::{self, cell, items};
use crate::values::{self, bytes_or_none};

/// In the order that they are shown.
const QUOTAS: [&str; 8] = [
    "publish_events_per_s",
    "publish_bytes_per_s",
    "connections",
    "topics",
    "partitions",
    "subscriptions",
    "subscribers",
    "stored_bytes",
];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a tenant, or apply the given quotas if it exists
    #[command(visible_alias = "add")]
    Create(Change),
    /// List the tenants and what they use
    #[command(visible_alias = "ls")]
    List,
    /// Show a tenant's quotas and usage
    #[command(visible_aliases = ["describe", "info"])]
    Show(Tenant),
    /// Change the given quotas and keep the others
    Update(Change),
    /// Delete a tenant that has no topics, and revoke its tokens
    #[command(visible_alias = "rm")]
    Delete(Tenant),
}

#[derive(clap::Args)]
struct Tenant {
    /// The tenant's name
    #[arg(value_parser = values::name)]
    name: String,
}

#[derive(clap::Args)]
#[command(after_help = "Each quota holds for the whole cluster. `none`, the default, is no limit.")]
struct Change {
    #[command(flatten)]
    tenant: Tenant,
    /// Events published a second
    #[arg(long, value_name = "N", value_parser = count_or_none)]
    publish_events_per_s: Option<Value>,
    /// Bytes published a second, such as 10MB
    #[arg(long, value_name = "SIZE", value_parser = bytes_or_none)]
    publish_bytes_per_s: Option<Value>,
    /// Open connections, HTTP and QUIC together
    #[arg(long, value_name = "N", value_parser = count_or_none)]
    connections: Option<Value>,
    /// Topics
    #[arg(long, value_name = "N", value_parser = count_or_none)]
    topics: Option<Value>,
    /// Partitions of all topics together
    #[arg(long, value_name = "N", value_parser = count_or_none)]
    partitions: Option<Value>,
    /// Subscriptions of all topics together
    #[arg(long, value_name = "N", value_parser = count_or_none)]
    subscriptions: Option<Value>,
    /// Subscribers of all broadcast and multicast subscriptions together
    #[arg(long, value_name = "N", value_parser = count_or_none)]
    subscribers: Option<Value>,
    /// Stored bytes, counting one replica, such as 100GiB
    #[arg(long, value_name = "SIZE", value_parser = bytes_or_none)]
    stored_bytes: Option<Value>,
}

fn count_or_none(text: &str) -> Result<Value, &'static str> {
    if text == "none" {
        Ok(Value::Null)
    } else {
        text.parse::<u64>().map(Value::from).or(Err("give a whole number, or none"))
    }
}

impl Change {
    fn body(self) -> Value {
        let limits = [
            self.publish_events_per_s,
            self.publish_bytes_per_s,
            self.connections,
            self.topics,
            self.partitions,
            self.subscriptions,
            self.subscribers,
            self.stored_bytes,
        ];
        json!({"quotas": values::given(QUOTAS.into_iter().zip(limits))})
    }
}

pub fn path(tenant: &str) -> String {
    format!("/v1/tenants/{tenant}")
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&arguments.connection)?;
    match arguments.action {
        Action::Create(change) => {
            let name = change.tenant.name.clone();
            let change = Applied::create(&admin, &path(&name), change.body())?;
            admin.print(&change.answer, |tenant| match change.answer.created {
                true => format!("Created tenant {name}"),
                false => format!("Tenant {name} already exists; {}", change.of_member(tenant, "quotas")),
            })
        }
        Action::List => admin.print(&admin.get("/v1/tenants")?, |list| describe_list(&list["tenants"])),
        Action::Show(Tenant { name }) => admin.print(&admin.get(&path(&name))?, describe),
        Action::Update(change) => {
            let name = change.tenant.name.clone();
            let change = Applied::update(&admin, &path(&name), change.body())?;
            admin.print(&change.answer, |tenant| format!("Tenant {name}: {}", change.of_member(tenant, "quotas")))
        }
        Action::Delete(Tenant { name }) => {
            admin.print(&admin.delete(&path(&name))?, |_| format!("Deleted tenant {name}"))
        }
    }
}

fn describe_list(tenants: &Value) -> String {
    let columns = ["name", "topics", "subscriptions", "connections", "stored_bytes"];
    let row = |tenant: &Value| columns.map(|column| cell(tenant.get(column).unwrap_or(&tenant["usage"][column])));
    output::table(columns, items(tenants).iter().map(row))
}

fn describe(tenant: &Value) -> String {
    let row = |quota: &str| {
        let limit = &tenant["quotas"][quota];
        let limit = if quota.contains("bytes") || limit.is_null() { values::show_bytes(limit) } else { cell(limit) };
        [quota.to_owned(), limit, cell(&tenant["usage"][quota])]
    };
    output::table(["quota", "limit", "used"], QUOTAS.map(row))
}
