//! The requests that take a cluster from its manifest to a file's. Working them out sends nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use weirline_agents::agent_topics;
use weirline_broker::delivery::MANY_TOPICS;

use super::live::Cluster;
use super::schema::Kind;
use super::{Contents, Manifest, Settings, Topic, link, sink};
use crate::commands::{agent, schema, subscription, tenant, topic};
use crate::output::cell;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Create,
    Update,
    /// Only a sink's secrets or a link's token are sent, which cannot be compared.
    Resend,
    Delete,
}

#[derive(Serialize)]
pub struct Difference {
    pub from: Value,
    pub to: Value,
}

#[derive(Serialize)]
pub struct Step {
    pub action: Action,
    pub kind: &'static str,
    /// `None` in the caller's own.
    pub tenant: Option<String>,
    pub name: String,
    /// Without secrets.
    pub settings: BTreeMap<String, Difference>,
    #[serde(skip)]
    pub path: String,
    #[serde(skip)]
    pub body: Value,
    /// Why a schema is stored only with `--force`.
    #[serde(skip)]
    pub needs_force: Option<weirline_schema::Incompatible>,
}

impl Step {
    fn new(action: Action, kind: &'static str, tenant: Option<&str>, name: &str, path: String) -> Step {
        let (tenant, name) = (tenant.map(str::to_owned), name.to_owned());
        Step { action, kind, tenant, name, settings: BTreeMap::new(), path, body: json!({}), needs_force: None }
    }

    pub fn title(&self) -> String {
        let tenant = self.tenant.as_ref().map(|tenant| format!(" in tenant {tenant}"));
        format!("{} {}{}", self.kind, self.name, tenant.unwrap_or_default())
    }

    fn set(&mut self, name: &str, from: &Value, to: &Value) {
        if self.action == Action::Create || from != to {
            self.settings.insert(name.to_owned(), Difference { from: from.clone(), to: to.clone() });
            self.body[name] = to.clone();
        }
    }

    /// A setting that `wanted` lacks returns to its default.
    fn compare(&mut self, kind: &Kind, view: Option<&Settings>, wanted: &Settings) -> anyhow::Result<()> {
        for (name, setting) in kind.0.iter().filter(|(name, _)| *name != "sink") {
            match (view.map(|view| view.get(name)), wanted.get(name)) {
                (None, Some(to)) => self.set(name, &Value::Null, to),
                (Some(Some(from)), to) => {
                    let to = to.unwrap_or(&setting.default);
                    ensure!(
                        from == to || !setting.is_fixed,
                        "{name} is {}, and cannot change to {}",
                        cell(from),
                        cell(to)
                    );
                    ensure!(
                        !setting.is_rising || from.as_u64() <= to.as_u64(),
                        "{name} is {}, and cannot be lowered to {}",
                        cell(from),
                        cell(to)
                    );
                    self.set(name, from, to);
                }
                // It is never shown, so it cannot be compared.
                (Some(None), Some(to)) => self.set(name, &Value::Null, to),
                (None | Some(None), None) => {}
            }
        }
        Ok(())
    }

