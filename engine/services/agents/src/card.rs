//! Agent cards: the fields that A2A knows, their shapes, and the defaults of those that it requires.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use weirline_control::agents as stored;

use super::protojson::snake_case;
use weirline_broker::{Code, Problem};

/// The most that one PUT may hold.
const CARD_BYTES: usize = 64 << 10;

pub type Card = Map<String, Value>;

enum Shape {
    Text,
    Flag,
    List(&'static Shape),
    /// Each member's name, whether it is required, and its shape. Others are let through.
    Object(&'static [(&'static str, bool, Shape)]),
}

use Shape::{Flag, List, Object, Text};

const TEXTS: Shape = List(&Text);
const ANY_OBJECT: Shape = Object(&[]);
const CAPABILITIES: Shape = Object(&[
    ("streaming", false, Flag),
    ("pushNotifications", false, Flag),
    ("extendedAgentCard", false, Flag),
    ("extensions", false, List(&Object(&[("uri", true, Text), ("required", false, Flag)]))),
]);
const SKILL: Shape = Object(&[
    ("id", true, Text),
    ("name", true, Text),
    ("description", true, Text),
    ("tags", true, TEXTS),
    ("examples", false, TEXTS),
    ("inputModes", false, TEXTS),
    ("outputModes", false, TEXTS),
]);
const FIELDS: [(&str, Shape); 14] = [
    ("name", Text),
    ("description", Text),
    ("version", Text),
    ("capabilities", CAPABILITIES),
    ("defaultInputModes", TEXTS),
    ("defaultOutputModes", TEXTS),
    ("skills", List(&SKILL)),
    ("supportedInterfaces", List(&ANY_OBJECT)),
    ("provider", Object(&[("url", true, Text), ("organization", true, Text)])),
    ("documentationUrl", Text),
    ("iconUrl", Text),
    ("securitySchemes", ANY_OBJECT),
    ("securityRequirements", List(&ANY_OBJECT)),
    ("signatures", List(&Object(&[("protected", true, Text), ("signature", true, Text)]))),
];

/// Gives a member that is there under its snake_case name its usual one, and then does the same within it.
fn respell(object: &mut Card, name: &str, shape: &Shape) {
    if !object.contains_key(name) {
        let found = object.remove(&snake_case(name));
        object.extend(found.map(|value| (name.to_owned(), value)));
    }
    object.get_mut(name).into_iter().for_each(|value| shape.respell(value));
}

impl Shape {
    fn respell(&self, value: &mut Value) {
        match (self, value) {
            (List(shape), Value::Array(items)) => items.iter_mut().for_each(|item| shape.respell(item)),
            (Object(members), Value::Object(object)) => {
                members.iter().for_each(|(name, _, shape)| respell(object, name, shape));
            }
            _ => {}
        }
    }

    fn check(&self, path: &str, value: &Value) -> Result<(), String> {
        match (self, value) {
            (Text, Value::String(_)) | (Flag, Value::Bool(_)) => Ok(()),
            (List(shape), Value::Array(items)) => {
                items.iter().enumerate().try_for_each(|(index, item)| shape.check(&format!("{path}[{index}]"), item))
            }
            (Object(members), Value::Object(_)) => members.iter().try_for_each(|(name, required, shape)| {
                let absent = value[name].is_null() && !required;
                if absent { Ok(()) } else { shape.check(&format!("{path}.{name}"), &value[name]) }
            }),
            (Text, _) => Err(format!("{path} must be a string")),
            (Flag, _) => Err(format!("{path} must be true or false")),
            (List(_), _) => Err(format!("{path} must be a list")),
            (Object(_), _) => Err(format!("{path} must be an object")),
        }
    }
}

/// The command for a PUT. An omitted field keeps its value, and `null` takes it back to its default.
pub(super) fn command(name: &str, mut card: Card) -> Result<stored::Command, Problem> {
    FIELDS.iter().for_each(|(field, shape)| respell(&mut card, field, shape));
    // A signature covers a whole card, so it is never merged with an earlier one, and never outlives a change.
    let signed = card.get("signatures").is_some_and(|signatures| !signatures[0].is_null());
    let mut changes = BTreeMap::new();
    for (field, shape) in &FIELDS {
        let value = card.get(*field).filter(|value| !value.is_null());
        value.map_or(Ok(()), |value| shape.check(field, value)).map_err(Problem::invalid)?;
        if card.contains_key(*field) || signed || *field == "signatures" {
            changes.insert((*field).to_owned(), value.map(Value::to_string));
        }
    }
    if changes.values().flatten().map(String::len).sum::<usize>() > CARD_BYTES {
        return Err(Problem::new(Code::TooLarge, format!("an agent card can have at most {CARD_BYTES} bytes")));
    }
    let defaults = [
        ("name", json!(name)),
        ("description", json!(name)),
        ("version", json!("1.0.0")),
        ("capabilities", json!({"streaming": true, "pushNotifications": true})),
        ("defaultInputModes", json!(["text/plain", "application/json"])),
        ("defaultOutputModes", json!(["text/plain", "application/json"])),
        ("skills", json!([{"id": name, "name": name, "description": name, "tags": [name]}])),
    ];
    let defaults = defaults.into_iter().map(|(field, value)| (field.to_owned(), value.to_string())).collect();
    Ok(stored::Command::PutAgent { changes, defaults })
}

/// The card that a new agent gets from `card`.
pub fn completed_card(name: &str, card: Card) -> Result<Card, Problem> {
    let stored::Command::PutAgent { changes, defaults } = command(name, card)? else { unreachable!("it is a PUT") };
    let given = changes.into_iter().filter_map(|(field, text)| Some((field, text?)));
    Ok(parsed(&defaults.into_iter().chain(given).collect()))
}

pub(super) fn of(agent: &stored::Agent) -> Card {
    parsed(&agent.card)
}

fn parsed(card: &stored::Card) -> Card {
    card.iter().map(|(field, text)| (field.clone(), serde_json::from_str(text).unwrap_or_default())).collect()
}
