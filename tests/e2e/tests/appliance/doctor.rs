use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use weirline_e2e::{Cluster, Finished, Node, binary, event, run, wait_until, weirline};

const TOKEN: &str = "a-token-that-must-not-travel";

fn doctor(node: &Node, arguments: &[&str]) -> Finished {
    let mut command = weirline(&["doctor", "--config"]);
    command.arg(node.scratch().join("node.toml")).args(arguments);
    run(command, b"")
}

/// A node that has a settings file and has never run.
fn unstarted(settings: &str) -> Node {
    let node = Node::builder().settings(settings).build();
    drop(node.serve_command());
    node
}

/// The names and contents of a bundle's files, in one text.
fn unpack(bundle: &Path) -> String {
    let mut text = String::new();
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(fs::File::open(bundle).unwrap())).entries().unwrap() {
        let mut entry = entry.unwrap();
        text += &format!("== {}\n", entry.path().unwrap().display());
        entry.read_to_string(&mut text).unwrap();
    }
    text
}

#[test]
fn doctor_makes_every_check_gives_each_finding_a_remedy_and_leaves_nothing_behind() {
    let node = unstarted("");
    let finished = doctor(&node, &["--json"]);
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    let findings = report["findings"].as_array().unwrap();
    let mut checks: Vec<_> = findings.iter().map(|finding| finding["check"].as_str().unwrap()).collect();
    checks.dedup();
    let all = "settings kernel io-uring memlock descriptors file-system sync udp-buffers offloads clock peers";
    assert_eq!(checks.join(" "), all);
    assert!(findings.iter().all(|finding| (finding["level"] == "ok") == finding["remedy"].is_null()), "{report}");
    assert!(finished.stdout.contains("takes O_DIRECT writes") && finished.stdout.contains("synced writes of 4 KiB"));
    assert_eq!(finished.status.success(), report["failures"] == 0);
    assert_eq!(fs::read_dir(node.scratch()).unwrap().count(), 1);
}

#[test]
fn doctor_fails_on_bad_settings_an_unusable_directory_and_too_little_memlock() {
    let finished = doctor(&unstarted("[limits]\nevent_byte = 1"), &["--only", "kernel"]);
    finished.assert_fails(1, &["1 check failed"]);
    assert!(finished.stdout.contains("did you mean `event_bytes`?"), "{}", finished.stdout);

    let node = unstarted("");
    fs::write(node.data_dir(), "a file").unwrap();
    let finished = doctor(&node, &["--only", "sync"]);
    assert!(!finished.status.success() && finished.stdout.contains("cannot write in"), "{}", finished.stdout);

    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -l 64 && exec \"$0\" doctor --only memlock --config \"$1\""]);
    command.arg(binary()).arg(node.scratch().join("node.toml"));
    let finished = run(command, b"");
    assert!(!finished.status.success() && finished.stdout.contains("ulimit -l 65536"), "{}", finished.stdout);
}

#[test]
fn doctor_reaches_each_peer_and_names_one_that_is_down() {
    let mut cluster = Cluster::start(3);
    wait_until("every peer to answer", || {
        let report = doctor(&cluster[1], &["--only", "peers"]).stdout;
        report.matches("answers on its peer port").count() == 2 && report.matches("HTTP and QUIC").count() == 3
    });
    cluster[3].kill();
    wait_until("node 3 to be missed", || {
        let Finished { status, stdout, .. } = doctor(&cluster[1], &["--only", "peers"]);
        !status.success() && stdout.contains("node 3 is down") && stdout.contains("seed 3 does not answer")
    });
}

#[test]
fn a_support_bundle_holds_no_token_key_or_event() {
    let directory = tempfile::tempdir().unwrap();
    let (token_file, bundle) = (directory.path().join("token"), directory.path().join("bundle.tar.gz"));
    fs::write(&token_file, TOKEN).unwrap();
    let node =
        Node::builder().settings(&format!("# was: an-old-token\n[auth]\nadmin_token_file = {token_file:?}")).start();
    node.cli(&["topic", "create", "orders", "--token", TOKEN], b"").success();
    node.cli(&["publish", "orders", "--token", TOKEN], event("a-private-event", "k").to_string().as_bytes()).success();
    fs::write(node.data_dir().join(TOKEN), "").unwrap();

    let arguments = ["--only", "settings", "--bundle", bundle.to_str().unwrap()];
    doctor(&node, &arguments).success();
    let text = unpack(&bundle);
    for part in ["/cluster.json\n", "\"metadata_leader\"", "/metrics.txt\n", "admin_token_file", "/identity\n"] {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
    for secret in [TOKEN, "an-old-token", "PRIVATE KEY", "a-private-event"] {
        assert!(!text.contains(secret), "{secret}");
    }
    doctor(&node, &arguments).assert_fails(1, &["cannot write the bundle", "exists"]);
}

#[test]
fn a_secret_in_broken_settings_stays_out_of_the_bundle() {
    for broken in ["[auth]\nadmin_token = \"TOKEN\"", "[auth]\nadmin_token = TOKEN", "[limits]\nattributes = \"TOKEN\""]
    {
        let node = unstarted(&broken.replace("TOKEN", TOKEN));
        let bundle = node.scratch().join("bundle.tar.gz");
        doctor(&node, &["--only", "settings", "--server", &node.url(), "--bundle", bundle.to_str().unwrap()])
            .assert_fails(1, &["Wrote the support bundle"]);
        let text = unpack(&bundle);
        assert!(text.contains("at line") && !text.contains(TOKEN), "{text}");
    }
}
