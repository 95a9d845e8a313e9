//! Reading something and writing it back, with and without conditions.

use serde_json::{Value, json};
use weirline_e2e::{Node, Response};

use super::api::assert_problem;
use super::{Api, SUBSCRIPTION, TOPIC};

fn tag(api: &Api, path: &str) -> String {
    api.bare("GET", path).header("etag").unwrap().to_owned()
}

fn put_if(api: &Api, path: &str, condition: (&str, &str), body: &Value) -> Response {
    api.send("PUT", path, &[condition], body.to_string().as_bytes())
}

#[test]
fn what_a_get_gives_can_be_edited_and_put_back_unless_it_has_changed() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({"mode": "multicast", "start": "2020-01-31T12:00:00+01:00"}));
    let subscriber = format!("{SUBSCRIPTION}/subscribers/a");
    for (path, setting, value) in [
        (subscriber.as_str(), "/filters", json!([{"exact": {"id": "a"}}])),
        (SUBSCRIPTION, "/max_attempts", json!(2)),
        (TOPIC, "/retention_ms", Value::Null),
        ("/v1/tenants/acme", "/quotas/topics", json!(3)),
        ("/v1/agents/helper", "/card/description", json!("Helps")),
    ] {
        api.bare("PUT", path);
        let (mut view, old) = (api.get(path), tag(&api, path));
        assert_eq!(put_if(&api, path, ("if-match", &old), &view).header("etag"), Some(&*old), "{path}");
        *view.pointer_mut(setting).unwrap() = value.clone();
        let changed = put_if(&api, path, ("if-match", &format!("\"other\", {old}")), &view);
        assert_eq!(changed.expect(200).pointer(setting), Some(&value));
        let new = tag(&api, path);
        assert!(new != old && changed.header("etag") == Some(&new), "{path}");

        assert_problem(&put_if(&api, path, ("if-match", &old), &json!({})), 412, "precondition_failed", "ETag");
        put_if(&api, path, ("if-none-match", "*"), &json!({})).expect(412);
        api.send("DELETE", path, &[("if-match", &old)], b"").expect(412);
        api.send("DELETE", path, &[("if-match", &new)], b"").expect(204);
        put_if(&api, path, ("if-match", "*"), &json!({})).expect(412);
        put_if(&api, path, ("if-none-match", "*"), &view).expect(201);
        assert_eq!(tag(&api, path), new, "{path}");
    }
}

#[test]
fn traffic_leaves_the_tag_and_a_mistake_is_still_refused() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    let before = [tag(&api, TOPIC), tag(&api, SUBSCRIPTION)];
    api.publish_ids(&["a"]);
    api.take("", 1);
    assert_eq!([tag(&api, TOPIC), tag(&api, SUBSCRIPTION)], before);

    let mut view = api.get(TOPIC);
    view["retention"] = json!(1);
    assert_problem(&api.json("PUT", TOPIC, view), 400, "invalid_request", "retention_ms");
    let purge = format!("{TOPIC}/purge");
    assert_problem(&api.send("POST", &purge, &[("if-match", "*")], b""), 400, "invalid_request", "If-Match");
    assert_problem(&api.json("POST", &purge, json!({"partition": 1})), 400, "invalid_request", "partition");
}

#[test]
fn of_writers_that_read_the_same_settings_one_wins() {
    let cluster = Node::builder().start_cluster(3);
    cluster.nodes()[0].put(TOPIC, json!({"partitions": 1})).expect(201);
    for round in 1..=5 {
        let tag = cluster.nodes()[0].get(TOPIC).header("etag").unwrap().to_owned();
        let statuses: Vec<u16> = std::thread::scope(|scope| {
            let write = |writer: usize| {
                let (http, tag) = (weirline_e2e::Http::clone(&cluster.nodes()[writer % 3]), &tag);
                let body = json!({"retention_ms": round * 100_000 + writer}).to_string();
                scope.spawn(move || http.send("PUT", TOPIC, &[("if-match", tag)], body.as_bytes()).status)
            };
            Vec::from_iter((0..9).map(write)).into_iter().map(|writer| writer.join().unwrap()).collect()
        });
        let count = |status| statuses.iter().filter(|&&it| it == status).count();
        assert_eq!((count(200), count(412)), (1, 8), "{statuses:?}");
    }
}

#[test]
fn a_sink_that_is_put_back_keeps_what_a_get_does_not_show() {
    let node = Node::start();
    let url = format!("{}/hook?key=hush", node.url());
    let api = Api::subscribed(&node, json!({"sink": {"url": url, "secret": "hush", "headers": {"a": "1", "b": "2"}}}));
    let mut view = api.get(SUBSCRIPTION);
    assert_eq!(api.json("PUT", SUBSCRIPTION, view.clone()).expect(200)["sink"], view["sink"]);

    view["sink"]["headers"] = json!(["b"]);
    view["sink"]["url"] = json!(format!("{}/...", node.url()));
    let sink = api.json("PUT", SUBSCRIPTION, view.clone()).expect(200)["sink"].take();
    assert_eq!((&sink["url"], &sink["signed"], &sink["headers"]), (&json!(url), &json!(true), &json!(["b"])));

    let copy = format!("{TOPIC}/subscriptions/copy");
    assert_problem(&api.json("PUT", &copy, view.clone()), 400, "invalid_request", "whole URL");
    view["sink"]["url"] = json!("http://127.0.0.1:9/hook");
    assert_problem(&api.json("PUT", SUBSCRIPTION, view), 400, "invalid_request", "same origin");
}
