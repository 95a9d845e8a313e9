//! Kafka's requests and record batches. Records that are taken must come back to a consumer unchanged.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| weirline_kafka::fuzz::decode(input));
