//! A manifest as YAML. Reading checks all that can be checked without changing anything.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;
use weirline_agents::completed_card;
use weirline_broker::SCHEMA_BYTES;
use weirline_broker::delivery::MANY_TOPICS;
use weirline_filter::{DEPTH_CEILING, Filter, FilterLimits};
use weirline_record::time::{format_rfc3339, parse_rfc3339_ms};
use yaml_rust2::Yaml;

use super::live::Cluster;
use super::schema::{Kinds, unknown};
use super::{Contents, Manifest, Settings, Tenant, Topic, link, sink, yaml};
use crate::{output, values};

const VERSION: u64 = 1;

pub fn read(text: &str, cluster: &Cluster) -> anyhow::Result<Manifest> {
    let (mut file, kinds) = (mapping(yaml::parse(text)?)?, &cluster.kinds);
    // As a failed `export > FILE` leaves it. With --prune it would delete everything.
    ensure!(file.keys().any(|key| key != "version"), "the file is empty; to mean no topics, write `topics: {{}}`");
    let version = file.remove("version").unwrap_or(VERSION.into());
    ensure!(
        output::cell(&version) == VERSION.to_string(),
        "the file has version {version}, and this weirline reads version {VERSION}"
    );
    only(&file, &["version", "topics", "subscriptions", "links", "agents", "tenants"])?;
    let mut manifest = Manifest { own: contents(&mut file, kinds)?, tenants: None };
    let Some(tenants) = file.remove("tenants") else { return Ok(manifest) };
    let mut tenants = named("tenant", tenants, |_, mut tenant| {
        only(&tenant, &["quotas", "topics", "subscriptions", "links", "agents"])?;
        let quotas = mapping(tenant.remove("quotas").unwrap_or_default()).and_then(|given| kinds.quotas.checked(given));
        Ok(Tenant { quotas: quotas.context("quotas")?, contents: contents(&mut tenant, kinds)? })
    })?;
    let own = std::mem::take(&mut tenants.entry(cluster.tenant.clone()).or_default().contents);
    if !own.is_empty() {
        ensure!(manifest.own.is_empty(), "tenant {} is the caller's own, and is also at the top level", cluster.tenant);
        manifest.own = own;
    }
    // An operator's export has the key even with no tenants, and is then of use to anyone.
    let says_more = tenants.len() > 1 || !tenants[&cluster.tenant].quotas.is_empty();
    ensure!(cluster.spans_tenants || !says_more, "the file has tenants, which needs the admin token and no --tenant");
    Ok(Manifest { tenants: cluster.spans_tenants.then_some(tenants), ..manifest })
}

fn mapping(value: Value) -> anyhow::Result<Settings> {
    match value {
        Value::Null => Ok(Settings::new()),
        Value::Object(members) => Ok(members),
        _ => bail!("expected a mapping, with a name and a colon on each line"),
    }
}

fn only(members: &Settings, known: &[&str]) -> anyhow::Result<()> {
    let stranger = members.keys().find(|key| !known.contains(&key.as_str()));
    stranger.map_or(Ok(()), |key| Err(unknown(key, known.iter().copied())))
}

fn named<T>(
    kind: &str,
    value: Value,
    read: impl Fn(&str, Settings) -> anyhow::Result<T>,
) -> anyhow::Result<BTreeMap<String, T>> {
    let one = |(name, value): (String, Value)| {
        let thing = values::name(&name).map_err(|rule| anyhow!(rule)).and_then(|_| read(&name, mapping(value)?));
        thing.with_context(|| format!("{kind} {name}")).map(|thing| (name, thing))
    };
    mapping(value).with_context(|| format!("{kind}s"))?.into_iter().map(one).collect()
}

