use serde_json::json;
use weirline_filter::sql::{ErrorKind, Expression};
use weirline_filter::{Cause, DEPTH_CEILING, Filter, FilterLimits};

use crate::{compile, event, sql_matches};

fn wrap(open: &str, inner: &str, close: &str, times: usize) -> String {
    format!("{}{inner}{}", open.repeat(times), close.repeat(times))
}

/// Filters of `depth` levels, one for each way to nest.
fn nestings(depth: usize) -> Vec<String> {
    let leaf = r#"{"sql":"true"}"#;
    let sql = |open, close| format!(r#"{{"sql":"{}"}}"#, wrap(open, "1", close, depth - 1));
    let filters = [
        wrap(r#"{"not":"#, leaf, "}", depth - 1),
        wrap(r#"{"all":["#, leaf, "]}", depth - 1),
        sql("(", ")"),
        sql("NOT ", ""),
        sql("1 IN (", ")"),
        sql("1 AND 1=1+1*ABS(", ") IN (1)"),
        sql("1 AND 1<1+1*LENGTH(", ")"),
    ];
    filters.iter().map(|filter| format!("[{filter}]")).collect()
}

#[test]
fn size_limit_is_exact() {
    let limits = FilterLimits { bytes: 16, depth: 64 };
    assert!(Filter::compile(r#"[{"sql":"true"}]"#, &limits).is_ok());
    let error = Filter::compile(r#"[{"sql":"false"}]"#, &limits).unwrap_err();
    assert_eq!(error.to_string(), "filters: 17 bytes is over the filter size limit of 16 bytes (limits.filter_bytes)");
}

#[test]
fn depth_limit_is_exact_for_every_way_to_nest() {
    let limits = FilterLimits::default();
    for (allowed, refused) in nestings(64).iter().zip(nestings(65)) {
        Filter::compile(allowed, &limits).unwrap();
        assert_eq!(Filter::compile(&refused, &limits).unwrap_err().cause, Cause::TooDeep { limit: 64 });
    }
    let minuses = Expression::compile(&wrap("-", "a", "", 64), &limits).unwrap_err();
    assert_eq!((minuses.column, minuses.cause), (64, Cause::TooDeep { limit: 64 }));
}

#[test]
fn dialects_and_sql_share_one_depth_limit() {
    let limits = FilterLimits { bytes: 100, depth: 3 };
    assert!(Filter::compile(r#"[{"not":{"sql":"(a)"}}]"#, &limits).is_ok());
    let error = Filter::compile(r#"[{"not":{"sql":"((a))"}}]"#, &limits).unwrap_err();
    assert_eq!((error.path.as_str(), error.column), ("filters[0].not.sql", Some(2)));
}

#[test]
fn no_setting_lets_a_filter_overflow_a_default_thread_stack() {
    let work = || {
        let limits = FilterLimits { bytes: usize::MAX, depth: usize::MAX };
        let event = event(json!({}));
        for json in nestings(DEPTH_CEILING) {
            let filter = Filter::compile(&json, &limits).unwrap();
            assert!(filter.check_can_match().is_ok() | !filter.matches(event.view()));
        }
        for json in nestings(1000) {
            assert_eq!(Filter::compile(&json, &limits).unwrap_err().cause, Cause::TooDeep { limit: DEPTH_CEILING });
        }
        let long = json!([{"sql": wrap("", "FALSE", " OR 1 + 1 IN (3) LIKE 't%' = 9", 10_000) + " OR TRUE"}]);
        let long = Filter::compile(&long.to_string(), &limits).unwrap();
        assert!(long.matches(event.view()) && long.check_can_match().is_ok());
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(work).unwrap().join().unwrap();
}

#[test]
fn like_finishes_on_patterns_that_defeat_backtracking() {
    let event = event(json!({"subject": "a".repeat(16_000)}));
    for pattern in ["%a".repeat(4000), "%_".repeat(4000), format!("%{}", "a_".repeat(500))] {
        assert!(!sql_matches(&format!("subject LIKE '{pattern}b%'"), &event));
        assert!(sql_matches(&format!("subject LIKE '{pattern}a%'"), &event));
    }
}

#[test]
fn functions_cannot_build_unbounded_text() {
    let text = wrap("CONCAT_WS(", "id", ", 1, 1, 1)", 24);
    let expression = Expression::compile(&text, &FilterLimits::default()).unwrap();
    let event = event(json!({}));
    assert_eq!(expression.evaluate(event.view()).map(drop).unwrap_err().kind, ErrorKind::FunctionEvaluation);
    assert!(!compile(&json!([{"sql": format!("{text} != ''")}])).unwrap().matches(event.view()));
}
