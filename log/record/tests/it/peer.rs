//! Agreement with an independent implementation of the JSON format, `cloudevents-sdk`.

use cloudevents::{AttributesReader, EventBuilder, EventBuilderV10};
use proptest::prelude::*;
use weirline_record::{Data, Value};

use crate::support::*;

#[test]
fn an_event_of_the_sdk_is_read_with_its_types() {
    let theirs = EventBuilderV10::new()
        .id("7")
        .source("urn:shop")
        .ty("sold")
        .time("2026-01-31T12:00:00.250Z")
        .extension("count", 3)
        .data("application/octet-stream", vec![0, 255])
        .build()
        .unwrap();
    let ours = parse(&serde_json::to_string(&theirs).unwrap()).unwrap();
    assert_eq!(ours.view().attribute("count"), Some(Value::Integer(3)));
    assert_eq!(ours.view().text("time"), Some("2026-01-31T12:00:00.250Z"));
    assert_eq!(ours.view().data(), Data::Binary(&[0, 255]));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn our_json_passes_through_the_sdk_unchanged(ours in event()) {
        let theirs: cloudevents::Event = serde_json::from_str(&line(&ours)).unwrap();
        prop_assert_eq!(theirs.id(), ours.view().id());
        prop_assert_eq!(parse(&serde_json::to_string(&theirs).unwrap()).unwrap(), ours);
    }
}
