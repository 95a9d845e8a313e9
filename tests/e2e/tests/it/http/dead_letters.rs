//! Dead letters: how they come about, and listing, replaying and purging them.

use serde_json::{Value, json};
use weirline_e2e::{Node, event};

use super::{Api, SUBSCRIPTION, TOPIC, ids};

fn page(api: &Api, query: &str) -> (Vec<Value>, Value) {
    let page = api.get(&format!("{SUBSCRIPTION}/dead-letters?{query}"));
    (page["dead_letters"].as_array().unwrap().clone(), page["next"].clone())
}

#[test]
fn last_failed_attempt_leaves_one_dead_letter_that_survives_a_kill() {
    let mut node = Node::start();
    let api = Api::subscribed(&node, json!({"mode": "broadcast", "max_attempts": 2, "backoff_ms": [1]}));
    api.publish_ids(&["a"]);
    api.nack(&api.take("mail", 1), json!({"reason": "first"}));
    api.nack(&api.take("mail", 1), json!({"reason": "no \"such\"\tcustomer"}));
    node.restart();
    api.assert_nothing_for("mail");
    let (letters, _) = page(&api, "subscriber=mail");
    let expected = json!({
        "partition": 0, "offset": 0, "attempts": 2, "reason": "no \"such\"\tcustomer", "subscriber": "mail",
        "sequence": 0, "time": letters[0]["time"], "event": event("a", "a"),
    });
    assert_eq!(letters, [expected]);
    assert_eq!(api.get(SUBSCRIPTION)["lag"], 0);
}

#[test]
fn timeouts_count_as_attempts() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({"max_attempts": 1, "ack_timeout_ms": 100}));
    api.publish_ids(&["a"]);
    api.take("", 1);
    api.wait_for_count("dead_letters", 1);
    assert!(page(&api, "").0[0]["reason"].as_str().unwrap().contains("time"));
}

#[test]
fn dead_letters_are_paged_replayed_to_their_own_subscription_and_purged() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({"max_attempts": 1}));
    let other = format!("{TOPIC}/subscriptions/other");
    api.bare("PUT", &other).expect(201);
    api.publish_ids(&["a", "b", "c"]);
    node.consume("orders", "other", 3);
    api.nack(&api.take("", 3), json!({}));
    api.wait_for_count("dead_letters", 3);

    let (first, next) = page(&api, "max=2");
    let (second, end) = page(&api, &format!("max=2&after={}", next.as_str().unwrap()));
    assert_eq!((ids(&first), ids(&second), end), (vec!["a", "b"], vec!["c"], Value::Null));

    assert_eq!(api.act("dead-letters/purge", json!({"partition": 0, "offsets": [1]})), json!({"purged": 1}));
    assert_eq!(api.act("dead-letters/replay", json!({})), json!({"replayed": 2}));
    let replayed = api.take("", 2);
    assert_eq!(ids(&replayed), ["a", "c"]);
    assert_eq!(
        api.json("POST", &format!("{other}/pull"), json!({"wait_ms": 200})).expect(200),
        json!({"deliveries": []})
    );
    api.ack(&replayed[..1]);
    api.nack(&replayed[1..], json!({}));
    api.wait_for_count("dead_letters", 1);
    assert_eq!(ids(&page(&api, "").0), ["c"]);
}

#[test]
fn dead_letters_are_listed_newest_first_found_by_event_id_and_shown_one_by_one() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({"mode": "broadcast", "max_attempts": 1}));
    api.publish_ids(&["a", "b", "c/ü"]);
    let (mail, post) = (api.take("mail", 3), api.take("post", 3));
    for failed in [&mail[1..], &post[1..2], &mail[..1]] {
        api.nack(failed, json!({}));
    }
    api.wait_for_count("dead_letters", 4);

    let (first, next) = page(&api, "order=newest&max=3");
    let (second, end) = page(&api, &format!("order=newest&after={}", next.as_str().unwrap()));
    assert_eq!((ids(&first), ids(&second), end), (vec!["a", "b", "c/ü"], vec!["b"], Value::Null));
    assert_eq!(page(&api, "event_id=b").0, [second[0].clone(), first[1].clone()]);
    assert_eq!(page(&api, "event_id=c%2F%C3%BC&subscriber=mail").0, first[2..]);
    assert_eq!(api.get(&format!("{SUBSCRIPTION}/dead-letters/0/1?subscriber=post")), first[1]);

    api.act("dead-letters/purge", json!({"subscriber": "post"}));
    assert_eq!(page(&api, "event_id=b").0, second);
    let mixed = format!("?after={}", next.as_str().unwrap());
    for (rest, status) in
        [("/0/1?subscriber=post", 404), ("/9/1?subscriber=mail", 404), ("/0/1", 400), ("?order=x", 400), (&mixed, 400)]
    {
        api.bare("GET", &format!("{SUBSCRIPTION}/dead-letters{rest}")).expect(status);
    }
}
