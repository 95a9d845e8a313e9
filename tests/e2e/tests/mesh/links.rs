//! Links between real clusters, through the command line. The drill needs root, and is run by `tests/system/links`.

#[allow(dead_code, reason = "shared with the cluster's own tests")]
#[path = "../cluster/network.rs"]
mod network;
#[allow(dead_code, reason = "shared with the webhooks' own tests")]
#[path = "../edges/receiver.rs"]
mod receiver;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use weirline_e2e::{Cluster, Finished, Http, Node, Subnet, event, wait_for, wait_until};

use self::network::Network;
use self::receiver::{Receiver, status};

const TOPIC: &str = "/v1/topics/orders";
const BILLING: &str = "/v1/topics/orders/subscriptions/billing";

#[track_caller]
fn cli(node: &Node, line: &str) -> Finished {
    node.cli(&line.split(' ').collect::<Vec<_>>(), b"")
}

fn events(ids: Range<usize>) -> Vec<Value> {
    ids.map(|id| event(id, &id.to_string())).collect()
}

fn id_of(holder: &Value) -> usize {
    holder["event"]["id"].as_str().unwrap().parse().unwrap()
}

/// Rides out a 503.
#[track_caller]
fn get(http: &Http, path: &str) -> Value {
    wait_for(path, || Some(http.get(path)).filter(|answer| answer.status != 503)).expect(200)
}

/// Every event, as it is shown with its offset and its time, by its id.
fn stored(http: &Http) -> BTreeMap<usize, (u64, Value)> {
    let mut found = BTreeMap::new();
    for partition in 0..get(http, TOPIC)["partitions"].as_u64().unwrap() {
        let page =
            |offset: &Value| get(http, &format!("{TOPIC}/partitions/{partition}/events?offset={offset}&max=500"));
        let pages = std::iter::successors(Some(page(&json!(0))), |last| Some(page(&last["next_offset"])));
        for page in pages.take_while(|page| page["events"] != json!([])) {
            for shown in page["events"].as_array().unwrap() {
                assert_eq!(found.insert(id_of(shown), (partition, shown.clone())), None, "it is there twice");
            }
        }
    }
    found
}

/// Waits until the link runs, and the mirror's subscription has the lag that the source's has.
#[track_caller]
fn catch_up(mirror: &Http, link: &str, source: &Http) {
    let cursors = |http: &Http| {
        let shown = Some(http.get(BILLING)).filter(|answer| answer.status == 200)?.json();
        let places =
            shown["cursors"].as_array()?.iter().map(|it| Some([it["offset"].as_u64()?, it["end_offset"].as_u64()?]));
        Some((places.collect::<Option<Vec<_>>>()?, shown["lag"].as_u64()?))
    };
    wait_until("the link to catch up", || {
        let link = get(mirror, &format!("/v1/links/{link}"));
        link["state"] == "running"
            && link["lag_events"] == 0
            && cursors(mirror).is_some_and(|it| Some(it) == cursors(source))
    });
}

