//! The changes that the manual lists as needing no `--force`, and those that need it.

use serde_json::{Value, json};
use weirline_schema::{Incompatible, check_compatible};

fn order() -> Value {
    json!({
        "type": "object",
        "required": ["id", "total"],
        "properties": {
            "id": {"type": "string", "pattern": "^o-[0-9]+$"},
            "total": {"type": "integer", "minimum": 1},
            "state": {"enum": ["open", "paid"]},
            "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
        },
        "$defs": {"line": {"type": "object", "properties": {"sku": {"type": "string"}}}},
    })
}

/// Sets the member at `pointer`, which need not exist yet.
fn changed(mut schema: Value, pointer: &str, value: Value) -> Value {
    let (parent, name) = pointer.rsplit_once('/').unwrap();
    schema.pointer_mut(parent).unwrap()[name] = value;
    schema
}

fn verdict(old: &Value, pointer: &str, value: Value) -> Result<(), Incompatible> {
    check_compatible(&old.to_string(), &changed(old.clone(), pointer, value).to_string())
}

#[test]
fn version_that_takes_more_or_describes_a_new_optional_property_is_compatible() {
    for (pointer, value) in [
        ("/description", json!("An order")),
        ("/properties/id/description", json!("Its number")),
        ("/required", json!(["id"])),
        ("/properties/note", json!({"type": "string"})),
        ("/$defs/line/properties/id", json!({"type": "integer"})),
        ("/properties/total/type", json!("number")),
        ("/properties/total/minimum", json!(0)),
        ("/properties/state/enum", json!(["open", "paid", "sent"])),
        ("/properties/id", json!(true)),
    ] {
        assert_eq!(verdict(&order(), pointer, value), Ok(()), "{pointer}");
    }
    let closed = changed(order(), "/additionalProperties", json!(false));
    assert_eq!(verdict(&closed, "/properties/note", json!({"type": "string"})), Ok(()));
    assert_eq!(verdict(&closed, "/additionalProperties", json!(true)), Ok(()));
}

#[test]
fn version_that_would_refuse_what_the_old_one_took_is_not() {
    for (pointer, value) in [
        ("/required", json!(["id", "total", "state"])),
        ("/required", json!(["id", "total", "note"])),
        ("/additionalProperties", json!(false)),
        ("/properties/total/type", json!("string")),
        ("/properties/total/minimum", json!(2)),
        ("/properties/state/enum", json!(["open"])),
        ("/properties/id/pattern", json!("^o-[0-9]{4}$")),
        ("/properties/lines/maxItems", json!(10)),
        ("/$defs/line/properties/sku/maxLength", json!(8)),
    ] {
        assert!(verdict(&order(), pointer, value).is_err(), "{pointer}");
    }
    let added_and_required = changed(order(), "/properties/note", json!({"type": "string"}));
    let added_and_required = changed(added_and_required, "/required", json!(["id", "total", "note"]));
    assert!(check_compatible(&order().to_string(), &added_and_required.to_string()).is_err());
}

#[test]
fn property_that_the_old_version_spoke_of_in_another_way_is_not_taken_for_unused() {
    for old in [
        json!({"properties": {}, "required": ["a"]}),
        json!({"properties": {}, "additionalProperties": {"type": "integer"}}),
        json!({"properties": {}, "patternProperties": {"^a": {"type": "integer"}}}),
        json!({"properties": {}, "allOf": [{"properties": {"a": {"type": "integer"}}}]}),
    ] {
        assert!(verdict(&old, "/properties/a", json!({"type": "string"})).is_err(), "{old}");
    }
}

#[test]
fn refusal_describes_the_data_that_would_be_lost() {
    let refusal = verdict(&json!({"type": "string"}), "/maxLength", json!(50)).unwrap_err().to_string();
    assert!(refusal.ends_with(r#"namely what matches {"minLength":51,"type":"string"}"#), "{refusal}");
}
