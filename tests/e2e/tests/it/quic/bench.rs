use super::*;

fn bench(node: &Node, arguments: &str) -> Value {
    let arguments = format!("bench --json --topic t --seconds 0.3 {arguments}");
    serde_json::from_str(&node.cli(&Vec::from_iter(arguments.split_whitespace()), b"").success()).unwrap()
}

fn events(figures: &Value) -> u64 {
    figures["events"].as_u64().unwrap()
}

#[test]
fn bench_makes_its_topic_and_reports_what_was_stored() {
    let node = Node::start();
    let report = bench(&node, "--partitions 3 --size 500 --keyed --producers 2 --in-flight 100");
    assert_eq!((events(&report), &report["partitions"]), (stored_events(&node), &json!(3)));
    let figure = |name: &str| report[name].as_f64().unwrap();
    assert!((figure("mb_per_s") - figure("events") * 500.0 / 1e6 / figure("seconds")).abs() < 1e-6, "{report}");
    assert!(figure("p50_ms") > 0.0 && ["p50_ms", "p99_ms", "p9999_ms", "max_ms"].map(figure).is_sorted(), "{report}");
    node.cli(&["bench", "--topic", "t", "--partitions", "4"], b"").assert_fails(1, &["has 3 partitions"]);
    node.cli(&["bench", "--topic", "t", "--size", "2000000"], b"").assert_fails(1, &["--size", "event_bytes"]);
    node.cli(&["bench", "--seconds", "0"], b"").assert_fails(2, &["above zero"]);
}

#[test]
fn each_bench_scenario_accounts_for_its_events_and_leaves_no_subscription() {
    let node = Node::start();
    for (scenario, copies) in
        [("consume", 1), ("end-to-end --consumers 2", 1), ("fan-out --consumers 3 --threads 2", 3)]
    {
        let report = bench(&node, &format!("--partitions 2 --rate 200 --scenario {scenario}"));
        assert_eq!(events(&report["publish"]) + report["unsent"].as_u64().unwrap(), 60, "{report}");
        assert_eq!(events(&report), events(&report["publish"]) * copies, "{report}");
        assert_eq!(report["delivered_share"].as_f64().is_some_and(|share| share <= 1.0), scenario != "consume");
    }
    let before = stored_events(&node);
    let report = bench(&node, "--scenario catch-up --rate 200 --size 100000");
    assert!(events(&report) == events(&report["publish"]) && stored_events(&node) > before + events(&report));
    assert_eq!(node.get(&format!("{TOPIC}/subscriptions")).expect(200)["subscriptions"], json!([]));
}

#[test]
fn bench_does_not_wait_for_events_that_retention_has_dropped() {
    let node = Node::start();
    node.put(TOPIC, json!({ "partitions": 1, "retention_bytes": 1_000_000, "on_full": "drop_oldest" })).expect(201);
    weirline_e2e::wait_until("a run that retention overtakes", || {
        let report = bench(&node, "--scenario consume --size 100000");
        events(&report) < events(&report["publish"])
    });
}

#[test]
fn bench_sends_a_files_events_with_new_ids() {
    let node = Node::start();
    node.put(TOPIC, json!({ "partitions": 1, "dedup_window_ms": 600_000 })).expect(201);
    let (file, mut line) = (tempfile::NamedTempFile::new().unwrap(), Vec::new());
    weirline_record::json::write_event(numbered(0, 3_000).view(), &mut line);
    std::fs::write(&file, line).unwrap();
    let report =
        bench(&node, &format!("--events {} --compression zstd --rate 100 --scenario e2e", file.path().display()));
    assert!(events(&report) > 1 && events(&report) == stored_events(&node), "{report}");
    assert_eq!((&report["size"], &report["compression"]), (&json!(3_000), &json!("zstd")));
    node.cli(&["bench", "--compression", "gzip"], b"").assert_fails(2, &["none, lz4 or zstd"]);
}

#[test]
fn runs_on_several_threads_and_hosts_start_together_and_are_merged() {
    let node = Node::start();
    node.put(TOPIC, json!({ "partitions": 2 })).expect(201);
    let start = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 5;
    let run = |arguments: &str| {
        let arguments = format!("bench --json --rate 200 --seconds 2 --threads 2 --start-at {start} {arguments}");
        node.cli(&Vec::from_iter(arguments.split_whitespace()), b"")
    };
    let [first, second, disturbed] = std::thread::scope(|scope| {
        let runs = ["--topic t", "--topic t", "--topic t --scenario e2e"];
        runs.map(|arguments| scope.spawn(move || run(arguments))).map(|run| run.join().unwrap())
    });
    disturbed.assert_fails(1, &["needs a --topic of its own"]);
    let reports = [first.success(), second.success()];
    let merged = node.cli(&["bench", "--json", "--merge", "/dev/stdin"], reports.concat().as_bytes()).success();
    let [first, second, merged] =
        [&reports[0], &reports[1], &merged].map(|it| serde_json::from_str::<Value>(it).unwrap());
    assert_eq!((events(&merged), &merged["producers"]), (events(&first) + events(&second), &json!(4)));
    assert!(merged["publish"]["started_us"].as_u64().unwrap() >= start * 1_000_000);
    run("--topic t").assert_fails(1, &["--start-at", "a later one"]);
}
