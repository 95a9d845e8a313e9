//! When a block goes out as its producer made it, when it is opened, and what becomes of one that cannot be.

use weirline_control::delivery::ConfigChange;
use weirline_delivery::dispatcher::{Order, Pace};
use weirline_delivery::{Deliveries, Settlement};
use weirline_record::{Batch, Block, Compression, Data, Event, EventBuilder, Limits};

use super::rig::*;

/// Of the types `even` and `odd` in turn, with data that names the type.
fn wordy(count: usize) -> Vec<Event> {
    let event = |number: usize| {
        let (id, name) = (number.to_string(), ["even", "odd"][number % 2]);
        let data = name.repeat(100);
        EventBuilder::new(&id, "/test", name).data(Data::Bytes(data.as_bytes())).build(&Limits::default()).unwrap()
    };
    (0..count).map(event).collect()
}

fn damaged(events: &[Event]) -> Block {
    let mut bytes = batch_of(events).bytes().to_vec();
    bytes[Batch::HEADER_BYTES + 30] ^= 1;
    Batch::trusted(bytes.into()).unwrap().blocks().next().unwrap()
}

fn take_blocks(rig: &mut Rig, max_events: u32, max_bytes: usize) -> Deliveries<Block> {
    let mut order = Order::new(rig.attach(Pace::Internal), max_events, max_bytes);
    order.takes_blocks = true;
    rig.fill(order)
}

fn shapes(deliveries: &Deliveries<Block>) -> Vec<(u32, bool)> {
    deliveries.runs.iter().map(|run| (run.range.count, run.events.whole().is_some())).collect()
}

fn filtered(sql: &str) -> Rig {
    let filters = Some(format!(r#"[{{"sql":"{sql}"}}]"#));
    Rig::new(1, ConfigChange { filters, ..ConfigChange::default() })
}

#[test]
fn a_whole_block_goes_out_unopened_and_an_order_ends_rather_than_cut_the_next() {
    for mut rig in [Rig::new(1, ConfigChange::default()), filtered("source = '/test'")] {
        rig.publish_run(0, damaged(&wordy(10)));
        assert_eq!(shapes(&take_blocks(&mut rig, 10, usize::MAX)), [(10, true)]);
    }
    let mut rig = Rig::new(1, ConfigChange::default());
    (0..2).for_each(|_| rig.publish(0, &wordy(10)));
    assert_eq!(shapes(&take_blocks(&mut rig, 15, usize::MAX)), [(10, true)]);
    assert_eq!(shapes(&take_blocks(&mut rig, 4, usize::MAX)), [(4, false)]);
}

#[test]
fn an_order_counts_the_bytes_that_a_block_opens_to() {
    let (mut rig, events) = (Rig::new(1, ConfigChange::default()), wordy(100));
    assert!(batch_of(&events).bytes().len() < 3_000);
    rig.publish(0, &events);
    let runs = take_blocks(&mut rig, 100, 3_000).runs;
    assert_eq!((runs[0].range.count, runs[0].events.compression()), (7, Compression::None));
    assert!(runs[0].events.held_bytes() <= 3_000);
}

#[test]
fn a_consumer_gets_no_data_that_its_filter_excludes() {
    let mut rig = filtered("type = 'odd'");
    rig.publish(0, &wordy(10));
    let deliveries = take_blocks(&mut rig, 100, usize::MAX);
    assert_eq!(shapes(&deliveries), [(1, false); 5]);
    let got = deliveries.open().unwrap().runs.into_iter().flat_map(|run| run.events);
    assert!(got.eq(wordy(10).into_iter().skip(1).step_by(2)));
}

#[test]
fn an_expired_event_does_not_go_out_with_its_block() {
    let mut rig = Rig::new(1, ConfigChange::default());
    rig.publish(0, &[plain(2), vec![event("id", "plain", &[("expirytime", "2001-01-01T00:00:00Z")])]].concat());
    assert_eq!(shapes(&take_blocks(&mut rig, 100, usize::MAX)), [(2, false)]);
}

#[test]
fn a_block_that_cannot_be_opened_makes_dead_letters_and_costs_the_order_nothing() {
    let mut rig = filtered("type = 'odd'");
    rig.publish_run(0, damaged(&wordy(4)));
    rig.publish(0, &wordy(4));
    assert_eq!(offsets(&rig.pull(2)), [5, 7]);
    rig.dead_letter();
    assert_eq!(rig.dead_letters(), [1, 3]);
    let (_, letter) = rig.letters_of(0)[1];
    assert!(letter.reason.contains("block cannot be opened"), "{}", letter.reason);
    let event = letter.event.view();
    assert_eq!((event.id(), event.data(), event.text("dataerror")), ("3", Data::Absent, Some(&*letter.reason)));
}

#[test]
fn a_block_that_its_consumer_hands_back_is_opened_before_it_goes_out_again() {
    let mut rig = Rig::new(1, ConfigChange::default());
    rig.publish_run(0, damaged(&wordy(4)));
    let range = take_blocks(&mut rig, 100, usize::MAX).runs[0].range;
    rig.settle(&[range], Settlement::Nack { delay_ms: Some(0), reason: None });
    assert!(take_blocks(&mut rig, 100, usize::MAX).is_empty());
    rig.dead_letter();
    assert_eq!(rig.dead_letters(), [0, 1, 2, 3]);
}
