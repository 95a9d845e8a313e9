//! HTTP through any node of a cluster.

use serde_json::json;
use weirline_e2e::{Cluster, Node, event, wait_until};

use super::api::assert_problem;
use super::raw::Stream;
use super::{Api, SUBSCRIPTION, TOPIC, ids};

#[test]
fn any_node_serves_what_another_made_and_redirects_to_a_cursors_holder() {
    let cluster = Cluster::start(3);
    let apis = [1, 2, 3].map(|id| Api::new(&cluster[id].without_redirects()));
    apis[0].json("PUT", TOPIC, json!({"partitions": 3})).expect(201);
    apis[1].json("PUT", SUBSCRIPTION, json!({"mode": "broadcast"})).expect(201);
    for (api, id) in apis.iter().zip(["a1", "a2", "a3"]) {
        api.publish_ids(&[id]);
    }
    let mut stream = Stream::open(&cluster[3], "page");
    let deliveries = [(); 3].map(|()| stream.delivery());
    assert_eq!(ids(&deliveries), ["a1", "a2", "a3"]);

    let ack = json!({"delivery_ids": [deliveries[0]["delivery_id"]]});
    let requests = [
        ("POST", "pull", json!({"subscriber": "page"})),
        ("POST", "ack", ack),
        ("GET", "stream?subscriber=page", json!({})),
    ];
    for (method, route, body) in requests {
        let target = format!("{SUBSCRIPTION}/{route}");
        let response =
            if method == "GET" { apis[0].bare(method, &target) } else { apis[0].json(method, &target, body) };
        assert_problem(&response, 307, "redirect", "");
        assert_eq!(response.header("location").unwrap(), format!("{}{target}", cluster[3].url()));
    }
    Api::new(&cluster[1]).ack(&deliveries);
}

#[test]
fn node_can_be_drained_resumed_and_removed() {
    let cluster = Cluster::start(3);
    let api = Api::new(&cluster[1]);
    assert_eq!(api.bare("POST", "/v1/cluster/nodes/3/drain").expect(200)["nodes"][2]["state"], "draining");
    assert_eq!(api.bare("POST", "/v1/cluster/nodes/3/resume").expect(200)["nodes"][2]["state"], "up");
    api.bare("DELETE", "/v1/cluster/nodes/3").expect(200);
    wait_until("node 3 to leave", || api.get("/v1/cluster")["nodes"].as_array().unwrap().len() == 2);
}

#[test]
fn node_without_a_majority_is_alive_but_not_ready_and_acknowledges_nothing() {
    let mut cluster = Node::builder().settings("[timing]\nrequest_timeout_ms = 3000").start_cluster(3);
    let api = Api::new(&cluster[1]);
    api.json("PUT", TOPIC, json!({"partitions": 1})).expect(201);
    let leader = api.get(TOPIC)["partition_states"][0]["leader"].as_u64().unwrap() as u32;
    let api = Api::new(&cluster[leader]);
    (1..=3).filter(|id| *id != leader).for_each(|id| cluster[id].kill());

    let problem = api.try_publish(&[event("a", "k")]).expect(503);
    // It is `rejected` only if the leader had already noticed that it is alone.
    if problem["outcome"] != "rejected" {
        assert_eq!((&problem["outcome"], &problem["results"][0]["outcome"]), (&json!("unknown"), &json!("unknown")));
    }
    wait_until("the node to stop being ready", || api.bare("GET", "/readyz").status == 503);
    api.get("/healthz");
}
