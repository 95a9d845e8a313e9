//! What one node reads from another: the stream, a frame with its replication packet, a command, a snapshot and a
//! record of a schedule log. Whatever decodes must encode to bytes that come back unchanged.

#![no_main]

#[allow(dead_code, reason = "the node uses the rest")]
#[path = "../../../engine/node/src/peer/hello.rs"]
mod hello;

use bytes::Bytes;
use weirline_broker::Inspector;
use weirline_broker::service::schedule::Record;
use weirline_control::{Entry, State};
use weirline_core::{FrameDecoder, Pieces};
use weirline_record::{Data, EventBuilder, Limits};

fn check_stable(input: &[u8], recode: impl Fn(&Bytes) -> Option<Bytes>) {
    if let Some(once) = recode(&Bytes::copy_from_slice(input)) {
        assert_eq!(recode(&once), Some(once));
    }
}

fn recode_schedule_record(data: &Bytes) -> Option<Bytes> {
    let stored = EventBuilder::new("-", "-", "-").data(Data::Bytes(data)).build(&Limits::FORMAT).ok()?;
    Some(Bytes::copy_from_slice(Record::decode(stored.view()).ok()?.encode().view().data().bytes()))
}

/// The frames up to the first fault.
fn frames(input: &[u8], step: usize) -> Vec<Pieces> {
    let (mut decoder, mut frames) = (FrameDecoder::default(), Vec::new());
    for mut chunk in input.chunks(step) {
        while let Some(frame) = decoder.next(&mut chunk).transpose() {
            let Ok(frame) = frame else { return frames };
            frames.push(frame);
        }
    }
    frames
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, input)) = input.split_first() else { return };
    match choice {
        b'f' => check_stable(input, Inspector::recode_frame),
        b'c' => check_stable(input, |bytes| Some(Entry::decode(bytes).ok()?.encode())),
        b's' => check_stable(input, |bytes| Some(State::decode(bytes).ok()?.encode())),
        b'r' => check_stable(input, recode_schedule_record),
        b'h' => drop(input.first_chunk().map(|&start| hello::Hello::read_start(start))),
        0..8 => assert_eq!(frames(input, usize::from(choice) + 1), frames(input, usize::MAX)),
        _ => {}
    }
});
