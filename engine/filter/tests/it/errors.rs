//! What `evaluate` says of an event that an error kept out.

use serde_json::{Value, json};

use crate::{compile, event};

fn verdict(filters: Value) -> Result<bool, String> {
    let event = event(json!({"amount": 7, "price": "9.99", "vip": "true", "zero": 0}));
    compile(&filters).unwrap().evaluate(event.view()).map_err(|error| error.to_string())
}

#[test]
fn error_names_its_cause_and_the_attribute_at_fault() {
    for (sql, attribute, cause) in [
        ("amount > 1 AND region = 'eu'", "region", "is absent; test for it first with EXISTS"),
        ("price > amount", "price", "is not a 32-bit integer"),
        ("amount < price", "price", "is not a 32-bit integer"),
        ("amount > 1 AND TRIM(price) = 1", "price", "is not a 32-bit integer"),
        ("amount IN (1, price)", "price", "is not a 32-bit integer"),
        ("amount IN ('many')", "amount", "is not a 32-bit integer"),
        ("LEFT(type, price) = 'a'", "price", "is not a 32-bit integer"),
        ("amount > 1 AND price", "price", "is not a boolean"),
        ("vip", "vip", "is not a boolean"),
        ("amount / zero = 1", "zero", "leads to an overflow or a division by zero"),
        ("SUBSTRING(price, 9) = 'a'", "price", "is out of a function's range"),
    ] {
        assert_eq!(verdict(json!([{"sql": sql}])), Err(format!("the attribute {attribute:?} {cause}")), "{sql}");
    }
}

#[test]
fn error_is_reported_only_if_it_kept_the_event_out() {
    let (yes, no, error) = (json!({"sql": "amount = 7"}), json!({"exact": {"absent": "a"}}), json!({"sql": "absent"}));
    assert_eq!(verdict(json!([error, no])), Ok(false));
    assert_eq!(verdict(json!([{"any": [error, yes]}, {"not": error}])), Ok(true));
    assert!(verdict(json!([error, yes])).is_err());
    assert!(verdict(json!([{"any": [no, {"all": [yes, error]}]}])).is_err());
    assert!(verdict(json!([{"not": error}, {"sql": "price > 1"}])).unwrap_err().contains("price"));
}
