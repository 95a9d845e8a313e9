//! What the SDK does without a server. The tests with real nodes are in `tests/e2e`.

use serde_json::json;
use weirline_client::cloudevents::{self, AttributesReader, Data, EventBuilder, EventBuilderV10};
use weirline_client::convert::{from_raw, to_raw};
use weirline_client::record::{self, Limits};
use weirline_client::{Client, ClientOptions, Error};

fn base() -> EventBuilderV10 {
    EventBuilderV10::new().id("1").source("/shop").ty("order.placed")
}

#[test]
fn an_event_comes_back_equal() {
    let full = base()
        .subject("größe")
        .time("2024-05-06T07:08:09.123456789Z")
        .extension("partitionkey", "k")
        .extension("count", -7)
        .extension("urgent", true)
        .data_with_schema("application/json", "https://example.com/schema", json!({"a": [1, null]}));
    for builder in [
        base(),
        full,
        base().data("application/json", json!(null)),
        base().data("application/json", json!("{\"looks\": \"like JSON\"}")),
        base().data("text/plain", "plain \"text\""),
        base().data("text/plain", ""),
        base().data("application/octet-stream", vec![0, 255, 1]),
    ] {
        let event = builder.build().unwrap();
        assert_eq!(from_raw(to_raw(&event, &Limits::default()).unwrap().view()).unwrap(), event);
    }
}

#[test]
fn names_that_fold_to_one_with_equal_values_are_one_attribute() {
    let raw = |builder: EventBuilderV10| to_raw(&builder.build().unwrap(), &Limits::default()).unwrap();
    assert_eq!(raw(base().extension("txId", "7").extension("txid", "7")), raw(base().extension("txid", "7")));
}

#[test]
fn data_is_decoded_by_its_declared_type_or_else_left_binary() {
    let decoded = |content_type, data| {
        let raw = record::EventBuilder::new("1", "/s", "t").attribute("datacontenttype", content_type).data(data);
        let event = from_raw(raw.build(&Limits::default()).unwrap().view()).unwrap();
        assert_eq!(event.datacontenttype(), Some(content_type));
        event.data().cloned().unwrap()
    };
    assert_eq!(decoded("application/x+json; charset=utf-8", record::Data::Bytes(b"[1]")), Data::Json(json!([1])));
    assert_eq!(decoded("application/json", record::Data::Bytes(b"{")), Data::Binary(b"{".into()));
    assert_eq!(decoded("text/xml", record::Data::Json(b"\"<a/>\"")), Data::String("<a/>".into()));
    assert_eq!(decoded("text/plain", record::Data::Bytes(&[255])), Data::Binary(vec![255]));
}

#[test]
fn what_a_server_would_refuse_is_refused_with_its_cause() {
    let cases: [(cloudevents::EventBuilderV10, &str); 6] = [
        (base().id(""), "id"),
        (base().extension("bad-name", 1), "bad-name"),
        (base().extension("big", i64::MAX), "32 bits"),
        (base().extension("ID", "2"), "twice"),
        (base().extension("key", "a").extension("Key", "b"), "twice"),
        (base().data("text/plain", "x".repeat(1 << 20)), "event_bytes"),
    ];
    for (builder, cause) in cases {
        let error = to_raw(&builder.build().unwrap(), &Limits::default()).unwrap_err();
        assert!(matches!(&error, Error::InvalidEvent(detail) if detail.contains(cause)), "{error}");
    }
}

#[tokio::test]
async fn unusable_options_are_named() {
    let not_pem = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    for (options, cause) in [
        (ClientOptions { servers: Vec::new(), ..Default::default() }, "no server"),
        (ClientOptions { ca_file: Some(not_pem.into()), ..ClientOptions::new("not a host") }, "no PEM certificate"),
        (ClientOptions { mtu: 1199, ..ClientOptions::new("not a host") }, "MTU must be from 1200 to 65000"),
        (ClientOptions { token_file: Some(not_pem.into()), ..ClientOptions::new("not a host") }, "must hold one token"),
        (ClientOptions::new("not a host"), "not a host"),
    ] {
        let error = Client::connect(options).await.err().unwrap();
        assert!(matches!(&error, Error::Options(detail) if detail.contains(cause)), "{error}");
    }
}

#[test]
fn options_do_not_print_their_token() {
    assert!(
        !format!("{:?}", ClientOptions { token: Some("hunter2".into()), ..Default::default() }).contains("hunter2")
    );
}

#[test]
fn an_address_without_a_scheme_is_plain_http_only_on_loopback() {
    for (address, scheme) in [
        ("127.0.0.2:7680", "http"),
        ("localhost/", "http"),
        ("[::1]:7680", "http"),
        ("node1.test:7680", "https"),
        ("192.0.2.1:7680", "https"),
        ("localhost.test", "https"),
    ] {
        assert_eq!(weirline_client::default_scheme(address), scheme, "{address}");
    }
}
