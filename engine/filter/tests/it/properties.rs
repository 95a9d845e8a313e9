use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;
use weirline_filter::sql::{Expression, Value};
use weirline_filter::{Filter, FilterLimits};

use crate::{compile, event, sql_matches};

/// The textbook table for `LIKE`, over the pattern's pieces.
fn reference_like(pieces: &[&str], text: &str) -> bool {
    let text: Vec<char> = text.chars().collect();
    let mut reachable: Vec<bool> = (0..=text.len()).map(|end| end == 0).collect();
    for piece in pieces {
        reachable = (0..=text.len())
            .map(|end| match *piece {
                "%" => reachable[..=end].contains(&true),
                _ => end > 0 && reachable[end - 1] && (*piece == "_" || piece.ends_with(text[end - 1])),
            })
            .collect();
    }
    reachable[text.len()]
}

fn like(pieces: &[&str], text: &str) -> bool {
    sql_matches(&format!("'{text}' LIKE '{}'", pieces.concat()), &event(json!({})))
}

/// Arithmetic written with only the brackets that precedence needs: its text, its precedence and its value.
fn arithmetic() -> impl Strategy<Value = (String, u8, Option<i32>)> {
    let leaf =
        prop_oneof![8 => -9..10, 1 => any::<i32>()].prop_map(|number: i32| (number.to_string(), 3, Some(number)));
    leaf.prop_recursive(5, 24, 2, |inner| {
        (inner.clone(), select(&['+', '-', '*', '/', '%'][..]), inner).prop_map(|(left, operator, right)| {
            let precedence = if matches!(operator, '+' | '-') { 1 } else { 2 };
            let wide = left.2.zip(right.2).map(|(left, right)| (i64::from(left), i64::from(right)));
            let value = wide.and_then(|(left, right)| match operator {
                '+' => Some(left + right),
                '-' => Some(left - right),
                '*' => Some(left * right),
                '/' => left.checked_div(right),
                _ => left.checked_rem(right),
            });
            let left = if left.1 < precedence { format!("({})", left.0) } else { left.0 };
            let right = if right.1 <= precedence { format!("({})", right.0) } else { right.0 };
            (format!("{left}{operator}{right}"), precedence, value.and_then(|value| value.try_into().ok()))
        })
    })
}

/// One condition, in the JSON dialects and in SQL.
fn condition() -> impl Strategy<Value = (serde_json::Value, String)> {
    let shapes = select(&[("exact", "", ""), ("prefix", "", "%"), ("suffix", "%", "")][..]);
    let leaf = (shapes, "[xy]", "[ab]{1,2}").prop_map(|((dialect, before, after), name, text)| {
        (json!({dialect: {&name: text}}), format!("(EXISTS {name} AND {name} LIKE '{before}{text}{after}')"))
    });
    leaf.prop_recursive(4, 16, 3, |inner| {
        let joined = (select(&[("all", " AND "), ("any", " OR ")][..]), prop::collection::vec(inner.clone(), 1..4));
        prop_oneof![
            inner.prop_map(|(filter, sql)| (json!({"not": filter}), format!("NOT {sql}"))),
            joined.prop_map(|((dialect, word), parts)| {
                let (filters, sql): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
                (json!({dialect: filters}), format!("({})", sql.join(word)))
            }),
        ]
    })
}

const FRAGMENTS: &[&str] = &[
    "id",
    "x",
    "1",
    "-2147483648",
    "'é%'",
    "'",
    "\"",
    "\\",
    "é",
    "(",
    ")",
    ",",
    " ",
    "-",
    "*",
    "/",
    "=",
    "<",
    " AND ",
    "NOT ",
    " LIKE ",
    " IN (",
    "EXISTS ",
    "TRUE",
    "LEFT(",
    "SUBSTRING(",
    "CONCAT_WS(",
    "ABS(",
    "TRIM(",
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn like_agrees_with_the_textbook_algorithm(
        pieces in prop::collection::vec(select(&["a", "é", "%", "%", "_", "\\%", "\\_"][..]), 0..7),
        text in "[aé%_]{0,7}",
    ) {
        prop_assert_eq!(like(&pieces, &text), reference_like(&pieces, &text));
    }

    #[test]
    fn like_finds_runs_longer_than_a_machine_word(
        run in prop::collection::vec(select(&["a", "é", "_"][..]), 60..140),
        lead in "[aé]{0,5}",
        spoiled in any::<prop::sample::Index>(),
    ) {
        let mut filled: Vec<&str> = run.iter().map(|piece| if *piece == "_" { "a" } else { piece }).collect();
        let spoiled = spoiled.index(run.len());
        filled[spoiled] = "z";
        let pieces = [&["%"], &run[..], &["%"]].concat();
        let text = format!("{lead}{}", filled.concat());
        prop_assert_eq!(like(&pieces, &text), reference_like(&pieces, &text));
    }

    #[test]
    fn arithmetic_agrees_with_wide_integers((text, _, expected) in arithmetic()) {
        let (expression, event) = (Expression::compile(&text, &FilterLimits::default()).unwrap(), event(json!({})));
        prop_assert_eq!(expression.evaluate(event.view()).ok(), expected.map(Value::Integer));
    }

    #[test]
    fn dialects_agree_with_sql((filter, sql) in condition(), x in "[ab]{1,3}", y in prop::option::of("[ab]{1,3}")) {
        let event = event(y.map_or(json!({"x": x}), |y| json!({"x": x, "y": y})));
        prop_assert_eq!(compile(&json!([filter])).unwrap().matches(event.view()), sql_matches(&sql, &event));
    }

    #[test]
    fn any_sql_runs_or_is_refused_at_a_column_inside_it(parts in prop::collection::vec(select(FRAGMENTS), 0..9)) {
        let text = parts.concat();
        match Expression::compile(&text, &FilterLimits::default()) {
            Ok(expression) => drop(expression.evaluate(event(json!({})).view())),
            Err(error) => prop_assert!((1..=text.chars().count() + 1).contains(&error.column)),
        }
    }

    #[test]
    fn truncated_json_is_refused((filter, _) in condition(), cut in any::<prop::sample::Index>()) {
        let text = json!([filter]).to_string();
        prop_assert!(Filter::compile(&text[..cut.index(text.len())], &FilterLimits::default()).is_err());
    }
}
