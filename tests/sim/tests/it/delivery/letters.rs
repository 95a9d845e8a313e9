//! The space that dead letters take, and finding one among many.

use std::time::Duration;

use serde_json::{Value, json};
use weirline_broker::delivery::{DeadLetterPage, Settlement};
use weirline_record::{Data, Event, EventBuilder, Limits};
use weirline_sim::World;

use super::client::{Client, events, parse};

const MB: u64 = 1_000_000;

fn failing(world: &World, partitions: u32) -> Client<'_> {
    let client = Client::new(world, json!({"partitions": partitions}), json!({"max_attempts": 1}));
    // Usage is counted only once a tenant has been set up.
    set_quota(client, 1_000 * MB);
    client
}

fn sized(id: &str, bytes: usize) -> Event {
    EventBuilder::new(id, "/test", "t").data(Data::Bytes(&vec![0; bytes])).build(&Limits::default()).unwrap()
}

/// Nacks all that there is, and says how many that was.
fn fail_all(client: Client, reason: &str) -> usize {
    let mut failed = 0;
    loop {
        let deliveries = client.try_pull(10_000, 100).unwrap();
        if deliveries.is_empty() {
            return failed;
        }
        failed += deliveries.count();
        let ranges: Vec<_> = deliveries.runs.iter().map(|run| run.range).collect();
        client.settle(&ranges, Settlement::Nack { delay_ms: None, reason: Some(reason.into()) }).unwrap();
    }
}

fn purge(client: Client, selection: Value) -> u64 {
    let name = client.name;
    let purge = client
        .call(async move |broker, context| broker.dead_letters().purge(&context, "t", name, parse(selection)).await);
    purge.unwrap().purged
}

fn list(client: Client, query: Value) -> DeadLetterPage {
    client
        .call(async move |broker, context| broker.dead_letters().list(&context, "t", "s", parse(query)).await)
        .unwrap()
}

fn offsets(page: &DeadLetterPage) -> Vec<u64> {
    page.dead_letters.iter().map(|letter| letter.offset.0).collect()
}

fn set_quota(client: Client, bytes: u64) {
    let request = parse(json!({"quotas": {"stored_bytes": bytes}}));
    client.call(async |broker, operator| broker.access().tenants().put(&operator, "default", request).await).unwrap();
}

/// The tenant's usage, once it has been counted.
fn stored_bytes(client: Client) -> u64 {
    client.world.run_for(Duration::from_millis(1_100));
    let tenant = client.call(async |broker, operator| broker.access().tenants().get(&operator, "default").await);
    json!(tenant.unwrap())["usage"]["stored_bytes"].as_u64().unwrap()
}

#[test]
fn dead_letters_stop_at_the_tenants_quota_and_go_on_after_a_purge() {
    let world = World::builder(1).cores(2).start();
    let client = failing(&world, 2);
    set_quota(client, 15 * MB);
    (0..40).for_each(|batch| client.publish(events(batch * 500..batch * 500 + 500, "t")));
    assert_eq!(fail_all(client, &"r".repeat(1_000)), 20_000);
    world.run_for(Duration::from_secs(20));
    let (stored, view) = (stored_bytes(client), client.view());
    assert!((15 * MB..16 * MB).contains(&stored), "{stored}");
    assert!(view.exhausted > 5_000);
    assert_eq!((view.dead_letters + view.exhausted, view.lag), (20_000, Some(view.exhausted)));

    assert_eq!(purge(client, json!({})), view.dead_letters);
    world.run_for(Duration::from_secs(20));
    let after = client.view();
    assert_eq!((after.dead_letters, after.exhausted, after.lag), (view.exhausted, 0, Some(0)));
}

#[test]
fn replays_that_fail_at_the_quota_are_their_old_letters_again_and_take_no_space() {
    let world = World::builder(2).start();
    let client = failing(&world, 1);
    client.publish(events(0..300, "t"));
    fail_all(client, "first");
    let stored = stored_bytes(client);
    set_quota(client, stored);
    assert_eq!(client.replay(json!({"offsets": [3, 4, 200]})), 3);
    assert_eq!(fail_all(client, "second"), 3);
    let page = list(client, json!({"max": 1_000}));
    assert_eq!(offsets(&page), Vec::from_iter(0..300));
    assert!(page.dead_letters.iter().all(|letter| letter.reason == "first"));
    assert_eq!(stored_bytes(client), stored);

    assert_eq!(client.replay(json!({})), 300);
    assert_eq!(client.consume().len(), 300);
    world.run_for(Duration::from_secs(3));
    assert!(stored_bytes(client) < stored);
}

#[test]
fn space_of_purged_letters_returns_within_seconds_while_another_subscription_keeps_one() {
    let world = World::builder(3).start();
    let client = failing(&world, 1);
    let keeper = Client { name: "keeper", ..client };
    keeper.put(json!({"max_attempts": 1})).unwrap();
    client.publish(events(0..1, "t"));
    assert_eq!(fail_all(keeper, "kept"), 1);
    (0..80).for_each(|_| client.publish(vec![sized("large", 100_000); 10]));
    let (before, disk_before) = (stored_bytes(client), world.node(1).disk().used_bytes());
    assert_eq!(fail_all(client, "purged"), 801);
    world.run_for(Duration::from_secs(60));
    assert!(stored_bytes(client) > before + 80 * MB);

    assert_eq!(purge(client, json!({})), 801);
    world.run_for(Duration::from_secs(2));
    let (after, disk_after) = (stored_bytes(client), world.node(1).disk().used_bytes());
    assert!(after < before + MB && disk_after < disk_before + 10 * MB, "{after} counted, {disk_after} on disk");
    assert_eq!(keeper.dead_letters().len(), 1);
}