    fn compare_sink(&mut self, view: &Value, wanted: &Value) -> anyhow::Result<()> {
        let [from, to] = sink::compared(view, wanted)?;
        if from == to && !sink::gives_secrets(wanted) {
            return Ok(());
        }
        self.body["sink"] = wanted.clone();
        if from == to {
            // So that a sink whose secrets turn out to be the same stays as it is, and suspended if it was.
            self.body["sink"]["suspended"] = view["suspended"].clone();
            self.action = if self.settings.is_empty() { Action::Resend } else { self.action };
        }
        for name in ["url", "mode", "handshake", "signed", "headers"].into_iter().filter(|name| from[name] != to[name])
        {
            self.settings.insert(format!("sink.{name}"), Difference { from: from[name].clone(), to: to[name].clone() });
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Plan {
    /// Each thing stands after what it belongs to.
    pub changes: Vec<Step>,
    /// For what the file lacks. Each thing stands before what it belongs to.
    pub deletions: Vec<Step>,
}

fn action_for<T>(existing: Option<&T>) -> Action {
    if existing.is_some() { Action::Update } else { Action::Create }
}

impl Plan {
    pub fn between(live: &Manifest, wanted: &Manifest, cluster: &Cluster) -> anyhow::Result<Plan> {
        let (mut plan, nothing) = (Plan::default(), Contents::default());
        let Some((live_tenants, tenants)) = live.tenants.as_ref().zip(wanted.tenants.as_ref()) else {
            return plan.contents(None, &live.own, &wanted.own, cluster).map(|()| plan);
        };
        for (name, tenant) in tenants {
            let existing = live_tenants.get(name);
            let mut step = Step::new(action_for(existing), "tenant", None, name, tenant::path(name));
            step.compare(&cluster.kinds.quotas, existing.map(|it| &it.quotas), &tenant.quotas)?;
            step.body = json!({"quotas": step.body});
            plan.add(step);
            match *name == cluster.tenant {
                true => plan.contents(None, &live.own, &wanted.own, cluster)?,
                false => {
                    plan.contents(Some(name), existing.map_or(&nothing, |it| &it.contents), &tenant.contents, cluster)?
                }
            }
        }
        for (name, tenant) in live_tenants.iter().filter(|(name, _)| !tenants.contains_key(*name)) {
            plan.contents(Some(name), &tenant.contents, &nothing, cluster)?;
            plan.deletions.push(Step::new(Action::Delete, "tenant", None, name, tenant::path(name)));
        }
        Ok(plan)
    }

    fn add(&mut self, step: Step) {
        self.changes.extend((step.action != Action::Update || !step.settings.is_empty()).then_some(step));
    }

    fn contents(
        &mut self,
        tenant: Option<&str>,
        live: &Contents,
        wanted: &Contents,
        cluster: &Cluster,
    ) -> anyhow::Result<()> {
        let agents = live.agents.keys().chain(wanted.agents.keys());
        let of_agents: BTreeSet<String> = agents.flat_map(|agent| agent_topics(agent)).collect();
        for (name, topic) in &wanted.topics {
            ensure!(!of_agents.contains(name), "topic {name} belongs to an agent");
            self.topic(tenant, name, live.topics.get(name), topic, cluster)?;
        }
        self.subscriptions((tenant, MANY_TOPICS), Some(&live.subscriptions), &wanted.subscriptions, cluster)?;
        self.links(tenant, &live.links, &wanted.links)?;
        for (name, card) in &wanted.agents {
            let existing = live.agents.get(name);
            let mut step = Step::new(action_for(existing), "agent", tenant, name, agent::path(name));
            let (old, new) = (Value::from(existing.cloned().unwrap_or_default()), Value::from(card.clone()));
            card.keys()
                .chain(existing.into_iter().flat_map(Settings::keys))
                .for_each(|it| step.set(it, &old[it], &new[it]));
            // A signature holds only for a card that is sent whole.
            card.iter().for_each(|(field, value)| step.body[field] = value.clone());
            self.add(step);
        }
        for name in live.agents.keys().filter(|name| !wanted.agents.contains_key(*name)) {
            self.deletions.push(Step::new(Action::Delete, "agent", tenant, name, agent::path(name)));
        }
        // A first request makes a topic's reply topic, which nobody would think to list.
        let is_wanted = |name: &str| {
            [Some(name), name.strip_suffix(".replies")].into_iter().flatten().any(|it| wanted.topics.contains_key(it))
        };
        let own = live.topics.iter().filter(|(_, topic)| !link::is_linked(&topic.settings)).map(|(name, _)| name);
        for name in own.filter(|name| !is_wanted(name) && !of_agents.contains(*name)) {
            self.deletions.push(Step::new(Action::Delete, "topic", tenant, name, topic::path(name)));
        }
        Ok(())
    }

    /// One that was promoted is left as it is, so that the file of a standby still applies after a failover.
    fn links(
        &mut self,
        tenant: Option<&str>,
        live: &BTreeMap<String, Settings>,
        wanted: &BTreeMap<String, Settings>,
    ) -> anyhow::Result<()> {
        let step_for = |action, name: &str| Step::new(action, "link", tenant, name, crate::commands::link::path(name));
        let is_spent = |name: &String| live.get(name).is_some_and(|view| link::has_state(view, "promoted"));
        for (name, settings) in wanted.iter().filter(|(name, _)| !is_spent(name)) {
            let view = live.get(name);
            let mut step = step_for(action_for(view), name);
            let (old, new) = (Value::from(view.cloned().unwrap_or_default()), Value::from(settings.clone()));
            link::SHOWN.into_iter().filter(|&it| old[it] != new[it]).for_each(|it| step.set(it, &old[it], &new[it]));
            // Its text would fill the screen.
            for side in step.settings.get_mut("ca").into_iter().flat_map(|it| [&mut it.from, &mut it.to]) {
                *side = side.as_str().map(|text| format!("{} bytes of PEM", text.len())).into();
            }
            let moves = step.settings.contains_key("server") || step.settings.contains_key("tenant");
            match settings.get("token") {
                None => ensure!(
                    !moves || old["has_token"] != true,
                    "{}: its token is not sent to another server or tenant; give token again, or `token: null`",
                    step.title()
                ),
                Some(token) => {
                    step.body["token"] = token.clone();
                    if token.is_string() != (old["has_token"] == true) {
                        let difference = Difference { from: old["has_token"].clone(), to: token.is_string().into() };
                        step.settings.insert("has_token".into(), difference);
                    }
                    // Giving a link again would also end its stop, which only a person should do.
                    if step.settings.is_empty() && token.is_string() && old["state"] != "diverged" {
                        step.action = Action::Resend;
                    }
                }
            }
            self.add(step);
        }
        let unlisted = live.keys().filter(|name| !wanted.contains_key(*name) && !is_spent(name));
        self.deletions.extend(unlisted.map(|name| step_for(Action::Delete, name)));
        Ok(())
    }

    fn schemas(&mut self, tenant: Option<&str>, topic: &str, live: Option<&Settings>, wanted: &Settings) {
        let step_for = |action, event_type: &str| {
            let name = format!("{topic}/{}", crate::output::printable(event_type));
            Step::new(action, "schema", tenant, &name, schema::path(topic, event_type))
        };
        for (event_type, new) in wanted {
            let old = live.and_then(|live| live.get(event_type));
            let mut step = step_for(action_for(old), event_type);
            step.set("schema", old.unwrap_or(&Value::Null), new);
            step.body = new.clone();
            if let Some(old) = old.filter(|&old| old != new) {
                step.needs_force = weirline_schema::check_compatible(&old.to_string(), &new.to_string()).err();
            }
            self.add(step);
        }
        let unlisted = live.into_iter().flat_map(Settings::keys).filter(|event_type| !wanted.contains_key(*event_type));
        self.deletions.extend(unlisted.map(|event_type| step_for(Action::Delete, event_type)));
    }

    fn topic(
        &mut self,
        tenant: Option<&str>,
        topic: &str,
        live: Option<&Topic>,
        wanted: &Topic,
        cluster: &Cluster,
    ) -> anyhow::Result<()> {
        // Its settings follow the source's, so one file can serve both clusters.
        if let Some(mirror) = live.filter(|it| link::is_linked(&it.settings)) {
            return self.subscriptions((tenant, topic), Some(&mirror.subscriptions), &wanted.subscriptions, cluster);
        }
        let (view, mut settings) = (live.map(|it| &it.settings), wanted.settings.clone());
        // Neither has a default that a topic could return to: the first only rises, and the second may need more nodes.
        let kept = ["partitions"].into_iter().chain((!cluster.has_room_for_default()).then_some("replicas"));
        for (name, value) in kept.filter_map(|name| view?.get_key_value(name)) {
            settings.entry(name).or_insert(value.clone());
        }
        let mut step = Step::new(action_for(live), "topic", tenant, topic, topic::path(topic));
        step.compare(&cluster.kinds.topic, view, &settings).with_context(|| step.title())?;
        let nodes = cluster.nodes;
        ensure!(
            step.body["replicas"].as_u64() <= Some(nodes),
            "{}: replicas can be at most {nodes}, the number of nodes",
            step.title()
        );
        self.add(step);
        self.schemas(tenant, topic, live.map(|it| &it.schemas), &wanted.schemas);

        self.subscriptions((tenant, topic), live.map(|it| &it.subscriptions), &wanted.subscriptions, cluster)
    }

    fn subscriptions(
        &mut self,
        (tenant, topic): (Option<&str>, &str),
        live: Option<&BTreeMap<String, Settings>>,
        wanted: &BTreeMap<String, Settings>,
        cluster: &Cluster,
    ) -> anyhow::Result<()> {
        let step_for = |action, name: &str| {
            let path = format!("{}/{name}", subscription::collection(topic));
            Step::new(action, "subscription", tenant, &format!("{topic}/{name}"), path)
        };
        let is_linked = |name: &String| live.and_then(|it| it.get(name)).is_some_and(link::is_linked);
        for (name, settings) in wanted.iter().filter(|(name, _)| !is_linked(name)) {
            let view = live.and_then(|it| it.get(name));
            let mut step = step_for(action_for(view), name);
            let [old, new] = [view, Some(settings)].map(|it| it.and_then(|it| it.get("sink")).unwrap_or(&Value::Null));
            let compared = step.compare(&cluster.kinds.subscription, view, settings);
            compared.and_then(|()| step.compare_sink(old, new)).with_context(|| step.title())?;
            self.add(step);
        }
        let unlisted = live.into_iter().flat_map(BTreeMap::keys);
        let unlisted = unlisted.filter(|name| !wanted.contains_key(*name) && !is_linked(name));
        self.deletions.extend(unlisted.map(|name| step_for(Action::Delete, name)));
        Ok(())
    }
}
