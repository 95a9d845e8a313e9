//! The document's schemas, derived from the types that the routes take and give.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{Schema, SchemaGenerator};
use serde_json::{Map, Value, json};
use weirline_broker::TopicView;
use weirline_broker::delivery::SubscriptionRequest;

const PATH: &str = "#/components/schemas/";

/// Collects the schemas of one direction. An `Option` may be left out of a request, and is `null` in an answer.
pub(super) struct Schemas(pub SchemaGenerator);

impl Schemas {
    pub fn of_requests() -> Schemas {
        Schemas::with(SchemaSettings::draft2020_12().for_deserialize())
    }

    pub fn of_answers() -> Schemas {
        Schemas::with(SchemaSettings::draft2020_12().for_serialize())
    }

    fn with(mut settings: SchemaSettings) -> Schemas {
        settings.definitions_path = PATH.into();
        Schemas(settings.with_transform(RecursiveTransform(simplify)).into_generator())
    }

    /// An object whose one member lists such items, named after them.
    pub fn list(&mut self, member: &str, item: Value) -> Value {
        let name = format!("{}List", name_in(&item).expect("the items of a list have a name"));
        let list =
            json!({"type": "object", "required": [member], "properties": {member: {"type": "array", "items": item}}});
        let reference = json!({"$ref": format!("{PATH}{name}")});
        self.0.definitions_mut().insert(name, list);
        reference
    }

    /// Both directions together. `puts` has the request and the answer of each PUT.
    pub fn merged(mut self, mut answers: Schemas, puts: &[(Value, Value)]) -> Map<String, Value> {
        let mut all = answers.0.take_definitions(true);
        // Of a type that goes both ways, the request's schema asks for less.
        all.extend(self.0.take_definitions(true));
        puts.iter().for_each(|(request, answer)| accept_shown(&mut all, request, answer));
        let defaults = [
            ("TopicRequest", json!(TopicView::defaults())),
            ("SubscriptionRequest", json!(SubscriptionRequest::defaults())),
        ];
        for (request, defaults) in defaults {
            let members = all[request]["properties"].as_object_mut().into_iter().flatten();
            for (name, setting) in members.filter(|(_, member)| member["readOnly"] != true) {
                // As `default`, generated clients would send it, and reset what an update means to keep.
                setting["x-default"] = defaults[name].clone();
            }
        }
        all
    }
}

/// The schema that `schema` refers to, be that optional or not.
pub(super) fn name_in(schema: &Value) -> Option<&str> {
    schema["$ref"].as_str().or(schema["anyOf"][0]["$ref"].as_str())?.strip_prefix(PATH)
}

/// Lets a request hold what only its answer has, so that the answer can be sent back.
fn accept_shown(all: &mut Map<String, Value>, request: &Value, answer: &Value) {
    let Some((request, answer)) = name_in(request).zip(name_in(answer)) else { return };
    let Some(shown) = all[answer]["properties"].as_object().cloned() else { return };
    for (name, member) in shown {
        let Some(taken) = all[request].get_mut("properties").and_then(Value::as_object_mut) else { return };
        match taken.get(&name).cloned() {
            Some(setting) => accept_shown(all, &setting, &member),
            None => drop(taken.insert(name, json!({"readOnly": true}))),
        }
    }
}

/// Leaves out what only Rust means, and writes a choice of words as one `enum`.
fn simplify(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else { return };
    if let Some(format) = schema.get("format").and_then(Value::as_str).filter(|format| format.starts_with("uint")) {
        if format == "uint32" {
            schema.entry("maximum").or_insert(u32::MAX.into());
        }
        schema.remove("format");
    }
    schema.retain(|keyword, value| keyword != "default" || !value.is_null());
    let choices = schema.get("oneOf").and_then(Value::as_array).cloned().unwrap_or_default();
    if !choices.is_empty() && choices.iter().all(|choice| choice["type"] == "string") {
        let words = |choice: &Value| choice["enum"].as_array().cloned().unwrap_or(vec![choice["const"].clone()]);
        let meaning =
            |choice: &Value| Some(format!("`{}`: {}", choice["const"].as_str()?, choice["description"].as_str()?));
        let described = schema.get("description").and_then(Value::as_str).map(str::to_owned);
        let description: Vec<_> = described.into_iter().chain(choices.iter().filter_map(meaning)).collect();
        schema.remove("oneOf");
        schema.insert("type".to_owned(), "string".into());
        schema.insert("enum".to_owned(), choices.iter().flat_map(words).collect());
        schema.insert("description".to_owned(), description.join(" ").into());
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
}
