//! The consumer's books, with no sockets.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use weirline_record::*;
use weirline_wire::*;

use super::state::{Run, State};
use super::{Confirmation, ConsumerOptions, DeliveryId, LinkId};
use crate::Error;

const NODE: LinkId = LinkId { node: NodeId(1), port: 0 };
const OTHER: LinkId = LinkId { node: NodeId(2), port: 0 };

fn state(options: ConsumerOptions) -> State {
    let mut state = State::new(options);
    state.links.entry(NODE).or_default();
    state
}

fn range(offset: u64, count: u32) -> DeliveryRange {
    let cursor = Cursor {
        subscription: SubscriptionId(1),
        subscriber: SubscriberId(0),
        partition: PartitionId(0),
        epoch: Epoch(1),
    };
    DeliveryRange { cursor, replay: 0, attempt: 1, offset: Offset(offset), count }
}

fn run(count: u32) -> Run {
    let mut batch = BatchBuilder::new();
    let event = EventBuilder::new("1", "/s", "t").data(Data::Bytes(&[0; 76])).build(&Limits::default()).unwrap();
    assert_eq!(event.bytes().len(), 100);
    (0..count).for_each(|_| batch.push(event.view()));
    Run {
        link: NODE,
        range: range(0, count),
        source: None,
        events: batch.finish(ProducerId(0), 0).to_version_1().unwrap().blocks().next().unwrap(),
    }
}

fn frames(state: &mut State, node: LinkId) -> Vec<ClientFrame> {
    let mut outbox = Outbox::default();
    state.fill(node, Instant::now() + Duration::from_secs(1), &mut outbox);
    let (mut bytes, mut frames) = (bytes::Bytes::from(outbox.take().concat()), Vec::new());
    while let Some(&head) = bytes.first_chunk() {
        let header = Header::decode(head).unwrap();
        let body = bytes.split_to(Header::BYTES + header.length).slice(Header::BYTES..);
        frames.push(ClientFrame::decode(header.kind, body).unwrap());
    }
    frames
}

fn settles(state: &mut State, node: LinkId) -> Vec<(u64, Vec<DeliveryRange>)> {
    let settle = |frame| match frame {
        ClientFrame::Settle { request, ranges, .. } => Some((request, ranges)),
        _ => None,
    };
    frames(state, node).into_iter().filter_map(settle).collect()
}

fn ack(state: &mut State, offset: u64) -> Confirmation {
    state.settle(DeliveryId { link: NODE, range: range(offset, 1) }, Settlement::Ack)
}

#[test]
fn credit_returns_only_as_the_application_takes_deliveries() {
    let mut state = state(ConsumerOptions { prefetch_events: 10, prefetch_bytes: 250, ..Default::default() });
    assert_eq!(frames(&mut state, NODE), [ClientFrame::Credit { events: 10, bytes: 250 }]);
    state.receive(run(3)).unwrap();
    assert_eq!(frames(&mut state, NODE), []);
    state.take().unwrap();
    assert_eq!(frames(&mut state, NODE), [ClientFrame::Credit { events: 3, bytes: 300 }]);
    assert!(matches!(state.receive(run(11)), Err(Error::Protocol(_))));
}

#[test]
fn no_more_than_max_events_is_asked_for_even_across_a_reconnection() {
    let mut state = state(ConsumerOptions { max_events: Some(5), prefetch_bytes: 9000, ..Default::default() });
    assert_eq!(frames(&mut state, NODE), [ClientFrame::Credit { events: 5, bytes: 9000 }]);
    state.receive(run(2)).unwrap();
    state.receive(run(1)).unwrap();
    state.take().unwrap();
    assert_eq!(frames(&mut state, NODE), []);
    state.link_lost(NODE, Instant::now());
    assert!(state.take().is_none(), "the lost connection's deliveries have been handed on");
    state.links.entry(NODE).or_default();
    assert_eq!(frames(&mut state, NODE), [ClientFrame::Credit { events: 3, bytes: 9000 }]);
    state.receive(run(3)).unwrap();
    state.take().unwrap();
    assert!(state.is_spent() && frames(&mut state, NODE).is_empty());
}

#[test]
fn neighbouring_acks_travel_as_one_range_and_each_gets_its_own_status() {
    let mut state = state(ConsumerOptions::default());
    let mut confirmations = [0, 1, 2, 7].map(|offset| ack(&mut state, offset));
    assert_eq!(settles(&mut state, NODE), [(1, vec![range(0, 3), range(7, 1)])]);
    assert_eq!((&mut confirmations[0]).now_or_never(), None);
    state.settlements.answer(NODE, 1, Ok(vec![Status::Stale, Status::Ok]), Instant::now());
    let statuses = confirmations.map(|confirmation| confirmation.now_or_never().unwrap().unwrap());
    assert_eq!(statuses, [Status::Stale, Status::Stale, Status::Stale, Status::Ok]);
    assert_eq!(state.settlements.take_summary().unwrap().stale, 3);
}

#[test]
fn an_unconfirmed_ack_is_sent_again_until_its_deadline() {
    let mut state = state(ConsumerOptions::default());
    let other = OTHER;
    state.links.entry(other).or_default();
    let confirmation = ack(&mut state, 0);
    assert_eq!((settles(&mut state, other).len(), settles(&mut state, NODE).len()), (0, 1));
    state.link_lost(NODE, Instant::now());
    assert_eq!(settles(&mut state, other), [(2, vec![range(0, 1)])]);
    state.settlements.answer(other, 2, Err(Failure::new(Code::Unavailable, "no majority")), Instant::now());
    assert_eq!(settles(&mut state, other), [(3, vec![range(0, 1)])]);
    state.settlements.answer(other, 3, Err(Failure::new(Code::Unavailable, "no majority")), Instant::now());
    state.settlements.expire(Instant::now(), Duration::ZERO);
    assert!(confirmation.now_or_never().unwrap().unwrap_err().to_string().contains("no majority"));
    assert!(state.settlements.take_summary().is_err());
}

