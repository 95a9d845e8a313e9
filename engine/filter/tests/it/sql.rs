use serde_json::json;
use weirline_filter::FilterLimits;
use weirline_filter::sql::{ErrorKind, Expression};

use crate::{event, sql_matches};

fn assert_all_true(expressions: &[&str]) {
    let event = event(json!({"subject": "größe/Ünï", "amount": 120, "count": "7", "urgent": true, "2fa": "on"}));
    for expression in expressions {
        assert!(sql_matches(expression, &event), "{expression}");
    }
}

#[test]
fn operators_bind_as_the_specification_orders_them() {
    assert_all_true(&[
        "2 + 3 * 4 = 14 AND 20 - 5 - 3 = 12 AND 100 / 10 / 5 = 2 AND 7-1 = 6 AND +7 - -1 = 8",
        "2 * 3 + 4 * 5 - 6 % 4 = 24 AND -7 / 2 = -3 AND -7 % 2 = -1 AND -2147483648 % -1 = 0",
        "(TRUE OR TRUE AND FALSE) = FALSE",
        "FALSE AND FALSE OR TRUE",
        "TRUE XOR TRUE XOR TRUE",
        "1 + 2 IN (2) = 2",
        "-amount LIKE '-1_0'",
        "NOT EXISTS absent AND amount NOT IN (1, 2) AND type NOT LIKE 'x%'",
        "1 < 2 = TRUE AND 2 <= 2 AND 3 > 2 AND 3 >= 3 AND 1 <> 2 AND 1 != 2",
    ]);
}

#[test]
fn operands_are_cast_to_what_the_operator_needs() {
    assert_all_true(&[
        "count = 7 AND count + 1 = 8 AND amount = '120' AND amount > count",
        "'007' = 7 AND 7 != '007' AND INT('+7') = 7",
        "urgent AND 'TRUE' AND 5 AND 5 = TRUE AND BOOL('False') = FALSE",
        "amount IN ('120') AND count IN (6, 7) AND STRING(urgent) = 'true'",
        "2fa = 'on'",
    ]);
}

#[test]
fn string_functions_count_characters_not_bytes() {
    assert_all_true(&[
        "LENGTH(subject) = 9 AND LEFT(subject, 4) = 'größ' AND RIGHT(subject, 3) = 'Ünï'",
        "LEFT(subject, 0) = '' AND RIGHT(subject, 0) = '' AND RIGHT(subject, 99) = subject",
        "SUBSTRING(subject, 3, 2) = 'öß' AND SUBSTRING(subject, -2) = 'nï' AND SUBSTRING(subject, 9) = 'ï'",
        "SUBSTRING(subject, -9, 1) = 'g' AND SUBSTRING(subject, 0) = '' AND SUBSTRING(CONCAT('é', 'àü'), 2, 1) = 'à'",
        "UPPER(subject) = 'GRÖSSE/ÜNÏ' AND lower(subject) = 'größe/ünï' AND UPPER('a') = 'A' AND LOWER('A') = 'a'",
        "TRIM('\u{2003} a b\t') = 'a b' AND TRIM('  ') = '' AND ABS(-3) = 3",
        "CONCAT_WS('-', '', 1, TRUE) = '-1-true' AND subject LIKE 'gr__e/%n_'",
    ]);
}

#[test]
fn string_literals_unescape_only_their_delimiter() {
    assert_all_true(&[r#"'it''s' = "it's" AND 'it\'s' = "it's" AND "a""b" = 'a"b' AND LENGTH('\n\\') = 4"#]);
}

#[test]
fn and_and_or_skip_a_right_side_that_would_fail() {
    assert_all_true(&["TRUE OR absent", "NOT (EXISTS absent AND absent = 1)"]);
}

#[test]
fn failed_expression_names_its_error_and_does_not_match() {
    let cases = [
        ("absent = 1 OR TRUE", ErrorKind::MissingAttribute),
        ("NOT (absent = 1)", ErrorKind::MissingAttribute),
        ("id NOT IN (absent)", ErrorKind::MissingAttribute),
        ("id != 1", ErrorKind::CastToInteger),
        ("NOT id", ErrorKind::CastToBoolean),
        ("INT('2147483648') = 0", ErrorKind::CastToInteger),
        ("2147483647 + 1 != 0", ErrorKind::Math),
        ("-2147483648 - 1 != 0", ErrorKind::Math),
        ("65536 * 65536 = 0", ErrorKind::Math),
        ("-2147483648 / -1 != 0", ErrorKind::Math),
        ("--2147483648 != 0", ErrorKind::Math),
        ("1 % 0 = 0", ErrorKind::Math),
        ("SUBSTRING(id, 4) = ''", ErrorKind::FunctionEvaluation),
        ("SUBSTRING(id, -2147483648) = ''", ErrorKind::FunctionEvaluation),
        ("SUBSTRING(id, 1, -1) = ''", ErrorKind::FunctionEvaluation),
        ("LEFT(id, -1) = id", ErrorKind::FunctionEvaluation),
    ];
    let event = event(json!({}));
    for (text, kind) in cases {
        let expression = Expression::compile(text, &FilterLimits::default()).unwrap();
        assert_eq!(expression.evaluate(event.view()).unwrap_err().kind, kind, "{text}");
        assert!(!sql_matches(text, &event), "{text}");
    }
}

#[test]
fn result_that_is_not_a_boolean_does_not_match() {
    assert!(!sql_matches("1", &event(json!({}))));
    assert!(!sql_matches("'true'", &event(json!({}))));
}

#[test]
fn bad_expression_is_refused_with_its_column() {
    let cases = [
        ("", "column 1: expected a value, found the end of the expression"),
        ("'größe' == 1", "column 10: expected a value, found \"=\""),
        ("type = 'open", "column 8: the string has no closing '"),
        ("type = 'open\\", "column 8: the string has no closing '"),
        ("a && b", "column 3: unexpected character \"&\"; write AND"),
        ("data.amount > 1", "column 5: unexpected character \".\"; a filter sees only attributes"),
        ("a b", "column 3: expected an operator or the end of the expression, found \"b\""),
        ("(a", "column 3: expected an operator or \")\""),
        ("a LIKE b", "column 8: expected a quoted pattern after LIKE"),
        ("a NOT b", "column 7: expected LIKE or IN after NOT"),
        ("a IN ()", "column 7: expected a value"),
        ("a IN (1 2)", "column 9: expected \",\" or \")\""),
        ("EXISTS 'a'", "column 8: expected an attribute name after EXISTS"),
        ("order_id = 1", "column 1: \"order_id\" is not an attribute name"),
        ("a = 2147483648", "column 5: \"2147483648\" does not fit a 32-bit integer"),
        ("1 + LEN(a)", "column 5: unknown function \"LEN\"; the functions are ABS,"),
        ("substring(a)", "column 1: SUBSTRING takes 2 or 3 arguments, not 1"),
    ];
    for (text, expected) in cases {
        let message = Expression::compile(text, &FilterLimits::default()).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{text} gave {message}");
    }
}