#[test]
fn link_mirrors_a_topic_holds_its_sink_and_hands_both_over_when_it_is_promoted() {
    let (mut east, west) = (Node::builder().cores(2).start(), Node::start());
    let is_open = std::sync::Arc::new(AtomicUsize::new(1));
    let own = is_open.clone();
    let hook = Receiver::start(move |_| status(if own.load(Ordering::SeqCst) == 1 { 200 } else { 503 }));
    east.put(TOPIC, json!({"partitions": 4})).expect(201);
    east.put(BILLING, json!({})).expect(201);
    east.put(&format!("{TOPIC}/schemas/other"), json!({"type": "object"})).expect(201);
    let sink = json!({"sink": {"url": hook.url(), "handshake": false}, "max_attempts": 100});
    east.put(&format!("{TOPIC}/subscriptions/hook"), sink).expect(201);
    east.publish("orders", &events(0..20));
    let said = cli(&west, &format!("link create east --source {} --topics ord*", east.url())).success();
    assert!(said.starts_with("Created link east; it is running, with 1 topic"), "{said}");
    let acked = BTreeSet::from_iter(east.consume("orders", "billing", 12).iter().map(id_of));
    let hook_lag = |http: &Http| http.get(&format!("{TOPIC}/subscriptions/hook")).json()["lag"].clone();
    wait_until("the sink to have them", || hook_lag(&east) == 0);
    is_open.store(0, Ordering::SeqCst);
    east.publish("orders", &events(20..23));
    catch_up(&west, "east", &east);
    wait_until("the sink's cursors", || hook_lag(&west) == 3);

    assert_eq!(stored(&west), stored(&east));
    assert_eq!(west.get(&format!("{TOPIC}/schemas/other")).status, 200);
    assert!(
        west.try_publish("orders", &events(30..31)).unwrap().expect(409)["detail"].as_str().unwrap().contains("mirror")
    );
    assert!(cli(&west, "link list").success().contains("running"));
    assert!(cli(&east, "subscription list orders").success().contains("link.east."));
    let metrics = west.get("/metrics").text();
    for series in ["up{tenant=\"default\",link=\"east\"} 1", "events_total{tenant=\"default\",link=\"east\"} 23"] {
        assert!(metrics.contains(&format!("\nweirline_link_{series}\n")), "no {series} in {metrics}");
    }

    east.kill();
    let before = hook.requests().len();
    is_open.store(1, Ordering::SeqCst);
    wait_until("the outage to show", || get(&west, "/v1/links/east")["state"] == "failing");
    assert_eq!(hook.requests().len(), before, "a mirror holds its sinks");
    assert!(cli(&west, "link promote east --yes").success().starts_with("Promoted link east, with 1 topic"));
    wait_until("the sink to go on", || hook_lag(&west) == 0);
    let sent = BTreeSet::from_iter(hook.seen("ce-id").into_iter().skip(before));
    assert_eq!(sent, ["20", "21", "22"].map(String::from).into());
    west.publish("orders", &events(23..25));
    let rest = BTreeSet::from_iter(west.consume("orders", "billing", 13).iter().map(id_of));
    assert_eq!(rest, &BTreeSet::from_iter(0..25) - &acked);
    cli(&west, "link delete east").success();
    assert_eq!(stored(&west).len(), 25);
}

#[test]
fn export_has_a_link_without_its_token_or_its_mirrors_and_apply_makes_it_again() {
    let (east, west, third) = (Node::start(), Node::start(), Node::start());
    east.put(TOPIC, json!({"partitions": 1})).expect(201);
    east.put(BILLING, json!({})).expect(201);
    west.put("/v1/links/east", json!({"server": east.url(), "topics": "*", "token": "hush-hush"})).expect(201);
    catch_up(&west, "east", &east);
    let Finished { stdout: file, stderr: notes, .. } = cli(&west, "export");
    assert!(file.contains(&east.url()) && !file.contains("hush") && !file.contains("orders"), "{file}");
    assert!(notes.contains("the token of link east is left out"), "{notes}");

    west.cli(&["apply", "-f", "-", "--prune", "--yes"], file.as_bytes()).success();
    assert_eq!(west.get("/v1/links/east").expect(200)["has_token"], true);
    west.get(BILLING).expect(200);
    let mut apply = third.command(&["apply", "-f", "-"]);
    apply.env("EAST_TOKEN", "hush-hush");
    let file =
        format!("version: 1\nlinks:\n  east: {{server: '{}', topics: '*', token: '${{EAST_TOKEN}}'}}", east.url());
    let applied = weirline_e2e::run(apply, file.as_bytes()).success();
    assert!(applied.contains("+ link east") && !applied.contains("hush"), "{applied}");
    catch_up(&third, "east", &east);

    // Each of the two has a subscription of its own at the source, which goes with its link.
    let held = || east.get(&format!("{TOPIC}/subscriptions")).text().matches("\"link.east.").count();
    assert_eq!(held(), 2);
    cli(&third, "link delete east --yes").success();
    assert_eq!(held(), 1);
}

/// The hosts of a site are numbered from `after + 1`.
fn site(network: &mut Network, after: u32) -> Cluster {
    let builder = Node::builder().argument("--insecure").settings("[webhooks]\nallow_private_targets = true");
    (1..=3).for_each(|node| network.add_host(after + node));
    builder.build_cluster_in(Subnet::private().after(after), 3)
}

fn start(network: &Network, cluster: &mut Cluster, after: u32) {
    for id in 1..=3 {
        let command = network.on_host(after + id, cluster[id].serve_command());
        cluster[id].launch_as(command);
    }
    (1..=3).for_each(|id| cluster[id].wait_ready());
}

/// The topic's dedup window makes a second try harmless.
fn publish(http: &Http, ids: Range<usize>) {
    wait_until("a publish", || http.try_publish("orders", &events(ids.clone())).is_ok_and(|it| it.status == 200));
}

