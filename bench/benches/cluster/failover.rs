//! From a SIGKILL until every partition has again acknowledged, and delivered, an event that was sent after it.
//!
//! The worst case is a node that leads partitions and the metadata log and holds the cursors, because only a new
//! metadata leader can end its session. So the kills take turns between the holders and the metadata leader.

use std::time::Duration;

use serde_json::{Value, json};
use weirline_e2e::{Cluster, wait_for};

use crate::clients::{Clients, Plan, Via, await_healthy, insist};

const KILLS: usize = 4;
const TARGETS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(2)];

pub fn measure() -> bool {
    println!("mode          killed  also             publish: HTTP    SDK   deliver: HTTP    SDK");
    let worst = ["load_balance", "broadcast"].map(kill_in_turn);
    let [publishing, delivery] = [0, 1].map(|side| worst[0][side].max(worst[1][side]));
    println!("publishing resumed within {publishing:.2?} (target {:?})", TARGETS[0]);
    println!("delivery resumed within {delivery:.2?} (target {:?})", TARGETS[1]);
    publishing <= TARGETS[0] && delivery <= TARGETS[1]
}

/// The longest times until publishing and delivery resumed.
fn kill_in_turn(mode: &str) -> [Duration; 2] {
    let mut cluster = Cluster::start(3);
    let plan = Plan {
        partitions: 8,
        pace: Duration::from_millis(50),
        publish_deadline: weirline_client::ProducerOptions::default().deadline,
        subscriptions: Via::BOTH.map(|_| json!({ "mode": mode })),
    };
    let mut clients = Clients::start(cluster.nodes(), plan);
    let mut worst = [Duration::ZERO; 2];
    for kill in 0..KILLS {
        let members = wait_for("every node to lead a partition", || {
            let members = insist(&cluster[1], "GET", "/v1/cluster", &Value::Null);
            members["nodes"].as_array()?.iter().all(|node| node["leaders"].as_u64() >= Some(2)).then_some(members)
        });
        clients.record.await_progress("before a kill");
        let metadata_leader = members["metadata_leader"].as_u64().unwrap() as u32;
        let cursors = Via::BOTH.map(|via| wait_for("the cursors", || clients.endpoint(&cluster[1]).look(via)));
        let victim = cursors.get(kill % 3).and_then(|cursors| cursors[0].holder).unwrap_or(metadata_leader);
        let holds = |via: Via| cursors[via as usize].iter().any(|seen| seen.holder == Some(victim));
        let roles = [("meta", victim == metadata_leader), ("HTTP", holds(Via::Http)), ("SDK", holds(Via::Sdk))];
        let roles: Vec<_> = roles.into_iter().filter_map(|(role, has)| has.then_some(role)).collect();

        let struck = clients.record.now();
        cluster[victim].process().signal(libc::SIGKILL);
        let times = clients.record.await_progress("after a kill").map(|side| side.map(|at| at - struck));
        let [[a, b], [c, d]] = times.map(|side| side.map(|time| time.as_secs_f64()));
        println!("{mode:<13} node {victim}  {:<16} {a:>12.2}s {b:>5.2}s {c:>14.2}s {d:>5.2}s", roles.join(" "));
        worst = [0, 1].map(|side| worst[side].max(times[side][0]).max(times[side][1]));
        cluster[victim].restart();
        await_healthy(&cluster[victim]);
    }
    clients.finish(&cluster[1]);
    worst
}
