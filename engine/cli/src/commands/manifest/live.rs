//! Reads the manifest of a running cluster, as far as the caller may see it.

use std::collections::BTreeMap;

use anyhow::Context;
use serde_json::Value;
use weirline_agents::agent_topics;
use weirline_broker::delivery::MANY_TOPICS;

use super::schema::Kinds;
use super::{Contents, Manifest, Settings, Tenant, Topic};
use crate::admin::{Admin, status_of};
use crate::commands::{schema, subscription};
use crate::connection::Connection;
use crate::output::{self, cell, items};

pub struct Cluster {
    connection: Connection,
    pub kinds: Kinds,
    /// The caller's own.
    pub tenant: String,
    /// Whether the caller is the operator, and has not chosen one tenant.
    pub spans_tenants: bool,
    pub nodes: u64,
}

impl Cluster {
    pub fn open(connection: &Connection) -> anyhow::Result<Cluster> {
        let admin = Admin::new(connection)?;
        let caller = admin.get("/v1/whoami")?.json()?;
        let mut connection = connection.clone();
        // So that a server that is down is waited for once, and not in each tenant.
        let answering = admin.server()?;
        connection.servers.sort_by_key(|server| *server != answering);
        Ok(Cluster {
            kinds: Kinds::of_server(&admin)?,
            tenant: cell(&caller["tenant"]),
            spans_tenants: caller["operator"] == true && connection.in_tenant.is_none(),
            nodes: items(&admin.get("/v1/cluster")?.json()?["nodes"]).len() as u64,
            connection,
        })
    }

    /// Whether there are enough nodes for the default number of replicas.
    pub fn has_room_for_default(&self) -> bool {
        self.kinds
            .topic
            .0
            .get("replicas")
            .and_then(|it| it.default.as_u64())
            .is_some_and(|default| default <= self.nodes)
    }

    /// Acts in `tenant`, or in the caller's own.
    pub fn admin(&self, tenant: Option<&str>) -> anyhow::Result<Admin> {
        let in_tenant = tenant.map(str::to_owned).or(self.connection.in_tenant.clone());
        Admin::new(&Connection { in_tenant, ..self.connection.clone() })
    }

    pub fn manifest(&self, with_tenants: bool) -> anyhow::Result<Manifest> {
        let admin = self.admin(None)?;
        let mut manifest = Manifest { own: self.contents(&admin)?, tenants: None };
        if with_tenants {
            let tenants = manifest.tenants.insert(BTreeMap::new());
            for (name, mut view) in listed(&admin, "/v1/tenants", "tenants")? {
                let contents = match name == self.tenant {
                    true => Contents::default(),
                    false => self.contents(&self.admin(Some(&name))?).with_context(|| format!("tenant {name}"))?,
                };
                tenants.insert(name, Tenant { quotas: member(&mut view, "quotas"), contents });
            }
        }
        Ok(manifest)
    }

    fn contents(&self, admin: &Admin) -> anyhow::Result<Contents> {
        let (mut views, mut contents) = (listed(admin, "/v1/topics", "topics")?, Contents::default());
        for (name, mut view) in listed(admin, "/v1/agents", "agents")? {
            agent_topics(&name).iter().for_each(|topic| drop(views.remove(topic)));
            contents.agents.insert(name, member(&mut view, "card"));
        }
        for (name, settings) in views {
            let subscriptions = match listed(admin, &subscription::collection(&name), "subscriptions") {
                // It was deleted since it was listed.
                Err(error) if status_of(&error) == Some(404) => continue,
                Err(error) if status_of(&error) == Some(403) => {
                    output::note(&format!("warning: this credential may not see the subscriptions of topic {name}"));
                    BTreeMap::new()
                }
                listed => listed?,
            };
            let schemas = if settings.contains_key("schemas") { schemas_of(admin, &name)? } else { Settings::new() };
            contents.topics.insert(name, Topic { settings, subscriptions, schemas });
        }
        contents.subscriptions = listed(admin, &subscription::collection(MANY_TOPICS), "subscriptions")?;
        contents.links = match listed(admin, "/v1/links", "links") {
            // The server is from before links.
            Err(error) if status_of(&error) == Some(404) => BTreeMap::new(),
            listed => listed?,
        };
        Ok(contents)
    }
}

fn listed(admin: &Admin, path: &str, list: &str) -> anyhow::Result<BTreeMap<String, Settings>> {
    let views: Vec<Settings> = serde_json::from_value(admin.get(path)?.json()?[list].take())?;
    Ok(views.into_iter().map(|view| (view.get("name").map(cell).unwrap_or_default(), view)).collect())
}

fn schemas_of(admin: &Admin, topic: &str) -> anyhow::Result<Settings> {
    let list = admin.get(&schema::collection(topic))?.json()?;
    let entry = |view: &Value| Some((view["type"].as_str()?.to_owned(), view["schema"].clone()));
    Ok(items(&list["schemas"]).iter().filter_map(entry).collect())
}

fn member(view: &mut Settings, name: &str) -> Settings {
    if let Some(Value::Object(settings)) = view.remove(name) { settings } else { Settings::new() }
}
