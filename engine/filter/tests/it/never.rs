//! The check for filters that no event can match.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};
use weirline_record::Event;

use crate::{compile, event};

fn refusal(filters: &Value) -> Option<String> {
    compile(filters).unwrap().check_can_match().err().map(|error| error.to_string())
}

#[test]
fn sql_that_is_never_true_is_refused_with_advice() {
    for (sql, advice) in [
        ("time >= '2026-12-30T10:00:00Z'", "time LIKE '2026-01-31%'"),
        ("shipped >= '2026-12-30'", "time LIKE"),
        ("expirytime < 17", "give the subscription a start"),
        ("time > '2026-12-30' OR type = 'a'", "time LIKE"),
        ("type = 'a' AND time > '2026-12-30'", "time LIKE"),
        ("price > '9.99'", "whole numbers"),
        ("type + 'x' = 'ax'", "CONCAT"),
        ("datacontenttype = 1", "datacontenttype is not a 32-bit integer"),
        ("specversion = 1", "\"1.0\" is not a 32-bit integer"),
        ("LENGTH(type) IN ('a', 1)", "\"a\" is not a 32-bit integer"),
        ("time = '2026-12-30'", "RFC 3339"),
        ("'2026-12-30' = time", "RFC 3339"),
        ("time LIKE '2026-12-30 10%'", "2026-01-31T12:00:00Z"),
        ("datacontenttype IN ('json', 'xml')", "application/json"),
        ("subject = ''", "NOT EXISTS subject"),
        ("data LIKE '%a%'", "never data"),
        ("EXISTS data", "never data"),
        (&format!("{} = 1", "a".repeat(256)), "at most 255"),
        ("NOT EXISTS id", "every event has \"id\""),
        ("NOT type = 'a'", "NOT (a = 'b')"),
        ("NOT type LIKE 'a%'", "a NOT LIKE"),
        ("NOT LENGTH(id) = 1", "NOT (a = 1)"),
        ("type = 'a' AND 'b'", "in full"),
        ("\"type = 'a'\"", "write a comparison"),
        ("type", "write a comparison"),
        ("FALSE", "whatever the event"),
        ("UPPER('a') = CONCAT('a', '')", "whatever the event"),
        ("LOWER(type) LIKE '%Sold'", "lower case"),
        ("UPPER(type) IN ('a', 'b')", "upper case"),
        ("LEFT(type, 3) = 'shop'", "longer than the 3"),
        ("LEFT(type, -1) = 'shop'", "RIGHT"),
        ("SUBSTRING(type, 0, 4) = 'shop'", "count from 1"),
        ("n / 0 = 1", "divides by zero"),
        ("n < 2147483647 + 1", "overflows"),
        ("n % 2 = 2", "every value"),
        ("LENGTH(type) < 0", "every value"),
        ("type = 'a' AND type = 'b'", "\"type\" exclude each other"),
        ("type IN ('a', 'b') AND type LIKE 'c%'", "exclude each other"),
        ("type LIKE 'a%' AND type LIKE 'b%'", "exclude each other"),
        ("n > 9 AND 5 > n", "exclude each other"),
        ("NOT EXISTS n AND n = 1", "exclude each other"),
    ] {
        let said = refusal(&json!([{"sql": "TRUE"}, {"sql": sql}])).unwrap_or_default();
        assert!(said.starts_with("filters[1]: no event can match: ") && said.contains(advice), "{sql} gave {said:?}");
    }
}

#[test]
fn dialects_that_never_match_are_refused_with_advice() {
    for (filters, advice) in [
        (json!([{"exact": {"data": "a"}}]), "never data"),
        (json!([{"exact": {"specversion": "0.3"}}]), "always \"1.0\""),
        (json!([{"prefix": {"time": "30.12."}}]), "2026-01-31T12:00:00Z"),
        (json!([{"suffix": {"type": "a\n"}}]), "such a character"),
        (json!([{"not": {"sql": "EXISTS id"}}]), "every event has"),
        (json!([{"any": [{"exact": {"data": "a"}}, {"sql": "time > 1"}]}]), "filters[0]: no event"),
        (json!([{"exact": {"type": "a"}}, {"sql": "type = 'b'"}]), "filters: no event can match: the conditions on"),
        (json!([{"prefix": {"type": "a.b"}}, {"not": {"prefix": {"type": "a."}}}]), "exclude each other"),
    ] {
        let said = refusal(&filters).unwrap_or_default();
        assert!(said.contains(advice), "{filters} gave {said:?}");
    }
}

const TIME: &str = "2026-12-30T10:00:00Z";
const NAMES: &[&str] = &["x", "x", "x", "x", "y", "type", "subject", "time", "specversion", "data"];
const TEXTS: &[&str] = &["a", "ab", "A", "1", "01", "0", "true", "TRUE", "false", "1.0", "2026", TIME];

