//! Who may make a link, where it may point, what its token may fetch, and that the token is never shown.

use std::net::TcpListener;

use weirline_e2e::{event, wait_for};

use super::certificates::Certificates;
use super::*;

const LINK: &str = "/v1/links/east";

fn start_receiver() -> (Node, Http) {
    start(Node::builder().settings("[webhooks]\nallow_private_targets = true"))
}

#[track_caller]
fn await_state(http: &Http, state: &str, problem: &str) -> Value {
    let is_there = |link: &Value| link["state"] == state && link["problem"].as_str().unwrap_or("").contains(problem);
    wait_for(&format!("a link that is {state}, with {problem:?}"), || Some(http.get(LINK).expect(200)).filter(is_there))
}

#[test]
fn link_over_tls_fetches_what_its_token_may_read_and_never_shows_that_token() {
    let (made, mut east, (west, admin)) = (Certificates::new(), Node::builder().build(), start_receiver());
    made.launch(&mut east);
    let source = made.admin_when_ready(&east);
    let (ours, theirs) = (tenant(&source, "shop", json!({})), tenant(&source, "other", json!({})));
    for (holder, topic) in [(&ours, "orders"), (&ours, "salaries"), (&theirs, "orders.theirs")] {
        holder.put(&format!("/v1/topics/{topic}"), json!({"partitions": 1})).expect(201);
        holder.publish(topic, &[event(1, "k")]);
    }
    let reader = issue(&source, "shop", json!({"grants": [grant("orders*", &["mirror"])]}));
    let server = format!("https://{}", east.http_address());

    admin.put(LINK, json!({"server": server, "topics": "*", "token": reader.token})).expect(201);
    let mut shown = vec![await_state(&admin, "failing", "certificate").to_string()];
    admin.put(LINK, json!({"ca": made.text("ca.pem"), "token": format!("{}x", reader.token)})).expect(200);
    shown.push(await_state(&admin, "failing", "token").to_string());
    admin.put(LINK, json!({"token": reader.token})).expect(200);
    let link = await_state(&admin, "running", "");
    assert_eq!(Vec::from_iter(link["mirrors"].as_array().unwrap().iter().map(|it| &it["topic"])), ["orders"]);
    wait_for("the event", || admin.get(&format!("{TOPIC}/partitions/0/events")).json()["events"].get(0).cloned());
    assert_refused(&admin.put(LINK, json!({"server": west.url()})), 400, "not sent to another server");

    source.delete(&reader.path).expect(204);
    shown.push(await_state(&admin, "failing", "").to_string());
    shown.extend(["/v1/links", "/metrics", "/v1/topics/_audit/history"].map(|path| admin.get(path).text()));
    let exported = west.cli(&["export", "--token", ADMIN], b"");
    shown.extend([exported.stdout, exported.stderr, west.log(), east.log()]);
    assert!(shown.iter().any(|text| text.contains("link.created")), "the audit trail was not read");
    let secret = reader.token.rsplit('_').next().unwrap();
    assert_eq!(shown.iter().find(|text| text.contains(secret)), None);
}

#[test]
fn link_to_a_private_address_is_refused_before_anything_is_dialled() {
    let (_node, admin) = start(Node::builder());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    for host in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"] {
        let request = json!({"server": format!("http://{host}:{port}"), "topics": "*"});
        assert_refused(&admin.put(LINK, request), 400, "allow_private_targets");
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn link_is_changed_only_by_one_who_may_do_all_that_it_does_and_stops_with_that_token() {
    let (east, (_west, admin)) = (Node::start(), start_receiver());
    subscribe(&east);
    let (owner, stranger) = (tenant(&admin, "shop", json!({})), tenant(&admin, "other", json!({})));
    let request = json!({"server": east.url(), "topics": "orders*"});
    owner.put(LINK, request.clone()).expect(201);
    await_state(&owner, "running", "");

    let holder = |grants: Value| issue(&admin, "shop", json!({"grants": [grants]}));
    let all = ["publish", "consume", "manage"];
    let changes = |http: &Http| [http.post(&format!("{LINK}/promote"), json!({})).status, http.delete(LINK).status];
    for lacking in all {
        let partial = holder(grant("*", &Vec::from_iter(all.into_iter().filter(|action| *action != lacking))));
        assert_eq!((partial.get(LINK).status, partial.put(LINK, json!({})).status), (200, 403), "without {lacking}");
        assert_eq!(changes(&partial), [403, 403], "without {lacking}");
    }
    let narrow = holder(grant("orders", &all));
    assert_eq!(narrow.put(LINK, json!({"topics": "orders"})).status, 403);
    for blind in [&narrow, &stranger] {
        assert_eq!((blind.get(LINK).status, changes(blind)), (404, [404, 404]));
        assert_eq!(blind.get("/v1/links").expect(200), json!({"links": []}));
    }

    let heir = holder(grant("orders*", &all));
    admin.delete(&owner.path).expect(204);
    await_state(&heir, "suspended", "revoked");
    heir.put(LINK, request).expect(200);
    await_state(&heir, "running", "");
}

#[test]
fn sink_s_secrets_follow_only_a_token_with_the_mirror_grant() {
    let ((east, source), (_west, admin)) = (start_receiver(), start_receiver());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/hidden", listener.local_addr().unwrap());
    source.put(TOPIC, json!({"partitions": 1})).expect(201);
    let sink = json!({"url": url, "handshake": false, "headers": {"x-key": "hush"}});
    source.put(SUBSCRIPTION, json!({"sink": sink})).expect(201);
    for (action, headers) in [("consume", json!([])), ("mirror", json!(["x-key"]))] {
        let reader = issue(&source, "default", json!({"grants": [grant("*", &[action])]}));
        admin.put(LINK, json!({"server": east.url(), "topics": "orders", "token": reader.token}));
        let is_there = |sink: &Value| sink["headers"] == headers;
        let sink = wait_for("the sink", || Some(admin.get(SUBSCRIPTION).json()["sink"].take()).filter(is_there));
        let is_whole = action == "mirror";
        assert_eq!(
            (sink["url"] == url, sink["suspended_because"] != "secrets_missing"),
            (is_whole, is_whole),
            "{sink}"
        );
    }
}
