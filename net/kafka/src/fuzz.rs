//! The decoders, for a fuzzer. Whatever the input, they refuse it or give what comes back to a consumer unchanged.

use bytes::Bytes;

use crate::request::Request;

/// The first byte chooses between a request's frame, and a codec and a count for the records that follow.
pub fn decode(input: &[u8]) {
    match input.split_first() {
        None => {}
        Some((0, frame)) => {
            if let Ok(mut request) = Request::parse(Bytes::copy_from_slice(frame)) {
                crate::apis::decode(&mut request);
            }
        }
        Some((&choice, records)) => crate::records::fuzz::round_trip(choice >> 5, (choice & 0x1f).into(), records),
    }
}
