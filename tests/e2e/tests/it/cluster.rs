//! Three processes on loopback: forming a cluster, and carrying on as members stop, die and return.

use std::collections::BTreeSet;
use std::net::TcpStream;

use serde_json::{Value, json};
use weirline_e2e::{Cluster, Http, Node, Process, Subnet, event, run, wait_for, wait_until, weirline};

const PARTITIONS: u32 = 6;

fn prepare(node: &Http) {
    let topic = node.put("/v1/topics/t", json!({ "partitions": PARTITIONS, "dedup_window_ms": 600_000 })).expect(201);
    assert_eq!(topic["replicas"], 3);
    node.put("/v1/topics/t/subscriptions/s", json!({})).expect(201);
}

/// Publishes thirty events, again and again until they are acknowledged; the dedup window absorbs the repeats.
fn publish_round(node: &Http, round: u32) {
    let events: Vec<_> = (round * 30..round * 30 + 30).map(|id| event(id, &format!("key-{id}"))).collect();
    wait_until("a publish to succeed", || node.try_publish("t", &events).is_ok_and(|answer| answer.status == 200));
}

/// Asserts that the subscription gives the events of `rounds`, each once.
#[track_caller]
fn assert_delivers(node: &Http, rounds: std::ops::Range<u32>) {
    let deliveries = node.consume("t", "s", rounds.len() * 30);
    let ids: BTreeSet<u32> = deliveries.iter().map(|it| it["event"]["id"].as_str().unwrap().parse().unwrap()).collect();
    assert_eq!(ids, (rounds.start * 30..rounds.end * 30).collect());
}

fn leaders(node: &Http) -> BTreeSet<u64> {
    let topic = node.get("/v1/topics/t").json();
    topic["partition_states"].as_array().into_iter().flatten().filter_map(|state| state["leader"].as_u64()).collect()
}

fn metadata_leader(node: &Http) -> u32 {
    wait_for("a metadata leader", || node.get("/v1/cluster").json()["metadata_leader"].as_u64()) as u32
}

#[test]
fn three_nodes_share_the_partitions_and_any_of_them_serves() {
    let cluster = Node::builder().cores(2).start_cluster(3);
    prepare(&cluster[2]);
    wait_until("every node to lead a partition", || leaders(&cluster[3]).len() == 3);
    for (round, node) in (0..).zip(cluster.nodes()) {
        publish_round(node, round);
    }
    let over_quic: Vec<Value> = (90..120).map(|id| event(id, &format!("key-{id}"))).collect();
    cluster[1].cli(&["publish", "t"], json!(over_quic).to_string().as_bytes()).success();
    assert_delivers(&cluster[3], 0..4);
}

#[test]
fn a_killed_leader_loses_nothing_and_catches_up_with_other_cores() {
    let mut cluster = Cluster::start(3);
    prepare(&cluster[1]);
    publish_round(&cluster[1], 0);
    let first = metadata_leader(&cluster[1]);
    let (second, third) = (first % 3 + 1, (first + 1) % 3 + 1);
    cluster[first].kill();
    publish_round(&cluster[second], 1);

    cluster[first].reconfigure(|node| node.cores(2));
    cluster[first].restart();
    // From here on there is no majority without the node that came back.
    cluster[second].kill();
    publish_round(&cluster[third], 2);
    assert_delivers(&cluster[first], 0..3);
}

#[test]
fn a_rolling_restart_and_then_the_death_of_all_lose_nothing() {
    let mut cluster = Cluster::start(3);
    prepare(&cluster[1]);
    for id in 1..=3 {
        cluster[id].stop();
        publish_round(&cluster[id % 3 + 1], id - 1);
        cluster[id].restart();
    }
    assert_delivers(&cluster[1], 0..3);
    publish_round(&cluster[1], 3);
    cluster.restart_all();
    assert_delivers(&cluster[2], 3..4);
}

