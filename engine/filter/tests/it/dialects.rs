use serde_json::{Value, json};
use weirline_filter::{Filter, FilterLimits};

use crate::{compile, event};

fn matches(filters: Value) -> bool {
    let event = event(json!({"region": "eu-west", "amount": -2147483648, "zero": 0, "urgent": true, "data": {"a": 1}}));
    compile(&filters).unwrap().matches(event.view())
}

#[test]
fn empty_list_matches_everything() {
    assert!(matches(json!([])));
    assert!(compile(&json!([])).unwrap().is_empty());
    assert!(!compile(&json!([{"sql": "true"}])).unwrap().is_empty());
}

#[test]
fn comparisons_need_every_named_attribute_and_respect_case() {
    assert!(matches(json!([{"exact": {"type": "shop.order.placed", "region": "eu-west", "specversion": "1.0"}}])));
    assert!(matches(json!([{"prefix": {"type": "shop."}}, {"suffix": {"type": ".placed"}}])));
    assert!(!matches(json!([{"exact": {"type": "shop.order.placed", "region": "eu"}}])));
    assert!(!matches(json!([{"prefix": {"type": "shop."}}, {"suffix": {"type": "shop."}}])));
    assert!(!matches(json!([{"prefix": {"type": ".placed"}}])));
    assert!(!matches(json!([{"exact": {"region": "EU-WEST"}}])));
    assert!(!matches(json!([{"prefix": {"absent": "x"}}])));
}

#[test]
fn attribute_names_fold_to_lower_case() {
    assert!(matches(json!([{"exact": {"Region": "eu-west"}}, {"sql": "REGION = 'eu-west'"}])));
}

#[test]
fn integers_and_booleans_compare_by_their_canonical_text() {
    assert!(matches(json!([{"exact": {"amount": "-2147483648", "zero": "0", "urgent": "true"}}])));
    assert!(matches(json!([{"prefix": {"amount": "-21"}}, {"suffix": {"amount": "648"}}])));
    assert!(!matches(json!([{"exact": {"zero": "00"}}])));
}

#[test]
fn data_is_not_an_attribute() {
    assert!(!matches(json!([{"any": [{"prefix": {"data": "{"}}, {"sql": "EXISTS data"}]}])));
}

#[test]
fn all_any_and_not_combine() {
    let (yes, no) = (json!({"exact": {"id": "a-1"}}), json!({"exact": {"id": "b"}}));
    assert!(matches(json!([{"all": [yes, {"not": no}, {"any": [no, yes]}]}])));
    assert!(!matches(json!([{"all": [yes, no]}])));
    assert!(!matches(json!([{"any": [no, {"not": yes}]}])));
}

#[test]
fn sql_error_is_false_for_its_own_entry_only() {
    assert!(matches(json!([{"any": [{"sql": "absent = 1"}, {"sql": "urgent"}]}])));
    assert!(matches(json!([{"not": {"sql": "absent = 1"}}])));
}

#[test]
fn bad_filter_is_refused_with_its_path() {
    let cases = [
        ("[", "filters: not valid JSON"),
        (r#"{"sql":"true"}"#, "filters: expected a list of filters, found an object"),
        ("[7]", "filters[0]: expected an object that names one dialect, found a number"),
        ("[{}]", "filters[0]: a filter needs a dialect"),
        (r#"[{"sql":"true","sql":"false"}]"#, "filters[0]: a filter has exactly one dialect"),
        (r#"[{"sql":"true"},{"regex":{}}]"#, "filters[1]: unknown dialect \"regex\"; use exact,"),
        (r#"[{"all":[]}]"#, "filters[0].all: needs at least one filter"),
        (r#"[{"any":[]}]"#, "filters[0].any: needs at least one filter"),
        (r#"[{"not":[]}]"#, "filters[0].not: expected an object that names one dialect, found a list"),
        (r#"[{"exact":{}}]"#, "filters[0].exact: needs at least one attribute"),
        (r#"[{"exact":{"":"a"}}]"#, "filters[0].exact: \"\" is not an attribute name"),
        (r#"[{"exact":{"a\nb":"a"}}]"#, "filters[0].exact: \"a\\nb\" is not an attribute name"),
        (r#"[{"exact":{"id":"a","ID":"b"}}]"#, "filters[0].exact.ID: the attribute is named twice"),
        (r#"[{"prefix":{"id":""}}]"#, "filters[0].prefix.id: the string must not be empty"),
        (r#"[{"suffix":{"id":1}}]"#, "filters[0].suffix.id: expected a string, found a number"),
        (r#"[{"suffix":{"id":"\ud800"}}]"#, "filters[0].suffix.id: expected a string, found an escape"),
        (r#"[{"sql":null}]"#, "filters[0].sql: expected a string of CloudEvents SQL, found null"),
        (r#"[{"any":[{"sql":"a"},{"not":{"sql":"a = "}}]}]"#, "filters[0].any[1].not.sql, column 5: expected a value"),
    ];
    for (json, expected) in cases {
        let message = Filter::compile(json, &FilterLimits::default()).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{json} gave {message}");
    }
}
