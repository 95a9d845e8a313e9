//! Joining bursts changes how many sends there are, and nothing else.

use std::io;
use std::task::{Context, Waker};

use proptest::prelude::*;
use weirline_wire::{Datagrams, MAX_SEND_BYTES, Train};

const MOST_SEGMENTS: usize = 64;

/// Each datagram, with its route.
fn cut(datagrams: Datagrams<'_, u8>) -> impl Iterator<Item = (u8, Vec<u8>)> {
    let size = datagrams.segment_bytes.unwrap_or(datagrams.contents.len());
    datagrams.contents.chunks(size).map(move |datagram| (datagrams.route, datagram.to_vec()))
}

#[test]
fn full_bursts_are_joined_and_none_is_left_waiting() {
    let (mut train, mut sends, burst) = (Train::default(), Vec::new(), [7; 14_520]);
    let mut send = |datagrams: Datagrams<'_, u8>| {
        sends.push(datagrams.contents.len());
        Ok(())
    };
    for length in [14_520, 14_520, 14_520, 14_520, 14_520, 2_000, 3_000, 14_520] {
        let datagrams = Datagrams { route: 1, segment_bytes: Some(1452), contents: &burst[..length] };
        train.offer(datagrams, MOST_SEGMENTS, &mut send).unwrap();
    }
    let context = &mut Context::from_waker(Waker::noop());
    assert!(train.poll_left(context).is_pending(), "the sender gets a turn to add more");
    assert!(train.poll_left(context).is_ready());
    train.flush(send).unwrap();
    assert!(train.poll_left(context).is_pending());
    assert_eq!(sends, [58_080, 16_520, 3_000, 14_520]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn every_datagram_leaves_once_and_in_order_whenever_the_socket_is_full(
        offers in prop::collection::vec((0..5u8, prop::sample::select(vec![10, 10, 10, 12, 2000]), 0..20usize), 0..60),
        fulls in prop::collection::vec(prop::bool::weighted(0.3), 0..60),
    ) {
        let (mut train, mut offered, mut sent, mut fulls) = (Train::default(), Vec::new(), Vec::new(), fulls.into_iter());
        let mut send = |datagrams: Datagrams<'_, u8>| {
            assert!(datagrams.contents.len() <= MAX_SEND_BYTES && cut(datagrams).count() <= MOST_SEGMENTS);
            if fulls.next() == Some(true) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            sent.extend(cut(datagrams));
            Ok(())
        };
        for (number, (route, size, shape)) in offers.into_iter().enumerate() {
            let length = if shape < 6 { size * (2 * shape) - shape / 2 + size / 2 * usize::from(shape == 0) } else { size * 10 };
            let contents = vec![number as u8; length];
            let datagrams = Datagrams { route: route / 4, segment_bytes: (length > size).then_some(size), contents: &contents };
            while train.offer(datagrams, MOST_SEGMENTS, &mut send).is_err() {}
            offered.extend(cut(datagrams));
        }
        while train.flush(&mut send).is_err() {}
        prop_assert_eq!(sent, offered);
    }
}
