//! The CloudEvents SQL conformance suite.

use std::path::Path;

use serde_json::json;
use weirline_filter::sql::{ErrorKind, Expression, Value};
use weirline_filter::{Cause, FilterLimits};
use yaml_rust2::parser::Parser;
use yaml_rust2::{Event, Yaml, YamlLoader};

#[test]
#[ignore = "needs ../shared/data"]
fn shared_data_cesql_conformance_suite_passes() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/cesql-tck");
    let mut cases = 0;
    let mut failures = Vec::new();
    for entry in std::fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|extension| extension != "yaml") {
            continue;
        }
        let text = std::fs::read_to_string(&path).unwrap();
        let suite = YamlLoader::load_from_str(&text).unwrap().remove(0);
        let (tests, expressions) = (suite["tests"].as_vec().unwrap(), expressions(&text));
        assert_eq!(tests.len(), expressions.len());
        for (case, expression) in tests.iter().zip(expressions) {
            cases += 1;
            let (value, error) = run(&expression, case);
            let value_agrees = case["result"].is_badvalue() || to_json(&case["result"]) == value;
            if !value_agrees || case["error"].as_str() != error {
                failures.push(format!("{}: {expression} gave {value}, {error:?}", path.display()));
            }
        }
    }
    assert_eq!(failures, Vec::<String>::new());
    assert_eq!(cases, 275);
}

/// The expressions as written. The loader would turn `TRUE` into a boolean and lose its spelling.
fn expressions(text: &str) -> Vec<String> {
    let mut parser = Parser::new_from_str(text);
    let mut expressions = Vec::new();
    let mut follows_key = false;
    loop {
        match parser.next_token().unwrap().0 {
            Event::StreamEnd => return expressions,
            Event::Scalar(scalar, ..) if std::mem::take(&mut follows_key) => expressions.push(scalar),
            Event::Scalar(scalar, ..) => follows_key = scalar == "expression",
            _ => {}
        }
    }
}

fn run(expression: &str, case: &Yaml) -> (serde_json::Value, Option<&'static str>) {
    let attributes = [&case["event"], &case["eventOverrides"]].into_iter().filter_map(Yaml::as_hash).flatten();
    let attributes = attributes.map(|(name, value)| (name.as_str().unwrap().to_owned(), to_json(value)));
    let event = crate::event(serde_json::Value::Object(attributes.collect()));
    let expression = match Expression::compile(expression, &FilterLimits::default()).map_err(|error| error.cause) {
        Ok(expression) => expression,
        Err(Cause::MissingFunction(_)) => return (json!(false), Some("missingFunction")),
        Err(Cause::Syntax(_)) => return (json!(false), Some("parse")),
        Err(_) => return (json!(false), Some("generic")),
    };
    let (value, kind) = match expression.evaluate(event.view()) {
        Ok(value) => (value, None),
        Err(failure) => (failure.value, Some(failure.kind)),
    };
    let value = match value {
        Value::String(text) => json!(text),
        Value::Integer(number) => json!(number),
        Value::Boolean(truth) => json!(truth),
    };
    let error = kind.map(|kind| match kind {
        ErrorKind::Math => "math",
        ErrorKind::CastToInteger | ErrorKind::CastToBoolean => "cast",
        ErrorKind::MissingAttribute => "missingAttribute",
        ErrorKind::FunctionEvaluation => "functionEvaluation",
    });
    (value, error)
}

fn to_json(value: &Yaml) -> serde_json::Value {
    match value {
        Yaml::String(text) => json!(text),
        Yaml::Integer(number) => json!(number),
        Yaml::Boolean(truth) => json!(truth),
        other => panic!("no CloudEvents SQL type holds {other:?}"),
    }
}
