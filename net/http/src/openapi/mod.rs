//! The OpenAPI 3.1 document. Its paths come from the route table, and its schemas from the types that the routes take
//! and give, so none can disagree.

mod parameters;
mod schemas;
pub(crate) mod shapes;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::{Map, Value, json};
use weirline_record::Event;
use weirline_record::http::{BATCH_TYPE, STRUCTURED_TYPE};

use self::schemas::Schemas;
use crate::{Access, Content, Effect, ROUTES, Route, answer, fault};

const EVENT_HEADERS: [&str; 6] = ["ce-specversion", "ce-id", "ce-source", "ce-type", "ce-subject", "ce-partitionkey"];

/// What `/openapi.json` serves.
pub fn document() -> &'static Value {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(generate);
    &DOCUMENT
}

/// The schema of a route's JSON body.
pub(crate) fn request_schema(route: &Route) -> &'static Value {
    &document()["paths"][route.pattern][route.method.to_lowercase()]["requestBody"]["content"][answer::JSON]["schema"]
}

/// The members of the object that `schema` refers to, with their schemas.
pub(crate) fn members_of(schema: &Value) -> Option<&'static Map<String, Value>> {
    document()["components"]["schemas"][schemas::name_in(schema)?]["properties"].as_object()
}

fn generate() -> Value {
    let (mut requests, mut answers) = (Schemas::of_requests(), Schemas::of_answers());
    let (mut paths, mut puts) = (BTreeMap::<&str, Map<String, Value>>::new(), Vec::new());
    for route in ROUTES {
        let (request, answer) = (content(route.request, &mut requests), content(route.answer, &mut answers));
        if let ("PUT", Some(request), Some(answer)) = (route.method, &request, &answer) {
            puts.push((request[answer::JSON]["schema"].clone(), answer[answer::JSON]["schema"].clone()));
        }
        paths.entry(route.pattern).or_default().insert(route.method.to_lowercase(), operation(route, request, answer));
    }
    answers.0.subschema_for::<fault::Document>();
    let mut schemas = requests.merged(answers, &puts);
    schemas["Problem"]["properties"]["code"]["enum"] = fault::codes().into_iter().map(|(code, _)| code).collect();
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Weirline",
            "summary": "A durable CloudEvents broker",
            "version": env!("CARGO_PKG_VERSION"),
            "license": {"name": "Apache 2.0", "identifier": env!("CARGO_PKG_LICENSE")},
        },
        "servers": [{"url": "/"}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "parameters": parameters::all(),
            "responses": problem_responses(),
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer", "description": "Needed once the node has an [auth] table."},
            },
        },
    })
}

fn reference(section: &str, name: &str) -> Value {
    json!({"$ref": format!("#/components/{section}/{name}")})
}

fn operation(route: &Route, request: Option<Value>, answer: Option<Value>) -> Value {
    let headers = EVENT_HEADERS.into_iter().filter(|_| matches!(route.request, Content::Events));
    let handshake = (route.method == "OPTIONS").then_some("WebHook-Request-Origin");
    let tenant = matches!(route.access, Access::Admitted | Access::Granted(_)).then_some(crate::client::TENANT_HEADER);
    let conditions = ["If-Match", "If-None-Match"].into_iter().filter(|_| route.is_conditional());
    let headers = headers.chain(handshake).chain(tenant).chain(conditions);
    let parameters = route.parameters().chain(route.query.iter().copied().map(parameters::key_in_query)).chain(headers);
    let (security, description) = match route.access {
        Access::Public => (json!([]), "Needs no credentials.".to_owned()),
        Access::Admitted => (json!([{"bearer": []}, {}]), "Needs no grant.".to_owned()),
        Access::Operator => (json!([{"bearer": []}, {}]), "Needs the admin token.".to_owned()),
        Access::Monitor => (json!([{"bearer": []}, {}]), "Needs the admin token, or one made to monitor.".to_owned()),
        Access::Granted(action) => (json!([{"bearer": []}, {}]), format!("Needs {}.", action.needs())),
    };
    let rule = match route.access {
        Access::Granted(action) => format!("{action:?}"),
        other => format!("{other:?}"),
    };
    let mut operation = json!({
        "operationId": route.operation,
        "summary": route.summary,
        "description": description,
        "tags": [tag(route)],
        "security": security,
        "x-access": rule.to_lowercase(),
        "parameters": parameters.map(|name| reference("parameters", name)).collect::<Value>(),
        "responses": responses(route, answer),
    });
    if let Some(content) = request {
        operation["requestBody"] = json!({"content": content});
    }
    operation
}

fn tag(route: &Route) -> &'static str {
    let resources = [
        "links",
        "agents",
        "a2a",
        "dead-letters",
        "subscribers",
        "subscriptions",
        "events",
        "topics",
        "cluster",
        "tenants",
    ];
    resources
        .into_iter()
        .find(|resource| route.pattern.split('/').any(|segment| segment == *resource))
        .unwrap_or("node")
}

