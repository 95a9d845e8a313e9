//! A webhook whose node is lost.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::json;
use weirline_e2e::{Cluster, wait_for, wait_until};

use crate::receiver::{Receiver, Reply, status};
use crate::{HOOK, TOPIC, publish, wait_until_settled};

#[test]
fn webhook_loses_nothing_when_its_node_is_killed() {
    let (accepted, stalls) = (Arc::new(Mutex::new(BTreeSet::new())), Arc::new(AtomicBool::new(true)));
    let (taken, is_stalling) = (accepted.clone(), stalls.clone());
    let receiver = Receiver::start(move |request| {
        let mut taken = taken.lock().unwrap();
        if taken.len() >= 30 && is_stalling.load(SeqCst) {
            return Reply::Silence;
        }
        taken.insert(request.header("ce-id").parse::<u32>().unwrap());
        status(200)
    });
    let mut cluster = Cluster::start(3);
    cluster[1].put(TOPIC, json!({"partitions": 3})).expect(201);
    cluster[1].put(HOOK, json!({"ack_timeout_ms": 600_000, "sink": {"url": receiver.url()}})).expect(201);
    publish(&cluster[1], 0..100);
    receiver.wait_for(30 + 16);

    let holder = wait_for("a holder", || cluster[1].get(HOOK).json()["cursors"][0]["holder"].as_u64()) as u32;
    cluster[holder].kill();
    stalls.store(false, SeqCst);
    wait_until("every event", || accepted.lock().unwrap().iter().copied().eq(0..100));
    wait_until_settled(&cluster[holder % 3 + 1]);

    cluster[holder].restart();
    wait_until("the sink to move back", || cluster[holder].get(HOOK).json()["cursors"][0]["holder"] == holder);
    publish(&cluster[holder], 100..110);
    wait_until("the later events", || accepted.lock().unwrap().iter().copied().eq(0..110));
    assert_eq!(cluster[holder].get(HOOK).json()["dead_letters"], 0);
}
