//! The settings that the server has, with their types and defaults, from its `/openapi.json`.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;
use weirline_node::units;

use super::Settings;
use crate::admin::Admin;
use crate::output::{cell, items};

pub struct Setting {
    pub default: Value,
    /// It cannot change once the thing is made.
    pub is_fixed: bool,
    /// It can be raised, and never lowered.
    pub is_rising: bool,
    /// `null` is a value of its own, such as no limit.
    takes_null: bool,
    schema: Value,
}

/// The settings of one kind of thing.
pub struct Kind(pub BTreeMap<String, Setting>);

pub struct Kinds {
    pub topic: Kind,
    pub subscription: Kind,
    pub quotas: Kind,
}

impl Kinds {
    pub fn of_server(admin: &Admin) -> anyhow::Result<Kinds> {
        let document = admin.get("/openapi.json")?.json()?;
        let schemas = &document["components"]["schemas"];
        let is_current = schemas["TopicRequest"]["properties"]["partitions"].get("x-default").is_some();
        ensure!(is_current, "the server does not describe its defaults; upgrade it");
        let kind = |request: &Value, view: &Value| {
            let settings = request["properties"].as_object().into_iter().flatten();
            let settings = settings.filter(|(_, schema)| schema["readOnly"] != true).map(|(name, schema)| {
                let (shown, wanted) = (&view["properties"][name], schema["anyOf"].get(0).unwrap_or(schema));
                let setting = Setting {
                    default: schema["x-default"].clone(),
                    is_fixed: schema["x-fixed"] == true,
                    is_rising: schema["x-rising"] == true,
                    takes_null: allows(shown, "null") || shown["anyOf"].is_array(),
                    schema: wanted["$ref"]
                        .as_str()
                        .and_then(|to| document.pointer(to.get(1..)?))
                        .unwrap_or(wanted)
                        .clone(),
                };
                (name.clone(), setting)
            });
            Kind(settings.collect())
        };
        Ok(Kinds {
            topic: kind(&schemas["TopicRequest"], &schemas["Topic"]),
            subscription: kind(&schemas["SubscriptionRequest"], &schemas["Subscription"]),
            quotas: kind(&schemas["TenantRequest"]["properties"]["quotas"], &schemas["Tenant"]["properties"]["quotas"]),
        })
    }
}

impl Kind {
    /// The settings of a file as the API takes them. Objects within them are left to the caller.
    pub fn checked(&self, given: Settings) -> anyhow::Result<Settings> {
        let mut settings = Settings::new();
        for (name, value) in given {
            let setting = self.0.get(&name).ok_or_else(|| unknown(&name, self.0.keys().map(String::as_str)))?;
            let value = match value {
                Value::Null if !setting.takes_null => continue,
                none if setting.takes_null && (none.is_null() || none == "none") => Value::Null,
                value => conformed(&name, &setting.schema, value).with_context(|| name.clone())?,
            };
            settings.insert(name, value);
        }
        Ok(settings)
    }

    /// The settings in a view that are not at their defaults.
    pub fn chosen(&self, view: &Settings) -> Settings {
        let is_chosen = |(name, value): &(&String, &Value)| self.0.get(*name).is_some_and(|it| it.default != **value);
        view.iter().filter(is_chosen).map(|(name, value)| (name.clone(), value.clone())).collect()
    }
}

pub fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a str> + Clone) -> anyhow::Error {
    let likeness = |other: &&str| strsim::jaro_winkler(&name.to_lowercase(), other);
    match known.clone().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|nearest| likeness(nearest) > 0.8) {
        Some(nearest) => anyhow!("unknown key {name:?}; did you mean {nearest:?}?"),
        None => anyhow!("unknown key {name:?}; expected one of: {}", known.collect::<Vec<_>>().join(", ")),
    }
}

fn allows(schema: &Value, kind: &str) -> bool {
    schema["type"] == kind || items(&schema["type"]).iter().any(|one| one == kind)
}

fn conformed(name: &str, schema: &Value, value: Value) -> anyhow::Result<Value> {
    Ok(match value {
        Value::String(text) if allows(schema, "integer") => {
            let number = units::of_setting(name, &text).unwrap_or(text.parse().or(Err("give a whole number")));
            return conformed(name, schema, number.map_err(|advice| anyhow!("{text:?} will not do; {advice}"))?.into());
        }
        Value::Number(number) if allows(schema, "integer") => {
            let (least, most) =
                (schema["minimum"].as_u64().unwrap_or(0), schema["maximum"].as_u64().unwrap_or(u64::MAX));
            let whole = number.as_u64().filter(|&whole| whole >= least);
            let whole = whole.with_context(|| format!("it must be a whole number, {least} or more"))?;
            ensure!(whole <= most, "it must be at most {most}");
            whole.into()
        }
        Value::Array(list) if allows(schema, "array") => {
            list.into_iter().map(|item| conformed(name, &schema["items"], item)).collect::<anyhow::Result<_>>()?
        }
        value if schema["enum"].is_array() => {
            ensure!(items(&schema["enum"]).contains(&value), "it must be one of {}", cell(&schema["enum"]));
            value
        }
        text @ Value::String(_) if allows(schema, "string") => text,
        truth @ Value::Bool(_) if allows(schema, "boolean") => truth,
        object @ Value::Object(_) if allows(schema, "object") => object,
        other if schema["type"].is_null() => other,
        _ => {
            let words =
                [("integer", "a whole number"), ("array", "a list"), ("boolean", "true or false"), ("string", "text")];
            bail!("it must be {}", words.iter().find(|(kind, _)| allows(schema, kind)).map_or("a mapping", |it| it.1))
        }
    })
}
