use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use weirline_record::{Epoch, Offset, PartitionId, SubscriberId, SubscriptionId};
use weirline_wire::*;

use crate::generate::*;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn client_frames_survive_any_cutting(frames in vec(client_frame(), 0..6), piece in 1..3000usize) {
        let bytes = encoded(|outbox| frames.iter().for_each(|frame| frame.encode(outbox)));
        let read = read_all(Pieces::new(bytes, piece)).unwrap();
        let read: Result<Vec<_>, _> = read.into_iter().map(|(kind, body)| ClientFrame::decode(kind, body)).collect();
        prop_assert_eq!(read, Ok(frames));
    }

    #[test]
    fn server_frames_survive_any_cutting(frames in vec(server_frame(), 0..6), piece in 1..40usize) {
        let bytes = encoded(|outbox| frames.iter().for_each(|frame| frame.encode(outbox)));
        let read = read_all(Pieces::new(bytes, piece)).unwrap();
        let read: Result<Vec<_>, _> = read.into_iter().map(|(kind, body)| ServerFrame::decode(kind, body)).collect();
        prop_assert_eq!(read, Ok(frames));
    }

    #[test]
    fn a_stream_that_ends_inside_a_frame_is_an_error(frame in client_frame(), cut: Index) {
        let bytes = encoded(|outbox| frame.encode(outbox));
        let cut = bytes.slice(..1 + cut.index(bytes.len() - 1));
        prop_assert!(read_all(Pieces::new(cut, 100)).unwrap_err().to_string().contains("ends inside"));
    }

    #[test]
    fn a_body_that_is_short_or_long_is_refused(frame in server_frame(), cut: Index) {
        // A block states its own length, which is checked by whoever takes it.
        prop_assume!(!matches!(frame, ServerFrame::Block { .. }));
        let [shortest, longest] = [false, true].map(|with_optional_field| {
            let mut frame = frame.clone();
            if let ServerFrame::Settled { may_gather, .. } = &mut frame {
                *may_gather = with_optional_field;
            }
            encoded(|outbox| frame.encode(outbox)).slice(Header::BYTES..)
        });
        prop_assert!(ServerFrame::decode(frame.kind(), shortest.slice(..cut.index(shortest.len()))).is_err());
        prop_assert!(ServerFrame::decode(frame.kind(), [&longest[..], &[0]].concat().into()).is_err());
    }

    #[test]
    fn a_damaged_frame_is_refused_or_reads_as_some_valid_frame(frame in client_frame(), at: Index, flip in 1u8..) {
        let mut bytes = encoded(|outbox| frame.encode(outbox)).to_vec();
        *at.get_mut(&mut bytes) ^= flip;
        for (kind, body) in read_all(Pieces::new(bytes.into(), 1200)).unwrap_or_default() {
            if let Ok(frame) = ClientFrame::decode(kind, body) {
                let again = encoded(|outbox| frame.encode(outbox));
                prop_assert_eq!(ClientFrame::decode(kind, again.slice(Header::BYTES..)), Ok(frame));
            }
        }
    }
}

fn range(offset: u64, count: u32) -> DeliveryRange {
    let cursor = Cursor {
        subscription: SubscriptionId(1),
        subscriber: SubscriberId(0),
        partition: PartitionId(2),
        epoch: Epoch(3),
    };
    DeliveryRange { cursor, replay: 0, attempt: 1, offset: Offset(offset), count }
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let failure = Failure::from(Header::decode([2, 1, 0, 0, 0, 0, 0, 0]).unwrap_err());
    assert_eq!(failure.code, Code::UnsupportedVersion);
    assert!(failure.detail.contains("version 2") && failure.detail.contains("version 1"), "{failure}");
}

#[test]
fn a_list_that_claims_four_billion_items_is_refused_at_its_end() {
    let body = [&1u64.to_le_bytes()[..], &[0], &u32::MAX.to_le_bytes()].concat();
    assert!(matches!(ClientFrame::decode(ClientFrame::SETTLE, body.into()), Err(WireError::Malformed(_))));
}

#[test]
fn an_empty_or_overflowing_range_is_refused() {
    for range in [range(5, 0), range(u64::MAX, 2)] {
        let frame = ClientFrame::Settle { request: 1, settlement: Settlement::Ack, ranges: vec![range] };
        let body = encoded(|outbox| frame.encode(outbox)).slice(Header::BYTES..);
        assert!(ClientFrame::decode(ClientFrame::SETTLE, body).unwrap_err().to_string().contains("no range"));
    }
}

#[test]
fn the_largest_settle_fits_its_limit() {
    let settlement = Settlement::Nack { delay_ms: Some(1), reason: Some("é".repeat(100_000)) };
    let frame = ClientFrame::Settle { request: 1, settlement, ranges: vec![range(0, 1); SETTLE_RANGES] };
    let body = encoded(|outbox| frame.encode(outbox)).slice(Header::BYTES..);
    assert!(body.len() <= CONTROL_BYTES);
    assert!(ClientFrame::decode(ClientFrame::SETTLE, body).is_ok());
}

#[test]
fn a_large_run_is_shared_and_not_copied() {
    let events = events(&[4000, 4000]);
    let mut outbox = Outbox::default();
    ServerFrame::Run { range: range(0, 2), events: events.clone() }.encode(&mut outbox);
    let chunks: Vec<Bytes> = outbox.take();
    assert_eq!(chunks[1].as_ptr(), events.encoded().as_ptr());
}

#[test]
fn a_range_absorbs_only_its_direct_successor() {
    let mut first = range(10, 2);
    let other_epoch = Cursor { epoch: Epoch(4), ..first.cursor };
    let next = range(12, 1);
    for other in [
        range(13, 1),
        DeliveryRange { attempt: 2, ..next },
        DeliveryRange { replay: 1, ..next },
        DeliveryRange { cursor: other_epoch, ..next },
    ] {
        assert!(!first.absorb(&other));
    }
    assert!(first.absorb(&next));
    assert_eq!(first, range(10, 3));
}