/// Pulls and acks once. `handled` gets what was delivered, and `settled` what was confirmed.
fn work(http: &Http, handled: &mut BTreeSet<usize>, settled: &mut BTreeSet<usize>) -> Option<()> {
    let pulled = http.try_json("POST", &format!("{BILLING}/pull"), &json!({"max": 20, "wait_ms": 200})).ok()?.json();
    let deliveries = pulled["deliveries"].as_array().filter(|it| !it.is_empty())?;
    handled.extend(deliveries.iter().map(id_of));
    let ids = Vec::from_iter(deliveries.iter().map(|delivery| &delivery["delivery_id"]));
    let acked = http.try_json("POST", &format!("{BILLING}/ack"), &json!({"delivery_ids": ids})).ok()?.json();
    let confirmed = deliveries.iter().zip(acked["results"].as_array()?).filter(|(_, result)| result["status"] == "ok");
    settled.extend(confirmed.map(|(delivery, _)| id_of(delivery)));
    Some(())
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn consumers_miss_nothing_that_was_mirrored_when_the_source_is_cut_off_and_then_lost() {
    const WEST: u32 = 10;
    let mut network = Network::enter();
    let (mut east, mut west) = (site(&mut network, 0), site(&mut network, WEST));
    start(&network, &mut east, 0);
    start(&network, &mut west, WEST);
    let (source, mirror) = (Http::clone(&east[2]), Http::clone(&west[1]));
    wait_until("the topic", || source.put(TOPIC, json!({"partitions": 3, "dedup_window_ms": 600_000})).status < 300);
    wait_until("the subscription", || source.put(BILLING, json!({"ack_timeout_ms": 2_000})).status < 300);
    let (mut handled, mut settled) = (BTreeSet::new(), BTreeSet::new());
    let mut trade = |ids: Range<usize>| {
        publish(&source, ids.clone());
        wait_until("the consumer", || work(&source, &mut handled, &mut settled).is_some() && settled.len() > ids.start);
    };
    trade(0..200);
    cli(&west[1], &format!("link create east --source {} --topics orders", east[1].url())).success();
    catch_up(&mirror, "east", &source);

    network.split(&[&[1, 2, 3]]);
    trade(200..400);
    wait_until("the outage to show", || {
        let link = get(&mirror, "/v1/links/east");
        link["state"] == "failing" && link["lag_seconds"].as_f64() > Some(5.0)
    });
    assert_eq!(stored(&mirror).len(), 200);
    assert!(network.heal() > 0, "the cut dropped nothing");
    catch_up(&mirror, "east", &source);
    assert_eq!(stored(&mirror), stored(&source));

    // The one node that the link names goes first.
    east[1].kill();
    trade(400..600);
    catch_up(&mirror, "east", &source);
    let (followed, sent) = (settled.clone(), AtomicUsize::new(600));
    std::thread::scope(|scope| {
        let publisher = scope.spawn(|| {
            let next = || sent.load(Ordering::SeqCst);
            while next() < 5_000 && source.try_publish("orders", &events(next()..next() + 10)).is_ok() {
                sent.fetch_add(10, Ordering::SeqCst);
            }
        });
        wait_until("more traffic", || {
            work(&source, &mut handled, &mut settled);
            settled.len() > 700 || publisher.is_finished()
        });
        east.kill_all();
    });

    println!("{}", cli(&west[2], "link promote east --yes").success());
    publish(&mirror, 100_000..100_050);
    let mut again = BTreeSet::new();
    wait_until("the consumer to be done", || {
        work(&mirror, &mut again, &mut BTreeSet::new()).is_none() && get(&mirror, BILLING)["lag"] == 0
    });
    let mirrored = BTreeSet::from_iter(stored(&mirror).into_keys());
    println!("{sent:?} sent, {} mirrored, {} delivered at both", mirrored.len() - 50, (&again & &handled).len());
    assert_eq!(&BTreeSet::from_iter(0..600) - &mirrored, [].into(), "lost, though the link had no lag");
    assert_eq!(&(&mirrored - &handled) - &again, [].into(), "mirrored, and given to no consumer");
    assert_eq!(&again & &followed, [].into(), "delivered again, though the cursors had followed");

    // The way back: the old source drops its topic, and mirrors the new one.
    start(&network, &mut east, 0);
    wait_until("the deletion", || source.delete(TOPIC).status != 503);
    cli(&east[2], &format!("link create west --source {} --topics orders", west[1].url())).success();
    catch_up(&source, "west", &mirror);
    assert_eq!(stored(&source), stored(&mirror));
}
