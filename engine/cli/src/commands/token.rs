//! `weirline token`: create, list and revoke tokens, and show what one allows.

use serde_json::{Value, json};

use super::tenant;
use crate::admin::Admin;
use crate::connection::Connection;
use crate::output::{self, cell, items};
use crate::values;

const ACTIONS: [&str; 5] = ["publish", "consume", "subscribe", "manage", "mirror"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a token, and print it. It cannot be shown again
    #[command(visible_alias = "add")]
    Create {
        #[command(flatten)]
        tenant: Tenant,
        #[command(flatten)]
        request: Request,
    },
    /// List a tenant's tokens, without their secrets
    #[command(visible_alias = "ls")]
    List(Tenant),
    /// Revoke a token, and end its streams
    #[command(visible_alias = "rm")]
    Revoke {
        #[command(flatten)]
        tenant: Tenant,
        /// The token's id, as `list` shows it
        #[arg(value_parser = values::name)]
        id: String,
    },
    /// Show the tenant and the grants of the credential in use
    Whoami,
}

#[derive(clap::Args)]
struct Tenant {
    /// The tenant's name
    #[arg(value_parser = values::name)]
    tenant: String,
}

#[derive(clap::Args)]
struct Request {
    /// What it may do, such as 'orders*=publish' or 'orders/billing*=consume,subscribe'; the actions are publish,
    /// consume, subscribe, manage and mirror
    #[arg(long, value_name = "TOPICS[/SUBSCRIPTIONS]=ACTIONS")]
    #[arg(value_parser = parse_grant, required_unless_present = "monitor")]
    grant: Vec<Value>,
    /// It may publish only events whose type starts with this, or with another that is given
    #[arg(long, value_name = "PREFIX")]
    type_prefix: Vec<String>,
    /// It may publish only events whose source starts with this, or with another that is given
    #[arg(long, value_name = "PREFIX")]
    source_prefix: Vec<String>,
    /// It may read the nodes' metrics, which tell of every tenant
    #[arg(long)]
    monitor: bool,
    /// How long it lasts, such as 30d [default: until it is revoked]
    #[arg(long, value_name = "DURATION", value_parser = values::duration_ms)]
    expires_in: Option<u64>,
    /// A note for people
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Make no secret, and give the grants to client certificates with this name
    #[arg(long, value_name = "NAME")]
    certificate: Option<String>,
}

fn parse_grant(text: &str) -> Result<Value, &'static str> {
    let rule = "give a topic pattern and some of publish, consume, subscribe, manage and mirror, such as \
                'orders*=publish,consume' or, for some subscriptions alone, 'orders/billing*=consume'";
    let (names, actions) = text.split_once('=').ok_or(rule)?;
    let (topics, subscriptions) =
        names.split_once('/').map_or((names, None), |(left, right)| (left, Some(right.trim())));
    let actions: Vec<&str> = actions.split(',').map(str::trim).collect();
    let known = actions.iter().all(|action| ACTIONS.contains(action));
    known.then(|| json!({"topics": topics.trim(), "subscriptions": subscriptions, "actions": actions})).ok_or(rule)
}

impl Request {
    fn body(mut self) -> anyhow::Result<Value> {
        let publishes = |grant: &&mut Value| items(&grant["actions"]).contains(&json!("publish"));
        let limits = [("type_prefixes", self.type_prefix), ("source_prefixes", self.source_prefix)];
        for (field, prefixes) in limits.into_iter().filter(|(_, prefixes)| !prefixes.is_empty()) {
            let mut limited = self.grant.iter_mut().filter(publishes).peekable();
            anyhow::ensure!(limited.peek().is_some(), "a prefix limits publishing, which no --grant gives");
            limited.for_each(|grant| grant[field] = json!(prefixes));
        }
        Ok(json!({
            "grants": self.grant, "monitor": self.monitor, "expires_in_ms": self.expires_in,
            "name": self.name, "certificate": self.certificate,
        }))
    }
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&arguments.connection)?;
    let tokens = |Tenant { tenant }: &Tenant| format!("{}/tokens", tenant::path(tenant));
    match arguments.action {
        Action::Create { tenant, request } => admin.print(&admin.post(&tokens(&tenant), &request.body()?)?, |made| {
            let id = cell(&made["id"]);
            let Some(token) = made["token"].as_str() else {
                return output::printable(&format!(
                    "Token {id} stands for the certificate {}",
                    cell(&made["certificate"])
                ));
            };
            // Stdout gets the secret alone, so that a shell can capture it.
            output::note(&format!("Created token {id}. It cannot be shown again."));
            output::printable(token)
        }),
        Action::List(tenant) => admin.print(&admin.get(&tokens(&tenant))?, |list| {
            let row = |token: &Value| {
                let [id, name, certificate, expires] =
                    ["id", "name", "certificate", "expires_at"].map(|it| cell(&token[it]));
                [id, name, certificate, expires, describe_grants(token)]
            };
            output::table(["id", "name", "certificate", "expires", "grants"], items(&list["tokens"]).iter().map(row))
        }),
        Action::Revoke { tenant, id } => {
            admin.print(&admin.delete(&format!("{}/{id}", tokens(&tenant)))?, |_| format!("Revoked token {id}"))
        }
        Action::Whoami => admin.print(&admin.get("/v1/whoami")?, |caller| {
            output::properties([
                ("Tenant", cell(&caller["tenant"])),
                ("Principal", cell(&caller["principal"])),
                ("Operator", cell(&caller["operator"])),
                ("Grants", describe_grants(caller)),
                ("Expires", cell(&caller["expires_at"])),
            ])
        }),
    }
}

fn describe_grants(holder: &Value) -> String {
    let describe = |grant: &Value| {
        let limit = |name| {
            Some(&grant[format!("{name}_prefixes")])
                .filter(|it| !it.is_null())
                .map(|it| format!(" ({name} {})", cell(it)))
        };
        let limits: String = ["type", "source"].into_iter().filter_map(limit).collect();
        let subscriptions = grant["subscriptions"].as_str().map(|it| format!("/{}", output::printable(it)));
        format!("{}{}={}{limits}", cell(&grant["topics"]), subscriptions.unwrap_or_default(), cell(&grant["actions"]))
    };
    let monitor = (holder["monitor"] == true).then(|| "monitor".to_owned());
    items(&holder["grants"]).iter().map(describe).chain(monitor).collect::<Vec<_>>().join("; ")
}
