//! The HTTP binding. The input is `name:value` lines, then after the first line without a colon, the body.

#![no_main]

use weirline_fuzz::{LIMITS, check_event};
use weirline_record::http;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut lines = input.split(|&byte| byte == b'\n');
    let header = |line| {
        let mut parts = <[u8]>::splitn(line, 2, |&byte| byte == b':');
        Some((str::from_utf8(parts.next()?).ok()?, parts.next()?))
    };
    let headers: Vec<_> = lines.by_ref().map_while(header).collect();
    let body = lines.collect::<Vec<_>>().join(&b'\n');
    match http::decode(headers, &body, &LIMITS) {
        Ok(events) => events.iter().for_each(|event| check_event(event.view())),
        Err(error) => assert!(matches!(error.status(), 400 | 413 | 415)),
    }
});
