//! Generators of events, and short ways to parse and render them.

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weirline_record::{
    Batch, BatchBuilder, Compression, Compressor, Data, Event, EventBuilder, EventError, Limits, ProducerId, Value,
    json,
};

pub const REQUIRED: &str = r#""specversion":"1.0","id":"1","source":"/s","type":"t""#;

pub fn seeded() -> ProptestConfig {
    ProptestConfig { cases: 192, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// The JSON text of an event with the required attributes and these further members.
pub fn with(members: &str) -> String {
    format!("{{{REQUIRED},{members}}}")
}

pub fn parse(text: &str) -> Result<Event, EventError> {
    json::parse_event(text.as_bytes(), &Limits::default())
}

pub fn line(event: &Event) -> String {
    let mut out = Vec::new();
    json::write_event(event.view(), &mut out);
    String::from_utf8(out).unwrap()
}

pub fn verbatim(event: &Event) -> String {
    let mut out = Vec::new();
    json::write_event_verbatim(event.view(), &mut out);
    String::from_utf8(out).unwrap()
}

pub fn minimal() -> EventBuilder<'static> {
    EventBuilder::new("1", "/s", "t")
}

pub fn in_blocks(events: &[Event], compression: Compression) -> Batch {
    let mut builder = BatchBuilder::new().compressed(&Compressor::new(compression));
    events.iter().for_each(|event| builder.push(event.view()));
    builder.finish(ProducerId(7), 3)
}

/// Attribute text, rich in what the codecs must escape.
pub fn text() -> impl Strategy<Value = String> {
    vec(prop::sample::select("aZ09 \"\\%2F/+,;é€😀".chars().collect::<Vec<_>>()), 1..24).prop_map(String::from_iter)
}

pub fn json_value() -> impl Strategy<Value = serde_json::Value> {
    let leaf = prop_oneof![
        Just(serde_json::Value::Null),
        any::<bool>().prop_map_into(),
        any::<i64>().prop_map_into(),
        text().prop_map(|text| format!("{text}\n").into()),
    ];
    leaf.prop_recursive(3, 12, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map_into(),
            btree_map(text(), inner, 0..4).prop_map(serde_json::Value::from_iter),
        ]
    })
}

/// Events that the JSON format can express exactly: typed extensions, and JSON, binary or no data.
pub fn event() -> impl Strategy<Value = Event> {
    let extensions = btree_map("x[a-z0-9]{0,8}", (0..3, text(), any::<i32>()), 0..6);
    let data = (0..3, json_value(), vec(any::<u8>(), 1..40));
    ([text(), text(), text()], extensions, data).prop_map(|([id, source, kind], extensions, (form, json, bytes))| {
        let json = json.to_string();
        let mut builder = EventBuilder::new(&id, &source, &kind);
        for (name, (choice, text, number)) in &extensions {
            let values = [Value::String(text), Value::Integer(*number), Value::Boolean(number % 2 == 0)];
            builder = builder.attribute(name, values[*choice as usize]);
        }
        let builder = match form {
            0 => builder,
            1 => builder.attribute("datacontenttype", "application/json").data(Data::Json(json.as_bytes())),
            _ => builder.attribute("datacontenttype", "application/octet-stream").data(Data::Binary(&bytes)),
        };
        builder.build(&Limits::default()).unwrap()
    })
}

/// Positions and the bytes to put there.
pub fn edits() -> impl Strategy<Value = Vec<(prop::sample::Index, u8)>> {
    vec((any::<prop::sample::Index>(), prop_oneof![0..4u8, any::<u8>()]), 1..4)
}

pub fn edited(bytes: &[u8], edits: &[(prop::sample::Index, u8)]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for (position, byte) in edits {
        *position.get_mut(&mut bytes) = *byte;
    }
    bytes
}
