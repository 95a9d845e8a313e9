//! Real ext4 and XFS that are cut under load, and that fill up.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde_json::json;
use weirline_e2e::{Http, Node, Response, wait_for, wait_until};

use crate::mount::Mount;
use crate::support::*;

const PARTITIONS: u32 = 4;
const PRODUCERS: u64 = 3;
const LARGE: usize = 500_000;

macro_rules! on_both {
    ($($test:ident),*) => {$(
        mod $test {
            #[test]
            #[ignore = "needs root"]
            fn ext4() {
                super::$test("ext4");
            }

            #[test]
            #[ignore = "needs root"]
            fn xfs() {
                super::$test("xfs");
            }
        }
    )*};
}

on_both!(
    file_system_cut_under_load_loses_nothing_confirmed,
    node_whose_file_system_is_cut_hands_its_leadership_on,
    disk_that_the_node_fills_refuses_publishes_serves_the_rest_and_resumes,
    disk_that_another_program_fills_does_the_same_also_after_a_restart
);

#[test]
#[ignore = "needs root"]
fn new_replicas_keep_off_a_device_that_is_short_of_space_and_are_found_again() {
    let mounts = [Mount::new("ext4"), Mount::new("ext4")];
    mounts[1].fill(20 << 20);
    let mut node = Node::builder().data_dirs(&[&mounts[0].data_dir(), &mounts[1].data_dir()]).start();
    node.put(TOPIC, json!({"partitions": 4})).expect(201);
    node.publish("t", &Vec::from_iter((0..40).map(|id| sized(id, 10))));
    assert_eq!(files(&mounts[1].data_dir(), "manifest-a").len(), 0);
    node.restart();
    assert_eq!((0..4).map(|partition| stored(&node, "t", partition).len()).sum::<usize>(), 40);
}

/// What the node has confirmed: the id at each partition and offset, and the ids whose ack was `ok`.
#[derive(Default)]
struct Confirmed {
    events: Mutex<BTreeMap<(u64, u64), u64>>,
    acks: Mutex<Vec<u64>>,
}

fn answered(response: Result<Response, ureq::Error>) -> Option<serde_json::Value> {
    response.ok().filter(|response| response.status == 200).map(|response| response.json())
}

impl Confirmed {
    fn count(&self) -> usize {
        self.events.lock().unwrap().len().min(self.acks.lock().unwrap().len())
    }

    /// Publishes batches from `first` on, until one fails.
    fn produce(&self, node: &Http, first: u64) {
        for first in (first..first + 4000).step_by(4) {
            let batch = Vec::from_iter((first..first + 4).map(|id| sized(id, 100 + (id % 7 * 1500) as usize)));
            let Some(answer) = answered(node.try_publish("t", &batch)) else { return };
            for (result, id) in list(&answer["results"]).iter().zip(first..) {
                let place = (result["partition"].as_u64().unwrap(), result["offset"].as_u64().unwrap());
                assert_eq!(self.events.lock().unwrap().insert(place, id), None, "{place:?} was given out twice");
            }
        }
    }

    /// Pulls and acks until either fails, or nothing comes.
    fn consume(&self, node: &Http) {
        let post = |verb: &str, body| answered(node.try_json("POST", &format!("{SUBSCRIPTION}/{verb}"), &body));
        while let Some(pulled) = post("pull", json!({"max": 16, "wait_ms": 3000})) {
            let deliveries = list(&pulled["deliveries"]);
            assert!(ids(deliveries).iter().all(|id| !self.acks.lock().unwrap().contains(id)), "an ack was lost");
            let delivery_ids: Vec<_> = deliveries.iter().map(|delivery| &delivery["delivery_id"]).collect();
            let Some(acked) = post("ack", json!({"delivery_ids": delivery_ids})).filter(|_| !deliveries.is_empty())
            else {
                return;
            };
            let is_ok = list(&acked["results"]).iter().map(|result| result["status"] == "ok");
            self.acks.lock().unwrap().extend(ids(deliveries).into_iter().zip(is_ok).filter(|it| it.1).map(|it| it.0));
        }
    }

    #[track_caller]
    fn assert_kept(&self, node: &Http) {
        let logs: Vec<_> = (0..PARTITIONS).map(|partition| ids(&stored(node, "t", partition))).collect();
        for (&(partition, offset), id) in self.events.lock().unwrap().iter() {
            assert_eq!(logs[partition as usize].get(offset as usize), Some(id), "at {partition}/{offset}");
        }
    }
}

fn subscribed(mount: &Mount, settings: &str) -> Node {
    let node = Node::builder().data_dirs(&[&mount.data_dir()]).settings(settings).start();
    node.put(TOPIC, json!({"partitions": PARTITIONS})).expect(201);
    node.put(SUBSCRIPTION, json!({})).expect(201);
    node
}

fn file_system_cut_under_load_loses_nothing_confirmed(kind: &str) {
    let (mount, confirmed) = (Mount::new(kind), Confirmed::default());
    let mut node = subscribed(&mount, "[storage]\nsegment_bytes = 131072");
    for round in 0..3 {
        let (client, confirmed, before) = (&Http::clone(&node), &confirmed, confirmed.count());
        std::thread::scope(|scope| {
            for producer in 0..PRODUCERS {
                scope.spawn(move || confirmed.produce(client, (round * PRODUCERS + producer) * 1_000_000));
            }
            scope.spawn(move || confirmed.consume(client));
            let wanted = before + fastrand::usize(40..120);
            wait_until("load", || confirmed.count() >= wanted);
            mount.cut();
            // The node runs on over the dead file system, where whatever it confirmed would be lost.
            assert!(answered(client.try_publish("t", &[sized(0, 1)])).is_none());
            node.kill();
        });
        mount.recover();
        assert!(log_command("verify", &mount.data_dir()).success().contains("No damage"));
        node.restart();
        confirmed.assert_kept(&node);
    }
    wait_until("every event to be settled", || {
        confirmed.consume(&node);
        node.get(SUBSCRIPTION).expect(200)["lag"] == 0
    });
}

