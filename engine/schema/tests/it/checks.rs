//! What is refused, how the refusal reads, and what hostile schemas and data can cost.

use serde_json::{Value, json};
use weirline_schema::{CompiledSchema, Violation};

fn compiled(schema: &Value) -> CompiledSchema {
    CompiledSchema::new(&schema.to_string()).unwrap_or_else(|error| panic!("{schema}: {error}"))
}

fn check(schema: &CompiledSchema, data: &str) -> Result<(), Violation> {
    schema.check(data.as_bytes(), &mut 1_000_000)
}

fn refusal_of(schema: &Value) -> String {
    CompiledSchema::new(&schema.to_string()).err().unwrap_or_else(|| panic!("{schema} is taken")).to_string()
}

#[test]
fn refusal_names_the_path_and_the_rule_and_shows_no_value() {
    let item = json!({"required": ["sku"], "properties": {"count": {"type": "integer", "minimum": 1}}});
    let schema = compiled(&json!({"type": "object", "properties": {"items": {"items": item}}}));
    assert_eq!(check(&schema, r#"{"items": [{"sku": "a", "count": 2}]}"#), Ok(()));
    for (data, expected) in [
        (
            r#"{"items": [{"sku": "a"}, {"sku": "b", "count": -777}]}"#,
            "at /items/1/count: value is less than the minimum of 1 (rule #/properties/items/items/properties/count/minimum)",
        ),
        (r#"{"items": [{}]}"#, r#"at /items/0: "sku" is a required property (rule #/properties/items/items/required)"#),
        (r#""secret""#, r#"at its top level: value is not of type "object" (rule #/type)"#),
        ("{secret", "it is not JSON: key must be a string at line 1 column 2"),
    ] {
        assert_eq!(check(&schema, data).unwrap_err().to_string(), expected);
    }
}

#[test]
fn verdicts_are_those_of_the_validator_without_the_meter() {
    let tree =
        json!({"$defs": {"a b": {"type": "array", "items": {"$ref": "#/$defs/a%20b"}}}, "$ref": "#/$defs/a%20b"});
    let schemas = [
        json!(true),
        json!(false),
        tree,
        json!({"enum": [1, "a", [1], {"a": null}]}),
        json!({"uniqueItems": true, "contains": {"multipleOf": 2}}),
        json!({"minLength": 2, "maxLength": 2, "pattern": "^[a-zé]+$"}),
        json!({"propertyNames": {"maxLength": 1}, "patternProperties": {"^a": {"type": "null"}}}),
        json!({"oneOf": [{"type": "integer"}, {"minimum": 2}], "unevaluatedProperties": false}),
        json!({"$schema": "http://json-schema.org/draft-07/schema#", "format": "date"}),
    ];
    let values = json!([null, 1, 1.0, 2, 2.5, "a", "éa", "2026-01-31", [], [[]], [1], [2, 2], [1, 2], {"a": null}, {"a": 1}, {"bc": 1}]);
    for schema in &schemas {
        let ours = compiled(schema);
        for value in values.as_array().unwrap() {
            let verdict = check(&ours, &value.to_string());
            assert_eq!(verdict.is_ok(), jsonschema::is_valid(schema, value), "{schema} of {value}");
            assert!(matches!(verdict, Ok(()) | Err(Violation::Rule { .. })), "{schema} of {value}: {verdict:?}");
        }
    }
}

#[test]
fn schema_that_reaches_outside_itself_or_is_unsound_is_refused_with_the_cause() {
    for (schema, cause) in [
        (json!({"$ref": "https://schemas.invalid/order.json"}), "outside the schema"),
        (json!({"properties": {"a": {"$ref": "other.json#/a"}}}), "outside the schema"),
        (json!({"$schema": "https://schemas.invalid/meta"}), "schemas.invalid"),
        (json!({"$ref": "#/$defs/absent"}), "no JSON pointer"),
        (json!({"allOf": [{"$ref": "#"}]}), "leads back to itself"),
        (json!({"$dynamicRef": "#a"}), "not supported"),
        (json!({"$ref": "#/$defs/a", "$defs": {"a": {"$id": "urn:a"}}}), "only at its top level"),
        (json!({"properties": {"a": {"type": "text"}}}), "#/properties/a/type"),
        (json!({"pattern": "^(?=a)b"}), "look-around"),
        (json!({"pattern": "(((a|b){100}c){100}d){100}"}), "512 KiB"),
        (json!([]), "JSON object"),
    ] {
        let refusal = refusal_of(&schema);
        assert!(refusal.contains(cause), "{schema}: {refusal}");
    }
}

/// Each level refers to the next, through what `link` makes of the reference.
fn chain(levels: usize, link: impl Fn(Value) -> Value) -> Value {
    let level = |at: usize| (format!("{at}"), link(json!({"$ref": format!("#/$defs/{}", at + 1)})));
    let definitions = (0..levels).map(level).chain([(levels.to_string(), json!({"type": "integer"}))]);
    json!({"$defs": Value::Object(definitions.collect()), "$ref": "#/$defs/0"})
}

#[test]
fn schema_that_multiplies_its_work_for_one_value_is_refused() {
    assert!(refusal_of(&chain(14, |next| json!({"allOf": [next, next]}))).contains("more than 4096 subschemas"));
    assert!(refusal_of(&chain(500, |next| next)).contains("more than 32 levels"));
    let patterns = Vec::from_iter((0..129).map(|at| json!({"pattern": format!("a{at}+")})));
    assert!(refusal_of(&json!({"anyOf": patterns})).contains("128 different patterns"));
}

#[test]
fn long_chain_of_references_compiles_and_compares() {
    let schema = chain(600, |next| json!({"items": next}));
    assert_eq!(check(&compiled(&schema), "[[[]]]"), Ok(()));
    let mut narrower = schema.clone();
    narrower["$defs"]["600"]["minimum"] = json!(0);
    assert!(weirline_schema::check_compatible(&schema.to_string(), &narrower.to_string()).is_err());
}

#[test]
fn check_stops_once_its_steps_are_spent() {
    let bounds = Vec::from_iter((0..1000).map(|at| json!({"not": {"const": at + 1}})));
    let zeros = json!(vec![0; 20_000]).to_string();
    let large = json!(Vec::from_iter((0..5000).map(|at| (1u64 << 63) + at))).to_string();
    for (schema, data) in [
        (json!({"items": {"allOf": bounds}}), zeros),
        (json!({"uniqueItems": true}), large),
        (json!({"pattern": "(a|b)*a(a|b){20}c"}), json!("ab".repeat(50_000)).to_string()),
    ] {
        let (schema, mut steps) = (compiled(&schema), 1_000_000);
        assert_eq!((schema.check(data.as_bytes(), &mut steps), steps), (Err(Violation::TooCostly), 0));
        assert_eq!(check(&schema, "null"), Ok(()), "the next check starts afresh");
    }
}

#[test]
fn work_that_doubles_with_each_level_of_the_data_ends() {
    let again = |most: u32| json!({"items": {"$ref": "#"}, "maxItems": most});
    let schema = compiled(&json!({"type": "array", "anyOf": [again(1), again(2), again(3)]}));
    let nested = |depth: usize, core: &str| format!("{}{core}{}", "[".repeat(depth), "]".repeat(depth));
    assert_eq!(check(&schema, &nested(100, "")), Ok(()));
    assert!(check(&schema, &nested(100, "1")).is_err());
    assert!(matches!(check(&schema, &nested(100_000, "")), Err(Violation::NotJson(_))));
}

#[test]
fn naming_a_fault_takes_the_same_steps_and_gathers_few_errors() {
    let schema = compiled(&json!({"anyOf": vec![json!({"items": {"type": "string"}}); 20]}));
    let (data, mut steps) = (json!(vec![1; 50_000]).to_string(), 1_000_000);
    assert_eq!(schema.check(data.as_bytes(), &mut steps), Err(Violation::Unexplained));
    assert!(steps > 800_000, "{steps}");
    assert!(matches!(schema.check(b"[1, 1, 1, 1]", &mut 10_000), Err(Violation::Rule { .. })));
    assert_eq!(schema.check(b"[1, 1, 1, 1]", &mut 300), Err(Violation::Unexplained));
}

#[test]
fn only_a_large_pattern_keeps_a_schema_off_the_cores() {
    let uuid = "^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}$";
    assert!(compiled(&json!({"pattern": uuid})).is_quick());
    let large = compiled(&json!({"pattern": "^(a|b.){1,255}$"}));
    assert!(!large.is_quick() && check(&large, r#""abé""#).is_ok() && check(&large, r#""c""#).is_err());
}