fn content(content: Content, schemas: &mut Schemas) -> Option<Value> {
    let event = schemas.0.subschema_for::<Event>();
    Some(match content {
        Content::Nothing => return None,
        Content::Json(shape) => json!({(answer::JSON): {"schema": shape(&mut schemas.0)}}),
        Content::List(member, shape) => {
            let item = shape(&mut schemas.0).to_value();
            json!({(answer::JSON): {"schema": schemas.list(member, item)}})
        }
        Content::Text(media_type) => json!({media_type: {"schema": {"type": "string"}}}),
        Content::Event => json!({STRUCTURED_TYPE: {"schema": event}}),
        Content::Events => json!({
            STRUCTURED_TYPE: {"schema": event},
            BATCH_TYPE: {"schema": {"type": "array", "items": event}},
            "*/*": {"schema": {"description": "Binary mode: the event's data. Its attributes are in `ce-` headers."}},
        }),
    })
}

fn responses(route: &Route, answer: Option<Value>) -> Map<String, Value> {
    let mut responses = Map::new();
    match answer {
        None => responses.insert("204".to_owned(), json!({"description": "Done"})),
        Some(content) if route.method == "PUT" => {
            responses.insert("201".to_owned(), json!({"description": "Created", "content": content}));
            responses.insert("200".to_owned(), json!({"description": "Updated", "content": content}))
        }
        Some(content) => responses.insert("200".to_owned(), json!({"description": "Done", "content": content})),
    };
    if route.has_settings() && route.method != "DELETE" {
        let tag = json!({"description": "Of the settings, for `If-Match`.", "schema": {"type": "string"}});
        responses.values_mut().for_each(|response| response["headers"] = json!({"ETag": tag}));
    }
    if route.operation == "publish" {
        responses
            .insert("202".to_owned(), json!({"description": "Stored; the answer to `Prefer: reply`, with no body"}));
    }
    let (guarded, has_body) = (route.access != Access::Public, !matches!(route.request, Content::Nothing));
    let failures = [
        (307, route.pattern.contains("{subscription}") && route.effect != Effect::Reads),
        (400, true),
        (401, guarded),
        (403, true),
        (404, guarded || route.parameters().next().is_some()),
        (408, true),
        (409, route.effect != Effect::Reads),
        (412, route.is_conditional()),
        (413, has_body),
        (415, has_body),
        (429, guarded),
        (431, true),
        (503, true),
        (504, guarded),
        (507, route.effect != Effect::Reads),
    ];
    for (status, _) in failures.into_iter().filter(|(_, possible)| *possible) {
        responses.insert(status.to_string(), reference("responses", &format!("Problem{status}")));
    }
    responses
}

fn problem_responses() -> Map<String, Value> {
    let mut codes = BTreeMap::<u16, Vec<&str>>::new();
    for (code, status) in fault::codes() {
        codes.entry(status).or_default().push(code);
    }
    // A method that a path lacks is no operation, so nothing could refer to this one.
    codes.remove(&405);
    let response = |(status, codes): (u16, Vec<&str>)| {
        let header = |description, kind| json!({"description": description, "schema": {"type": kind}});
        let headers = match status {
            307 => json!({"Location": header("The same request, on the node that can serve it.", "string")}),
            401 => json!({"WWW-Authenticate": header("`Bearer`.", "string")}),
            429 | 503 => json!({"Retry-After": header("Seconds to wait.", "integer")}),
            _ => json!({}),
        };
        let title = fault::title_of(status);
        let response = json!({
            "description": format!("{title}: `{}`", codes.join("`, `")),
            "headers": headers,
            "content": {fault::MEDIA_TYPE: {"schema": reference("schemas", "Problem")}},
        });
        (format!("Problem{status}"), response)
    };
    codes.into_iter().map(response).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn collect_references(value: &Value, found: &mut BTreeSet<String>) {
        found.extend(value.get("$ref").and_then(Value::as_str).map(str::to_owned));
        let members = value.as_object().into_iter().flat_map(Map::values);
        members.chain(value.as_array().into_iter().flatten()).for_each(|inner| collect_references(inner, found));
    }

    #[test]
    fn document_has_exactly_the_routes_of_the_table() {
        let document = document();
        let paths = document["paths"].as_object().unwrap();
        assert_eq!(paths.values().map(|path| path.as_object().unwrap().len()).sum::<usize>(), ROUTES.len());
        assert_eq!(ROUTES.iter().map(|route| route.operation).collect::<BTreeSet<_>>().len(), ROUTES.len());
        for route in ROUTES {
            assert_eq!(paths[route.pattern][route.method.to_lowercase()]["operationId"], route.operation);
            let in_path = route.parameters().map(|name| (name, "path"));
            for (name, place) in in_path.chain(route.query.iter().map(|name| (*name, "query"))) {
                let key = if place == "query" { parameters::key_in_query(name) } else { name };
                let parameter = &document["components"]["parameters"][key];
                assert_eq!((parameter["name"].as_str(), parameter["in"].as_str()), (Some(name), Some(place)));
            }
        }
    }

    #[test]
    fn no_two_types_share_a_name() {
        for name in document()["components"]["schemas"].as_object().unwrap().keys() {
            assert!(!name.ends_with(|c: char| c.is_ascii_digit()), "{name} needs #[schemars(rename = \"...\")]");
        }
    }

    #[test]
    fn every_reference_resolves_and_every_component_is_used() {
        let document = document();
        let mut referenced = BTreeSet::new();
        collect_references(document, &mut referenced);
        let names = |section: &'static str| {
            let components = document["components"][section].as_object().unwrap();
            components.keys().map(move |name| format!("#/components/{section}/{name}"))
        };
        assert_eq!(referenced, ["schemas", "parameters", "responses"].into_iter().flat_map(names).collect());
    }
}