#[test]
fn gaps_that_touch_are_joined() {
    let mut state = state(ConsumerOptions::default());
    let gap = |from, to| Gap { partition: PartitionId(0), from: Offset(from), to: Offset(to) };
    [gap(0, 5), gap(5, 9), gap(20, 21)].into_iter().for_each(|gap| state.receive_gap(None, gap));
    state.receive_gap(Some("other".into()), gap(21, 22));
    assert_eq!(state.gaps, [(None, gap(0, 9)), (None, gap(20, 21)), (Some("other".into()), gap(21, 22))]);
}

fn settlements(state: &mut State, node: LinkId) -> Vec<(Settlement, Vec<DeliveryRange>)> {
    let settle = |frame| match frame {
        ClientFrame::Settle { settlement, ranges, .. } => Some((settlement, ranges)),
        _ => None,
    };
    frames(state, node).into_iter().filter_map(settle).collect()
}

#[test]
fn more_is_asked_for_only_by_an_application_that_waits_while_it_holds_deliveries() {
    for (acks, asks) in [(false, true), (true, false)] {
        let mut state = state(ConsumerOptions::default());
        frames(&mut state, NODE);
        state.receive(run(1)).unwrap();
        state.take().unwrap();
        if acks {
            drop(state.settle(DeliveryId { link: NODE, range: range(0, 1) }, Settlement::Ack));
        }
        state.starve();
        assert_eq!(frames(&mut state, NODE).contains(&ClientFrame::Credit { events: 0, bytes: 0 }), asks);
    }
}

#[test]
fn runs_that_wait_are_extended_while_several_nodes_deliver_and_released_at_the_end() {
    let mut state = state(ConsumerOptions::default());
    frames(&mut state, NODE);
    state.receive(run(3)).unwrap();
    let now = Instant::now();
    state.vouch(|| now);
    assert_eq!(settlements(&mut state, NODE), []);
    state.links.entry(OTHER).or_default();
    state.vouch(|| now);
    assert_eq!(settlements(&mut state, NODE), [(Settlement::Extend, vec![range(0, 3)])]);
    state.vouch(|| now);
    state.release_unread(None);
    assert_eq!(settlements(&mut state, NODE), [(Settlement::Release { delay_ms: None }, vec![range(0, 3)])]);
}

#[test]
fn closing_consumer_leaves_only_if_the_application_holds_nothing() {
    for (acked, leaves) in [(2, false), (3, true)] {
        let mut state = state(ConsumerOptions::default());
        frames(&mut state, NODE);
        state.receive(run(3)).unwrap();
        state.receive(run(2)).unwrap();
        state.take().unwrap();
        drop(state.settle(DeliveryId { link: NODE, range: range(0, acked) }, Settlement::Ack));
        state.release_unread(None);
        assert_eq!(frames(&mut state, NODE).contains(&ClientFrame::Leave), leaves);
    }
}

/// A consumer whose first `events` acks have been confirmed together, at the time given.
fn after_acks(events: u64, may_gather: bool) -> (State, Instant) {
    let (mut state, now) = (state(ConsumerOptions::default()), Instant::now());
    (0..events).for_each(|offset| drop(ack(&mut state, offset)));
    frames(&mut state, NODE);
    state.settlements.note_pace(NODE, 1, may_gather, now);
    state.settlements.answer(NODE, 1, Ok(vec![Status::Ok]), now);
    (state, now)
}

fn holds_back(state: &mut State, now: Instant) -> bool {
    let mut outbox = Outbox::default();
    let held_until = state.fill(NODE, now, &mut outbox);
    assert_eq!(held_until.is_some(), outbox.is_empty());
    outbox.is_empty()
}

#[test]
fn ack_waits_for_company_only_on_a_busy_stream_whose_node_allows_it() {
    for (events, may_gather, waits) in [(256, true, true), (255, true, false), (256, false, false)] {
        let (mut state, now) = after_acks(events, may_gather);
        drop(ack(&mut state, events));
        assert_eq!(holds_back(&mut state, now), waits, "{events} {may_gather}");
    }
}

#[test]
fn waiting_ack_goes_in_time_or_when_awaited_crowded_followed_or_closed() {
    let causes: [fn(&mut State, Confirmation, &mut Instant); 5] = [
        |_, _, now| *now = Instant::now() + Duration::from_millis(10),
        |_, confirmation, _| assert!(confirmation.now_or_never().is_none()),
        |state, _, _| (257..320).for_each(|offset| drop(ack(state, offset))),
        |state, _, _| drop(state.settle(DeliveryId { link: NODE, range: range(257, 1) }, Settlement::Extend)),
        |state, _, _| state.end(Error::Closed),
    ];
    for (number, cause) in causes.into_iter().enumerate() {
        let (mut state, mut now) = after_acks(256, true);
        let (confirmation, wake) = (ack(&mut state, 256), state.links[&NODE].wake.clone());
        assert!(wake.notified().now_or_never().is_some() && holds_back(&mut state, now));
        cause(&mut state, confirmation, &mut now);
        assert_eq!(wake.notified().now_or_never().is_some(), number > 0, "cause {number}");
        assert!(!holds_back(&mut state, now), "cause {number}");
    }
}