fn term() -> impl Strategy<Value = String> {
    let leaf = prop_oneof![
        4 => select(NAMES).prop_map(str::to_owned),
        3 => select(TEXTS).prop_map(|text| format!("'{text}'")),
        3 => select(&["-1", "0", "1", "2", "2147483647", "-2147483648", "TRUE", "FALSE", "''"][..]).prop_map(str::to_owned),
        1 => select(NAMES).prop_map(|name| format!("EXISTS {name}")),
    ];
    let forms = "(@ = @)|(@ = @)|(@ = @)|(@ != @)|(@ < @)|(@ <= @)|(@ > @)|(@ >= @)|(@ + @)|(@ - @)|(@ / @)|(@ % @)|\
        (@ AND @)|(@ AND @)|(@ OR @)|(@ XOR @)|NOT @|-(@)|(@ IN (@, @))|(@ NOT IN (@))|(@ LIKE 'a%')|(@ LIKE '%')|\
        (@ NOT LIKE '_')|(@ LIKE '1')|(@ LIKE '%e')|(@ LIKE '2026-%')|LOWER(@)|UPPER(@)|LEFT(@, @)|RIGHT(@, @)|\
        SUBSTRING(@, @)|SUBSTRING(@, @, @)|LENGTH(@)|ABS(@)|INT(@)|BOOL(@)|STRING(@)|CONCAT(@, @)";
    leaf.prop_recursive(3, 8, 2, move |inner| {
        (select(forms.split('|').collect::<Vec<_>>()), [inner.clone(), inner.clone(), inner])
            .prop_map(|(form, parts)| parts.iter().fold(form.to_owned(), |text, part| text.replacen('@', part, 1)))
    })
}

fn filters() -> impl Strategy<Value = Value> {
    let comparison = || select(&["=", "!=", "<", "<=", ">", ">="][..]);
    let plain =
        || prop_oneof![select(TEXTS).prop_map(|it| format!("'{it}'")), (0..3).prop_map(|it: i32| it.to_string())];
    let leaf = prop_oneof![
        term().prop_map(|sql| json!({"sql": sql})),
        (term(), comparison(), term()).prop_map(|(left, sign, right)| json!({"sql": format!("{left} {sign} {right}")})),
        (comparison(), plain()).prop_map(|(sign, value)| json!({"sql": format!("x {sign} {value}")})),
        (comparison(), plain()).prop_map(|(sign, value)| json!({"sql": format!("{value} {sign} x")})),
        (select(&["exact", "prefix", "suffix"][..]), select(NAMES), select(TEXTS))
            .prop_map(|(dialect, name, text)| json!({dialect: {name: text}})),
    ];
    let entry = leaf.prop_recursive(2, 4, 2, |inner| {
        prop_oneof![
            inner.clone().prop_map(|filter| json!({"not": filter})),
            (select(&["all", "any"][..]), inner.clone(), inner)
                .prop_map(|(word, one, other)| json!({word: [one, other]})),
        ]
    });
    prop::collection::vec(entry, 1..3).prop_map(Value::Array)
}

/// Events whose values are those that the filters mention, in each type that they can have.
fn events() -> Vec<Event> {
    let typed = [json!(null), json!(""), json!(-1), json!(0), json!(1), json!(2), json!(true), json!(false)];
    let values: Vec<Value> = TEXTS.iter().map(|text| json!(text)).chain(typed).collect();
    let pairs = values.iter().flat_map(|x| (0..TEXTS.len()).map(move |index| (x, index))).enumerate();
    let events = pairs.map(|(count, (x, index))| {
        let (subject, time) = ((count % 5 > 0).then(|| TEXTS[count % 11]), (count % 7 > 0).then_some(TIME));
        event(json!({"x": x, "y": values[count % 19], "type": TEXTS[index], "subject": subject, "time": time}))
    });
    events.collect()
}

#[test]
fn filter_that_an_event_matches_is_never_refused() {
    const CASES: usize = 10_000;
    let (events, strategy, mut runner) = (events(), filters(), TestRunner::deterministic());
    let (mut refused, mut matched) = (0, 0);
    for _ in 0..CASES {
        let filters = strategy.new_tree(&mut runner).unwrap().current();
        let filter = compile(&filters).unwrap();
        let witness = events.iter().find(|event| filter.matches(event.view()));
        if let Err(error) = filter.check_can_match() {
            assert_eq!(witness.map(|event| event.view().attributes().collect::<Vec<_>>()), None, "{filters}: {error}");
            refused += 1;
        }
        matched += usize::from(witness.is_some());
    }
    assert!(refused > CASES / 4 && matched > CASES / 4, "{refused} refused, {matched} matched");
}
