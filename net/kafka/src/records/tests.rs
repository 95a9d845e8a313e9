use std::io::Write;

use kafka_protocol::ResponseError;
use serde_json::{Value, json};
use weirline_record::{BatchBuilder, Limits, ProducerId, json as events};

use super::fuzz::{fetched, records_in, wrap};
use super::read::Transcoded;
use super::*;

type Field<'a> = Option<&'a [u8]>;

const EVENT: [(&str, Field<'_>); 4] = [
    ("ce_specversion", Some(b"1.0")),
    ("ce_id", Some(b"7")),
    ("ce_source", Some(b"/shop")),
    ("ce_type", Some(b"sold")),
];

fn record(timestamp_ms: i64, key: Field<'_>, value: Field<'_>, headers: &[(&str, Field<'_>)]) -> Vec<u8> {
    let (mut body, mut record) = (vec![0], Vec::new());
    varint::put(&mut body, timestamp_ms);
    varint::put(&mut body, 0);
    varint::put_field(&mut body, key);
    varint::put_field(&mut body, value);
    varint::put(&mut body, headers.len() as i64);
    for (name, value) in headers {
        varint::put_field(&mut body, Some(name.as_bytes()));
        varint::put_field(&mut body, *value);
    }
    varint::put_field(&mut record, Some(&body));
    record
}

fn transcode(batch: &[u8]) -> Result<Transcoded, ResponseError> {
    let limits = Limits { batch_bytes: 1 << 20, event_bytes: 100_000, ..Limits::default() };
    let destination = Destination { topic: "orders", is_stray: &|key| key == b"stray", limits: &limits, random: 0xab };
    Transcoder::default().transcode(batch, &destination).map_err(|refusal| refusal.error)
}

/// The event that others see. It also checks that the record comes back as it was.
#[track_caller]
fn event_of(record: &[u8]) -> Value {
    let sent = wrap(0, 1, record);
    let batch = transcode(&sent).unwrap().batch;
    assert_eq!(records_in(&fetched(&batch)), records_in(&sent));
    let mut text = Vec::new();
    events::write_event(batch.blocks().next().unwrap().open().unwrap().iter().next().unwrap(), &mut text);
    serde_json::from_slice(&text).unwrap()
}

fn compressed(plain: &[u8]) -> [(u16, Vec<u8>); 5] {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    gzip.write_all(plain).and_then(|()| lz4.write_all(plain)).unwrap();
    let snappy = |bytes| snap::raw::Encoder::new().compress_vec(bytes).unwrap();
    let mut xerial = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
    for block in plain.chunks(32 << 10).map(snappy) {
        xerial.extend([&(block.len() as u32).to_be_bytes()[..], &block].concat());
    }
    let zstd = zstd::stream::encode_all(plain, 1).unwrap();
    [(1, gzip.finish().unwrap()), (2, snappy(plain)), (2, xerial), (3, lz4.finish().unwrap()), (4, zstd)]
}

fn odd_records() -> Vec<Vec<u8>> {
    let fields: [Field<'_>; 4] = [None, Some(b""), Some(b"text"), Some(b"\xff\0")];
    let headers = [("a", Some(&b"1"[..])), ("", None), ("a", Some(b"")), ("né e", Some(b"\x80")), ("type", Some(b"x"))];
    let timestamps = [0, -1, 1_800_000_000_123, i64::MAX, i64::MIN];
    let pairs = fields.into_iter().flat_map(|key| fields.map(|value| (key, value)));
    pairs.zip(0..).map(|((key, value), n)| record(timestamps[n % 5], key, value, &headers[..n % 6])).collect()
}

#[test]
fn records_of_any_bytes_come_back_exactly_through_every_codec() {
    let plain = odd_records().concat();
    for (codec, bytes) in compressed(&plain).into_iter().chain([(0, plain.clone())]) {
        let stored = transcode(&wrap(codec, 16, &bytes)).unwrap();
        assert_eq!(records_in(&fetched(&stored.batch)), records_in(&wrap(0, 16, &plain)), "codec {codec}");
    }
}

#[test]
fn output_of_every_codec_is_bounded() {
    // It is no record at all, so only the bound can call it too large.
    for (codec, bytes) in compressed(&vec![0; (1 << 20) + 1]) {
        assert_eq!(transcode(&wrap(codec, 1, &bytes)).err(), Some(ResponseError::MessageTooLarge), "codec {codec}");
    }
}

#[test]
fn ordinary_record_is_an_event_with_its_headers_as_attributes() {
    let headers = [
        ("Correlation-ID", Some(&b"first"[..])),
        ("correlation_id", Some(b"last")),
        ("Content-Type", Some(b"text/plain")),
        ("tenantid", Some(b"other")),
        ("type", Some(b"x")),
        ("binary", Some(b"\xff")),
    ];
    let expected = json!({
        "specversion": "1.0", "id": "00000000000000ab-0", "source": "/kafka/orders", "type": "kafka.record",
        "partitionkey": "k", "time": "1970-01-01T00:00:01.500Z", "correlationid": "last", "datacontenttype": "text/plain",
        "kafkatenantid": "other", "kafkatype": "x", "data": "hello",
    });
    assert_eq!(event_of(&record(1500, Some(b"k"), Some(b"hello"), &headers)), expected);
    assert_eq!(event_of(&record(0, Some(b"\0\x01"), None, &[]))["partitionkey"], "base64:AAE=");
}

#[test]
fn only_a_null_value_is_an_event_without_data() {
    let has_data =
        |value| transcode(&wrap(0, 1, &record(0, None, value, &[]))).unwrap().batch.iter().all(|it| it.has_data());
    assert_eq!([None, Some(&b""[..])].map(has_data), [false, true]);
}

#[test]
fn record_in_the_binding_is_that_event() {
    let expected = json!({"specversion": "1.0", "id": "7", "source": "/shop", "type": "sold", "partitionkey": "k", "data": {"n": 1}});
    let headers = [&EVENT[..], &[("other", Some(b"x"))]].concat();
    assert_eq!(event_of(&record(5, Some(b"k"), Some(br#"{"n":1}"#), &headers)), expected);

    let structured = br#"{ "data": {"n": 1}, "type":"sold", "source":"/shop", "id":"7", "specversion":"1.0" }"#;
    for headers in [&[("content-type", Some(&b"application/cloudevents+json; charset=UTF-8"[..]))][..], &[]] {
        assert_eq!(event_of(&record(5, Some(b"k"), Some(structured), headers)), expected);
    }
    let binary = br#"{"specversion":"1.0","id":"7","source":"/shop","type":"sold","data_base64":"/wA="}"#;
    assert_eq!(event_of(&record(5, None, Some(binary), &[]))["data_base64"], "/wA=");
}

#[test]
fn record_that_is_no_valid_event_is_kept_as_an_ordinary_one() {
    let bad_time = [&EVENT[..], &[("ce_time", Some(b"noon"))]].concat();
    let many: Vec<_> = (0..500).map(|n| format!("h{n}")).collect();
    let many: Vec<_> = many.iter().map(|name| (name.as_str(), Some(&b"v"[..]))).collect();
    let structured = [("content-type", Some(&b"application/cloudevents+json"[..]))];
    for headers in [&EVENT[..3], &bad_time, &many, &structured, &[("content-type", Some(b"/"))]] {
        assert_eq!(event_of(&record(0, None, Some(br#"{"specversion":1}"#), headers))["type"], "kafka.record");
    }
}

#[test]
fn other_event_is_a_record_in_the_binary_mode() {
    let text = r#"{"specversion":"1.0","id":"7","source":"/shop","type":"sold","n":-3,"partitionkey":"k","data":[1]}"#;
    let mut batch = BatchBuilder::new();
    batch.push(events::parse_event(text.as_bytes(), &Limits::FORMAT).unwrap().view());
    let more: [(_, Field<'_>); 3] =
        [("ce_n", Some(b"-3")), ("ce_partitionkey", Some(b"k")), ("content-type", Some(b"application/json"))];
    let expected = wrap(0, 1, &record(0, Some(b"k"), Some(b"[1]"), &[&EVENT[..], &more].concat()));
    assert_eq!(records_in(&fetched(&batch.finish(ProducerId(0), 0))), records_in(&expected));
}

#[test]
fn stray_key_is_noticed_in_the_record_and_in_its_event() {
    let is_stray = |record: Vec<u8>| transcode(&wrap(0, 1, &record)).unwrap().has_stray_key;
    assert!(!is_stray(record(0, Some(b"k"), None, &EVENT)) && is_stray(record(0, Some(b"stray"), None, &[])));
    assert!(is_stray(record(0, Some(b"k"), None, &[&EVENT[..], &[("ce_partitionkey", Some(b"stray"))]].concat())));
}

#[test]
fn batch_is_refused_whole_with_the_code_for_its_fault() {
    let good = record(0, None, Some(b"v"), &[]);
    let changed = |at: usize| {
        let mut batch = wrap(0, 1, &good);
        batch[at] ^= 3;
        batch
    };
    let cases = [
        (changed(HEADER_BYTES + 6), ResponseError::CorruptMessage),
        (changed(16), ResponseError::UnsupportedForMessageFormat),
        (wrap(5, 1, &good), ResponseError::UnsupportedCompressionType),
        (wrap(0x10, 1, &good), ResponseError::InvalidRecord),
        (wrap(0, i32::MAX as u32, &good), ResponseError::InvalidRecord),
        (wrap(0, 1, &good.repeat(2)), ResponseError::InvalidRecord),
        (wrap(0, 1, &good).repeat(2), ResponseError::InvalidRecord),
        (
            wrap(0, 2, &[good.clone(), record(0, None, Some(&[0; 100_000]), &[])].concat()),
            ResponseError::MessageTooLarge,
        ),
    ];
    for (at, (batch, error)) in cases.into_iter().enumerate() {
        assert_eq!(transcode(&batch).err(), Some(error), "case {at}");
    }
}

#[test]
fn changed_inputs_are_refused_or_come_back_exactly() {
    let structured = br#"{"specversion":"1.0","id":"7","source":"/","type":"t","data":"x"}"#;
    let plain =
        [record(9, Some(b"k"), Some(b"v"), &EVENT), record(1, None, Some(structured), &[("a-b", Some(b"c"))])].concat();
    let mut inputs: Vec<_> =
        compressed(&plain).map(|(codec, bytes)| [&[(codec as u8) << 5 | 2][..], &bytes].concat()).into();
    inputs.push([&[2][..], &plain].concat());
    let mut random = fastrand::Rng::with_seed(19);
    for _ in 0..3000 {
        let mut input = inputs[random.usize(..3 * inputs.len()).min(inputs.len() - 1)].clone();
        let at = random.usize(1..input.len());
        input[at] = random.u8(..);
        crate::fuzz::decode(&input);

        let head = [0, 0, random.u8(..80), 0, random.u8(..14), 0, 0, 0, 1, 0, 0];
        let body = std::iter::repeat_with(|| random.choice([0, 0, 0, 1, 2, 0x7f, 0xff]).unwrap()).take(60);
        crate::fuzz::decode(&head.into_iter().chain(body).collect::<Vec<_>>());
    }
}