fn node_whose_file_system_is_cut_hands_its_leadership_on(kind: &str) {
    // Two of one size, since new replicas go where there is room.
    let (sound, mount, confirmed) = (Mount::new(kind), Mount::new(kind), Confirmed::default());
    let mut cluster = Node::builder().build_cluster(3);
    // The metadata is on another device, so the node lives on and only its partitions there fail.
    cluster[1].reconfigure(|node| node.data_dirs(&[&sound.data_dir(), &mount.data_dir()]));
    cluster.restart_all();
    cluster[2].put(TOPIC, json!({"partitions": PARTITIONS})).expect(201);
    let client = Http::clone(&cluster[2]);
    let publish = |first: u64| {
        let batch = Vec::from_iter((first..first + 40).map(|id| sized(id, 100)));
        for (result, id) in client.publish("t", &batch).iter().zip(first..) {
            let place = (result["partition"].as_u64().unwrap(), result["offset"].as_u64().unwrap());
            confirmed.events.lock().unwrap().insert(place, id);
        }
    };
    let states = || client.get(TOPIC).expect(200)["partition_states"].take();
    let is_in_step = || list(&states()).iter().all(|state| list(&state["in_step"]).len() == 3);
    publish(0);
    wait_until("every replica to be in step", is_in_step);
    mount.cut();
    publish(100);
    wait_until("the failed replicas to be fenced", || metric(&cluster[1], "weirline_fenced_replicas") > 0);
    publish(200);

    cluster[1].kill();
    mount.recover();
    cluster[1].restart();
    wait_until("every replica to be in step again", is_in_step);
    cluster[3].kill();
    confirmed.assert_kept(&client);
}

/// Publishes large events until one is refused, and gives how many were taken.
#[track_caller]
fn publish_until_full(mount: &Mount, node: &Node, topic: &str) -> u64 {
    mount.open_own(&node.data_dir());
    let answers = (0..1000).map(|id| (id, node.try_publish(topic, &[sized(id, LARGE)]).unwrap()));
    let (taken, refusal) = { answers }.find(|(_, answer)| answer.status != 200).expect("the disk never filled");
    assert_eq!(refusal.expect(507)["code"], "disk_full");
    taken
}

/// Reads, acks and changes of the metadata all work. It acks `count` events, each in a write of its own.
#[track_caller]
fn assert_serves_the_rest(node: &Http, count: usize) {
    let refusal = wait_for("a refusal before the write", || {
        let problem = node.try_publish("bulk", &[sized(0, LARGE)]).unwrap().json();
        (problem["outcome"] == "rejected").then_some(problem)
    });
    assert_eq!((&refusal["status"], &refusal["code"]), (&json!(507), &json!("disk_full")));
    assert_eq!((0..PARTITIONS).map(|partition| stored(node, "t", partition).len()).sum::<usize>(), 100);
    (0..count).for_each(|_| drop(node.consume("t", "s", 1)));
    node.put("/v1/topics/t/subscriptions/late", json!({})).expect(201);
    node.delete("/v1/topics/t/subscriptions/late").expect(204);
    assert!(node.is_ready());
}

fn with_backlog(mount: &Mount) -> Node {
    let node = subscribed(mount, "");
    node.publish("t", &Vec::from_iter((0..100).map(|id| sized(id, 100))));
    node.put("/v1/topics/bulk", json!({"partitions": 1})).expect(201);
    node
}

fn publishes(node: &Http, topic: &str) -> bool {
    node.try_publish(topic, &[sized(0, LARGE)]).unwrap().status == 200
}

fn disk_that_the_node_fills_refuses_publishes_serves_the_rest_and_resumes(kind: &str) {
    let mount = Mount::new(kind);
    let mut node = with_backlog(&mount);
    node.stop();
    mount.fill(90 << 20);
    node.restart();
    let taken = publish_until_full(&mount, &node, "bulk");
    assert!(taken > 10, "{taken}");
    assert_serves_the_rest(&node, 20);
    assert!(node.get("/v1/topics/bulk").expect(200)["partition_states"][0]["end_offset"].as_u64() >= Some(taken));

    // Retention makes the room, and later a deletion does.
    node.put("/v1/topics/bulk", json!({"retention_ms": 1})).expect(200);
    wait_until("room after retention", || publishes(&node, "bulk"));
    node.put("/v1/topics/bulk", json!({"retention_ms": null})).expect(200);
    publish_until_full(&mount, &node, "bulk");
    node.delete("/v1/topics/bulk").expect(204);
    wait_until("room after a deletion", || publishes(&node, "t"));
}

fn disk_that_another_program_fills_does_the_same_also_after_a_restart(kind: &str) {
    let mount = Mount::new(kind);
    let mut node = with_backlog(&mount);
    let filler = mount.fill(0);
    publish_until_full(&mount, &node, "bulk");
    assert_serves_the_rest(&node, 60);
    node.restart();
    assert_serves_the_rest(&node, 40);
    assert_eq!(node.get(SUBSCRIPTION).expect(200)["lag"], 0);

    std::fs::remove_file(filler).unwrap();
    wait_until("room", || publishes(&node, "bulk") && publishes(&node, "t"));
    wait_until("the reserve to be held again", || {
        mount.data_dir().join("reserve").metadata().unwrap().len() == 16 << 20
    });
    node.stop();
    assert!(log_command("verify", &mount.data_dir()).success().contains("No damage"));
}