#[test]
fn a_node_that_waits_for_its_seeds_is_alive_but_not_ready_and_stops_cleanly() {
    let mut cluster = Node::builder().build_cluster(3);
    cluster[1].launch();
    wait_until("/healthz", || {
        cluster[1].try_send("GET", "/healthz", &[], b"").is_ok_and(|answer| answer.status == 200)
    });
    assert!(!cluster[1].is_ready());
    cluster[1].stop();
}

#[test]
fn a_node_with_another_topology_is_refused_and_one_that_agrees_joins() {
    let mut cluster = Cluster::start(3);
    let joiner = cluster.add();
    joiner.reconfigure(|node| node.topology("sticky_local_pull"));
    run(joiner.serve_command(), b"").assert_fails(1, &["topology", "sticky_local_pull", "both"]);
    joiner.reconfigure(|node| node.topology("both"));
    joiner.restart();
    wait_until("four members", || cluster[1].get("/v1/cluster").json()["nodes"].as_array().map(Vec::len) == Some(4));
}

#[test]
fn one_command_runs_a_local_cluster_and_stops_all_of_it() {
    let (subnet, directory) = (Subnet::claim(), tempfile::tempdir().unwrap());
    let mut command = weirline(&["serve", "--local-cluster", "3"]);
    for (flag, address) in [("--http", subnet.http(1)), ("--quic", subnet.quic(1)), ("--peer", subnet.peer(1))] {
        command.args([flag, &address.to_string()]);
    }
    command.current_dir(&directory);
    let mut process = Process::start(command);
    wait_until("the cluster to be ready", || process.stdout().contains("curl") || process.status().is_some());

    let [first, third] = [1, 3].map(|id| Http::new(format!("http://{}", subnet.http(id))));
    prepare(&first);
    publish_round(&first, 0);
    assert_delivers(&third, 0..1);
    process.signal(libc::SIGINT);
    process.finish().success();
    assert!((1..=3).all(|id| TcpStream::connect(subnet.http(id)).is_err()));
}

#[test]
fn a_cluster_with_certificates_and_a_token_serves_those_who_have_both() {
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let issuer = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    let mut cluster = Node::builder().build_cluster(3);
    for id in 1..=3 {
        let (node, key) = (&mut cluster[id], rcgen::KeyPair::generate().unwrap());
        let names = rcgen::CertificateParams::new([node.http_address().ip().to_string()]).unwrap();
        let files = [
            ("tls.certificate_file", names.signed_by(&key, &issuer).unwrap().pem()),
            ("tls.key_file", key.serialize_pem()),
            ("tls.peer_ca_file", issuer.pem()),
            ("auth.admin_token_file", "token".into()),
        ];
        node.reconfigure(|node| node.settings("[tls]"));
        for (setting, content) in files {
            let path = node.scratch().join(setting);
            std::fs::write(&path, content).unwrap();
            let key = setting.replace("tls.", "").replace("auth.", "[auth]\n");
            node.reconfigure(|node| node.settings(&format!("{key} = {path:?}")));
        }
        node.launch();
    }
    (1..=3).for_each(|id| cluster[id].process().wait_for_log(" ready "));

    let (url, ca) = (cluster[2].url().replace("http:", "https:"), cluster[2].scratch().join("tls.peer_ca_file"));
    let cli = |arguments: &[&str], trust: &[&str], input: &str| {
        run(weirline(&[arguments, &["--server", &url], trust].concat()), input.as_bytes())
    };
    let both = ["--ca", ca.to_str().unwrap(), "--token", "token"];
    cli(&["topic", "list"], &both[..2], "").assert_fails(1, &["token"]);
    cli(&["topic", "list"], &both[2..], "").assert_fails(1, &["certificate"]);
    cli(&["topic", "create", "t"], &both, "").success();
    cli(&["subscription", "create", "t", "s"], &both, "").success();
    cli(&["publish", "t"], &both, &event("secured", "key").to_string()).success();
    assert!(cli(&["consume", "t", "--subscription", "s", "--max", "1"], &both, "").success().contains("secured"));
}
