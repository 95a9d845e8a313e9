//! The HTTP binding.

use proptest::prelude::*;
use weirline_record::http::{self, DecodeError};
use weirline_record::{Data, Event, Limits};

use crate::support::*;

const REQUIRED_HEADERS: [(&str, &str); 4] =
    [("ce-specversion", "1.0"), ("CE-Id", "1"), ("ce-source", "/s"), ("ce-type", "t")];

fn decode(headers: &[(&str, &str)], body: &[u8]) -> Result<Vec<Event>, DecodeError> {
    http::decode(headers.iter().map(|&(name, value)| (name, value.as_bytes())), body, &Limits::default())
}

fn binary(headers: &[(&str, &str)], body: &[u8]) -> Result<Event, DecodeError> {
    decode(&[&REQUIRED_HEADERS, headers].concat(), body).map(|mut events| events.remove(0))
}

#[test]
fn binary_mode_takes_attributes_from_headers_and_keeps_the_body() {
    let headers = [("Content-Type", "application/json; x=%41"), ("ce-methodName", "7"), ("accept", "*/*")];
    let expected = with(r#""datacontenttype":"application/json; x=%41","methodname":"7","data":{"b": 1,"a":2}"#);
    assert_eq!(line(&binary(&headers, br#"{"b": 1,"a":2}"#).unwrap()), expected);
    assert_eq!(binary(&headers, b"").unwrap().view().data(), Data::Absent);
}

#[test]
fn header_values_are_unquoted_then_decoded_once() {
    for (sent, expected) in [
        ("Euro%20%e2%82%AC", "Euro €"),
        ("€ raw", "€ raw"),
        ("%2541", "%41"),
        ("100%", "100%"),
        ("%zz%4", "%zz%4"),
        ("a+b", "a+b"),
        (r#"" a \"b\" \\ %41""#, r#" a "b" \ A"#),
        ("%22a%22", r#""a""#),
        (r#""a" or "b""#, r#""a" or "b""#),
        (r#""a\""#, r#""a\""#),
        ("\"", "\""),
        ("  a\t", "a"),
    ] {
        assert_eq!(binary(&[("ce-x", sent)], b"").unwrap().view().text("x"), Some(expected), "{sent}");
    }
}

#[test]
fn a_bad_header_is_a_400_that_names_it() {
    let cases: [(&[(&str, &str)], &str); 6] = [
        (&[("ce-x", "%C0%A0")], r#""x" is not valid UTF-8"#),
        (&[("ce-x", "a%0D%0Ab")], r#""x" must not contain a control"#),
        (&[("ce-my-ext", "1")], r#""my-ext" must be named"#),
        (&[("ce-id", "2")], r#""id" is given twice"#),
        (&[("content-type", "a/b"), ("ce-datacontenttype", "c/d")], "contradicts Content-Type"),
        (&[("content-type", "a/b"), ("content-type", "c/d")], "Content-Type header is given twice"),
    ];
    for (headers, expected) in cases {
        let error = binary(headers, b"").unwrap_err();
        assert!(error.status() == 400 && error.to_string().contains(expected), "{error}");
    }
    assert!(decode(&REQUIRED_HEADERS[..3], b"").unwrap_err().to_string().contains(r#""type" is missing"#));
}

#[test]
fn a_content_type_repeated_as_an_attribute_header_is_taken_once() {
    let repeated = binary(&[("content-type", "a/b"), ("ce-datacontenttype", "a/b")], b"x").unwrap();
    assert_eq!(repeated, binary(&[("ce-datacontenttype", "a/b")], b"x").unwrap());
}

#[test]
fn the_content_type_selects_the_mode() {
    let text = with(r#""a":1"#);
    let event = parse(&text).unwrap();
    let structured = [("content-type", "Application/CloudEvents+JSON; charset=UTF-8"), ("ce-id", "other")];
    assert_eq!(decode(&structured, text.as_bytes()), Ok(vec![event.clone()]));
    let batch = [("content-type", http::BATCH_TYPE)];
    assert_eq!(decode(&batch, format!("[{text},{text}]").as_bytes()), Ok(vec![event; 2]));
    let error = decode(&batch, format!("[{text},{{}}]").as_bytes()).unwrap_err();
    assert_eq!((error.status(), error.index()), (400, Some(1)));
}

#[test]
fn a_request_in_no_known_mode_is_a_415() {
    assert_eq!(decode(&[], b"{}").unwrap_err().status(), 415);
    assert_eq!(decode(&[("content-type", "application/json")], b"{}").unwrap_err().status(), 415);
    assert_eq!(binary(&[("content-type", "application/cloudevents+avro")], b"").unwrap_err().status(), 415);
}

#[test]
fn an_oversized_event_or_request_is_a_413() {
    for (bytes, setting) in [(1 << 20, "limits.event_bytes"), ((16 << 20) + 1, "limits.batch_bytes")] {
        let error = binary(&[], &vec![0; bytes]).unwrap_err();
        assert!(error.status() == 413 && error.to_string().contains(setting), "{error}");
    }
}

#[test]
fn the_binary_body_is_the_content_of_the_declared_type() {
    for (members, content_type, body) in [
        (r#""data":"a\n""#, Some("application/json"), r#""a\n""#),
        (r#""datacontenttype":"text/plain","data":"a\n""#, Some("text/plain"), "a\n"),
        (r#""data":null"#, Some("application/json"), "null"),
        (r#""data_base64":"YQ""#, None, "a"),
        (r#""a":1"#, None, ""),
    ] {
        let (headers, sent) = http::encode_binary(parse(&with(members)).unwrap().view());
        let declared = headers.iter().find(|(name, _)| name == "content-type").map(|(_, value)| value.as_str());
        assert_eq!((declared, &sent[..]), (content_type, body.as_bytes()), "{members}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn binary_mode_keeps_attribute_text_and_content(event in event()) {
        let (headers, body) = http::encode_binary(event.view());
        prop_assert!(headers.iter().all(|(_, value)| value.bytes().all(|byte| byte.is_ascii_graphic())));
        let headers: Vec<_> = headers.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        let again = decode(&headers, &body).unwrap().remove(0);
        let texts = |event: &Event| -> Vec<_> {
            event.view().attributes().map(|(name, value)| format!("{name}={value}")).collect()
        };
        prop_assert_eq!(texts(&again), texts(&event));
        prop_assert_eq!(again.view().content(), event.view().content());
    }
}

#[test]
fn names_that_fold_to_one_with_equal_values_are_one_attribute_in_every_mode() {
    let (twice, once) = (with(r#""iodebeziumtxId":"7","iodebeziumtxid":"7""#), with(r#""iodebeziumtxid":"7""#));
    for (media_type, body) in [(http::STRUCTURED_TYPE, twice.clone()), (http::BATCH_TYPE, format!("[{twice}]"))] {
        assert_eq!(line(&decode(&[("content-type", media_type)], body.as_bytes()).unwrap()[0]), once);
    }
    assert_eq!(line(&binary(&[("ce-iodebeziumtxId", "7"), ("ce-iodebeziumtxid", "7")], b"").unwrap()), once);
}