fn contents(members: &mut Settings, kinds: &Kinds) -> anyhow::Result<Contents> {
    let agents = named("agent", members.remove("agents").unwrap_or_default(), card)?;
    let topics = named("topic", members.remove("topics").unwrap_or_default(), |_, mut given| {
        let schemas = mapping(given.remove("schemas").unwrap_or_default()).context("schemas")?;
        for (event_type, schema) in &schemas {
            check_schema(schema).with_context(|| format!("the schema for {event_type:?}"))?;
        }
        let subscriptions = given.remove("subscriptions").unwrap_or_default();
        let subscriptions = named("subscription", subscriptions, |_, given| {
            ensure!(!given.contains_key("topics"), "one with topics belongs under the top-level key subscriptions");
            subscription(given, kinds)
        })?;
        only(&given, &Vec::from_iter(kinds.topic.0.keys().map(String::as_str).chain(["schemas", "subscriptions"])))?;
        let mut settings = kinds.topic.checked(given)?;
        for name in settings.get_mut("required_attributes").and_then(Value::as_array_mut).into_iter().flatten() {
            *name = output::cell(name).to_ascii_lowercase().into();
        }
        Ok(Topic { settings, subscriptions, schemas })
    })?;
    let subscriptions = named("subscription", members.remove("subscriptions").unwrap_or_default(), |_, given| {
        let settings = subscription(given, kinds)?;
        let pattern =
            settings.get("topics").and_then(Value::as_str).context("it needs topics, a pattern such as 'orders.*'")?;
        values::name_or_pattern(pattern).map_err(|rule| anyhow!("topics: {rule}"))?;
        Ok(settings)
    })?;
    let links = named("link", members.remove("links").unwrap_or_default(), |_, given| link::checked(given))?;
    Ok(Contents { subscriptions, topics, agents, links })
}

fn check_schema(schema: &Value) -> anyhow::Result<()> {
    let text = schema.to_string();
    ensure!(text.len() <= SCHEMA_BYTES, "it can have {SCHEMA_BYTES} bytes at most");
    Ok(weirline_schema::CompiledSchema::new(&text).map(drop)?)
}

/// In the spelling of a view, so that what is the same compares as the same.
fn subscription(given: Settings, kinds: &Kinds) -> anyhow::Result<Settings> {
    let mut settings = kinds.subscription.checked(given)?;
    if let Some(start) = settings.get_mut("start").filter(|start| **start != "earliest" && **start != "latest") {
        let time =
            start.as_str().and_then(parse_rfc3339_ms).context("start must be earliest, latest or an RFC 3339 time");
        *start = format_rfc3339(time?).into();
    }
    if let Some(filters) = settings.get("filters").map(Value::to_string) {
        // The server has the last word on their size.
        Filter::compile(&filters, &FilterLimits { bytes: filters.len(), depth: DEPTH_CEILING })?.check_can_match()?;
    }
    settings.get_mut("sink").and_then(Value::as_object_mut).map_or(Ok(()), sink::checked).context("sink")?;
    Ok(settings)
}

/// The server passes over a field that it does not know, which in a file would hide a typing mistake.
fn card(name: &str, mut given: Settings) -> anyhow::Result<Settings> {
    given.retain(|_, value| !value.is_null());
    let card = completed_card(name, given.clone()).map_err(|problem| anyhow!(problem.detail))?;
    let plain = |field: &str| field.replace('_', "").to_lowercase();
    match given.keys().find(|field| !card.keys().any(|known| plain(known) == plain(field))) {
        Some(field) => bail!("unknown key {field:?}; an agent has the fields of an A2A agent card"),
        None => Ok(card),
    }
}

/// The live cluster's manifest, with only the settings that someone chose.
pub fn write(manifest: &Manifest, cluster: &Cluster, as_json: bool) -> anyhow::Result<String> {
    let mut file = vec![("version", Yaml::Integer(VERSION as i64))];
    file.extend(written_contents(&manifest.own, cluster));
    if file.iter().all(|(key, _)| *key != "topics") {
        file.insert(1, ("topics", yaml::mapping([])));
    }
    if let Some(tenants) = &manifest.tenants {
        let tenants = tenants.iter().filter_map(|(name, Tenant { quotas, contents })| {
            let quotas = cluster.kinds.quotas.chosen(quotas);
            let quotas = (!quotas.is_empty()).then(|| ("quotas", yaml::from_json(&quotas.into())));
            let is_listed = *name != cluster.tenant || quotas.is_some();
            is_listed
                .then(|| (name.as_str(), yaml::mapping(quotas.into_iter().chain(written_contents(contents, cluster)))))
        });
        file.push(("tenants", yaml::mapping(tenants)));
    }
    let text = yaml::write(&yaml::mapping(file))?;
    Ok(if as_json { yaml::parse(&text)?.to_string() } else { text })
}