#[test]
fn one_letter_among_many_is_found_without_reading_the_others() {
    let world = World::builder(4).start();
    let client = failing(&world, 1);
    (0..20).for_each(|batch| client.publish(events(batch * 1_000..batch * 1_000 + 1_000, "t")));
    fail_all(client, &"r".repeat(1_000));
    // The log then starts within a batch.
    assert_eq!(purge(client, json!({"offsets": [0, 1]})), 2);
    world.run_for(Duration::from_secs(3));
    world.restart(1);
    assert_eq!(offsets(&list(client, json!({"event_id": "2"}))), [2]);

    let read_before = world.node(1).disk().counts().read_bytes;
    assert_eq!(offsets(&list(client, json!({"event_id": "12345"}))), [12_345]);
    assert_eq!(offsets(&list(client, json!({"event_id": "1"}))), [0; 0]);
    assert_eq!(offsets(&list(client, json!({"order": "newest", "max": 2}))), [19_999, 19_998]);
    let read = world.node(1).disk().counts().read_bytes - read_before;
    assert!(read < 8 * MB, "{read} bytes were read, of more than 20 MB");
}

#[test]
fn letters_that_share_an_event_id_are_paged_in_either_order() {
    let world = World::builder(5).nodes(3).start();
    let client = failing(&world, 1);
    for _ in 0..70 {
        client.publish(vec![sized("same", 1), sized("other", 1)]);
        fail_all(client, "no");
    }
    let mut expected: Vec<u64> = (0..140).step_by(2).collect();
    for order in ["offset", "newest"] {
        let first = list(client.at(2), json!({"event_id": "same", "order": order, "max": 40}));
        let second = list(client.at(3), json!({"event_id": "same", "order": order, "after": first.next}));
        assert_eq!(([offsets(&first), offsets(&second)].concat(), second.next), (expected.clone(), None));
        expected.reverse();
    }
}

/// Every page of a listing.
fn offsets_of_all(client: Client, mut query: Value) -> Vec<u64> {
    let mut all = Vec::new();
    loop {
        let page = list(client, query.clone());
        all.extend(offsets(&page));
        let Some(next) = page.next else { return all };
        query["after"] = json!(next);
    }
}

#[test]
fn dead_letters_are_searched_grouped_and_paged_both_ways() {
    let world = World::builder(8).start();
    let client = failing(&world, 1);
    for (numbers, kind, reason) in
        [(0..40, "old", "Timeout\n  at a"), (40..2_000, "t", "declined"), (2_000..2_005, "t", "Timeout\n  at b")]
    {
        client.publish(events(numbers, kind));
        fail_all(client, reason);
    }
    let counts =
        client.call(async |broker, context| broker.dead_letters().reasons(&context, "t", "s", None, None).await);
    let counts = counts.unwrap();
    let groups: Vec<_> = counts.reasons.iter().map(|it| (&*it.reason, it.count)).collect();
    assert_eq!((groups, counts.total, counts.read), (vec![("declined", 1_960), ("Timeout", 45)], 2_005, 2_005));

    let timeouts = Vec::from_iter((0..40).chain(2_000..2_005));
    assert_eq!(offsets_of_all(client, json!({"reason": "Timeout", "order": "oldest", "max": 7})), timeouts);
    assert_eq!(
        offsets_of_all(client, json!({"search": "OLD", "order": "newest", "max": 8})),
        Vec::from_iter((0..40).rev())
    );
    assert_eq!(offsets_of_all(client, json!({"search": "at b", "order": "oldest"})), timeouts[40..]);
    assert_eq!(offsets_of_all(client, json!({"order": "oldest", "max": 300})), Vec::from_iter(0..2_005));
}

#[test]
fn replay_takes_only_the_letters_that_were_looked_at() {
    let world = World::builder(9).cores(2).start();
    let client = failing(&world, 3);
    let mut until = 0;
    for (numbers, reason) in [(0..78, "a"), (78..100, "b"), (100..300, "a")] {
        until = list(client, json!({"order": "newest"})).dead_letters.first().map_or(0, |it| it.sequence + 1);
        client.publish(events(numbers, "t"));
        fail_all(client, reason);
    }
    let selection = parse(json!({"reason": "a", "at_most": 78}));
    let refused =
        client.call(async |broker, context| broker.dead_letters().replay(&context, "t", "s", selection).await);
    assert_eq!((refused.unwrap_err().code, client.view().dead_letters), (weirline_broker::Code::Conflict, 300));

    let looked_at = json!({"reason": "a", "until_sequence": until, "at_most": 78});
    assert_eq!(client.replay(looked_at.clone()), 78);
    // They fail again, and are then other letters.
    assert_eq!(fail_all(client, "a"), 78);
    assert_eq!(client.replay(looked_at), 0);
    assert_eq!(client.replay(json!({"until_sequence": until})), 22);
    assert_eq!(client.consume(), Vec::from_iter(78..100));
}
