//! QUIC frames. The input is a kind and a body; a frame that decodes must encode to one that decodes the same.

#![no_main]

use bytes::Bytes;
use weirline_wire::{ClientFrame, Header, Outbox, ServerFrame};

fn body_of(encode: impl FnOnce(&mut Outbox)) -> Bytes {
    let mut outbox = Outbox::default();
    encode(&mut outbox);
    Bytes::from(outbox.take().concat()).slice(Header::BYTES..)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some(Ok(header)) = input.first_chunk().map(|&bytes| Header::decode(bytes)) {
        assert_eq!(Header::decode(header.encode()), Ok(header));
    }
    let Some((&kind, body)) = input.split_first() else { return };
    let body = Bytes::copy_from_slice(body);
    if let Ok(frame) = ClientFrame::decode(kind, body.clone()) {
        assert_eq!(ClientFrame::decode(kind, body_of(|outbox| frame.encode(outbox))), Ok(frame));
    }
    if let Ok(frame) = ServerFrame::decode(kind, body) {
        assert_eq!(ServerFrame::decode(kind, body_of(|outbox| frame.encode(outbox))), Ok(frame));
    }
});
