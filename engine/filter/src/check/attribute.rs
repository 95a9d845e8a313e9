//! What the rules of a valid event say about each attribute.

use weirline_record::{EventBuilder, Limits};

use super::condition::{Condition, Reason, Test, Ways};
use crate::error::quoted;

pub(super) const SPEC_VERSION: &str = "1.0";
const LONGEST_NAME: usize = u8::MAX as usize;
/// How an RFC 3339 time begins, with 0 for any digit.
const TIME_FORM: &[u8] = b"0000-00-00T00:00:00";

pub(super) fn is_required(name: &str) -> bool {
    matches!(name, "specversion" | "id" | "source" | "type")
}

pub(super) fn is_time(name: &str) -> bool {
    matches!(name, "time" | "expirytime")
}

/// Whether its text can be that of an integer or a boolean.
pub(super) fn can_cast(name: &str) -> bool {
    !is_time(name) && name != "datacontenttype"
}

pub(super) fn is_always_string(name: &str) -> bool {
    is_required(name) || !can_cast(name) || matches!(name, "subject" | "dataschema")
}

pub(super) fn can_exist(name: &str) -> Result<(), Reason> {
    match name {
        "data" => {
            Err("a filter sees attributes, never data; have the producer copy the value into an attribute".into())
        }
        _ if name.len() > LONGEST_NAME => {
            Err(format!("no event has {}, since a name has at most {LONGEST_NAME} characters", quoted(name)).into())
        }
        _ => Ok(()),
    }
}

pub(super) fn exists(name: &str) -> Condition<'_> {
    match can_exist(name) {
        Err(reason) => Condition::never(reason),
        Ok(()) if is_required(name) => Condition::never(format!("every event has {}", quoted(name))).not(),
        Ok(()) => Condition { yes: Ways::given(name, Test::Exists, true), no: Ways::given(name, Test::Exists, false) },
    }
}

/// A test of an attribute that is there.
pub(super) fn tested<'a>(name: &'a str, test: Test<'a>) -> Condition<'a> {
    if let Err(reason) = can_exist(name) {
        return Condition::failing(reason);
    }
    if name == "specversion" {
        let never = Condition::never(format!("specversion is always {SPEC_VERSION:?}"));
        return if test.on(SPEC_VERSION) == Some(true) { never.not() } else { never };
    }
    let yes = match &test {
        Test::Equals(text) => can_equal(name, text),
        Test::Prefix(text) => can_begin(name, text),
        Test::Suffix(text) => can_equal("subject", text).map_err(|_| "no attribute has such a character".into()),
        _ => Ok(()),
    };
    let yes = yes.map_or_else(Ways::none, |()| Ways::given(name, test.clone(), true));
    Condition { yes, no: Ways::given(name, test, false) }
}

fn can_equal(name: &str, text: &str) -> Result<(), Reason> {
    let event = EventBuilder::new("a", "a", "a").attribute(name, text).build(&Limits::FORMAT);
    event.map(drop).map_err(|error| {
        let advice = match text {
            "" => format!("; to test for its absence, write NOT EXISTS {name}"),
            _ if is_time(name) => format!("; to pick a day, write {name} LIKE '2026-01-31%'"),
            _ => String::new(),
        };
        format!("no event has {} as its {name}: {error}{advice}", quoted(text)).into()
    })
}

fn can_begin(name: &str, text: &str) -> Result<(), Reason> {
    let fits =
        |(byte, form): (u8, &u8)| if *form == b'0' { byte.is_ascii_digit() } else { byte.eq_ignore_ascii_case(form) };
    if is_time(name) && !text.bytes().zip(TIME_FORM).all(fits) {
        return Err(format!("no {name} begins with {}; it is written like 2026-01-31T12:00:00Z", quoted(text)).into());
    }
    can_equal("subject", text).map_err(|_| "no attribute has such a character".into())
}
