//! A Kafka record comes back from its batch exactly, and is an event to everyone else.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use weirline_record::*;

use crate::support::*;

const NO_FIELDS: KafkaFields<'_> = KafkaFields { timestamp_ms: 0, key: None, headers: &[] };

fn draft<'a>(optional: &'a [(&'a str, &'a str)], data: Data<'a>) -> Draft<'a> {
    Draft { id: "1", source: "/kafka", event_type: "record", optional, data }
}

#[test]
fn a_refused_record_is_named_and_leaves_the_batch_sound() {
    let limits = Limits { event_bytes: 100, batch_bytes: 200, ..Limits::default() };
    let (mut builder, long) = (KafkaBatchBuilder::with_capacity(0, &limits), [0; 70]);
    builder.push(draft(&[], Data::Binary(&long[..60])), NO_FIELDS).unwrap();
    for (draft, fields, expected) in [
        (draft(&[("b", ""), ("a", "")], Data::Absent), NO_FIELDS, "event 1: attribute \"a\" is out of order"),
        (draft(&[("partitionkey", "\0")], Data::Absent), NO_FIELDS, "control character"),
        (draft(&[], Data::Absent), KafkaFields { headers: &long, ..NO_FIELDS }, "limits.event_bytes"),
        (draft(&[], Data::Absent), KafkaFields { key: Some(&long[..50]), ..NO_FIELDS }, "limits.batch_bytes"),
    ] {
        let error = builder.push(draft, fields).unwrap_err().to_string();
        assert!(error.contains(expected), "{error:?} lacks {expected:?}");
    }
    builder.push_event(minimal().build(&limits).unwrap().view(), NO_FIELDS).unwrap();
    assert_eq!(Batch::validate(builder.finish(ProducerId(0), 0).into_bytes(), &Limits::default()).unwrap().count(), 2);
}

#[test]
fn a_key_that_is_the_partition_key_is_stored_once() {
    let mut builder = KafkaBatchBuilder::with_capacity(0, &Limits::default());
    for number in 0..1_000 {
        let key = format!("key-{number:06}");
        let fields =
            KafkaFields { timestamp_ms: 1_800_000_000_000 + number / 20, key: Some(key.as_bytes()), headers: &[] };
        builder.push(draft(&[("partitionkey", &key)], Data::Binary(b"value")), fields).unwrap();
    }
    assert!(builder.finish(ProducerId(0), 0).bytes().len() < 1_000 * (10 + 5 + 8));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn records_come_back_exactly(
        records in vec((any::<i64>(), option::of(vec(96..99u8, 0..3)), vec(any::<u8>(), 0..9), option::of(vec(any::<u8>(), 0..9))), 1..300),
    ) {
        let mut builder = KafkaBatchBuilder::with_capacity(0, &Limits::default());
        let records = records.iter().map(|(timestamp_ms, key, headers, value)| {
            (KafkaFields { timestamp_ms: *timestamp_ms, key: key.as_deref(), headers }, value.as_deref().map_or(Data::Absent, Data::Binary))
        });
        for (fields, data) in records.clone() {
            let key = fields.key.and_then(|key| str::from_utf8(key).ok()).filter(|key| key.starts_with('a'));
            builder.push(draft(key.map(|key| ("partitionkey", key)).as_slice(), data), fields).unwrap();
        }
        let batch = Batch::validate(builder.finish(ProducerId(0), 0).into_bytes(), &Limits::default()).unwrap();
        prop_assert_eq!(batch.max_timestamp_ms(), records.clone().map(|(fields, _)| fields.timestamp_ms).max());
        let blocks: Vec<Events> = batch.blocks().map(|block| block.open().unwrap()).collect();
        prop_assert!(blocks.iter().flatten().map(|event| (event.kafka().unwrap(), event.data())).eq(records));

        let mut forwarded = BatchBuilder::new();
        blocks.iter().flatten().for_each(|event| forwarded.push(event));
        let forwarded = Batch::validate(forwarded.finish(ProducerId(0), 0).into_bytes(), &Limits::default()).unwrap();
        prop_assert!(batch.is_kafka() && !forwarded.is_kafka());
        let plain = Batch::validate(batch.to_version_1().unwrap().into_bytes(), &Limits::default()).unwrap();
        prop_assert_eq!(forwarded.to_version_1().unwrap(), plain);
    }
}
