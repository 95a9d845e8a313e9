//! The short texts that callers and operators give: delivery and token ids, times, topic patterns, webhook secrets and
//! key sets.

#![no_main]

use weirline_broker::delivery::{DeliveryRange, signing_keys};
use weirline_broker::{JwtKeys, JwtSettings};
use weirline_control::{Grant, TokenId};
use weirline_record::time::{format_rfc3339, parse_rfc3339_ms};

/// The start of the year 9999, near whose end a written time is clamped.
const CLAMPED_FROM_MS: u64 = 253_370_764_800_000;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some(range) = DeliveryRange::from_delivery_id(text) {
        assert_eq!(DeliveryRange::from_delivery_id(&range.delivery_id()), Some(range));
    }
    if let Some(id) = TokenId::parse(text) {
        assert_eq!(id.to_string(), text);
    }
    if let Some(ms) = parse_rfc3339_ms(text).filter(|&ms| ms < CLAMPED_FROM_MS) {
        assert_eq!(parse_rfc3339_ms(&format_rfc3339(ms)), Some(ms));
    }
    if let Some((pattern, filler)) = text.split_once(' ') {
        let grant = Grant::on(pattern, Vec::new());
        assert!(grant.names(&pattern.replace('*', filler)));
        assert!(!grant.names(filler) || pattern.split('*').all(|part| filler.contains(part)));
    }
    assert!(signing_keys(text).len() <= 2);
    let _ = JwtKeys::parse(&JwtSettings::default(), text);
});