fn written_contents(contents: &Contents, cluster: &Cluster) -> Vec<(&'static str, Yaml)> {
    let (mirrors, topics): (Vec<_>, Vec<_>) = contents.topics.iter().partition(|(_, it)| link::is_linked(&it.settings));
    for (name, _) in mirrors.iter().filter(|(_, it)| !it.subscriptions.values().all(link::is_linked)) {
        output::note(&format!(
            "note: topic {name} is a mirror, so it is left out, with the subscriptions that were made here"
        ));
    }
    let topics = topics.into_iter().map(|(name, topic)| (name.as_str(), written_topic(name, topic, cluster)));
    let links = contents.links.iter().filter(|(_, view)| !link::has_state(view, "promoted")).map(|(name, view)| {
        if view.get("has_token") == Some(&Value::Bool(true)) {
            output::note(&format!(
                "note: the token of link {name} is left out; a new link needs `token: ${{VARIABLE}}`"
            ));
        }
        (name.as_str(), yaml::from_json(&link::exported(view).into()))
    });
    let agents = contents.agents.iter().map(|(name, card)| {
        let (defaults, mut card) = (completed_card(name, Settings::new()).unwrap_or_default(), card.clone());
        card.retain(|field, value| defaults.get(field) != Some(value));
        (name.as_str(), yaml::from_json(&card.into()))
    });
    let kinds = [
        ("topics", yaml::mapping(topics)),
        ("subscriptions", written_subscriptions(MANY_TOPICS, &contents.subscriptions, cluster)),
        ("links", yaml::mapping(links)),
        ("agents", yaml::mapping(agents)),
    ];
    kinds.into_iter().filter(|(_, all)| all.as_hash().is_some_and(|all| !all.is_empty())).collect()
}

fn written_topic(topic: &str, Topic { settings: view, subscriptions, schemas }: &Topic, cluster: &Cluster) -> Yaml {
    let mut settings = cluster.kinds.topic.chosen(view);
    // The default of the first may differ elsewhere, and cannot be undone. That of the second follows the cluster's size.
    settings.remove("partitions");
    settings.retain(|name, value| name != "replicas" || *value != cluster.nodes || cluster.has_room_for_default());
    let subscriptions = (!subscriptions.values().all(link::is_linked))
        .then(|| ("subscriptions", written_subscriptions(topic, subscriptions, cluster)));
    let settings = view.get_key_value("partitions").into_iter().chain(&settings);
    let schemas = (!schemas.is_empty()).then(|| ("schemas", yaml::from_json(&schemas.clone().into())));
    yaml::mapping(
        settings.map(|(name, value)| (name.as_str(), yaml::from_json(value))).chain(schemas).chain(subscriptions),
    )
}

fn written_subscriptions(topic: &str, subscriptions: &BTreeMap<String, Settings>, cluster: &Cluster) -> Yaml {
    let subscriptions = subscriptions.iter().filter(|(_, view)| !link::is_linked(view)).map(|(name, view)| {
        let mut settings = cluster.kinds.subscription.chosen(view);
        if let Some(view) = settings.get_mut("sink") {
            if sink::has_secrets(view) {
                output::note(&format!(
                    "note: the sink of {topic}/{name} has a secret or headers, which are left out; a new subscription \
                     made from this file has none until they are given"
                ));
            }
            *view = sink::exported(view);
        }
        (name.as_str(), yaml::from_json(&settings.into()))
    });
    yaml::mapping(subscriptions)
}
