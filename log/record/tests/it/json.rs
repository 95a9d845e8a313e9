//! The JSON format: what comes out is what went in.

use proptest::collection::vec;
use proptest::prelude::*;
use weirline_record::*;

use crate::support::*;

fn rendered(content_type: Option<&str>, data: Data<'_>) -> String {
    let builder = content_type.into_iter().fold(minimal(), |builder, name| builder.attribute("datacontenttype", name));
    let line = line(&builder.data(data).build(&Limits::default()).unwrap());
    let start = line.find(r#""data":"#).or(line.find(r#""data_base64":"#)).unwrap();
    line[start..line.len() - 1].to_owned()
}

#[test]
fn text_types_and_data_come_out_unchanged() {
    for members in [
        r#""time":"2026-01-31t12:00:00.120000000000+05:30""#,
        r#""a":"5","b":5,"c":true,"d":"true","e":-2147483648,"f":"""#,
        r#""data":{"z":1,"a":123456789012345678901234567890,"z":1.10E+400, "s":"\u00e9\/\ud800"}"#,
        r#""data":null"#,
        r#""data":"{\"a\": 1}""#,
        r#""data":"""#,
        r#""data_base64":"""#,
        r#""datacontenttype":"application/json","data_base64":"e30=""#,
        r#""datacontenttype":"text/plain","data":"caf\u00e9\n""#,
        r#""datacontenttype":"application/protobuf","data":{"a":1}"#,
    ] {
        assert_eq!(line(&parse(&with(members)).unwrap()), with(members));
    }
}

#[test]
fn a_null_attribute_is_unset_and_no_data_stays_absent() {
    let event = parse(&with(r#""subject":null,"x":null,"data_base64":null"#)).unwrap();
    assert_eq!(line(&event), format!("{{{REQUIRED}}}"));
}

#[test]
fn a_line_drops_only_white_space_between_tokens() {
    let text = with("\"data\":{\r\n\t\"a b\": \"c \\\" d\\\\\",\n \"e\": [1.0, 2]\n}");
    let event = parse(&text).unwrap();
    assert_eq!(line(&event), with(r#""data":{"a b":"c \" d\\","e":[1.0,2]}"#));
    assert_eq!(verbatim(&event), text);
}

#[test]
fn bytes_are_shown_as_their_declared_type_allows() {
    let cases: [(Option<&str>, &[u8], &str); 12] = [
        (Some("application/json"), b"{\"a\": 1}", r#""data":{"a": 1}"#),
        (Some("Application/LD+JSON; charset=utf-8"), b"[1]", r#""data":[1]"#),
        (Some("application/json"), b"{", r#""data_base64":"ew==""#),
        (Some("application/json"), b"\"\xFF\"", r#""data_base64":"Iv8i""#),
        (Some("application/json"), b"", r#""data_base64":"""#),
        (Some("text/plain"), b"[1]\n", r#""data":"[1]\n""#),
        (Some("text/plain"), b"\xFF", r#""data_base64":"/w==""#),
        (Some("text/plain; charset=utf-16le"), b"a\0", r#""data_base64":"YQA=""#),
        (Some("image/svg+xml"), b"<a/>", r#""data":"<a/>""#),
        (Some("application/octet-stream"), b"1", r#""data_base64":"MQ==""#),
        (None, b"1", r#""data":1"#),
        (None, b"a", r#""data_base64":"YQ==""#),
    ];
    for (content_type, bytes, expected) in cases {
        assert_eq!(rendered(content_type, Data::Bytes(bytes)), expected, "{content_type:?}");
    }
}

#[test]
fn unchecked_data_cannot_add_a_member() {
    for data in [Data::Json(br#"1,"tenantid":"other""#), Data::Bytes(b"1}\n{"), Data::Json(b"\"a\nb\"")] {
        assert!(rendered(None, data).starts_with(r#""data_base64":"#));
    }
}

#[test]
fn deeply_nested_data_does_not_overflow_the_stack() {
    let text = with(&format!(r#""data":{}{}"#, "[".repeat(200_000), "]".repeat(200_000)));
    assert!(line(&parse(&text).unwrap()) == text);
}

#[test]
fn bad_data_members_are_refused() {
    for (members, expected) in [
        (r#""data":1,"data_base64":"AA==""#, "not both"),
        (r#""data":1,"data":2"#, r#""data" is given twice"#),
        (r#""data_base64":"","data_base64":"""#, r#""data_base64" is given twice"#),
        (r#""data_base64":"*""#, "not Base64"),
        (r#""data_base64":5"#, "must be a string"),
    ] {
        let error = parse(&with(members)).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn bad_json_is_refused_with_its_position() {
    assert!(matches!(parse("{\n  \"id\": oops}"), Err(EventError::Json { line: 2, column: 9, .. })));
    for text in ["", "[]", "null", &format!("{0}{0}", with(r#""a":1"#))] {
        assert!(matches!(parse(text), Err(EventError::Json { .. })), "{text}");
    }
    let not_utf8 = [b"{", REQUIRED.as_bytes(), b",\"data\":\"\xFF\"}"].concat();
    assert!(json::parse_event(&not_utf8, &Limits::default()).is_err());
}

#[test]
fn a_byte_order_mark_is_skipped() {
    let text = with(r#""a":1"#);
    assert_eq!(parse(&format!("\u{FEFF}{text}\r\n")).unwrap(), parse(&text).unwrap());
}

#[test]
fn a_batch_names_its_first_bad_event() {
    let good = with(r#""a":1"#);
    let batch = |text: String| json::parse_batch(text.as_bytes(), &Limits::default());
    for bad in ["{}", "7", "{\"id\":}", "[]"] {
        assert_eq!(batch(format!("[{good},{good},{bad},{bad}]")).unwrap_err().index(), Some(2), "{bad}");
    }
    assert_eq!(batch(" [] ".to_owned()), Ok(vec![]));
    assert!(matches!(batch(good.clone()), Err(BatchError::Malformed(_))));
    assert!(matches!(batch(format!("[{good}] x")), Err(BatchError::Malformed(_))));
}

#[test]
#[ignore = "needs ../shared/data"]
fn shared_data_events_keep_their_attributes_and_data_text() {
    type Members<'a> = std::collections::BTreeMap<&'a str, &'a serde_json::value::RawValue>;
    let members = |text| -> Vec<_> {
        serde_json::from_str::<Members<'_>>(text).unwrap().into_iter().map(|(name, raw)| (name, raw.get())).collect()
    };
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/data/github-events/events.jsonl");
    let file = std::fs::read_to_string(path).unwrap();
    let written: Vec<_> = file.lines().map(|text| line(&parse(text).unwrap())).collect();
    assert_eq!(written.len(), 270);
    for (text, written) in file.lines().zip(&written) {
        assert_eq!(members(written), members(text));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn written_events_parse_to_the_same_bytes(events in vec(event(), 0..4)) {
        let text = format!("[{}]", events.iter().map(line).collect::<Vec<_>>().join(","));
        prop_assert_eq!(json::parse_batch(text.as_bytes(), &Limits::default()).unwrap(), events);
    }

    #[test]
    fn pretty_data_is_written_as_its_compact_form(value in json_value()) {
        let event = parse(&with(&format!("\"data\":{value:#}"))).unwrap();
        prop_assert_eq!(line(&event), with(&format!("\"data\":{value}")));
    }

    #[test]
    fn edited_text_is_refused_or_survives_another_round(event in event(), edits in edits()) {
        if let Ok(event) = json::parse_event(&edited(line(&event).as_bytes(), &edits), &Limits::default()) {
            prop_assert_eq!(parse(&verbatim(&event)).unwrap(), event);
        }
    }
}
