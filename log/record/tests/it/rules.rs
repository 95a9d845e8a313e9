//! What makes an event valid, and the limits.

use weirline_record::*;

use crate::support::*;

fn assert_refused(text: &str, expected: &str) {
    let error = parse(text).expect_err(text);
    assert!(error.to_string().contains(expected), "{text}: {error} lacks {expected:?}");
    assert!(!error.is_too_large());
}

#[test]
fn each_required_attribute_must_be_a_string_with_content() {
    for name in ["specversion", "id", "source", "type"] {
        for value in [None, Some(serde_json::Value::Null), Some("".into()), Some(1.into()), Some(true.into())] {
            let mut event: serde_json::Map<_, _> = serde_json::from_str(&with(r#""a":1"#)).unwrap();
            event.remove(name);
            event.extend(value.map(|value| (name.to_owned(), value)));
            assert_refused(&serde_json::to_string(&event).unwrap(), name);
        }
    }
}

#[test]
fn another_spec_version_is_named() {
    assert_refused(&with(r#""a":1"#).replace("1.0", "0.3"), r#"specversion "0.3" is not supported"#);
}

#[test]
fn a_bad_attribute_is_refused_by_name() {
    let cases = [
        (r#""my-ext":1"#, r#""my-ext" must be named"#),
        (r#""my_ext":1"#, r#""my_ext" must be named"#),
        (r#""é":1"#, r#""é" must be named"#),
        (r#""":1"#, r#""" must be named"#),
        (r#""methodName":1,"methodname":2"#, r#""methodname" is given twice"#),
        (r#""methodName":1,"methodname":"1""#, r#""methodname" is given twice, with different values"#),
        (r#""ID":"2""#, r#""id" is given twice"#),
        (r#""Data":1"#, r#""data" is reserved"#),
        (r#""x":1.5"#, r#""x" must be a whole number"#),
        (r#""x":1e3"#, r#""x" must be a whole number"#),
        (r#""x":2147483648"#, r#""x" must be a whole number"#),
        (r#""x":{}"#, r#""x" must be a string, an integer"#),
        (r#""x":[]"#, r#""x" must be a string, an integer"#),
        (r#""x":"a\nb""#, r#""x" must not contain a control"#),
        (r#""x":"\u007f""#, r#""x" must not contain a control"#),
        (r#""x":"\u0085""#, r#""x" must not contain a control"#),
        (r#""x":"\ufdd0""#, r#""x" must not contain a control"#),
        (r#""x":"\ud83f\udfff""#, r#""x" must not contain a control"#),
        (r#""x":"\ud800""#, r#""x" must not contain an unpaired surrogate"#),
        (r#""time":"2026-01-31 12:00:00""#, r#""time" must be an RFC 3339 time"#),
        (r#""time":1700000000"#, r#""time" must be an RFC 3339 time"#),
        (r#""expirytime":"tomorrow""#, r#""expirytime" must be an RFC 3339 time"#),
        (r#""subject":"""#, r#""subject" must not be empty"#),
        (r#""subject":5"#, r#""subject" must be a string"#),
        (r#""dataschema":"""#, r#""dataschema" must not be empty"#),
        (r#""partitionkey":"""#, r#""partitionkey" must not be empty"#),
        (r#""datacontenttype":"json""#, r#""datacontenttype" must be a media type"#),
        (r#""datacontenttype":"text/""#, r#""datacontenttype" must be a media type"#),
    ];
    for (members, expected) in cases {
        assert_refused(&with(members), expected);
    }
    assert_refused(&with(&format!(r#""{}":1"#, "n".repeat(256))), "must be named with 1 to 255");
}

#[test]
fn a_control_character_is_found_at_every_position() {
    for length in 1..70 {
        for position in 0..length {
            let mut id = "a".repeat(length);
            id.replace_range(position..=position, "\x1F");
            assert!(EventBuilder::new(&id, "s", "t").build(&Limits::default()).is_err(), "{id:?}");
        }
    }
}

#[test]
fn attributes_are_read_by_their_folded_names() {
    let members = r#""methodName":"Get","partitionkey":42,"on":true,"expirytime":"1970-01-01T01:00:01.5+01:00""#;
    let event = parse(&with(members)).unwrap();
    let event = event.view();
    assert_eq!((event.id(), event.source(), event.event_type()), ("1", "/s", "t"));
    assert_eq!(event.attribute("methodname"), Some(Value::String("Get")));
    assert_eq!(event.attribute("partitionkey"), Some(Value::Integer(42)));
    assert_eq!(event.attribute("on"), Some(Value::Boolean(true)));
    assert_eq!((event.text("specversion"), event.text("type"), event.text("subject")), (Some("1.0"), Some("t"), None));
    assert_eq!((event.partition_key(), event.expiry_ms()), (Some("42"), Some(1500)));
}

#[test]
fn a_builder_made_from_an_event_changes_only_what_is_set() {
    let event = parse(&with(r#""a":-0,"b":1,"data":[1, 2]"#)).unwrap();
    let changed = EventBuilder::from(event.view()).attribute("B", "x").attribute("replyto", "r");
    assert_eq!(
        line(&changed.build(&Limits::default()).unwrap()),
        with(r#""a":-0,"b":"x","replyto":"r","data":[1, 2]"#)
    );
}

#[test]
fn each_limit_admits_its_value_and_names_its_setting_above_it() {
    let text = with(r#""a":"12345678","b":1,"data":"abc""#);
    let event = parse(&text).unwrap();
    let exact =
        Limits { event_bytes: event.bytes().len(), attributes: 6, attribute_value_bytes: 8, ..Limits::default() };
    assert_eq!(json::parse_event(text.as_bytes(), &exact).as_ref(), Ok(&event));
    for (limits, setting) in [
        (Limits { event_bytes: exact.event_bytes - 1, ..exact }, "limits.event_bytes"),
        (Limits { attributes: 5, ..exact }, "limits.attributes"),
        (Limits { attribute_value_bytes: 7, ..exact }, "limits.attribute_value_bytes"),
    ] {
        for outcome in [json::parse_event(text.as_bytes(), &limits), Event::validate(event.bytes().clone(), &limits)] {
            let error = outcome.unwrap_err();
            assert!(error.is_too_large() && error.to_string().contains(setting), "{error}");
        }
    }

    let batch = BatchBuilder::new().finish(ProducerId(0), 0).into_bytes();
    assert!(Batch::validate(batch.clone(), &Limits { batch_bytes: 32, ..exact }).is_ok());
    let error = Batch::validate(batch, &Limits { batch_bytes: 31, ..exact }).unwrap_err();
    assert!(error.is_too_large() && error.to_string().contains("limits.batch_bytes"), "{error}");
}

#[test]
fn a_setting_above_the_format_does_not_wrap_a_length() {
    let limits = Limits { attribute_value_bytes: usize::MAX, ..Limits::default() };
    let value = "v".repeat(65_536);
    assert!(minimal().attribute("a", &value[1..]).build(&limits).is_ok());
    assert!(minimal().attribute("a", &value).build(&limits).unwrap_err().is_too_large());
}

#[test]
fn an_error_stays_short_whatever_was_sent() {
    let long = "x-".repeat(5000);
    for text in [with(&format!(r#""{long}":1"#)), format!("{long:?}"), with(r#""a":1"#).replace("1.0", &long)] {
        assert!(parse(&text).unwrap_err().to_string().len() < 200);
    }
}
